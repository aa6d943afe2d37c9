"""What takes the place of each module's `forward` in a decorated model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, autocast_decrement_nesting, autocast_increment_nesting, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from trainer.amp import tracing
from trainer.amp.mode import CastMode, active_mode, enter_scope
from trainer.amp.op_table import as_one_batch_norm
from trainer.amp.operands import cast
from trainer.amp.policy import Policy
from trainer.compat.torch_private import (
    PARAMETER_TABLE,
    in_functorch_transform,
    mode_count,
    pop_mode,
    push_mode,
)
from trainer.optim.rollback import BufferRollback

# The calls that these layers make depend only on the properties that `LeafForward` compares.
_LEAVES = frozenset(
    getattr(nn, name)
    for name in """Conv2d Linear BatchNorm1d BatchNorm2d ReLU ReLU6 GELU SiLU Hardswish Sigmoid Dropout
    Flatten MaxPool2d AvgPool2d AdaptiveAvgPool2d""".split()
)


class PolicyForward:
    """Runs a module's `forward` under a policy. It is a class because a closure cannot be copied or pickled.

    Every submodule that computes gets one, because activation checkpointing reruns submodules outside the
    model's own forward, and because users call parts of a model.
    """

    def __init__(self, module: nn.Module, policy: Policy, fp32: bool, rollback: BufferRollback) -> None:
        inner = module.forward
        self.__wrapped__: Callable[..., Any] = (
            inner.__wrapped__ if isinstance(inner, PolicyForward) else inner
        )
        if isinstance(module, nn.SyncBatchNorm) and not isinstance(inner, PolicyForward):
            self.__wrapped__ = functools.partial(as_one_batch_norm, forward=inner)
        self.module, self.policy, self.fp32, self.rollback = module, policy, fp32, rollback
        self.recurrent = isinstance(module, nn.RNNBase)

    @property
    def __code__(self) -> Any:
        """`torch.export` asks where a forward was defined."""
        return getattr(self.__wrapped__, "__code__", self.__call__.__code__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.policy.level == "O0" and not self._needs_a_scope_at_o0():
            self.remember_buffers()
            return self.__wrapped__(*args, **kwargs)
        if self.recurrent:
            # Recurrent layers compare their input's dtype with their weights' before any op runs.
            args = cast(args, next(self.module.parameters()).dtype)
        mode = active_mode()
        inside = mode is not None and mode.scope.model is self.rollback
        if mode is not None and inside and (mode.scope.fp32 or not self.fp32):
            return self.__wrapped__(*args, **kwargs)
        self.remember_buffers()
        with enter_scope(self.policy, self.fp32, self.rollback):
            if self.fp32 and self.policy.level != "O0":
                args, kwargs = cast(args, torch.float32), cast(kwargs, torch.float32)
            return self.__wrapped__(*args, **kwargs)

    def _needs_a_scope_at_o0(self) -> bool:
        """O0 casts nothing. Only a traced graph needs a scope, to record calls and to save buffers once."""
        if not torch.compiler.is_compiling():
            return False
        mode = active_mode()
        alone = not tracing.autocast_is_on() and (mode is None or mode.scope.model is self.rollback)
        return alone or tracing.is_exporting()

    def remember_buffers(self) -> None:
        trains = self.module.training and torch.is_grad_enabled()
        if trains and not (tracing.is_exporting() or in_functorch_transform()):
            self.rollback.remember()


class LeafForward(PolicyForward):
    """Bypasses the mode in torch's commonest layers, once such an input has run there with no cast.

    In eager mode a GPU waits for Python, and these layers make most of a network's calls. So all the checks
    are written out in one function: calls to helpers would cost measurable time.
    """

    _kind: tuple[Any, ...] = ()  # the dtypes, shape and flags of the last call
    _unchanged = False  # whether that call ran with no cast

    def __init__(self, module: nn.Module, policy: Policy, rollback: BufferRollback) -> None:
        super().__init__(module, policy, False, rollback)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs or mode_count() != 1 or in_functorch_transform():
            return PolicyForward.__call__(self, *args, **kwargs)
        mode = pop_mode()
        kind: tuple[Any, ...] = ()
        try:
            if type(mode) is CastMode and not mode.listeners and type(x := args[0]) is Tensor:
                policy, fp32, model, autocast_depth = mode.scope
                autocast_increment_nesting()
                plain = autocast_decrement_nesting() == autocast_depth and not fp32
                if plain and policy is self.policy and model is self.rollback:
                    state = self.module.__dict__
                    trains = state["training"], x.requires_grad and is_grad_enabled()
                    kind = (x.dtype, x.is_cpu, x.shape, trains, state.get("inplace"))
                    for param in state[PARAMETER_TABLE].values():
                        kind += (param is not None and param.dtype,)
                    if self._unchanged and kind == self._kind:
                        return self.__wrapped__(*args)
        finally:
            push_mode(mode)
        if not kind or kind == self._kind:
            return PolicyForward.__call__(self, *args)
        calls: list[bool] = []
        mode.as_given = calls
        try:
            result = self.__wrapped__(*args)
        finally:
            mode.as_given = None
        self._kind, self._unchanged = kind, all(calls)
        return result


def forward_for(
    module: nn.Module, policy: Policy, fp32: bool, rollback: BufferRollback
) -> Callable[..., Any]:
    general = PolicyForward(module, policy, fp32, rollback)
    if fp32 or getattr(general.__wrapped__, "__func__", None) is not type(module).forward:
        return general
    if type(module) is nn.Identity:
        return general.__wrapped__
    return (
        LeafForward(module, policy, rollback) if type(module) in _LEAVES and policy.level != "O0" else general
    )

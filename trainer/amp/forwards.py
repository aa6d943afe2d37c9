"""What takes the place of each module's `forward` in a decorated model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, autocast_decrement_nesting, autocast_increment_nesting, nn
from torch._C import _len_torch_function_stack, _pop_torch_function_stack, _push_on_torch_function_stack
from torch.compiler import is_dynamo_compiling

from trainer.amp import execute, tracing
from trainer.amp.mode import CastMode, active_mode, enter_scope
from trainer.amp.op_table import as_one_batch_norm
from trainer.amp.operands import cast
from trainer.amp.policy import Policy
from trainer.optim.rollback import BufferRollback

# Each makes one call, of an op that has 16-bit kernels on every device.
_LEAVES: dict[type, tuple[str, ...]] = {
    nn.Conv2d: ("conv2d", "depthwise_conv2d"),
    nn.Linear: ("linear",),
    nn.BatchNorm1d: ("batch_norm",),
    nn.BatchNorm2d: ("batch_norm",),
    nn.ReLU: ("relu",),
    nn.GELU: ("gelu",),
    nn.SiLU: ("silu",),
    nn.Hardswish: ("hardswish",),
    nn.Identity: (),
}


class PolicyForward:
    """A closure would not survive `deepcopy` or pickling.

    Every submodule that computes has one, because activation checkpointing recomputes them outside the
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
        # At O0 the mode would only cost time, except to note an exported graph's calls.
        if self.policy.level == "O0" and not tracing.is_exporting():
            self._remember_buffers()
            return self.__wrapped__(*args, **kwargs)
        if self.recurrent:
            # These compare their input's dtype with their weights' before any op runs.
            args = cast(args, next(self.module.parameters()).dtype)
        mode = active_mode()
        inside = mode is not None and mode.scope.model is self.rollback
        if mode is not None and inside and (mode.scope.fp32 or not self.fp32):
            return self.__wrapped__(*args, **kwargs)
        self._remember_buffers()
        with enter_scope(self.policy, self.fp32, self.rollback):
            if self.fp32 and self.policy.level != "O0":
                args, kwargs = cast(args, torch.float32), cast(kwargs, torch.float32)
            return self.__wrapped__(*args, **kwargs)

    def _remember_buffers(self) -> None:
        if self.module.training and torch.is_grad_enabled() and not tracing.is_exporting():
            self.rollback.remember()


class LeafForward(PolicyForward):
    """For torch's commonest layers: a call that needs no cast and no count goes round the mode.

    In eager mode a GPU waits for Python, and these are most of a network's calls. So the checks stand in one
    function, where each further call would show.
    """

    def __init__(self, module: nn.Module, policy: Policy, rollback: BufferRollback) -> None:
        super().__init__(module, policy, False, rollback)
        self.multiplies = isinstance(module, nn.Conv2d | nn.Linear)
        self.low, self.parameter_dtype = policy.low, policy.low if self.multiplies else torch.float32

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and not kwargs and _len_torch_function_stack() == 1:
            mode = _pop_torch_function_stack()
            try:
                if type(mode) is CastMode and not mode.listeners and type(x := args[0]) is Tensor:
                    policy, fp32, model, autocast_depth = mode.scope
                    autocast_increment_nesting()
                    plain = autocast_decrement_nesting() == autocast_depth and not fp32
                    if plain and policy is self.policy and model is self.rollback and x.dtype is self.low:
                        for param in self.module._parameters.values():
                            plain = plain and (param is None or param.dtype is self.parameter_dtype)
                        if plain and not (
                            self.multiplies and x.is_cpu and not execute._NATIVE_ON_CPU[x.dtype]
                        ):
                            return self.__wrapped__(x)
            finally:
                _push_on_torch_function_stack(mode)
        return PolicyForward.__call__(self, *args, **kwargs)


def forward_for(
    module: nn.Module, policy: Policy, fp32: bool, rollback: BufferRollback
) -> Callable[..., Any]:
    general = PolicyForward(module, policy, fp32, rollback)
    ops = _LEAVES.get(type(module))
    if fp32 or ops is None or getattr(general.__wrapped__, "__func__", None) is not type(module).forward:
        return general
    if not ops:
        return general.__wrapped__
    runs_low = all(policy.target(op, False) is policy.low for op in ops)
    fp32_statistics = all(
        each.dtype in (torch.float32, torch.int64) for each in module.buffers(recurse=False)
    )
    stored_low = policy.level == "O2" or not isinstance(module, nn.Conv2d | nn.Linear)
    if runs_low and stored_low and fp32_statistics and getattr(module, "padding_mode", "zeros") == "zeros":
        return LeafForward(module, policy, rollback)
    return general

"""Prepares a model for a policy: the dtype of its parameters, and the policy inside its forward."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from trainer import device as hardware
from trainer.amp import tracing
from trainer.amp.mode import active_mode, enter_scope
from trainer.amp.op_table import as_one_batch_norm
from trainer.amp.operands import CASTABLE, cast
from trainer.amp.policy import Policy
from trainer.errors import log_once
from trainer.optim import MultiPrecisionOptimizer, masters
from trainer.optim.groups import is_norm_layer
from trainer.optim.rollback import BufferRollback
from trainer.patterns import select

Model = TypeVar("Model", bound=nn.Module)


class _PolicyForward:
    """Takes the place of a module's `forward`. A closure would not survive `deepcopy` or pickling.

    Every submodule has one, because activation checkpointing recomputes them outside the model's
    own forward, and because users call parts of a model.
    """

    def __init__(self, module: nn.Module, policy: Policy, fp32: bool, rollback: BufferRollback) -> None:
        inner = module.forward
        self.__wrapped__: Callable[..., Any] = (
            inner.__wrapped__ if isinstance(inner, _PolicyForward) else inner
        )
        if isinstance(module, nn.SyncBatchNorm) and not isinstance(inner, _PolicyForward):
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


def decorate(model: Model, policy: Policy, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Change a model in place so that calling it applies the policy, and return it.

    At O2 the parameters become 16-bit, except those of norm layers and `fp32_modules`. Their fp32
    values become the masters of `optimizer`, or of an optimizer that is built later.
    """
    if policy.level == "O2" and optimizer is not None and not isinstance(optimizer, MultiPrecisionOptimizer):
        raise TypeError(
            f"{type(optimizer).__name__} keeps no fp32 masters, so small updates would be lost at O2. "
            "Use an optimizer from trainer.optim, or level O1."
        )
    _store_parameters(model, policy)
    if isinstance(optimizer, MultiPrecisionOptimizer):
        optimizer.adopt_masters()
    attach_policy(model, policy)
    return model


def attach_policy(model: nn.Module, policy: Policy) -> None:
    """`decorate` without its change of dtypes, for engines that supply low copies themselves."""
    fp32_modules = _fp32_modules(model, policy)
    rollback = BufferRollback(model)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        module.forward = _PolicyForward(module, policy, module in fp32_modules, rollback)
    on_cpu = all(param.is_cpu for param in model.parameters())
    if policy.level != "O0" and on_cpu and not hardware.cpu_has_low_matmul(policy.low):
        log_once(
            f"This processor has no {policy.dtype} matmul, so those ops accumulate in fp32 kernels: "
            "16 bits save memory here, but not time.",
            logging.INFO,
        )


def _fp32_modules(model: nn.Module, policy: Policy) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return {modules[name] for name in select(modules, policy.fp32_modules, "amp.fp32_modules")}


def low_parameters(model: nn.Module, policy: Policy) -> list[nn.Parameter]:
    """Those that the policy stores in 16 bits."""
    keepers = _fp32_modules(model, policy) | set(filter(is_norm_layer, model.modules()))
    kept = {id(param) for module in keepers for param in module.parameters(recurse=False)}
    return [
        p for p in model.parameters() if policy.level == "O2" and p.dtype in CASTABLE and id(p) not in kept
    ]


def _store_parameters(model: nn.Module, policy: Policy) -> None:
    lazy = [name for name, param in model.named_parameters() if nn.parameter.is_lazy(param)]
    if lazy:
        raise ValueError(
            f"{lazy[0]} is lazy and has no values yet. Call the model once before decorating it."
        )
    low = {id(param) for param in low_parameters(model, policy)}
    for param in model.parameters():
        if param.dtype in CASTABLE:
            masters.store_as(param, policy.low if id(param) in low else torch.float32)
            masters.accumulate_grads_in(param, torch.float32 if policy.master_grad else param.dtype)

"""Applies a policy: to a model's parameters and forward pass, or to a block of code."""

from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import nn

from trainer.amp import custom_functions
from trainer.amp.forwards import PolicyForward, forward_for
from trainer.amp.mode import enter_scope
from trainer.amp.operands import CASTABLE
from trainer.amp.policy import Policy
from trainer.compat.torch_private import before_data_parallel
from trainer.config.patterns import select
from trainer.optim import masters, with_masters
from trainer.optim.groups import is_norm_layer
from trainer.optim.rollback import BufferRollback

Model = TypeVar("Model", bound=nn.Module)
_PolicyForward = PolicyForward  # Older pickles of whole models use this name.


def decorate(model: Model, policy: Policy, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Change a model in place so that calling it applies the policy, and return it.

    At O2 the parameters become 16-bit, except those of norm layers and `fp32_modules`. Their fp32
    values become the masters of `optimizer`, which may be any torch optimizer, or of one that is built
    later and stepped by a `LossScaler`.
    """
    _store_parameters(model, policy)
    if optimizer is not None:
        with_masters(optimizer).adopt_masters()
    attach_policy(model, policy)
    return model


def auto_cast(policy: Policy) -> AbstractContextManager[None]:
    """Apply a policy to code outside a decorated model. In nested blocks the innermost policy holds."""
    if not torch.compiler.is_compiling():
        custom_functions.adopt_new()
    return enter_scope(policy, False, None)


def attach_policy(model: nn.Module, policy: Policy) -> None:
    """`decorate` without its change of dtypes, for engines that make their own 16-bit copies."""
    fp32_modules = _fp32_modules(model, policy)
    rollback = BufferRollback(model)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        module.forward = forward_for(module, policy, module in fp32_modules, rollback)
        before_data_parallel(module, _refuse_replicas)
    custom_functions.adopt()


def _refuse_replicas() -> None:
    raise TypeError(
        "nn.DataParallel cannot run a decorated model: each replica would use the first device's weights. "
        "Use DistributedDataParallel, or distributed.nproc in the trainer."
    )


def _fp32_modules(model: nn.Module, policy: Policy) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return {modules[name] for name in select(modules, policy.fp32_modules, "amp.fp32_modules")}


def low_parameters(model: nn.Module, policy: Policy) -> list[nn.Parameter]:
    """The parameters that the policy stores in 16 bits."""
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

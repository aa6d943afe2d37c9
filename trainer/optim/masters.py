"""Keeps a parameter's fp32 value while the parameter itself is stored in 16 bits."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import load_weights, version_of

LOW_DTYPES = (torch.float16, torch.bfloat16)

# The attributes that link a 16-bit parameter to its fp32 value, with or without an optimizer.
_LINK = "_ampclas_master"
_VERSION = "_ampclas_master_version"


def fp32_value(param: Tensor) -> Tensor:
    """The most precise value known for a parameter.

    That is its master, except in elements that were overwritten and no longer match it.
    """
    value = param.detach()
    master = getattr(param, _LINK, None)
    if value.dtype not in LOW_DTYPES:
        return value
    if master is None or master.shape != value.shape:
        return value.float()
    master = master.to(value.device)
    return torch.empty_like(value, dtype=torch.float32).copy_(
        torch.where(master.to(value.dtype) == value, master, value)
    )


def linked_value(param: Tensor) -> Tensor:
    """`fp32_value` without the copy, for a parameter that an optimizer has just stepped."""
    master: Any = getattr(param, _LINK, None)
    return master if is_linked(param, master) and master.device == param.device else fp32_value(param)


def link(param: Tensor, master: Tensor | None) -> None:
    """Record that the parameter, as it is now, is this master rounded."""
    setattr(param, _LINK, master)
    setattr(param, _VERSION, version_of(param))


def is_linked(param: Tensor, master: Tensor | None) -> bool:
    """Whether this is the parameter's master, and nothing has written to the parameter since."""
    return (
        master is not None
        and getattr(param, _LINK, None) is master
        and getattr(param, _VERSION) == version_of(param)
    )


def store_as(param: Tensor, dtype: torch.dtype) -> None:
    """Change a parameter's storage dtype in place, and lose nothing."""
    if param.dtype is not dtype:
        value = fp32_value(param)
        param.grad = None
        param.data = value.to(dtype)
        # The value waits on the host until an optimizer adopts it: frozen weights cost no device memory.
        link(param, value.cpu() if dtype in LOW_DTYPES else None)


def accumulate_grads_in(param: Any, dtype: torch.dtype) -> None:
    # Once set, `grad_dtype` no longer follows the parameter's dtype, so it is set only when it must be.
    if param.grad_dtype is not dtype:
        param.grad = None
        param.grad_dtype = dtype


def fp32_state_dict(model: nn.Module, shared: bool = False) -> dict[str, Tensor]:
    """The model's `state_dict`, with the fp32 value in place of each 16-bit parameter.

    With `shared`, those are the masters themselves where there are any, and not copies.
    """
    return {
        key: linked_value(value) if shared else fp32_value(value)
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }


def copy_with(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A copy of the model that holds these weights. Its parameters share memory with `weights`."""
    held = {
        id(param): nn.Parameter(weights[name].detach().to(param.device), param.requires_grad)
        for name, param in model.named_parameters()
    }
    copied = copy.deepcopy(model, held)
    buffers = {name: weights[name] for name, _ in copied.named_buffers() if name in weights}
    load_weights(copied, buffers, strict=False)
    return copied


def release(model: nn.Module) -> None:
    """Free a decorated model's weights now. Its forwards form cycles, which Python collects late."""
    for param in model.parameters():
        param.data = param.new_empty(0)
        link(param, None)
    for module in model.modules():
        vars(module).pop("forward", None)

"""Smooth activations of 16-bit values as tables of their results and slopes, by `activations.c`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.compat.torch_private import is_view
from trainer.kernels import first_use
from trainer.kernels.cpu.gradients import by_torch, needs_torch
from trainer.kernels.native import call


def activate(func: Any, x: Tensor, inplace: bool = False, **options: str) -> Tensor | None:
    """`func(x)`, or None for a call that is not served."""
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    trains = x.requires_grad and torch.is_grad_enabled()
    if not dense or (inplace and trains and (x.is_leaf or is_view(x))):
        return None
    if not first_use.passes_rehearsal("activation", x.dtype, _rehearse):
        return None
    if trains:
        return _Activation.apply(x, func, tuple(options.items()), inplace)[0]
    if inplace:
        torch.autograd.graph.increment_version(x)
    results, _ = _tables(func, tuple(options.items()), x.dtype)
    return _look_up(x if inplace else torch.empty_like(x), x, None, results)


@functools.cache
def _tables(func: Any, options: tuple[tuple[str, str], ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result and the slope for each pattern of 16 bits."""
    unsaved = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.inference_mode(False), torch.enable_grad(), unsaved:
        x = torch.arange(2**16, device="cpu").to(torch.int16).view(dtype).double().requires_grad_()
        result = func(x, **dict(options))
        return result.detach().to(dtype), torch.autograd.grad(result.sum(), x)[0].float()


def _look_up(out: Tensor, x: Tensor, kept: Tensor | None, results: Tensor) -> Tensor:
    call("cpu/activations", "look_up", out, x, kept, results, x.numel(), dtype=x.dtype)
    return out


def _times_slope(grad: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
    out = torch.empty_like(x)
    grad = grad if grad.stride() == x.stride() else out.copy_(grad)
    call("cpu/activations", "times_slope", out, x, grad, slopes, x.numel(), dtype=x.dtype)
    return out


class _Activation(torch.autograd.Function):
    """An in-place call also returns its copy of the input, so that a second derivative can reach that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, func: Any, options: Any, inplace: bool) -> tuple[Tensor, Tensor | None]:
        other, (results, ctx.slopes) = torch.empty_like(x), _tables(func, options, x.dtype)
        ctx.function = functools.partial(func, **dict(options))
        ctx.save_for_backward(other if inplace else x)
        ctx.set_materialize_grads(False)
        if not inplace:
            return _look_up(other, x, None, results), None
        ctx.mark_dirty(x)
        return _look_up(x, x, other, results), other

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return of_copy, None, None, None
        (x,) = ctx.saved_tensors
        slope: Any = (
            by_torch(ctx.function, [x], grad)[0] if needs_torch(grad) else _times_slope(grad, x, ctx.slopes)
        )
        return slope if of_copy is None else slope + of_copy, None, None, None


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    x, grad = first_use.made_up(dtype, (203,), (203,))
    results, slopes = _tables(F.silu, (), dtype)
    actual = [_look_up(torch.empty_like(x), x, None, results), _times_slope(grad, x, slopes)]
    return actual, [F.silu(x), torch.ops.aten.silu_backward(grad, x)]

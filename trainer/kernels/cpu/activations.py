"""Passes over large 16-bit tensors that torch makes slowly in training: smooth activations, and pooling."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.compat.torch_private import is_view
from trainer.kernels import first_use
from trainer.kernels.native import DTYPE_CODES, call

_SMALLEST = 2**17  # values, below which there is nothing to gain


def faster_call(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Tensor] | None:
    """The same call by a faster way, if there is one."""
    x = args[0] if args else None
    if func not in _WAYS or not isinstance(x, Tensor) or not first_use.is_concrete(x):
        return None
    trains = x.requires_grad and torch.is_grad_enabled() and not x.is_leaf
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return _WAYS[func](*args, **kwargs) if trains and dense and x.numel() >= _SMALLEST else None


def _activation(func: Any, x: Tensor, inplace: bool = False, **options: str) -> Callable[[], Tensor] | None:
    if (inplace and is_view(x)) or not _is_trusted(x.dtype):
        return None
    return lambda: _Activation.apply(x, func, tuple(options.items()), inplace)[0]


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Callable[[], Tensor] | None:
    over_pixels = x.dim() == 4 and dim in ((2, 3), [2, 3], (-2, -1), [-2, -1]) and not others
    return functools.partial(_MeanOfPixels.apply, x, keepdim) if over_pixels else None


def _pool(x: Tensor, output_size: Any) -> Callable[[], Tensor] | None:
    return _mean(x, (2, 3), True) if output_size in (1, (1, 1), [1, 1]) else None


_WAYS: dict[Any, Callable[..., Callable[[], Tensor] | None]] = {
    **{func: functools.partial(_activation, func) for func in (F.silu, F.gelu, F.mish)},
    F.adaptive_avg_pool2d: _pool,
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
}


@functools.cache
def _tables(func: Any, options: tuple[tuple[str, str], ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result and the slope for each pattern of 16 bits."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        x = torch.arange(2**16, device="cpu").to(torch.int16).view(dtype).double().requires_grad_()
        result = func(x, **dict(options))
        return result.detach().to(dtype), torch.autograd.grad(result.sum(), x)[0].float()


def _look_up(out: Tensor, x: Tensor, kept: Tensor | None, results: Tensor) -> Tensor:
    call("cpu/activations", "look_up", out, x, kept, results, x.numel())
    return out


def _times_slope(grad: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
    out = torch.empty_like(x)
    grad = grad if grad.stride() == x.stride() else out.copy_(grad)
    call("cpu/activations", "times_slope", out, x, grad, slopes, x.numel(), DTYPE_CODES[x.dtype])
    return out


class _Activation(torch.autograd.Function):
    """In place, the copy of its input is a result too, which is how a second derivative reaches the input."""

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
        if torch.is_grad_enabled():  # Only torch's own can be differentiated again.
            (grad,) = torch.autograd.grad(ctx.function(x), x, grad, create_graph=True)
        else:
            grad = _times_slope(grad, x, ctx.slopes)
        return grad if of_copy is None else grad + of_copy, None, None, None


class _MeanOfPixels(torch.autograd.Function):
    """torch writes this gradient out in full with the channels first, and is slow to add it to another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3), keepdim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, channels, height, width = ctx.shape
        return (grad / (height * width)).reshape(images, channels, 1, 1).expand(ctx.shape), None


def _is_trusted(dtype: torch.dtype) -> bool:
    def rehearse() -> tuple[list[Tensor], list[Tensor]]:
        x, grad = first_use.made_up(dtype, (203,), (203,))
        results, slopes = _tables(F.silu, (), dtype)
        actual = [_look_up(torch.empty_like(x), x, None, results), _times_slope(grad, x, slopes)]
        return actual, [F.silu(x), torch.ops.aten.silu_backward(grad, x)]

    return first_use.passes_rehearsal("activation", dtype, rehearse)

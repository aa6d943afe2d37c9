"""Pooling of 16-bit images in channels_last, and the gates that scale them by what was pooled.

Each function takes the arguments of torch's, and returns None for a call that it does not serve.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.cpu import sums
from trainer.kernels.cpu.geometry import LAYOUT, Window, patches, with_channels_together
from trainer.kernels.cpu.gradients import by_torch, needs_torch
from trainer.kernels.native import call

_FEWEST_CHANNELS = 16  # The kernel reads whole vectors.
_MOST_TAPS = 256  # A byte says which tap won.


def _is_served(x: Tensor) -> bool:
    return x.dim() == 4 and x.is_contiguous(memory_format=LAYOUT) and not x.is_contiguous()


def max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    kernel, steps, pads, gaps = (
        tuple(each) if isinstance(each, list | tuple) else (each, each)
        for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if return_indices or gaps != (1, 1) or not len(kernel) == len(steps) == len(pads) == 2:
        return None
    if not (_is_served(x) and x.shape[1] >= _FEWEST_CHANNELS and kernel[0] * kernel[1] <= _MOST_TAPS):
        return None
    windows = []
    for size, taps, step, pad in zip(x.shape[2:], kernel, steps, pads, strict=True):
        if not (step > 0 and 0 <= 2 * pad <= taps and 0 < taps <= size + 2 * pad):
            return None
        last = (size + 2 * pad - taps + (step - 1 if ceil_mode else 0)) // step
        # As in torch, a last window that would start in the padding is left out.
        windows.append(Window(last + (last * step < size + pad), step, -pad, taps))
    return (
        MaxPool.apply(x, windows) if first_use.passes_rehearsal("max pooling", x.dtype, _rehearse) else None
    )


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: Sequence[Window]) -> Tensor:
        result, winners = _pool(x, windows)
        ctx.save_for_backward(winners)
        ctx.windows, ctx.shape = windows, x.shape
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unpool = _unpool_by_torch if needs_torch(grad) else _unpool
        return unpool(grad, ctx.saved_tensors[0], ctx.windows, ctx.shape), None


def _pool(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], windows[0].positions, windows[1].positions)
    result = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=LAYOUT)
    winners = torch.empty_like(result, dtype=torch.uint8)
    call("cpu/pooling", "max_pool", *patches(x, windows), result, winners, dtype=x.dtype)
    return result, winners


def _unpool(grad: Tensor, winners: Tensor, windows: Sequence[Window], shape: torch.Size) -> Tensor:
    result = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=LAYOUT)
    grad = grad.contiguous(memory_format=LAYOUT)
    call("cpu/pooling", "max_pool_backward", *patches(result, windows), grad, winners, dtype=grad.dtype)
    return result


def _unpool_by_torch(grad: Tensor, winners: Tensor, windows: Sequence[Window], shape: torch.Size) -> Tensor:
    tops, lefts = (
        each.start + each.step * torch.arange(each.positions, device=grad.device) for each in windows
    )
    taps, across = winners.long(), windows[1].taps
    pixels = ((tops[:, None] + taps // across) * shape[3] + lefts + taps % across).flatten(2)
    zeros = torch.zeros(*shape[:2], shape[2] * shape[3], dtype=torch.float32, device=grad.device)
    return zeros.scatter_add(2, pixels, grad.float().reshape(pixels.shape)).reshape(shape)


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    x, grad = map(with_channels_together, first_use.made_up(dtype, (2, 21, 7, 6), (2, 21, 4, 3)))
    windows = [Window(4, 2, -1, 3), Window(3, 2, -1, 3)]
    result, winners = _pool(x, windows)
    operands = (grad, winners, windows, x.shape)
    return [result, _unpool(*operands)], [F.max_pool2d(x, 3, 2, 1), _unpool_by_torch(*operands).to(dtype)]


def mean(x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    over_pixels = dim in ((2, 3), [2, 3], (-2, -1), [-2, -1], (-1, -2), [-1, -2]) and not others
    if not (over_pixels and _is_served(x) and sums.is_trusted(x.dtype)):
        return None
    return MeanOfPixels.apply(x, keepdim, torch.contiguous_format)


def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor | None:
    served = output_size in (1, (1, 1), [1, 1]) and _is_served(x) and sums.is_trusted(x.dtype)
    return MeanOfPixels.apply(x, True, LAYOUT) if served else None


class MeanOfPixels(torch.autograd.Function):
    """torch writes this gradient out in full with the channels first, and is slow to add it to another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool, layout: torch.memory_format) -> Tensor:
        images, channels, height, width = ctx.shape = x.shape
        means = sums.of_sets(x, None, images, channels).div_(height * width)
        return (means[:, :, None, None] if keepdim else means).to(x.dtype, memory_format=layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, channels, height, width = ctx.shape
        return (grad / (height * width)).reshape(images, channels, 1, 1).expand(ctx.shape), None, None


def multiply(x: Tensor, gate: Any = None, **others: Any) -> Tensor | None:
    """Serves only images times a value for each image and channel, as in squeeze-and-excitation."""
    if others or not (isinstance(gate, Tensor) and _is_served(x) and gate.shape == (*x.shape[:2], 1, 1)):
        return None
    plain = first_use.is_concrete(gate) and gate.is_cpu and gate.dtype == x.dtype
    return Gate.apply(x, gate) if plain and gate.requires_grad and sums.is_trusted(x.dtype) else None


class Gate(torch.autograd.Function):
    """torch writes out every product before it sums them for the gate's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        if needs_torch(grad):
            return tuple(by_torch(torch.mul, (x, gate), grad))
        grad = grad.contiguous(memory_format=LAYOUT)
        return grad * gate, sums.of_sets(x, grad, *x.shape[:2]).to(gate.dtype).view(gate.shape)

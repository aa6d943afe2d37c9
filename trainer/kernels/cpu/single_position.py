"""A convolution whose output has one position, as a matrix product over the taps that touch its input.

The last stage of a network on small images is like this, as is every squeeze-and-excitation block. There the
CPU's convolution spends most of its time on padding, and on laying the weights out anew.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST_WEIGHT = 2**14  # below it, there is nothing to gain


def applies(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> bool:
    """Only in training, so that a trained model's scores stay those of torch's own convolution."""
    if not (x.dim() == len(stride) + 2 == len(padding) + 2 == 4 and x.shape[1] == weight.shape[1]):
        return False
    for side, taps, step, pad in zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True):
        if not (0 <= side + 2 * pad - taps < step and pad < taps):
            return False
    large = weight.numel() >= _SMALLEST_WEIGHT and all(gap == 1 for gap in dilation)
    return large and x.is_cpu and weight.requires_grad and torch.is_grad_enabled()


class Convolution(torch.autograd.Function):
    """It computes in fp32, and saves its operands as they came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        pixels, taps = (_as_rows(part) for part in _touching(x, weight, padding))
        result = F.linear(pixels, taps, None if bias is None else bias.float())
        return result[:, :, None, None].to(x.dtype, copy=True)  # A view could not be changed in place later.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pixels, taps = _touching(x, weight, ctx.padding)
        rows, grad_x, grad_weight = grad.flatten(1).float(), torch.zeros_like(x), torch.zeros_like(weight)
        into_x, into_weight = _touching(grad_x, grad_weight, ctx.padding)
        into_x.copy_((rows @ _as_rows(taps)).view(pixels.shape))
        into_weight.copy_((rows.mT @ _as_rows(pixels)).view(taps.shape))
        return grad_x, grad_weight, rows.sum(0).to(x.dtype) if ctx.needs_input_grad[2] else None, None


def _touching(x: Tensor, weight: Tensor, padding: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The pixels under the kernel and the taps over them, with channels last."""
    top, left = padding
    height, width = min(x.shape[2], weight.shape[2] - top), min(x.shape[3], weight.shape[3] - left)
    taps = weight[:, :, top : top + height, left : left + width]
    return x[:, :, :height, :width].permute(0, 2, 3, 1), taps.permute(0, 2, 3, 1)


def _as_rows(part: Tensor) -> Tensor:
    return part.float().flatten(1)

"""A dense 2-d convolution in training. The shapes alone decide which way each of its three products goes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.cpu import patches, winograd
from trainer.kernels.cpu.geometry import LAYOUT, Geometry

_SMALLEST = 2**22  # multiplications, below which there is nothing to gain
_SHORTEST_PATCH = 24  # values, below which oneDNN's weight gradient is the faster


def applies(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> bool:
    """Only in training, so that a trained model's scores stay those of torch's own convolution."""
    if not (
        x.dim() == 4 and len(stride) == len(padding) == len(dilation) == 2 and x.shape[1] == weight.shape[1]
    ):
        return False
    if not (
        torch.is_grad_enabled() and x.is_cpu and weight.is_cpu and min(*stride, *dilation) > 0 <= min(padding)
    ):
        return False
    height, width = Geometry(stride, padding, dilation).out_size(x, weight)
    large = min(height, width) > 0 and x.shape[0] * height * width * weight.numel() >= _SMALLEST
    return large and weight.numel() >= _SHORTEST_PATCH * weight.shape[0]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Sequence[int]) -> Tensor:
    """The result is laid out as torch's would be."""
    result = Convolution.apply(x, weight, bias, *map(list, geometry))
    return (
        result
        if x.stride(1) == 1 or (weight.stride(1) == 1 and not weight.is_contiguous())
        else result.contiguous()
    )


class Convolution(torch.autograd.Function):
    """It computes in fp32, and saves its operands as they came."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, dilation
        return forward(x, weight, bias, stride, padding, dilation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands: Any = (grad.contiguous(memory_format=LAYOUT), *ctx.saved_tensors, *ctx.geometry)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        again = torch.is_grad_enabled()  # Only torch's own kernels can be differentiated again.
        grad_x = (_by_torch(0, *operands) if again else input_gradient(*operands)) if for_x else None
        return (
            grad_x if grad_x is None or operands[1].stride(1) == 1 else grad_x.contiguous(),
            (_by_torch(1, *operands) if again else weight_gradient(*operands)) if for_weight else None,
            grad.permute(0, 2, 3, 1).flatten(0, 2).sum(0) if for_bias else None,
            *[None] * 3,
        )


@torch.library.custom_op("ampclas::convolution", mutates_args=())
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    geometry = Geometry(stride, padding, dilation)
    sound = bias is None or (bias.shape == weight.shape[:1] and bias.is_cpu)  # Otherwise torch has the error.
    if sound and winograd.is_faster(x, weight, geometry) and _is_trusted(x.dtype):
        return winograd.forward(x.contiguous(memory_format=LAYOUT), weight, bias, geometry)
    return _forward_by_torch(x, weight, bias, geometry)


@torch.library.custom_op("ampclas::convolution_input_gradient", mutates_args=())
def input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    geometry = Geometry(stride, padding, dilation)
    if winograd.is_faster(x, weight, geometry) and _is_trusted(x.dtype):
        return winograd.input_gradient(grad.contiguous(memory_format=LAYOUT), weight, geometry)
    return _by_torch(0, grad, x, weight, *geometry)


@torch.library.custom_op("ampclas::convolution_weight_gradient", mutates_args=())
def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    geometry = Geometry(stride, padding, dilation)
    if not _is_trusted(x.dtype):
        return _by_torch(1, grad, x, weight, *geometry)
    way = winograd if winograd.is_faster(x, weight, geometry) else patches
    return way.weight_gradient(
        *(each.contiguous(memory_format=LAYOUT) for each in (grad, x)), weight, geometry
    )


forward.register_fake(lambda x, weight, _bias, *geometry: Geometry(*geometry).empty_result(x, weight))
input_gradient.register_fake(lambda _grad, x, *_: torch.empty_like(x, memory_format=LAYOUT))
weight_gradient.register_fake(lambda _grad, _x, weight, *_: torch.empty_like(weight, memory_format=LAYOUT))


def _forward_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    wide = F.conv2d(x.float(), weight.float(), None if bias is None else bias.float(), *geometry)
    return wide.to(x.dtype, memory_format=LAYOUT)


def _by_torch(which: int, grad: Tensor, x: Tensor, weight: Tensor, *geometry: Sequence[int]) -> Tensor:
    """The gradient of the input, or of the weight."""
    # For the input's, only the input's shape and layout are read.
    wide = (
        torch.empty_like(x, dtype=torch.float32) if which == 0 and not torch.is_grad_enabled() else x.float()
    )
    wanted = [which == 0, which == 1, False]
    grads = torch.ops.aten.convolution_backward(
        grad.float(), wide, weight.float(), None, *geometry, False, [0, 0], 1, wanted
    )
    return grads[which].to(x.dtype, memory_format=LAYOUT)


def _is_trusted(dtype: torch.dtype) -> bool:
    def rehearse() -> tuple[list[Tensor], list[Tensor]]:
        made_up = first_use.made_up(dtype, (2, 17, 7, 6), (19, 17, 3, 3), (2, 19, 7, 4))
        x, weight, grad = (each.contiguous(memory_format=LAYOUT) for each in made_up)
        geometry, bias = Geometry([1, 1], [1, 0], [1, 1]), weight[:, 0, 0, 0]
        for_x, for_weight = (_by_torch(which, grad, x, weight, *geometry) for which in (0, 1))
        actual, expected = [patches.weight_gradient(grad, x, weight, geometry)], [for_weight]
        if dtype is not torch.float32:
            actual += [
                winograd.forward(x, weight, bias, geometry),
                winograd.input_gradient(grad, weight, geometry),
            ]
            actual += [winograd.weight_gradient(grad, x, weight, geometry)]
            expected += [_forward_by_torch(x, weight, bias, geometry), for_x, for_weight]
        return actual, expected

    return first_use.passes_rehearsal("convolution", dtype, rehearse)

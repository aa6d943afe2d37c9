"""A 2-d convolution on a CPU, each of whose three products goes to the kernel that is fastest for it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use, native
from trainer.kernels.cpu import choice, depthwise, direct, sums, winograd
from trainer.kernels.cpu.geometry import LAYOUT, Geometry, suggests_channels_last, with_channels_together
from trainer.kernels.cpu.gradients import by_torch, needs_torch
from trainer.kernels.cpu.torch_convolution import ByTorch

_PORTABLE = ByTorch(torch.float32)
# Each kernel's name, and the weight's shape and geometry for its first-use check. They fill no whole tile.
_REHEARSALS = {
    direct: ("direct convolution", (19, 34, 3, 2), Geometry((2, 1), (1, 0), (1, 2))),
    winograd: ("winograd convolution", (19, 34, 3, 3), Geometry((1, 1), (1, 0), (1, 1))),
    depthwise: ("depthwise convolution", (34, 1, 3, 3), Geometry((2, 1), (1, 1), (1, 1), 34)),
}


def applies(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> bool:
    """Whether `Convolution` serves this call. torch gets the rare and invalid ones, and words the errors."""
    stride, padding, dilation, groups = geometry
    if not (x.dim() == weight.dim() == 4 and len(stride) == len(padding) == len(dilation) == 2):
        return False
    if not (min(*stride, *dilation, groups) > 0 <= min(padding) and x.numel() and weight.numel()):
        return False
    fits = x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    alike = all(each.is_cpu and each.dtype == x.dtype for each in (x, weight, bias) if each is not None)
    return fits and alike and min(geometry.result_shape(x, weight)) > 0 and not first_use.is_transformed()


class Convolution(torch.autograd.Function):
    """Sums in fp32, saves its operands without widening them, and gives its result torch's layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.geometry = geometry
        # On grey images, a weight of one tap has no layout, whatever its strides.
        by_weight = x.shape[1] * weight.shape[2] * weight.shape[3] > 1 and suggests_channels_last(weight)
        ctx.channels_last = by_weight or suggests_channels_last(x)
        result = _forward(x, weight, bias, *geometry)
        return result if ctx.channels_last else result.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        if needs_torch(grad):
            grads = by_torch(lambda *wide: F.conv2d(*wide, *ctx.geometry), (x, weight, bias), grad)
            return *grads, *[None] * 4
        grad, (for_x, for_weight, for_bias) = with_channels_together(grad), ctx.needs_input_grad[:3]
        grad_x = _gradient(grad, x, weight, False, *ctx.geometry) if for_x else None
        return (
            grad_x if grad_x is None or ctx.channels_last else grad_x.contiguous(),
            _gradient(grad, x, weight, True, *ctx.geometry) if for_weight else None,
            sums.of_rows(grad.permute(0, 2, 3, 1).flatten(0, 2)) if for_bias else None,
            *[None] * 4,
        )


@native.operator("convolution", lambda x, weight, _, *geometry: Geometry(*geometry).empty_result(x, weight))
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    x, weight = with_channels_together(x), with_channels_together(weight)
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), groups)
    bias = None if bias is None else bias.contiguous()
    return _kernel("forward", x, weight, geometry).forward(x, weight, bias, geometry)


def _empty_gradient(_grad: Tensor, x: Tensor, weight: Tensor, of_weight: bool, *_: Any) -> Tensor:
    return torch.empty_like(weight if of_weight else x, memory_format=LAYOUT)


@native.operator("convolution_gradient", _empty_gradient)
def _gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    of_weight: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """The gradient of the weight or of the input. Each reads the values of only the other operand."""
    grad = with_channels_together(grad)
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), groups)
    if of_weight:
        x = with_channels_together(x)
        return _kernel("weight_gradient", x, weight, geometry).weight_gradient(grad, x, weight, geometry)
    weight = with_channels_together(weight)
    return _kernel("input_gradient", x, weight, geometry).input_gradient(grad, x, weight, geometry)


def _kernel(direction: choice.Direction, x: Tensor, weight: Tensor, geometry: Geometry) -> Any:
    kernel = choice.convolution_kernel(direction, x, weight, geometry)
    if kernel not in _REHEARSALS:
        return kernel
    name = _REHEARSALS[kernel][0]
    trusted = first_use.passes_rehearsal(name, x.dtype, lambda dtype: _rehearse(kernel, dtype))
    return kernel if trusted else _PORTABLE


def _rehearse(kernel: Any, dtype: torch.dtype) -> first_use.Results:
    _, shape, geometry = _REHEARSALS[kernel]
    x, weight = map(with_channels_together, first_use.made_up(dtype, (2, 34, 7, 6), shape))
    grad, bias = first_use.made_up(dtype, geometry.empty_result(x, weight).shape, shape[:1])
    operands = (with_channels_together(grad), x, weight, geometry)

    def results(way: Any) -> list[Tensor]:
        gradients = [way.input_gradient(*operands), way.weight_gradient(*operands)]
        return [way.forward(x, weight, bias, geometry), *gradients]

    return results(kernel), results(_PORTABLE)

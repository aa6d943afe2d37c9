"""A 16-bit convolution whose groups have one channel or a few, and its gradients, by `depthwise.c`."""

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry, patches
from trainer.kernels.native import call


def fits(weight: Tensor, geometry: Geometry) -> bool:
    """Each group must have as many filters as channels, and whole groups must fill a vector."""
    members = weight.shape[1]
    square = weight.shape[0] == geometry.groups * members
    return square and members in (1, 2, 4, 8) and geometry.groups > 1 and weight.itemsize == 2


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result = geometry.empty_result(x, weight)
    images = (*patches(x, geometry.windows(x.shape, weight.shape)), *patches(result))
    taps = (weight, *weight.stride())
    call("cpu/depthwise", "convolve", *images, *taps, bias, weight.shape[1], False, dtype=x.dtype)
    return result


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result, phases = geometry.phases(x, weight)
    by_filter, by_member, by_row, by_column = weight.stride()
    for down, across in phases:
        slopes = patches(grad, (down.over_result, across.over_result))
        pixels = patches(result, (down.pixels, across.pixels))
        first = weight.data_ptr() + (down.first_tap * by_row + across.first_tap * by_column) * weight.itemsize
        taps = (first, by_filter, by_member, down.tap_step * by_row, across.tap_step * by_column)
        call("cpu/depthwise", "convolve", *slopes, *pixels, *taps, None, weight.shape[1], True, dtype=x.dtype)
    return result


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result = torch.empty_like(weight, memory_format=LAYOUT)
    images = (*patches(x, geometry.windows(x.shape, weight.shape)), *patches(grad))
    taps = (result, *result.stride(), None, weight.shape[1], False)
    call("cpu/depthwise", "weight_gradient", *images, *taps, dtype=x.dtype)
    return result

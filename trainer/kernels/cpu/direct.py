"""Any 2-d convolution and its gradients as matrix products over patches, by `products.c`.

Taps that only ever meet padding are left out, which is most of them in the last stages on small images.
"""

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry, Window, axis, matrix, patches
from trainer.kernels.native import call


def _trimmed(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[list[Window], Tensor]:
    """The windows of the taps that meet the input, and those taps."""
    (top, down), (left, across) = geometry.trimmed_windows(x.shape, weight.shape)
    if (down.taps, across.taps) != weight.shape[2:]:
        weight = weight[:, :, top : top + down.taps, left : left + across.taps]
    return [down, across], weight


def _filters(weight: Tensor, groups: int) -> tuple[int, ...]:
    """A matrix with a row for each filter of a group."""
    filters, pitch = weight.shape[0] // groups, weight.stride(0)
    if weight.is_contiguous(memory_format=LAYOUT):
        return matrix(weight, filters, weight.numel() // weight.shape[0], pitch, filters * pitch)
    address, _, _, *rest = patches(weight, [Window(1, taps=taps) for taps in weight.shape[2:]])
    return (address, filters * pitch, filters, *rest)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result, groups = geometry.empty_result(x, weight), geometry.groups
    windows, taps = _trimmed(x, weight, geometry)
    matrices = (*patches(x, windows, groups), *_filters(taps, groups), *patches(result, None, groups))
    call("cpu/products", "product", *matrices, bias, groups, False, False, dtype=x.dtype)
    return result


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    (result, phases), groups = geometry.phases(x, weight), geometry.groups
    filters, (by_filter, _, by_row, by_column) = weight.shape[0] // groups, weight.stride()
    for down, across in phases:
        # The weight is read as a matrix with a row for each of the phase's taps and each filter.
        first = weight.data_ptr() + (down.first_tap * by_row + across.first_tap * by_column) * weight.itemsize
        taps = (first, filters * by_filter, down.over_result.taps, down.tap_step * by_row, weight.shape[1])
        rows = (*axis(across.over_result.taps, across.tap_step * by_column), *axis(filters, by_filter))
        slopes = patches(grad, (down.over_result, across.over_result), groups)
        pixels = patches(result, (down.pixels, across.pixels), groups)
        matrices = (*slopes, *taps, *rows, *pixels)
        call("cpu/products", "product", *matrices, None, groups, False, True, dtype=x.dtype)
    return result


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    result, groups = torch.empty_like(weight, memory_format=LAYOUT), geometry.groups
    windows, taps = _trimmed(x, result, geometry)
    sums = result if taps is result else torch.empty_like(taps, memory_format=LAYOUT)
    matrices = (*patches(grad, None, groups), *patches(x, windows, groups), *_filters(sums, groups))
    call("cpu/products", "product", *matrices, None, groups, True, True, dtype=x.dtype)
    if sums is not result:
        result.zero_()
        taps.copy_(sums)
    return result

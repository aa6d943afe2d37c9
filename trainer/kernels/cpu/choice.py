"""Which kernel is the fastest for each product and each direction of a convolution.

Only the shapes, the dtype and the kind of processor decide. A choice by timing would change the rounding
from one run to the next.
"""

import sys
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.kernels.cpu import depthwise, direct, winograd
from trainer.kernels.cpu.geometry import Geometry
from trainer.kernels.cpu.torch_convolution import ByTorch
from trainer.runtime import device as hardware

Direction = Literal["forward", "input_gradient", "weight_gradient"]

_NARROWEST_FOR_AMX = 32  # AMX's tiles sum over 32 values at a time, and narrower operands are padded.
_FEWEST_FILTERS = 4  # of a group. With fewer, nearly every lane of our product is idle.
# What the work beside the products costs, measured in multiplications.
_TO_SPREAD_A_TILE = 400  # for each channel, in Winograd's algorithm
_TO_SPREAD_TAPS = 500  # for each pair of channels
_TO_GATHER_A_TAP = 8  # for each channel, in the direct product
_USUAL_BATCH = 16


def torch_product_dtype(dtype: torch.dtype, narrowest: int) -> torch.dtype | None:
    """The dtype in which torch's kernel beats ours for a matrix product, or None if ours is the faster."""
    if hardware.processor.amx and dtype is torch.bfloat16 and narrowest >= _NARROWEST_FOR_AMX:
        return dtype
    # On Apple's processors, only torch's fp32 products reach the matrix unit.
    return torch.float32 if sys.platform == "darwin" and hardware.processor.vectors == "neon" else None


def convolution_kernel(direction: Direction, x: Tensor, weight: Tensor, geometry: Geometry) -> Any:
    """A module, or a `ByTorch`, with a function for each direction."""
    if depthwise.fits(weight, geometry):
        return depthwise
    filters, channels = weight.shape[0] // geometry.groups, weight.shape[1]
    if geometry.groups > 1 and filters < _FEWEST_FILTERS:
        return ByTorch(torch.float32)
    dtype = torch_product_dtype(x.dtype, min(filters, channels * weight.shape[2:].numel()))
    # On an input narrower than the stride, torch's bfloat16 kernel leaves part of this gradient unwritten.
    unsound = direction == "weight_gradient" and x.shape[3] < geometry.stride[1]
    if dtype is torch.bfloat16 and not unsound:
        return ByTorch(dtype)
    if winograd.fits(weight, geometry) and _winograd_is_faster(x, weight, geometry):
        return winograd
    if x.dtype is torch.float32 and direction != "weight_gradient":
        # With nothing to convert, torch's kernel is as fast as ours, unless it must multiply mostly padding.
        dtype = x.dtype if _taps_that_meet_pixels(x, weight, geometry) == weight.shape[2:].numel() else None
    return ByTorch(torch.float32) if dtype is torch.float32 else direct


def _taps_that_meet_pixels(x: Tensor, weight: Tensor, geometry: Geometry) -> int:
    (_, down), (_, across) = geometry.trimmed_windows(x.shape, weight.shape)
    return down.taps * across.taps


def _winograd_is_faster(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Compares the costs for a batch of a fixed size, so that an image's result is the same in any batch."""
    filters, channels = weight.shape[0] // geometry.groups, weight.shape[1]
    down, across = geometry.windows(x.shape, weight.shape)
    fewest = 16 if geometry.groups == 1 else 48  # Each group takes a call of its own.
    if min(filters, channels) < fewest:
        return False
    tiles = _USUAL_BATCH * -(-down.positions // 4) * -(-across.positions // 4)
    by_winograd = tiles * (36 + _TO_SPREAD_A_TILE * (1 / filters + 1 / channels)) + _TO_SPREAD_TAPS
    products = _USUAL_BATCH * down.positions * across.positions * _taps_that_meet_pixels(x, weight, geometry)
    at_once = 2 if hardware.processor.pairs and x.dtype is torch.bfloat16 else 1
    return by_winograd < products * (1 / at_once + _TO_GATHER_A_TAP / filters)

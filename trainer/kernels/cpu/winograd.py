"""A 3x3 convolution of stride 1 in a quarter of the multiplications, as 36 matrix products.

It loses about a digit of fp32's seven, which does not show in a result that is rounded to 16 bits.
"""

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import LAYOUT, Geometry, runs
from trainer.kernels.native import DTYPE_CODES, call

_SOURCE = "cpu/convolution"
_PLANES = 36
_VALUES = 2**15  # of both sides' planes at a time, which then stay in the cache
_FEWEST_ROWS = 384  # that make it worth reading the weights


def is_faster(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    fits = weight.shape[2:] == (3, 3) and {*geometry.stride, *geometry.dilation} == {1}
    if not fits or x.itemsize != 2 or max(geometry.padding) > 2 or min(weight.shape[:2]) < 16:
        return False
    height, width = geometry.out_size(x, weight)
    # Transforming the weights must pay, and so must tiles that reach past the edge.
    return min(height, width) >= 3 and x.shape[0] * height * width >= 192


def _tile_runs(result: Tensor, weight: Tensor) -> list[tuple[int, int]]:
    tiles = result.shape[0] * -(-result.shape[2] // 4) * -(-result.shape[3] // 4)
    return list(runs(tiles, max(_FEWEST_ROWS, _VALUES // sum(weight.shape[:2]))))


def _planes(rows: int, channels: int) -> Tensor:
    # The gap keeps the planes from meeting in the same few lines of the cache.
    return torch.empty_strided(
        (_PLANES, rows, channels), (rows * channels + 16, channels, 1), dtype=torch.float32, device="cpu"
    )


def _spread(images: Tensor, shape: Tensor, of_input: bool, first: int, count: int) -> Tensor:
    planes, channels = _planes(count, images.shape[1]), images.shape[1]
    operands = (planes, planes.stride(0), images, shape, channels, of_input, first, count)
    call(_SOURCE, "spread_tiles", *operands, DTYPE_CODES[images.dtype])
    return planes


def _move_taps(planes: Tensor, weight: Tensor, turned: bool, back: bool) -> None:
    operands = (planes, planes.stride(0), weight, *weight.shape[:2], turned, back)
    call(_SOURCE, "move_taps", *operands, DTYPE_CODES[weight.dtype])


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, turned: bool = False
) -> Tensor:
    taps = _planes(*weight.shape[:2])
    _move_taps(taps, weight.contiguous(memory_format=LAYOUT), turned, False)
    weight, taps = (weight.transpose(0, 1), taps) if turned else (weight, taps.mT)
    result, shape = geometry.empty_result(x, weight), geometry.for_c(x, weight)
    bias = None if bias is None else bias.float().contiguous()
    for first, count in _tile_runs(result, weight):
        products = torch.bmm(_spread(x, shape, True, first, count), taps)
        operands = (result, products, products.stride(0), bias, shape, result.shape[1], first, count)
        call(_SOURCE, "collect_tiles", *operands, DTYPE_CODES[x.dtype])
    return result


def input_gradient(grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return forward(grad, weight, None, geometry._replace(padding=[2 - pad for pad in geometry.padding]), True)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    shape, sums = geometry.for_c(x, weight), x.new_empty((_PLANES, *weight.shape[:2]), dtype=torch.float32)
    for first, count in _tile_runs(grad, weight):
        slopes, tiles = _spread(grad, shape, False, first, count), _spread(x, shape, True, first, count)
        sums.baddbmm_(slopes.mT, tiles, beta=first > 0)
    result = torch.empty_like(weight, memory_format=LAYOUT)
    _move_taps(sums, result, False, True)
    return result

"""The weight gradient of any dense convolution, as matrix products over its patches.

oneDNN's own runs at a third to a half of its forward rate. A few patches at a time stay in the cache.
"""

import torch
from torch import Tensor

from trainer.kernels.cpu.geometry import Geometry, as_rows, runs
from trainer.kernels.native import DTYPE_CODES, call

_VALUES = 2**20  # of the patches and their gradients at a time
_FEWEST_ROWS = 1024  # that make it worth reading the sums
_MOST_SLICES, _MOST_SUMS = 8, 2**18


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    rows, shape, (filters, length) = (
        as_rows(grad),
        geometry.for_c(x, weight),
        (len(weight), weight[0].numel()),
    )
    # Threads cannot share a small result well, so they take slices of the pixels instead.
    slices = min(_MOST_SLICES, max(1, _MOST_SUMS // weight.numel() // 2 * 2))
    parts = list(runs(len(rows), max(_FEWEST_ROWS, _VALUES // (length + filters))))
    height = -(-parts[0][1] // slices)
    patches, slopes = (
        x.new_empty((slices * height, each), dtype=torch.float32) for each in (length, filters)
    )
    sums = patches.new_empty((slices, length, filters))
    for first, count in parts:
        call("cpu/convolution", "patches", patches, x, shape, first, count, DTYPE_CODES[x.dtype])
        slopes[:count] = rows[first : first + count]
        if count < len(patches):
            patches[count:], slopes[count:] = 0, 0
        sums.baddbmm_(patches.view(slices, height, -1).mT, slopes.view(slices, height, -1), beta=first > 0)
    total = (sums.sum(0) if slices > 1 else sums[0]).to(weight.dtype).mT.contiguous()
    return total.view(filters, *weight.shape[2:], -1).permute(0, 3, 1, 2)

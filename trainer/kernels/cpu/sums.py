"""Sums down the columns of 16-bit values, by `norms.c`. torch makes these slowly."""

import torch
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.native import call

_SMALLEST = 2**16  # Below this many values, torch's own kernel is as fast.


def of_rows(rows: Tensor) -> Tensor:
    """`rows.sum(0)`, for the gradient of a bias."""
    large = rows.itemsize == 2 and rows.numel() >= _SMALLEST and rows.is_contiguous()
    if large and first_use.is_concrete(rows) and is_trusted(rows.dtype):
        return of_sets(rows, None, 1, rows.shape[1])[0].to(rows.dtype)
    return rows.sum(0)


def of_sets(x: Tensor, factors: Tensor | None, sets: int, channels: int) -> Tensor:
    """In fp32, the sums over the rows of `x` or `x * factors`, which are stored as [sets, rows, channels]."""
    sums = x.new_empty((sets, channels), dtype=torch.float32)
    call(
        "cpu/norms", "sum_columns", sums, x, factors, sets, x.numel() // sums.numel(), channels, dtype=x.dtype
    )
    return sums


def is_trusted(dtype: torch.dtype) -> bool:
    return first_use.passes_rehearsal("column sum", dtype, _rehearse)


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    x, factors = first_use.made_up(dtype, (3, 13, 21), (3, 13, 21))
    expected = [x.float().sum(1), (x.float() * factors).sum(1)]
    return [of_sets(x, None, 3, 21), of_sets(x, factors, 3, 21)], expected

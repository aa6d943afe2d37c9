"""Batch norm in training, on channels_last tensors, as Triton kernels.

Each direction sums over slices of the pixels, adds the slices in a fixed order, and then writes its result.
Channels are counted in eights, which tells the compiler that every row is aligned.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.triton_math import launching_on, load, store

TILE = 4096  # values that one program holds at a time
PROGRAMS = 1024  # that share a sum, which is enough to fill any GPU

# One build serves every shape.
_kernel = functools.partial(triton.jit, do_not_specialize=["rows", "eights", "slices"])


@triton.jit
def _tile(
    first_row: tl.tensor, rows: tl.tensor, columns: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    own = tl.arange(0, ROWS)
    offsets = first_row * channels + (own[:, None] * channels + columns[None, :])
    return offsets, (own < rows - first_row)[:, None] & (columns < channels)[None, :]


@_kernel
def sum_kernel(
    partial: tl.tensor,
    inputs: tl.tensor,
    grads: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    eights: tl.tensor,
    slices: tl.tensor,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward, a slice's mean and its squared deviations. Backward, the sums of g and of g (x - mean)."""
    channels = eights * 8
    across = tl.cdiv(channels, COLUMNS)
    own = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    start, end = own.to(tl.int64) * rows // slices, (own.to(tl.int64) + 1) * rows // slices
    count = (end - start).to(tl.float32)
    if BACKWARD:
        centre = load(statistics + columns, columns < channels, True)
    else:
        # Squares are taken about a value near the mean, or a large mean would cancel their digits.
        offsets, inside = _tile(start, end, columns, channels, ROWS)
        centre = tl.sum(load(inputs + offsets, inside, True), axis=0) / tl.minimum(count, ROWS)
    first, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    while start < end:
        offsets, inside = _tile(start, end, columns, channels, ROWS)
        centred = tl.where(inside, load(inputs + offsets, inside, True) - centre[None, :], 0.0)
        other = load(grads + offsets, inside, True) if BACKWARD else centred
        first += other
        second += other * centred
        start += ROWS
    total, products = tl.sum(first, axis=0), tl.sum(second, axis=0)
    if not BACKWARD:
        products -= total * (total / count)
        total = centre + total / count
    tl.store(partial + own * 2 * channels + columns, total, mask=columns < channels)
    tl.store(partial + (own * 2 + 1) * channels + columns, products, mask=columns < channels)


@_kernel
def statistics_kernel(
    statistics: tl.tensor,
    partial: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    rows: tl.tensor,
    eights: tl.tensor,
    slices: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    SLICES: tl.constexpr,
) -> None:
    channels, columns, own = eights * 8, tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, SLICES)
    present = columns < channels
    inside = (own < slices)[:, None] & present[None, :]
    counts = ((own.to(tl.int64) + 1) * rows // slices - own.to(tl.int64) * rows // slices).to(tl.float32)
    means = load(partial + own[:, None] * 2 * channels + columns[None, :], inside, True)
    squares = load(partial + (own[:, None] * 2 + 1) * channels + columns[None, :], inside, True)
    # About the first slice's mean, so that a constant channel has exactly its value as its mean.
    centre = load(partial + columns, present, True)
    means = tl.where(inside, means - centre[None, :], 0.0)
    shift = tl.sum(means * counts[:, None], axis=0) / rows
    apart = tl.where(inside, means - shift[None, :], 0.0)
    variance = tl.sum(squares + apart * apart * counts[:, None], axis=0) / rows
    mean, variance = centre + shift, tl.where(variance < 0, 0.0, variance)
    tl.store(statistics + columns, mean, mask=present)
    tl.store(statistics + channels + columns, tl.div_rn(1.0, tl.sqrt_rn(variance + eps)), mask=present)
    old_mean, old_var = (
        load(running_mean + columns, present, True),
        load(running_var + columns, present, True),
    )
    unbiased = variance * rows / (rows - 1)
    tl.debug_barrier()
    tl.store(running_mean + columns, (1 - momentum) * old_mean + momentum * mean, mask=present)
    tl.store(running_var + columns, (1 - momentum) * old_var + momentum * unbiased, mask=present)


@_kernel
def parameters_kernel(
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    partial: tl.tensor,
    statistics: tl.tensor,
    eights: tl.tensor,
    slices: tl.tensor,
    SLICES: tl.constexpr,
) -> None:
    channels, columns, own = eights * 8, tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, SLICES)
    present = columns < channels
    inside = (own < slices)[:, None] & present[None, :]
    totals = load(partial + own[:, None] * 2 * channels + columns[None, :], inside, True)
    products = load(partial + (own[:, None] * 2 + 1) * channels + columns[None, :], inside, True)
    inverse_std = load(statistics + channels + columns, present, True)
    tl.store(grad_bias + columns, tl.sum(totals, axis=0), mask=present)
    tl.store(grad_weight + columns, tl.sum(products, axis=0) * inverse_std, mask=present)


@_kernel
def apply_kernel(
    out: tl.tensor,
    inputs: tl.tensor,
    grads: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_weight: tl.tensor,
    rows: tl.tensor,
    eights: tl.tensor,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Backward, `bias` is the bias's gradient."""
    channels = eights * 8
    across = tl.cdiv(channels, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < channels
    offsets, inside = _tile((tl.program_id(0) // across).to(tl.int64) * ROWS, rows, columns, channels, ROWS)
    centred = load(inputs + offsets, inside, True) - load(statistics + columns, present, True)[None, :]
    inverse_std = load(statistics + channels + columns, present, True)
    gain, shift = inverse_std * load(weight + columns, present, True), load(bias + columns, present, True)
    if BACKWARD:
        slope = load(grad_weight + columns, present, True) * inverse_std / rows
        result = load(grads + offsets, inside, True) - (shift / rows)[None, :] - centred * slope[None, :]
        result *= gain[None, :]
    else:
        result = centred * gain[None, :] + shift[None, :]
    store(out + offsets, result, inside, True)


@functools.cache
def _tiling(rows: int, channels: int) -> tuple[int, int, int, int, int]:
    """A tile's rows and columns, the tiles across and down, and the slices. All follow from the shape."""
    columns = 64 if channels > 32 else 32
    across, down = triton.cdiv(channels, columns), triton.cdiv(rows, TILE // columns)
    return TILE // columns, columns, across, down, max(1, min(PROGRAMS // across, down))


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    """Updates the running `mean` and `variance`. Returns the result, and the batch's mean and 1 / std."""
    channels = x.shape[1]
    rows, eights = x.numel() // channels, channels // 8
    height, width, across, down, slices = _tiling(rows, channels)
    out, partial = torch.empty_like(x), weight.new_empty((slices, 2, channels))
    statistics = weight.new_empty((2, channels))
    with launching_on(x.device):
        sum_kernel[(slices * across,)](partial, x, x, statistics, rows, eights, slices, False, height, width)
        statistics_kernel[(eights,)](
            statistics, partial, mean, variance, rows, eights, slices, momentum, eps, PROGRAMS, num_warps=8
        )
        apply_kernel[(down * across,)](
            out, x, x, statistics, weight, bias, bias, rows, eights, False, height, width
        )
    return out, statistics


def backward(grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    channels = x.shape[1]
    rows, eights = x.numel() // channels, channels // 8
    height, width, across, down, slices = _tiling(rows, channels)
    out, partial = torch.empty_like(x), weight.new_empty((slices, 2, channels))
    grad_weight, grad_bias = torch.empty_like(weight), torch.empty_like(weight)
    with launching_on(x.device):
        sum_kernel[(slices * across,)](
            partial, x, grad, statistics, rows, eights, slices, True, height, width
        )
        parameters_kernel[(eights,)](
            grad_weight, grad_bias, partial, statistics, eights, slices, PROGRAMS, num_warps=8
        )
        apply_kernel[(down * across,)](
            out, x, grad, statistics, weight, grad_bias, grad_weight, rows, eights, True, height, width
        )
    return out, grad_weight, grad_bias

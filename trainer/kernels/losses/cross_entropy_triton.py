"""Softmax cross-entropy as Triton kernels. `cross_entropy_portable` states the same maths plainly."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.triton_math import launching_on, load, store

TILE = 1024  # logits that one program holds at a time


@triton.jit
def _shares(
    labels: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    CLASSES: tl.constexpr,
    SOFT: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> tl.tensor:
    """The smoothed and weighted target of each logit in a tile."""
    targets, weights, hard, smoothing = labels
    if SOFT:
        share = load(targets + rows[:, None] * CLASSES + columns[None, :], inside, True)
    else:
        share = tl.where(hard[:, None] == columns[None, :], 1.0, 0.0)
    share = share * (1.0 - smoothing) + smoothing / CLASSES
    if WEIGHTED:
        share *= load(weights + columns, columns < CLASSES, True)[None, :]
    return tl.where(inside, share, 0.0)


# The class count is a constant so that rows are known to be aligned, and because the interpreter
# of Triton 3.6 cannot loop to a run-time bound.
@triton.jit(do_not_specialize=["row_count"])
def forward_kernel(
    losses: tl.tensor,
    statistics: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    row_count: tl.tensor,
    smoothing: tl.tensor,
    ignore_index: tl.tensor,
    CLASSES: tl.constexpr,
    SOFT: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < row_count
    hard = rows if SOFT else tl.load(targets + rows, mask=present, other=0)
    labels = (targets, weights, hard, smoothing)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    for start in range(0, CLASSES, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = present[:, None] & (columns < CLASSES)[None, :]
        x = load(logits + rows[:, None] * CLASSES + columns[None, :], inside, True)
        peak = tl.maximum(peak, tl.max(tl.where(inside, x, float("-inf")), axis=1))

    # A NaN that the maximum dropped comes back through the exponentials.
    exponentials = tl.zeros((ROWS,), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    distance = tl.zeros((ROWS,), tl.float32)
    for start in range(0, CLASSES, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = present[:, None] & (columns < CLASSES)[None, :]
        x = load(logits + rows[:, None] * CLASSES + columns[None, :], inside, True) - peak[:, None]
        share = _shares(labels, rows, columns, inside, CLASSES, SOFT, WEIGHTED)
        exponentials += tl.sum(tl.where(inside, tl.exp(x), 0.0), axis=1)
        mass += tl.sum(share, axis=1)
        distance -= tl.sum(tl.where(share == 0.0, 0.0, share * x), axis=1)

    log_sum = tl.log(exponentials)
    loss = distance + mass * log_sum
    count = tl.full((ROWS,), 1.0, tl.float32)
    if not SOFT:
        known = (hard >= 0) & (hard < CLASSES)
        if WEIGHTED:
            count = load(weights + hard, present & known, True)
        mass = tl.where(known, mass, float("nan"))
        loss = tl.where(hard == ignore_index, 0.0, tl.where(known, loss, float("nan")))
        count = tl.where(hard == ignore_index, 0.0, count)
    tl.store(losses + rows, loss, mask=present)
    tl.store(statistics + rows * 4, count, mask=present)
    tl.store(statistics + rows * 4 + 1, peak, mask=present)
    tl.store(statistics + rows * 4 + 2, log_sum, mask=present)
    tl.store(statistics + rows * 4 + 3, mass, mask=present)


@triton.jit(do_not_specialize=["row_count"])
def mean_kernel(
    mean: tl.tensor, losses: tl.tensor, statistics: tl.tensor, row_count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Writes the mean loss, and stores its divisor after the rows' statistics for the backward pass."""
    total, divisor = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    start = row_count.to(tl.int64) * 0
    while start < row_count:
        rows = start + tl.arange(0, BLOCK)
        total += load(losses + rows, rows < row_count, True).to(tl.float64)
        divisor += load(statistics + rows * 4, rows < row_count, True).to(tl.float64)
        start += BLOCK
    tl.store(statistics + row_count.to(tl.int64) * 4, tl.sum(divisor).to(tl.float32))
    tl.store(mean, (tl.sum(total) / tl.sum(divisor)).to(tl.float32))


@triton.jit(do_not_specialize=["row_count"])
def backward_kernel(
    grads: tl.tensor,
    statistics: tl.tensor,
    upstream: tl.tensor,
    MEAN: tl.constexpr,
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    row_count: tl.tensor,
    smoothing: tl.tensor,
    ignore_index: tl.tensor,
    CLASSES: tl.constexpr,
    SOFT: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < row_count
    hard = rows if SOFT else tl.load(targets + rows, mask=present, other=0)
    labels = (targets, weights, hard, smoothing)
    peak = load(statistics + rows * 4 + 1, present, True)[:, None]
    log_sum = load(statistics + rows * 4 + 2, present, True)[:, None]
    mass = load(statistics + rows * 4 + 3, present, True)[:, None]
    if MEAN:
        factor = tl.div_rn(tl.load(upstream), tl.load(statistics + row_count.to(tl.int64) * 4))
    else:
        factor = load(upstream + rows, present, True)[:, None]

    for start in range(0, CLASSES, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = present[:, None] & (columns < CLASSES)[None, :]
        offsets = rows[:, None] * CLASSES + columns[None, :]
        softmax = tl.exp(load(logits + offsets, inside, True) - peak - log_sum)
        grad = (softmax * mass - _shares(labels, rows, columns, inside, CLASSES, SOFT, WEIGHTED)) * factor
        if not SOFT:
            grad = tl.where(hard[:, None] == ignore_index, 0.0, grad)
        store(grads + offsets, grad, inside, True)


@functools.cache
def tiling(classes: int) -> dict[str, int]:
    columns = min(TILE, triton.next_power_of_2(classes))
    return {"CLASSES": classes, "ROWS": min(TILE // columns, 128), "COLUMNS": columns}


def _launch(
    kernel: triton.JITFunction,
    leading: tuple[Tensor | int, ...],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
) -> None:
    rows, classes = logits.shape
    tiles = tiling(classes)
    with launching_on(logits.device):
        kernel[(-(-rows // tiles["ROWS"]),)](
            *leading,
            logits.contiguous(),
            target.contiguous(),
            None if weight is None else weight.contiguous(),
            rows,
            smoothing,
            ignore_index,
            *(classes, target.is_floating_point(), weight is not None, tiles["ROWS"], tiles["COLUMNS"]),
        )


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    statistics = logits.new_empty((len(logits), 4), dtype=torch.float32)
    _launch(forward_kernel, (losses, statistics), logits, target, weight, smoothing, ignore_index)
    return losses, statistics


def mean(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The mean, and statistics that `backward` takes with the mean's own gradient."""
    rows = logits.shape[0]
    losses = logits.new_empty(rows, dtype=torch.float32)
    result, statistics = losses.new_empty(()), losses.new_empty(rows * 4 + 1)
    _launch(forward_kernel, (losses, statistics), logits, *rest)
    with launching_on(logits.device):
        mean_kernel[(1,)](result, losses, statistics, rows, TILE)
    return result, statistics


def backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    statistics: Tensor,
    upstream: Tensor,
) -> tuple[Tensor]:
    grads = torch.empty_like(logits, memory_format=torch.contiguous_format)
    leading = (grads, statistics, upstream.contiguous(), upstream.dim() == 0)
    _launch(backward_kernel, leading, logits, target, weight, smoothing, ignore_index)
    return (grads,)

"""Binary cross-entropy on probabilities and on logits, as Triton kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.triton_math import at_least, launching_on, load, log1p, store

BLOCK = 1024

# How a factor (a weight or the upstream gradient) lines up with the flattened input.
ABSENT, SCALAR, REPEATED, FULL = (tl.constexpr(layout) for layout in range(4))


@triton.jit
def _factor(
    pointer: tl.tensor,
    period: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    if LAYOUT == ABSENT:
        values = 1.0
    elif LAYOUT == SCALAR:
        values = tl.load(pointer).to(tl.float32)
    elif LAYOUT == REPEATED:
        values = load(pointer + offsets % period, inside, False)
    else:
        values = load(pointer + offsets, inside, MASKED)
    return values


@triton.jit
def _loss(x: tl.tensor, y: tl.tensor, positive: tl.tensor, LOGITS: tl.constexpr) -> tl.tensor:
    if LOGITS:
        tail = log1p(tl.exp(-tl.abs(x)))
        loss = (1.0 - y) * (at_least(x, 0.0) + tail) + positive * y * (at_least(-x, 0.0) + tail)
    else:
        loss = (y - 1.0) * at_least(log1p(-x), -100.0) - y * at_least(tl.log(x), -100.0)
    return loss


@triton.jit
def _slope(x: tl.tensor, y: tl.tensor, positive: tl.tensor, LOGITS: tl.constexpr) -> tl.tensor:
    if LOGITS:
        small = tl.exp(-tl.abs(x))
        sigmoid = tl.where(x < 0, small, 1.0)
        complement = tl.where(x < 0, 1.0, small)
        slope = ((1.0 - y) * sigmoid - positive * y * complement) / (1.0 + small)
    else:
        # 1e-12 is zero in float16, so the clamp happens after the upcast.
        slope = (x - y) / at_least(x * (1.0 - x), 1e-12)
    return slope


@triton.jit
def _block(
    operands: tl.tuple,
    count: tl.tensor,
    LOGITS: tl.constexpr,
    BACKWARD: tl.constexpr,
    REDUCE: tl.constexpr,
    WEIGHT: tl.constexpr,
    POSITIVE: tl.constexpr,
    UPSTREAM: tl.constexpr,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    out, inputs, targets, weights, weight_period, positives, positive_period, upstream, factor = operands
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = load(inputs + offsets, inside, MASKED)
    y = load(targets + offsets, inside, MASKED)
    weight = _factor(weights, weight_period, offsets, inside, WEIGHT, MASKED) * factor
    positive = _factor(positives, positive_period, offsets, inside, POSITIVE, MASKED)
    if BACKWARD:
        weight = weight * _factor(upstream, count, offsets, inside, UPSTREAM, MASKED)
        result = _slope(x, y, positive, LOGITS) * weight
    else:
        result = _loss(x, y, positive, LOGITS) * weight
    if REDUCE:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(inside, result, 0.0)))
    else:
        store(out + offsets, result, inside, MASKED)


@triton.jit
def bce_kernel(
    out: tl.tensor,
    inputs: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    weight_period: tl.tensor,
    positives: tl.tensor,
    positive_period: tl.tensor,
    upstream: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    LOGITS: tl.constexpr,
    BACKWARD: tl.constexpr,
    REDUCE: tl.constexpr,
    WEIGHT: tl.constexpr,
    POSITIVE: tl.constexpr,
    UPSTREAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    operands = (out, inputs, targets, weights, weight_period, positives, positive_period, upstream, factor)
    # Only unmasked loads are 128 bits wide for every count.
    if (tl.program_id(0).to(tl.int64) + 1) * BLOCK <= count:
        _block(operands, count, LOGITS, BACKWARD, REDUCE, WEIGHT, POSITIVE, UPSTREAM, BLOCK, False)
    else:
        _block(operands, count, LOGITS, BACKWARD, REDUCE, WEIGHT, POSITIVE, UPSTREAM, BLOCK, True)


def _line_up(factor: Tensor | None, like: Tensor) -> tuple[Tensor | None, int, int]:
    """A factor's values, their count and their layout. Broadcasting over leading dimensions needs no copy."""
    if factor is None:
        return None, 1, ABSENT.value
    if factor.numel() == 1:
        return factor, 1, SCALAR.value
    if factor.numel() < like.numel() and factor.shape == like.shape[-factor.dim() :]:
        return factor.contiguous(), factor.numel(), REPEATED.value
    return factor.expand_as(like).contiguous(), 1, FULL.value


def _launch(
    out: Tensor,
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    upstream: Tensor | None,
    factor: float,
    logits: bool,
    reduce: bool,
) -> None:
    *weights, weight_layout = _line_up(weight, x)
    *positives, positive_layout = _line_up(pos_weight, x)
    upstream, _, upstream_layout = _line_up(upstream, x)
    with launching_on(x.device):
        bce_kernel[(-(-x.numel() // BLOCK),)](
            *(out, x.contiguous(), y.contiguous(), *weights, *positives, upstream, factor, x.numel()),
            *(logits, upstream is not None, reduce, weight_layout, positive_layout, upstream_layout, BLOCK),
        )


def forward(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    logits: bool,
    reduce: bool,
    factor: float = 1.0,
) -> tuple[Tensor]:
    out = x.new_empty(-(-x.numel() // BLOCK) if reduce else x.shape, dtype=torch.float32)
    _launch(out, x, y, weight, pos_weight, None, factor, logits, reduce)
    return (out.sum() if reduce else out,)


def backward(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    logits: bool,
    upstream: Tensor,
    factor: float = 1.0,
) -> tuple[Tensor]:
    grad = torch.empty_like(x, memory_format=torch.contiguous_format)
    _launch(grad, x, y, weight, pos_weight, upstream, factor, logits, False)
    return (grad,)

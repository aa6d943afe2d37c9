"""The optimizers' passes as multi-tensor Triton kernels: one launch each for a whole bundle.

Loops of unknown length are written with `while`, which Triton 3.6 can interpret.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.optimizers.bundle import CHUNK, COEFFICIENTS, Bundle, Rule, Settings
from trainer.kernels.triton_math import DTYPES, launching_on, load, store

UPDATE_BLOCK = 1024  # elements that one program updates
NORM_WARPS = 8
SMALL_BLOCK = 128  # chunks or tensors at a time, in the kernels between the passes

_NO_LIMIT = 1e38  # the clipping norm that stands for None
_ADAMW = tl.constexpr(int(Rule.ADAMW))
_MOMENTUM = tl.constexpr(int(Rule.MOMENTUM))
_COEFFICIENTS = tl.constexpr(COEFFICIENTS)


@triton.jit
def _pointer(address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        # Without this promise, and without dropping the mask, the loads are scalar.
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def norm_kernel(
    partial_sums: tl.tensor,
    chunks: tl.tensor,
    grads: tl.tensor,
    inverse_scale: tl.tensor,
    GRAD: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) * 3
    address = tl.load(grads + tl.load(chunk))
    start, length = tl.load(chunk + 1), tl.load(chunk + 2)
    offsets = tl.arange(0, CHUNK)
    if (length == CHUNK) & (address % 16 == 0):
        grad = load(_pointer(address, start, GRAD, True) + offsets, offsets < length, False)
        wide = (grad * tl.load(inverse_scale)).to(partial_sums.dtype.element_ty)
        total = tl.sum(wide * wide)
    else:
        grad = load(_pointer(address, start, GRAD, False) + offsets, offsets < length, True)
        wide = (grad * tl.load(inverse_scale)).to(partial_sums.dtype.element_ty)
        total = tl.sum(wide * wide)
    tl.store(partial_sums + tl.program_id(0), total)


@triton.jit
def total_kernel(squares: tl.tensor, partial_sums: tl.tensor, bounds: tl.tensor, BLOCK: tl.constexpr) -> None:
    start, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    total = tl.zeros((BLOCK,), tl.float64)
    while start < end:
        chunks = start + tl.arange(0, BLOCK)
        total += tl.load(partial_sums + chunks, mask=chunks < end, other=0.0).to(tl.float64)
        start += BLOCK
    tl.store(squares + tl.program_id(0), tl.sum(total).to(squares.dtype.element_ty))


@triton.jit
def _clip(limit: tl.tensor, square: tl.tensor) -> tl.tensor:
    norm = tl.sqrt_rn(square)
    return tl.where(norm > limit, tl.div_rn(tl.zeros_like(norm) + limit, norm), 1.0)


@triton.jit(do_not_specialize=["count"])
def decide_kernel(
    skipped: tl.tensor,
    norm: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    squares: tl.tensor,
    inverse_scale: tl.tensor,
    skip: tl.tensor,
    by_group: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    clip_norm: tl.tensor,
    clip_tensor_norm: tl.tensor,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Every program adds up all of the squares, and then fills in its own tensors' rows."""
    total, clipped, start = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), count * 0
    while start < count:
        some = start + tl.arange(0, BLOCK)
        square = load(squares + some, some < count, True)
        factor = _clip(clip_tensor_norm, square)
        total += square
        clipped += square * (factor * factor)
        start += BLOCK
    whole = tl.sqrt_rn(tl.sum(total))
    applied = (tl.load(skip) == 0) & (whole < float("inf"))
    if tl.program_id(0) == 0:
        tl.store(skipped, applied == 0)
        tl.store(norm, whole)

    own, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, _COEFFICIENTS)[None, :]
    present = own < count
    factor = _clip(clip_tensor_norm, load(squares + own, present, True)) * _clip(clip_norm, tl.sum(clipped))
    group = by_group + tl.load(groups + own, mask=present, other=0)[:, None] * _COEFFICIENTS
    row = tl.where(column == 0, (tl.load(inverse_scale) * factor)[:, None], tl.load(group + column))
    step = tl.load(steps + own, mask=present, other=0) + applied.to(tl.int64)
    if RULE == _ADAMW:
        beta = 1.0 - tl.load(group + 4 + column % 2).to(tl.float64)
        correction = 1.0 - tl.exp(tl.log(beta) * step.to(tl.float64)[:, None])
        row = tl.where(column >= 6, correction.to(tl.float32), row)
    tl.store(rows + own[:, None] * _COEFFICIENTS + column, row, mask=present[:, None])
    tl.debug_barrier()  # Every thread has read the counts before they change.
    tl.store(steps + own, step, mask=present)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    row: tl.tensor,
    rate: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    RULE: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    AVERAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    inside = offsets < length
    params = _pointer(addresses[0], start, PARAM, not MASKED) + offsets
    masters = _pointer(addresses[1], start, tl.float32, not MASKED) + offsets
    firsts = _pointer(addresses[2], start, tl.float32, not MASKED) + offsets
    seconds = _pointer(addresses[3], start, tl.float32, not MASKED) + offsets
    grads = _pointer(addresses[4], start, GRAD, not MASKED) + offsets

    grad = load(grads, inside, MASKED) * tl.load(row)
    master = load(masters, inside, MASKED)
    first = load(firsts, inside, MASKED)
    lr, decay = tl.load(row + 1), tl.load(row + 2)
    # tl.sqrt and / are approximate on a GPU, hence the _rn forms.
    if RULE == _ADAMW:
        second = load(seconds, inside, MASKED)
        first += tl.load(row + 4) * (grad - first)
        second += tl.load(row + 5) * (grad * grad - second)
        root = tl.sqrt_rn(second) * tl.div_rn(1.0, tl.sqrt_rn(tl.load(row + 7))) + tl.load(row + 3)
        master -= lr * decay * master + tl.div_rn(tl.div_rn(lr, tl.load(row + 6)) * first, root)
        store(seconds, second, inside, MASKED)
    elif RULE == _MOMENTUM:
        momentum = tl.load(row + 3)
        grad += decay * master
        first = momentum * first + grad
        master -= lr * tl.where(tl.load(row + 4) != 0.0, grad + momentum * first, first)
    else:
        second = load(seconds, inside, MASKED)
        grad += decay * master
        second += tl.load(row + 5) * (grad * grad - second)
        first = tl.load(row + 4) * first + tl.div_rn(lr * grad, tl.sqrt_rn(second + tl.load(row + 3)))
        master -= first
        store(seconds, second, inside, MASKED)
    store(firsts, first, inside, MASKED)
    store(masters, master, inside, MASKED)
    if tl.float32 != PARAM:
        store(params, master, inside, MASKED)
    if AVERAGE:
        averages = _pointer(addresses[5], start, tl.float32, not MASKED) + offsets
        average = load(averages, inside, MASKED)
        store(averages, average + (master - average) * tl.load(rate), inside, MASKED)


@triton.jit
def update_kernel(
    chunks: tl.tensor,
    states: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    skip: tl.tensor,
    rate: tl.tensor,
    RULE: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    AVERAGE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) // (CHUNK // BLOCK) * 3
    within = tl.program_id(0) % (CHUNK // BLOCK) * BLOCK
    tensor, start, length = tl.load(chunk), tl.load(chunk + 1) + within, tl.load(chunk + 2) - within
    if (tl.load(skip) == 0) & (length > 0):
        state = states + tensor * 5
        param, master, grad = tl.load(state), tl.load(state + 1), tl.load(grads + tensor)
        first, second, average = tl.load(state + 2), tl.load(state + 3), tl.load(state + 4)
        addresses = (param, master, first, second, grad, average)
        row = coefficients + tensor * _COEFFICIENTS
        if (length >= BLOCK) & ((param | master | first | second | grad | average) % 16 == 0):
            _update_block(addresses, row, rate, start, length, RULE, PARAM, GRAD, AVERAGE, BLOCK, False)
        else:
            # Scalar loads need an address each, so a whole block of them would spill registers.
            for done in range(0, BLOCK, BLOCK // 8):
                _update_block(
                    addresses,
                    row,
                    rate,
                    start + done,
                    length - done,
                    RULE,
                    PARAM,
                    GRAD,
                    AVERAGE,
                    BLOCK // 8,
                    True,
                )


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    """The squared norm of each unscaled gradient, in a tensor that the next call overwrites."""
    chunks, count = bundle.chunk_table, len(bundle.params)
    if bundle.workspace is None:
        bundle.workspace = [chunks.new_empty(size, dtype=bundle.norm_dtype) for size in (len(chunks), count)]
    partial_sums, squares = bundle.workspace
    with launching_on(bundle.device):
        norm_kernel[(chunks.shape[0],)](
            partial_sums,
            chunks,
            bundle.grad_table,
            inverse_scale,
            GRAD=DTYPES[bundle.grads[0].dtype],
            CHUNK=CHUNK,
            num_warps=NORM_WARPS,
        )
        total_kernel[(count,)](squares, partial_sums, bundle.chunk_bounds, SMALL_BLOCK)
    return squares


def decide(
    rows: Tensor, steps: Tensor, squares: Tensor, inverse_scale: Tensor, skip: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    skipped, norm, count = torch.empty_like(skip), torch.empty_like(inverse_scale), rows.shape[0]
    limits = [float(limit or _NO_LIMIT) for limit in (settings.clip_norm, settings.clip_tensor_norm)]
    with launching_on(rows.device):
        decide_kernel[(-(-count // SMALL_BLOCK),)](
            *(skipped, norm, rows, steps, squares, inverse_scale, skip, settings.by_group, settings.groups),
            *(count, *limits, int(settings.rule), SMALL_BLOCK),
        )
    return skipped, norm


def update(
    bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor, average_rate: Tensor | None = None
) -> None:
    chunks = bundle.chunk_table
    with launching_on(bundle.device):
        update_kernel[(chunks.shape[0] * (CHUNK // UPDATE_BLOCK),)](
            chunks,
            bundle.state_table,
            bundle.grad_table,
            coefficients,
            skip,
            coefficients if average_rate is None else average_rate,
            RULE=int(rule),
            PARAM=DTYPES[bundle.params[0].dtype],
            GRAD=DTYPES[bundle.grads[0].dtype],
            AVERAGE=average_rate is not None and bool(bundle.averages),
            CHUNK=CHUNK,
            BLOCK=UPDATE_BLOCK,
        )

"""The optimizers' two passes as multi-tensor Triton kernels: one launch each for a whole bundle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.bundle import CHUNK, COEFFICIENTS, Bundle, Rule
from trainer.kernels.triton_math import DTYPES, launching_on, load, store

UPDATE_BLOCK = 1024
NORM_WARPS = 8

_ADAMW, _MOMENTUM = tl.constexpr(int(Rule.ADAMW)), tl.constexpr(int(Rule.MOMENTUM))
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
        grad *= tl.load(inverse_scale)
        total = tl.sum(grad * grad)
    else:
        grad = load(_pointer(address, start, GRAD, False) + offsets, offsets < length, True)
        grad *= tl.load(inverse_scale)
        total = tl.sum(grad * grad)
    tl.store(partial_sums + tl.program_id(0), total)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    RULE: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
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


@triton.jit
def update_kernel(
    chunks: tl.tensor,
    states: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    skip: tl.tensor,
    RULE: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) // (CHUNK // BLOCK) * 3
    within = tl.program_id(0) % (CHUNK // BLOCK) * BLOCK
    tensor, start, length = tl.load(chunk), tl.load(chunk + 1) + within, tl.load(chunk + 2) - within
    if (tl.load(skip) == 0) & (length > 0):
        state = states + tensor * 4
        param, master, grad = tl.load(state), tl.load(state + 1), tl.load(grads + tensor)
        first, second = tl.load(state + 2), tl.load(state + 3)
        addresses = (param, master, first, second, grad)
        row = coefficients + tensor * _COEFFICIENTS
        if (length >= BLOCK) & ((param | master | first | second | grad) % 16 == 0):
            _update_block(addresses, row, start, length, RULE, PARAM, GRAD, BLOCK, False)
        else:
            # Scalar loads need an address each, so a whole block of them would spill registers.
            for done in range(0, BLOCK, BLOCK // 8):
                _update_block(
                    addresses, row, start + done, length - done, RULE, PARAM, GRAD, BLOCK // 8, True
                )


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    chunks = bundle.chunk_table
    partial_sums = chunks.new_empty(len(chunks), dtype=torch.float32)
    with launching_on(bundle.device):
        norm_kernel[(len(chunks),)](
            partial_sums,
            chunks,
            bundle.grad_table,
            inverse_scale,
            GRAD=DTYPES[bundle.grads[0].dtype],
            CHUNK=CHUNK,
            num_warps=NORM_WARPS,
        )
    return bundle.sum_by_tensor(partial_sums)


def update(bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor) -> None:
    chunks = bundle.chunk_table
    with launching_on(bundle.device):
        update_kernel[(len(chunks) * (CHUNK // UPDATE_BLOCK),)](
            chunks,
            bundle.state_table,
            bundle.grad_table,
            coefficients,
            skip,
            RULE=int(rule),
            PARAM=DTYPES[bundle.params[0].dtype],
            GRAD=DTYPES[bundle.grads[0].dtype],
            CHUNK=CHUNK,
            BLOCK=UPDATE_BLOCK,
        )

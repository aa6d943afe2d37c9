"""Unmasked attention by `attention.c`, which saves nothing but its 16-bit operands."""

from typing import Any

import torch
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.cpu.gradients import by_torch, needs_torch
from trainer.kernels.native import call

_SMALLEST = 2**20  # Below this many multiplications, torch's own kernel is as fast.
_MOST_KEYS = 2048  # Past that, a head no longer stays in the cache.


def applies(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dim() != 4 or not key.shape == value.shape == (*query.shape[:2], key.shape[-2], query.shape[3]):
        return False
    sized = key.shape[2] <= _MOST_KEYS and query.numel() * key.shape[2] >= _SMALLEST
    plain = all(first_use.is_concrete(each) and each.is_cpu for each in (query, key, value))
    return sized and plain and first_use.passes_rehearsal("attention", query.dtype, _rehearse)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.scale = scale
        return _forward(scale, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_torch(grad):
            grads = by_torch(lambda q, k, v: (q @ k.mT * ctx.scale).softmax(-1) @ v, ctx.saved_tensors, grad)
            return None, *grads
        return None, *_backward(ctx.scale, grad, *ctx.saved_tensors)


def _empty_like(operand: Tensor) -> Tensor:
    """An empty result with the layout that torch's would have, unless its rows would not be contiguous."""
    result = torch.empty_like(operand)
    return result if result.stride(3) == 1 else operand.new_empty(operand.shape)


def _attend(scale: float, *tensors: Tensor) -> None:
    rows = [each if each.stride(3) == 1 else each.contiguous() for each in tensors]
    query, key = rows[:2]
    fields = [value for each in rows for value in (each.data_ptr(), *each.stride()[:3])]
    unused = [0] * (28 - len(fields))  # `Problem` has 7 operands of 4 fields, and the forward pass sets 4.
    problem = (*query.shape[:3], *key.shape[2:], float(scale), *fields, *unused)
    call("cpu/attention", "attend", *problem, dtype=query.dtype)


def _forward(scale: float, *operands: Tensor) -> Tensor:
    _attend(scale, *operands, result := _empty_like(operands[0]))
    return result


def _backward(scale: float, grad: Tensor, *operands: Tensor) -> list[Tensor]:
    _attend(scale, *operands, grad, *(grads := [_empty_like(each) for each in operands]))
    return grads


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    grad, *operands = first_use.made_up(dtype, *[(2, 2, 113, 20)] * 2, *[(2, 2, 19, 20)] * 2)
    slope, query, key, value = (each.float() for each in (grad, *operands))
    shares, slopes = (query @ key.mT * 0.3).softmax(-1), slope @ value.mT
    slopes = (slopes - (slopes * shares).sum(-1, keepdim=True)) * shares * 0.3
    expected = [shares @ value, slopes @ key, slopes.mT @ query, shares.mT @ slope]
    actual = [_forward(0.3, *operands), *_backward(0.3, grad, *operands)]
    return actual, [each.to(dtype) for each in expected]

"""A 16-bit linear layer, and products of batches of matrices, by `products.c`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import first_use, native
from trainer.kernels.cpu import choice, sums
from trainer.kernels.cpu.geometry import matrix
from trainer.kernels.cpu.gradients import by_torch, needs_torch


def applies(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `Linear` serves this call. torch gets the rare and the invalid ones, and words the errors."""
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        return False
    if bias is None:
        return _are_alike(x, weight)
    return bias.shape == weight.shape[:1] and _are_alike(x, weight, bias)


def applies_to_batches(a: Tensor, b: Tensor) -> bool:
    return a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2] and _are_alike(a, b)


def _are_alike(*operands: Tensor) -> bool:
    return all(each.is_cpu and each.dtype == operands[0].dtype and each.numel() > 0 for each in operands)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        rows = matmul(x.reshape(-1, x.shape[-1]), weight.mT, bias)
        return rows.view(*x.shape[:-1], -1).detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        if needs_torch(grad):
            return tuple(by_torch(F.linear, (x, weight, bias), grad))
        rows, (for_x, for_weight, for_bias) = grad.reshape(-1, weight.shape[0]), ctx.needs_input_grad
        return (
            matmul(rows, weight, None).view(x.shape) if for_x else None,
            matmul(rows.mT, x.reshape(-1, weight.shape[1]), None) if for_weight else None,
            sums.of_rows(rows) if for_bias else None,
        )


class Batches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return matmul(a, b, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        if needs_torch(grad):
            return tuple(by_torch(torch.matmul, (a, b), grad))
        return matmul(grad, b.mT, None) if for_a else None, matmul(a.mT, grad, None) if for_b else None


@native.operator("matmul", lambda a, b, _: a.new_empty(*a.shape[:-1], b.shape[-1]))
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a @ b + bias, summed in fp32 and rounded once. Only two plain matrices can have a bias."""
    dtype = choice.torch_product_dtype(a.dtype, min(b.shape[-2:]))
    if dtype is None and first_use.passes_rehearsal("matrix product", a.dtype, _rehearse):
        return _by_c(a, b, bias)
    return _by_torch(a, b, bias, dtype or torch.float32)


def _by_torch(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    left, right = a.to(dtype), b.to(dtype)
    return (left @ right if bias is None else torch.addmm(bias.to(dtype), left, right)).to(a.dtype)


def _stacked(operand: Tensor) -> tuple[Tensor, tuple[int, ...], bool]:
    """The operand or a copy, its `Patches`, and whether those hold its transpose."""
    *_, by_row, by_column = operand.stride()
    transposed = by_column != 1 and by_row == 1
    if operand.dim() > 2 or not (transposed or by_column == 1):
        stack = operand.mT if transposed else operand
        stack = stack.reshape(-1, *stack.shape[-2:])
        stack = stack if stack.stride(2) == 1 else stack.contiguous()
        _, rows, columns = stack.shape
        return stack, matrix(stack, rows, columns, stack.stride(1), stack.stride(0)), transposed
    rows, columns = operand.shape
    sizes = (columns, rows, by_column) if transposed else (rows, columns, by_row)
    return operand, matrix(operand, *sizes), transposed


def _by_c(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    (*batch, rows, _), columns = a.shape, b.shape[-1]
    result = a.new_empty((*batch, rows, columns))
    # The copies must live until the kernel has read them.
    (_kept_a, left, a_transposed), (_kept_b, right, b_transposed) = _stacked(a), _stacked(b)
    matrices = (*left, *right, *matrix(result, rows, columns, columns, rows * columns))
    settings = (None if bias is None else bias.contiguous(), math.prod(batch), a_transposed, not b_transposed)
    native.call("cpu/products", "product", *matrices, *settings, dtype=a.dtype)
    return result


def _rehearse(dtype: torch.dtype) -> first_use.Results:
    """Products whose sizes fill no whole tile, with and without transposed and sliced operands."""
    a, b = first_use.made_up(dtype, (19, 4101), (4101, 27))
    calls = ((a, b, b[0]), (b[:40, :21], a[:13, :21].mT, None), (b.mT, b, None))
    return [_by_c(*each) for each in calls], [_by_torch(x, y, bias, torch.float32) for x, y, bias in calls]

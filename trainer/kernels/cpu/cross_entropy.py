"""Softmax cross-entropy, by `losses.c`."""

from typing import Any

import torch
from torch import Tensor

from trainer.kernels.building import DTYPE_CODES
from trainer.kernels.native import call


def _operands(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Any, ...]:
    target = target.float() if target.dtype is torch.float64 else target
    weight = None if weight is None else weight.float().contiguous()
    dtypes = (DTYPE_CODES[logits.dtype], DTYPE_CODES.get(target.dtype, -1))
    return (
        logits.contiguous(),
        target.contiguous(),
        weight,
        float(smoothing),
        *logits.shape,
        ignore_index,
        *dtypes,
    )


def _forward(logits: Tensor, *rest: Any) -> tuple[float, Tensor, Tensor]:
    rows = logits.shape[0]
    losses, statistics = (logits.new_empty(shape, dtype=torch.float32) for shape in (rows, (rows + 1, 4)))
    mean = call("cpu/losses", "cross_entropy", losses, statistics, *_operands(logits, *rest))
    return mean, losses, statistics


def forward(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, losses, statistics = _forward(logits, *rest)
    return losses, statistics[:-1]


def mean(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    value, _, statistics = _forward(logits, *rest)
    return torch.scalar_tensor(value, dtype=torch.float32, device="cpu"), statistics


def backward(logits: Tensor, *rest: Any) -> tuple[Tensor]:
    *labels, statistics, upstream = rest
    grads = torch.empty_like(logits, memory_format=torch.contiguous_format)
    leading = (grads, statistics.contiguous(), upstream.contiguous(), upstream.dim() == 0)
    call("cpu/losses", "cross_entropy_backward", *leading, *_operands(logits, *labels))
    return (grads,)

"""Binary cross-entropy, by `losses.c`."""

import torch
from torch import Tensor

from trainer.kernels.building import DTYPE_CODES
from trainer.kernels.native import call


def _pass(
    out: Tensor | None,
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    factor: float,
    logits: bool,
    backward: bool,
) -> float:
    y = y.float() if y.dtype is torch.float64 else y
    weight = None if weight is None else weight.float().expand_as(x).contiguous()
    pos_weight = None if pos_weight is None else pos_weight.float().expand_as(x).contiguous()
    tensors = (out, x.contiguous(), y.contiguous(), weight, pos_weight)
    settings = (float(factor), x.numel(), logits, backward)
    return call("cpu/losses", "bce", *tensors, *settings, DTYPE_CODES[x.dtype], DTYPE_CODES[y.dtype])


def forward(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    logits: bool,
    reduce: bool,
    factor: float = 1.0,
) -> tuple[Tensor]:
    out = None if reduce else x.new_empty(x.shape, dtype=torch.float32)
    total = _pass(out, x, y, weight, pos_weight, factor, logits, False)
    return (torch.scalar_tensor(total, dtype=torch.float32, device="cpu") if out is None else out,)


def backward(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    logits: bool,
    upstream: Tensor,
    factor: float = 1.0,
) -> tuple[Tensor]:
    if upstream.dim():
        weight = upstream if weight is None else upstream * weight
    else:
        factor *= upstream.item()
    grad = torch.empty_like(x, memory_format=torch.contiguous_format)
    _pass(grad, x, y, weight, pos_weight, factor, logits, True)
    return (grad,)

"""Binary cross-entropy in plain torch ops, for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """The tensor in the dtype that losses compute in: fp32, or float64 if that is what came in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def loss_terms(x: Tensor, pos_weight: Tensor | None, logits: bool) -> tuple[Tensor, Tensor]:
    """The loss of each element for a target of 0 and for a target of 1."""
    x = widen(x)
    if not logits:
        return x.neg().log1p_().clamp_(min=-100).neg_(), x.log().clamp_(min=-100).neg_()
    tail = F.logsigmoid(x.abs())
    if_one = x.clamp(max=0).add_(tail).neg_()
    return x.clamp(min=0).sub_(tail), if_one if pos_weight is None else if_one.mul_(pos_weight)


def forward(
    x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, reduce: bool
) -> tuple[Tensor]:
    if_zero, if_one = loss_terms(x, pos_weight, logits)
    y = y.to(if_zero.dtype)
    loss = if_zero.mul_(1 - y).addcmul_(if_one, y)
    if weight is not None:
        loss.mul_(weight)
    return (loss.sum() if reduce else loss.contiguous(),)


def backward(
    x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, upstream: Tensor
) -> tuple[Tensor]:
    wide = widen(x)
    y = y.to(wide.dtype)
    if logits:
        positive = y if pos_weight is None else y * pos_weight
        slope = wide.sigmoid().mul_(1 - y).addcmul_(wide.neg().sigmoid_(), positive, value=-1)
    else:
        # 1e-12 is zero in float16, so the clamp happens after the upcast.
        slope = (wide - y).div_((1 - wide).mul_(wide).clamp_(min=1e-12))
    if weight is not None:
        slope.mul_(weight)
    return (slope.mul_(upstream).to(x.dtype).contiguous(),)

"""Softmax cross-entropy in plain torch ops, for any device.

`forward` returns each row's loss and four statistics: what the row adds to the divisor of a mean,
its largest logit, the log of its summed exponentials, and the total of its targets.
"""

import torch
from torch import Tensor

from trainer.kernels.losses.bce_portable import widen


def _shares(x: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    """The smoothed and weighted target of each logit."""
    classes = x.shape[1]
    if not target.is_floating_point():
        target = target[:, None] == torch.arange(classes, device=x.device)
    share = target.to(x.dtype)
    if smoothing:
        share = share * (1 - smoothing) + smoothing / classes
    return share if weight is None else share * weight.to(x.dtype)


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor]:
    x = widen(logits)
    peak = x.amax(1)
    x = x - peak[:, None]
    log_sum = x.exp().sum(1).log()
    share = _shares(x, target, weight, smoothing)
    mass = share.sum(1)
    # A class that is masked with -inf costs nothing unless it is a target.
    loss = mass * log_sum - torch.where(share == 0, 0, share * x).sum(1)
    count = torch.ones_like(loss)
    if not target.is_floating_point():
        nearest = target.clamp(0, x.shape[1] - 1)
        known, ignored = target == nearest, target == ignore_index
        if weight is not None:
            count = torch.where(known, weight.to(x.dtype)[nearest], 0)
        mass = torch.where(known, mass, torch.nan)
        loss = torch.where(ignored, 0, torch.where(known, loss, torch.nan))
        count = torch.where(ignored, 0, count)
    return loss, torch.stack([count, peak, log_sum, mass], dim=1)


def backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    statistics: Tensor,
    upstream: Tensor,
) -> tuple[Tensor]:
    x = widen(logits)
    _, peak, log_sum, mass = statistics[:, :, None].unbind(1)
    softmax = (x - peak).sub_(log_sum).exp_()
    grad = softmax.mul_(mass).sub_(_shares(x, target, weight, smoothing)).mul_(upstream[:, None])
    if not target.is_floating_point():
        grad.masked_fill_(target[:, None] == ignore_index, 0)
    return (grad.to(logits.dtype).contiguous(),)

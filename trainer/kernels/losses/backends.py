"""Chooses the implementation of a loss, and checks it on first use.

An implementation is a module with `forward` and `backward`. The fast ones can also take a mean.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trainer.kernels import first_use
from trainer.kernels.losses import bce_portable, cross_entropy_portable

PORTABLE = {"bce": bce_portable, "cross_entropy": cross_entropy_portable}
_MODULES = {
    **{("triton", loss): f"trainer.kernels.losses.{loss}_triton" for loss in PORTABLE},
    **{("cpu", loss): f"trainer.kernels.cpu.{loss}" for loss in PORTABLE},
}


def fast(loss: str, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> ModuleType | None:
    """The device's fast kernels, if they can serve the first five arguments of `forward`."""
    device = x.device
    name = _MODULES.get((first_use.backend_for(device), loss))
    if name is None or x.dtype is torch.float64 or not x.numel():
        return None
    # A separate kernel is built for each `key`, so each needs its own check.
    form = (rest[0] is None, rest[1]) if loss == "bce" else x.shape[1]
    key = (name, device, x.dtype, target.dtype, weight is None, form)
    if not first_use.verdicts.get(key):
        rehearse = _rehearse_bce if loss == "bce" else _rehearse_cross_entropy
        if not first_use.is_trusted(
            key, loss, device, lambda: rehearse(importlib.import_module(name), x, target, weight, *rest)
        ):
            return None
    return sys.modules.get(name) or importlib.import_module(name)


def _rehearse_bce(
    backend: ModuleType, x: Tensor, target: Tensor, weight: Any, pos_weight: Any, logits: bool
) -> first_use.Results:
    values, labels, upstream = first_use.made_up(torch.float32, *[(3, 517)] * 3, device=x.device)
    values = (3 * values if logits else values.sigmoid()).to(x.dtype)
    factors = [None if each is None else upstream[0].abs() for each in (weight, pos_weight)]
    operands: Any = (values, labels.sigmoid().to(target.dtype), *factors, logits)
    one = upstream.new_ones(())
    actual = [*backend.forward(*operands, True, 0.5), *backend.backward(*operands, one, 0.5)]
    portable = PORTABLE["bce"]
    return actual, [portable.forward(*operands, True)[0] / 2, *portable.backward(*operands, one / 2)]


def _rehearse_cross_entropy(
    backend: ModuleType, x: Tensor, target: Tensor, weight: Any, _smoothing: float, ignore_index: int
) -> first_use.Results:
    logits, labels = first_use.made_up(torch.float32, *[(5, x.shape[1])] * 2, device=x.device)
    weight = None if weight is None else (labels[0].abs() + 0.5).to(weight.dtype)
    labels = labels.softmax(1).to(target.dtype) if target.is_floating_point() else labels.argmax(1)
    operands = (logits.to(x.dtype), labels, weight, 0.1, min(ignore_index, -1))
    losses, statistics = cross_entropy_portable.forward(*operands)
    share, (mean, saved) = 1 / statistics[:, 0].sum(), backend.mean(*operands)
    actual = [*backend.forward(*operands), mean, backend.backward(*operands, saved, torch.ones_like(mean))[0]]
    (gradient,) = cross_entropy_portable.backward(*operands, statistics, share.expand(len(losses)))
    expected = [losses, statistics, losses.sum() * share, gradient]
    # With one class, every loss and gradient is zero but for rounding.
    return (actual, expected) if x.shape[1] > 1 else (actual[1:2], expected[1:2])

"""The losses as functions, with the arguments of their `torch.nn.functional` namesakes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from trainer.compat.torch_private import legacy_reduction
from trainer.kernels.first_use import is_transformed
from trainer.kernels.losses import loss_ops
from trainer.kernels.losses.bce_portable import widen

_Arguments = ParamSpec("_Arguments")


def _one_operator(loss: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """Show a precision policy the whole loss as one call, as torch's own functions do.

    Under `torch.func`, which cannot see into our kernels, torch's own loss runs in fp32.
    """

    @functools.wraps(loss)
    def operator(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        operands = (*args, *kwargs.values())
        if has_torch_function(operands):
            return handle_torch_function(operator, operands, *args, **kwargs)
        if is_transformed():
            named = {name: _widened(value) for name, value in kwargs.items()}
            return getattr(F, loss.__name__)(*map(_widened, args), **named)
        return loss(*args, **kwargs)

    return operator


def _widened(value: Any) -> Any:
    return widen(value) if isinstance(value, Tensor) and value.is_floating_point() else value


@_one_operator
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """BCE on probabilities. Logs are clamped at -100, and the gradient's denominator at 1e-12."""
    return _bce(input, target, weight, None, False, _reduction(size_average, reduce, reduction))


@_one_operator
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """BCE on logits. `weight` and `pos_weight` broadcast to the input."""
    return _bce(input, target, weight, pos_weight, True, _reduction(size_average, reduce, reduction))


@_one_operator
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy. `target` holds class indices, or probabilities in the input's shape."""
    reduction = _reduction(size_average, reduce, reduction)
    usual = weight is None and reduction == "mean" and 0 <= label_smoothing <= 1 and input.is_cpu
    loss = loss_ops.small_cross_entropy(input, target, label_smoothing, ignore_index) if usual else None
    if loss is not None:
        return loss
    _check_operands(input, target, weight)
    if input.dim() == 0:
        raise ValueError("input needs a dimension of classes, but is a scalar.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}.")
    class_dim = min(1, input.dim() - 1)
    flat = input.dim() == 2
    logits = input if flat else input.movedim(class_dim, -1)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but there are {classes} classes.")
    if target.is_floating_point():
        _check_shape(target, input.shape, "class probabilities")
        if ignore_index >= 0:
            raise ValueError("ignore_index needs class indices, but target holds probabilities.")
        target = target if flat else target.movedim(class_dim, -1).reshape(-1, classes)
    else:
        _check_shape(target, shape, "class indices")
        target = (target if flat else target.reshape(-1)).long()
    rows = logits if flat else logits.reshape(-1, classes)
    operands = (rows, target, weight, float(label_smoothing), ignore_index)
    if reduction == "mean":
        return loss_ops.mean_cross_entropy(*operands)
    losses, _ = loss_ops.cross_entropy(*operands)
    return losses.reshape(shape) if reduction == "none" else losses.sum()


def _bce(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, reduction: str
) -> Tensor:
    _check_operands(x, target, weight, pos_weight)
    _check_shape(target, x.shape, "targets")
    for name, factor in (("weight", weight), ("pos_weight", pos_weight)):
        if factor is not None and not _broadcasts_to(factor.shape, x.shape):
            raise ValueError(f"{name} of shape {tuple(factor.shape)} does not broadcast to {tuple(x.shape)}.")
    if not target.is_floating_point():
        target = target.to(x.dtype)
    if reduction == "mean":
        return loss_ops.mean_bce(x, target, weight, pos_weight, logits)
    return loss_ops.bce(x, target, weight, pos_weight, logits, reduction == "sum")


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return legacy_reduction(size_average, reduce)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")
    return reduction


def _check_operands(x: Tensor, target: Tensor, *weights: Tensor | None) -> None:
    if not x.is_floating_point():
        raise TypeError(f"input must be a floating-point tensor, got {x.dtype}.")
    device = x.device
    for operand in (target, *weights):
        if operand is not None and operand.device != device:
            raise ValueError(f"input is on {device}, but a target or weight is on {operand.device}.")
    for weight in weights:
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("A loss has no gradient for its weights. Pass weight.detach().")


def _check_shape(target: Tensor, expected: torch.Size, meaning: str) -> None:
    if target.shape != expected:
        raise ValueError(f"target has shape {tuple(target.shape)}, but {meaning} need {tuple(expected)}.")


def _broadcasts_to(shape: torch.Size, full: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, wanted) for size, wanted in pairs)

"""The loss kernels as `torch.library` ops, with their gradients and the choice of backend."""

import importlib
from typing import Any

import torch
from torch import Tensor

from trainer.kernels import bce_portable, cross_entropy_portable, first_use
from trainer.kernels.bce_portable import widen

_PORTABLE = {"bce": bce_portable, "cross_entropy": cross_entropy_portable}


def _run(loss: str, direction: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    portable = getattr(_PORTABLE[loss], direction)
    if first_use.backend_for(x.device) != "triton" or x.dtype is torch.float64 or x.numel() == 0:
        return portable(x, *rest)
    variant = ((arg.dtype, arg.dim()) if isinstance(arg, Tensor) else arg is True for arg in (x, *rest))
    key = (loss, direction, x.device, *variant)
    verdict = first_use.verdicts.get(key)
    if verdict is False:
        return portable(x, *rest)
    expected = None if verdict else portable(x, *rest)
    if expected is not None and not _finite_with_room(expected[0]):
        return expected
    try:
        actual = getattr(importlib.import_module(f"trainer.kernels.{loss}_triton"), direction)(x, *rest)
        if expected is not None:
            first_use.require_agreement(_comparable(actual), _comparable(expected))
            first_use.verdicts[key] = True
    except Exception as error:
        first_use.reject(key, f"{loss} {direction}", x.device, error)
        return portable(x, *rest)
    return actual


def _finite_with_room(result: Tensor) -> bool:
    """Whether a result can judge a kernel: one at the edge of overflow may round either way."""
    return bool((result * 2).isfinite().all())


def _comparable(results: tuple[Tensor, ...]) -> list[Tensor]:
    # The statistics of an ignored row may be anything.
    return [results[0], *(result.nan_to_num(0, 0, 0) for result in results[1:])]


@torch.library.custom_op("ampclas::bce", mutates_args=())
def bce(
    x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, reduce: bool
) -> Tensor:
    """The loss of each element, or their sum."""
    if not logits and x.is_cpu and x.numel():
        # Overflow is left to give NaN, so that the step is skipped. Other devices would have to sync.
        lowest, highest = (float(bound) for bound in x.aminmax())
        if -torch.inf < lowest < 0 or 1 < highest < torch.inf:
            raise ValueError(
                f"binary_cross_entropy takes probabilities in [0, 1], but got {lowest:.3g} to {highest:.3g}."
            )
    return _run("bce", "forward", x, y, weight, pos_weight, logits, reduce)[0]


@torch.library.custom_op("ampclas::bce_backward", mutates_args=())
def bce_backward(
    x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, upstream: Tensor
) -> Tensor:
    return _run("bce", "backward", x, y, weight, pos_weight, logits, upstream)[0]


@torch.library.custom_op("ampclas::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The loss of each row, and the statistics that `cross_entropy_portable` describes."""
    if target.is_cpu and not target.is_floating_point():
        # Other devices would have to sync, so there such a label gives NaN.
        classes = logits.shape[1]
        stray = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
        if len(stray):
            raise IndexError(f"label {int(stray[0])} is out of range for {classes} classes.")
    losses, statistics = _run("cross_entropy", "forward", logits, target, weight, smoothing, ignore_index)
    return losses, statistics


@torch.library.custom_op("ampclas::cross_entropy_backward", mutates_args=())
def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    statistics: Tensor,
    upstream: Tensor,
) -> Tensor:
    arguments = (target, weight, smoothing, ignore_index, statistics, upstream)
    return _run("cross_entropy", "backward", logits, *arguments)[0]


@bce.register_fake
def _bce_shape(x: Tensor, *rest: Any) -> Tensor:
    reduce = rest[-1]
    return widen(x.new_empty(() if reduce else x.shape))


@cross_entropy.register_fake
def _cross_entropy_shapes(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return widen(logits.new_empty(rows)), widen(logits.new_empty((rows, 4)))


@bce_backward.register_fake
@cross_entropy_backward.register_fake
def _gradient_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save_bce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.logits = inputs[4]


def _bce_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    x, y, weight, pos_weight = ctx.saved_tensors
    grad_x = bce_backward(x, y, weight, pos_weight, ctx.logits, upstream)
    grad_y = None
    if ctx.needs_input_grad[1]:
        if_zero, if_one = bce_portable.loss_terms(x, pos_weight, ctx.logits)
        grad_y = ((if_one - if_zero) * (upstream if weight is None else upstream * weight)).to(y.dtype)
    return grad_x, grad_y, None, None, None, None


def _save_cross_entropy(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.smoothing, ctx.ignore_index = inputs[3:]


def _cross_entropy_gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, weight, statistics = ctx.saved_tensors
    grad = cross_entropy_backward(
        logits, target, weight, ctx.smoothing, ctx.ignore_index, statistics, upstream
    )
    grad_target = None
    if ctx.needs_input_grad[1]:
        slope = widen(logits).log_softmax(1) * (ctx.smoothing - 1) * upstream[:, None]
        grad_target = (slope if weight is None else slope * weight).to(target.dtype)
    return grad, grad_target, None, None, None


bce.register_autograd(_bce_gradients, setup_context=_save_bce)
cross_entropy.register_autograd(_cross_entropy_gradients, setup_context=_save_cross_entropy)

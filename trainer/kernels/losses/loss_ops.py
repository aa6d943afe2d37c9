"""The losses as `torch.library` ops with their gradients, and a faster path for the mean in eager mode."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trainer.compat.torch_private import cross_entropy_loss
from trainer.kernels import first_use
from trainer.kernels.building import DTYPE_CODES
from trainer.kernels.losses import backends, bce_portable
from trainer.kernels.losses.bce_portable import widen
from trainer.runtime import device as hardware

_FEW_LOGITS = 2**14  # On a CPU, torch's own loss on an fp32 copy is faster up to this many logits.
_CPU = torch.device("cpu")


def _run(loss: str, direction: str, *operands: Any) -> tuple[Tensor, ...]:
    backend = backends.fast(loss, *operands[:5]) or backends.PORTABLE[loss]
    return getattr(backend, direction)(*operands)


def _require_probabilities(x: Tensor) -> None:
    # Overflow is left to give NaN, so that the step is skipped. Other devices would have to sync.
    if x.is_cpu and x.numel():
        lowest, highest = (float(bound) for bound in x.aminmax())
        if -torch.inf < lowest < 0 or 1 < highest < torch.inf:
            raise ValueError(
                f"binary_cross_entropy takes probabilities in [0, 1], but got {lowest:.3g} to {highest:.3g}."
            )


def _require_known_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    # Other devices would have to sync, so there such a label gives NaN.
    if target.is_cpu and not target.is_floating_point():
        stray = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
        if len(stray):
            raise IndexError(f"label {int(stray[0])} is out of range for {classes} classes.")


@torch.library.custom_op("ampclas::bce", mutates_args=())
def bce(
    x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool, reduce: bool
) -> Tensor:
    """The loss of each element, or their sum."""
    if not logits:
        _require_probabilities(x)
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
    _require_known_labels(target, logits.shape[1], ignore_index)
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


# A classifier's loss is so small that the host's time is all that counts, and a library op doubles that.


def mean_bce(x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None, logits: bool) -> Tensor:
    operands = (x, y, weight, pos_weight, logits)
    if first_use.is_concrete(x) and not y.requires_grad and (backend := backends.fast("bce", *operands)):
        return _MeanBCE.apply(*operands, backend)
    return bce(*operands, True) / x.numel()


def mean_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, ignore_index: int
) -> Tensor:
    operands = (logits, target, weight, smoothing, ignore_index)
    direct = first_use.is_concrete(logits) and not target.requires_grad
    if direct and (backend := backends.fast("cross_entropy", *operands)):
        return _MeanCrossEntropy.apply(*operands, backend)
    losses, statistics = cross_entropy(*operands)
    return losses.sum() / statistics[:, 0].sum()


def small_cross_entropy(logits: Tensor, target: Tensor, smoothing: float, ignore_index: int) -> Tensor | None:
    """The mean by torch's kernel, for few logits on a CPU. Bad operands and masked classes give None."""
    if not (first_use.is_concrete(logits) and logits.numel() <= _FEW_LOGITS and target.dtype is torch.int64):
        return None
    if hardware.kernel_backend(_CPU) != "cpu":
        return None
    if (dtype := logits.dtype) is not torch.float32:
        if dtype not in DTYPE_CODES:
            return None
        logits = logits.float()
    mean: Any = 1  # The kernel takes its reduction as a number, whatever its stub says.
    try:
        loss = cross_entropy_loss(logits, target, None, mean, ignore_index, smoothing)
    except (IndexError, RuntimeError, ValueError):
        return None
    return loss if math.isfinite(loss.item()) else None


class _MeanBCE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, weight: Any, pos_weight: Any, logits: bool, backend: ModuleType
    ) -> Tensor:
        ctx.save_for_backward(x, y, weight, pos_weight)
        ctx.logits, ctx.backend = logits, backend
        (loss,) = backend.forward(x, y, weight, pos_weight, logits, True, 1 / x.numel())
        if not logits and x.is_cpu and math.isnan(loss.item()):
            _require_probabilities(x)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        operands = (*ctx.saved_tensors, ctx.logits)
        share = 1 / operands[0].numel()
        if torch.is_grad_enabled():  # The op refuses a second derivative, where this would give zero.
            grad = bce_backward(*operands, upstream * share)
        else:
            (grad,) = ctx.backend.backward(*operands, upstream, share)
        return grad, None, None, None, None, None


class _MeanCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Any,
        smoothing: float,
        ignored: int,
        backend: ModuleType,
    ) -> Tensor:
        loss, ctx.statistics = backend.mean(logits, target, weight, smoothing, ignored)
        if logits.is_cpu and math.isnan(loss.item()):
            _require_known_labels(target, logits.shape[1], ignored)
        ctx.save_for_backward(logits, target, weight)
        ctx.settings, ctx.backend = (smoothing, ignored), backend
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The op refuses a second derivative, where the kernel would give zero.
        operands = (*ctx.saved_tensors, *ctx.settings, ctx.statistics, upstream)
        if torch.is_grad_enabled():
            grad = cross_entropy_backward(*operands)
        else:
            (grad,) = ctx.backend.backward(*operands)
        return grad, None, None, None, None, None

"""The optimizers' passes in plain torch ops. They work on any device and never sync.

A bundle's tensors become rows of a few large blocks, so the count of ops does not grow with theirs.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.compat.torch_private import foreach_copy_, foreach_norm
from trainer.kernels.optimizers.bundle import Bundle, Rule, Settings
from trainer.runtime import device as hardware

_ROW = 256  # elements that share their coefficients; each tensor starts a new row

# The coefficients with which each rule changes nothing.
_NEUTRAL = {
    Rule.ADAMW: (0, 0, 0, 1, 0, 0, 1, 1),
    Rule.MOMENTUM: (0, 0, 0, 1, 0, 0, 0, 0),
    Rule.RMSPROP: (0, 0, 0, 1, 1, 0, 0, 0),
}


class _Blocks:
    """A bundle's state, moved into blocks. Parameters stay where they are, and are copied at each step."""

    def __init__(self, bundle: Bundle) -> None:
        self.like, self.device = bundle.params, bundle.device
        self.heights = [-(-param.numel() // _ROW) for param in bundle.params]
        owners = torch.repeat_interleave(torch.tensor(self.heights, device="cpu"))
        self.owners = hardware.upload(owners, self.device)
        self.grads, self.grad_views = self._block()
        self.own_masters = bundle.masters[0] is not bundle.params[0]
        self.masters, self.master_views = self._block(bundle.masters if self.own_masters else None)
        self.moments = [self._block(column)[0] for column in (bundle.first, bundle.second) if column]
        self.averages = self._block(bundle.averages)[0] if bundle.averages else None
        self.row_norms = self.grads.new_empty(len(self.grads), dtype=bundle.norm_dtype)
        self.row_norm_views = list(self.row_norms.split(self.heights))

    def _block(self, contents: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """A new block and a view of it for each parameter. The tensors of `contents` move into the views."""
        block = torch.zeros(sum(self.heights), _ROW, dtype=torch.float32, device=self.device)
        tops = itertools.accumulate(self.heights, initial=0)
        views = [
            block.as_strided(p.shape, p.stride(), top * _ROW) for p, top in zip(self.like, tops, strict=False)
        ]
        for tensor, view in zip(contents or (), views, strict=False):
            tensor.data = view.copy_(tensor)
        return block, views


def _blocks_with_gradients(bundle: Bundle) -> _Blocks:
    if bundle.workspace is None:
        bundle.workspace = _Blocks(bundle)
    foreach_copy_(bundle.workspace.grad_views, bundle.grads)
    return bundle.workspace


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    """The squared norm of each unscaled gradient, which is non-finite if any element is."""
    blocks = _blocks_with_gradients(bundle)
    unscaled = blocks.grads.mul_(inverse_scale)
    torch.linalg.vector_norm(unscaled, dim=1, dtype=bundle.norm_dtype, out=blocks.row_norms)
    return torch.stack(foreach_norm(blocks.row_norm_views)).square_()


def clip_factors(squares: Tensor, clip_norm: float | None, clip_tensor_norm: float | None) -> Tensor:
    """What each gradient is to be multiplied by, given all of their squared norms."""
    factors = torch.ones_like(squares)
    if clip_tensor_norm is not None:
        factors = (clip_tensor_norm / squares.sqrt()).clamp(max=1)
    if clip_norm is not None:
        factors = factors * (clip_norm / (squares * factors.square()).sum().sqrt()).clamp(max=1)
    return factors


def decide(
    rows: Tensor, steps: Tensor, squares: Tensor, inverse_scale: Tensor, skip: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Between the passes: count the step in `steps`, and fill in each tensor's row of coefficients.

    Returns whether the step is skipped, and the norm of all the gradients.
    """
    squares = squares.float()
    norm = squares.sum().sqrt()
    skipped = skip | ~norm.isfinite()
    steps += ~skipped
    torch.index_select(settings.by_group, 0, settings.groups, out=rows)
    rows[:, 0] = inverse_scale * clip_factors(squares, settings.clip_norm, settings.clip_tensor_norm)
    if settings.rule is Rule.ADAMW:
        # Written plainly, 1 - beta ** step loses three digits in fp32.
        rows[:, 6:] = -((-rows[:, 4:6]).log1p() * steps[:, None]).expm1()
    return skipped, norm


def update(
    bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor, average_rate: Tensor | None = None
) -> None:
    """Unscale, clip, update, round and average, unless `skip` is set."""
    blocks, applied = _blocks_with_gradients(bundle), torch.where(skip, 0.0, 1.0)
    if not blocks.own_masters:
        foreach_copy_(blocks.master_views, bundle.params)
    by_row = torch.where(skip, _neutral(rule, bundle.device), coefficients)[blocks.owners]
    factor, *row = by_row.split(1, dim=1)
    grad = blocks.grads.nan_to_num(0, 0, 0).mul_(factor)
    _RULES[rule](row, applied, grad, blocks.masters, *blocks.moments)
    foreach_copy_(bundle.params, blocks.master_views)
    if blocks.averages is not None and average_rate is not None:
        blocks.averages += torch.sub(blocks.masters, blocks.averages, out=grad).mul_(average_rate * applied)


@functools.cache
def _neutral(rule: Rule, device: torch.device) -> Tensor:
    return hardware.upload(torch.tensor(_NEUTRAL[rule], dtype=torch.float32, device="cpu"), device)


# Each rule works in place, and uses the gradient as its scratch space.


def _adamw(row: list[Tensor], _: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor) -> None:
    lr, decay, eps, rate1, rate2, correction1, correction2 = row
    mean.lerp_(grad, rate1)
    square.lerp_(grad.square_(), rate2)
    root = torch.sqrt(square, out=grad).mul_(correction2.rsqrt()).add_(eps)
    master -= torch.div(mean, root, out=grad).mul_(lr / correction1).addcmul_(master, lr * decay)


def _momentum(row: list[Tensor], _: Tensor, grad: Tensor, master: Tensor, velocity: Tensor) -> None:
    lr, decay, momentum, nesterov = row[:4]
    velocity.mul_(momentum).add_(grad.addcmul_(master, decay))
    master -= grad.mul_(nesterov != 0).addcmul_(velocity, torch.where(nesterov != 0, momentum, 1)).mul_(lr)


def _rmsprop(
    row: list[Tensor], applied: Tensor, grad: Tensor, master: Tensor, velocity: Tensor, square: Tensor
) -> None:
    lr, decay, eps, momentum, rate = row[:5]
    scratch = grad.addcmul_(master, decay).square()
    root = torch.add(square.lerp_(scratch, rate), eps, out=scratch).sqrt_()
    master.addcmul_(velocity.mul_(momentum).addcdiv_(grad.mul_(lr), root), applied, value=-1)


_RULES: dict[Rule, Callable[..., None]] = {
    Rule.ADAMW: _adamw,
    Rule.MOMENTUM: _momentum,
    Rule.RMSPROP: _rmsprop,
}

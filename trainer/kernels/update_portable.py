"""The optimizers' two passes in plain torch ops. They work on any device and never sync."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.kernels.bundle import Bundle, Rule


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    """The squared norm of each unscaled gradient, which is non-finite if any element is."""
    return torch.stack([(grad.float() * inverse_scale).square_().sum() for grad in bundle.grads])


def update(bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor) -> None:
    """Unscale, clip, update and round, unless `skip` is set."""
    for index, param in enumerate(bundle.params):
        state = [column[index] for column in (bundle.masters, bundle.first, bundle.second) if column]
        factor, *row = coefficients[index].unbind()
        updated = _RULES[rule](row, bundle.grads[index].float() * factor, *state)
        for old, new in zip(state, updated, strict=True):
            torch.where(skip, old, new, out=old)
        if param.dtype is not torch.float32:
            param.copy_(state[0])


def _adamw(row: list[Tensor], grad: Tensor, master: Tensor, mean: Tensor, square: Tensor) -> list[Tensor]:
    lr, decay, eps, rate1, rate2, correction1, correction2 = row
    mean = mean + rate1 * (grad - mean)
    square = square + rate2 * (grad * grad - square)
    step = (lr / correction1) * mean / (square.sqrt() * correction2.rsqrt() + eps)
    return [master - (lr * decay * master + step), mean, square]


def _momentum(row: list[Tensor], grad: Tensor, master: Tensor, velocity: Tensor) -> list[Tensor]:
    lr, decay, momentum, nesterov = row[:4]
    grad = grad + decay * master
    velocity = momentum * velocity + grad
    return [master - lr * torch.where(nesterov != 0, grad + momentum * velocity, velocity), velocity]


def _rmsprop(
    row: list[Tensor], grad: Tensor, master: Tensor, velocity: Tensor, square: Tensor
) -> list[Tensor]:
    lr, decay, eps, momentum, rate = row[:5]
    grad = grad + decay * master
    square = square + rate * (grad * grad - square)
    velocity = momentum * velocity + lr * grad / (square + eps).sqrt()
    return [master - velocity, velocity, square]


_RULES: dict[Rule, Callable[..., list[Tensor]]] = {
    Rule.ADAMW: _adamw,
    Rule.MOMENTUM: _momentum,
    Rule.RMSPROP: _rmsprop,
}

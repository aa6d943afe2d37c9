"""The update rules. Their arithmetic is in `trainer.kernels`."""

from typing import Any

from torch.optim.optimizer import ParamsT

from trainer.kernels.optimizers.bundle import Rule
from trainer.optim.base import MultiPrecisionOptimizer


class AdamW(MultiPrecisionOptimizer):
    """Adam with decoupled weight decay."""

    rule = Rule.ADAMW
    moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_norm: float | None = None,
        clip_tensor_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, clip_norm, clip_tensor_norm)

    def _coefficients(self, group: dict[str, Any]) -> list[float]:
        beta1, beta2 = group["betas"]
        return [group["lr"], group["weight_decay"], group["eps"], 1 - beta1, 1 - beta2]


class Momentum(MultiPrecisionOptimizer):
    """SGD with momentum. `weight_decay` is L2: it is added to the gradient after clipping."""

    rule = Rule.MOMENTUM
    moments = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_tensor_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(params, defaults, clip_norm, clip_tensor_norm)

    def _coefficients(self, group: dict[str, Any]) -> list[float]:
        return [group["lr"], group["weight_decay"], group["momentum"], group["nesterov"]]


class RMSProp(MultiPrecisionOptimizer):
    """RMSProp in Paddle's form: `eps` is inside the root, and the learning rate inside the momentum."""

    rule = Rule.RMSPROP
    moments = ("momentum_buffer", "square_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        rho: float = 0.95,
        eps: float = 1e-6,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_tensor_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "rho": rho, "eps": eps, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, clip_norm, clip_tensor_norm)

    def _coefficients(self, group: dict[str, Any]) -> list[float]:
        return [group["lr"], group["weight_decay"], group["eps"], group["momentum"], 1 - group["rho"]]

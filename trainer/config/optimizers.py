"""The `optimizer` section."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from trainer.config.registry import Part, Target, WithArgs
from trainer.config.schema import BelowOne, Bound, NonNegative, Positive
from trainer.runtime.errors import UserError
from trainer.runtime.user_code import UserCode

if TYPE_CHECKING:
    from torch.optim import Optimizer

Groups = list[dict[str, Any]]

# A new head has about the same way to go in any run. If it goes further, it fits the training images before
# the other layers have learnt much, and a long run scores worse. docs/results.md has the figures.
_STEPS_FOR_A_NEW_HEAD = 500
_LEAST_HEAD_FACTOR = 1.2
_MOST_HEAD_FACTOR = 10.0


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Part):
    name: str
    lr: NonNegative
    weight_decay: NonNegative = 0.0
    decay_norms_and_biases: bool = False
    no_decay: tuple[str, ...] = ()
    no_decay_if_present: tuple[str, ...] = ()
    head_lr_multiplier: NonNegative | Literal["auto"] = 1.0
    lr_multipliers: tuple[tuple[str, NonNegative], ...] = ()
    layer_decay: Annotated[float, Bound("above 0 and at most 1", lambda value: 0 < value <= 1)] | None = None
    clip_norm: Positive | None = None
    clip_tensor_norm: Positive | None = None

    def head_factor(self, steps: int) -> float:
        """`head_lr_multiplier` as a number, for a run of so many steps."""
        if self.head_lr_multiplier != "auto":
            return self.head_lr_multiplier
        factor = round(_STEPS_FOR_A_NEW_HEAD / max(1, steps), 1)
        return min(_MOST_HEAD_FACTOR, max(_LEAST_HEAD_FACTOR, factor))

    @property
    def code(self) -> UserCode:
        """The key and value that an error of this optimizer names. A resumed run must have the same."""
        return UserCode("optimizer", self.name)

    @property
    def can_be_tried(self) -> bool:
        """Whether the keys can be checked early, by building the optimizer for a made-up parameter."""
        return True

    def build(self, groups: Groups) -> Optimizer:
        """Any torch optimizer. Master weights, clipping and skipping are added to it."""
        raise NotImplementedError

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        if self.weight_decay == 0:
            yield "decay_norms_and_biases no_decay no_decay_if_present", "weight_decay is 0"


@dataclass(frozen=True, kw_only=True)
class AdamW(OptimizerConfig):
    name: Literal["adamw"] = "adamw"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8

    def build(self, groups: Groups) -> Optimizer:
        from trainer import optim

        return optim.AdamW(groups, self.lr, self.betas, self.eps, self.weight_decay)


@dataclass(frozen=True, kw_only=True)
class Momentum(OptimizerConfig):
    name: Literal["momentum"] = "momentum"
    momentum: BelowOne = 0.9
    nesterov: bool = False

    def build(self, groups: Groups) -> Optimizer:
        from trainer import optim

        return optim.Momentum(groups, self.lr, self.momentum, self.nesterov, self.weight_decay)

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().idle_keys()
        if not self.momentum:
            yield "nesterov", "momentum is 0"


@dataclass(frozen=True, kw_only=True)
class RMSProp(OptimizerConfig):
    name: Literal["rmsprop"] = "rmsprop"
    rho: BelowOne = 0.9
    eps: Positive = 1e-3
    momentum: BelowOne = 0.9

    def build(self, groups: Groups) -> Optimizer:
        from trainer import optim

        return optim.RMSProp(groups, self.lr, self.rho, self.eps, self.momentum, self.weight_decay)


def _refuse_section_keys(args: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if key in args:
            raise UserError(f"optimizer.args.{key}: write optimizer.{key} instead.")


@dataclass(frozen=True, kw_only=True)
class TimmOptimizer(WithArgs, OptimizerConfig):
    name: Literal["timm"] = "timm"
    algorithm: str

    def __post_init__(self) -> None:
        _refuse_section_keys(self.args, "lr", "layer_decay", "weight_decay")

    @property
    def code(self) -> UserCode:
        return UserCode("optimizer.algorithm", self.algorithm)

    def build(self, groups: Groups) -> Optimizer:
        from trainer.optim.from_timm import timm_optimizer

        return timm_optimizer(self.code, groups, self.lr, self.weight_decay, self.args)


@dataclass(frozen=True, kw_only=True)
class CustomOptimizer(Target, OptimizerConfig):
    name: Literal["custom"] = "custom"
    weight_decay: NonNegative | None = None  # type: ignore[assignment]
    section = "optimizer"

    def __post_init__(self) -> None:
        _refuse_section_keys(self.args, "lr", "layer_decay")
        if self.weight_decay is not None and "weight_decay" in self.args:
            raise UserError("optimizer.weight_decay and optimizer.args.weight_decay are both set. Keep one.")

    @property
    def can_be_tried(self) -> bool:
        return self._target_.startswith(("torch.optim.", "timm.optim."))

    def check_target(self) -> None:
        self.code.require_arguments(1, {"lr": self.lr, **self.args})

    def build(self, groups: Groups) -> Optimizer:
        from torch.optim import Optimizer

        if self.weight_decay is not None:
            groups = [{"weight_decay": self.weight_decay, **group} for group in groups]
        optimizer = self.code(groups, lr=self.lr, **self.arguments())
        if not isinstance(optimizer, Optimizer):
            raise self.code.wrong_result(optimizer, "a torch.optim.Optimizer")
        if self.weight_decay and "weight_decay" not in optimizer.defaults:
            raise self.code.error("has no weight decay. Set optimizer.weight_decay=null.")
        return optimizer

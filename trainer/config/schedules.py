"""The `schedule` section."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trainer.config.registry import Part, Target
from trainer.config.schema import Natural, NonNegative, Positive, to_plain
from trainer.runtime.errors import UserError

if TYPE_CHECKING:
    from trainer.optim import Schedule

_WARM_UP = ("warmup_epochs", "warmup_steps", "warmup_start_lr", "by_epoch")


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Part):
    name: str
    warmup_epochs: NonNegative = 0.0
    warmup_steps: Natural | None = None
    warmup_start_lr: NonNegative = 0.0
    by_epoch: bool = False

    def check_rate(self, lr: float) -> None:
        """Raise if the schedule's keys contradict `optimizer.lr`."""

    def build(self, lr: float, total_steps: int, steps_per_epoch: int, warmup_steps: int) -> Schedule:
        from trainer.optim import Schedule

        return Schedule(
            lr=lr,
            total_steps=total_steps,
            steps_per_epoch=steps_per_epoch,
            warmup_steps=warmup_steps,
            warmup_start_lr=self.warmup_start_lr,
            by_epoch=self.by_epoch,
            **self.after_warm_up(lr, total_steps - warmup_steps, steps_per_epoch),
        )

    def after_warm_up(self, lr: float, steps: int, steps_per_epoch: int) -> dict[str, Any]:
        """The further arguments of `Schedule`. A curve that it does not know by name is given as `decay`."""
        return {key: value for key, value in to_plain(self).items() if key not in _WARM_UP}

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        if self.warmup_steps is not None:
            yield "warmup_epochs", "schedule.warmup_steps is set"
        if self.warmup_steps == 0 or not (self.warmup_steps or self.warmup_epochs):
            yield "warmup_start_lr", "there is no warm-up"


@dataclass(frozen=True, kw_only=True)
class Constant(ScheduleConfig):
    name: Literal["constant"] = "constant"


@dataclass(frozen=True, kw_only=True)
class _ToMinimum(ScheduleConfig):
    min_lr: NonNegative = 0.0

    def check_rate(self, lr: float) -> None:
        if self.min_lr > lr:
            raise UserError(f"schedule.min_lr: {self.min_lr} is above optimizer.lr, which is {lr}.")


@dataclass(frozen=True, kw_only=True)
class Cosine(_ToMinimum):
    name: Literal["cosine"] = "cosine"


@dataclass(frozen=True, kw_only=True)
class Linear(_ToMinimum):
    name: Literal["linear"] = "linear"
    power: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Step(ScheduleConfig):
    name: Literal["step"] = "step"
    step_epochs: Positive = 30.0
    gamma: Positive = 0.1


@dataclass(frozen=True, kw_only=True)
class Piecewise(ScheduleConfig):
    name: Literal["piecewise"] = "piecewise"
    milestones: tuple[Positive, ...] = (30.0, 60.0, 90.0)
    gamma: Positive = 0.1
    factors: tuple[NonNegative, ...] | None = None

    def __post_init__(self) -> None:
        if list(self.milestones) != sorted(self.milestones):
            raise UserError(f"schedule.milestones: must rise, got {list(self.milestones)}.")
        if self.factors is not None and len(self.factors) != len(self.milestones):
            raise UserError(f"schedule.factors: give one for each of the {len(self.milestones)} milestones.")

    def idle_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().idle_keys()
        if self.factors is not None:
            yield "gamma", "schedule.factors is set"


@dataclass(frozen=True, kw_only=True)
class CustomSchedule(Target, ScheduleConfig):
    name: Literal["custom"] = "custom"
    section = "schedule"

    @property
    def _takes_an_optimizer(self) -> bool:
        return self.code.accepts("optimizer", by_name_only=True)

    def check_target(self) -> None:
        named = self.arguments(lr=1.0, total_steps=1, steps_per_epoch=1)
        self.code.require_arguments(0, named | ({"optimizer": None} if self._takes_an_optimizer else {}))

    def after_warm_up(self, lr: float, steps: int, steps_per_epoch: int) -> dict[str, Any]:
        from trainer.optim import custom_schedule

        named = self.arguments(lr=lr, total_steps=steps, steps_per_epoch=steps_per_epoch)
        if self._takes_an_optimizer:
            rates = custom_schedule.rates_of_scheduler(self.code, named, lr, steps)
        else:
            rates = custom_schedule.rates_of_function(self.code, named, steps)
        return {"name": self.name, "decay": rates.__getitem__}

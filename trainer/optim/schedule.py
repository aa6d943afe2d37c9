"""Learning-rate schedules, as functions of the step number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from trainer.optim.master_weights import MasterWeights
from trainer.optim.stretch import Stretch


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A linear warm-up to `lr`, then a decay that starts counting where the warm-up ends.

    It has no state, so a skipped step advances it like any other. `milestones` and `step_epochs` are
    in epochs. With `by_epoch`, the rate changes only when an epoch starts.
    """

    lr: float
    total_steps: int
    name: str = "cosine"
    steps_per_epoch: int = 1
    warmup_steps: int = 0
    warmup_start_lr: float = 0.0
    by_epoch: bool = False
    min_lr: float = 0.0
    power: float = 1.0
    gamma: float = 0.1
    step_epochs: float = 1.0
    milestones: Sequence[float] = ()
    factors: Sequence[float] | None = None
    decay: Callable[[int], float] | None = None  # in place of `name`: the rate by steps since the warm-up
    stretch: Stretch | None = None  # for a run that has another length than `total_steps`

    def __call__(self, step: int) -> float:
        """The rate that optimizer step `step`, counted from 0, uses."""
        if self.stretch is None:
            return self._rate_at(step)
        place = self.stretch.place_of(step)
        before, after = self._rate_at(math.floor(place)), self._rate_at(math.ceil(place))
        return before + (after - before) * (place % 1)

    def _rate_at(self, step: int) -> float:
        if self.by_epoch:
            step -= step % self.steps_per_epoch
        if step < self.warmup_steps:
            return self.warmup_start_lr + (self.lr - self.warmup_start_lr) * step / self.warmup_steps
        elapsed = step - self.warmup_steps
        if self.decay:
            return self.decay(elapsed)
        progress = min(1.0, elapsed / max(1, self.total_steps - self.warmup_steps))
        match self.name:
            case "cosine":
                return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2
            case "linear":
                return self.min_lr + (self.lr - self.min_lr) * (1 - progress) ** self.power
            case "step":
                return self.lr * self.gamma ** (elapsed // self._steps(self.step_epochs))
            case "piecewise":
                passed = sum(elapsed >= self._steps(milestone) for milestone in self.milestones)
                return self.lr * (self.gamma**passed if self.factors is None else (1, *self.factors)[passed])
            case "constant":
                return self.lr
        raise ValueError(f"Unknown schedule {self.name!r}.")

    def _steps(self, epochs: float) -> int:
        return max(1, round(epochs * self.steps_per_epoch))

    def apply(self, optimizer: torch.optim.Optimizer | MasterWeights, step: int) -> float:
        """Set each group's rate for a step, and return the rate before any multiplier."""
        lr = self(step)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("lr_multiplier", 1.0)
        return lr

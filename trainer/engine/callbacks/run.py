"""What a callback is told of the run, and the moments at which it is called."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainer import optim
from trainer.config.train import TrainConfig
from trainer.evaluation.scoring import Scores
from trainer.runs import checkpoint

if TYPE_CHECKING:
    from trainer.engine.training import Training

HOOKS = ("on_start", "on_step", "on_log", "on_evaluation", "on_pause", "on_end")


@dataclass
class Stretch:
    """The steps between two log lines."""

    images: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0


class Run:
    """`folder`, `classes`, `rank`, `ranks`, the properties and `stop` are public."""

    def __init__(self, training: "Training", folder: Path) -> None:
        self.training, self.folder = training, folder
        self.classes: list[str] = training.data.classes
        self.rank, self.ranks = training.world.rank, training.world.size
        self.stop_requested = False
        # For the trainer's own callbacks:
        self.stretch = Stretch()
        self.scores: dict[str, Scores] = {}  # of the latest evaluation, by `raw` and `ema`
        self.best_scores: Scores | None = None
        self.save_due, self.saved_step = False, self.step
        # Steps up to this one warm up. Each gets a log line of its own, and stays out of the speed.
        self.warm_steps = self.step + 1 + self.config.train.compile

    @property
    def config(self) -> TrainConfig:
        return self.training.config

    @property
    def settings(self) -> dict[str, Any]:
        """What config.yaml holds."""
        return self.training.settings()

    @property
    def step(self) -> int:
        """How many optimizer steps are done, skipped ones and those before a resume included."""
        return self.training.progress.steps

    @property
    def epoch(self) -> int:
        """That of the latest step, counted from 1."""
        return -(-self.step // self.training.steps_per_epoch)

    @property
    def total_steps(self) -> int:
        return self.training.total_steps

    @property
    def model(self) -> nn.Module:
        return self.training.step.classifier.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        stepper = self.training.step.optimizer
        return stepper.optimizer if isinstance(stepper, optim.MasterWeights) else stepper

    def stop(self) -> None:
        """End the run as completed, on every rank, at the next log line. It is evaluated and saved first."""
        self.stop_requested = True

    def save(self, state: checkpoint.Checkpoint, which: str) -> Path:
        """Every rank must call it."""
        path, world = checkpoint.path_in(self.folder, which), self.training.world
        if world.leads:
            state.save(path, checkpoint.path_in(self.folder, "previous") if which == "last" else None)
        world.any(False)  # No rank may end the job while the leader writes.
        return path


class Callback:
    """A callback needs only the methods that it uses, and need not inherit from this class."""

    def on_start(self, run: Run) -> None:
        """Before the first step, also of a resumed run."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step."""

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        """With each training line of metrics.jsonl."""

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        """With each validation line of metrics.jsonl: that of the raw weights, then any of the EMA."""

    def on_pause(self, run: Run) -> None:
        """After a log line and any evaluation that follows it, just before any checkpoint is written."""

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        """With summary.json, however the run ended."""

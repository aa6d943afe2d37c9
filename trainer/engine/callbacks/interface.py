"""The public face of a run: what a user's callback is shown, and the moments at which it is called."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import optim
from trainer.config.train import TrainConfig
from trainer.engine.training import Training


class Run:
    """A read-only view of the run in progress."""

    def __init__(self, training: Training, on_stop: Callable[[], None]) -> None:
        self._training, self._on_stop = training, on_stop

    @property
    def folder(self) -> Path:
        return self._training.folder

    @property
    def classes(self) -> list[str]:
        return list(self._training.data.classes)

    @property
    def rank(self) -> int:
        return self._training.world.rank

    @property
    def ranks(self) -> int:
        return self._training.world.size

    @property
    def config(self) -> TrainConfig:
        return self._training.config

    @property
    def settings(self) -> dict[str, Any]:
        """What config.yaml holds."""
        return self._training.settings()

    @property
    def step(self) -> int:
        """How many optimizer steps are done, skipped ones and those before a resume included."""
        return self._training.progress.steps

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return self._training.epoch

    @property
    def total_steps(self) -> int:
        return self._training.total_steps

    @property
    def model(self) -> nn.Module:
        return self._training.step.classifier.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        stepper = self._training.step.optimizer
        return stepper.optimizer if isinstance(stepper, optim.MasterWeights) else stepper

    def stop(self) -> None:
        """End the run as completed, on every rank, at the next log line. It is evaluated and saved first.

        A resume leaves it ended, unless the run is given another length or no callbacks.
        """
        self._on_stop()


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

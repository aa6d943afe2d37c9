"""Gathers the steps between two log lines into one record, and measures the run's speed."""

import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.data.loading.batches import Batch
from trainer.data.sources import FileImages
from trainer.engine.training import Training

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What became of one step. `scale` is the loss scale that it began with."""

    step: int
    loss: float
    skipped: bool
    scale: float


class LogWindow:
    """The steps' losses stay on the device until `close`, so that the host does not wait for each step."""

    def __init__(self, training: Training) -> None:
        self.training = training
        # Totals over the steps that follow the warm-up:
        self._all_images, self._all_seconds, self._all_waited = 0, 0.0, 0.0
        self._has_advised = False
        self.open()

    def open(self) -> None:
        self._losses: list[Tensor] = []
        self._skips: list[Tensor] = []
        self._scales: list[Tensor] = []
        self._images, self._waited, self._started = 0, 0.0, time.perf_counter()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and adds up the time spent waiting for them."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def before_step(self) -> None:
        if (scaler := self.training.step.scaler).dynamic:
            self._scales.append(scaler.loss_scale)

    def after_step(self, loss: Tensor, images: int) -> None:
        self._losses.append(loss)
        self._skips.append(self.training.step.scaler.skipped)
        self._images += images * self.training.world.size

    def close(self) -> tuple[dict[str, Any], list[Outcome]]:
        """Waits for the device. Returns the line for metrics.jsonl, and the outcome of each step."""
        training, step, live = self.training, self.training.step, self.training.live
        losses = torch.stack(self._losses).cpu()
        seconds = time.perf_counter() - self._started
        skips = torch.stack(self._skips).tolist()
        # The scales matter only for steps that were skipped, and each costs a read from the device.
        scales = [float(each) for each in self._scales] if self._scales and any(skips) else [1.0] * len(skips)
        steps = range(training.progress.steps - len(skips), training.progress.steps)
        outcomes = [Outcome(*each) for each in zip(steps, losses.tolist(), skips, scales, strict=True)]
        live.skipped_steps = step.scaler.skipped_steps
        live.last_skipped_step = max((o.step for o in outcomes if o.skipped), default=live.last_skipped_step)
        self._update_speed(seconds)
        record = {
            "split": "train",
            "step": training.progress.steps,
            "epoch": training.epoch,
            "loss": float(losses[losses.isfinite()].mean()),
            "lr": step.schedule(training.progress.steps - 1),
            "loss_scale": step.scaler.get_scale(),
            "skipped_steps": live.skipped_steps,
            "grad_norm": float(step.replica.grad_norm),
            "images_per_s": self._images / seconds,
            "data_wait": self._waited / seconds,
        }
        return record, outcomes

    def _update_speed(self, seconds: float) -> None:
        progress = self.training.progress
        if progress.steps <= self.training.live.warm_steps:  # This figure serves until there is a better one.
            progress.images_per_s = self._images / seconds
            return
        self._all_images += self._images
        self._all_seconds += seconds
        self._all_waited += self._waited
        progress.images_per_s = self._all_images / self._all_seconds
        share, uncached = self._all_waited / self._all_seconds, type(self.training.data.train) is FileImages
        if uncached and not self._has_advised and self._all_waited > 1 and share > 0.5:
            self._has_advised = True
            log.warning(
                f"This run spends {share:.0%} of its time waiting for data. data.cache=true decodes each "
                "image only once, and more data.workers may help too."
            )

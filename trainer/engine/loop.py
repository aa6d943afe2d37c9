"""The training loop: steps, log lines, evaluations and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import amp
from trainer.checkpoints import checkpoint
from trainer.config.schema import to_plain
from trainer.data.loading.batches import Batch, load_batches, without_unreadable
from trainer.data.loading.prefetch import on_device
from trainer.data.sources import FileImages
from trainer.engine.callbacks import profiling
from trainer.engine.training import Training
from trainer.evaluation.scoring import Scores, evaluate
from trainer.reporting.run_report import Report
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError
from trainer.runtime.interrupts import StopRequest

log = logging.getLogger(__name__)


class _Window:
    """The steps since the last log line. Their losses stay on the device until it is read."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.skips: list[Tensor] = []
        self.images = 0
        self.data_seconds = 0.0
        self.started = time.perf_counter()


class Loop:
    def __init__(self, training: Training, report: Report) -> None:
        self.training, self.report, self.world = training, report, training.world
        self.config, self.step, self.progress = training.config, training.step, training.progress
        self.stopped_early = self._has_stalled()
        self.saved_step = self.progress.steps
        self._stop = StopRequest()
        self._unreadable: dict[int, str] = {}
        self.promote_decided = self.progress.promote_decided
        self._first_step = self.progress.steps
        self._window = _Window()
        # Images and seconds: of the last step that was warming up, and of all the steps after it.
        self._warm_up, self._steady = (0, 1.0), (0, 0.0)
        self._warm_steps = self._first_step + 1 + self.config.train.compile
        # Profiled steps follow those that warm up, if the run is long enough, and stay out of the speed too.
        count = profiling.DEFAULT_STEPS if self.config.profile is True else int(self.config.profile)
        start = min(self._warm_steps, training.total_steps - 1)
        self._profiled = range(start, start + count)
        self._warm_steps += count
        self._profile: profiling.Profile | None = None
        self.last_skipped_step = 0
        self._waited, self._advised = 0.0, False
        self._skipped_steps = self.step.scaler.skipped_steps

    def run(self, stop: StopRequest) -> bool:
        """Returns False if it was asked to stop before the end. The last checkpoint is current either way."""
        training, progress, self._stop = self.training, self.progress, stop
        if progress.evaluation_due:
            self._evaluate_and_save()
        requests = training.order.requests(progress.steps, training.total_steps)
        device, self._window = self.step.classifier.device, _Window()
        loader = load_batches(
            training.data.train, training.pipeline, requests, self.config.data.workers, device, strict=False
        )
        with contextlib.closing(loader), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._end_profile)
            batches = self._timed(on_device(map(without_unreadable, loader), device))
            self.step.enter_training_mode()
            while progress.steps < training.total_steps and not self.stopped_early:
                self._take_step(batches)
                stopping = self._must_stop()
                self._after_step(stopping)
                training.skipped_images.check()
                if stopping and (progress.steps < training.total_steps or progress.evaluation_due):
                    return False
        weights = training.weights()
        if self.world.leads:
            checkpoint.save_tensors(weights, self.report.folder / "weights.safetensors")
        return True

    def save(self, state: checkpoint.Checkpoint, which: str) -> Path:
        path = checkpoint.path_in(self.report.folder, which)
        if self.world.leads:
            state.save(path, checkpoint.path_in(self.report.folder, "previous") if which == "last" else None)
        self.world.any(False)  # No rank may end the job while the leader writes.
        return path

    def _save_last(self) -> None:
        self.progress.images_per_s, self.progress.promote_decided = self._speed(), self.promote_decided
        self.save(self.training.last_checkpoint(), "last")
        self.saved_step = self.progress.steps

    def _must_stop(self) -> bool:
        """Every rank gets the same answer, and learns of the images that the others skipped."""
        has_news = self._stop.requested or bool(self._unreadable)
        # A host runs ahead of its accelerator, so the others may be a few steps away.
        lag = 1 if self.step.classifier.device.type == "cpu" else 3
        if not (self.world.any(has_news) if any(self._due()) else self.world.any_earlier(has_news, lag)):
            return False
        news, self._unreadable = self.world.gather((self._stop.requested, self._unreadable)), {}
        for _, unreadable in news:
            self.training.skipped_images.add(unreadable)
        return any(requested for requested, _ in news) or self.training.skipped_images.too_many

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._window.data_seconds += time.perf_counter() - asked
            self._unreadable |= batch.unreadable
            yield batch
            asked = time.perf_counter()

    def _take_step(self, batches: Iterator[Batch]) -> None:
        first = self.progress.steps == self._first_step
        if self.progress.steps in self._profiled and self.world.leads and not self._profile:
            self._profile = profiling.Profile(self.step.classifier.device)
            self.step.phase = self._profile.phase
        with amp.collect_operator_stats() if first else contextlib.nullcontext() as stats:
            loss, images = self.step(self.progress.steps, batches)
        if stats:
            self.promote_decided = stats.promote_decided
            self.report.operators(stats, self.step.policy)
            if self.config.train.compile:
                log.info("The calls above were counted in an eager step. Compiling the rest.")
                usual = self.training.order.usual_lengths
                self.step.compile(lambda batch: len(batch.labels) == usual[batch.request.size])
        self._window.losses.append(loss)
        self._window.skips.append(self.step.scaler.skipped)
        self._window.images += images * self.world.size
        self.progress.steps += 1
        self.report.advance()
        if self._profile:
            self._profile.steps += 1
            if self.progress.steps in (self._profiled.stop, self.training.total_steps):
                self._end_profile()

    def _end_profile(self) -> None:
        profile, self._profile, self.step.phase = self._profile, None, profiling.untimed
        if profile:
            profile.finish(self.report.folder)

    def _due(self) -> tuple[bool, bool, bool]:
        """Whether a log line, a checkpoint and an evaluation follow the latest step."""
        loop, steps = self.config.train, self.progress.steps
        epoch, within = divmod(steps, self.training.steps_per_epoch)
        last = steps == self.training.total_steps
        # A step that warms up gets a line of its own, which keeps it out of the speed.
        line = steps % loop.log_every == 0 or steps <= self._warm_steps
        saving = last or within == 0 or bool(loop.checkpoint_every and steps % loop.checkpoint_every == 0)
        return line, saving, last or (within == 0 and epoch % self.config.eval.every == 0)

    def _after_step(self, stopping: bool) -> None:
        line, saving, evaluating = self._due()
        saving |= stopping
        if not (line or saving):
            return
        self._log_window()
        # A run shorter than the scaler's patience fails too, if not one of its steps could be taken.
        self.step.scaler.check(min(self.step.policy.loss_scale.patience, self.training.total_steps))
        self.progress.evaluation_due = evaluating
        if evaluating and not stopping:
            self._evaluate_and_save()
        elif saving:
            self._save_last()
        self._window = _Window()

    def _evaluate_and_save(self) -> None:
        try:
            results = {"raw": self._score("raw")} | ({"ema": self._score("ema")} if self.step.ema else {})
        except (Exception, KeyboardInterrupt) as error:
            # The epoch is kept, and a resumed run starts with this evaluation. Saving needs every rank.
            on_every_rank = self.world.size == 1 or isinstance(error, UserError | KeyboardInterrupt)
            if on_every_rank and self.saved_step < self.progress.steps:
                self._save_last()
            raise
        self.step.enter_training_mode()
        self._record(results)
        self._save_last()

    def _position(self) -> dict[str, int]:
        return {
            "step": self.progress.steps,
            "epoch": -(-self.progress.steps // self.training.steps_per_epoch),
        }

    def _log_window(self) -> None:
        window, scaler = self._window, self.step.scaler
        losses = torch.stack(window.losses).cpu()
        seconds = time.perf_counter() - window.started
        if self.progress.steps <= self._warm_steps:
            self._warm_up = window.images, seconds
        else:
            self._steady = self._steady[0] + window.images, self._steady[1] + seconds
            self._advise_on_waiting(window.data_seconds)
        for index in torch.stack(window.skips).nonzero()[-1:].tolist():
            self.last_skipped_step = self.progress.steps - len(window.skips) + index[0]
        self._skipped_steps = scaler.skipped_steps
        self.report.training_line(
            {
                **self._position(),
                "loss": float(losses[losses.isfinite()].mean()),
                "lr": self.step.schedule(self.progress.steps - 1),
                "loss_scale": scaler.get_scale(),
                "skipped_steps": self._skipped_steps,
                "grad_norm": float(self.step.replica.grad_norm),
                "images_per_s": window.images / seconds,
                "data_wait": window.data_seconds / seconds,
            }
        )

    def _advise_on_waiting(self, seconds: float) -> None:
        self._waited += seconds
        images, share = self.training.data.train, self._waited / self._steady[1]
        if not self._advised and type(images) is FileImages and self._waited > 1 and share > 0.5:
            self._advised = True
            log.warning(
                f"This run spends {share:.0%} of its time waiting for data. data.cache=true decodes each "
                "image only once, and more data.workers may help too."
            )

    def _record(self, results: dict[str, Scores]) -> None:
        progress, monitor = self.progress, self.config.monitor
        progress.evaluation_due = False
        progress.last = {which: scores.metrics for which, scores in results.items()}
        which = max(results, key=lambda name: _merit(progress.last[name], monitor))
        merit = _merit(progress.last[which], monitor)
        record = _merit(progress.best["val"], monitor) if progress.best else None
        # A tie that the loss breaks is worth keeping, but is no reason to train on.
        progress.evaluations_since_best = (
            0 if record is None or merit[0] > record[0] else progress.evaluations_since_best + 1
        )
        if record is None or merit > record:
            progress.best = {**self._position(), "weights": which, "val": progress.last[which]}
            self.save(self.training.best_checkpoint(which), "best")
            self.report.best_scores(results[which].per_class, results[which].confusion)
        self.report.evaluation_line(self._position(), progress.last)
        self.stopped_early = self._has_stalled()

    def _has_stalled(self) -> bool:
        progress, patience = self.progress, self.config.train.early_stopping
        if (
            not patience
            or progress.evaluations_since_best < patience
            or progress.steps == self.training.total_steps
        ):
            return False
        log.info(f"Stopping early: {self.config.monitor} has not improved in {patience} evaluations.")
        return True

    def _speed(self) -> float:
        images, seconds = self._steady if self._steady[0] else self._warm_up
        return images / seconds or self.progress.images_per_s

    def _score(self, which: str) -> Scores:
        model = self.step.replica.for_evaluation(lambda: self.training.weights(which), current=which == "raw")
        classifier = dataclasses.replace(self.step.classifier, model=model)
        images, loss = self.training.data.val, self.training.validation_loss
        try:
            return evaluate(classifier, images, loss, self.config, self.world, self._stop)
        finally:
            self.step.replica.release(model)

    def summary(self, status: str) -> dict[str, Any]:
        best, peak_memory = dict(self.progress.best or {}), None
        with contextlib.suppress(RuntimeError):  # After some errors, a GPU answers no call.
            peak_memory = hardware.peak_memory_bytes(self.step.classifier.device)
            self._skipped_steps = self.step.scaler.skipped_steps
        return {
            "status": status,
            "steps": self.progress.steps,
            "skipped_steps": self._skipped_steps,
            "skipped_images": len(self.training.skipped_images.reasons),
            "stopped_early": self.stopped_early,
            "classes": self.training.data.classes,
            "monitor": self.config.monitor,
            "val": best.pop("val", None),
            "best": best or None,
            "last": self.progress.last,
            "train_images_per_s": self._speed(),
            "peak_memory_bytes": peak_memory,
            "ranks": self.world.size,
            "amp": to_plain(self.config.amp),
            "promote_decided_calls": self.promote_decided,
        }


def _merit(metrics: dict[str, Any], monitor: str) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, and NaN is worst."""
    first, second = -metrics["loss"] if monitor == "loss" else metrics[monitor], -metrics["loss"]
    return -math.inf if math.isnan(first) else first, -math.inf if math.isnan(second) else second

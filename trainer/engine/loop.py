"""The training loop: steps and evaluations. All else is done by callbacks."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import amp
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data.loading.batches import Batch, load_batches, without_unreadable
from trainer.data.loading.prefetch import on_device
from trainer.engine.callbacks.best import BestWeights, EarlyStopping, ReportPage
from trainer.engine.callbacks.profiling import Profiler
from trainer.engine.callbacks.records import Checkpoints, Reporting
from trainer.engine.callbacks.run import Callback, Run, Stretch
from trainer.engine.callbacks.speed import Speed
from trainer.engine.healing import Healer, Search
from trainer.engine.step import TrainingStep, of_one_step
from trainer.engine.training import Training
from trainer.evaluation.scoring import Scores, evaluate
from trainer.reporting.run_report import Report
from trainer.runs import checkpoint
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError

log = logging.getLogger(__name__)


class _Window(Stretch):
    """The steps since the last log line. Their losses stay on the device until it is read."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: list[Tensor] = []
        self.skips: list[Tensor] = []
        self.scales: list[Tensor] = []  # that each step began with
        self.started = time.perf_counter()


class Loop:
    def __init__(self, training: Training, report: Report, search: Search | None = None) -> None:
        """Without a `search` for cures, overflow is never healed."""
        self.training, self.report, self.world = training, report, training.world
        self.progress, self.state = training.progress, Run(training, report.folder)
        self._healer = Healer(self.state, report, search, self._step)
        self._profiler = Profiler(self.state)
        self._before_users: list[Callback] = [
            Speed(),
            BestWeights(report),
            Reporting(report),
            EarlyStopping(),
        ]
        self._after_users: list[Callback] = [Checkpoints(), self._profiler, ReportPage()]
        self.stopped_early, self.last_skipped_step = False, 0
        self._stop, self._window = StopRequest(), _Window()
        self._failure: TargetError | None = None  # of a user's callback on any rank
        self._unreadable: dict[int, str] = {}
        self._counted: amp.Policy | None = None  # the policy whose calls have been counted
        self._skipped_steps = self.step.scaler.skipped_steps

    @property
    def config(self) -> TrainConfig:
        return self.training.config

    @property
    def step(self) -> TrainingStep:
        return self.training.step

    @property
    def saved_step(self) -> int:
        return self.state.saved_step

    @property
    def promote_decided(self) -> int | None:
        return self.progress.promote_decided

    def save(self, state: checkpoint.Checkpoint, which: str) -> Path:
        return self.state.save(state, which)

    def notify(self, hook: str, *given: Any) -> None:
        for callback in self._before_users:
            getattr(callback, hook)(self.state, *given)
        self.training.callbacks.call(hook, self.state, *given)
        for callback in self._after_users:
            getattr(callback, hook)(self.state, *given)

    def run(self, stop: StopRequest) -> bool:
        """Returns False if it was asked to stop before the end. The last checkpoint is current either way."""
        training, progress, self._stop = self.training, self.progress, stop
        requests = training.order.requests(progress.steps, training.total_steps)
        device = self.step.classifier.device
        loader = load_batches(
            training.data.train, training.pipeline, requests, self.config.data.workers, device, strict=False
        )
        with contextlib.closing(loader), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._profiler.finish, self.state)
            self.notify("on_start")
            self._hear_callbacks()
            if progress.evaluation_due or self._failure:
                self._pause(evaluating=not self._failure, saving=False)
            batches, self._window = self._timed(on_device(map(without_unreadable, loader), device)), _Window()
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

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._window.data_seconds += time.perf_counter() - asked
            self._unreadable |= batch.unreadable
            yield batch
            asked = time.perf_counter()

    def _take_step(self, batches: Iterator[Batch]) -> None:
        if self.step.scaler.dynamic:
            self._window.scales.append(self.step.scaler.loss_scale)
        loss, images = self._step(self.progress.steps, batches)
        self._window.losses.append(loss)
        self._window.skips.append(self.step.scaler.skipped)
        self._window.images += images * self.world.size
        self.progress.steps += 1
        self.notify("on_step")

    def _step(self, index: int, batches: Iterator[Batch], *rate_of: int) -> tuple[Tensor, int]:
        """The first one under each policy is eager, and has its calls counted."""
        step, compiling = self.step, self.config.train.compile
        if self._counted is step.policy:
            return step(index, batches, *rate_of)
        # Compiled code rounds differently, so after a resume the eager step must not be one that counts.
        rehearsed = of_one_step(batches) if compiling and self.progress.steps else []
        with amp.collect_operator_stats() as stats:
            if rehearsed:
                step.rehearse(index, rehearsed)
            else:
                result = step(index, batches, *rate_of)
        self._counted, self.progress.promote_decided = step.policy, stats.promote_decided
        self.report.operators(stats, step.policy)
        if compiling:
            log.info("The calls were counted in an eager step. Compiling the rest.")
            usual = self.training.order.usual_lengths
            step.compile(lambda batch: len(batch.labels) == usual[batch.request.size])
        return step(index, iter(rehearsed), *rate_of) if rehearsed else result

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

    def _due(self) -> tuple[bool, bool, bool]:
        """Whether a log line, a checkpoint and an evaluation follow the latest step."""
        loop, steps = self.config.train, self.progress.steps
        epoch, within = divmod(steps, self.training.steps_per_epoch)
        last = steps == self.training.total_steps
        line = steps % loop.log_every == 0 or steps <= self.state.warm_steps
        saving = last or within == 0 or bool(loop.checkpoint_every and steps % loop.checkpoint_every == 0)
        return line, saving, last or (within == 0 and epoch % self.config.eval.every == 0)

    def _after_step(self, stopping: bool) -> None:
        line, saving, evaluating = self._due()
        if not (line or saving or stopping):
            return
        self._log_window()
        saving |= self._healer.after_steps(saving or self.progress.steps % self.config.train.log_every == 0)
        self._hear_callbacks()
        self.progress.evaluation_due = evaluating or self.stopped_early
        self._pause(self.progress.evaluation_due and not (stopping or self._failure), saving or stopping)
        self._window = _Window()

    def _hear_callbacks(self) -> None:
        """Every rank learns whether a callback on any of them has failed, or wants to stop."""
        news = [(self.state.stop_requested, self.training.callbacks.failure)]
        if self.config.callbacks:
            news = self.world.gather(news[0])
        self.stopped_early = any(stop for stop, _ in news) and self.progress.steps < self.training.total_steps
        self._failure = self.training.callbacks.failure or next((error for _, error in news if error), None)

    def _pause(self, evaluating: bool, saving: bool) -> None:
        if evaluating:
            self._evaluate()
            self._hear_callbacks()
        unsaved = self.saved_step < self.progress.steps
        self.state.save_due = evaluating or saving or (unsaved and self._failure is not None)
        self.notify("on_pause")
        if self._failure:
            raise self._failure

    def _log_window(self) -> None:
        window, scaler = self._window, self.step.scaler
        losses = torch.stack(window.losses).cpu()
        window.seconds, self.state.stretch = time.perf_counter() - window.started, window
        skips = torch.stack(window.skips).tolist()
        began = [float(each) for each in window.scales] if any(skips) else []
        for place, (loss, skipped) in enumerate(zip(losses.tolist(), skips, strict=True)):
            index = self.progress.steps - len(skips) + place
            self.last_skipped_step = index if skipped else self.last_skipped_step
            self._healer.note(index, loss, skipped, began[place] if began else 1.0)
        self._skipped_steps = scaler.skipped_steps
        record = {
            **self._position("train"),
            "loss": float(losses[losses.isfinite()].mean()),
            "lr": self.step.schedule(self.progress.steps - 1),
            "loss_scale": scaler.get_scale(),
            "skipped_steps": self._skipped_steps,
            "grad_norm": float(self.step.replica.grad_norm),
            "images_per_s": window.images / window.seconds,
            "data_wait": window.data_seconds / window.seconds,
        }
        self.notify("on_log", record)

    def _position(self, split: str) -> dict[str, Any]:
        return {"split": split, "step": self.state.step, "epoch": self.state.epoch}

    def _evaluate(self) -> None:
        try:
            while True:
                scores = {which: self._score(which) for which in ("raw", "ema")[: 1 + bool(self.step.ema)]}
                if not self._healer.after_evaluation(scores):
                    break
        except (Exception, KeyboardInterrupt) as error:
            # The epoch is kept, and a resumed run starts with this evaluation. Saving needs every rank.
            on_every_rank = self.world.size == 1 or isinstance(error, UserError | KeyboardInterrupt)
            if on_every_rank and self.saved_step < self.progress.steps:
                self._pause(evaluating=False, saving=True)
            raise
        self.step.enter_training_mode()
        self.state.scores, self.progress.evaluation_due = scores, False
        self.progress.last = {which: each.metrics for which, each in scores.items()}
        for which, metrics in self.progress.last.items():
            self.notify("on_evaluation", {**self._position("val"), "weights": which, **metrics})

    def _score(self, which: str) -> Scores:
        model = self.step.replica.for_evaluation(lambda: self.training.weights(which), current=which == "raw")
        classifier = dataclasses.replace(self.step.classifier, model=model)
        images, loss = self.training.data.val, self.training.validation_loss
        try:
            return evaluate(classifier, images, loss, self.config, self.world, self._stop)
        finally:
            self.step.replica.release(model)

    def _idle_keys(self) -> list[str]:
        keys = [note.partition(" ")[0] for note in self.training.idle_notes]
        return sorted({*keys, *["amp.use_promote"] * (self.promote_decided == 0)})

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
            "assessment": best.pop("assessment", None),
            "best": {key: value for key, value in best.items() if key != "images"} or None,
            "last": self.progress.last,
            "train_images_per_s": self.progress.images_per_s,
            "peak_memory_bytes": peak_memory,
            "ranks": self.world.size,
            "amp": to_plain(self.config.amp),
            "heals": self.progress.heals,
            "no_effect": self._idle_keys(),
            "promote_decided_calls": self.promote_decided,
        }

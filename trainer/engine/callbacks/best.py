"""Keeps the best weights and the files that describe them, and stops a run whose score has stalled."""

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from trainer.engine.callbacks.hook import Hook
from trainer.engine.training import Training
from trainer.evaluation import report_page, results, thresholds
from trainer.evaluation.assessment import assess
from trainer.evaluation.tally import Scores
from trainer.reporting.metrics_file import thinned_records
from trainer.runs.checkpoint import SECTIONS
from trainer.runs.folders import checkpoint_in
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError
from trainer.runtime.files import FileInUseError, remove

log = logging.getLogger(__name__)


class BestWeights(Hook):
    def __init__(self, training: Training) -> None:
        self.training, self.progress, self.leads = training, training.progress, training.world.leads
        self.path = checkpoint_in(training.folder, "best")
        self._fingerprint = results.fingerprint(training.data.val)

    def on_start(self) -> None:
        """Writes the best checkpoint's files again, since a run that was killed may have left them out."""
        best, is_lost = self.progress.best, False
        if best is None:
            return
        if self.leads:
            try:
                run = open_run(self.path, "best", sections=("model", "scores"))
            except UserError:
                is_lost, problem = True, "is damaged" if self.path.exists() else "is missing"
                log.warning(f"{self.path}, from step {best['step']}, {problem}. The best is now sought anew.")
            else:
                self._describe(best, run.validation_scores(best["val"]) or Scores(best["val"], {}))
        if self.training.world.any(is_lost):
            self.progress.best, self.progress.evaluation_due = None, True

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        training, progress, monitor = self.training, self.progress, self.training.config.monitor
        which = max(scores, key=lambda name: _merit(scores[name].metrics, monitor))
        merit = _merit(scores[which].metrics, monitor)
        to_beat = _merit(progress.best["val"], monitor) if progress.best else None
        # A tie that the loss breaks is worth keeping, but is no reason to train on.
        improved = to_beat is None or merit[0] > to_beat[0]
        progress.evaluations_since_best = 0 if improved else progress.evaluations_since_best + 1
        if to_beat is not None and merit <= to_beat:
            return
        progress.best = {
            "step": progress.steps,
            "epoch": training.epoch,
            "weights": which,
            "val": scores[which].metrics,
            "assessment": assess(scores[which], monitor, training.data.classes, training.config.multilabel),
            "images": self._fingerprint,
        }
        if self.leads:  # A kill may now leave the predictions missing, but never those of other weights.
            with _unless_in_use():
                remove(training.folder / results.PREDICTIONS_FILE)
        training.save(training.best_checkpoint(which, scores[which]), "best")
        if self.leads:
            self._describe(progress.best, scores[which])

    def on_heal(self) -> None:
        """The best checkpoint gets the cure too, so that it does not overflow when it is used."""
        if self.progress.best and self.leads:
            with contextlib.suppress(UserError):  # A missing or damaged file is named when it is needed.
                best = open_run(self.path, "best", sections=SECTIONS).saved
                best.config = dataclasses.replace(best.config, amp=self.training.config.amp)
                best.state["heals"] = self.progress.heals
                best.save(self.path)

    def _describe(self, best: dict[str, Any], scores: Scores) -> None:
        config, data, folder = self.training.config, self.training.data, self.training.folder
        images = data.val if best["images"] == self._fingerprint else None
        chosen = thresholds.chosen_on(scores.answers, config, data.classes)
        evaluated = self.training.live.best = results.Evaluated(
            config, data.classes, "val", images, scores, chosen
        )
        if scores.answers:
            with _unless_in_use():
                evaluated.write_per_class(folder)
                remove(folder / results.CONFUSION_FILE)  # It is drawn again with the curves.
            evaluated.write_thresholds(folder)
            if not (folder / results.PREDICTIONS_FILE).exists():
                evaluated.write_predictions(folder)


class ReportPage(Hook):
    """For the leading rank alone."""

    def __init__(self, training: Training) -> None:
        self.training, self.folder = training, training.folder

    def on_start(self) -> None:
        remove(self.folder / report_page.FILE)  # A resumed run's old page would describe fewer steps.

    def on_end(self, summary: dict[str, Any]) -> None:
        if summary["best"] and (best := self.training.live.best):
            counted = self.folder / "op_stats.json"
            operators = json.loads(counted.read_bytes()) if counted.exists() else {}
            best.config = self.training.config  # A heal may have changed it since.
            report_page.write(self.folder, best, summary, thinned_records(self.folder), operators)


class EarlyStopping(Hook):
    def __init__(self, training: Training) -> None:
        self.training = training

    def on_start(self) -> None:
        config, progress = self.training.config, self.training.progress
        patience = config.train.early_stopping
        has_stalled = patience is not None and progress.evaluations_since_best >= patience
        if has_stalled and progress.steps < self.training.total_steps:
            log.info(f"Stopping early: {config.monitor} has not improved in {patience} evaluations.")
            self.training.live.stop_requested = True

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        self.on_start()


@contextlib.contextmanager
def _unless_in_use() -> Iterator[None]:
    """A table that is open in a spreadsheet is no reason to end a run."""
    try:
        yield
    except FileInUseError as error:
        log.warning(f"{error} It describes an earlier epoch until the next best one. eval writes it too.")


def _merit(metrics: dict[str, Any], monitor: str) -> tuple[float, ...]:
    """Higher is better. The loss breaks ties, and NaN is worst."""
    score = -metrics["loss"] if monitor == "loss" else metrics[monitor]
    return tuple(-math.inf if math.isnan(value) else value for value in (score, -metrics["loss"]))

"""Keeps the best weights and the files that describe them, and stops a run whose score has stalled."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.data.sources import Images
from trainer.engine.callbacks.run import Callback, Run
from trainer.evaluation import report_page, results
from trainer.evaluation.assessment import assess
from trainer.evaluation.scoring import Scores
from trainer.reporting.run_report import Report, thinned_records
from trainer.runs import checkpoint
from trainer.runtime.errors import UserError
from trainer.runtime.files import FileInUseError, remove

log = logging.getLogger(__name__)


class BestWeights(Callback):
    def __init__(self, report: Report) -> None:
        self.report = report

    def on_start(self, run: Run) -> None:
        """A run that was killed may have left the best checkpoint's files unwritten."""
        progress, problem = run.training.progress, None
        if progress.best is None:
            return
        if run.rank == 0:
            try:
                path = str(checkpoint.path_in(run.folder, "best"))
                saved = checkpoint.load(path, "best", sections=("model", "scores")).tensors["scores"]
                scores = Scores.load(progress.best["val"], saved, run.config.multilabel)
            except UserError:
                problem = "is damaged" if Path(path).exists() else "is missing"
                log.warning(
                    f"{path}, from step {progress.best['step']}, {problem}. The best is now sought anew."
                )
            else:
                self._write_files(run, scores)
        if run.training.world.any(problem is not None):
            progress.best, progress.evaluation_due = None, True

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        if record["weights"] != "raw":  # The raw weights and the EMA are judged together.
            return
        progress, monitor = run.training.progress, run.config.monitor
        which = max(run.scores, key=lambda name: _merit(progress.last[name], monitor))
        merit = _merit(progress.last[which], monitor)
        best = _merit(progress.best["val"], monitor) if progress.best else None
        # A tie that the loss breaks is worth keeping, but is no reason to train on.
        improved = best is None or merit[0] > best[0]
        progress.evaluations_since_best = 0 if improved else progress.evaluations_since_best + 1
        if best is None or merit > best:
            progress.best = {
                "step": run.step,
                "epoch": run.epoch,
                "weights": which,
                "val": progress.last[which],
                "assessment": assess(run.scores[which], monitor, run.classes, run.config.multilabel),
                "images": results.fingerprint(run.training.data.val),
            }
            if run.rank == 0:  # A kill may then leave it missing, but never stale.
                with _unless_in_use():
                    remove(run.folder / results.PREDICTIONS)
            run.save(run.training.best_checkpoint(which, run.scores[which]), "best")
            self._write_files(run, run.scores[which])

    def _write_files(self, run: Run, scores: Scores | None) -> None:
        run.best_scores = scores
        if run.rank == 0 and scores and scores.answers:
            with _unless_in_use():
                self.report.best_scores(scores.per_class, scores.confusion)
            results.write_thresholds(run.folder, results.thresholds_of(scores, run.config, run.classes))
            if not (run.folder / results.PREDICTIONS).exists() and (images := _scored_images(run)):
                results.write_predictions(run.folder, scores.answers, images, run.classes, "val")


class ReportPage(Callback):
    def on_start(self, run: Run) -> None:
        if run.rank == 0:  # It would describe a shorter run.
            remove(run.folder / report_page.FILE)

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        if run.rank == 0 and summary["best"]:
            scores, counted = run.best_scores or Scores(summary["val"], {}), run.folder / "op_stats.json"
            operators = json.loads(counted.read_bytes()) if counted.exists() else {}
            thresholds = results.thresholds_of(scores, run.config, run.classes)
            evaluated = (run.config, run.classes, scores, _scored_images(run), "val")
            report_page.write(
                run.folder, *evaluated, summary, thinned_records(run.folder), operators, thresholds
            )


@contextlib.contextmanager
def _unless_in_use() -> Iterator[None]:
    """A table that is open in a spreadsheet is no reason to end a run."""
    try:
        yield
    except FileInUseError as error:
        log.warning(f"{error} It describes an earlier epoch until the next best one. eval writes it too.")


def _scored_images(run: Run) -> Images | None:
    """The validation images, unless they have changed since the best checkpoint was scored."""
    images, best = run.training.data.val, run.training.progress.best or {}
    return images if best.get("images") == results.fingerprint(images) else None


class EarlyStopping(Callback):
    def on_start(self, run: Run) -> None:
        patience = run.config.train.early_stopping
        if (
            patience
            and run.training.progress.evaluations_since_best >= patience
            and run.step < run.total_steps
        ):
            log.info(f"Stopping early: {run.config.monitor} has not improved in {patience} evaluations.")
            run.stop()

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        if record["weights"] == list(run.scores)[-1]:
            self.on_start(run)


def _merit(metrics: dict[str, Any], monitor: str) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, and NaN is worst."""
    first, second = -metrics["loss"] if monitor == "loss" else metrics[monitor], -metrics["loss"]
    return -math.inf if math.isnan(first) else first, -math.inf if math.isnan(second) else second

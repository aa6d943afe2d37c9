"""Keeps the best weights, and stops a run whose score has stalled."""

import logging
import math
from pathlib import Path
from typing import Any

from trainer.checkpoints import checkpoint
from trainer.engine.callbacks.run import Callback, Run
from trainer.evaluation.scoring import Scores
from trainer.reporting.run_report import Report
from trainer.runtime.errors import UserError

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
                if scores := checkpoint.load(path, "best", sections=("model", "scores")).tensors["scores"]:
                    best = Scores.load(progress.best["val"], scores)
                    self.report.best_scores(best.per_class, best.confusion)
            except UserError:
                problem = "is damaged" if Path(path).exists() else "is missing"
                log.warning(
                    f"{path}, from step {progress.best['step']}, {problem}. The best is now sought anew."
                )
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
            }
            run.save(run.training.best_checkpoint(which, run.scores[which]), "best")
            self.report.best_scores(run.scores[which].per_class, run.scores[which].confusion)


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

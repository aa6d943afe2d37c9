"""The files that describe a run's best weights: their tables, their thresholds and the report."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from trainer.engine.callbacks.hook import Hook
from trainer.engine.training import Training
from trainer.evaluation import pairing, report_page, results, thresholds
from trainer.evaluation.tally import Scores
from trainer.evaluation.thresholds import Thresholds
from trainer.reporting.metrics_file import thinned_records
from trainer.runs import methods, run_thresholds
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError
from trainer.runtime.files import FileInUseError, remove

log = logging.getLogger(__name__)


class BestFiles:
    """For the leading rank alone."""

    def __init__(self, training: Training) -> None:
        self.training, self.folder = training, training.folder
        self.chosen: Thresholds | None = None  # what the best checkpoint records

    def take_over(self, best: Checkpoint | None) -> None:
        """At the start of a run, with the best checkpoint that is in its folder."""
        if best:
            self.chosen = run_thresholds.recorded(best)
        else:
            remove(self.folder / thresholds.FILE)

    def edited_thresholds(self) -> Thresholds | None:
        found = self._read_thresholds()
        return None if found is None or run_thresholds.decide_alike(found, self.chosen) else found

    def remove_outdated(self) -> None:
        """Before a new best is saved. A kill may then leave files missing, but none of other weights."""
        with _unless_in_use():
            remove(self.folder / pairing.FILE)
            remove(self.folder / results.PREDICTIONS_FILE)
        self.remove_thresholds()

    def remove_thresholds(self) -> None:
        """Unless the user has edited them, even if with a mistake."""
        if (found := self._read_thresholds()) and run_thresholds.decide_alike(found, self.chosen):
            remove(self.folder / thresholds.FILE)

    def write(self, scores: Scores, chosen: Thresholds | None) -> None:
        config, data, self.chosen = self.training.config, self.training.data, chosen
        evaluated = results.Evaluated(config, data.classes, "val", data.val, scores, chosen)
        self.training.live.best = evaluated
        if scores.answers:
            with _unless_in_use():
                evaluated.write_per_class(self.folder)
                remove(self.folder / results.CONFUSION_FILE)  # It is drawn again with the curves.
            if not (self.folder / thresholds.FILE).exists():
                evaluated.write_thresholds(self.folder)
            # The file is outdated only if it was in use, and otherwise too long to write at each resume.
            if self.training.is_over or not (self.folder / results.PREDICTIONS_FILE).exists():
                with _unless_in_use():
                    evaluated.write_predictions(self.folder)

    def _read_thresholds(self) -> Thresholds | None:
        with contextlib.suppress(UserError):  # A mistake in the file is named when the file is used.
            return thresholds.read(self.folder / thresholds.FILE, self.training.data.classes)
        return None


class ReportPage(Hook):
    """Writes the report and methods.md. For the leading rank alone."""

    def __init__(self, training: Training) -> None:
        self.training, self.folder = training, training.folder

    def on_start(self) -> None:
        for name in (report_page.FILE, methods.FILE):  # A resumed run's old ones would describe fewer steps.
            remove(self.folder / name)

    def on_end(self, summary: dict[str, Any]) -> None:
        if summary["best"] and (best := self.training.live.best):
            counted = self.folder / "op_stats.json"
            operators = json.loads(counted.read_bytes()) if counted.exists() else {}
            best.config = self.training.config  # A heal may have changed it since.
            report_page.write(self.folder, best, summary, thinned_records(self.folder), operators)
        if summary["status"] == "completed":
            config, data, best = self.training.config, self.training.data, self.training.live.best
            splits = {"training": data.train, "validation, held out" if data.pool else "validation": data.val}
            trained = [methods.Trained(config, summary, self.folder)]
            methods.write(self.folder, config, summary, splits, trained, best.thresholds if best else None)


@contextlib.contextmanager
def _unless_in_use() -> Iterator[None]:
    """A table that is open in a spreadsheet is no reason to end a run."""
    try:
        yield
    except FileInUseError as error:
        log.warning(f"{error} It describes an earlier epoch. Close it, and resume the run to write it again.")

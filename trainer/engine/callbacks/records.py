"""Writes what a run leaves behind as it goes: its log lines and its checkpoints."""

from typing import Any

from trainer.engine.callbacks.run import Callback, Run
from trainer.reporting.run_report import Report
from trainer.runtime.files import remove


class Reporting(Callback):
    def __init__(self, report: Report) -> None:
        self.report = report

    def on_step(self, run: Run) -> None:
        self.report.advance()

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self.report.training_line({key: value for key, value in record.items() if key != "split"})

    def on_evaluation(self, run: Run, record: dict[str, Any]) -> None:
        which = record["weights"]
        self.report.evaluation_line(
            {"step": run.step, "epoch": run.epoch}, {which: run.scores[which].metrics}
        )


class Checkpoints(Callback):
    """It comes last, so that it saves the state that the others have reached."""

    def on_pause(self, run: Run) -> None:
        if run.save_due:
            run.save(run.training.last_checkpoint(), "last")
            if run.rank == 0 and run.step > run.saved_step:  # They were the final ones of a shorter run.
                remove(run.folder / "weights.safetensors")
            run.saved_step = run.step

"""What a run shows as it goes: log lines, the progress bar, metrics.jsonl, TensorBoard and the curves."""

import logging
import time
from typing import Any

from tqdm import tqdm

from trainer import amp
from trainer.engine import announcing
from trainer.engine.callbacks.hook import Hook
from trainer.engine.training import Training
from trainer.evaluation.results import Evaluated
from trainer.evaluation.tally import Scores, describe_metrics
from trainer.reporting import metrics_file, plots
from trainer.runtime.files import write_json
from trainer.runtime.progress import progress_bar

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 120


class ProgressLog(Hook):
    """For the leading rank alone."""

    def __init__(self, training: Training) -> None:
        self.training, self.folder, progress = training, training.folder, training.progress
        metrics_file.rewind(self.folder, training.resumed_step, progress.steps, progress.evaluation_due)
        self._skipped = training.live.skipped_steps
        self._first_line: tuple[int, float] | None = None  # its step and its time
        self._plotted = time.monotonic()
        self._drawn: Evaluated | None = None
        self._has_shown_calls = bool(progress.heals)
        self._bar = progress_bar(
            total=training.total_steps, initial=progress.steps, unit="step", stays_in_a_notebook=True
        )
        self._board: Any = None
        if training.config.train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=progress.steps + 1)

    def on_count(self, stats: amp.OperatorStats) -> None:
        write_json(self.folder / "op_stats.json", stats.counts)
        if not self._has_shown_calls:  # Later counts follow a heal, which has said what it changed.
            announcing.operators(stats, self.training.policy)
        self._has_shown_calls = True

    def on_step(self) -> None:
        self._bar.update()

    def on_log(self, record: dict[str, Any]) -> None:
        self._append(record, "train", {key: value for key, value in record.items() if key != "split"})
        if record["skipped_steps"] > self._skipped:
            log.warning(
                f"Step {record['step']}: {record['skipped_steps']} skipped so far for a non-finite loss or "
                f"gradient; the loss scale is {record['loss_scale']:g}."
            )
            self._skipped = record["skipped_steps"]
        figures = "loss {loss:.4f}  {images_per_s:.0f} img/s  loss scale {loss_scale:g}".format(**record)
        self._bar.total = self.training.total_steps  # A timed run changes it.
        self._bar.set_description(f"epoch {record['epoch']}", refresh=False)
        self._bar.set_postfix_str(figures)
        log.info(
            f"epoch {record['epoch']}  step {record['step']}/{self.training.total_steps}  {figures}  "
            f"lr {record['lr']:.3g}  data wait {record['data_wait']:.0%}{self._time_left(record['step'])}",
            extra={"console": self._bar.disable},
        )

    def on_heal(self) -> None:
        self._skipped = self.training.step.scaler.skipped_steps
        announcing.write_settings(self.training)

    def on_new_settings(self) -> None:
        announcing.write_settings(self.training)

    def on_evaluation(self, scores: dict[str, Scores]) -> None:
        for which, each in scores.items():
            label = "val" if which == "raw" else "val_ema"
            self._append(self.training.validation_record(which), label, each.metrics)
            log.info(f"epoch {self.training.epoch}  {label}  {describe_metrics(each.metrics)}")
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def on_end(self, summary: dict[str, Any]) -> None:
        self._bar.total = self.training.total_steps
        self._bar.close()
        if self._board:
            self._board.close()
        self._plot()

    def _time_left(self, step: int) -> str:
        """At the pace since the first line, which leaves the warm-up out and takes evaluations in."""
        first, then = self._first_line = self._first_line or (step, time.monotonic())
        if step in (first, self.training.total_steps):
            return ""
        seconds = (time.monotonic() - then) / (step - first) * (self.training.total_steps - step)
        return f"  {tqdm.format_interval(seconds)} left"

    def _append(self, record: dict[str, Any], label: str, scalars: dict[str, float]) -> None:
        metrics_file.append(self.folder, record)
        if self._board:
            for name, value in scalars.items():
                if name not in ("step", *metrics_file.COUNTS):
                    self._board.add_scalar(f"{label}/{name}", value, record["step"])

    def _plot(self) -> None:
        if records := metrics_file.thinned_records(self.folder):
            heals = [heal["step"] for heal in self.training.progress.heals]
            plots.curves(records, self.folder / "curves.png", heals, self.training.config.monitor)
        if (best := self.training.live.best) and best is not self._drawn:
            best.draw_confusion(self.folder)
        self._plotted, self._drawn = time.monotonic(), best

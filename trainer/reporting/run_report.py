"""What a training run shows while it works, and the files that it leaves."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import Tensor
from tqdm import tqdm

from trainer import amp
from trainer.config import op_names
from trainer.reporting import plots
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runtime import literals
from trainer.runtime.files import cannot_write, remove, replacing, to_json, write_json

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 120
_PLOTTED_LINES = 4000


class Report:
    """The report of a rank that does not lead: it shows and writes nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def operators(self, stats: amp.OperatorStats, policy: amp.Policy) -> None: ...

    def advance(self) -> None: ...

    def training_line(self, record: dict[str, Any]) -> None: ...

    def evaluation_line(self, position: dict[str, int], results: dict[str, dict[str, Any]]) -> None: ...

    def best_scores(self, per_class: dict[str, list[float]], confusion: Tensor | None) -> None: ...

    def healed(self, heals: list[dict[str, Any]], skipped_steps: int) -> None: ...

    def settings(self, values: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class RunReport(Report):
    def __init__(
        self,
        folder: Path,
        classes: list[str],
        resumed_step: int,
        first_step: int,
        total_steps: int,
        tensorboard: bool,
        evaluation_due: bool = False,
        monitor: str | None = None,
    ) -> None:
        """`resumed_step` is `first_step` as the earlier records number it."""
        self.folder, self.classes, self.total_steps = folder, classes, total_steps
        self._monitor, self._metrics_path = monitor, folder / "metrics.jsonl"
        self._skipped = self._lines = 0
        self._keep_records_until(resumed_step, first_step, evaluation_due)
        self._plotted = time.monotonic()
        self._first_line: tuple[int, float] | None = None
        self._confusion: Tensor | None = None
        self._heals: list[int] = []
        self._counted = False
        self._bar = tqdm(
            total=total_steps, initial=first_step, unit="step", dynamic_ncols=True, disable=None, leave=False
        )
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1)

    def _keep_records_until(self, step: int, renumbered: int, evaluation_due: bool) -> None:
        """Drop what a run wrote after its last checkpoint, since that work is done again."""
        with replacing(self._metrics_path) as scratch, scratch.open("w", encoding="utf-8") as file:
            for record in read_records(self.folder):
                if record["step"] + (evaluation_due and record["split"] == "val") <= step:
                    file.write(to_json({**record, "step": record["step"] * renumbered // max(1, step)}))
                    self._skipped = record.get("skipped_steps", self._skipped)
                    self._lines += 1

    def operators(self, stats: amp.OperatorStats, policy: amp.Policy) -> None:
        write_json(self.folder / "op_stats.json", stats.counts)
        again, self._counted = self._counted or self._heals, True
        if again:  # A heal has said what it changed.
            return
        log.info(f"Calls in one training step:\n{stats.table()}")
        if stats.promote_decided:
            outcome = "float32" if policy.use_promote else policy.dtype
            log.info(
                f"use_promote={str(policy.use_promote).lower()} decided {stats.promote_decided} "
                f"call{'s' * (stats.promote_decided > 1)} with an fp32 input, which ran in {outcome}."
            )
        else:
            reason = "no unlisted op gets an fp32 input" if policy.level == "O2" else "it matters only at O2"
            log.info(f"use_promote decides none of this model's calls: {reason}.")
        for key in ("custom_white_list", "custom_black_list") if policy.level != "O0" else ():
            for entry in getattr(policy, key):
                if not op_names.resolve(entry, key) & stats.castable:
                    log.warning(
                        f"amp.{key}: {entry!r} matched no call that can be cast, so it has no effect. "
                        "In-place calls, such as ReLU(inplace=True) and +=, are never cast."
                    )

    def advance(self) -> None:
        self._bar.update()

    def training_line(self, record: dict[str, Any]) -> None:
        self._append("train", record, {f"train/{key}": value for key, value in record.items()})
        if record["skipped_steps"] > self._skipped:
            log.warning(
                f"Step {record['step']}: {record['skipped_steps']} skipped so far for a non-finite loss or "
                f"gradient; the loss scale is {record['loss_scale']:g}."
            )
            self._skipped = record["skipped_steps"]
        figures = "loss {loss:.4f}  {images_per_s:.0f} img/s  loss scale {loss_scale:g}".format(**record)
        self._bar.set_description(f"epoch {record['epoch']}", refresh=False)
        self._bar.set_postfix_str(figures)
        log.info(
            f"epoch {record['epoch']}  step {record['step']}/{self.total_steps}  {figures}  "
            f"lr {record['lr']:.3g}  data wait {record['data_wait']:.0%}{self._time_left(record['step'])}",
            extra={"console": self._bar.disable},
        )

    def _time_left(self, step: int) -> str:
        """At the pace since the first line, which leaves the warm-up out and takes evaluations in."""
        first, then = self._first_line = self._first_line or (step, time.monotonic())
        if step in (first, self.total_steps):
            return ""
        seconds = (time.monotonic() - then) / (step - first) * (self.total_steps - step)
        return f"  {tqdm.format_interval(seconds)} left"

    def evaluation_line(self, position: dict[str, int], results: dict[str, dict[str, Any]]) -> None:
        for weights, metrics in results.items():
            label = "val" if weights == "raw" else "val_ema"
            scalars = {f"{label}/{key}": value for key, value in metrics.items()}
            self._append("val", {**position, "weights": weights, **metrics}, scalars)
            log.info(f"epoch {position['epoch']}  {label}  {describe_metrics(metrics)}")
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def best_scores(self, per_class: dict[str, list[float]], confusion: Tensor | None) -> None:
        self._confusion = confusion
        write_per_class(self.folder, self.classes, per_class)
        remove(self.folder / "confusion_matrix.png")  # It is drawn with the curves.

    def healed(self, heals: list[dict[str, Any]], skipped_steps: int) -> None:
        self._heals, self._skipped = [heal["step"] for heal in heals], skipped_steps

    def settings(self, values: dict[str, Any]) -> None:
        write_settings(self.folder, values)

    def _append(self, split: str, record: dict[str, Any], scalars: dict[str, float]) -> None:
        try:
            with self._metrics_path.open("a", encoding="utf-8") as file:
                file.write(to_json({"split": split, **record}))
        except OSError as error:
            raise cannot_write(self._metrics_path, error) from None
        self._lines += 1
        for name, value in scalars.items() if self._board else ():
            if not name.endswith(("/step", "/samples")):
                self._board.add_scalar(name, value, record["step"])

    def _plot(self) -> None:
        plots.curves(thinned_records(self.folder), self.folder / "curves.png", self._heals, self._monitor)
        if self._confusion is not None:
            plots.confusion_matrix(
                self._confusion.numpy(), self.classes, self.folder / "confusion_matrix.png"
            )
        self._plotted, self._confusion = time.monotonic(), None

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        if self._lines:
            self._plot()


def read_records(folder: Path) -> Iterator[dict[str, Any]]:
    """From the file, so that a long run holds none. A crash may have left lines that are not whole."""
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(record := json.loads(line), dict) and "step" in record:
                    yield record


def thinned_records(folder: Path) -> list[dict[str, Any]]:
    """As many as a chart can show."""
    stride = 1 + sum(1 for _ in read_records(folder)) // _PLOTTED_LINES
    return [r for index, r in enumerate(read_records(folder)) if index % stride == 0 or r["split"] == "val"]


def write_settings(folder: Path, values: dict[str, Any]) -> None:
    with replacing(folder / "config.yaml") as scratch:
        scratch.write_text(OmegaConf.to_yaml(literals.escaped(values)), encoding="utf-8")


def describe_metrics(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "samples")


def write_per_class(folder: Path, classes: list[str], columns: dict[str, list[float]]) -> None:
    rows = zip(map(as_text, classes), *columns.values(), strict=True)
    write_csv(folder / "per_class.csv", ["class", *columns], rows)

"""The pictures in run and sweep folders."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainer.reporting.charts import usual_range
from trainer.runtime.files import replacing

_LABELLED_CLASSES = 40
_TITLES = {"map": "mAP", "top1": "Top-1 accuracy"}
_SERIES = {"raw": ("val", "C1"), "ema": ("val (EMA)", "C2")}


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Class names come in every script.
        figure.savefig(scratch, dpi=110)


def _literal(text: str, longest: int) -> str:
    """The text, shortened, and escaped so that matplotlib does not read `$...$` as a formula."""
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def _draw(axes: Any, rows: Sequence[dict[str, Any]], key: str, **style: Any) -> None:
    values = [math.nan if row.get(key) is None else row[key] for row in rows]
    axes.plot([row["step"] for row in rows], values, marker="." if len(rows) < 60 else None, **style)


def _finish(axes: Any, title: str) -> None:
    limits = usual_range([value for line in axes.lines for value in line.get_ydata()])
    if limits and title.lower().endswith("loss"):
        axes.set_ylim(limits)
    axes.set(title=_TITLES.get(title, title), xlabel="Step")
    axes.grid(alpha=0.3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def curves(
    records: Sequence[dict[str, Any]], path: Path, heals: Sequence[int] = (), monitor: str | None = None
) -> None:
    train = [record for record in records if record["split"] == "train"]
    scale_moves = len({record["loss_scale"] for record in train}) > 1
    figure = Figure(figsize=(10, 6.5) if scale_moves else (13, 3.8), layout="constrained")
    loss, score, rate, *scale = figure.subplots(*((2, 2) if scale_moves else (1, 3)), sharex=True).flat
    headline = "map" if any("map" in record for record in records) else "top1"
    metric = headline if monitor in (None, "loss") else str(monitor)
    _draw(loss, train, "loss", label="train")
    _draw(rate, train, "lr")
    for axes in scale:
        _draw(axes, train, "loss_scale", drawstyle="steps-pre")
        axes.set_yscale("log", base=2)
    for weights, (label, colour) in _SERIES.items():
        if rows := [record for record in records if record.get("weights") == weights]:
            _draw(loss, rows, "loss", label=label, color=colour)
            _draw(score, rows, metric, label=label, color=colour)
            score.legend()
    for axes, title in zip(figure.axes, ("Loss", metric, "Learning rate", "Loss scale"), strict=False):
        _finish(axes, title)
        for index, step in enumerate(heals):
            axes.axvline(step, color="C3", linestyle=":", label=None if index else "overflow healed")
    loss.legend()
    _save(figure, path)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], path: Path) -> None:
    side = min(12.0, 4.5 + 0.25 * len(classes))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="Share of the true class", shrink=0.8)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(classes) <= _LABELLED_CLASSES:
        names = [_literal(name, 20) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    _save(figure, path)


def bars(
    labels: Sequence[str],
    panels: Mapping[str, tuple[Sequence[float | None], str]],
    path: Path,
    histories: Sequence[Sequence[dict[str, Any]]] = (),
) -> None:
    """Draw a bar chart for each of `panels`, which maps a title to a value for each label, and their format.

    `histories` holds each label's logged records. With those, training curves are drawn below the bars.
    """
    heights = [min(60.0, 1.4 + 0.4 * len(labels))]
    if any(histories):
        heights.append(4.0)
    figure = Figure(figsize=(4 + 3 * len(panels), sum(heights)), layout="constrained")
    above, *below = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    colours = [f"C{index}" for index in range(len(labels))]
    row = above.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, (values, style)) in zip(row, panels.items(), strict=True):
        drawn = axes.barh(range(len(labels)), [value or 0 for value in values], color=colours)
        texts = ["no result" if value is None else format(value, style) for value in values]
        axes.bar_label(drawn, texts, padding=3)
        axes.set_title(title)
        axes.set_xlim(0, 1.4 * max(filter(None, values), default=1))
    row[0].set_yticks(range(len(labels)), [_literal(label, 70) for label in labels])
    row[0].invert_yaxis()
    for part in below:
        (loss, score), metric = part.subplots(1, 2), next(iter(panels))
        for records, colour in zip(histories, colours, strict=True):
            _draw(loss, [record for record in records if record["split"] == "train"], "loss", color=colour)
            for weights, style in (("raw", "-"), ("ema", "--")):
                rows = [record for record in records if record.get("weights") == weights]
                _draw(score, rows, metric, color=colour, linestyle=style)
        _finish(loss, "Training loss")
        _finish(score, f"Validation {metric}")
    _save(figure, path)

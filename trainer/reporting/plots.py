"""The pictures in run and sweep folders."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainer.runtime.files import replacing

_LABELLED_CLASSES = 40
_SERIES = {"raw": ("val", "C1"), "ema": ("val (EMA)", "C2")}


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Class names come in every script.
        figure.savefig(scratch, dpi=110)


def _literal(text: str, longest: int) -> str:
    """matplotlib reads what is between two dollar signs as a formula."""
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def curves(records: Sequence[dict[str, Any]], path: Path, heals: Sequence[int] = ()) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    (loss, score), (rate, scale) = figure.subplots(2, 2, sharex=True)
    train = [record for record in records if record["split"] == "train"]
    metric = "map" if any("map" in record for record in records) else "top1"

    def draw(axes: Any, rows: Sequence[dict[str, Any]], key: str, **style: Any) -> None:
        values = [math.nan if row[key] is None else row[key] for row in rows]
        axes.plot([row["step"] for row in rows], values, marker="." if len(rows) < 60 else None, **style)

    draw(loss, train, "loss", label="train")
    draw(rate, train, "lr")
    draw(scale, train, "loss_scale", drawstyle="steps-pre")
    for weights, (label, colour) in _SERIES.items():
        if rows := [record for record in records if record.get("weights") == weights]:
            draw(loss, rows, "loss", label=label, color=colour)
            draw(score, rows, metric, label=label, color=colour)
            score.legend()
    for index, step in enumerate(heals):
        for axes in figure.axes:
            axes.axvline(step, color="C3", linestyle=":", label=None if index else "overflow healed")
    loss.legend()
    scale.set_yscale("log", base=2)
    titles = ("Loss", "mAP" if metric == "map" else "Top-1 accuracy", "Learning rate", "Loss scale")
    for axes, title in zip((loss, score, rate, scale), titles, strict=True):
        axes.set_title(title)
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.supxlabel("Step")
    _save(figure, path)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], path: Path) -> None:
    side = min(12.0, 4.5 + 0.25 * len(classes))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the true class", shrink=0.8
    )
    axes.set(xlabel="Predicted", ylabel="True")
    if len(classes) <= _LABELLED_CLASSES:
        names = [_literal(name, 20) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    _save(figure, path)


def bars(labels: Sequence[str], panels: Mapping[str, tuple[Sequence[float | None], str]], path: Path) -> None:
    """A panel for each title, with a bar for each label. A panel is its values and their format."""
    figure = Figure(figsize=(4 + 3 * len(panels), min(60.0, 1.4 + 0.4 * len(labels))), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for index, (axes, (title, (values, style))) in enumerate(zip(row, panels.items(), strict=True)):
        drawn = axes.barh(range(len(labels)), [value or 0 for value in values], color=f"C{index}")
        axes.bar_label(
            drawn, ["no result" if value is None else format(value, style) for value in values], padding=3
        )
        axes.set_title(title)
        axes.set_xlim(0, 1.3 * max(filter(None, values), default=1))
    row[0].set_yticks(range(len(labels)), [_literal(label, 70) for label in labels])
    row[0].invert_yaxis()
    _save(figure, path)

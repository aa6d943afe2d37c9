"""The score from which each class counts as present, chosen on the validation set."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.idle_keys import IdleKey
from trainer.config.train import Evaluation, TrainConfig
from trainer.evaluation.answers import Answers, Curve
from trainer.runtime.errors import UserError, first_few, first_line, suggest

FILE = "thresholds.json"


@dataclass(frozen=True)
class Thresholds:
    """With two classes, the threshold of the `positive` one decides, and the other class is what is left."""

    classes: list[dict[str, Any]]  # each one's name and threshold, and its validation figures there
    positive: str | None
    target_recall: float | None  # None: the best F1

    @property
    def values(self) -> list[float]:
        return [row["threshold"] for row in self.classes]

    @property
    def positive_index(self) -> int | None:
        return None if self.positive is None else [row["name"] for row in self.classes].index(self.positive)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """Which classes each row of scores has."""
        decided = scores >= np.array(self.values)
        if (positive := self.positive_index) is not None:
            decided[:, 1 - positive] = ~decided[:, positive]
        return decided


def applies(classes: list[str], multilabel: bool) -> bool:
    return multilabel or len(classes) == 2


def idle_keys(settings: Evaluation, classes: list[str], multilabel: bool) -> list[IdleKey]:
    """The threshold keys that do not apply. An unknown `positive_class` is refused."""
    if not applies(classes, multilabel):
        given = [key for key in ("target_recall", "positive_class") if getattr(settings, key) is not None]
        return [IdleKey(f"eval.{key}", "thresholds are for two classes or multi-label data") for key in given]
    if (name := settings.positive_class) is not None and multilabel:
        return [IdleKey("eval.positive_class", "in multi-label data, each class is positive")]
    if name is not None and name not in classes:
        way_out = suggest(name, classes) or f" The classes are {classes[0]!r} and {classes[1]!r}."
        raise UserError(f"eval.positive_class: there is no class {name!r}.{way_out}")
    return []


def chosen_on(answers: Answers | None, config: TrainConfig, classes: list[str]) -> Thresholds | None:
    """From the answers for the validation set, if this kind of data has thresholds."""
    if answers and applies(classes, config.multilabel):
        return choose(answers, config.eval, classes, config.multilabel)
    return None


def choose(answers: Answers, settings: Evaluation, classes: list[str], multilabel: bool) -> Thresholds:
    rows = [
        {"name": name, **_point(curve, settings.target_recall), "samples": len(curve.recall)}
        for name, curve in zip(classes, answers.curves(), strict=True)
    ]
    rarer = classes[int(answers.samples[1] <= answers.samples[0])] if not multilabel else None
    positive = rarer if multilabel or settings.positive_class is None else settings.positive_class
    return Thresholds(rows, positive, settings.target_recall)


def _point(curve: Curve, target_recall: float | None) -> dict[str, float | None]:
    if not curve.recall.size:
        return {"threshold": 0.5, "precision": None, "recall": None, "f1": None}
    f1 = 2 * curve.precision * curve.recall / (curve.precision + curve.recall)
    # Of the thresholds that reach a recall, a lower one may be the more precise.
    merit = f1 if target_recall is None else np.where(curve.recall >= target_recall, curve.precision, -1)
    figures = {"threshold": curve.thresholds, "precision": curve.precision, "recall": curve.recall, "f1": f1}
    return {name: float(values[merit.argmax()]) for name, values in figures.items()}


def describe(chosen: Thresholds, scored: dict[str, Any]) -> str:
    """`scored` is what another split gave at these thresholds."""
    names, place = ("precision", "recall", "f1"), chosen.positive_index
    if place is None:
        return "At the validation set's thresholds: " + "  ".join(f"{n} {scored[n]:.4f}" for n in names)
    figures = "  ".join(f"{name} {scored['per_class'][name][place]:.4f}" for name in names)
    return (
        f"At the validation set's threshold of {chosen.values[place]:.4g}, {chosen.positive!r} has: {figures}"
    )


def read(given: Path, classes: list[str]) -> Thresholds:
    """From a file of thresholds, or the folder that holds one."""
    path = given / FILE if given.is_dir() else given
    try:
        found = Thresholds(**json.loads(path.read_bytes()))
        names, values = [str(row["name"]) for row in found.classes], found.values
    except KeyError as error:
        raise UserError(f"thresholds: each class in {path} needs the key {error}.") from None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"thresholds: cannot read {path} as a {FILE} ({first_line(error)}).") from None
    if names != classes or found.positive not in (None, *classes):
        raise UserError(
            f"thresholds: {path} is for other classes than the checkpoint's. It has "
            f"{first_few(list(map(repr, names)))}, with {found.positive!r} as the positive one, and the "
            f"checkpoint has {first_few(list(map(repr, classes)))}."
        )
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in values):
        raise UserError(f"thresholds: each one in {path} must be from 0 to 1, as a number without quotes.")
    return found

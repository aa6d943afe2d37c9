"""The score from which each class counts as present, chosen on the validation set."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.idle_keys import IdleKey
from trainer.config.train import Evaluation, TrainConfig
from trainer.evaluation import screening, two_classes
from trainer.evaluation.answers import Answers, Curve
from trainer.runtime.errors import UserError, first_few, first_line, suggest

FILE = "thresholds.json"
_ABOVE_ALL = np.nextafter(1, 2)  # the threshold that catches a defect whose score for the normal class is 1
_ROUNDING = 1e-12  # 1 - 0.9 is below 0.1 in floats.


@dataclass(frozen=True)
class Thresholds:
    """For single-label data, only the threshold of the `positive` class decides.

    An image below it gets the best of the other classes. With `eval.normal_class`, that is the positive one.
    """

    classes: list[dict[str, Any]]  # each one's name and threshold, and its validation figures there
    positive: str | None
    target_recall: float | None  # Without either target, they give the best F1.
    operating_point: dict[str, Any] | None = None  # with `eval.normal_class`: the validation figures
    target_specificity: float | None = None
    at_threshold: dict[str, Any] | None = None  # otherwise, for two classes: the validation figures

    @property
    def has_a_target(self) -> bool:
        return bool(self.target_recall or self.target_specificity)

    @property
    def aim(self) -> str:
        if self.target_specificity:
            return f"a specificity of {self.target_specificity:g}"
        return f"a recall of {self.target_recall:g}" if self.target_recall else "the best F1"

    def in_a_summary(self, scored: dict[str, Any] | None = None) -> dict[str, Any]:
        """The figures on the validation images, or those that another split has `scored`."""
        figures = vars(self) if scored is None else scored
        return {key: figures[key] for key in ("operating_point", "at_threshold") if figures.get(key)}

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
            columns = np.arange(scores.shape[1])
            best_other = np.where(columns == positive, -np.inf, scores).argmax(1)
            decided = columns == np.where(decided[:, positive], positive, best_other)[:, None]
        return decided


def applies(classes: list[str], config: TrainConfig) -> bool:
    return config.multilabel or len(classes) == 2 or config.eval.normal_class is not None


def idle_keys(settings: Evaluation, classes: list[str], multilabel: bool) -> list[IdleKey]:
    """The threshold keys that do not apply. An unknown class is refused."""
    given = [key for key in ("normal_class", "positive_class") if getattr(settings, key) is not None]
    if multilabel:
        return [IdleKey(f"eval.{key}", "in multi-label data, each class is positive") for key in given]
    if settings.normal_class is None and len(classes) != 2:
        given += [key for key in ("target_recall", "target_specificity") if getattr(settings, key)]
        reason = "thresholds are for two classes or multi-label data, unless eval.normal_class is set"
        return [IdleKey(f"eval.{key}", reason) for key in given]
    if given and (name := getattr(settings, given[0])) not in classes:
        way_out = suggest(name, classes) or f" The classes are {first_few(list(map(repr, classes)))}."
        raise UserError(f"eval.{given[0]}: there is no class {name!r}.{way_out}")
    return [IdleKey(f"eval.{key}", "eval.normal_class says what the threshold is for") for key in given[1:]]


def chosen_on(
    answers: Answers | None, config: TrainConfig, classes: list[str], groups: np.ndarray | None = None
) -> Thresholds | None:
    """From the answers for the validation set, if this kind of data has thresholds."""
    if not (answers and applies(classes, config)):
        return None
    settings = config.eval
    if (normal := config.normal_class) is None:
        return choose(answers, settings, classes, config.multilabel, groups)
    if not answers.normal_scores.size:
        return None
    screened = screening.Screening(answers, classes, normal, groups)
    threshold = screened.threshold_for(settings.target_recall, settings.target_specificity)
    rows = [{"name": name, "threshold": threshold if name == normal else 0} for name in classes]
    return Thresholds(
        rows, normal, settings.target_recall, screened.at(threshold), settings.target_specificity
    )


def choose(
    answers: Answers,
    settings: Evaluation,
    classes: list[str],
    multilabel: bool,
    groups: np.ndarray | None = None,
) -> Thresholds:
    rows: list[dict[str, Any]] = [
        {"name": name, **_point(curve, settings), "samples": len(curve.recall)}
        for name, curve in zip(classes, answers.curves(), strict=True)
    ]
    positive = figures = None
    if not multilabel:
        positive = two_classes.positive_of(settings.positive_class, classes, answers.samples)
        threshold = rows[classes.index(positive)]["threshold"]
        figures = two_classes.at_threshold(answers, classes, positive, threshold, groups)
    return Thresholds(rows, positive, settings.target_recall, None, settings.target_specificity, figures)


def _point(curve: Curve, settings: Evaluation) -> dict[str, float | None]:
    names = ("threshold", "precision", "recall", "f1", "false_alarms")
    if not curve.recall.size:
        return {name: 0.5 if name == "threshold" else None for name in names}
    merit = f1 = 2 * curve.precision * curve.recall / (curve.precision + curve.recall)
    if settings.target_recall:  # Of the thresholds that reach a recall, a lower one may be the more precise.
        merit = np.where(curve.recall >= settings.target_recall, curve.precision, -1)
    elif settings.target_specificity:
        merit = np.where(curve.false_alarms <= 1 - settings.target_specificity + _ROUNDING, curve.recall, -1)
    if merit.max() < 0:  # Too many other images score above the best of this class, so none may have it.
        return {name: float(_ABOVE_ALL) if name == "threshold" else 0.0 for name in names}
    figures = (curve.thresholds, curve.precision, curve.recall, f1, curve.false_alarms)
    return {name: float(values[merit.argmax()]) for name, values in zip(names, figures, strict=True)}


def sentence(summary: dict[str, Any], split: str) -> str | None:
    """What the one threshold of single-label data does on the images that the `summary` is of."""
    if point := summary.get("operating_point"):
        return screening.describe(point, split)
    return two_classes.describe(point, split) if (point := summary.get("at_threshold")) else None


def describe(chosen: Thresholds, scored: dict[str, Any]) -> str:
    """`scored` is what another split gave at these thresholds."""
    if (scored.get("operating_point") or chosen.target_specificity) and (text := sentence(scored, "test")):
        return text
    names, place = ("precision", "recall", "f1", "false_alarms"), chosen.positive_index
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
    if not all(type(value) in (int, float) and 0 <= value <= _ABOVE_ALL for value in values):
        raise UserError(f"thresholds: each one in {path} must be from 0 to 1, as a number without quotes.")
    return found

"""A classifier's answer for each image, in far less memory than all its scores, and the metrics from that."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    """One class's precision and recall at the score of each of its images, from the highest down."""

    precision: np.ndarray
    recall: np.ndarray
    thresholds: np.ndarray  # halfway to the next lower score, so that rounding moves no image across
    false_alarms: np.ndarray  # the share of the images without the class that reach the score


@dataclass
class Answers:
    """`truths` and `calls` are [image, class] pairs: the labels, and what the classifier said."""

    samples: np.ndarray  # by class
    truths: np.ndarray
    calls: np.ndarray
    # For each row of `truths`: whether the classifier said it too, and its score.
    hits: np.ndarray
    true_scores: np.ndarray
    # For each image:
    score: np.ndarray  # of its answer; for multi-label data, of its least certain yes or no
    error_score: np.ndarray  # of its most certain wrong decision, or -1
    loss: np.ndarray
    calibration: np.ndarray  # for each tenth of the scores: their count, their sum, and how many were right
    # For each row of `truths`, if the scores were ranked. Among the images without that class: how many score
    # at least as high, how many score higher, and the next lower score.
    rivals: np.ndarray
    # For each image, if there is an `eval.normal_class`: its score for that class.
    normal_scores: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    # For each image, if there are two classes: the score of each.
    both_scores: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 2)))

    def state_dict(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def counts(self) -> np.ndarray:
        """Each class's hits, images and calls."""
        marked = (self.truths[self.hits], self.truths, self.calls)
        return np.stack([np.bincount(pairs[:, 1], minlength=len(self.samples)) for pairs in marked])

    def by_class(self) -> Iterator[np.ndarray]:
        """For each class, its rows in `truths`."""
        yield from np.split(np.argsort(self.truths[:, 1], kind="stable"), self.samples.cumsum()[:-1])

    def curves(self) -> list[Curve]:
        return [self._curve(own) for own in self.by_class()]

    def _curve(self, own: np.ndarray) -> Curve:
        own = own[np.argsort(-self.true_scores[own], kind="stable")]
        scores, (false, _, lower) = self.true_scores[own], self.rivals[own].T
        found = np.searchsorted(-scores, -scores, side="right")
        lower = np.maximum(lower, np.append(scores, 0.0)[found])
        halfway = np.maximum((scores + lower) / 2, np.nextafter(lower, 1)).clip(max=scores)
        others = max(1, len(self.score) - len(own))
        return Curve(found / (found + false), found / max(1, len(own)), halfway, false / others)

    def average_precision(self) -> np.ndarray:
        """It is NaN for a class with no image."""
        return np.array([each.precision.mean() if each.precision.size else np.nan for each in self.curves()])

    def auc(self) -> np.ndarray:
        """Each class against the rest. It is NaN where either side has no image."""
        beaten = np.bincount(self.truths[:, 1], self.rivals[:, :2].mean(1), len(self.samples))
        return 1 - ratio(beaten, self.samples * (len(self.score) - self.samples), np.nan)


def ratio(part: np.ndarray, whole: np.ndarray, of_nothing: float = 0.0) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), of_nothing), where=whole > 0)


def rates(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's precision, recall and F1, from what `Answers.counts` gives.

    They are NaN for a class with no image, on which even a perfect model could have no hit.
    """
    hits, samples, calls = counts
    return {
        "precision": np.where(samples > 0, ratio(hits, calls), np.nan),
        "recall": ratio(hits, samples, np.nan),
        "f1": np.where(samples > 0, ratio(2 * hits, samples + calls), np.nan),
    }


def macro(by_class: np.ndarray) -> float:
    """The mean over the classes that can be scored, or NaN if none can."""
    scored = by_class[~np.isnan(by_class)]
    return float(scored.mean()) if scored.size else np.nan


def macro_averages(counts: np.ndarray, multilabel: bool) -> dict[str, float]:
    averages = {name: macro(values) for name, values in rates(counts).items()}
    return averages | ({} if multilabel else {"mean_per_class": averages["recall"]})

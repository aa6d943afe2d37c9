"""`eval.normal_class`: an image passes if its score for that class reaches one threshold.

Any other class is a defect. A higher threshold catches more defects, and rejects more good images.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainer.evaluation import intervals
from trainer.evaluation.answers import Answers


class TradeOff(NamedTuple):
    """For each threshold that makes a difference, from the lowest up."""

    thresholds: np.ndarray  # halfway between two scores, so that rounding moves no image across
    caught: np.ndarray  # counts of defects
    rejected: np.ndarray  # counts of good images


@dataclass
class Screening:
    """`answers` must have their `normal_scores`."""

    answers: Answers
    classes: list[str]
    normal_class: str
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._scores, self._labels = self.answers.normal_scores, self.answers.truths[:, 1]
        self._is_good = self._labels == self.classes.index(self.normal_class)
        self.good, self.defects = int(self._is_good.sum()), int((~self._is_good).sum())

    def trade_off(self) -> TradeOff:
        scores = np.unique(self._scores)
        thresholds = np.maximum((scores + np.append(scores[1:], 1)) / 2, np.nextafter(scores, 2))
        thresholds = np.append(0, thresholds)
        sides = (np.sort(self._scores[side]) for side in (~self._is_good, self._is_good))
        return TradeOff(thresholds, *(side.searchsorted(thresholds) for side in sides))

    def threshold_for(self, target_recall: float | None, target_specificity: float | None = None) -> float:
        """The best one that meets the target, or without a target the one with the best F1 for defects."""
        if not (self.good and self.defects):
            return 0.5
        thresholds, caught, rejected = self.trade_off()
        if target_specificity:
            allowed = (self.good - rejected) / self.good >= target_specificity
            return float(thresholds[np.where(allowed, caught, -1).argmax()])
        if target_recall is None:
            return float(thresholds[(caught / (caught + rejected + self.defects)).argmax()])
        fewest = rejected[(caught / self.defects >= target_recall).argmax()]
        return float(thresholds[rejected == fewest][-1])

    def at(self, threshold: float) -> dict[str, Any]:
        """What a summary holds as its `operating_point`. A share of no images is None."""
        is_rejected = self._scores < threshold
        sides = {"defects_caught": ~self._is_good, "good_rejected": self._is_good}
        counts, caught = (np.bincount(self._labels, weights) for weights in (None, is_rejected))
        return {
            "normal_class": self.normal_class,
            "threshold": threshold,
            **intervals.of_sides(is_rejected, sides, self.groups),
            "defects": self.defects,
            "good": self.good,
            "caught_by_class": {
                self.classes[label]: float(caught[label] / counts[label])
                for label in np.unique(self._labels[~self._is_good]).tolist()
            },
        }


def describe(point: dict[str, Any], split: str) -> str:
    def share(name: str, count: int, what: str) -> str:
        if point[name] is None:
            return f"an unknown share of {what}, since there are none"
        low, high = point["intervals"][name]
        return f"{point[name]:.1%} of {count} {what} (95% interval {low:.1%} to {high:.1%})"

    return (
        f"An image passes if its score for {point['normal_class']!r} is {point['threshold']:.6g} or more. "
        f"On the {split} images, that catches {share('defects_caught', point['defects'], 'defects')}, and "
        f"rejects {share('good_rejected', point['good'], 'good images')}."
    )

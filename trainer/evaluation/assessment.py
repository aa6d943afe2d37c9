"""Says how good a score is: how certain, how far above always giving one answer, and where it fails."""

import logging
import math
from typing import Any

import numpy as np

from trainer.evaluation.answers import Answers, macro_averages
from trainer.evaluation.tally import Scores

log = logging.getLogger(__name__)

_Z = 1.959964  # standard errors on each side of a 95% interval
_RESAMPLES = 200  # of the images, for a metric whose standard error has no formula
_WORST = 5  # classes that are named for their low recall


def assess(scores: Scores, monitor: str, classes: list[str], multilabel: bool) -> dict[str, Any] | None:
    """The monitored score with its interval, its baseline and the weakest classes.

    A loss has no scale to be judged on, so the headline metric stands in for it.
    """
    metric = next(iter(scores.metrics)) if monitor == "loss" else monitor
    answers, score = scores.answers, scores.metrics[metric]
    if answers is None or math.isnan(score):
        return None
    error = _standard_error(answers, metric, score, multilabel)
    present = np.flatnonzero(answers.samples)
    # A perfect score has no standard error. Its interval then follows from the sizes of the classes.
    sizes = len(present) ** 2 / (1 / answers.samples[present]).sum() if len(present) else 1
    trials = len(answers.score) if metric.startswith("top") else sizes
    interval = wilson_interval(score, score * (1 - score) / error**2 if error and 0 < score < 1 else trials)
    baseline, recall = _baseline(answers, metric, multilabel), np.array(scores.per_class["recall"])
    worst = present[np.argsort(recall[present], kind="stable")][:_WORST]
    small_gain = score - baseline < min((1 - baseline) / 3, baseline / 2)
    return {
        "metric": metric,
        "score": score,
        "interval": interval,
        "baseline": baseline,
        "commonest": classes[answers.samples.argmax()],
        "barely_beats_baseline": interval[0] <= baseline or small_gain,
        "worst": [
            {"class": classes[c], "recall": float(recall[c]), "samples": int(answers.samples[c])}
            for c in worst
        ],
    }


def wilson_interval(share: float, trials: float) -> list[float]:
    pull = _Z**2 / trials
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(1.0, max(0.0, float(share + pull / 2 + side * reach) / float(1 + pull))) for side in (-1, 1)]


def _standard_error(answers: Answers, metric: str, score: float, multilabel: bool) -> float:
    images = len(answers.score)
    if metric.startswith("top"):
        return math.sqrt(score * (1 - score) / images)
    if metric == "map":  # A class's AP is a mean over its images (Boyd, Eng and Page, 2013).
        precision = answers.average_precision()
        return math.sqrt((precision * (1 - precision) / answers.samples.clip(min=1)).sum()) / len(precision)
    if metric == "auc":  # by Hanley and McNeil, 1982
        areas = answers.auc()
        area, own = areas[~np.isnan(areas)], answers.samples[~np.isnan(areas)]
        spread = (own - 1) * (area / (2 - area) - area**2) + (images - own - 1) * (
            2 * area**2 / (1 + area) - area**2
        )
        variances = (area * (1 - area) + spread).clip(min=0) / (own * (images - own))
        one_comparison = len(area) == 2 and not multilabel
        return math.sqrt(variances.max() if one_comparison else variances.sum() / len(area) ** 2)
    generator = np.random.default_rng(0)
    resampled = (
        np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(_RESAMPLES)
    )
    return float(np.std([macro_averages(answers.counts(each), multilabel)[metric] for each in resampled]))


def _baseline(answers: Answers, metric: str, multilabel: bool) -> float:
    """The score of a model that gives every image the same answer: the classes, commonest first."""
    samples, images = answers.samples, len(answers.score)
    if metric.startswith("top"):
        return int(np.sort(samples)[::-1][: int(metric.removeprefix("top"))].sum()) / images
    if metric in ("auc", "map"):
        return 0.5 if metric == "auc" else float(samples.mean() / images)
    commonest = np.arange(len(samples)) == samples.argmax()
    return macro_averages(np.stack([samples * commonest, samples, images * commonest]), multilabel)[metric]


def describe(assessment: dict[str, Any]) -> str:
    low, high = assessment["interval"]
    worst = ", ".join(
        f"{row['class']} {row['recall']:.1%} ({round(row['recall'] * row['samples'])} of {row['samples']})"
        for row in assessment["worst"]
    )
    return (
        f"{assessment['metric']} is {assessment['score']:.4f}, with a 95% interval of {low:.4f} to "
        f"{high:.4f}. Always answering {assessment['commonest']!r}, the commonest class, scores a "
        f"baseline of {assessment['baseline']:.4f}.\nLowest recall: {worst}."
    )


def warning(assessment: dict[str, Any]) -> str | None:
    if not assessment["barely_beats_baseline"]:
        return None
    how = "barely beats" if assessment["score"] > assessment["baseline"] else "does not beat"
    return (
        f"The model {how} the baseline of always answering {assessment['commonest']!r}. "
        "report.html shows its mistakes. Train longer, or for rare classes try data.sampler=balanced."
    )


def announce(assessment: dict[str, Any] | None, warning_level: int = logging.WARNING) -> None:
    if assessment:
        log.info(describe(assessment))
        if text := warning(assessment):
            log.log(warning_level, text)

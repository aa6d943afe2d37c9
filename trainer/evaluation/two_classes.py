"""Sensitivity and specificity: the shares of the images with a class, and without it, that are told right."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from trainer.config.train import TrainConfig
from trainer.evaluation import influence, intervals
from trainer.evaluation.answers import Answers, macro, ratio

METRICS = ("sensitivity", "specificity")


class Rate(NamedTuple):
    value: float
    pulls: np.ndarray  # each image's influence on it
    side: np.ndarray  # whether it rests on that image


def positive_of(given: str | None, classes: list[str], samples: np.ndarray) -> str:
    """Of two classes, the `given` one, or else the rarer."""
    return classes[int(samples[1] <= samples[0])] if given is None else given


def with_a_positive_class(config: TrainConfig, classes: list[str], samples: np.ndarray) -> TrainConfig:
    """For scoring other images than those `samples` counts, among which the other class may be the rarer."""
    if config.multilabel or len(classes) != 2 or config.normal_class is not None:
        return config
    positive = positive_of(config.eval.positive_class, classes, samples)
    return dataclasses.replace(config, eval=dataclasses.replace(config.eval, positive_class=positive))


def rate(metric: str, answers: Answers, config: TrainConfig, classes: list[str]) -> Rate:
    """One of `METRICS`, at each image's best score. Without a positive or a normal class, the macro mean."""
    if config.normal_class is not None:
        label, wants_it = classes.index(config.normal_class), metric == "specificity"
    elif len(classes) == 2 and not config.multilabel:
        positive = positive_of(config.eval.positive_class, classes, answers.samples)
        label, wants_it = classes.index(positive), metric == "sensitivity"
    else:
        return _macro_rate(metric, answers)
    # An image whose output overflowed has no call, and is right on neither side.
    side, is_right = (answers.truths[:, 1] == label) == wants_it, np.zeros(len(answers.score), bool)
    is_right[answers.calls[(answers.calls[:, 1] == label) == wants_it, 0]] = True
    pulls = np.zeros(len(side))
    if not side.any():
        return Rate(np.nan, pulls, side)
    pulls[side] = influence.on_mean(is_right[side])
    return Rate(float(is_right[side].mean()), pulls, side)


def _macro_rate(metric: str, answers: Answers) -> Rate:
    (hits, samples, calls), images = answers.counts(), len(answers.score)
    every = np.ones(images, bool)
    if metric == "sensitivity":
        return Rate(macro(ratio(hits, samples, np.nan)), influence.on_rate(answers, "recall"), every)
    alarms = np.where(samples > 0, ratio(calls - hits, images - samples, np.nan), np.nan)
    scored = ~np.isnan(alarms)
    weight = ratio(scored, (images - samples) * scored.sum())
    expected, true = weight * np.nan_to_num(alarms), answers.truths[:, 1]
    pulls = expected.sum() - influence.by_image(answers, answers.calls, weight[answers.calls[:, 1]])
    pulls += influence.by_image(answers, answers.truths, weight[true] * answers.hits - expected[true])
    return Rate(1 - macro(alarms), pulls, every)


def at_threshold(
    answers: Answers, classes: list[str], positive: str, threshold: float, groups: np.ndarray | None
) -> dict[str, Any] | None:
    """What a summary holds under that name. None for the answers of a release that kept too little."""
    if not answers.both_scores.size:
        return None
    label = classes.index(positive)
    found = shares(answers.truths[:, 1] == label, answers.both_scores[:, label] >= threshold, groups)
    return {"positive_class": positive, "threshold": threshold, **found}


def shares(is_positive: np.ndarray, is_called: np.ndarray, groups: np.ndarray | None) -> dict[str, Any]:
    """The sensitivity and the specificity, with their intervals. A share of no images is None."""
    sides = dict(zip(METRICS, (is_positive, ~is_positive), strict=True))
    return intervals.of_sides(is_called == is_positive, sides, groups)


def describe_shares(found: dict[str, Any]) -> str:
    def share(name: str) -> str:
        if found[name] is None:
            return f"the {name} is unknown"
        return "the {} is {:.1%} (95% interval {:.1%} to {:.1%})".format(
            name, found[name], *found["intervals"][name]
        )

    return " and ".join(map(share, METRICS))


def describe(point: dict[str, Any], split: str) -> str:
    text = (
        f"The answer is {point['positive_class']!r} from a score of {point['threshold']:.6g}. "
        f"On the {split} images, {describe_shares(point)}."
    )
    if crossed := point.get("chosen_on_other_folds"):
        text += f" If each fold takes the threshold that the other folds choose, {describe_shares(crossed)}."
    return text

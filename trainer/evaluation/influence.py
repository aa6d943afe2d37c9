"""How much each image pulls a metric up or down: the metric's derivative by the weight of that image.

The influences of all images add up to zero. Their sum over a group is about what the score would lose without
that group, so the score's variance follows from them with no resampling.
"""

from collections.abc import Iterable

import numpy as np

from trainer.evaluation.answers import Answers, rates, ratio

# Each block's first image, and its scores as [class, image]. The scores of an image's own classes are -1.
RivalScores = Iterable[tuple[int, np.ndarray]]

# Each rate is a class's hits, divided by this mix of its images and its calls.
_DIVISORS = {"recall": (1.0, 0.0), "mean_per_class": (1.0, 0.0), "precision": (0.0, 1.0), "f1": (0.5, 0.5)}
RATES = tuple(_DIVISORS)


def on_mean(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / len(values)


def on_rate(answers: Answers, metric: str) -> np.ndarray:
    """For one of `RATES`, averaged over the classes."""
    counts, (of_images, of_calls) = answers.counts(), _DIVISORS[metric]
    present = answers.samples > 0
    rate = np.nan_to_num(rates(counts)["recall" if metric == "mean_per_class" else metric])
    weight = ratio(present, (of_images * counts[1] + of_calls * counts[2]) * present.sum())
    true, called = answers.truths[:, 1], answers.calls[:, 1]
    as_labelled = by_image(answers, answers.truths, weight[true] * (answers.hits - of_images * rate[true]))
    return as_labelled - by_image(answers, answers.calls, weight[called] * of_calls * rate[called])


def on_auc(answers: Answers, blocks: RivalScores) -> np.ndarray:
    """From the share of the other side that each image is ranked correctly against, as in DeLong's test."""
    areas, others = answers.auc(), len(answers.score) - answers.samples
    true, scored = answers.truths[:, 1], ~np.isnan(areas)
    correct = 1 - ratio(answers.rivals[:, :2].mean(1), others[true])
    total = by_image(answers, answers.truths, np.nan_to_num(correct - areas[true]) / answers.samples[true])
    ladders = {c: np.sort(answers.true_scores[own]) for c, own in enumerate(answers.by_class()) if scored[c]}
    for first, scores in blocks:
        for c, ladder in ladders.items():
            passed = (ladder.searchsorted(scores[c], "left") + ladder.searchsorted(scores[c], "right")) / 2
            pull = (1 - passed / len(ladder) - areas[c]) / others[c]
            total[first : first + len(pull)] += np.where(scores[c] < 0, 0, pull)
    return total / max(1, len(ladders))


def on_map(answers: Answers, blocks: RivalScores) -> np.ndarray:
    """An image changes the precision at each image of a class that scores no higher than it does."""
    own_pulls, ladders = np.zeros(len(answers.truths)), {}
    for c, own in enumerate(answers.by_class()):
        if own.size:
            own = own[np.argsort(answers.true_scores[own])]
            ladder = answers.true_scores[own]
            found = len(own) - ladder.searchsorted(ladder, "left")
            called = found + answers.rivals[own, 0]
            precision = found / called
            gains = np.cumsum((1 - precision) / called)[ladder.searchsorted(ladder, "right") - 1]
            own_pulls[own] = (precision - precision.mean() + gains) / len(own)
            ladders[c] = ladder, np.append(0, np.cumsum(precision / called)) / len(own)
    total = by_image(answers, answers.truths, own_pulls)
    for first, scores in blocks:
        for c, (ladder, harm) in ladders.items():
            total[first : first + scores.shape[1]] -= harm[ladder.searchsorted(scores[c], "right")]
    return total / max(1, len(ladders))


def by_image(answers: Answers, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Adds up a value for each [image, class] pair."""
    return np.bincount(pairs[:, 0], values, len(answers.score)).astype(float)

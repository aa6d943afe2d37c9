"""95% intervals for which the independent samples are groups of images, such as patients."""

import math
from typing import Any

import numpy as np
from scipy import special

from trainer.evaluation import influence
from trainer.evaluation.answers import Answers, ratio

_Z = 1.959964  # standard errors on each side of a 95% interval
# The mean of n groups hides 1 / n² of one group's variance, which is at most a quarter for a score. Twice
# that is added, since a few groups may also agree by chance.
_UNSEEN_VARIANCE = 0.5
_UNSEEN_LOSS = 2  # times the mean loss, by which one more group might have stood out


def of_score(score: float, pulls: np.ndarray, groups: np.ndarray, sizes: np.ndarray) -> list[float]:
    """Wilson's interval, for as many coin flips as would vary as this score does.

    `pulls` has each image's influence on the score, `groups` numbers each image's group from 0, and `sizes`
    is what `groups_behind` gives.
    """
    # The score is at its least certain if all the images of a group stand or fall together.
    fewest_flips = len(sizes) ** 2 / (1 / sizes).sum()
    if not 0 < score < 1:
        return _wilson(score, fewest_flips)
    one_flip, seen = score * (1 - score), variance(pulls, groups)
    unseen = _UNSEEN_VARIANCE * (1 / sizes**2).sum() / len(sizes) ** 2
    return _wilson(score, one_flip / max(seen, min(seen + unseen, one_flip / fewest_flips)))


def of_share(hits: np.ndarray, groups: np.ndarray) -> list[float]:
    """For the share of `hits` that are true. `groups` has any number for each one's group."""
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.array([even_count(np.bincount(groups).astype(float))])
    return of_score(float(hits.mean()), influence.on_mean(hits), groups, sizes)


def of_sides(hits: np.ndarray, sides: dict[str, np.ndarray], groups: np.ndarray | None) -> dict[str, Any]:
    """The share of `hits` among each side's images, and their `intervals`. A share of no images is None."""
    groups = np.arange(len(hits)) if groups is None else groups
    return {
        **{name: float(hits[side].mean()) if side.any() else None for name, side in sides.items()},
        "intervals": {
            name: of_share(hits[side], groups[side]) if side.any() else None for name, side in sides.items()
        },
    }


def of_loss(losses: np.ndarray, groups: np.ndarray) -> list[float] | None:
    """Student's interval for the mean, on a log scale. None for one group, or if a loss is not finite."""
    sizes = np.bincount(groups)
    if len(sizes) < 2 or not np.isfinite(losses).all() or not losses.any():
        return None
    mean, count = float(losses.mean()), max(2.0, even_count(sizes))
    seen = math.sqrt(variance(influence.on_mean(losses), groups) * count / (count - 1)) / mean
    factor = math.exp(special.stdtrit(count - 1, 0.975) * math.hypot(seen, _UNSEEN_LOSS / count))
    return [mean / factor, mean * factor]


def shares_of_groups(pairs: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From [image, class] pairs: each class and group that meet, and in how many images."""
    count = int(groups.max()) + 1
    cells, images = np.unique(pairs[:, 1].astype(np.int64) * count + groups[pairs[:, 0]], return_counts=True)
    return cells // count, cells % count, images


def variance(pulls: np.ndarray, groups: np.ndarray) -> float:
    return float((np.bincount(groups, pulls) ** 2).sum())


def even_count(sizes: np.ndarray) -> float:
    """How many groups of one size tell as much as groups of these sizes (Kish's effective sample size)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def groups_behind(
    metric: str, answers: Answers, groups: np.ndarray, multilabel: bool, side: np.ndarray | None = None
) -> np.ndarray:
    """For each term that the metric averages, the `even_count` of the groups on which that term rests.

    `side` marks the images that count, for a sensitivity or a specificity.
    """
    sizes, classes = np.bincount(groups, side).astype(float), len(answers.samples)
    if metric.startswith("top") or metric == "specificity" or (side is not None and not side.all()):
        return np.array([even_count(sizes)])
    label, group, images = shares_of_groups(
        answers.calls if metric == "precision" else answers.truths, groups
    )
    totals, squares = np.bincount(label, images, classes), np.bincount(label, images**2, classes)
    counts = ratio(totals**2, squares, 1.0)
    if metric != "auc":
        return counts[answers.samples > 0]
    # An area rests on the images with the class or on those without it, whichever are fewer.
    other_squares = (sizes**2).sum() - 2 * np.bincount(label, images * sizes[group], classes) + squares
    counts = np.minimum(counts, ratio((len(groups) - totals) ** 2, other_squares))
    # A group's rank is a share rather than a yes or a no, and varies at most about half as much as a coin.
    counts = 2 * counts[(totals > 0) & (totals < len(groups))]
    is_one_comparison = len(counts) == 2 and not multilabel
    return counts[:1] if is_one_comparison else counts


def _wilson(share: float, flips: float) -> list[float]:
    pull = _Z**2 / flips
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(1.0, max(0.0, float(share + pull / 2 + side * reach) / float(1 + pull))) for side in (-1, 1)]

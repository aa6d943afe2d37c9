"""Tells whether one recipe's lead over another is more than chance."""

import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Folds share most of their training images, so their scores agree more than independent runs would. Nadeau
# and Bengio (2003) allow for that with the ratio of validation to training images, here that of five folds.
_OVERLAP = 0.25


class Score(NamedTuple):
    """What one run scored. Higher is better."""

    value: float
    images: Hashable  # equal for runs that were scored on the same images
    interval: tuple[float, float] | None
    grain: float  # about the smallest step that the score can take


def mean(runs: Sequence[Score]) -> float:
    """Each validation set counts alike, however many seeds were run on it."""
    return statistics.fmean(_by_images(runs).values())


def is_clear(leader: Sequence[Score], rival: Sequence[Score]) -> bool:
    """From the runs of two recipes, which must have been scored on the same validation sets.

    Each test is two-sided, at 5%. A leader that passes against every rival needs no further allowance for
    having been picked as the best of several (Hung and Fithian, 2019).
    """
    if len(leader) == len(rival) == 1:
        ours, theirs = leader[0].interval, rival[0].interval
        return ours is not None and theirs is not None and ours[0] > theirs[1]
    lead = mean(leader) - mean(rival)
    return lead > min(_unpaired_margin(leader, rival), _paired_margin(leader, rival))


def _student(freedom: int) -> float:
    """The standard errors on each side of a 95% interval."""
    from scipy import special  # Every command imports this module, and should start at once.

    return float(special.stdtrit(freedom, 0.975))


def _by_images(runs: Sequence[Score]) -> dict[Hashable, float]:
    sets = dict.fromkeys(run.images for run in runs)
    return {each: statistics.fmean(run.value for run in runs if run.images == each) for each in sets}


def _unpaired_margin(leader: Sequence[Score], rival: Sequence[Score]) -> float:
    """Student's margin for the spread of the runs, and that for the images, which no seed shows."""
    freedom, squares, reaches = len(leader) + len(rival) - 2, 0.0, []
    for runs in (leader, rival):
        squares += len(runs) * statistics.pvariance(run.value for run in runs)
        reaches.append(statistics.fmean(map(_reach, runs)))
    error = math.sqrt(squares / freedom * (1 / len(leader) + 1 / len(rival)))
    return math.hypot(_student(freedom) * error, *reaches)


def _reach(run: Score) -> float:
    """Half the interval. Without one, it is that of a coin flip for each image."""
    return math.sqrt(run.grain) if run.interval is None else (run.interval[1] - run.interval[0]) / 2


def _paired_margin(leader: Sequence[Score], rival: Sequence[Score]) -> float:
    """Student's margin for the differences on each validation set."""
    ours, theirs = _by_images(leader), _by_images(rival)
    if len(ours) < 2:
        return math.inf
    # The differences on a few small folds may be equal by chance.
    spread = max(statistics.stdev(ours[each] - theirs[each] for each in ours), *(run.grain for run in leader))
    return _student(len(ours) - 1) * spread * math.sqrt(1 / len(ours) + _OVERLAP)

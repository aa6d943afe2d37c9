"""The difference between two results on the same images, with its interval.

A result keeps each image's influence on each metric. The influence on a difference is the difference of the
influences, so what both models get right or wrong alike cancels. For an AUC, this is DeLong's paired test.
"""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from scipy import special

from trainer.config.train import TrainConfig
from trainer.data import identity
from trainer.data.sources import FileImages, Images
from trainer.evaluation import influence, intervals, units
from trainer.evaluation.tally import Scores
from trainer.runtime.files import replacing

FILE = ".pairing"
# A few groups may agree by chance. This adds the variance of one more group on which the models differ.
_UNSEEN_VARIANCE = 1.0

Record = dict[str, np.ndarray]  # with a row for each image or unit, in an order that no path decides


def record_of(scores: Scores, images: Images, config: TrainConfig) -> Record:
    """`scores` must come from an evaluation."""
    answers, merged = scores.answers, units.of(images, config)
    assert answers
    keys = np.arange(len(images), dtype=np.uint64)
    if isinstance(images, FileImages):
        keys = merged.keys if merged else identity.marks_of(images)[:, identity.BYTES]
    labels = np.bincount(answers.truths[:, 0], answers.truths[:, 1], len(keys))  # Copies may differ in them.
    order, groups = np.lexsort((labels, keys)), scores.numbered_groups
    record = {"keys": keys[order].view(np.int64), "groups": groups[order]}
    for name, pulls in scores.influences.items():
        sizes = intervals.groups_behind(name, answers, groups, config.multilabel, scores.sides.get(name))
        record |= _entry(name, scores.metrics[name], pulls[order], sizes)
    for name, values in (scores.penalties | {"log_loss": answers.loss}).items():
        if np.isfinite(values).all():
            record |= _entry(name, float(values.mean()), influence.on_mean(values)[order], np.zeros(0))
    return record


def _entry(name: str, score: float, pulls: np.ndarray, sizes: np.ndarray) -> Record:
    """`sizes` are those of `intervals.groups_behind`, and are empty for a loss."""
    return {} if math.isnan(score) else {name: pulls, f"{name}.score": np.array([score, *sizes])}


def write(record: Record, folder: Path) -> None:
    with replacing(folder / FILE) as scratch:
        scratch.write_bytes(safetensors.numpy.save(record))


def read(folder: Path) -> Record | None:
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return safetensors.numpy.load((folder / FILE).read_bytes())
    return None


def differences(first: Record, second: Record) -> dict[str, dict[str, Any]] | None:
    """`first` minus `second`, for each metric of both. None if they are not of the same images or units."""
    if not np.array_equal(first["keys"], second["keys"]):
        return None
    # Images stay together if either result has them in one group.
    marks = np.stack([1 + first["groups"], 1 + len(first["keys"]) + second["groups"]], 1)
    groups = np.unique(identity.linked(marks), return_inverse=True)[1]
    names = [name for name in first if f"{name}.score" in first and name in second]
    return {name: _difference(name, first, second, groups) for name in sorted(names)}


def _difference(name: str, first: Record, second: Record, groups: np.ndarray) -> dict[str, Any]:
    ours, theirs = first[f"{name}.score"], second[f"{name}.score"]
    difference, count = float(ours[0] - theirs[0]), intervals.even_count(np.bincount(groups))
    found = {"difference": difference, "interval": None, "groups": int(groups.max()) + 1, "is_clear": False}
    if not groups.any():
        return found
    variance, count = intervals.variance(first[name] - second[name], groups), max(2.0, count)
    variance *= count / (count - 1)
    if len(sizes := np.minimum(ours[1:], theirs[1:])):
        variance += _UNSEEN_VARIANCE * float((1 / sizes**2).sum()) / len(sizes) ** 2
        count = max(2.0, min(count, float(sizes.sum())))
    reach = float(special.stdtrit(count - 1, 0.975)) * math.sqrt(variance)
    return found | {"interval": [difference - reach, difference + reach], "is_clear": abs(difference) > reach}

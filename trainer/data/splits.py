"""Draws the validation images: a share or a fold of each class, with each group on one side."""

import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor

from trainer.config.data import DataConfig
from trainer.data import identity
from trainer.data.sources import Dataset, FileImages, Images, Pool, divided, held_out_share
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

SIDES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MOST_ADDED = 1000  # classes for which a group is sought, since each search is a pass over the labels


def held_out(labels: Tensor, groups: np.ndarray | None, config: DataConfig) -> Tensor:
    """Whether each image is for validation. A command that only looks at all the folds gets the first."""
    fraction, seed, by_group = config.hold_out
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    if config.folds:
        if len(firsts) < config.folds:
            raise UserError(
                f"data.folds is {config.folds}, but there are only {len(firsts)} images or groups."
            )
        sides = _dealt(strata_of(labels.numpy()), members, np.full(config.folds, 1 / config.folds), seed)
        return torch.from_numpy(sides == (0 if config.fold == "all" else config.fold))
    if by_group:
        sides = _dealt(strata_of(labels.numpy()), members, np.array([1 - fraction, fraction]), seed)
        return torch.from_numpy(_with_every_class(sides == 1, labels.numpy(), members, fraction))
    # Without a group column, a group is an image with its copies and variants, which count as one image.
    order = firsts.argsort()
    if labels.dim() == 1:
        return held_out_share(labels[firsts[order]], fraction, seed)[order.argsort()][members]
    drawn = _evenly(strata_of(labels[firsts].numpy()), fraction, seed)[members]
    return torch.from_numpy(_with_every_class(drawn, labels.numpy(), members, fraction))


def _evenly(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Draws that share at even steps from a shuffled list in which each stratum stands together."""
    shuffled = np.random.RandomState(seed).permutation(len(strata))
    count = min(max(1, round(fraction * len(strata))), len(strata) - 1)
    places = ((np.arange(count) + 0.5) * len(strata) / max(1, count)).astype(int)
    drawn = np.zeros(len(strata), bool)
    drawn[shuffled[strata[shuffled].argsort(kind="stable")][places]] = True
    return drawn


def _with_every_class(
    drawn: np.ndarray, labels: np.ndarray, members: np.ndarray, fraction: float
) -> np.ndarray:
    """Moves groups across, so that each class or tag is trained on and, where it can be, held out too.

    The commonest classes come first, and the hold-out grows to at most twice its share.
    """
    rows, classes = np.nonzero(labels >= 0.5) if labels.ndim > 1 else (np.arange(len(labels)), labels)
    totals, sizes, drawn = np.bincount(classes), np.bincount(members), drawn.copy()

    def held() -> np.ndarray:
        return np.bincount(classes[drawn[rows]], minlength=len(totals))

    def groups_of(label: int) -> list[int]:
        return sorted(set(members[rows[classes == label]].tolist()), key=lambda group: (sizes[group], group))

    for label in np.flatnonzero((held() == totals) & (totals > 0)).tolist():
        largest = members == groups_of(label)[-1]
        if held()[label] == totals[label] and (drawn & ~largest).any():
            drawn[largest] = False
    most = 2 * max(fraction * len(drawn), drawn.sum())
    absent = np.flatnonzero((held() == 0) & (totals > 1))
    for label in absent[np.argsort(-totals[absent], kind="stable")][:_MOST_ADDED]:
        counts = held()
        for group in groups_of(label) if not counts[label] else ():
            moved = np.bincount(classes[members[rows] == group], minlength=len(totals))
            has_room = drawn.sum() + sizes[group] <= most
            if has_room and (counts + moved < totals)[moved > 0].all():
                drawn[members == group] = True
                break
    return drawn


def strata_of(labels: np.ndarray) -> np.ndarray:
    """A class for each image. With several labels it is the rarest, and with none it is one more class."""
    if labels.ndim == 1:
        return labels
    present = labels >= 0.5
    rarest_first = present.sum(0).argsort(kind="stable")
    return np.where(present.any(1), present[:, rarest_first].argmax(1), present.shape[1])


def _dealt(strata: np.ndarray, members: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """The side of each image, where `members` has each image's group and `shares` each side's share.

    From the largest group down, each goes to the side on which its classes are furthest behind their share.
    """
    sizes, totals = np.bincount(members), np.bincount(strata)
    shuffled = np.random.RandomState(seed).permutation(len(sizes))
    pairs, counts = np.unique(members * len(totals) + strata, return_counts=True)
    starts = np.searchsorted(pairs, np.arange(len(sizes) + 1) * len(totals))
    filled, images = np.zeros((len(totals), len(shares))), np.zeros(len(shares))
    sides = np.empty(len(sizes), dtype=np.int64)
    first_class = pairs[starts[:-1]] % len(totals)
    for done, group in enumerate(shuffled[np.lexsort((first_class[shuffled], -sizes[shuffled]))]):
        own = slice(starts[group], starts[group + 1])
        classes = pairs[own] % len(totals)
        parts = counts[own] / totals[classes]
        cost = parts @ (filled[classes] + parts[:, None] / 2) / shares
        if len(sizes) - done <= (images == 0).sum():  # No side may stay empty.
            cost[images > 0] = np.inf
        sides[group] = side = np.lexsort((images / shares, cost.round(12)))[0]
        filled[classes, side] += parts
        images[side] += sizes[group]
    return sides[members]


def folded(images: Images, config: DataConfig) -> tuple[Images, Images]:
    return divided(images, held_out(images.labels, None, config))


def with_folds(data: Dataset, config: DataConfig) -> Dataset:
    """Folds divide the training images, and leave a data set's own validation images aside."""
    if not config.folds:
        return data
    train, val = folded(data.train, config)
    return dataclasses.replace(data, train=train, val=val)


def of_files(train: FileImages, val: FileImages | None, config: DataConfig, classes: list[str]) -> Dataset:
    """Without `val`, the validation images are drawn from `train`."""
    identity.identify([train, val] if val else [train], classes, config.leaks == "exclude")
    if val:
        return Dataset(train, val, classes, train.channels)
    if config.holds_nothing_out:
        return Dataset(train, train.subset(torch.zeros(0, dtype=torch.long)), classes, train.channels)
    if config.folds:
        log.info(f"Validating on fold {config.fold} of {config.folds} of the training images.")
    parts = divided(train, held_out(train.labels, train.groups, config))
    return Dataset(*parts, classes, train.channels, pool=Pool(train))

"""Draws the validation images: a share or a fold of each class, with each group on one side."""

import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor

from trainer.config.data import DataConfig
from trainer.data.sources import Dataset, Images, Pool, divided, held_out_share
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

SIDES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def held_out(labels: Tensor, groups: np.ndarray | None, config: DataConfig) -> Tensor:
    """Whether each image is for validation."""
    fraction, seed, by_group = config.hold_out
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    if config.folds:
        if len(firsts) < config.folds:
            raise UserError(
                f"data.folds is {config.folds}, but there are only {len(firsts)} images or groups."
            )
        sides = _dealt(strata_of(labels.numpy()), members, np.full(config.folds, 1 / config.folds), seed)
        return torch.from_numpy(sides == config.fold)
    if by_group:
        sides = _dealt(strata_of(labels.numpy()), members, np.array([1 - fraction, fraction]), seed)
        return torch.from_numpy(sides == 1)
    # Without a group column, a group is an image and its repeats, which count as one image.
    order = firsts.argsort()
    drawn = held_out_share(labels[firsts[order]], fraction, seed)
    return drawn[order.argsort()][members]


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


def drawn(pool: Pool, config: DataConfig) -> tuple[Images, Images]:
    """The training and the validation images."""
    return divided(pool.images, held_out(pool.images.labels, pool.groups, config))


def folded(images: Images, config: DataConfig) -> tuple[Images, Images]:
    return divided(images, held_out(images.labels, None, config))


def with_folds(data: Dataset, config: DataConfig) -> Dataset:
    """Folds divide the training images, and leave a data set's own validation images aside."""
    if not config.folds:
        return data
    train, val = folded(data.train, config)
    return dataclasses.replace(data, train=train, val=val)


def from_pool(pool: Pool, config: DataConfig, classes: list[str], why: str) -> Dataset:
    train, val = drawn(pool, config)
    if config.folds:
        log.info(f"Validating on fold {config.fold} of {config.folds} of the training images.")
    else:
        log.info(f"{why}, so {len(val)} images are held out.")
    return Dataset(train, val, classes, pool.images.channels, pool=pool)

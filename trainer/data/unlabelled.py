"""Finds the unlabelled images that a run may train on: those that are in none of its splits."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from trainer.data import identity
from trainer.data.checking.inspection import inspect
from trainer.data.images import find_images
from trainer.data.sources import FileImages
from trainer.runtime.errors import UserError, first_few, listing

log = logging.getLogger(__name__)

_OWN = "unlabelled"


def require_folder(folder: str, key: str) -> Path:
    if not (folder and (place := Path(folder).expanduser().resolve()).is_dir()):
        raise UserError(f"{key}: there is no folder {folder!r}.")
    return place


def paths_in(folder: str, key: str) -> list[str]:
    """The image files in and below the folder that the user named under `key`."""
    place = require_folder(folder, key)
    unsupported: list[str] = []
    paths = list(find_images(place, unsupported))
    if unsupported:
        names = listing(unsupported)
        log.warning(f"{key}: {len(unsupported)} image(s) are in a format that cannot be read:\n{names}")
    if not paths:
        raise UserError(f"{key}: there are no images in {place}.")
    return paths


def usable(
    paths: list[str], most: int, seed: int, train: FileImages, scored: Mapping[str, FileImages]
) -> FileImages:
    """At most so many of the `paths`, drawn at random and read as `train` is. Their labels mean nothing.

    Copies of a training image are left out, since it has a true label. So is whatever shows the picture of
    an image in the `scored` splits, even resized or saved again.
    """
    labelled = [train, *scored.values()]
    drawn = np.random.RandomState(seed).permutation(len(paths))[: most + sum(map(len, labelled))]
    found = _unlabelled([paths[row] for row in drawn.tolist()], train)
    # Variants are known by their names and labels. With one label for all, the names alone decide.
    others = [_unlabelled(list(map(each.path, range(len(each)))), train) for each in scored.values()]
    identity.identify([found, *others], [_OWN], join_copies=False)
    groups = identity.linked(np.concatenate([identity.marks_of(each) for each in (found, *others)]))
    is_scored = np.isin(groups[: len(found)], groups[len(found) :])
    identity.marks_of(found)[:, identity.PHOTO] = identity.NO_MARK
    is_known = identity.having(identity.marks_of(found), identity.distinct(identity.marks_of(train)))

    rows = np.flatnonzero(~is_scored & ~is_known)[:most]
    looks = inspect({_OWN: found.subset(torch.from_numpy(rows)), **scored}) if len(rows) else inspect({})
    for copies in looks.copies:
        if any(place.split != _OWN for place in copies):
            is_scored[[rows[place.row] for place in copies if place.split == _OWN]] = True
    unreadable = {rows[place.row]: why for place, why in looks.unreadable.items() if place.split == _OWN}

    if is_known.any():
        log.info(f"{is_known.sum()} unlabelled image(s) are training images, and keep their labels.")
    if is_scored.any():
        names = first_few([Path(found.path(row)).name for row in np.flatnonzero(is_scored)[:4].tolist()], 3)
        log.warning(
            f"{is_scored.sum()} unlabelled image(s) show a validation or test image, and are not trained on "
            f"({names})."
        )
    if unreadable:
        log.warning(f"{len(unreadable)} unlabelled image(s) are left out:\n{listing([*unreadable.values()])}")
    return found.subset(torch.from_numpy(rows[~is_scored[rows] & ~np.isin(rows, list(unreadable))]))


def _unlabelled(paths: list[str], like: FileImages) -> FileImages:
    images = FileImages(like.root, paths, torch.zeros(len(paths), dtype=torch.long), like.channels)
    images.reading = like.reading
    return images


def joined(train: FileImages, further: FileImages, labels: torch.Tensor) -> FileImages:
    """The training images, followed by the `further` ones with these `labels`."""
    both = FileImages(
        train.root, [*train.names, *further.names], torch.cat([train.labels, labels]), train.channels
    )
    both.reading = train.reading
    both.marks = np.concatenate([identity.marks_of(train), identity.marks_of(further)])
    both.groups = None if train.groups is None else identity.linked(both.marks)
    return both

"""Warnings about lists that can be read, but may spoil a run's score."""

import itertools
import logging
import unicodedata

import numpy as np

from trainer.data.readers.list_index import ListIndex
from trainer.data.sources import FileImages, Images
from trainer.runtime.errors import first_few

log = logging.getLogger(__name__)


def warn_of_repeats(parts: dict[str, FileImages], files: dict[str, np.ndarray]) -> None:
    """`files` has a number for the file of each image in `parts`."""
    for first, second in itertools.combinations(parts, 2):
        if len(shared := np.intersect1d(files[first], files[second], return_indices=True)[1]):
            log.warning(
                f"{len(shared)} path(s) are in both the {first} and the {second} split, which makes the "
                f"score too high. One is {parts[first].path(int(shared.min()))}"
            )
    for side, images in parts.items():
        _, firsts, members = np.unique(files[side], return_index=True, return_inverse=True)
        if len(repeats := np.flatnonzero(firsts[members] != np.arange(len(members)))):
            differs = images.labels[repeats] != images.labels[firsts[members[repeats]]]
            log.warning(
                f"{len(repeats)} line(s) of the {side} split repeat a path, "
                f"{int(differs.reshape(len(repeats), -1).any(1).sum())} of them with another label. "
                f"One is {images.path(int(repeats[0]))}"
            )


def warn_of_divided_groups(index: ListIndex, rows: dict[str, np.ndarray]) -> None:
    if index.config.columns.group is None:
        return
    if "val" not in rows:
        log.info("data.columns.group has no effect: data.val_list is set.")
    elif len(shared := np.intersect1d(index.groups[rows["train"]], index.groups[rows["val"]])):
        log.warning(f"The split column puts {len(shared)} group(s) in both the train and the val split.")


def warn_of_doubtful_classes(train: Images, names: list[str], source: str) -> None:
    empty = (train.labels.bincount(minlength=len(names)) == 0).nonzero()[:, 0].tolist()
    if empty:
        hint = " Labels count from 0." if empty == [0] else ""
        shown = first_few([names[label] for label in empty], 5)
        log.warning(f"{source} has no image for {len(empty)} of the {len(names)} classes: {shown}.{hint}")
    first_spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and first_spellings.setdefault(plain, name) != name:
            log.warning(f"{source}: {first_spellings[plain]!r} and {name!r} are taken as two classes.")
            return

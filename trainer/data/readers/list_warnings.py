"""Warnings about lists that can be read, but may spoil a run's score."""

import logging

import numpy as np

from trainer.data.sources import FileImages, Images
from trainer.runtime.errors import first_few

log = logging.getLogger(__name__)


def warn_of_repeats(parts: dict[str, FileImages], files: dict[str, np.ndarray]) -> None:
    """`files` has a number for the file of each image in `parts`."""
    for side, images in parts.items():
        _, firsts, members = np.unique(files[side], return_index=True, return_inverse=True)
        if len(repeats := np.flatnonzero(firsts[members] != np.arange(len(members)))):
            differs = images.labels[repeats] != images.labels[firsts[members[repeats]]]
            log.warning(
                f"{len(repeats)} line(s) of the {side} split repeat a path, "
                f"{int(differs.reshape(len(repeats), -1).any(1).sum())} of them with another label. "
                f"One is {images.path(int(repeats[0]))}"
            )


def warn_of_empty_classes(train: Images, names: list[str], source: str) -> None:
    empty = (train.labels.bincount(minlength=len(names)) == 0).nonzero()[:, 0].tolist()
    if empty:
        hint = " If labels count from 1, add data.first_label=1." if empty == [0] else ""
        shown = first_few([names[label] for label in empty], 5)
        log.warning(f"{source} has no image for {len(empty)} of the {len(names)} classes: {shown}.{hint}")

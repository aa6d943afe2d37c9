"""Which images a run trained on and which it held out. It holds hashes, and no name can be read from it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainer.data import identity
from trainer.data.content import mark
from trainer.data.decoding.pixels import Reading
from trainer.data.identity import BYTES, distinct, having, marks_of
from trainer.data.images import read_image
from trainer.data.sources import FileImages, sample_of
from trainer.runtime.errors import UserError

NEW, TRAINED, HELD_OUT = range(3)
_SAMPLES = 16  # images whose looks identify the data after it has been resized or saved again
_LOOK = 8  # the side of the thumbnail that a look is taken from, so that a look has 64 bits
_MOST_CHANGED_BITS = 8
_ANY_IMAGE = Reading(page=0, background=128)  # Looks are taken before a run has decided how to read.


def _no_marks() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass
class SplitRecord:
    """Each field is an array of 64-bit marks. The sets among them are sorted."""

    # Of each image that the weights have seen, also in the runs that they came from.
    trained: np.ndarray = field(default_factory=_no_marks)
    held_out: np.ndarray = field(default_factory=_no_marks)
    # The rest describes a hold-out's own data. An edited file has new content, but keeps its path.
    place: np.ndarray = field(default_factory=_no_marks)  # the mark of its root
    trained_paths: np.ndarray = field(default_factory=_no_marks)
    held_out_paths: np.ndarray = field(default_factory=_no_marks)
    looks: np.ndarray = field(default_factory=_no_marks)  # pairs of a path's mark and its image's look

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(marks.view(np.int64)) for name, marks in vars(self).items()}

    @classmethod
    def load(cls, tensors: dict[str, Tensor]) -> "SplitRecord":
        return cls(**{name: marks.numpy().view(np.uint64) for name, marks in tensors.items()})

    @classmethod
    def of_all(cls, folds: Sequence["SplitRecord"]) -> "SplitRecord":
        """For the ensemble of these folds, which has trained on what any of them has."""
        trained, paths = (
            distinct(*(vars(each)[key] for each in folds)) for key in ("trained", "trained_paths")
        )
        return cls(trained, place=folds[0].place, trained_paths=paths, looks=folds[0].looks)

    @property
    def has_a_hold_out(self) -> bool:
        return bool(len(self.place))

    def extended(self, train: FileImages, val: FileImages, drawn: bool) -> "SplitRecord":
        """After training on `train` too. `drawn` says whether `val` was held out of the training images."""
        known = self if self.is_of(train) else SplitRecord(self.trained, self.held_out)
        known = dataclasses.replace(known, trained=distinct(known.trained, marks_of(train)))
        # What gave a leaked image away may be out of sight when the validation set is opened alone.
        trained = distinct(known.trained, marks_of(val)[known.leaks(val), BYTES])
        record = SplitRecord(trained, distinct(known.held_out, marks_of(val)))
        if drawn:
            paths, val_paths = _path_marks(train), _path_marks(val)
            record.place = np.array([mark(train.root)], np.uint64)
            record.trained_paths = distinct(np.setdiff1d(known.trained_paths, val_paths), paths)
            record.held_out_paths = distinct(known.held_out_paths, val_paths)
            record.looks = _looks(train, paths)
        return record

    def having_seen(self, images: FileImages) -> "SplitRecord":
        return dataclasses.replace(self, trained=distinct(self.trained, marks_of(images)))

    def with_kin_among(self, images: FileImages) -> "SplitRecord":
        """A table may put trained images into groups that the run did not know of."""
        return dataclasses.replace(self, trained=distinct(self.trained, marks_of(images)[self.leaks(images)]))

    def is_of(self, images: FileImages) -> bool:
        """Whether these are the hold-out's data, by their place or their looks. Their paths prove little."""
        if not self.has_a_hold_out or mark(images.root) == int(self.place[0]):
            return self.has_a_hold_out
        looks, paths = dict(self.looks.reshape(-1, 2).tolist()), _path_marks(images)
        rows = np.flatnonzero(having(paths, np.array(sorted(looks), np.uint64)))[:_SAMPLES].tolist()
        changed = [(_look_of(images, row) ^ looks[int(paths[row])]).bit_count() for row in rows]
        return sum(bits <= _MOST_CHANGED_BITS for bits in changed) > len(changed) / 2

    def sides(self, images: FileImages) -> np.ndarray:
        """NEW, TRAINED or HELD_OUT for each image. A new image takes the side of its group."""
        trained, held_out = having(marks_of(images), self.trained), having(marks_of(images), self.held_out)
        sides = np.select([trained, held_out], [TRAINED, HELD_OUT], NEW)
        # The path decides for an edited file, and for copies that an earlier split had on both sides.
        if (unsure := trained == held_out).any() and self.is_of(images):
            paths = _path_marks(images)
            sides[unsure & having(paths, self.held_out_paths)] = HELD_OUT
            sides[unsure & having(paths, self.trained_paths)] = TRAINED
        if images.groups is not None:
            for side in (TRAINED, HELD_OUT):
                sides[(sides == NEW) & np.isin(images.groups, images.groups[sides == side])] = side
        return sides

    def leaks(self, images: FileImages) -> np.ndarray:
        """Whether the weights have seen each image, a copy or a variant of it, or another of its group."""
        marks = marks_of(images)
        seen = having(marks, self.trained)
        if (unknown := ~seen & ~having(marks, self.held_out)).any() and self.is_of(images):
            seen |= unknown & having(_path_marks(images), self.trained_paths)
        if not seen.any():
            return seen
        groups = identity.linked(marks)
        return np.isin(groups, groups[seen])


def _path_marks(images: FileImages) -> np.ndarray:
    """Of the paths below the root. The extension is left out, since converting a file changes it."""
    stems = (name.rpartition(".")[0] or name for name in identity.names_of(images))
    return np.fromiter(map(mark, stems), np.uint64, len(images))


def _looks(images: FileImages, paths: np.ndarray) -> np.ndarray:
    rows = sample_of(len(images), _SAMPLES)
    return np.array([(int(paths[row]), _look_of(images, row)) for row in rows], np.uint64).ravel()


def _look_of(images: FileImages, row: int) -> int:
    """Which pixels of a thumbnail are brighter than their left neighbour. Resizing changes few of them."""
    with contextlib.suppress(UserError):
        image = read_image(
            images.path(row), 1, lambda width, height: min(width, height) / _LOOK**2, _ANY_IMAGE
        )
        small = np.asarray(image.resize((_LOOK + 1, _LOOK)))
        return int.from_bytes(np.packbits(small[:, 1:] > small[:, :-1]).tobytes(), "little")
    return 0

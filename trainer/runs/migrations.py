"""All that is needed to open the runs of earlier releases. No other module knows how those differed.

Format 1 has no checksums. Formats 1 and 2 have no state of users' own parts, and do not record which images
were held out. Format 3 records them by name. A config key that a release lacked takes its default when the
config is parsed.
"""

import contextlib
import copy
import json
import logging
import re
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from trainer.config import transforms
from trainer.config.data import FileData, ListData
from trainer.data import identity
from trainer.data.sources import FileImages, Pool, held_out_share
from trainer.data.split_record import SplitRecord
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

# What a resumable state holds today, for the formats that lack it.
_ADDED_TO_STATE: dict[str, Any] = {
    "steps_per_epoch": None,
    "unreadable": [],
    "evaluation_due": False,
    "images_per_s": 0.0,
    "promote_decided": None,
    "optimizer": None,
    "callbacks": {},
    "symptoms": {},
    "unhealed": {},
    "training_images": None,
    "chose_compile": False,
    "timed": None,
    "tried": [],
}
_ADDED_TO_BEST = {"assessment": None, "images": None}

_FORMER_READING: dict[str, dict[str, Any]] = {
    "folder": {"reader_version": 1, "decoding": "pillow"},
    "list": {"reader_version": 1, "decoding": "pillow"},
    "custom": {"decoding": "pillow"},
}

# What earlier releases gave a run on the user's own images, where the user chose nothing.
FORMER_TRANSFORMS: dict[str, Any] = {
    "train_transforms": (transforms.RandomResizedCrop(scale=(0.5, 1.0)), transforms.Flip()),
    "eval_transforms": (transforms.CenterCrop(fraction=0.875),),
}


def has_checksums(format_version: int) -> bool:
    return format_version >= 2


def current_config(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's config. Where a new key's default would read the data otherwise, it gets the old way."""
    former = _FORMER_READING.get(saved["data"]["name"], {"decoding": "declared"})
    return saved | {"data": former | saved["data"]}


def current_state(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, with every entry that today's format has."""
    state = {"heals": [], **saved}
    if "scaler" in state:
        state = copy.deepcopy(_ADDED_TO_STATE) | state
        state["best"] = state["best"] and _ADDED_TO_BEST | state["best"]
    return state


def is_the_former_recipe(train_transforms: object, eval_transforms: object) -> bool:
    return (train_transforms, eval_transforms) == tuple(FORMER_TRANSFORMS.values())


def have_the_same_classes(saved: list[str], classes: list[str], multilabel: bool) -> bool:
    """A release that ignored a multi-label list's header only numbered its classes."""
    return saved == classes or (multilabel and saved == [str(index) for index in range(len(classes))])


@dataclass
class EarlierSplit:
    """Gives the record of a run on image files. An old run's is made from its files, as they are now."""

    data: FileData
    classes: list[str]
    folder: Path
    keeps_leaks: bool

    def record(self, saved: dict[str, Tensor], present: FileImages) -> SplitRecord:
        """`present` are the images at hand, which may be the run's own at another place."""
        if "trained" in saved:
            return SplitRecord.load(saved)
        if "record" in saved:
            return self._from_names(json.loads(zlib.decompress(saved["record"].numpy().data)), present)
        with contextlib.suppress(UserError):
            own = self.data.build_split(self.classes, "train")
            val = self.data.build_split(self.classes, "val")
            if isinstance(own, Pool) and isinstance(val, FileImages):
                return self._of(own.images, val, drawn=False)
            if isinstance(own, Pool) and (
                own.images.root == present.root or not self._has_the_counts(present)
            ):
                return self._drawn_again(own.images)
        if self._has_the_counts(present):  # Only the counts can tell such a run's moved data from other data.
            return self._drawn_again(present)
        log.warning("This run did not record its images, so it can't be verified that these are new to it.")
        return SplitRecord()

    def _of(self, train: FileImages, val: FileImages, drawn: bool) -> SplitRecord:
        identity.identify([train, val], [*self.classes, ""], join_copies=False)
        return SplitRecord().extended(train, val, drawn)

    def _from_names(self, saved: dict[str, Any], present: FileImages) -> SplitRecord:
        root, label_of = _place_of(saved, present), {name: label for label, name in enumerate(self.classes)}

        def images(names: list[str]) -> FileImages:
            # The labels were not recorded. They only tell variants apart, for which the folder will do.
            labels = [label_of.get(PurePosixPath(name).parent.name, len(self.classes)) for name in names]
            return FileImages(root, names, torch.tensor(labels), present.channels)

        return self._of(images(saved["train"]), images(saved["val"]), saved["drawn"])

    def _drawn_again(self, images: FileImages) -> SplitRecord:
        """For a run that saved only the keys from which its hold-out was drawn."""
        if self._logged_counts() and not self._has_the_counts(images) and not self.keeps_leaks:
            older = [row for row in range(len(images)) if self._is_older_than_the_run(Path(images.path(row)))]
            if not self._has_the_counts(before := images.subset(torch.tensor(older, dtype=torch.long))):
                log.warning(
                    "This run did not record which images it held out, and its data has changed since. "
                    "So each of those images counts as trained on."
                )
                return self._of(images, images.subset(torch.zeros(0, dtype=torch.long)), drawn=True)
            images = before
        elif not (self._has_the_counts(images) and self._is_untouched(images)):
            log.warning(
                "This run did not record which images it held out, so its split is drawn again. That can't "
                "be verified, and is right only if no image has been renamed or exchanged since."
            )
        held_out = held_out_share(images.labels, self.data.val_fraction, self.data.split_seed)
        train, val = (images.subset(rows.nonzero()[:, 0]) for rows in (~held_out, held_out))
        return self._of(train, val, drawn=True)

    def _logged_counts(self) -> set[tuple[int, int]]:
        try:
            text = (self.folder / "train.log").read_text("utf-8")
        except (OSError, UnicodeError):
            return set()
        return {
            (int(train), int(val)) for train, val in re.findall(r"(\d+) training and (\d+) validation", text)
        }

    def _has_the_counts(self, images: FileImages) -> bool:
        """Whether these images divide into as many training and validation images as the run's log says."""
        if not len(images):
            return False
        count = int(held_out_share(images.labels, self.data.val_fraction, self.data.split_seed).sum())
        return self._logged_counts() == {(len(images) - count, count)}

    def _is_untouched(self, images: FileImages) -> bool:
        """Whether the list, or each class folder, is still in its place and older than the run."""
        if isinstance(self.data, ListData):
            sources = {Path(self.data.train_list)}
        else:
            sources = {Path(images.path(index)).parent for index in range(len(images))}
        return images.root == self.data.root and all(map(self._is_older_than_the_run, sources))

    def _is_older_than_the_run(self, path: Path) -> bool:
        try:
            return path.stat().st_mtime <= (self.folder / "config.yaml").stat().st_mtime
        except OSError:
            return False


def _place_of(saved: dict[str, Any], present: FileImages) -> str:
    """The folder that holds a format 3 run's files now, by the checksums that it has of a few of them."""

    def holds_them(root: Path) -> bool:
        alike = []
        for name, checksum in saved["samples"].items():
            with contextlib.suppress(OSError), (root / name).open("rb") as file:
                alike.append(zlib.crc32(file.read(2**20)) == checksum)
        return sum(alike) > len(alike) / 2

    root, first = Path(present.root), Path(present.path(0))
    near = [
        root,
        *(folder for folder in first.parents if folder.is_relative_to(root)),
        root.parent,
        root / "train",
    ]
    return str(next(filter(holds_them, near), saved["root"]))

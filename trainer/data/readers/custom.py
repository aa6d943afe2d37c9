"""A user's own map-style data set of (PIL image, label)."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config.data import CustomData
from trainer.data.images import as_shown, reading_of
from trainer.data.sources import Dataset, Images
from trainer.data.splits import folded
from trainer.runtime.errors import UserError
from trainer.runtime.progress import progress_bar


class CustomImages:
    """Labels are read with their images, since a `targets` list is wrong once a data set is wrapped."""

    def __init__(self, config: CustomData, split: str) -> None:
        self.config, self.split, self.code = config, split, config.code
        self.items = self.code(split=split, **config.arguments())
        if not all(hasattr(self.items, name) for name in ("__len__", "__getitem__")):
            raise self.code.wrong_result(self.items, "a data set with a length and numbered items")
        with self.code.running(f"for split={split}"):
            length, classes = len(self.items), getattr(self.items, "classes", None)
            self.classes = [] if classes is None or isinstance(classes, str) else list(map(str, classes))
        if not self.classes or len(set(self.classes)) < len(self.classes):
            raise self.code.error("must return a data set with .classes, a list of distinct names.")
        if not length:
            raise self.code.error(f"returned no images for split={split}.")
        self._read: dict[int, Tensor] = {}
        self.channels, self.reading = config.channels, reading_of(config)
        self._rows: Sequence[int] = range(length)
        self.image(0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker opens the user's data set anew, since that may not pickle."""
        state = {"reading": self.reading, "_rows": self._rows}
        return *self.code.for_a_worker(CustomImages, self.config, self.split), state

    def __len__(self) -> int:
        return len(self._rows)

    def subset(self, indices: Tensor) -> "CustomImages":
        part = object.__new__(CustomImages)
        rows = [self._rows[index] for index in indices.tolist()]
        vars(part).update(vars(self), _rows=rows, _read={}, labels=self.labels[indices])
        return part

    def as_given(self, index: int) -> Image.Image:
        return self._item(index)[0]

    def image(self, index: int) -> Image.Image:
        image, self._read[index] = self._item(index)
        with self.code.running(f"in {self._place(index)}"):  # Pillow decodes the file only now.
            return as_shown(image, self.channels, self.reading)

    def labels_of(self, indices: list[int]) -> Tensor:
        read, self._read = self._read, {}
        return torch.stack([read[index] if index in read else self._item(index)[1] for index in indices])

    @functools.cached_property
    def labels(self) -> Tensor:
        every = progress_bar(range(len(self)), f"Reading the {self.split} labels")
        return torch.stack([self._item(index)[1] for index in every])

    def _place(self, index: int) -> str:
        return f"item {self._rows[index]} of split={self.split}"

    def _item(self, index: int) -> tuple[Image.Image, Tensor]:
        with self.code.running(f"for {self._place(index)}"):
            item = self.items[self._rows[index]]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise self.code.wrong_result(item, f"(PIL image, label), as {self._place(index)}")
        if not isinstance(item[0], Image.Image):
            raise self.code.wrong_result(item[0], f"a PIL image, in {self._place(index)}")
        try:
            return item[0], self._row(item[1]) if self.config.multilabel else self._index(item[1])
        except (TypeError, ValueError):
            count = len(self.classes)
            expected = f"a class's name or index (0 to {count - 1}). For a row, set data.multilabel=true"
            if self.config.multilabel:
                expected = f"a row of {count} numbers from 0 to 1, as data.multilabel=true asks"
            label = " ".join(repr(item[1]).split())[:80]
            problem = f"gave the label {label} in {self._place(index)}. Expected {expected}."
            raise self.code.error(problem) from None

    def _index(self, label: Any) -> Tensor:
        index = self.classes.index(label) if isinstance(label, str) else operator.index(label)
        if not 0 <= index < len(self.classes):
            raise ValueError
        return torch.tensor(int(index))

    def _row(self, label: Any) -> Tensor:
        row = torch.tensor(np.asarray(label), dtype=torch.float32)
        if row.shape != (len(self.classes),) or not ((row >= 0) & (row <= 1)).all():
            raise ValueError
        return row


def load(config: CustomData) -> Dataset:
    train = CustomImages(config, "train")
    if config.folds:
        return Dataset(*folded(train, config), train.classes, config.channels)
    val = _with_classes(CustomImages(config, "val"), train.classes, "val")
    if config.leaks == "exclude" and _are_the_same(train, val):
        raise UserError(
            f"{config.code.key}: it gives the same images for split=train and split=val, so the score would "
            "be of training images. Make it follow split, or set data.folds. To score them all the same, set "
            "data.leaks=keep."
        )
    return Dataset(train, val, train.classes, config.channels)


def _are_the_same(train: CustomImages, val: CustomImages) -> bool:
    """By their lengths and a few images, since reading them all may take as long as an epoch."""
    rows = {0, len(train) // 2, len(train) - 1}
    alike = (train.as_given(row).tobytes() == val.as_given(row).tobytes() for row in rows)
    return len(train) == len(val) and all(alike)


def load_split(config: CustomData, classes: list[str], split: str) -> Images:
    folding = bool(config.folds) and split == "val"
    images = _with_classes(CustomImages(config, "train" if folding else split), classes, split)
    return folded(images, config)[1] if folding else images


def _with_classes(images: CustomImages, classes: list[str], split: str) -> CustomImages:
    if images.classes != classes:
        pairs = enumerate(zip(classes, images.classes, strict=False))
        moved = (f"class {index} is {new!r}, not {old!r}" for index, (old, new) in pairs if old != new)
        difference = next(moved, f"it has {len(images.classes)}, not {len(classes)}")
        raise UserError(f"{images.code.key}: split={split} needs the classes of training, but {difference}.")
    return images

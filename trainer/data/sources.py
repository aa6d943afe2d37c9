"""Labelled images, in memory or in files."""

import itertools
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config.data import ListData
from trainer.data.images import UNDECIDED, Spare, from_pixels, read_image
from trainer.runtime.errors import UserError


@runtime_checkable
class Images(Protocol):
    """One split. A label is a class's index, or for multi-label data a row with a number for each class."""

    def __len__(self) -> int: ...

    def image(self, index: int) -> Image.Image: ...

    def labels_of(self, indices: list[int]) -> Tensor:
        """The labels of the images that were just read."""

    def subset(self, indices: Tensor) -> "Images": ...

    @property
    def labels(self) -> Tensor:
        """Every image's label. Finding them may take a pass over the images."""


@dataclass
class ArrayImages:
    """uint8 pixels as [image, channel, row, column]."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def labels_of(self, indices: list[int]) -> Tensor:
        return self.labels[indices]

    def image(self, index: int) -> Image.Image:
        return from_pixels(self.pixels[index].permute(1, 2, 0).numpy())

    def subset(self, indices: Tensor) -> "ArrayImages":
        return ArrayImages(self.pixels[indices], self.labels[indices])


class PathBlock:
    """Paths in one block of bytes, which forked workers share where a list would be copied."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._bytes, self._starts = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._bytes += path.encode("utf-8", "surrogateescape")
        self._starts.append(len(self._bytes))

    def extend(self, paths: list[str]) -> None:
        encoded = [path.encode("utf-8", "surrogateescape") for path in paths]
        self._starts.extend(itertools.accumulate(map(len, encoded), initial=self._starts.pop()))
        self._bytes += b"".join(encoded)

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self._starts) - 1))

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._starts[index] : self._starts[index + 1]].decode("utf-8", "surrogateescape")


class CachedCopy(NamedTuple):
    pixels: np.ndarray  # [row, column, channel]
    whole: tuple[int, int]  # the width and height of the source
    final: bool  # whether the pixels are the model's input, with no transform left to apply


class TableLines(NamedTuple):
    """Where each image stands in the table of a split."""

    config: ListData
    split: str
    numbers: np.ndarray


class FileImages:
    reading = UNDECIDED
    # A number for each image. Images that are no independent samples, such as a patient's, share one.
    groups: np.ndarray | None = None
    marks: np.ndarray | None = None  # what each image is known by; see identity.py
    leaked: int = 0  # how many images of this split the model trained on, whether they are left out or not
    lines: TableLines | None = None
    columns: Mapping[str, PathBlock] = MappingProxyType({})  # the table's further cells; see table_columns.py

    def __init__(self, root: str, paths: Iterable[str] | PathBlock, labels: Tensor, channels: int) -> None:
        self.root, self.labels, self.channels = root, labels, channels
        self._paths = paths if isinstance(paths, PathBlock) else PathBlock(paths)

    def __len__(self) -> int:
        return len(self.labels)

    def labels_of(self, indices: list[int]) -> Tensor:
        return self.labels[indices]

    @property
    def names(self) -> PathBlock:
        """The paths below the root."""
        return self._paths

    def path(self, index: int) -> str:
        return os.path.join(self.root, self._paths[index])  # noqa: PTH118

    def image(self, index: int, spare: Spare | None = None) -> Image.Image:
        return read_image(self.path(index), self.channels, spare, self.reading)

    def cached_copy(self, index: int) -> CachedCopy | None:
        """What `data.cache` keeps of the image, or None if there is no cache."""
        return None

    def subset(self, indices: Tensor) -> "FileImages":
        paths = (self._paths[index] for index in indices.numpy())
        part = FileImages(self.root, paths, self.labels[indices], self.channels)
        part.reading = self.reading
        part.groups = None if self.groups is None else self.groups[indices.numpy()]
        part.marks = None if self.marks is None else self.marks[indices.numpy()]
        part.lines = self.lines and self.lines._replace(numbers=self.lines.numbers[indices.numpy()])
        part.columns = {
            name: PathBlock(cells[index] for index in indices.numpy()) for name, cells in self.columns.items()
        }
        return part


@dataclass
class Pool:
    """Images to draw the validation set from."""

    images: FileImages
    flat: bool = False  # class folders that say nothing of a split


@dataclass
class Dataset:
    """Both splits, and the preprocessing that suits them unless the config or the model says otherwise."""

    train: Images
    val: Images
    classes: list[str]
    channels: int
    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pool: Pool | None = None  # what both splits were drawn from, if they were


def sample_of(count: int, most: int) -> list[int]:
    """At most that many distinct indices below `count`, at even steps from the first to the last."""
    return list(np.linspace(0, count - 1, min(count, most)).astype(int).tolist())


def split(images: Images, fraction: float, seed: int) -> tuple[Images, Images]:
    """Hold out a seeded share of each class. A class with two images or more is in both parts."""
    return divided(images, held_out_share(images.labels, fraction, seed))


def held_out_share(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Whether each image is held out. This may never change: runs that saved no split draw it again."""
    order = torch.from_numpy(np.random.RandomState(seed).permutation(len(labels))).long()
    strata = labels[order] if labels.dim() == 1 else torch.zeros_like(order)
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for members in order[strata.argsort(stable=True)].split(strata.bincount().tolist()):
        held_out[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return held_out


def divided(images: Images, held_out: Tensor) -> tuple[Images, Images]:
    if not held_out.any() or held_out.all():
        raise UserError(
            "data: there are too few images or groups to hold some out, where copies count as one image. "
            "Give a validation set, or set data.leaks=keep to let copies fall on both sides."
        )
    return images.subset((~held_out).nonzero()[:, 0]), images.subset(held_out.nonzero()[:, 0])

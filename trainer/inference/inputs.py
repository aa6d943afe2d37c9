"""Takes the images that a user hands over: files, folders, PIL images and arrays."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.data import images as files
from trainer.data.decoding.files import Spare, has_deep_colour
from trainer.data.decoding.pixels import Picture, Reading, samples_of, shown
from trainer.data.sources import FileImages
from trainer.runtime.errors import UserError, first_line, listing

log = logging.getLogger(__name__)

Input = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Inputs = Input | Iterable[Input]


def find_inputs(given: Sequence[str]) -> list[str]:
    """The paths of the given files, and of the images in and below the given folders."""
    paths: list[str] = []
    unsupported: list[str] = []
    for path in (Path(name).expanduser() for name in given):
        if not path.exists():
            raise UserError(f"input: there is no file or folder {path}.")
        paths += files.find_images(path, unsupported) if path.is_dir() else [str(path)]
    if unsupported:
        names = listing(unsupported)
        log.warning(f"{len(unsupported)} image(s) are left out, in a format that cannot be read:\n{names}")
    if not paths:
        raise UserError(f"input: there are no images in {', '.join(given)}.")
    return paths


class GivenImages(FileImages):
    """The files to classify."""

    def __init__(self, paths: Sequence[str], channels: int, reading: Reading) -> None:
        super().__init__("", paths, torch.zeros(len(paths)), channels)
        self.reading = reading

    def image(self, index: int, spare: Spare | None = None) -> Image.Image:
        return files.read_image(self.path(index), self.channels, spare, self.reading, strict=True)


class _InMemory(GivenImages):
    """One image, which has an empty path and is read as its file would be."""

    def __init__(self, item: Any, name: str, channels: int, reading: Reading) -> None:
        super().__init__([""], channels, reading)
        self._picture, self._name = _as_picture(item, reading, name), name

    def image(self, index: int, spare: Spare | None = None) -> Image.Image:
        picture = self._picture
        try:
            if isinstance(picture, Image.Image):
                picture = files.picture_of(picture, self.reading)
        except (OSError, ValueError, AssertionError) as error:  # Pillow decodes the file only now.
            raise UserError(f"{self._name}: cannot read it ({first_line(error)}). Is it closed?") from None
        try:
            return shown(picture, files.mode_for(self.channels), self.reading, strict=True)
        except ValueError as error:
            raise UserError(f"{self._name}: {error}.") from None


def one_by_one(given: Inputs, channels: int, reading: Reading) -> Iterator[GivenImages]:
    """Each image on its own. Read it before you take the next, since a camera may refill the same array."""
    count = 0
    for item in _each(given):
        if isinstance(item, str | os.PathLike):
            for path in find_inputs([os.fspath(item)]):
                yield GivenImages([path], channels, reading)
                count += 1
        else:
            yield _InMemory(item, f"Image {count}", channels, reading)
            count += 1


def _each(given: Any) -> Iterable[Any]:
    if isinstance(given, np.ndarray | Tensor):
        is_list = given.ndim == 4 or (isinstance(given, np.ndarray) and given.dtype.kind in "OU")
        return given if is_list else [given]
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _as_picture(item: Any, reading: Reading, name: str) -> Picture:
    if isinstance(item, Image.Image):
        # Pillow keeps only the upper 8 bits of 16-bit colour, which the run's range may not reach.
        path = getattr(item, "filename", "")
        if (
            reading.intensity_range
            and path
            and Path(path).is_file()
            and not files.unchanged_tiff(item, reading)
        ):
            with contextlib.suppress(OSError), Image.open(path, formats=[str(item.format)]) as stored:
                if has_deep_colour(stored):
                    raise UserError(f"{name}: Pillow drops half of its 16-bit colour. Give the path {path}.")
        return item
    if isinstance(item, Tensor):
        item = (item.permute(1, 2, 0) if item.ndim == 3 else item).numpy(force=True)
    if not isinstance(item, np.ndarray):
        raise UserError(f"{name}: expected a path, a PIL image or an array, got {type(item).__name__}.")
    has_known_bands = item.shape[2:] in ((), (1,), (3,), (4,)) or (item.ndim == 3 and reading.bands)
    if not item.size or item.ndim < 2 or not has_known_bands:
        raise UserError(
            f"{name}: expected an array of [height, width] or [height, width, channels], or a tensor of "
            "[channels, height, width], with 1, 3 (RGB) or 4 (RGBA) channels."
        )
    values = item[..., 0] if item.shape[2:] == (1,) else item
    if values.dtype == np.bool_ and values.ndim == 2:
        return Image.fromarray(values)
    if values.dtype in (np.uint8, np.uint16) or (values.dtype.kind in "iuf" and reading.intensity_range):
        return samples_of(values)
    raise UserError(
        f"{name}: this run has no data.intensity_range to say which {values.dtype} value is white. "
        "Give uint8 pixels from 0 to 255. A batch that is normalised already goes to .module."
    )

"""`data.cache`: decoded, reduced images on disk, a file for each.

A file is put in place whole, and is checked at each read. So any number of processes can share the folder
without locks, and whatever is missing, stale or damaged is simply made again, with the same pixels.
"""

import contextlib
import hashlib
import logging
import math
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Protocol

import numpy as np
import PIL
from PIL import Image

from trainer.data.images import Spare, from_pixels, header
from trainer.data.sources import CachedCopy, FileImages
from trainer.runtime import files, limits
from trainer.runtime.errors import UserError, log_once
from trainer.runtime.progress import progress_bar

log = logging.getLogger(__name__)

_VERSION = 2  # of the files, and of how images are read
# The source's length, two timestamps, width and height. Then the shape of the pixels, and a checksum.
_HEADER = struct.Struct("<qqqIIIIII")
_SAMPLED = 200  # images from which the cache's size is estimated
_LEFT_FREE = 2**31  # bytes, or a tenth of a smaller disk, for the run's checkpoints
_SECONDS_BETWEEN_MEETINGS = 5  # of the ranks, while they fill the cache
_SECONDS_TO_WRITE = 3600  # An older scratch file was left by a process that was killed.


class Reduction(Protocol):
    """What is kept of an image. Its `repr` must name all that the pixels depend on."""

    @property
    def final(self) -> bool:
        """Whether the copy is the model's input, with no transform left to apply."""

    def size(self, width: int, height: int) -> tuple[int, int]: ...

    def __call__(self, path: str) -> tuple[Image.Image, tuple[int, int]]:
        """The copy to keep, and the width and height of its source."""


def _checksum(copy: CachedCopy) -> int:
    return zlib.crc32(copy.pixels.data, zlib.crc32(repr((copy.whole, copy.pixels.shape)).encode()))


class CachedImages(FileImages):
    def __init__(self, images: FileImages, folder: Path, reduction: Reduction) -> None:
        super().__init__(images.root, images.names, images.labels, images.channels)
        self.reduction, self.reading = reduction, images.reading
        self.groups, self.marks, self.leaked = images.groups, images.marks, images.leaked
        self.lines, self.columns = images.lines, dict(images.columns)
        self.folder = folder / _digest(f"{_VERSION} {PIL.__version__} {reduction!r}")[:16]

    def _place(self, index: int) -> Path:
        name = _digest(os.path.abspath(self.path(index)))  # noqa: PTH100
        return self.folder / f"{name[:2]}/{name[2:]}"

    def image(self, index: int, spare: Spare | None = None) -> Image.Image:
        pixels = self.cached_copy(index).pixels
        if spare:
            spare(pixels.shape[1], pixels.shape[0])
        return from_pixels(pixels)

    def cached_copy(self, index: int) -> CachedCopy:
        with contextlib.suppress(OSError, struct.error), self._place(index).open("rb", buffering=0) as file:
            *stamp, across, down, height, width, channels, checksum = _HEADER.unpack(file.read(_HEADER.size))
            is_complete = height * width * channels + _HEADER.size == os.fstat(file.fileno()).st_size
            if is_complete and stamp == self._stamp(index):
                pixels = np.empty((height, width, channels), np.uint8)
                copy = CachedCopy(pixels, (across, down), self.reduction.final)
                if file.readinto(pixels.data) == pixels.size and _checksum(copy) == checksum:
                    return copy
        return self._make(index)[0]

    def _stamp(self, index: int) -> list[int]:
        try:
            status = os.stat(self.path(index))  # noqa: PTH116
        except OSError:  # Reading the image will say what is wrong.
            return [-1] * 3
        # A file that is copied over the image can keep the time of modification, but not that of change.
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def _make(self, index: int) -> tuple[CachedCopy, str | None]:
        """A new copy, and the reason if it could not be written."""
        stamp = self._stamp(index)  # Taken first, so that a change during the read makes the copy stale.
        image, whole = self.reduction(self.path(index))
        copy = CachedCopy(np.atleast_3d(np.array(image)), whole, self.reduction.final)
        start = _HEADER.pack(*stamp, *whole, *copy.pixels.shape, _checksum(copy))
        try:
            if self.room() < copy.pixels.size:
                return copy, f"Cannot write to {self.folder}: the disk is nearly full."
            with files.replacing(self._place(index), cached=True) as scratch:
                scratch.write_bytes(start + copy.pixels.tobytes())
        except (OSError, UserError) as error:
            return copy, str(error)
        return copy, None

    def room(self) -> int:
        """The bytes that the cache may still take."""
        disk = shutil.disk_usage(next(filter(Path.exists, (self.folder, *self.folder.parents))))
        return max(0, disk.free - min(_LEFT_FREE, disk.total // 10))

    def is_kept(self, index: int) -> bool:
        with contextlib.suppress(OSError, struct.error), self._place(index).open("rb", buffering=0) as file:
            return list(_HEADER.unpack(file.read(_HEADER.size))[:3]) == self._stamp(index)
        return False

    def keep(self, index: int) -> str | None:
        """Caches an image, or returns why that fails. An unreadable image is left for the run to report."""
        with contextlib.suppress(UserError):
            return None if self.is_kept(index) else self._make(index)[1]
        return None

    def estimate(self) -> tuple[float, float]:
        """The bytes of all the copies, and of those that are still to be made, from a sample."""
        sample = np.random.default_rng(0).choice(len(self), min(len(self), _SAMPLED), replace=False).tolist()
        sizes = {index: found.size for index in sample if (found := header(self.path(index), self.reading))}
        each = {index: math.prod(self.reduction.size(*size)) * self.channels for index, size in sizes.items()}
        missing = sum(size for index, size in each.items() if not self.is_kept(index))
        return sum(each.values()) * len(self) / len(sample), missing * len(self) / len(sample)


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()


def fill(sets: list[CachedImages], shown: bool = True, any_rank: Callable[[bool], bool] = bool) -> None:
    """Logs the cache's size, and makes the copies that it lacks. The ranks of a machine share the work."""
    total, missing = np.sum([images.estimate() for images in sets], axis=0)
    folder, room = sets[0].folder.parent, sets[0].room()
    log.info(
        f"data.cache: about {_size(total)} in {folder}, of which {_size(missing)} is still to be written."
    )
    if missing > room:
        log.warning(f"data.cache: that disk has room for only {_size(room)}. The rest is decoded each time.")
    for images in sets:
        _remove_leftovers(images.folder)
    ranks, own = limits.local_ranks(), int(os.environ.get("LOCAL_RANK", "0"))
    jobs = [(images, range(own, len(images), ranks)) for images in sets]
    count, busy = sum(len(indices) for _, indices in jobs), True
    bar = progress_bar(None, "caching", count, unit="image", shown=shown)
    with bar, ThreadPool(limits.cores_per_rank()) as pool:  # Pillow releases the interpreter's lock.
        outcomes = (each for images, indices in jobs for each in pool.imap_unordered(images.keep, indices))
        # The ranks meet often, since one may have hours of work and another none.
        while any_rank(busy):
            until = time.monotonic() + _SECONDS_BETWEEN_MEETINGS
            while busy and time.monotonic() < until:
                problem = next(outcomes, "")
                busy = problem is None
                bar.update(busy)
                if problem:
                    log_once(f"data.cache: {problem} The rest is decoded each time.")


def _remove_leftovers(folder: Path) -> None:
    for path in folder.glob(f"*/{files.SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _SECONDS_TO_WRITE:
                path.unlink()


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

"""Reads every image once, and keeps about a kilobyte of each until its copies are found."""

import collections
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data import images as files
from trainer.data.checking import duplicates
from trainer.data.decoding.files import depth_of
from trainer.data.sources import FileImages, Images
from trainer.runtime import limits
from trainer.runtime.errors import UserError
from trainer.runtime.progress import progress_bar

_AT_ONCE = 256  # images that the threads are given at a time


class Place(NamedTuple):
    split: str
    row: int


class _Seen(NamedTuple):
    size: tuple[int, int]
    depth: str
    pages: int
    digest: bytes
    fingerprint: duplicates.Fingerprint


@dataclass
class Inspection:
    """`places` are the images that could be read. `copies` are the sets that show one picture."""

    places: list[Place] = field(default_factory=list)
    copies: list[list[Place]] = field(default_factory=list)
    exact_copies: list[list[Place]] = field(default_factory=list)  # the sets whose pixels are equal
    sizes: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)
    depths: collections.Counter[str] = field(default_factory=collections.Counter)
    unreadable: dict[Place, str] = field(default_factory=dict)
    paged: list[Place] = field(default_factory=list)


def inspect(splits: Mapping[str, Images]) -> Inspection:
    total = sum(map(len, splits.values()))
    found, fingerprints, digests = Inspection(), duplicates.Fingerprints(total), []
    for place, seen in progress_bar(_looks(splits), "reading", total, unit="image"):
        if isinstance(seen, str):
            found.unreadable[place] = seen
            continue
        found.places.append(place)
        found.sizes[seen.size] += 1
        found.depths[seen.depth] += 1
        if seen.pages > 1:
            found.paged.append(place)
        digests.append(seen.digest)
        fingerprints.append(seen.fingerprint)
    for rows in fingerprints.groups(digests):
        found.copies.append([found.places[row] for row in rows])
        if len({digests[row] for row in rows}) == 1:
            found.exact_copies.append(found.copies[-1])
    return found


def _looks(splits: Mapping[str, Images]) -> Iterator[tuple[Place, _Seen | str]]:
    for split, images in splits.items():
        # Pillow releases the interpreter's lock, but a user's own data set may not expect threads.
        with ThreadPool(limits.cores() if isinstance(images, FileImages) else 1) as pool:
            for start in range(0, len(images), _AT_ONCE):
                rows = range(start, min(start + _AT_ONCE, len(images)))
                looks = pool.starmap(_look, ((images, row) for row in rows))
                yield from zip((Place(split, row) for row in rows), looks, strict=True)


def _look(images: Images, row: int) -> _Seen | str:
    """The image's size, depth and hashes, or the reason why it cannot be read."""
    if not isinstance(images, FileImages):
        image = images.image(row)
        return _Seen(
            image.size, depth_of(image), 1, _digest(image, image.size), duplicates.fingerprint(image)
        )
    sizes = []

    def spare(width: int, height: int) -> float:
        sizes.append((width, height))
        return min(width, height) / duplicates.LEAST_SIDE

    try:
        image = files.read_image(images.path(row), 3, spare, images.reading)
    except UserError as error:
        return str(error)
    stored = files.header(images.path(row), images.reading)
    depth, pages = (stored.depth, stored.pages) if stored else (depth_of(image), 1)
    return _Seen(sizes[0], depth, pages, _digest(image, sizes[0]), duplicates.fingerprint(image, sizes[0]))


def _digest(image: Image.Image, size: tuple[int, int]) -> bytes:
    return hashlib.blake2b(np.array(size).tobytes() + image.tobytes(), digest_size=16).digest()

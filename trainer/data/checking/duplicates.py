"""Finds images that show the same picture, at a cost that grows in step with their number.

A perceptual hash proposes pairs, and a comparison of thumbnails decides.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image
from scipy import sparse
from scipy.sparse.csgraph import connected_components

LEAST_SIDE = 128  # pixels that a large JPEG is decoded to
_SIDE = 32  # of a thumbnail
_HASH_SIDE = 8
_PAIRS_AT_ONCE = 512
_ROUNDS = 24  # of sorting the hashes
_NEIGHBOURS = 4  # that each hash is paired with in a round
_MOST_BITS = 10  # in which the hashes of a pair may differ
# The largest difference between two thumbnails, as a share of their contrast: overall, and in any one part.
# Resizing changes more than saving does, and a set of one size may show many parts that are nearly alike.
_MOST_IF_RESIZED = (0.11, 0.16)
_MOST_AT_ONE_SIZE = (0.07, 0.09)
_PART = 4  # the side of a part, in a thumbnail's pixels
_LEAST_CONTRAST = 4.0  # in levels of 255; flatter thumbnails all look alike
_MOST_TINT = 6  # the largest difference in the colour of a quarter, in levels of 255
_BITS_SET = np.array([bin(value).count("1") for value in range(256)], dtype=np.uint8)


class Fingerprint(NamedTuple):
    bits: np.ndarray
    thumbnail: np.ndarray  # grey
    colours: np.ndarray  # of its quarters
    size: tuple[int, int]


def fingerprint(image: Image.Image, size: tuple[int, int] | None = None) -> Fingerprint:
    """`size` is that of the file, if the image was decoded to a smaller one."""
    small = image.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    grey = small.convert("L")
    bits = np.packbits(imagehash.phash(grey, _HASH_SIDE).hash)
    colours = np.asarray(small.reduce(_SIDE // 2)).ravel()
    return Fingerprint(bits, np.asarray(grey), colours, size or image.size)


class Fingerprints:
    def __init__(self, most: int) -> None:
        self.bits = np.zeros((most, _HASH_SIDE**2 // 8), np.uint8)
        self.thumbnails = np.zeros((most, _SIDE, _SIDE), np.uint8)
        self.colours = np.zeros((most, 12), np.uint8)
        self.sizes, self.count = np.zeros((most, 2), np.int32), 0

    def append(self, one: Fingerprint) -> None:
        row = self.count
        self.bits[row], self.thumbnails[row], self.colours[row], self.sizes[row] = one
        self.count += 1

    def groups(self, digests: Sequence[bytes]) -> list[list[int]]:
        """The sets of two or more images that are alike. Equal `digests` are exact copies."""
        first: dict[bytes, int] = {}
        originals = np.array([first.setdefault(digest, row) for row, digest in enumerate(digests)], np.int64)
        proposed = self._proposed(np.unique(originals))
        alike = [pairs[:, self._alike(*pairs)] for pairs in proposed if pairs.size]
        ends = np.hstack([np.stack([np.arange(self.count), originals]), *alike])
        links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(self.count, self.count))
        labels = connected_components(links, directed=False)[1]
        members: dict[int, list[int]] = {}
        for row in np.flatnonzero(np.bincount(labels)[labels] > 1).tolist():
            members.setdefault(labels[row], []).append(row)
        return list(members.values())

    def _proposed(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Pairs of rows with near hashes. Each round shuffles the bits, sorts, and pairs the neighbours."""
        bits, generator = np.unpackbits(self.bits[rows], axis=1), np.random.RandomState(0)
        for _ in range(_ROUNDS):
            keys = np.ascontiguousarray(np.packbits(bits[:, generator.permutation(bits.shape[1])], axis=1))
            # Many images may share a hash, so those are sorted by their brightness in one place.
            top, left = generator.randint(_SIDE - 8, size=2)
            brightness = self.thumbnails[rows, top : top + 8, left : left + 8].sum((1, 2))
            order = rows[np.lexsort((brightness, keys.view(">u8")[:, 0]))]
            for gap in range(1, _NEIGHBOURS + 1):
                ones, others = np.sort([order[:-gap], order[gap:]], axis=0)
                near = _BITS_SET[self.bits[ones] ^ self.bits[others]].sum(1) <= _MOST_BITS
                pairs = np.stack([ones[near], others[near]])
                yield from np.array_split(pairs, 1 + pairs.shape[1] // _PAIRS_AT_ONCE, axis=1)

    def _alike(self, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        first, second = (self.thumbnails[rows].astype(np.float32) for rows in (ones, others))
        contrast = np.minimum(first.std((1, 2)), second.std((1, 2)))
        difference, resized = first - second, (self.sizes[ones] != self.sizes[others]).any(1)
        # A small image has less detail than a thumbnail, so the pair is compared at the detail that it has.
        side = np.minimum(self.sizes[ones], self.sizes[others]).min(1)
        coarseness = np.select([side >= 112, side >= 56, side >= 24], [1, 2, 4], 8)
        coarseness = coarseness.clip(max=np.where(resized, 8, 2))
        overall, local = np.zeros((2, len(ones)))
        for factor in np.unique(coarseness):
            some = difference[coarseness == factor]
            overall[coarseness == factor] = np.sqrt(np.square(_pooled(some, factor)).mean((1, 2)))
            local[coarseness == factor] = np.abs(_pooled(some, max(_PART, 2 * factor))).max((1, 2))
        most = np.where(resized[:, None], _MOST_IF_RESIZED, _MOST_AT_ONE_SIZE) * contrast[:, None]
        tint = np.abs(self.colours[ones].astype(np.int16) - self.colours[others]).max(1)
        similar = (overall <= most[:, 0]) & (local <= most[:, 1])
        return similar & (tint <= _MOST_TINT) & (contrast >= _LEAST_CONTRAST)


def _pooled(images: np.ndarray, factor: int) -> np.ndarray:
    return images.reshape(-1, _SIDE // factor, factor, _SIDE // factor, factor).mean((2, 4))

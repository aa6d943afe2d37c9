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
_SIDE, _HASH_SIDE = 32, 8
_ROUNDS, _NEIGHBOURS, _MOST_BITS = 24, 4, 10
# The largest difference between two thumbnails, as a share of their contrast: overall, and in any one part.
_MOST_OVERALL, _MOST_LOCAL, _PART = 0.1, 0.15, 4
_LEAST_CONTRAST, _MOST_TINT = 4.0, 6  # in levels of 255
_BITS_SET = np.array([bin(value).count("1") for value in range(256)], dtype=np.uint8)


class Fingerprint(NamedTuple):
    bits: np.ndarray
    thumbnail: np.ndarray  # grey
    colours: np.ndarray  # of its quarters


def fingerprint(image: Image.Image) -> Fingerprint:
    small = image.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    grey = small.convert("L")
    bits = np.packbits(imagehash.phash(grey, _HASH_SIDE).hash)
    return Fingerprint(bits, np.asarray(grey), np.asarray(small.reduce(_SIDE // 2)).ravel())


class Fingerprints:
    def __init__(self, most: int) -> None:
        self.bits = np.zeros((most, _HASH_SIDE**2 // 8), np.uint8)
        self.thumbnails, self.colours = (
            np.zeros((most, _SIDE, _SIDE), np.uint8),
            np.zeros((most, 12), np.uint8),
        )
        self.count = 0

    def append(self, one: Fingerprint) -> None:
        self.bits[self.count], self.thumbnails[self.count], self.colours[self.count] = one
        self.count += 1

    def groups(self, digests: Sequence[bytes]) -> list[list[int]]:
        """The sets of two or more images that are alike. Equal `digests` are exact copies."""
        first: dict[bytes, int] = {}
        originals = np.array(
            [first.setdefault(digest, row) for row, digest in enumerate(digests)], dtype=np.int64
        )
        proposed = np.unique(np.concatenate([np.empty(0, np.int64), *self._proposed(np.unique(originals))]))
        pairs = np.stack(np.divmod(proposed, max(1, self.count)))
        alike = [
            part[:, self._alike(*part)] for part in np.array_split(pairs, 1 + pairs.shape[1] // 4096, axis=1)
        ]
        ends = np.hstack([np.stack([np.arange(self.count), originals]), *alike])
        links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(self.count, self.count))
        labels = connected_components(links, directed=False)[1]
        members: dict[int, list[int]] = {}
        for row in np.flatnonzero(np.bincount(labels)[labels] > 1).tolist():
            members.setdefault(labels[row], []).append(row)
        return list(members.values())

    def _proposed(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Sorted by their bits, near hashes are often neighbours. Each round shuffles the bits anew."""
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
                yield ones[near] * self.count + others[near]

    def _alike(self, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        first, second = (self.thumbnails[rows].astype(np.float32) for rows in (ones, others))
        contrast = np.minimum(first.std((1, 2)), second.std((1, 2)))
        parts = (first - second).reshape(-1, _SIDE // _PART, _PART, _SIDE // _PART, _PART)
        local = np.abs(parts.mean((2, 4))).max((1, 2))
        overall = np.sqrt(np.square(parts).mean((1, 2, 3, 4)))
        tint = np.abs(self.colours[ones].astype(np.int16) - self.colours[others]).max(1)
        similar = (overall <= _MOST_OVERALL * contrast) & (local <= _MOST_LOCAL * contrast)
        return similar & (tint <= _MOST_TINT) & (contrast >= _LEAST_CONTRAST)

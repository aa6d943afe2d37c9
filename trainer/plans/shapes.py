"""The sizes at which a set's images are worth trying."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from trainer.data.sources import Images, sample_of
from trainer.runtime.errors import UserError

# The side of a square with as many pixels. Each has about twice the pixels of the one before.
SIDES = (56, 80, 112, 160, 224, 320, 448)
_FIRST_SIDE = 160
USUAL_SIDE = 224  # Pretrained networks gain from larger images up to here, even without further detail.
_SAMPLED = 24
_LONG = 1.5  # the ratio of the sides from which images are not squeezed into a square
_LONGEST = 8
_MIXED = 2.5  # how far the ratios of the sides must differ for a letterbox to be worth a try


def _sampled_sizes(images: Images) -> np.ndarray:
    """The width and the height of a few of the images."""
    sizes = []
    for index in sample_of(len(images), _SAMPLED):
        with contextlib.suppress(UserError):  # The first pass reports a file that cannot be read.
            sizes.append(images.image(index).size)
    return np.array(sizes or [(1, 1)], float)


def typical_size(images: Images) -> tuple[int, int]:
    """The height and the width of an image with a median number of pixels."""
    sizes = _sampled_sizes(images)
    width, height = sizes[sizes.prod(1).argsort()[len(sizes) // 2]]
    return int(height), int(width)


class Shapes(NamedTuple):
    ratio: float  # of width to height, for the model's input
    side: float  # of a square with the pixels of a typical image
    are_mixed: bool

    @classmethod
    def of(cls, images: Images) -> "Shapes":
        widths, heights = _sampled_sizes(images).T
        lowest, low, middle, high, highest = np.quantile(widths / heights, [0.1, 0.25, 0.5, 0.75, 0.9])
        are_long = low >= _LONG or high <= 1 / _LONG
        ratio = float(np.clip(middle, 1 / _LONGEST, _LONGEST)) if are_long else 1.0
        return cls(ratio, float(np.median(np.sqrt(widths * heights))), bool(highest > _MIXED * lowest))

    @property
    def first_side(self) -> int:
        return min(_FIRST_SIDE, next((side for side in SIDES if side >= 3 * self.side), SIDES[-1]))

    def larger(self, side: int) -> int | None:
        most = max(USUAL_SIDE, 1.25 * self.side)
        return next((each for each in SIDES if side < each <= most), None)

    def size(self, side: int, multiple: int) -> tuple[int, int]:
        """The height and the width, in whole multiples."""
        height, width = (max(1, round(side * math.sqrt(self.ratio) ** way / multiple)) for way in (-1, 1))
        return height * multiple, width * multiple

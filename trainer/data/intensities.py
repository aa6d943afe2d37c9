"""Chooses one black and one white for all of a data set's images that are deeper than 8 bits."""

import itertools
import logging
from typing import Any, NamedTuple

import numpy as np

from trainer.data.decoding.pixels import COUNTS, FEWEST_LEVELS, WHITE, Range
from trainer.runtime import shell
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_VALUES_KEPT = 4096  # of each image
_MOST_MARKERS = 3  # values at each end that may stand for "no data" or a dead pixel
_MARKER_GAP = 8  # A marker lies further from all other values than this many times their span.
_LEAST_SHARE = 1 / 8  # of a range, that the usual values should fill


class Values(NamedTuple):
    """What is kept of one deep image."""

    sample: np.ndarray
    ends: np.ndarray  # the lowest and highest distinct values
    patches: Range  # the lowest and highest values that a patch of 2 x 2 reaches, which a hot pixel does not
    whole: bool


def values_of(bands: np.ndarray, whole: bool) -> Values | None:
    """`bands` are [row, column, band]. The result is None if none of their values is a finite number."""
    finite = bands[np.isfinite(bands)] if bands.dtype.kind == "f" else bands.ravel()
    if not finite.size:
        return None
    ordered = np.sort(finite)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    ends = np.append(distinct[: _MOST_MARKERS + 1], distinct[-_MOST_MARKERS - 1 :]).astype(np.float64)
    sample = ordered[np.linspace(0, len(ordered) - 1, _VALUES_KEPT).astype(int)].astype(np.float64)
    patches = ends[0], ends[-1]
    if min(bands.shape[:2]) > 1:
        rows = np.fmax(bands[1:], bands[:-1]), np.fmin(bands[1:], bands[:-1])
        patches = (
            np.fmin.reduce(np.fmax(rows[0][:, 1:], rows[0][:, :-1]), axis=None),
            np.fmax.reduce(np.fmin(rows[1][:, 1:], rows[1][:, :-1]), axis=None),
        )
    return Values(sample, ends, patches, whole)


def range_of(images: list[Values]) -> Range:
    """The widest plain range under which the images keep their contrast."""
    _require_one_scale(images)
    distinct = np.unique(np.concatenate([each for image in images for each in (image.sample, image.ends)]))
    lowest, highest = _without_markers(distinct)
    kept = (image.sample[(image.sample >= lowest) & (image.sample <= highest)] for image in images)
    usual = _of_most([np.percentile(each, [1, 99]) for each in kept if each.size] or [(lowest, highest)])
    span = usual[1] - usual[0]

    black, white = min(0.0, lowest), highest
    if black == 0 and all(image.whole for image in images):
        # Whole numbers are taken to fill their bits, so 12-bit data ends at 4095.
        white = float(2 ** max(8, int(white).bit_length()) - 1)
    if 0 < (span or highest - lowest) < (white - black) * _LEAST_SHARE:
        black, white = lowest, highest
    if 0 < span < (white - black) * _LEAST_SHARE:
        low, high = _of_most([np.clip(image.patches, lowest, highest) for image in images])
        # The margin keeps rarer values apart from the usual ones.
        black, white = max(lowest, min(low, usual[0]) - span), min(highest, max(high, usual[1]) + span)
    if 0 < span < (white - black) * FEWEST_LEVELS / WHITE:
        raise UserError(
            f"data.intensity_range: nearly all values of the deep images lie from {usual[0]:g} to "
            f"{usual[1]:g}, but patches reach from {black:g} to {white:g}, and 8 bits cannot show both. "
            f"To see the patches, add {override((black, white))}. To see the rest, add {override(usual)}"
        )
    if white == highest < distinct[-1]:  # A marker may be a saturated spot, which must stand out.
        white += (white - black) * _LEAST_SHARE
    white = white if white > black else black + 1
    log.info(
        f"Images deeper than 8 bits are read with data.intensity_range=[{black:g},{white:g}]. "
        f"Their values run from {distinct[0]:g} to {distinct[-1]:g}."
    )
    return float(black), float(white)


def _require_one_scale(images: list[Values]) -> None:
    fractions = sum(not image.whole and 0 <= image.ends[0] < image.ends[-1] <= 1 for image in images)
    counts = sum(image.whole and np.median(image.sample) >= COUNTS for image in images)
    if fractions and counts:
        raise UserError(
            f"data.intensity_range: {fractions} of the deep images hold fractions from 0 to 1, and {counts} "
            "hold large whole numbers. One range would leave either kind blank. Save them on one scale."
        )


def _without_markers(distinct: np.ndarray) -> Range:
    """The lowest and highest of the sorted values, but for a few far from the rest, such as -9999."""
    cuts = itertools.product(range(_MOST_MARKERS + 1), repeat=2)
    for below, above in sorted(cuts, key=sum, reverse=True):
        # Among a handful of values, such as the labels of a mask, only a negative one can be told apart.
        if len(distinct) - below - above < (2 if not above and distinct[0] < 0 else 2 * _MARKER_GAP):
            continue
        low, high = float(distinct[below]), float(distinct[-1 - above])
        gaps = [low - distinct[below - 1]] if below else []
        gaps += [distinct[-above] - high] if above else []
        if all(gap / _MARKER_GAP > high - low for gap in gaps):
            return low, high
    return float(distinct[0]), float(distinct[-1])


def _of_most(ranges: list[Any]) -> Range:
    """The range that holds those of all but a few odd images."""
    lows, highs = np.array(ranges, np.float64).T
    return float(np.percentile(lows, 5, method="higher")), float(np.percentile(highs, 95, method="lower"))


def override(value: object, key: str = "intensity_range") -> str:
    """The argument to paste for a key of the reading. A narrow range far from 0 needs many digits."""
    text = f"[{','.join(f'{each:.10g}' for each in value)}]" if isinstance(value, tuple) else value
    return shell.quote(f"data.{key}={text}")

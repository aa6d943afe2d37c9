"""Turns decoded values into an opaque picture of 8 bits."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Range = tuple[float, float]  # the values that are black and white, in an image deeper than 8 bits

WHITE = 255
FEWEST_LEVELS = 4  # Pixels that span fewer grey levels, of 256, are blank.
_FRACTIONS = 4  # Values from 0 to 1 stay below this size, also when they are normalised.
COUNTS = 64  # A sensor's counts reach at least this size.


class Reading(NamedTuple):
    """All that a run decides about reading images. Each field is the `data` key of the same name."""

    intensity_range: Range | None = None
    page: int | None = None
    bands: tuple[int, ...] | None = None
    background: int | None = None
    decoding: Literal["declared", "pillow"] | None = None

    @property
    def follows_tags(self) -> bool:
        return self.decoding != "pillow"


class Samples(NamedTuple):
    """Values that a PIL image cannot hold or explain, with what their file says of them."""

    values: np.ndarray  # upright, as [row, column, band]
    colours: int  # The first band is grey, or the first three are red, green and blue.
    alpha: int | None = None  # the band that is marked as opacity
    premultiplied: bool = False
    alpha_is_doubtful: bool = False  # Programs mark a TIFF's fourth band as alpha, whatever it holds.
    inverted: bool = False  # The lowest value is white.
    no_data: float | None = None
    full_scale: Range | None = None  # black and white for a run without a range

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def opaque(self) -> int:
        return 1 if self.values.dtype.kind == "f" else min(65535, np.iinfo(self.values.dtype).max)

    def opacity(self) -> np.ndarray:
        """The alpha band, from 0 to 1."""
        return self.values[..., self.alpha] / self.opaque

    def alpha_is_a_band(self) -> bool:
        """Whether alpha holds a measurement such as infrared: nothing is opaque, and little is clear."""
        if self.alpha is None or not self.alpha_is_doubtful:
            return False
        opacity, colours = self.opacity(), self.values[..., : self.colours]
        is_ink = not colours.any() or (colours == self.opaque).all()  # Then alpha is all that is drawn.
        return not (is_ink or (opacity == 1).any() or (opacity == 0).mean() >= 0.5)

    def chosen(self, bands: tuple[int, ...] | None) -> np.ndarray:
        """The one or three bands that make the picture, with NaN where there is no data."""
        count = self.values.shape[2]
        if bands is None and self.colours == 1 and count > 1 + (self.alpha is not None):
            raise ValueError(
                f"it has {count} bands and names no colours. Say which to read, counted from 0, as in "
                f"data.bands={'[0,1,2]' if count > 2 else '[0]'}"
            )
        if bands and 1 < count <= max(bands):
            raise ValueError(f"data.bands names band {max(bands)}, counted from 0, but it has {count}")
        values = self.values[..., list(bands)] if bands and count > 1 else self.values[..., : self.colours]
        if self.no_data is None:
            return values
        with np.errstate(over="ignore"):
            is_missing = values == self.no_data
        # In 8 bits, one band often reaches 0 or 255 where the pixel is sound.
        return np.where(is_missing if self.is_deep else is_missing.all(2, keepdims=True), np.nan, values)


Picture = Image.Image | Samples


def samples_of(values: np.ndarray) -> Samples:
    """For an array of grey or RGB, with or without alpha."""
    values = np.atleast_3d(values)
    count = values.shape[2]
    return Samples(values, 1 if count < 3 else 3, count - 1 if count in (2, 4) else None)


def shown(picture: Picture, mode: str, reading: Reading, strict: bool = False) -> Image.Image:
    """The picture in the `mode` L or RGB. With `strict`, one that `reading` would spoil is a ValueError."""
    image = in_8_bits(picture, reading, strict)
    if image.has_transparency_data:
        level = WHITE if reading.background is None else reading.background
        if strict and reading.follows_tags and vanishes(image, mode, level):
            raise ValueError(f"all that it shows has the grey of the run's data.background, {level}")
        image = on_background(image, level)
    return image if image.mode == mode else image.convert(mode)


def on_background(image: Image.Image, level: int) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image.convert("RGBA"))


def vanishes(image: Image.Image, mode: str, level: int) -> bool:
    """Whether something is drawn on transparency, and none of it shows on a background of this grey."""
    opacity, seen = np.asarray(image.convert("RGBA"))[..., 3], on_background(image, level).convert(mode)
    return bool(np.ptp(opacity) > WHITE // 2 and np.ptp(np.asarray(seen)) < FEWEST_LEVELS)


def in_8_bits(picture: Picture, reading: Reading, strict: bool = False) -> Image.Image:
    """The picture with its transparency still in it."""
    if isinstance(picture, Image.Image):
        is_deep = picture.mode[0] in "IF"  # Pillow would clip such values instead of scaling them.
        if not (is_deep or (reading.bands and picture.mode in ("LA", "RGB", "RGBA"))):
            return picture
        picture = samples_of(np.asarray(picture))
    levels = picture.chosen(reading.bands)
    if strict and picture.is_deep and reading.intensity_range:
        require_same_scale(levels, reading.intensity_range)
    is_transparent = picture.alpha is not None and not reading.bands
    if is_transparent and reading.follows_tags and reading.background is None:
        is_transparent = not picture.alpha_is_a_band()
    if is_transparent and picture.premultiplied:
        levels = levels / np.maximum(picture.opacity(), 1e-6)[..., None]
    if levels.dtype != np.uint8 or picture.inverted:
        black, white = _range_for(picture, levels, reading) if picture.is_deep else (0, WHITE)
        levels = _scaled(levels, *((white, black) if picture.inverted else (black, white)))
    if is_transparent:
        levels = np.dstack([levels, _scaled(picture.opacity(), 0, 1)])
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _range_for(samples: Samples, values: np.ndarray, reading: Reading) -> Range:
    if stated := reading.intensity_range or samples.full_scale:
        return stated
    if samples.values.dtype.kind != "f":
        return 0, 65535
    highest = np.nan_to_num(values).max()
    return 0, next((white for white in (1, 255) if highest <= white), 65535)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    with np.errstate(over="ignore"):  # The largest float is a common mark for "no data".
        levels = (np.nan_to_num(values.astype(np.float32), nan=black) - black) / ((white - black) / WHITE)
    return levels.clip(0, WHITE).round().astype(np.uint8)


def require_same_scale(values: np.ndarray, intensities: Range) -> None:
    """Raises a ValueError for fractions where a run read counts, and for counts where it read fractions.

    A dark frame and a saturated one are pictures like any other, so only these two mix-ups are refused.
    """
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.size:
        return
    lowest, highest = float(finite.min()), float(finite.max())
    reach, expected = max(-lowest, highest), max(map(abs, intensities))
    if expected >= COUNTS and values.dtype.kind == "f" and reach < _FRACTIONS:
        differs = 0 < reach <= 1 or bool((finite % 1).any())
    else:
        differs = expected < _FRACTIONS and highest >= COUNTS and not (finite % 1).any()
    if differs:
        raise ValueError(
            f"its values run from {lowest:g} to {highest:g}, but the run's intensity_range is "
            f"[{intensities[0]:g}, {intensities[1]:g}], so it needs values on that scale"
        )

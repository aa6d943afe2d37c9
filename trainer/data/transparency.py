"""Chooses one background for all of a data set's transparent images, on which their marks show."""

import logging
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data.decoding.pixels import WHITE, vanishes
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_BACKGROUNDS = (WHITE, 0, 128, 192, 64)  # grey levels, in the order of preference
_NEAR = 32  # A colour within this many grey levels of the background is hard to see.
_MOST_HIDDEN = 0.25  # the share of an image's marks that may be so
_MOST_BLANK = 0.1  # the share of the transparent images that a background may leave blank


class Marks(NamedTuple):
    """What is kept of one transparent image."""

    hidden_on: set[int]  # the backgrounds that hide much of it
    is_blank: bool  # on the background that was given


def marks_of(image: Image.Image, mode: str, given: int | None) -> Marks | None:
    """None for an image that is opaque all over."""
    if not image.has_transparency_data:
        return None
    image = image.convert("RGBA")
    opacity = np.asarray(image.getchannel("A"))
    if opacity.min() == WHITE:
        return None
    colours = np.atleast_3d(np.asarray(image.convert(mode)))
    darkest, lightest = (each.reduce(list(np.moveaxis(colours, 2, 0))) for each in (np.minimum, np.maximum))
    most = _MOST_HIDDEN * opacity.sum()
    hidden_on = {
        level
        for level in _BACKGROUNDS
        if opacity[(darkest >= max(0, level - _NEAR)) & (lightest <= min(WHITE, level + _NEAR))].sum() > most
    }
    return Marks(hidden_on, given is not None and vanishes(image, mode, given))


def background_for(images: list[Marks], given: int | None) -> int:
    """The `given` grey level if it keeps the marks, or else the one that hides the fewest."""
    best = min(_BACKGROUNDS, key=lambda level: sum(level in image.hidden_on for image in images))
    if given is None:
        log.info(f"Transparent pixels are read with data.background={best}, where 0 is black and 255 white.")
        return best
    if best != given and (blank := sum(image.is_blank for image in images)) > _MOST_BLANK * len(images):
        raise UserError(
            f"data.background: on the grey level {given}, {blank} of {len(images)} transparent images are "
            f"blank, since their marks have that colour. Add data.background={best}"
        )
    return given

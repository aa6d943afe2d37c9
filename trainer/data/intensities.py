"""Chooses one black and one white for all of a data set's images that are deeper than 8 bits."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from trainer.data import images as files
from trainer.data.readers.custom import CustomImages
from trainer.data.sources import FileImages, Images

log = logging.getLogger(__name__)

_HEADERS_READ = 10_000  # files that are opened to find the deep ones
_IMAGES_READ = 1_000  # deep files that are decoded
_ITEMS_READ = 100  # images that are taken from a user's own data set
_ALWAYS_8_BITS = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp")


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def survey(images: FileImages, most: int = _HEADERS_READ) -> tuple[list[str], list[str]]:
    """The files that are deep, and those with several pages, from the headers of a sample."""
    paths = (images.path(index) for index in _spread(len(images), most))
    deep, paged = [], []
    for path in (path for path in paths if not path.lower().endswith(_ALWAYS_8_BITS)):
        # A file that cannot be opened is reported when the run reads it.
        with contextlib.suppress(Exception), files.opened(path) as image:
            if files.is_deep(image):
                deep.append(path)
            if files.pages(image) > 1:
                paged.append(path)
    return deep, paged


def warn_of_pages(paged: list[str]) -> None:
    if paged:
        shown = ", ".join(paged[:5])
        log.warning(f"{len(paged)} file(s) have several pages, and only the first is read: {shown}")


def _deep_values(images: Images) -> Iterator[np.ndarray]:
    if isinstance(images, CustomImages) and files.is_deep(images.as_given(0)):
        given = map(images.as_given, _spread(len(images), _ITEMS_READ))
        yield from (np.asarray(image) for image in given if image.mode[0] in "IF")
    if isinstance(images, FileImages):
        deep, paged = survey(images)
        warn_of_pages(paged)
        for path in (deep[index] for index in _spread(len(deep), _IMAGES_READ)):
            with contextlib.suppress(Exception), files.opened(path) as image:
                values = files.deep_values(image, path)
                yield values[..., :3] if values.ndim == 3 else values


def measure(images: Images) -> files.Range | None:
    """The range from zero or the lowest value to the highest, or None if no image is deep."""
    rows, whole = [], True
    for values in _deep_values(images):
        whole &= values.dtype.kind != "f"
        if (finite := values[np.isfinite(values)]).size:
            usual = np.percentile(finite[:: finite.size // 10_000 | 1], [1, 99])
            rows.append([finite.min(), finite.max(), *usual])
    if not rows:
        return None
    lowest, highest, low, high = np.array(rows, dtype=np.float64).T
    black, white = min(0.0, float(lowest.min())), float(highest.max())
    if whole and black == 0:  # Whole numbers are taken to fill their bits, so 12-bit data ends at 4095.
        white = float(2 ** max(8, int(white).bit_length()) - 1)
    white = white if white > black else black + 1
    log.info(
        f"Images deeper than 8 bits are read with data.intensity_range=[{black:g},{white:g}]. "
        f"Their values run from {lowest.min():g} to {highest.max():g}."
    )
    low, high = np.percentile(low, 5), np.percentile(high, 95)
    if 0 < high - low < (white - black) / 8:
        log.warning(
            "Nearly all their pixels lie in a small part of that range, so they will have little contrast. "
            f"Consider data.intensity_range=[{low:g},{high:g}]."
        )
    return black, white


def apply(intensities: files.Range | None, *splits: Images | None) -> None:
    for images in splits:
        if isinstance(images, FileImages | CustomImages):
            images.intensities = intensities

"""Reads a TIFF file as its tags declare it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.data.decoding.headers import Header, page_among, require_usual_size
from trainer.data.decoding.pixels import Picture, Reading, Samples

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO = 0
_RGB = 2
_COLOUR_MODELS = {0: "grey", 1: "grey", 2: "RGB", 3: "palette", 5: "CMYK", 6: "YCbCr", 8: "LAB"}
_UNCOMPRESSED = 1
_OLD_JPEG = 6  # a compression
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2


def is_tiff(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) in _TIFF_STARTS


def tiff_header(path: str, reading: Reading) -> Header:
    import tifffile

    with tifffile.TiffFile(path) as file:
        pages = _full_pages(file)
        page = pages[min(reading.page or 0, len(pages) - 1)]
        model = _COLOUR_MODELS.get(page.photometric, "other")
        if model == "RGB" and page.samplesperpixel > 3:
            model = "RGBA"
        kind = {"f": " float", "i": " signed"}.get(page.dtype.kind, "")
        return Header(
            (page.imagewidth, page.imagelength),
            f"{np.max(page.bitspersample)}-bit{kind} {model}",
            len(pages),
            is_animation=False,
            is_deep=_holds_samples(page) and page.dtype != np.uint8,
            has_extra_bands=bool(page.extrasamples) or page.samplesperpixel > _colours(page),
        )


def decode_tiff(path: str, reading: Reading) -> Picture:
    import tifffile

    with tifffile.TiffFile(path) as file:
        pages = _full_pages(file)
        page = pages[page_among(len(pages), reading.page)]
        require_usual_size(page.imagewidth, page.imagelength)
        if page.imagedepth > 1:
            raise ValueError(f"it is a volume of {page.imagedepth} slices")
        # ImageJ gives a large stack only one page, and stores the other slices behind that page's pixels.
        slices = (file.imagej_metadata or {}).get("images", 1)
        if slices > len(pages) == 1 and reading.follows_tags and reading.page != 0:
            raise ValueError(
                f"it is a stack of {slices} slices, of which only the first can be read, as page 0"
            )
        if _holds_samples(page):
            # Some versions of the decoders fill in what is missing.
            ends = (
                start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=False)
            )
            if page.compression != _UNCOMPRESSED and max(ends, default=0) > file.filehandle.size:
                raise ValueError("it is cut short")
            return _samples(page, reading)
    # Given a path, Pillow maps the file into memory, and then scrambles an image that lies on its side.
    with Path(path).open("rb") as stream, Image.open(stream, formats=["TIFF"]) as image:
        image.seek(page.index)
        return image.copy()


def _full_pages(file: Any) -> list[Any]:
    """The pages that are no thumbnail, mask or level of a pyramid."""
    if not (listed := list(file.pages)):
        raise ValueError("it is damaged, or has no pages")
    pages = [page for page in listed if not (page.is_reduced or page.is_mask)]
    # A thumbnail may come first, and hold the picture as its child.
    pages = pages or [child for child in listed[0].pages or () if not child.is_reduced] or listed[:1]
    largest = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    shapes = [page.shape for page in pages]
    # A page has no more than one thumbnail of a size.
    copies = (page for page in pages if _is_smaller_copy(page, largest))
    thumbnails = [page for page in copies if shapes.count(page.shape) <= shapes.count(largest.shape)]
    return [page for page in pages if not any(page is each for each in thumbnails)]


def _is_smaller_copy(page: Any, largest: Any) -> bool:
    """Many programs leave a thumbnail unmarked. It has the picture's shape, at half the size or less."""
    width, height = largest.imagewidth, largest.imagelength
    has_the_shape = abs(page.imagewidth * height - page.imagelength * width) <= max(width, height)
    return has_the_shape and page.imagewidth < width and page.imagewidth <= math.ceil(width / 2)


def _colours(page: Any) -> int:
    return {"grey": 1, "palette": 1, "CMYK": 4}.get(_COLOUR_MODELS.get(page.photometric, ""), 3)


def _holds_samples(page: Any) -> bool:
    """Whether the values are grey or RGB. Pillow converts the other colour models, and decodes faxes."""
    return page.photometric <= _RGB and page.bitspersample != 1 and page.compression != _OLD_JPEG


def _samples(page: Any, reading: Reading) -> Samples:
    if page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError("its samples are neither whole numbers nor real ones")
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [plane, row, column, sample]
    values = oriented(np.concatenate(values, axis=2), page.tags.valueof("Orientation", 1))
    colours, no_data = _colours(page), page.tags.valueof("GDAL_NODATA") if reading.follows_tags else None
    no_data = float(no_data.replace(",", ".")) if no_data else None
    inverted, full_scale = page.photometric == _WHITE_IS_ZERO, None
    if values.dtype.kind == "u" and isinstance(page.bitspersample, int):
        white = 2**page.bitspersample - 1
        if inverted:
            values[..., 0] = white - values[..., 0]
            inverted, no_data = False, None if no_data is None else white - no_data
        if white < 255:
            values, no_data = (values * (255 / white)).round().astype(np.uint8), None
        full_scale = (0, min(white, 65535))
    elif values.dtype == np.int8:
        full_scale = (-128, 127)
    # OpenCV writes RGBA without saying what the fourth band is.
    extras = page.extrasamples or ((_STRAIGHT_ALPHA,) if (colours, values.shape[2]) == (3, 4) else ())
    kind = next((each for each in extras if each in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)), None)
    return Samples(
        values,
        colours,
        alpha=None if kind is None else colours + extras.index(kind),
        premultiplied=kind == _PREMULTIPLIED_ALPHA,
        alpha_is_doubtful=kind == _STRAIGHT_ALPHA,
        inverted=inverted,
        no_data=no_data,
        full_scale=full_scale,
    )


def oriented(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values

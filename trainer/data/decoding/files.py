"""Decodes an image file of any format, which is told by its content."""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from trainer.data.decoding.headers import Header, page_among, require_usual_size
from trainer.data.decoding.pixels import Picture, Reading, samples_of
from trainer.data.decoding.tiff import decode_tiff, is_tiff, oriented, tiff_header

# Given an image's upright width and height, says by what factor the decoded image may be smaller.
Spare = Callable[[int, int], float]

# The formats of `data.reader_version=1`.
FIRST_EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split()
)
EXTENSIONS = FIRST_EXTENSIONS + tuple(
    """.heic .heif .hif .tga .icb .vda .vst .jp2 .j2k .jpc .jpf .jpx .j2c .apng .mpo .btf .dib .pcx .dcx .psd
    .qoi .sgi .rgb .rgba .bw .ras .dds .blp .ico .icns .cur .pfm .xbm .xpm .fits .fit .im .msp .pcd .pxr .fli
    .flc""".split()
)
# Their other frames are previews, depth maps or layers of the one picture.
_ONE_PICTURE = ("JPEG", "MPO", "HEIF", "PSD")
_DEPTHS = {"1": "1-bit", "L": "8-bit grey", "P": "8-bit palette", "I": "32-bit integer", "F": "32-bit float"}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_BITS = 38  # bytes from the end of that mark to the first band's bits, less one
_JPEG_2000_HEADER = 2**16  # bytes in which the mark is looked for


@functools.cache
def _other_formats() -> list[str]:
    """EPS is left out: it is a program that Ghostscript would run."""
    Image.init()
    return [name for name in Image.ID if name != "EPS"]


def _opened(path: str, reading: Reading) -> ImageFile.ImageFile | None:
    """The file as Pillow opens it, or None for a TIFF that is left to `decode_tiff`."""
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(path, formats=("JPEG", "PNG"))
    if (is_a_tiff := is_tiff(path)) and reading.follows_tags:
        return None
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(path, formats=_other_formats())
    if is_a_tiff:
        return None
    if "HEIF" not in Image.OPEN:  # The calling program may have registered a decoder of its own.
        import pi_heif

        pi_heif.register_heif_opener()
    return Image.open(path, formats=["HEIF"])


def header_of(path: str, reading: Reading) -> Header:
    if (image := _opened(path, reading._replace(decoding="declared"))) is None:
        return tiff_header(path, reading)
    with image:
        deep = is_deep(image)
        return Header(image.size, depth_of(image), pages(image), True, deep, image.has_transparency_data)


def depth_of(image: Image.Image) -> str:
    if image.mode.startswith("I;16"):
        return "16-bit grey"
    return _DEPTHS.get(image.mode) or f"{16 if is_deep(image) else 8}-bit {image.mode}"


def decode(path: str, reading: Reading, spare: Spare | None = None) -> Picture:
    """The upright picture. `spare` is called once for any image, but only a JPEG is decoded smaller."""
    picture: Picture
    if (image := _opened(path, reading)) is None:
        picture = decode_tiff(path, _with_a_page(reading))
    else:
        with image:
            require_usual_size(*image.size)
            if spare and image.format in ("JPEG", "MPO"):
                factor = spare(*image.size[::-1]) if lies_on_its_side(image) else spare(*image.size)
                if (shrunk := next((each for each in (8, 4, 2) if each <= factor), 1)) > 1:
                    image.draft(None, (image.width // shrunk, image.height // shrunk))
                spare = None
            picture = _loaded(image, path, reading)
    if spare:
        spare(*(picture.size if isinstance(picture, Image.Image) else picture.values.shape[1::-1]))
    return picture


def _with_a_page(reading: Reading) -> Reading:
    return reading if reading.follows_tags else reading._replace(page=reading.page or 0)


def _loaded(image: ImageFile.ImageFile, path: str, reading: Reading) -> Picture:
    if reading.page and (page := page_among(pages(image), reading.page)):
        image.seek(page)
    if reading.follows_tags:
        if image.format == "FITS" and image.mode != "L":
            raise ValueError("Pillow ignores the sign and offset of deep FITS values. Save it as a TIFF")
        is_cut = has_deep_colour(image) or (image.mode == "I;16" and "transparency" in image.info)
    else:
        wants_all = bool(reading.intensity_range) or _has_raw_planes(image)
        is_cut = image.format in ("PNG", "TIFF") and wants_all and has_deep_colour(image)
    if is_cut and image.format == "TIFF":
        return decode_tiff(path, _with_a_page(reading))
    if is_cut:
        values = _deep_values(image, Path(path).read_bytes())
        if image.mode == "RGB" and not reading.follows_tags:
            values = values[..., :3]  # without the alpha that stands for one transparent colour
        return samples_of(oriented(values, _orientation(image)))
    image.load()
    turn_upright(image)
    return image


def _deep_values(image: Any, content: bytes) -> np.ndarray:
    """All 16 bits of each band, of which Pillow would keep 8."""
    if image.format == "PPM":
        decoder, _, start, (_, white) = image.tile[0]
        count = image.width * image.height * 3
        if decoder == "ppm_plain":
            values = np.array(re.sub(rb"#.*", b"", content[start:]).split()[:count], np.int64)
        else:
            values = np.frombuffer(content, ">u2", count, start)
        full = (values * (65535 / white)).round().clip(0, 65535).astype(np.uint16)
        return full.reshape(image.height, image.width, 3)
    import imagecodecs

    if image.format == "PNG":
        return imagecodecs.png_decode(content)
    # Fewer bits are moved to the top of 16, as Pillow does for grey.
    return imagecodecs.jpeg2k_decode(content) << max(0, 16 - _jpeg_2000_bits(content))


def has_deep_colour(image: Any) -> bool:
    """Whether an image that is not loaded yet has more bits in each band than Pillow keeps."""
    if image.format not in ("PNG", "TIFF", "PPM", "JPEG2000") or image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if not image.tile:
        return False
    decoder, _, _, arguments = image.tile[0]
    if image.format == "PNG":
        return ";16" in str(arguments)
    if image.format == "PPM":
        return decoder != "raw" and arguments[1] > 255
    image.fp.seek(0)
    return _jpeg_2000_bits(image.fp.read(_JPEG_2000_HEADER)) > 8


def _jpeg_2000_bits(content: bytes) -> int:
    """The bits of the first band, or 0 if `content` ends too soon to say."""
    stream = content.partition(_JPEG_2000_START)[2]
    return stream[_JPEG_2000_BITS] % 128 + 1 if len(stream) > _JPEG_2000_BITS else 0


def _has_raw_planes(image: Any) -> bool:
    """Whether a TIFF stores its bands one after another, uncompressed. Pillow misreads deep ones."""
    tags = ExifTags.Base
    stored = image.tag_v2 if image.format == "TIFF" else {}
    return stored.get(tags.PlanarConfiguration) == 2 and stored.get(tags.Compression, 1) == 1


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or has_deep_colour(image)


def pages(image: Image.Image) -> int:
    return 1 if image.format in _ONE_PICTURE else getattr(image, "n_frames", 1)


def turn_upright(image: Image.Image) -> None:
    with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the picture.
        ImageOps.exif_transpose(image, in_place=True)


def lies_on_its_side(image: Image.Image) -> bool:
    return _orientation(image) in (5, 6, 7, 8)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1

"""Finds and decodes image files."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from trainer.runtime.errors import UserError, first_line

# Given an image's upright width and height, says by what factor the decoded image may be smaller.
Spare = Callable[[int, int], float]
Range = tuple[float, float]  # the values that are black and white, in an image deeper than 8 bits

MAX_PIXELS = 178_956_970  # Pillow's own limit
EXTENSIONS = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split())
_OTHER_IMAGES = tuple(".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .psd .svg .dcm .exr .tga".split())
_DEEP_COLOUR = (";16B", ";16L", ";16N")  # how Pillow's names for the layouts of 16-bit channels end
_FRACTIONS = 4  # Values from 0 to 1 stay below this size, also when they are normalised.
_COUNTS = 64  # A sensor's counts reach at least this size.
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_CLUTTER |= {"#recycle", "#snapshot", "@recycle", "@recently-snapshot", "recycler", "found.000"}

# Damaged metadata is passed over, and a size past the limit is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(?i).*(corrupt EXIF|metadata warning)", UserWarning, "PIL")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_clutter(entry.name)), key=lambda e: e.name)
    except OSError as error:
        raise UserError(f"{folder}: cannot read this folder ({error.strerror}).") from None


def find_images(
    folder: Path, above: frozenset[Path] = frozenset(), unsupported: Callable[[str], None] | None = None
) -> Iterator[str]:
    """The image files in and below a folder, in sorted order. Links are followed, but not in circles."""
    real = folder.resolve()
    for entry in visible_entries(folder) if real not in above else ():
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            yield from find_images(Path(entry.path), above | {real}, unsupported)
        elif has_image_extension(entry.name):
            yield entry.path
        elif unsupported and entry.name.lower().endswith(_OTHER_IMAGES):
            unsupported(entry.path)


@functools.cache
def _formats() -> list[str]:
    """Pillow's formats, commonest first. EPS is left out: it is a program that Ghostscript would run."""
    Image.init()
    return list(dict.fromkeys(["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]))


def opened(path: str) -> ImageFile.ImageFile:
    return Image.open(path, formats=_formats())


def read_image(
    path: str,
    channels: int,
    spare: Spare | None = None,
    intensities: Range | None = None,
    check_scale: bool = False,
) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent.

    `spare` is called once for any image, but only a JPEG is decoded at a smaller size. With `check_scale`,
    an image whose values are on another scale than the `intensities` cannot be read.
    """
    image: Image.Image
    try:
        with opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if spare and image.format in ("JPEG", "MPO"):
                factor = spare(*image.size[::-1]) if _lies_on_its_side(image) else spare(*image.size)
                if (shrunk := next((each for each in (8, 4, 2) if each <= factor), 1)) > 1:
                    image.draft(None, (image.width // shrunk, image.height // shrunk))
                spare = None
            if _has_deep_planes(image) and (intensities or not has_deep_colour(image)):
                raise ValueError("its 16-bit colour is stored plane by plane, which Pillow misreads")
            if intensities and has_deep_colour(image):
                values = deep_values(image, path)
                if check_scale:
                    require_same_scale(values, intensities)
                deep, image = image, scaled(values, intensities)
                image.getexif().update(deep.getexif())
            image.load()
            _turn_upright(image)
        if spare:
            spare(*image.size)
        if check_scale and intensities and image.mode[0] in "IF":
            require_same_scale(np.asarray(image), intensities)
        return _in_8_bits(image, channels, intensities)
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        reason = "it is empty, damaged or in an unknown format"
    except MemoryError:
        raise
    except Exception as error:  # Each decoder fails in its own ways.
        reason = getattr(error, "strerror", None) or first_line(error)
    raise UserError(f"{path}: cannot read this image ({reason}). Mend or remove it.")


def as_shown(image: Image.Image, channels: int, intensities: Range | None = None) -> Image.Image:
    """A copy of an image that someone else opened, as `read_image` would give it."""
    copy = image.copy()
    if not _was_turned(image):
        _turn_upright(copy)
    return _in_8_bits(copy, channels, intensities)


def _was_turned(image: Image.Image) -> bool:
    """Whether a photo has had the quarter turn that its tag asks for. Pillow's `rotate` leaves the tag on.

    A camera records the size of the stored pixels too, and the turn has swapped those sides.
    """
    if isinstance(image, ImageFile.ImageFile) or not _lies_on_its_side(image):
        return False
    with contextlib.suppress(Exception):  # The size may be missing or damaged.
        exif, tags = image.getexif(), ExifTags.Base
        recorded = dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)
        width = recorded.get(tags.ExifImageWidth) or recorded[tags.ImageWidth]
        height = recorded.get(tags.ExifImageHeight) or recorded[tags.ImageLength]
        has_swapped_sides = math.isclose(image.width * width, image.height * height, rel_tol=0.02)
        return has_swapped_sides and not math.isclose(width, height, rel_tol=0.02)
    return False


def from_pixels(pixels: np.ndarray) -> Image.Image:
    """`pixels` are uint8, as [row, column, channel]."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _turn_upright(image: Image.Image) -> None:
    with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the picture.
        ImageOps.exif_transpose(image, in_place=True)


def pages(image: Image.Image) -> int:
    """The number of pages in an opened file. The preview in a camera's JPEG is no page."""
    return 1 if image.format in ("JPEG", "MPO") else getattr(image, "n_frames", 1)


def stored_size(path: str) -> tuple[int, int] | None:
    """The width and height in a file's header, or None if it cannot be read."""
    with contextlib.suppress(Exception), opened(path) as image:
        return image.size
    return None


def _lies_on_its_side(image: Image.Image) -> bool:
    with contextlib.suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return False


def has_deep_colour(image: Image.Image) -> bool:
    """Whether an image that is not loaded yet has 16-bit channels, of which Pillow keeps the upper 8."""
    return image.mode in ("RGB", "RGBA") and _raw_mode(image).endswith(_DEEP_COLOUR)


def _has_deep_planes(image: Any) -> bool:
    tags = image.tag_v2 if image.format == "TIFF" and image.mode in ("RGB", "RGBA") else {}
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    return is_planar and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or has_deep_colour(image)


def _raw_mode(image: Image.Image) -> str:
    """Pillow's name for the layout of a file's bytes. It is empty once the pixels are in memory."""
    arguments = image.tile[0][3] if isinstance(image, ImageFile.ImageFile) and image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def deep_values(image: Image.Image, path: str) -> np.ndarray:
    """The values of a deep image, which was opened from `path` and is not loaded yet."""
    if image.mode[0] in "IF":
        return np.asarray(image)
    # Pillow keeps the upper byte of 16-bit colour. Told the other byte order, it keeps the lower byte.
    raw = _raw_mode(image)
    grey = raw.startswith("LA")  # Grey with alpha has no other order, but its four bytes can be read as RGBA.
    swapped = "RGBA" if grey else raw[:-1] + ("L" if raw[-1] == "B" else "B")
    with opened(path) as other:
        for index, tile in enumerate(other.tile):
            arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            other.tile[index] = tile._replace(args=arguments)
        lower = np.asarray(other)[..., [1, 1, 1, 3]] if grey else np.asarray(other)
    return np.asarray(image).astype(np.uint16) << 8 | lower


def require_same_scale(values: np.ndarray, intensities: Range) -> None:
    """Raises a ValueError for fractions where a run read counts, and for counts where it read fractions.

    A dark frame and a saturated one are pictures like any other, so only these two mix-ups are refused.
    """
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.size:
        return
    lowest, highest = float(finite.min()), float(finite.max())
    reach, expected = max(-lowest, highest), max(map(abs, intensities))
    if expected >= _COUNTS and values.dtype.kind == "f" and reach < _FRACTIONS:
        differs = 0 < reach <= 1 or bool((finite % 1).any())
    else:
        differs = expected < _FRACTIONS and highest >= _COUNTS and not (finite % 1).any()
    if differs:
        raise ValueError(
            f"its values run from {lowest:g} to {highest:g}, but the run's intensity_range is "
            f"[{intensities[0]:g}, {intensities[1]:g}], so it needs values on that scale"
        )


def scaled(values: np.ndarray, intensities: Range) -> Image.Image:
    """An 8-bit image of deep values. A fourth channel is 16-bit alpha, which has a range of its own."""
    black, white = intensities
    shares = (np.nan_to_num(values.astype(np.float32), nan=black) - black) / ((white - black) / 255)
    if values.shape[2:] == (4,):
        shares[..., 3] = values[..., 3] / 257
    return Image.fromarray(shares.clip(0, 255).round().astype(np.uint8))


def _in_8_bits(image: Image.Image, channels: int, intensities: Range | None) -> Image.Image:
    # Pillow would clip deep values instead of scaling them.
    if image.mode[0] in "IF" and intensities:
        image = scaled(np.asarray(image), intensities)
    elif image.mode[0] in "IF":  # A run without a range takes the usual white for the type.
        values = np.nan_to_num(np.asarray(image))
        white = 65535
        if image.mode == "F":
            white = next((top for top in (1, 255) if values.max() <= top), white)
        image = Image.fromarray((values.clip(0, white) / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)

"""Finds and decodes image files."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainer.runtime.errors import UserError, first_line

Spare = Callable[[int, int], float]
Range = tuple[float, float]  # the values that are black and white, in an image deeper than 8 bits

MAX_PIXELS = 178_956_970  # Pillow's own limit
EXTENSIONS = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split())
_OTHER_IMAGES = tuple(".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .psd .svg .dcm .exr .tga".split())
_DEEP_COLOUR = (";16B", ";16L", ";16N")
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
    """The commonest first. Not EPS, which is a program that Pillow would hand to Ghostscript."""
    Image.init()
    return list(dict.fromkeys(["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]))


def opened(path: str) -> Image.Image:
    return Image.open(path, formats=_formats())


def read_image(
    path: str, channels: int, spare: Spare | None = None, intensities: Range | None = None
) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent.

    `spare` is told its width and height, and says by what factor it may be smaller. A JPEG then may be.
    """
    try:
        with opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if spare and image.format in ("JPEG", "MPO"):
                factor = spare(*image.size[:: -1 if _lies_on_its_side(image) else 1])
                if (shrunk := next((each for each in (8, 4, 2) if each <= factor), 1)) > 1:
                    image.draft(None, (image.width // shrunk, image.height // shrunk))
                spare = None
            if _has_deep_planes(image) and (intensities or not has_deep_colour(image)):
                raise ValueError("its 16-bit colour is stored plane by plane, which Pillow misreads")
            if intensities and has_deep_colour(image):
                deep, image = image, scaled(deep_values(image, path), intensities, image.mode)
                image.getexif().update(deep.getexif())
            image.load()
            with contextlib.suppress(Exception):  # Whatever is wrong with its EXIF, the picture is whole.
                ImageOps.exif_transpose(image, in_place=True)
        if spare:
            spare(*image.size)
        return _in_8_bits(image, "L" if channels == 1 else "RGB", intensities)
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
    image = image.copy()
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _in_8_bits(image, "L" if channels == 1 else "RGB", intensities)


def pages(image: Image.Image) -> int:
    """Only the first is ever read. A camera's JPEG may hold a preview too, which is no page."""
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


def has_deep_colour(image: Any) -> bool:
    """Whether an image that is not loaded yet has 16-bit channels, of which Pillow keeps the upper 8."""
    return (
        image.mode in ("RGB", "RGBA") and bool(image.tile) and _raw_mode(image.tile[0]).endswith(_DEEP_COLOUR)
    )


def _has_deep_planes(image: Any) -> bool:
    tags = image.tag_v2 if image.format == "TIFF" and image.mode in ("RGB", "RGBA") else {}
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and 16 in tags.get(
        ExifTags.Base.BitsPerSample, ()
    )


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or (hasattr(image, "tile") and has_deep_colour(image))


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def deep_values(image: Image.Image, path: str = "") -> np.ndarray:
    if image.mode[0] in "IF":
        return np.asarray(image)
    other: Any
    with opened(path) as other:
        # Told the other byte order, the decoder keeps the lower 8 bits.
        raw = _raw_mode(other.tile[0])
        grey = raw.startswith("LA")  # It has no other order, but its four bytes can be read as channels.
        swapped = "RGBA" if grey else raw[:-1] + ("L" if raw[-1] == "B" else "B")
        for index, tile in enumerate(other.tile):
            changed = (*tile[:3], (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped)
            other.tile[index] = getattr(tile, "_make", tuple)(changed)
        lower = np.asarray(other)[..., [1, 1, 1, 3]] if grey else np.asarray(other)
    return np.asarray(image).astype(np.uint16) << 8 | lower


def scaled(values: np.ndarray, intensities: Range, mode: str) -> Image.Image:
    black, white = intensities
    shares = (np.nan_to_num(values.astype(np.float32), nan=black) - black) / ((white - black) / 255)
    if mode == "RGBA":
        shares[..., 3] = values[..., 3] / 257
    return Image.fromarray(shares.clip(0, 255).round().astype(np.uint8))


def _in_8_bits(image: Image.Image, mode: str, intensities: Range | None) -> Image.Image:
    # PIL would clip deep values instead of scaling them.
    if image.mode[0] in "IF" and intensities:
        image = scaled(np.asarray(image), intensities, image.mode)
    elif image.mode[0] in "IF":  # As for runs that saved no range.
        values = np.nan_to_num(np.asarray(image))
        white = 65535
        if image.mode == "F":
            white = next((top for top in (1, 255) if values.max() <= top), white)
        image = Image.fromarray((values.clip(0, white) / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

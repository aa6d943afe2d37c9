"""Finds and decodes image files."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainer.runtime.errors import UserError, first_line

Spare = Callable[[int, int], float]

MAX_PIXELS = 178_956_970  # Pillow's own limit
EXTENSIONS = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split())
_OTHER_IMAGES = tuple(".heic .heif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .psd .svg .dcm .exr .tga".split())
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


def read_image(path: str, channels: int, spare: Spare | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent.

    `spare` is told its width and height, and says by what factor it may be smaller. A JPEG then may be.
    """
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if spare and image.format in ("JPEG", "MPO"):
                factor = spare(*image.size[:: -1 if _lies_on_its_side(image) else 1])
                if (shrunk := next((each for each in (8, 4, 2) if each <= factor), 1)) > 1:
                    image.draft(None, (image.width // shrunk, image.height // shrunk))
                spare = None
            image.load()
            with contextlib.suppress(Exception):  # Whatever is wrong with its EXIF, the picture is whole.
                ImageOps.exif_transpose(image, in_place=True)
        if spare:
            spare(*image.size)
        return _in_8_bits(image, "L" if channels == 1 else "RGB")
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        reason = "it is empty, damaged or in an unknown format"
    except MemoryError:
        raise
    except Exception as error:  # Each decoder fails in its own ways.
        reason = getattr(error, "strerror", None) or first_line(error)
    raise UserError(f"{path}: cannot read this image ({reason}). Mend or remove it.")


def as_shown(image: Image.Image, channels: int) -> Image.Image:
    """A copy of an image that someone else opened, as `read_image` would give it."""
    image = image.copy()
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _in_8_bits(image, "L" if channels == 1 else "RGB")


def stored_size(path: str) -> tuple[int, int] | None:
    """The width and height in a file's header, or None if it cannot be read."""
    with contextlib.suppress(Exception), Image.open(path, formats=_formats()) as image:
        return image.size
    return None


def _lies_on_its_side(image: Image.Image) -> bool:
    with contextlib.suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return False


def _in_8_bits(image: Image.Image, mode: str) -> Image.Image:
    if image.mode[0] in "IF":
        # PIL would clip these values instead of scaling them.
        values = np.nan_to_num(np.asarray(image))
        white = 65535
        if image.mode == "F":  # Floats have no fixed range.
            white = next((top for top in (1, 255) if values.max() <= top), white)
        image = Image.fromarray((values.clip(0, white) / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

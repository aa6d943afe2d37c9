"""Finds and reads image files."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from trainer.config.data import DataConfig
from trainer.data.decoding.files import EXTENSIONS, Spare, decode, header_of, lies_on_its_side, turn_upright
from trainer.data.decoding.headers import MAX_PIXELS, Header
from trainer.data.decoding.pixels import Picture, Reading, shown
from trainer.runtime.errors import UserError, first_line

UNDECIDED = Reading()
# Nothing here decodes these formats.
_OTHER_IMAGES = tuple(
    ".jxl .jxr .dng .crw .cr2 .cr3 .nef .nrw .arw .raf .orf .rw2 .pef .srw .svg .dcm .exr .pam".split()
)
# Files that often lie beside each image. They are not opened to see whether they are images.
_NOTES = tuple(".txt .json .xml .csv .xmp .npy .npz .mat .pt .thm".split())
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_CLUTTER |= {"#recycle", "#snapshot", "@recycle", "@recently-snapshot", "recycler", "found.000"}

# Damaged metadata is passed over, and a size past the limit is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(?i).*(corrupt EXIF|metadata warning)", UserWarning, "PIL")
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)


def is_clutter(name: str) -> bool:
    return name[:1] == "." or name.lower() in _CLUTTER


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted([each for each in entries if not is_clutter(each.name)], key=attrgetter("name"))
    except OSError as error:
        raise UserError(f"{folder}: cannot read this folder ({error.strerror}).") from None


def find_images(folder: Path, unsupported: list[str] | None = None) -> Iterator[str]:
    """The image files in and below a folder, in sorted order. Those that are not read join `unsupported`."""
    for start, names, unread in images_by_folder(folder):
        yield from (start + name for name in names)
        if unsupported is not None:
            unsupported += [start + name for name in unread]


def images_by_folder(
    folder: Path, above: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each run of files in one folder: the start of their paths, the images, and the images not to be read.

    Links are followed, unless they lead to one of the folders `above`.
    """
    real, start = folder.resolve(), os.path.join(folder, "")  # noqa: PTH118
    names, unread = list[str](), list[str]()
    for entry in visible_entries(folder) if real not in above else ():
        name = entry.name
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            yield start, names, unread
            yield from images_by_folder(Path(entry.path), above | {real})
            names, unread = [], []
        elif has_image_extension(name) or ("." not in name and _holds_an_image(entry)):
            names.append(name)
        elif name.lower().endswith(_OTHER_IMAGES) or _holds_an_image(entry):
            unread.append(name)
    yield start, names, unread


def _holds_an_image(entry: os.DirEntry[str]) -> bool:
    """For a file without an image's extension, as downloads may be."""
    with contextlib.suppress(Exception):
        if not entry.name.lower().endswith(_NOTES) and entry.is_file():
            Image.open(entry.path, formats=("JPEG", "PNG", "GIF", "WEBP", "TIFF")).close()
            return True
    return False


def reading_of(config: DataConfig) -> Reading:
    return Reading(config.intensity_range, config.page, config.bands, config.background, config.decoding)


def read_image(
    path: str,
    channels: int,
    spare: Spare | None = None,
    reading: Reading = UNDECIDED,
    strict: bool = False,
) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits and opaque.

    `spare` is called once for any image, but only a JPEG is decoded at a smaller size. With `strict`, an
    image that the `reading` would spoil, such as one whose values are on another scale, cannot be read.
    """
    try:
        return shown(decode(path, reading, spare), mode_for(channels), reading, strict)
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        reason = "it is empty, damaged or in an unknown format"
    except MemoryError:
        raise
    except Exception as error:  # Each decoder fails in its own ways.
        reason = getattr(error, "strerror", None) or first_line(error)
    raise UserError(f"{path}: cannot read this image ({reason}). Mend or remove it.")


def header(path: str, reading: Reading = UNDECIDED) -> Header | None:
    """None for a file that cannot be opened. Reading it will say why."""
    with contextlib.suppress(Exception):
        return header_of(path, reading)
    return None


def mode_for(channels: int) -> str:
    return "L" if channels == 1 else "RGB"


def as_shown(
    image: Image.Image, channels: int, reading: Reading = UNDECIDED, strict: bool = False
) -> Image.Image:
    """A copy of an image that someone else opened, as `read_image` would give it."""
    return shown(picture_of(image, reading), mode_for(channels), reading, strict)


def picture_of(image: Image.Image, reading: Reading) -> Picture:
    """An upright copy of an image that someone else opened."""
    if path := unchanged_tiff(image, reading):
        return decode(path, reading._replace(page=image.tell() or reading.page or 0))
    copy = image.copy()
    if not _was_turned(image):
        turn_upright(copy)
    return copy


def unchanged_tiff(image: Image.Image, reading: Reading) -> str | None:
    """The path of a TIFF image whose pixels are still its file's. Pillow passes over some of its tags."""
    if not (reading.follows_tags and image.format == "TIFF" and isinstance(image, ImageFile.ImageFile)):
        return None
    with contextlib.suppress(OSError, EOFError), Image.open(image.filename, formats=["TIFF"]) as stored:
        stored.seek(image.tell())
        is_loaded = not image.tile
        if not is_loaded or stored.tobytes() == image.tobytes():
            return os.fsdecode(image.filename)
    return None


def _was_turned(image: Image.Image) -> bool:
    """Whether a photo has had the quarter turn that its tag asks for. Pillow's `rotate` leaves the tag on.

    A camera records the size of the stored pixels too, and the turn has swapped those sides.
    """
    if isinstance(image, ImageFile.ImageFile) or not lies_on_its_side(image):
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

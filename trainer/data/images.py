"""Finds and decodes image files."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trainer.errors import UserError, first_line

_EXTENSIONS = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm .pbm .pnm".split())
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def find_images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The image files in and below a folder, in sorted order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real not in above:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if is_clutter(entry.name):
                continue
            if entry.is_dir():
                yield from find_images(Path(entry.path), above | {real})
            elif entry.name.lower().endswith(_EXTENSIONS):
                yield entry.path


def read_image(path: str, channels: int) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    try:
        with Image.open(path) as opened:
            opened.load()
            ImageOps.exif_transpose(opened, in_place=True)
            image: Image.Image = opened
        if image.mode.startswith("I"):
            # PIL would clip 16-bit values instead of scaling them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        mode = "L" if channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot read this image ({first_line(error)}). Mend or remove it.") from None

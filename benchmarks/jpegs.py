"""Writes made-up JPEG files in class folders."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10


def picture(size: tuple[int, int], generator: np.random.Generator) -> Image.Image:
    """Noise at every scale, so that it compresses about as a photograph does: to 2 or 3 bits a pixel."""
    total = np.zeros((size[1], size[0], 3), np.float32)
    for cell, strength in ((64, 45), (16, 25), (4, 12), (2, 6)):
        shape = (size[1] // cell + 2, size[0] // cell + 2)
        values = 128 + strength * (
            generator.normal(size=(*shape, 1)) + 0.3 * generator.normal(size=(*shape, 3))
        )
        layer = Image.fromarray(values.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
        total += np.asarray(layer, np.float32) - 128
    return Image.fromarray((total + 128).clip(0, 255).astype(np.uint8))


def write_classes(root: Path, count: int, size: tuple[int, int], distinct: int | None = None) -> Path:
    """`count` training files of (width, height), made from `distinct` pictures, and a few for validation."""
    generator = np.random.default_rng(0)
    pictures = [picture(size, generator) for _ in range(min(count, distinct or count))]
    for split, files in (("train", max(count, CLASSES)), ("val", CLASSES)):
        for index in range(files):
            folder = root / split / str(index % CLASSES)
            folder.mkdir(parents=True, exist_ok=True)
            pictures[index % len(pictures)].save(folder / f"{index}.jpg", quality=90)
    return root

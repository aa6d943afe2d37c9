"""A random resized crop that decodes and resizes no more than it needs."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from trainer.config import transforms as steps
from trainer.data.loading.cache import CachedImages
from trainer.data.sources import FileImages
from trainer.runtime import device as hardware

_SMALLEST_FOR_TORCH = 128 * 128  # pixels of a crop; below it, Pillow is done before torch has started


@dataclass
class FastCrop:
    """It draws the same crop as the plain step does. Only the filtering differs."""

    step: steps.RandomResizedCrop
    size: tuple[int, int]

    def __post_init__(self) -> None:
        self._drawer = v2.RandomResizedCrop(self.size, self.step.scale, self.step.ratio)

    def __call__(self, images: FileImages, index: int) -> Image.Image | Tensor:
        """A tensor is [channel, row, column], with the channels last in memory."""
        mode: str = self.step.interpolation
        mode = random.choice(("bilinear", "bicubic")) if mode == "random" else mode
        crop: dict[str, int] = {}

        def draw(width: int, height: int) -> float:
            crop.update(self._drawer.make_params([torch.empty(0, height, width)]), across=width)
            return min(crop["height"] / self.size[0], crop["width"] / self.size[1])

        if isinstance(images, CachedImages):
            pixels, (width, height) = images.entry(index)
            draw(width, height)
            rows = _scaled(crop["top"], crop["height"], height, pixels.shape[0])
            pixels = pixels[rows, _scaled(crop["left"], crop["width"], width, pixels.shape[1])]
            if _suits_torch(pixels.shape[:2], mode):
                return self._resized(np.ascontiguousarray(pixels), mode)
            image = Image.fromarray(pixels[:, :, 0] if images.channels == 1 else pixels)
        else:
            image = images.image(index, draw)
            shrunk = round(crop["across"] / image.width)
            edges = (crop["left"], crop["top"], crop["left"] + crop["width"], crop["top"] + crop["height"])
            left, top, right, bottom = ((edge + shrunk // 2) // shrunk for edge in edges)
            image = image.crop((left, top, right, bottom))
            if _suits_torch(image.size, mode):
                return self._resized(np.atleast_3d(np.array(image)), mode)
        return image.resize(self.size[::-1], Image.Resampling[mode.upper()])

    def _resized(self, pixels: np.ndarray, mode: str) -> Tensor:
        return F.interpolate(
            torch.from_numpy(pixels)[None].permute(0, 3, 1, 2), self.size, mode=mode, antialias=True
        )[0]


def _scaled(start: int, length: int, whole: int, kept: int) -> slice:
    """The same stretch of a side that was reduced from `whole` to `kept` pixels."""
    length = max(1, round(length * kept / whole))
    start = min(round(start * kept / whole), kept - length)
    return slice(start, start + length)


def _suits_torch(sides: tuple[int, ...], mode: str) -> bool:
    large = sides[0] * sides[1] >= _SMALLEST_FOR_TORCH
    return large and mode in ("bilinear", "bicubic") and hardware.resizes_bytes_quickly()

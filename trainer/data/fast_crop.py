"""A random resized crop that decodes and resizes no more than it needs."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from trainer import device as hardware
from trainer.config import transforms as steps
from trainer.data.sources import FileImages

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

        image = images.image(index, draw)
        shrunk = round(crop["across"] / image.width)
        left, top, right, bottom = (
            (edge + shrunk // 2) // shrunk
            for edge in (
                crop["left"],
                crop["top"],
                crop["left"] + crop["width"],
                crop["top"] + crop["height"],
            )
        )
        image = image.crop((left, top, right, bottom))
        large = image.width * image.height >= _SMALLEST_FOR_TORCH
        if large and mode in ("bilinear", "bicubic") and hardware.resizes_bytes_quickly():
            pixels = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
            return F.interpolate(pixels, self.size, mode=mode, antialias=True)[0]
        return image.resize(self.size[::-1], Image.Resampling[mode.upper()])

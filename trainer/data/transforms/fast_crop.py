"""Training's first step, in forms that decode and resize no more than they need."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from trainer.config import transforms as steps
from trainer.data.images import from_pixels
from trainer.data.sources import CachedCopy, FileImages
from trainer.data.transforms.image_steps import Padding, Place, Zoom
from trainer.runtime import device as hardware

_SMALLEST_FOR_TORCH = 128 * 128  # pixels of a crop; below it, Pillow is done before torch has started
_TORCHS_MODES = ("bilinear", "bicubic")


class FastCrop:
    """Draws the same crop as the plain step does, so only the filtering differs.

    A result is a PIL image, or a tensor of [channel, row, column] with the channels last in memory.
    """

    def __init__(self, step: steps.RandomResizedCrop, size: tuple[int, int]) -> None:
        self.interpolation, self.size = step.interpolation, size
        self._drawer = v2.RandomResizedCrop(size, step.scale, step.ratio)

    def of_file(self, images: FileImages, index: int) -> Image.Image | Tensor:
        crop: dict[str, int] = {}

        def spare(width: int, height: int) -> float:
            crop.update(self._draw(width, height), whole_width=width)
            return min(crop["height"] / self.size[0], crop["width"] / self.size[1])

        image = images.image(index, spare)
        shrunk = round(crop["whole_width"] / image.width)
        edges = (crop["left"], crop["top"], crop["left"] + crop["width"], crop["top"] + crop["height"])
        left, top, right, bottom = ((edge + shrunk // 2) // shrunk for edge in edges)
        return self._resized(image.crop((left, top, right, bottom)), (bottom - top) * (right - left))

    def of_copy(self, copy: CachedCopy) -> Image.Image | Tensor:
        width, height = copy.whole
        crop = self._draw(width, height)
        rows = _scaled(crop["top"], crop["height"], height, copy.pixels.shape[0])
        columns = _scaled(crop["left"], crop["width"], width, copy.pixels.shape[1])
        pixels = copy.pixels[rows, columns]
        return self._resized(pixels, pixels.shape[0] * pixels.shape[1])

    def _draw(self, width: int, height: int) -> dict[str, int]:
        return self._drawer.make_params([torch.empty(0, height, width)])

    def _resized(self, crop: Image.Image | np.ndarray, area: int) -> Image.Image | Tensor:
        mode = random.choice(_TORCHS_MODES) if self.interpolation == "random" else self.interpolation
        return _resized(crop, area, self.size, mode)


class FastPadding:
    """Gives an image the same place as the plain step does. Results are of the same kinds as FastCrop's."""

    def __init__(self, step: Padding) -> None:
        self.step = step

    def of_file(self, images: FileImages, index: int) -> Image.Image | Tensor:
        places = []

        def spare(width: int, height: int) -> float:
            places.append(place := self.step.place(width, height))
            return min(width / place.width, height / place.height)

        image = images.image(index, spare)
        return self._placed(image, image.width * image.height, places[0])

    def of_copy(self, copy: CachedCopy) -> Image.Image | Tensor:
        height, width = copy.pixels.shape[:2]
        return self._placed(copy.pixels, width * height, self.step.place(*copy.whole))

    def _placed(self, whole: Image.Image | np.ndarray, area: int, place: Place) -> Image.Image | Tensor:
        size = place.height, place.width
        resized = _resized(whole, area, size, self.step.interpolation)
        return resized if size == self.step.size else self.step.padded(as_image(resized), place)


class FastZoom:
    """Decodes a file at a size that suffices for the largest zoom."""

    def __init__(self, step: Zoom) -> None:
        self.step = step

    def of_file(self, images: FileImages, index: int) -> Image.Image:
        (rows, columns), fraction = self.step.size, self.step.fraction
        return self.step(
            images.image(index, lambda width, height: fraction * min(width / columns, height / rows))
        )

    def of_copy(self, copy: CachedCopy) -> Image.Image:
        return self.step(from_pixels(copy.pixels))


def as_image(result: Image.Image | Tensor) -> Image.Image:
    return from_pixels(result.permute(1, 2, 0).numpy()) if isinstance(result, Tensor) else result


def _resized(
    source: Image.Image | np.ndarray, area: int, size: tuple[int, int], mode: str
) -> Image.Image | Tensor:
    """The `source`, which has `area` pixels, at `size`. Whichever of torch and Pillow is faster does it."""
    if area >= _SMALLEST_FOR_TORCH and mode in _TORCHS_MODES and hardware.resizes_bytes_quickly():
        pixels = torch.from_numpy(np.atleast_3d(np.array(source, order="C")))
        return F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True)[0]
    image = source if isinstance(source, Image.Image) else from_pixels(source)
    return image.resize(size[::-1], Image.Resampling[mode.upper()])


def _scaled(start: int, length: int, whole: int, kept: int) -> slice:
    """The same stretch of a side that was reduced from `whole` to `kept` pixels."""
    length = max(1, round(length * kept / whole))
    start = min(round(start * kept / whole), kept - length)
    return slice(start, start + length)

"""Turns decoded images into uint8 tensors of one size. This part runs in the loader's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from trainer.config import transforms as steps
from trainer.data.images import from_pixels
from trainer.data.sources import ArrayImages, FileImages, Images
from trainer.data.transforms.fast_crop import FastCrop, FastPadding, FastZoom, as_image
from trainer.data.transforms.generators import seed_global
from trainer.data.transforms.image_steps import Steps
from trainer.runtime.errors import UserError
from trainer.runtime.user_code import TargetError

Box = tuple[float, float, float, float]  # left, top, right and bottom


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects: `size` is (height, width), and `mean` and `std` apply to pixels in [0, 1]."""

    channels: int
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def ending_at_size(listed: Sequence[steps.Transform]) -> list[steps.Transform]:
    """The steps, followed by a resize unless their result is sure to have the model's size."""
    resizing = [step for step in listed if isinstance(step, steps.Sizing | steps.CustomTransform)]
    return [*listed] if resizing and isinstance(resizing[-1], steps.Sizing) else [*listed, steps.Resize()]


class Pipeline:
    """Every random choice follows from an image's own seed, whichever process makes it."""

    def __init__(
        self, listed: Sequence[steps.Transform], wanted: Preprocessing, fast_decode: bool = False
    ) -> None:
        self.wanted, self.fast_decode = wanted, fast_decode
        self.steps = [step for step in listed if not isinstance(step, steps.Masking)]
        make = Steps(wanted.size, wanted.mean)
        self._per_image = [step.build(make) for step in ending_at_size(self.steps)]
        never_random = steps.Resize | steps.Letterbox | steps.CenterCrop
        self._random = not all(isinstance(step, never_random) for step in self.steps)
        first = self.steps[0] if self.steps else None
        self._fast_step: FastCrop | FastPadding | FastZoom | None = None
        if fast_decode and isinstance(first, steps.RandomResizedCrop):
            self._fast_step = FastCrop(first, wanted.size)
        elif fast_decode and isinstance(first, steps.RandomShrink | steps.Letterbox):
            self._fast_step = FastPadding(first.build(make))
        elif fast_decode and isinstance(first, steps.RandomZoom):
            self._fast_step = FastZoom(first.build(make))
        self._only_flips_follow = all(isinstance(step, steps.Flip) for step in self.steps[1:])

    def works_on_batches(self, images: Images) -> bool:
        """Shifts and flips of in-memory images are far cheaper for a whole batch at once."""
        return (
            isinstance(images, ArrayImages)
            and images.pixels.shape[1:] == (self.wanted.channels, *self.wanted.size)
            and all(isinstance(step, steps.RandomShift | steps.Flip) for step in self.steps)
        )

    def __call__(
        self, images: Images, indices: Sequence[int], seeds: Sequence[int]
    ) -> tuple[Tensor, dict[int, str]]:
        """The pixels, and the reason for each image that could not be read. Such an image is left black."""
        if isinstance(images, ArrayImages) and self.works_on_batches(images):
            return self._on_batch(images.pixels[list(indices)], seeds), {}
        results, unreadable = [], {}
        # A user's own data set may draw random numbers too.
        draws = self._random or not isinstance(images, ArrayImages | FileImages)
        for index, seed in zip(indices, seeds, strict=True):
            if draws:
                seed_global(seed)
            try:
                image, remaining = self._open(images, index)
            except TargetError:
                raise
            except UserError as error:
                image, remaining = Image.new(self._mode, self.wanted.size[::-1]), []
                unreadable[index] = str(error)
            for transform in remaining:
                image = transform(image)
            results.append(np.atleast_3d(image.permute(1, 2, 0) if isinstance(image, Tensor) else image))
        return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2), unreadable

    def transform(self, image: Image.Image) -> Image.Image:
        for step in self._per_image:
            image = step(image)
        return image

    def view_of(self, image: Image.Image) -> tuple[Image.Image, Box]:
        """What evaluation makes of the image, and the box that the whole image would take up in that."""
        corners = np.array([[0, 0], image.size], float)
        for step, transform in zip(ending_at_size(self.steps), self._per_image, strict=True):
            before, image = np.array(image.size), transform(image)
            size = after = np.array(image.size)
            if isinstance(step, steps.Letterbox):
                size = before * (after / before).min()
            elif isinstance(step, steps.CenterCrop):
                size = before * (after / before).max() / step.fraction
            elif isinstance(step, steps.CustomTransform) and (before != after).any():
                raise UserError(
                    f"{step._target_} changes an image's size, so there is no telling where its pixels came "
                    "from. Heat maps need that."
                )
            corners = corners * size / before + (after - size) / 2
        (left, top), (right, bottom) = corners.tolist()
        return image, (left, top, right, bottom)

    @property
    def _mode(self) -> str:
        return "L" if self.wanted.channels == 1 else "RGB"

    def _open(self, images: Images, index: int) -> tuple[Any, Sequence[Callable[[Any], Any]]]:
        """The image, and the steps that are left for it."""
        copy = images.cached_copy(index) if isinstance(images, FileImages) else None
        if copy and copy.final:
            return copy.pixels, []
        if self._fast_step and isinstance(images, FileImages) and images.channels == self.wanted.channels:
            image = self._fast_step.of_copy(copy) if copy else self._fast_step.of_file(images, index)
            return image if self._only_flips_follow else as_image(image), self._per_image[1:]
        image = from_pixels(copy.pixels) if copy else images.image(index)
        return image if image.mode == self._mode else image.convert(self._mode), self._per_image

    def _on_batch(self, pixels: Tensor, seeds: Sequence[int]) -> Tensor:
        draws = np.array(seeds, dtype=np.uint64)

        def uniform() -> Tensor:
            # One step of Knuth's 64-bit linear congruential generator for each image.
            draws[:] = draws * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            return torch.from_numpy((draws >> np.uint64(11)) / 2.0**53)

        for step in self.steps:
            if isinstance(step, steps.Flip):
                flipped = pixels.flip(2 if step.vertical else 3)
                pixels = torch.where((uniform() < step.p)[:, None, None, None], flipped, pixels)
            elif isinstance(step, steps.RandomShift):
                padded = F.pad(pixels, [step.pixels] * 4)
                windows = padded.unfold(2, pixels.shape[2], 1).unfold(3, pixels.shape[3], 1)
                top, left = ((uniform() * (2 * step.pixels + 1)).long() for _ in range(2))
                pixels = windows[torch.arange(len(pixels)), :, top, left]
        return pixels

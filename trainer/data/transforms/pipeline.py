"""Turns decoded images into uint8 tensors of one size. This part runs in the loader's workers."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from trainer.config import transforms as steps
from trainer.data.loading.cache import CachedImages
from trainer.data.sources import ArrayImages, FileImages, Images
from trainer.data.transforms.fast_crop import FastCrop
from trainer.runtime.errors import UserError

_LONGEST_ASPECT = 200


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects: `size` is (height, width), and `mean` and `std` apply to pixels in [0, 1]."""

    channels: int
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Pipeline:
    """Every random choice follows from an image's own seed, whichever process makes it."""

    def __init__(
        self, listed: Sequence[steps.Transform], wanted: Preprocessing, fast_decode: bool = False
    ) -> None:
        self.wanted, self.fast_decode = wanted, fast_decode
        self.steps = [step for step in listed if not isinstance(step, steps.Masking)]
        sized = any(isinstance(step, steps.Sizing) for step in self.steps)
        # Listed steps act on the image as it is stored; it is brought to size after them if none does that.
        self._per_image = [_build(step, wanted) for step in self.steps + [steps.Resize()] * (not sized)]
        self._random = not all(isinstance(step, steps.Resize | steps.CenterCrop) for step in self.steps)
        first = self.steps[0] if self.steps else None
        fast = fast_decode and isinstance(first, steps.RandomResizedCrop)
        self._fast_crop = FastCrop(first, wanted.size) if fast else None  # type: ignore[arg-type]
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
        """The pixels, and what is wrong with each image that could not be read. Those are left black."""
        if isinstance(images, ArrayImages) and self.works_on_batches(images):
            return self._on_batch(images.pixels[list(indices)], seeds), {}
        results, unreadable = [], {}
        for index, seed in zip(indices, seeds, strict=True):
            if self._random:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
            try:
                image, remaining = self._open(images, index)
            except UserError as error:
                image, remaining = Image.new(self._mode, self.wanted.size[::-1]), []
                unreadable[index] = str(error)
            for transform in remaining:
                image = transform(image)
            results.append(
                image.permute(1, 2, 0).numpy()
                if isinstance(image, Tensor)
                else np.atleast_3d(np.asarray(image))
            )
        return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2), unreadable

    def transform(self, image: Image.Image) -> Image.Image:
        for step in self._per_image:
            image = step(image)
        return image

    @property
    def _mode(self) -> str:
        return "L" if self.wanted.channels == 1 else "RGB"

    def _open(self, images: Images, index: int) -> tuple[Any, Sequence[Callable[[Any], Any]]]:
        """The image, and the steps that are left for it."""
        if isinstance(images, CachedImages) and images.reduction.final:
            return images.entry(index).pixels, []
        if self._fast_crop and isinstance(images, FileImages) and images.channels == self.wanted.channels:
            image = self._fast_crop(images, index)
            if isinstance(image, Tensor) and not self._only_flips_follow:
                image = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
            return image, self._per_image[1:]
        image = images.image(index)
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
                windows = (
                    F.pad(pixels, [step.pixels] * 4)
                    .unfold(2, pixels.shape[2], 1)
                    .unfold(3, pixels.shape[3], 1)
                )
                top, left = ((uniform() * (2 * step.pixels + 1)).long() for _ in range(2))
                pixels = windows[torch.arange(len(pixels)), :, top, left]
        return pixels


@dataclass
class _CenterCrop:
    """Resize until the crop is `fraction` of the tighter side, then cut out the centre."""

    size: tuple[int, int]
    fraction: float
    interpolation: InterpolationMode

    def __call__(self, image: Image.Image) -> Image.Image:
        return v2.functional.center_crop(self._resized(image), self.size)

    def _resized(self, image: Image.Image) -> Image.Image:
        if max(image.size) > _LONGEST_ASPECT * min(image.size):
            # Enlarged whole, a strip that is a pixel wide would take gigabytes.
            image = v2.functional.center_crop(
                image, [min(side, _LONGEST_ASPECT * min(image.size)) for side in image.size[::-1]]
            )
        # The margin keeps a quotient such as 224 / (224 / 232) from being floored to 231.
        height, width = (int(side / self.fraction + 1e-3) for side in self.size)
        if height * image.width >= width * image.height:
            covering = [height, height * image.width // image.height]
        else:
            covering = [width * image.height // image.width, width]
        return v2.functional.resize(image, covering, self.interpolation)


class _RandomCrop(_CenterCrop):
    def __call__(self, image: Image.Image) -> Image.Image:
        image, (height, width) = self._resized(image), self.size
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        return image.crop((left, top, left + width, top + height))


@dataclass
class _Shift:
    pixels: int

    def __call__(self, image: Image.Image) -> Image.Image:
        left, top = (random.randint(-self.pixels, self.pixels) for _ in range(2))
        return image.crop((left, top, left + image.width, top + image.height))


@dataclass
class _Sometimes:
    p: float
    transform: Callable[[Image.Image], Image.Image]

    def __call__(self, image: Image.Image) -> Image.Image:
        return self.transform(image) if random.random() < self.p else image


@dataclass
class _OneOf:
    transforms: Sequence[Callable[[Image.Image], Image.Image]]

    def __call__(self, image: Image.Image) -> Image.Image:
        return random.choice(self.transforms)(image)


def _build(step: steps.Transform, wanted: Preprocessing) -> Callable[[Image.Image], Image.Image]:
    if isinstance(step, steps.RandomResizedCrop | steps.RandAugment) and step.interpolation == "random":
        either = replace(step, interpolation="bilinear"), replace(step, interpolation="bicubic")
        return _OneOf([_build(each, wanted) for each in either])
    mode = InterpolationMode(getattr(step, "interpolation", "bilinear"))
    fill: Any = tuple(min(255, max(0, round(255 * mean))) for mean in wanted.mean)
    match step:
        case steps.Resize():
            return v2.Resize(wanted.size, mode)
        case steps.CenterCrop():
            return _CenterCrop(wanted.size, step.fraction, mode)
        case steps.RandomCrop():
            return _RandomCrop(wanted.size, step.fraction, mode)
        case steps.RandomResizedCrop():
            return v2.RandomResizedCrop(wanted.size, step.scale, step.ratio, mode)
        case steps.RandomShift():
            return _Shift(step.pixels)
        case steps.Flip():
            return (v2.RandomVerticalFlip if step.vertical else v2.RandomHorizontalFlip)(step.p)
        case steps.RandomRotation():
            return _Sometimes(step.p, v2.RandomRotation(step.degrees, mode))
        case steps.RandomGrayscale():
            return v2.RandomGrayscale(step.p)
        case steps.ColorJitter():
            return _Sometimes(
                step.p, v2.ColorJitter(step.brightness, step.contrast, step.saturation, step.hue)
            )
        case steps.AutoAugment():
            return _Sometimes(step.p, v2.AutoAugment(v2.AutoAugmentPolicy(step.policy), mode, fill))
        case steps.TrivialAugment():
            return _Sometimes(step.p, v2.TrivialAugmentWide(interpolation=mode, fill=fill))
        case steps.AugMix():
            mix = v2.AugMix(step.severity, step.width, step.depth or -1, step.alpha, fill=fill)
            return _Sometimes(step.p, mix)
        case steps.RandAugment():
            return _Sometimes(step.p, _rand_augment(step, wanted.size, fill))
    raise TypeError(f"{step.name} is not a per-image step.")


def _rand_augment(step: steps.RandAugment, size: tuple[int, int], fill: Any) -> Callable[[Any], Any]:
    from timm.data.auto_augment import rand_augment_transform

    if not re.fullmatch(steps.RAND_AUGMENT_CONFIG, step.config):
        raise UserError(
            f"data.train_transforms: {step.config!r} is not a timm string such as rand-m9-mstd0.5-inc1."
        )
    interpolation = Image.Resampling[step.interpolation.upper()]
    settings = {"translate_const": int(0.45 * min(size)), "img_mean": fill, "interpolation": interpolation}
    return rand_augment_transform(step.config, settings)

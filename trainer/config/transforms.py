"""The steps of an image pipeline, as they are written in YAML."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from trainer.config.registry import Part, Target
from trainer.config.schema import Bound, Count, Fraction, NonNegative, Positive
from trainer.runtime.errors import UserError

if TYPE_CHECKING:
    from trainer.data.transforms.image_steps import Padding, Steps, Zoom

Step = Callable[[Any], Any]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Range = Annotated[tuple[Positive, Positive], Bound("[lowest, highest]", lambda pair: pair[0] <= pair[1])]
CountRange = Annotated[tuple[Count, Count], Bound("[lowest, highest]", lambda pair: pair[0] <= pair[1])]
CropFraction = Annotated[float, Bound("above 0 and at most 1", lambda value: 0 < value <= 1)]
Fill = Literal["noise", "mean", "colour"]

# timm passes over what it cannot parse, or fails with a bare assertion.
RAND_AUGMENT_CONFIG = r"rand(-((m|n|mmax)\d+|inc[01]|(mstd|p)\d+(\.\d+)?|t(3a|3aw|weights)))*"


@dataclass(frozen=True)
class Transform(Part):
    name: str

    def build(self, make: Steps) -> Step:
        """A function from PIL image to PIL image. `make` has the model's size and torchvision's `v2`."""
        raise NotImplementedError


class Sizing(Transform):
    """A step whose result has the size that the model takes."""


class Masking(Transform):
    """A step that hides parts of a normalised batch on the device. `data.transforms.masks` applies it."""

    p: float


@dataclass(frozen=True)
class Resize(Sizing):
    name: Literal["resize"] = "resize"
    interpolation: Interpolation = "bilinear"

    def build(self, make: Steps) -> Step:
        return make.v2.Resize(make.size, make.mode(self.interpolation))


@dataclass(frozen=True)
class Letterbox(Sizing):
    name: Literal["letterbox"] = "letterbox"
    interpolation: Interpolation = "bilinear"

    def build(self, make: Steps) -> Padding:
        return make.letterbox(self.interpolation)


@dataclass(frozen=True)
class RandomShrink(Sizing):
    name: Literal["random_shrink"] = "random_shrink"
    fraction: CropFraction = 0.8
    interpolation: Interpolation = "bilinear"
    p: Fraction = 0.5

    def build(self, make: Steps) -> Padding:
        return make.random_shrink(self.fraction, self.interpolation, self.p)


@dataclass(frozen=True)
class RandomZoom(Sizing):
    name: Literal["random_zoom"] = "random_zoom"
    fraction: CropFraction = 0.6
    margins: CropFraction = 0.25
    interpolation: Interpolation = "bilinear"

    def build(self, make: Steps) -> Zoom:
        return make.random_zoom(self.fraction, self.margins, self.interpolation)


@dataclass(frozen=True)
class CenterCrop(Sizing):
    name: Literal["center_crop"] = "center_crop"
    fraction: CropFraction = 0.875
    interpolation: Interpolation = "bilinear"

    def build(self, make: Steps) -> Step:
        return make.center_crop(self.fraction, self.interpolation)


@dataclass(frozen=True)
class RandomCrop(Sizing):
    name: Literal["random_crop"] = "random_crop"
    fraction: CropFraction = 0.875
    interpolation: Interpolation = "bilinear"

    def build(self, make: Steps) -> Step:
        return make.random_crop(self.fraction, self.interpolation)


@dataclass(frozen=True)
class RandomResizedCrop(Sizing):
    name: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Literal[Interpolation, "random"] = "bilinear"

    def build(self, make: Steps) -> Step:
        return make.with_either(
            self.interpolation,
            lambda mode: make.v2.RandomResizedCrop(make.size, self.scale, self.ratio, mode),
        )


@dataclass(frozen=True)
class RandomShift(Transform):
    name: Literal["random_shift"] = "random_shift"
    pixels: Count = 4

    def build(self, make: Steps) -> Step:
        return make.shift(self.pixels)


@dataclass(frozen=True)
class Flip(Transform):
    name: Literal["flip"] = "flip"
    p: Fraction = 0.5
    vertical: bool = False

    def build(self, make: Steps) -> Step:
        return (make.v2.RandomVerticalFlip if self.vertical else make.v2.RandomHorizontalFlip)(self.p)


@dataclass(frozen=True)
class RandomRotation(Transform):
    name: Literal["random_rotation"] = "random_rotation"
    degrees: NonNegative = 15.0
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0

    def build(self, make: Steps) -> Step:
        return make.sometimes(self.p, make.v2.RandomRotation(self.degrees, make.mode(self.interpolation)))


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    name: Literal["random_grayscale"] = "random_grayscale"
    p: Fraction = 0.1

    def build(self, make: Steps) -> Step:
        return make.v2.RandomGrayscale(self.p)


@dataclass(frozen=True)
class ColorJitter(Transform):
    name: Literal["color_jitter"] = "color_jitter"
    brightness: NonNegative = 0.4
    contrast: NonNegative = 0.4
    saturation: NonNegative = 0.4
    hue: Annotated[float, Bound("from 0 to 0.5", lambda value: 0 <= value <= 0.5)] = 0.0
    p: Fraction = 1.0

    def build(self, make: Steps) -> Step:
        jitter = make.v2.ColorJitter(self.brightness, self.contrast, self.saturation, self.hue)
        return make.sometimes(self.p, jitter)


@dataclass(frozen=True)
class AutoAugment(Transform):
    name: Literal["auto_augment"] = "auto_augment"
    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0

    def build(self, make: Steps) -> Step:
        policy, mode = make.v2.AutoAugmentPolicy(self.policy), make.mode(self.interpolation)
        return make.sometimes(self.p, make.v2.AutoAugment(policy, mode, make.fill))


@dataclass(frozen=True)
class RandAugment(Transform):
    name: Literal["rand_augment"] = "rand_augment"
    config: str = "rand-m9-mstd0.5-inc1"
    interpolation: Literal["nearest", "bilinear", "bicubic", "random"] = "bilinear"
    p: Fraction = 1.0

    def __post_init__(self) -> None:
        if not re.fullmatch(RAND_AUGMENT_CONFIG, self.config):
            raise UserError(
                f"data.train_transforms: {self.config!r} is not a timm string such as rand-m9-mstd0.5-inc1."
            )

    def build(self, make: Steps) -> Step:
        return make.with_either(
            self.interpolation, lambda mode: make.sometimes(self.p, make.rand_augment(self.config, mode))
        )


@dataclass(frozen=True)
class TrivialAugment(Transform):
    name: Literal["trivial_augment"] = "trivial_augment"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0

    def build(self, make: Steps) -> Step:
        mode = make.mode(self.interpolation)
        return make.sometimes(self.p, make.v2.TrivialAugmentWide(interpolation=mode, fill=make.fill))


@dataclass(frozen=True)
class AugMix(Transform):
    name: Literal["aug_mix"] = "aug_mix"
    severity: Annotated[int, Bound("from 1 to 10", lambda value: 1 <= value <= 10)] = 3
    width: Count = 3
    depth: Count | None = None
    alpha: Positive = 1.0
    p: Fraction = 1.0

    def build(self, make: Steps) -> Step:
        mix = make.v2.AugMix(self.severity, self.width, self.depth or -1, self.alpha, fill=make.fill)
        return make.sometimes(self.p, mix)


@dataclass(frozen=True)
class RandomErasing(Masking):
    name: Literal["random_erasing"] = "random_erasing"
    p: Fraction = 0.25
    scale: Range = (0.02, 1 / 3)
    ratio: Range = (0.3, 3.3)
    fill: Fill = "noise"


@dataclass(frozen=True)
class Cutout(Masking):
    name: Literal["cutout"] = "cutout"
    p: Fraction = 1.0
    holes: Count = 1
    pixels: Count = 16
    fill: Fill = "mean"


@dataclass(frozen=True)
class GridMask(Masking):
    name: Literal["grid_mask"] = "grid_mask"
    p: Fraction = 1.0
    period: CountRange = (96, 224)
    band: Fraction = 0.5
    keep_bands: bool = True


@dataclass(frozen=True)
class HideAndSeek(Masking):
    name: Literal["hide_and_seek"] = "hide_and_seek"
    p: Fraction = 0.8
    cells: Annotated[tuple[Count, ...], Bound("one size or more", bool)] = (16, 32, 44, 56)
    hidden: Fraction = 0.5


@dataclass(frozen=True, kw_only=True)
class CustomTransform(Target, Transform):
    name: Literal["custom"] = "custom"
    section = "data.train_transforms"

    def build(self, make: Steps) -> Step:
        return make.custom(self)


EvalSteps = tuple[Resize | Letterbox | CenterCrop | CustomTransform, ...]
# As the first step of training, these know how far a JPEG file may be reduced while it is decoded.
DECODING_FAST = (RandomResizedCrop, RandomZoom, RandomShrink, Letterbox)

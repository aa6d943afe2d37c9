"""The steps of an image pipeline, as they are written in YAML."""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainer.config.schema import Bound, Count, Fraction, NonNegative, Positive

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Range = Annotated[tuple[Positive, Positive], Bound("[lowest, highest]", lambda pair: pair[0] <= pair[1])]


@dataclass(frozen=True)
class Resize:
    name: Literal["resize"] = "resize"
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class CenterCrop:
    name: Literal["center_crop"] = "center_crop"
    fraction: Annotated[float, Bound("above 0 and at most 1", lambda value: 0 < value <= 1)] = 0.875
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class RandomResizedCrop:
    name: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class RandomShift:
    name: Literal["random_shift"] = "random_shift"
    pixels: Count = 4


@dataclass(frozen=True)
class Flip:
    name: Literal["flip"] = "flip"
    p: Fraction = 0.5
    vertical: bool = False


@dataclass(frozen=True)
class ColorJitter:
    name: Literal["color_jitter"] = "color_jitter"
    brightness: NonNegative = 0.4
    contrast: NonNegative = 0.4
    saturation: NonNegative = 0.4
    hue: Annotated[float, Bound("from 0 to 0.5", lambda value: 0 <= value <= 0.5)] = 0.0
    p: Fraction = 1.0


@dataclass(frozen=True)
class AutoAugment:
    name: Literal["auto_augment"] = "auto_augment"
    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class RandAugment:
    name: Literal["rand_augment"] = "rand_augment"
    config: str = "rand-m9-mstd0.5-inc1"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class TrivialAugment:
    name: Literal["trivial_augment"] = "trivial_augment"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class RandomErasing:
    name: Literal["random_erasing"] = "random_erasing"
    p: Fraction = 0.25
    scale: Range = (0.02, 1 / 3)
    ratio: Range = (0.3, 3.3)
    fill: Literal["noise", "mean"] = "noise"


Sizing = Resize | CenterCrop | RandomResizedCrop
Transform = (
    Sizing | RandomShift | Flip | ColorJitter | AutoAugment | RandAugment | TrivialAugment | RandomErasing
)

"""The steps of an image pipeline, as they are written in YAML."""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainer.config.schema import Bound, Count, Fraction, NonNegative, Positive

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Range = Annotated[tuple[Positive, Positive], Bound("[lowest, highest]", lambda pair: pair[0] <= pair[1])]
CountRange = Annotated[tuple[Count, Count], Bound("[lowest, highest]", lambda pair: pair[0] <= pair[1])]
CropFraction = Annotated[float, Bound("above 0 and at most 1", lambda value: 0 < value <= 1)]
Fill = Literal["noise", "mean", "colour"]

# timm passes over what it cannot parse, or fails with a bare assertion.
RAND_AUGMENT_CONFIG = r"rand(-((m|n|mmax)\d+|inc[01]|(mstd|p)\d+(\.\d+)?|t(3a|3aw|weights)))*"


@dataclass(frozen=True)
class Resize:
    name: Literal["resize"] = "resize"
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class CenterCrop:
    name: Literal["center_crop"] = "center_crop"
    fraction: CropFraction = 0.875
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class RandomCrop:
    name: Literal["random_crop"] = "random_crop"
    fraction: CropFraction = 0.875
    interpolation: Interpolation = "bilinear"


@dataclass(frozen=True)
class RandomResizedCrop:
    name: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Literal[Interpolation, "random"] = "bilinear"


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
class RandomRotation:
    name: Literal["random_rotation"] = "random_rotation"
    degrees: NonNegative = 15.0
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class RandomGrayscale:
    name: Literal["random_grayscale"] = "random_grayscale"
    p: Fraction = 0.1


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
    interpolation: Literal["nearest", "bilinear", "bicubic", "random"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class TrivialAugment:
    name: Literal["trivial_augment"] = "trivial_augment"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    p: Fraction = 1.0


@dataclass(frozen=True)
class AugMix:
    name: Literal["aug_mix"] = "aug_mix"
    severity: Annotated[int, Bound("from 1 to 10", lambda value: 1 <= value <= 10)] = 3
    width: Count = 3
    depth: Count | None = None
    alpha: Positive = 1.0
    p: Fraction = 1.0


@dataclass(frozen=True)
class RandomErasing:
    name: Literal["random_erasing"] = "random_erasing"
    p: Fraction = 0.25
    scale: Range = (0.02, 1 / 3)
    ratio: Range = (0.3, 3.3)
    fill: Fill = "noise"


@dataclass(frozen=True)
class Cutout:
    name: Literal["cutout"] = "cutout"
    p: Fraction = 1.0
    holes: Count = 1
    pixels: Count = 16
    fill: Fill = "mean"


@dataclass(frozen=True)
class GridMask:
    name: Literal["grid_mask"] = "grid_mask"
    p: Fraction = 1.0
    period: CountRange = (96, 224)
    band: Fraction = 0.5
    keep_bands: bool = True


@dataclass(frozen=True)
class HideAndSeek:
    name: Literal["hide_and_seek"] = "hide_and_seek"
    p: Fraction = 0.8
    cells: Annotated[tuple[Count, ...], Bound("one size or more", bool)] = (16, 32, 44, 56)
    hidden: Fraction = 0.5


Sizing = Resize | CenterCrop | RandomCrop | RandomResizedCrop
Policy = AutoAugment | RandAugment | TrivialAugment | AugMix
Masking = RandomErasing | Cutout | GridMask | HideAndSeek  # These act on the normalised image.
Transform = Sizing | RandomShift | Flip | RandomRotation | RandomGrayscale | ColorJitter | Policy | Masking

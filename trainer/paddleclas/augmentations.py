"""Converts the transform_ops that change an image but not its size."""

import re
from typing import Any, Literal

from trainer.config import transforms as steps
from trainer.config.schema import Count, Fraction, Natural, NonNegative, Positive
from trainer.paddleclas.ledger import Section

_MEAN_FILL = "corners that an operation uncovers take the mean colour"


def convert(name: str, settings: Section, normalised: bool) -> list[steps.Transform]:
    match name:
        case "RandFlipImage":
            code = settings.get("flip_code", int, 1)
            if code == -1:
                settings.approximate("flip_code", "the two flips are drawn one by one, not together")
                return [steps.Flip(), steps.Flip(vertical=True)]
            if code not in (0, 1):
                settings.refuse_value("flip_code", f"expected 1, 0 or -1, got {code}")
            return [steps.Flip(vertical=code == 0)]
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            return [steps.Flip(p=settings.get("prob", Fraction, 0.5), vertical="Vertical" in name)]
        case "ColorJitter":
            keys = ("brightness", "contrast", "saturation", "hue")
            strengths = {key: settings.get(key, NonNegative, 0.0) for key in keys}
            return [steps.ColorJitter(**strengths, p=_probability(settings, "prob", 1.0))]
        case "RandomGrayscale":
            return [steps.RandomGrayscale(p=settings.get("p", Fraction, 0.1))]
        case "RandomRotation":
            degrees = settings.need("degrees", NonNegative, 0.0)
            resampling = settings.get("interpolation", Literal["nearest", "bilinear", "bicubic"], "nearest")
            p = _probability(settings, "prob", 0.5)
            return [steps.RandomRotation(degrees=degrees, interpolation=resampling, p=p)]
        case "AutoAugment":
            settings.approximate(None, f"it is torchvision's ImageNet policy, and {_MEAN_FILL}", minor=True)
            return [steps.AutoAugment()]
        case "TimmAutoAugment":
            return _timm_policy(settings)
        case "RandAugment" | "RandAugmentV2" | "RandAugmentV3":
            return [_rand_augment(name, settings)]
        case "AugMix":
            return [_aug_mix(settings)]
        case "PCALighting" if not normalised:
            settings.no_effect(None, "PaddleClas adds it to pixels from 0 to 255, far less than one level")
            return []
        case "RandomErasing":
            return [_erasing(settings)]
        case "Cutout":
            return [_cutout(settings)]
        case "GridMask":
            return [_grid_mask(settings)]
        case "HideAndSeek":
            settings.approximate(None, "it hides square cells, as in the paper; PaddleClas mixes up the axes")
            return [steps.HideAndSeek()]
    settings.refuse(None, "this transform has no counterpart", cause=f"the transform {name}")
    return []


def _probability(settings: Section, key: str, default: float) -> float:
    return min(1.0, settings.get(key, NonNegative, default))


def _policy_interpolation(settings: Section) -> Any:
    return settings.get("interpolation", Literal["nearest", "bilinear", "bicubic", "random"], "bicubic")


def _timm_policy(settings: Section) -> list[steps.Transform]:
    if "config_str" in settings.values and "config_str" not in settings:
        settings.no_effect(None, "config_str is empty")
        return []
    config = settings.get("config_str", str, "rand-m9-mstd0.5-inc1")
    if not re.fullmatch(steps.RAND_AUGMENT_CONFIG, config):
        note = f"{config!r} has no counterpart. Use a RandAugment string such as rand-m9-mstd0.5-inc1"
        settings.refuse("config_str", note, cause="a timm policy other than RandAugment")
    settings.no_effect("img_size", "shifts follow the size of the images")
    if "mean" in settings:
        settings.approximate("mean", _MEAN_FILL, minor=True)
    interpolation = _policy_interpolation(settings)
    p = _probability(settings, "prob", 1.0)
    return [steps.RandAugment(config=config, interpolation=interpolation, p=p)]


def _rand_augment(name: str, settings: Section) -> steps.RandAugment:
    increasing = name == "RandAugmentV3"
    magnitude = round(settings.get("magnitude", NonNegative, 3 if increasing else 5))
    config = f"rand-m{magnitude}-n{settings.get('num_layers', Count, 2)}-p1"
    if increasing:
        config += "-inc1"
    if magnitude > 10:
        config += f"-mmax{magnitude}"
    settings.no_effect("progress_magnitude", "only Global.train_mode reads it")
    if "fillcolor" in settings:
        settings.approximate("fillcolor", _MEAN_FILL, minor=True)
    settings.approximate(None, "it is timm's RandAugment, whose operations and their ranges differ a little")
    return steps.RandAugment(config=config, interpolation=_policy_interpolation(settings))


def _aug_mix(settings: Section) -> steps.AugMix:
    settings.approximate(None, "it is torchvision's AugMix, whose operations differ a little")
    depth = settings.get("mixture_depth", int, 1)
    return steps.AugMix(
        severity=settings.get("aug_severity", Count, 1),
        width=settings.get("mixture_width", Count, 3),
        depth=depth if depth > 0 else None,
        alpha=settings.get("aug_prob_coeff", Positive, 0.1),
        p=_probability(settings, "prob", 0.5),
    )


def _erasing(settings: Section) -> steps.RandomErasing:
    ratio = settings.get("r1", Positive, 0.3)
    mode = settings.get("mode", Literal["const", "rand", "pixel"], "const")
    if not settings.get("use_log_aspect", bool, False):
        settings.approximate("use_log_aspect", "the aspect ratio is log-uniform, not uniform", minor=True)
    if settings.get("attempt", Count, 100) != 10:
        settings.approximate("attempt", "ten patches are tried for one that fits", minor=True)
    if mode != "const":
        settings.no_effect("mean", "only mode const reads it")
    elif any(settings.get("mean", tuple[float, ...], ())):
        settings.approximate("mean", "the patch takes the mean colour")
    fills: dict[str, steps.Fill] = {"const": "mean", "rand": "colour", "pixel": "noise"}
    return steps.RandomErasing(
        p=_probability(settings, "EPSILON", 0.5),
        scale=(settings.get("sl", Positive, 0.02), settings.get("sh", Positive, 0.4)),
        ratio=(min(ratio, round(1 / ratio, 4)), max(ratio, round(1 / ratio, 4))),
        fill=fills[mode],
    )


def _cutout(settings: Section) -> steps.Cutout:
    random = "fill_value" in settings.values and settings.values["fill_value"] in ("none", "None", None)
    if settings.get("fill_value", Any, 0) not in (0, [0, 0, 0]) and not random:
        settings.approximate("fill_value", "the holes take the mean colour")
    return steps.Cutout(
        holes=settings.get("n_holes", Count, 1),
        pixels=settings.get("length", Count, 112),
        fill="colour" if random else "mean",
    )


def _grid_mask(settings: Section) -> steps.GridMask:
    note = "its probability is constant; in PaddleClas it is meant to rise from 0 over 240 epochs"
    settings.approximate(None, note)
    if settings.get("rotate", Natural, 1) > 1:
        settings.approximate("rotate", "the grid is not rotated")
    shortest = settings.get("d1", Count, 96)
    return steps.GridMask(
        p=_probability(settings, "prob", 1.0),
        period=(shortest, max(shortest, settings.get("d2", Count, 224) - 1)),
        band=settings.get("ratio", Fraction, 0.5),
        keep_bands=settings.get("mode", int, 0) == 1,
    )

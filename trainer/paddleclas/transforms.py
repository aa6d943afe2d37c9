"""Converts a list of transform_ops. The operators that set the size and the normalisation are here."""

from dataclasses import dataclass, field
from typing import Any

from trainer.config import transforms as steps
from trainer.config.schema import Count, Natural, Positive
from trainer.config.transforms import Transform
from trainer.models.paddleclas.catalogue import IMAGENET
from trainer.paddleclas import augmentations
from trainer.paddleclas.ledger import Section

Size = tuple[int, int]  # (height, width)

_PILLOW = "Pillow decodes and resizes, and smooths more than OpenCV when it shrinks an image"
_LABEL_MAKERS = ("RandomRot90", "BlurImage")


@dataclass
class Chain:
    """The converted form of a list of operators. The mean and std are for RGB pixels in [0, 1]."""

    steps: list[Transform] = field(default_factory=list)
    size: Size | None = None
    mean: tuple[float, ...] = (0.0,) * 3
    std: tuple[float, ...] = (round(1 / 255, 9),) * 3
    bgr: bool = False


def convert_chain(section: Section, key: str, training: bool, multi_scale: Size | None = None) -> Chain:
    """`multi_scale` is one of the sizes that a MultiScaleDataset puts in place of its operators' settings."""
    reader = _Reader(training)
    for name, settings in section.operators(key):
        if multi_scale and name in ("RandCropImage", "ResizeImage", "CropImage"):
            settings.leave_rest("MultiScaleDataset replaces this operator's settings with the sampler's size")
            settings = Section(settings.ledger, {"size": list(multi_scale[::-1])}, settings.place)
        reader.read(name, settings)
    return reader.finish()


def _size(settings: Section, width_first: bool = True) -> Size:
    """An operator's size. PaddleClas's own operators put the width first, and paddle.vision's the height."""
    size = settings.need("size", Count | tuple[Count, Count], 224)
    return (size, size) if isinstance(size, int) else size[::-1] if width_first else size


class _Reader:
    """Converts operators one by one. A resize and a later crop become one step, so a resize is remembered."""

    def __init__(self, training: bool) -> None:
        self.chain, self.training = Chain(), training
        self.normalised, self.scale = False, 1.0
        self.resize: tuple[Section, int, Any] | None = None  # its settings, place and interpolation
        self.short_side: int | None = None
        self.padding: tuple[Section, int] | None = None
        self.masks: list[Transform] = []

    def read(self, name: str, settings: Section) -> None:
        match name:
            case "DecodeImage":
                self._decode(settings)
            case "ToCHWImage":
                pass
            case "ToTensor":
                self.scale = 1 / 255
                self._set_statistics(self.scale, (0.0,) * 3, (1.0,) * 3)
            case "NormalizeImage" | "Normalize":
                self._normalize(name, settings)
            case "ResizeImage" | "Resize":
                self._resize(name, settings)
            case "CropImage" | "CenterCrop":
                self._crop(settings, _size(settings, width_first=name == "CropImage"), centred=True)
            case "CropImageAtRatio":
                side, pad = settings.need("size", Count, 224), settings.need("pad", Natural, 0)
                fraction = _ratio(side, side + pad)
                step = steps.CenterCrop(fraction=fraction, interpolation=_resampling(settings))
                self._sized(settings, step, (side, side))
            case _ if name in _LABEL_MAKERS:
                settings.refuse(None, "it makes the labels, which must come from the list here")
            case _ if not self.training:
                settings.refuse(None, "evaluation here only resizes, crops the centre and normalises")
            case "RandCropImage" | "RandomResizedCrop":
                self._random_resized_crop(name, settings)
            case "RandomCropImage" | "RandCropImageV2" | "RandomCrop":
                self._crop(settings, _size(settings, width_first=name != "RandomCrop"), centred=False)
            case "Pad" | "Padv2" | "Pad_paddle_vision":
                self._pad(name, settings)
            case _:
                self._augment(name, settings)

    def finish(self) -> Chain:
        if self.padding:
            self.padding[0].refuse(None, "padding converts only with a random crop back to the size after it")
        if self.resize and self.short_side:
            self.resize[0].approximate("resize_short", "no crop follows, so the centre square is cut out")
        self.chain.steps += self.masks
        return self.chain

    def _decode(self, settings: Section) -> None:
        to_rgb, as_array = settings.get("to_rgb", bool, True), settings.get("to_np", bool, True)
        opencv = _backend(settings) == "cv2"
        settings.get("channel_first", bool)
        self.chain.bgr = not to_rgb if as_array else opencv
        if self.chain.bgr:
            settings.approximate("to_rgb", "images are RGB here, not BGR, in training and in evaluation")

    def _normalize(self, name: str, settings: Section) -> None:
        if name == "NormalizeImage":
            self.scale *= settings.get("scale", Positive, 1 / 255)
            settings.get("order", str)
            settings.no_effect("output_fp16", "the precision policy casts the images")
            if settings.get("channel_num", Count, 3) != 3:
                settings.no_effect("channel_num", "images are not padded with a channel of zeros")
        mean, std = IMAGENET if name == "NormalizeImage" else ((0.0,) * 3, (1.0,) * 3)
        mean = settings.get("mean", tuple[float, float, float], mean)
        std = settings.get("std", tuple[Positive, Positive, Positive], std)
        if self.normalised:
            settings.refuse(None, "images are normalised once here")
        self._set_statistics(self.scale, mean, std)
        self.normalised = True

    def _set_statistics(self, scale: float, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        # Configs write 1/255 as 0.00392157.
        unit = 1.0 if abs(255 * scale - 1) < 1e-5 else 255 * scale
        order = slice(None, None, -1 if self.chain.bgr else 1)
        self.chain.mean = tuple(round(value / unit, 9) for value in mean[order])
        self.chain.std = tuple(round(value / unit, 9) for value in std[order])

    def _sized(self, settings: Section, step: Transform, size: Size) -> None:
        if self.chain.size:
            note = "images are brought to one size here, so the resize or crop before this one is left out"
            settings.approximate(None, note)
            self.chain.steps = [each for each in self.chain.steps if not isinstance(each, steps.Sizing)]
        self.chain.steps.append(step)
        self.chain.size, self.resize, self.short_side = size, None, None

    def _resize(self, name: str, settings: Section) -> None:
        interpolation = _resampling(settings)
        settings.get("return_numpy", bool)
        short_side = settings.get("resize_short", int, 0)
        if name == "Resize" and isinstance(size := settings.get("size", Count | tuple[Count, Count]), int):
            short_side = size
        if short_side > 0:
            if name == "ResizeImage":
                settings.no_effect("size", "resize_short replaces it, as in PaddleClas")
            step = steps.CenterCrop(fraction=1.0, interpolation=interpolation)
            self._sized(settings, step, (short_side, short_side))
            self.short_side = short_side
        else:
            size = _size(settings, width_first=name == "ResizeImage")
            self._sized(settings, steps.Resize(interpolation=interpolation), size)
        self.resize = settings, len(self.chain.steps) - 1, interpolation

    def _crop(self, settings: Section, size: Size, centred: bool) -> None:
        settings.no_effect("pad_if_needed", "images are resized to cover the crop")
        if self.padding and not centred and size == self.chain.size:
            self.chain.steps.append(steps.RandomShift(pixels=self.padding[1]))
            self.padding = None
            return
        if size == self.chain.size and not self.short_side:
            return
        if not (self.resize and self.chain.size):
            settings.refuse(None, "a crop converts only after a resize. Put a ResizeImage before it")
            return
        (height, width), (_, index, interpolation) = self.chain.size, self.resize
        fraction = max(_ratio(size[0], height), _ratio(size[1], width))
        if fraction > 1:
            settings.approximate(None, "the crop is larger than the resized image, which is enlarged to fit")
        elif not self.short_side:
            settings.approximate(None, "the resize before this crop keeps the aspect ratio here")
        elif size[0] != size[1]:
            note = f"images are resized until the crop is {fraction:.0%} of the tighter side"
            settings.approximate(None, note)
        kind = steps.CenterCrop if centred else steps.RandomCrop
        if index < len(self.chain.steps) - 1:
            settings.approximate(None, "the crop happens with the resize, before the steps between them")
        self.chain.steps[index] = kind(fraction=min(1.0, fraction), interpolation=interpolation)
        self.chain.size, self.resize, self.short_side = size, None, None

    def _random_resized_crop(self, name: str, settings: Section) -> None:
        step = steps.RandomResizedCrop(
            scale=settings.get("scale", steps.Range, (0.08, 1.0)),
            ratio=settings.get("ratio", steps.Range, (3 / 4, 4 / 3)),
            interpolation=_resampling(settings, may_be_random=True),
        )
        if name == "RandCropImage":
            settings.get("use_log_aspect", bool)
            settings.no_effect("progress_size", "only Global.train_mode reads it")
            note = "the aspect ratio is log-uniform, and a crop that does not fit is drawn again, not shrunk"
            settings.approximate(None, note, minor=True)
        self._sized(settings, step, _size(settings, width_first=name == "RandCropImage"))

    def _pad(self, name: str, settings: Section) -> None:
        if name == "Padv2":
            padded, inner = _size(settings), self.chain.size or (0, 0)
            settings.no_effect("size_divisor", "size replaces it, as in PaddleClas")
            margins = {outer - side for outer, side in zip(padded, inner, strict=True)}
            pixels = max(margins) // 2
            if settings.get("pad_mode", int, 0) != 1 or margins != {2 * pixels}:
                settings.approximate(None, f"each side is padded by {pixels} pixels")
            black = settings.get("fill_value", float | tuple[float, ...], 127.5) in (0, (0, 0, 0))
        else:
            pixels = settings.need("padding", Natural, 1)
            settings.get("backend", str)
            black = (
                not settings.get("fill", float, 0)
                and settings.get("padding_mode", str, "constant") == "constant"
            )
        if not black:
            settings.approximate(None, "the padding is black")
        if pixels > 0:
            self.padding = settings, pixels

    def _augment(self, name: str, settings: Section) -> None:
        for step in augmentations.convert(name, settings, self.normalised):
            if getattr(step, "p", 1) == 0:
                settings.no_effect(None, "its probability is 0")
            elif isinstance(step, steps.Masking):
                self.masks.append(step)
                if not self.normalised:
                    note = "it acts last, on the normalised image, where 0 is the mean colour"
                    settings.approximate(None, note)
            else:
                self.chain.steps.append(step)
                if self.normalised and not isinstance(step, steps.Flip):
                    settings.approximate(None, "it acts before the normalisation, not after it")


def _ratio(part: int, whole: int) -> float:
    return round(part / whole, 6)


def _backend(settings: Section) -> str:
    return settings.get("backend", str, "cv2").lower()


def _resampling(settings: Section, may_be_random: bool = False) -> Any:
    if _backend(settings) == "cv2":
        settings.approximate(None, _PILLOW, minor=True)
    name = settings.get("interpolation", str, "bilinear").lower()
    if name in ("nearest", "bilinear", "bicubic", "lanczos") or (name == "random" and may_be_random):
        return name
    if name in ("area", "box", "hamming", "random"):
        settings.approximate("interpolation", f"bilinear stands in for {name}")
    else:
        settings.refuse_value("interpolation", f"{name!r} is no interpolation")
    return "bilinear"

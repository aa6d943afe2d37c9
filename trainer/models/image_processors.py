"""Finds what an image processor of transformers does by running it, since its settings interact."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config.transforms import CenterCrop, Interpolation, Resize

_INTERPOLATIONS: dict[int, Interpolation] = {
    Image.Resampling.NEAREST: "nearest",
    Image.Resampling.BICUBIC: "bicubic",
    Image.Resampling.LANCZOS: "lanczos",
}
_PROBE_SIZE = (1536, 1024)  # the width and height of the image on which a processor's crop is measured


def statistics(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std of an image processor, in RGB order."""
    colours = _processed_colours(processor)
    black, white, _ = colours.flip(1) if _is_bgr(colours) else colours
    std = 1 / (white - black)
    return _rounded(-black * std), _rounded(std)


def reads_bgr(processor: Any) -> bool:
    return _is_bgr(_processed_colours(processor))


def geometry(processor: Any) -> tuple[tuple[int, int], tuple[Resize | CenterCrop, ...]] | tuple[None, None]:
    """The height and width of an image processor's output, and the steps that crop as it does.

    Both are None if the output's size depends on the image.
    """
    # An image that gets brighter from top to bottom shows, by its slope, how far it has been enlarged.
    width, height = _PROBE_SIZE
    ramp = np.broadcast_to(np.arange(height)[:, None] * 256 // height, (height, width)).astype(np.uint8)
    downwards, across = (_processed(processor, Image.fromarray(each))[1] for each in (ramp, ramp.T))
    if downwards.shape != across.shape:
        return None, None
    black, white, _ = _processed_colours(processor)[:, 1].tolist()
    size = (downwards.shape[0], downwards.shape[1])
    inner = downwards[size[0] // 8 : -size[0] // 8, size[1] // 2].numpy()  # The edges may be padding.
    slope = np.polyfit(np.arange(len(inner)), inner, 1)[0] * 255 / (white - black)
    fraction = min(1.0, size[0] / round(256 / slope))
    interpolation = _INTERPOLATIONS.get(processor.resample, "bilinear")
    # A processor that keeps the proportions shows two thirds as much of the probe's width as of its height.
    wide = _processed(processor, Image.fromarray(ramp.T).resize(_PROBE_SIZE))[1, size[0] // 2]
    squashes = wide.max() - wide.min() > 0.85 * fraction * (white - black)
    return size, evaluation_steps(fraction, interpolation, bool(squashes))


def evaluation_steps(fraction: float, mode: Interpolation, squashes: bool) -> tuple[Resize | CenterCrop, ...]:
    """The steps that show `fraction` of an image, which first loses its proportions if it `squashes`."""
    crop = CenterCrop(fraction=fraction, interpolation=mode)
    if not squashes:
        return (crop,)
    return (Resize(interpolation=mode),) if fraction == 1 else (Resize(interpolation=mode), crop)


def _processed(processor: Any, image: Image.Image) -> Tensor:
    return processor([image.convert("RGB")], return_tensors="pt")["pixel_values"][0].double()


def _processed_colours(processor: Any) -> Tensor:
    """An image processor's output for a black, a white and a red image."""
    plain = (Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red"))
    pixels = torch.stack([_processed(processor, image) for image in plain])
    return pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]


def _is_bgr(colours: Tensor) -> bool:
    return int((colours[2] - colours[0]).argmax()) == 2


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, 6) + 0.0 for value in values.tolist())

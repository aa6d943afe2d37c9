"""Steps that hide parts of one normalised image, in place. Zero is the mean colour there."""

import functools
import random
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms import v2

from trainer import device as hardware
from trainer.config import transforms as steps


def build_mask(step: steps.Masking) -> Callable[[Tensor], object]:
    match step:
        case steps.RandomErasing():
            value = "random" if step.fill == "noise" else 0
            return functools.partial(_erase, step, v2.RandomErasing(step.p, step.scale, step.ratio, value))
        case steps.Cutout():
            return functools.partial(_cutout, step)
        case steps.GridMask():
            return functools.partial(_grid_mask, step)
        case steps.HideAndSeek():
            return functools.partial(_hide_and_seek, step)


def _erase(step: steps.RandomErasing, drawer: v2.RandomErasing, image: Tensor) -> None:
    """torchvision draws the patch, but would copy it to the device in a way that waits for that."""
    if torch.rand(1) >= step.p or (patch := drawer.make_params([image]))["v"] is None:
        return
    fill = torch.randn(len(image), 1, 1) if step.fill == "colour" else patch["v"]
    top, left = patch["i"], patch["j"]
    image[:, top : top + patch["h"], left : left + patch["w"]] = hardware.upload(fill, image.device)


def _cutout(step: steps.Cutout, image: Tensor) -> None:
    if random.random() >= step.p:
        return
    for _ in range(step.holes):
        # The centre is anywhere in the image, so a hole may reach over an edge.
        top, left = (random.randrange(side) - step.pixels // 2 for side in image.shape[1:])
        hole = image[:, max(0, top) : top + step.pixels, max(0, left) : left + step.pixels]
        if step.fill == "mean":
            hole.zero_()
        else:
            shape = hole.shape if step.fill == "noise" else (len(image), 1, 1)
            hole.copy_(torch.randn(shape, device=image.device))


def _grid_mask(step: steps.GridMask, image: Tensor) -> None:
    if random.random() >= step.p:
        return
    period = random.randint(*step.period)
    band = int(period * step.band + 0.5)
    rows, columns = (
        (torch.arange(side, device=image.device) + random.randrange(period)) % period < band
        for side in image.shape[1:]
    )
    on_a_band = rows[:, None] | columns
    image.masked_fill_(~on_a_band if step.keep_bands else on_a_band, 0)


def _hide_and_seek(step: steps.HideAndSeek, image: Tensor) -> None:
    if random.random() >= step.p:
        return
    cell = random.choice(step.cells)
    rows, columns = (torch.arange(side, device=image.device) // cell for side in image.shape[1:])
    hidden = torch.rand([-(-side // cell) for side in image.shape[1:]], device=image.device) < step.hidden
    image.masked_fill_(hidden[rows[:, None], columns], 0)

"""Steps that hide parts of normalised images, in place. Zero is the mean colour there.

The host draws the places for a whole batch, and a few ops on the device apply them.
"""

import math
import random

import numpy as np
import torch
from torch import Tensor

from trainer.config import transforms as steps
from trainer.runtime import device as hardware

_ATTEMPTS = 10  # to draw a patch that fits, as in torchvision


def apply_mask(step: steps.Masking, images: Tensor) -> None:
    draws = np.random.default_rng(random.getrandbits(64))
    chosen = draws.random(len(images)) < step.p
    match step:
        case steps.RandomErasing():
            _erase(step, images, np.flatnonzero(chosen), draws)
        case steps.Cutout():
            _cutout(step, images, np.flatnonzero(chosen), draws)
        case steps.GridMask():
            _grid_mask(step, images, chosen, draws)
        case steps.HideAndSeek():
            _hide_and_seek(step, images, chosen, draws)


def _upload(values: np.ndarray, like: Tensor) -> Tensor:
    return hardware.upload(torch.from_numpy(values), like.device)


def _erase(step: steps.RandomErasing, images: Tensor, which: np.ndarray, draws: np.random.Generator) -> None:
    size, shape = np.array(images.shape[2:]), (len(which), _ATTEMPTS)
    area = size.prod() * draws.uniform(*step.scale, shape)
    aspect = np.exp(draws.uniform(math.log(step.ratio[0]), math.log(step.ratio[1]), shape))
    attempts = np.sqrt(np.stack([area * aspect, area / aspect], axis=-1)).round().astype(np.int64)
    fits = (attempts < size).all(-1)
    sides = attempts[np.arange(len(which)), fits.argmax(1)] * fits.any(1, keepdims=True)
    corners = draws.integers(0, size - sides + 1)
    _fill_boxes(images, which, corners, corners + sides, step.fill)


def _cutout(step: steps.Cutout, images: Tensor, which: np.ndarray, draws: np.random.Generator) -> None:
    size = np.array(images.shape[2:])
    for _ in range(step.holes):  # In turn, since holes may overlap.
        # The centre is anywhere in the image, so a hole may reach over an edge.
        corners = draws.integers(0, size, (len(which), 2)) - step.pixels // 2
        _fill_boxes(images, which, corners.clip(0), np.minimum(corners + step.pixels, size), step.fill)


def _fill_boxes(images: Tensor, which: np.ndarray, starts: np.ndarray, ends: np.ndarray, fill: str) -> None:
    """Fills one box in each image of `which`. The work grows with the boxes' area, not the batch's."""
    (heights, widths), (count, channels, _, width) = (ends - starts).T, images.shape
    heights = heights * (widths > 0)
    box = np.repeat(np.arange(len(which)), heights)  # of each row of pixels that is filled
    if not len(box):
        return
    y, lengths = np.arange(len(box)) - (heights.cumsum() - heights - starts[:, 0])[box], widths[box]
    total, before = int(lengths.sum()), lengths.cumsum() - lengths
    # From one filled pixel to the next, the place in the batch grows by 1, except where a row starts.
    firsts = (which[box] * images.shape[2] + y) * width + starts[box, 1]
    before, jumps = _upload(np.stack([before, np.diff(firsts - before, prepend=1) + 1]), images)
    place = before.new_ones(total).index_copy_(0, before, jumps).cumsum_(0)
    owner = place // (images.shape[2] * width)
    place -= owner * (images.shape[2] * width)
    if fill == "noise":
        values = torch.randn(total, channels, dtype=images.dtype, device=images.device)
    elif fill == "colour":
        values = torch.randn(count, channels, dtype=images.dtype, device=images.device)[owner]
    else:
        values = images.new_zeros(())
    images.permute(0, 2, 3, 1).view(count, -1, channels)[owner, place] = values


def _grid_mask(step: steps.GridMask, images: Tensor, chosen: np.ndarray, draws: np.random.Generator) -> None:
    period = draws.integers(*step.period, (len(images), 1), endpoint=True)
    band, sides = (period * step.band + 0.5).astype(np.int64), images.shape[2:]
    lines = np.hstack([(np.arange(side) + draws.integers(period)) % period < band for side in sides])
    # An image that is left alone is all bands if those are kept, and has none if they are hidden.
    lines = np.where(chosen[:, None], lines, step.keep_bands)
    rows, columns = _upload(lines, images).split(list(sides), dim=1)
    on_a_band = rows[:, None, :, None] | columns[:, None, None, :]
    images.masked_fill_(~on_a_band if step.keep_bands else on_a_band, 0)


def _hide_and_seek(
    step: steps.HideAndSeek, images: Tensor, chosen: np.ndarray, draws: np.random.Generator
) -> None:
    count, _, height, width = images.shape
    cell, applies = _upload(np.stack([draws.choice(step.cells, count), chosen])[:, :, None], images)
    rows, columns = (torch.arange(side, device=images.device) // cell for side in (height, width))
    most = [-(-side // min(step.cells)) for side in (height, width)]
    hidden = torch.rand(count, *most, device=images.device) < applies[:, :, None] * step.hidden
    hidden = hidden.gather(2, columns[:, None, :].expand(-1, most[0], -1))
    images.masked_fill_(hidden[torch.arange(count, device=images.device)[:, None], rows][:, None], 0)

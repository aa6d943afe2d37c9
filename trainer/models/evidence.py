"""Finds the places of an input that raise a class's score, in a network of any design.

Each layer whose output is a grid of places gives a map. A place counts by how much the score would fall, to
the first order, if it looked like that layer's average place. Late layers know what matters and early ones
where exactly it is, so the maps of all layers are added. No layer need be named.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.ensemble import Ensemble
from trainer.models.factory import logits_of

Size = tuple[int, int]
Score = Callable[[Tensor], Tensor]  # from logits to one number for each image

_MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the patches
# A mark that saturates a layer has no gradient, so the image is also shown with these shares of its contrast.
_CONTRASTS = (1.0, 0.5, 0.2)
_FINEST = 32  # places along a side. A finer grid is pooled, since gradients there are mostly noise.
_COVERED_PLACES = 14  # along a side, for a model without gradients


class _Grid(NamedTuple):
    size: Size
    as_planes: Callable[[Tensor], Tensor]  # gives [channel, row, column] from a layer's output for one image


def evidence(model: nn.Module, image: Tensor, score: Score) -> Tensor:
    """A map of the input's size, with no value below 0. `image` is a batch of one."""
    if isinstance(model, Ensemble):
        return torch.stack([evidence(*each, score) for each in model.with_inputs(image)]).sum(0)
    size, plain = image.shape[2:], image.mean((2, 3), keepdim=True)
    by_size: dict[Size, list[Tensor]] = {}
    for contrast in _CONTRASTS:
        for each in _of_layers(model, plain.lerp(image, contrast), score):
            by_size.setdefault((each.shape[0], each.shape[1]), []).append(each / contrast)
    maps = [_combined(each) for each in by_size.values()] or [_by_covering(model, image, score)]
    maps = [F.interpolate(each[None, None], size, mode="bicubic")[0, 0].clamp(min=0) for each in maps]
    return torch.stack(maps).sum(0)


def _of_layers(model: nn.Module, image: Tensor, score: Score) -> list[Tensor]:
    """A map for each layer that has a grid, or none if no gradient reaches the image."""
    maps, size, caller = list[Tensor](), (image.shape[2], image.shape[3]), threading.get_ident()
    previous, channels_come_last = size, False

    def watch(layer: nn.Module | None, inputs: Any, output: Any) -> None:
        nonlocal previous, channels_come_last
        output = output[0] if isinstance(output, tuple) and output else output
        # A server's other threads share the model.
        if not (isinstance(output, Tensor) and output.requires_grad and threading.get_ident() == caller):
            return
        # By the name, since timm's LayerNorm2d is a LayerNorm whose channels come first.
        if isinstance(layer, nn.Conv2d | nn.Linear) or type(layer).__name__ == "LayerNorm":
            channels_come_last = not isinstance(layer, nn.Conv2d)
        if grid := _grid_of(output.shape, size, previous, channels_come_last):
            previous, planes = grid.size, grid.as_planes(output.detach())
            deviation = planes - planes.mean((1, 2), keepdim=True)
            output.register_hook(lambda gradient: maps.append((grid.as_planes(gradient) * deviation).sum(0)))

    ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
    with ordinary, torch.enable_grad(), _hooked(model, watch):
        image = image.clone().requires_grad_()
        watch(None, (), given := image.clone())  # A model may write to its input.
        value = score(logits_of(model(given))).sum()
        if not value.requires_grad or torch.autograd.grad(value, image, allow_unused=True)[0] is None:
            return []
    return maps


def _combined(maps: list[Tensor]) -> Tensor:
    stacked = torch.stack(maps).nan_to_num(0, 0, 0)
    pooled = min(stacked.shape[1], _FINEST), min(stacked.shape[2], _FINEST)
    total = F.adaptive_avg_pool2d(stacked, pooled).clamp(min=0).mean(0)
    return total / total.max().clamp(min=1e-30)


@contextlib.contextmanager
def _hooked(model: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.callback(layer.register_forward_hook(hook).remove)
        yield


def _grid_of(shape: torch.Size, image: Size, previous: Size, channels_come_last: bool) -> _Grid | None:
    """How a layer's output lies over the image, if it does. A grid is no finer than the `previous` one."""
    found: list[_Grid] = []
    if len(shape) == 4:
        found.append(_Grid((shape[2], shape[3]), lambda each: each[0]))
        found.append(_Grid((shape[1], shape[2]), lambda each: each[0].permute(2, 0, 1)))  # as in Swin
        found = found[::-1] if channels_come_last else found  # If both readings fit, the first is taken.
    elif len(shape) == 3:
        for places in range(shape[1], max(0, shape[1] - _MOST_EXTRA_TOKENS - 1), -1):
            rows = round(math.sqrt(places * image[0] / image[1]))
            if rows and places % rows == 0 and places // rows == round(rows * image[1] / image[0]):
                found.append(_of_tokens((rows, places // rows)))

    def fits(grid: _Grid) -> bool:
        rows, columns = grid.size
        has_the_shape = abs(rows * image[1] - columns * image[0]) <= max(image)
        return has_the_shape and rows <= previous[0] and columns <= previous[1] and rows * columns > 1

    fitting = list(filter(fits, found)) if shape and shape[0] == 1 else []
    return max(fitting, key=lambda grid: grid.size == previous, default=None)


def _of_tokens(size: Size) -> _Grid:
    return _Grid(size, lambda each: each[0, -math.prod(size) :].T.unflatten(1, size))


@torch.no_grad()
def _by_covering(model: nn.Module, image: Tensor, score: Score) -> Tensor:
    """How far the score falls when a window, which slides over the image, gets the image's mean colour."""
    count, whole = _COVERED_PLACES, score(logits_of(model(image.clone())))[0]
    rows, columns = (torch.linspace(0, side, count + 1).round().int().tolist() for side in image.shape[2:])
    falls = torch.zeros(count, count, device=image.device)
    for row, column in itertools.product(range(count - 1), repeat=2):
        covered = image.clone()
        window = slice(rows[row], rows[row + 2]), slice(columns[column], columns[column + 2])
        covered[:, :, window[0], window[1]] = image.mean((2, 3), keepdim=True)
        falls[row : row + 2, column : column + 2] += whole - score(logits_of(model(covered)))[0]
    return falls.nan_to_num(0, 0, 0)

"""Fits saved tensors to a model that has a new head, other input channels or another image size."""

import logging
import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

log = logging.getLogger(__name__)

Size = tuple[int, int]

_MOST_EXTRA_TOKENS = 16  # class, distillation and register tokens


def head_of(model: nn.Module, classes: int | None = None) -> set[str]:
    """The names of the tensors in the layers that give class scores."""
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()  # type: ignore[operator]
        heads = list(found) if isinstance(found, tuple) else [found]
    else:
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and classes in (None, len(layer.weight))
        }
        # A hidden layer may be as wide by chance, so only the last layer counts, and any named as a head.
        named = [layers[name] for name in layers if classes and re.search("classifier|head|aux", name, re.I)]
        heads = [*named, *list(layers.values())[-1:]]
    names = [name for name, module in model.named_modules() if any(module is head for head in heads)]
    return {name for name in model.state_dict() if name.startswith(tuple(f"{each}." for each in names))}


def fit_all(
    model: nn.Module, saved: dict[str, Tensor], size: Size | None, saved_size: Size | None
) -> dict[str, Tensor]:
    """The saved tensors that the model has a place for, each in the shape that the model needs."""
    own = model.state_dict()
    shared = [name for name in saved if name in own]
    tried = {name: fitted(model, name, saved[name], own[name], size, saved_size) for name in shared}
    tensors = {name: value for name, value in tried.items() if value is not None}
    if names := [name for name in tensors if _is_positional(name) and tensors[name] is not saved[name]]:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.info(f"Resampled for this image size: {names[0]}{others}")
    return tensors


def fitted(
    model: nn.Module, name: str, saved: Tensor, wanted: Tensor, size: Size | None, saved_size: Size | None
) -> Tensor | None:
    """`saved` in the shape of `wanted`, the model's tensor `name`, or None if it cannot be given that.

    `size` is that of the model's images, and `saved_size` that of the images that `saved` was trained on.
    """
    # Images of 128x512 and of 256x256 have as many patches, so equal shapes do not prove that a table fits.
    same_area = size and saved_size and math.prod(saved_size) == math.prod(size)
    other_proportions = same_area and saved_size != size and _patch_grid(model)
    if saved.dim() == wanted.dim() > 1 and (saved.shape != wanted.shape or other_proportions):
        if name.endswith("relative_position_bias_table"):
            saved = _relative_positions(model.get_submodule(name.rpartition(".")[0]), saved, wanted)
        elif _is_positional(name):
            saved = _positions(model, saved, wanted, size, saved_size)
        elif saved.dim() == 4 and {saved.shape[1], wanted.shape[1]} == {1, 3}:
            # The first convolution, between grey and RGB. A grey image then gives the same output as before.
            saved = saved.float().sum(1, keepdim=True).expand(-1, wanted.shape[1], -1, -1) / wanted.shape[1]
    return saved if saved.shape == wanted.shape else None


def _patch_grid(model: nn.Module) -> Size | None:
    """The rows and columns of patches, as timm's transformers state them."""
    return getattr(getattr(model, "patch_embed", None), "grid_size", None)


def _is_positional(name: str) -> bool:
    return any(word in name for word in ("pos_emb", "position", "patch_pos"))


def _relative_positions(attention: nn.Module, saved: Tensor, wanted: Tensor) -> Tensor:
    from timm.layers import resize_rel_pos_bias_table, to_2tuple

    if saved.shape == wanted.shape or saved.shape[1:] != wanted.shape[1:]:
        return saved
    try:
        return resize_rel_pos_bias_table(saved.float(), to_2tuple(attention.window_size), wanted.shape)
    except (AttributeError, AssertionError, RuntimeError, ValueError):  # not a square window of timm's kind
        return saved


def _positions(
    model: nn.Module, saved: Tensor, wanted: Tensor, size: Size | None, saved_size: Size | None
) -> Tensor:
    """A position embedding, resampled for another grid of patches. One of an unknown form stays as it is."""
    if saved.dim() == 4 and saved.shape != wanted.shape:
        if saved.shape[:2] == wanted.shape[:2]:
            return _resampled(saved, wanted.shape[2:])
        if saved.shape[::3] == wanted.shape[::3]:
            return _resampled(saved.movedim(3, 1), wanted.shape[1:3]).movedim(1, 3)
    if saved.dim() > 3 or saved.shape[-1] != wanted.shape[-1] or size is None:
        return saved
    # Rows of tokens: a few extra ones, then a grid of square patches.
    width = wanted.shape[-1]
    tokens, count = saved.reshape(-1, width), wanted.numel() // width
    for grid in _grids(model, size):
        if 0 <= (extra := count - math.prod(grid)) <= _MOST_EXTRA_TOKENS and len(tokens) > extra:
            patches = len(tokens) - extra
            for height, across in filter(None, (saved_size, (1, 1), grid)):
                rows = round(math.sqrt(patches * height / across))
                if rows and patches % rows == 0 and abs(rows * across / height - patches // rows) < 1:
                    image = tokens[extra:].T.reshape(1, width, rows, -1)
                    cells = _resampled(image, grid).reshape(width, -1).T
                    return torch.cat([tokens[:extra].float(), cells]).reshape(wanted.shape)
    return saved


def _grids(model: nn.Module, size: Size) -> list[Size]:
    """The rows and columns of patches that the model may cut an image into."""
    if grid := _patch_grid(model):
        return [grid]
    stem = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    strides = [stem.stride] if stem else []
    strides += [(side, side) for side in (32, 16, 14, 8, 4, 2)]
    return [(size[0] // stride[0], size[1] // stride[1]) for stride in strides if stride[0] <= min(size)]


def _resampled(image: Tensor, size: tuple[int, ...]) -> Tensor:
    """The same interpolation as timm uses for position embeddings."""
    return F.interpolate(image.float(), tuple(size), mode="bicubic", antialias=True)

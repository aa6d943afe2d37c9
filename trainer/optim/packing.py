"""Splits any nested state into tensors and JSON, which a checkpoint can hold without pickling."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pack(value: Any, path: str, tensors: dict[str, Tensor], like: Tensor | None = None) -> Any:
    """The JSON for `value`. Its tensors are added to `tensors`, under names that start with `path`.

    A tensor's layout decides the order of its sums, so it is noted unless it is that of `like`.
    """
    if isinstance(value, Tensor):
        while path in tensors:
            path += "+"
        tensors[path] = value
        usual = _usual_layout(value, like, "meta").stride()
        own = torch.empty_like(value, device="meta").stride()
        return {"tensor": path} | ({} if own == usual else {"stride": own})
    if isinstance(value, Mapping):
        named = ((key, str(key).replace("/", "_"), item) for key, item in value.items())
        joint = "" if path.endswith("/") else "."
        pairs = [
            [pack(key, path, tensors), pack(item, path + joint + name, tensors, like)]
            for key, name, item in named
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [pack(item, f"{path}.{index}", tensors, like) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"its state holds a {type(value).__name__}, but a checkpoint takes only tensors, numbers, text, "
        "lists and dicts"
    )


def unpack(packed: Any, tensors: Mapping[str, Tensor], like: Tensor | None = None) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors, like) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "dict" in packed:
        return {unpack(key, tensors): unpack(item, tensors, like) for key, item in packed["dict"]}
    if "tuple" in packed:
        return tuple(unpack(packed["tuple"], tensors, like))
    value = tensors[packed["tensor"]]
    laid_out = _usual_layout(value, like, value.device)
    # The strides of a shard do not fit the whole tensor, which then takes the usual ones.
    if "stride" in packed and _fills(value.shape, packed["stride"]):
        laid_out = laid_out.as_strided(value.shape, packed["stride"])
    return laid_out.copy_(value)


def _usual_layout(value: Tensor, like: Tensor | None, device: Any) -> Tensor:
    if like is not None and like.shape == value.shape:
        return torch.empty_like(like, dtype=value.dtype, device=device)
    return torch.empty(value.shape, dtype=value.dtype, device=device)


def _fills(shape: torch.Size, stride: list[int]) -> bool:
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) == shape.numel()

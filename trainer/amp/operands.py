"""Finds and casts the float tensors among a call's arguments, also inside lists."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_SCALARS = (int, float, bool, str)


def castable_dtypes(values: Iterable[Any]) -> list[torch.dtype]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in CASTABLE:
                found.append(value.dtype)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += castable_dtypes(value)
    return found


def first_tensor(values: Iterable[Any]) -> Any:
    for value in values:
        found = first_tensor(value) if isinstance(value, list | tuple) else value
        if isinstance(found, Tensor):
            return found
    return None


def cast(value: Any, dtype: torch.dtype) -> Any:
    """The value with its float tensors in `dtype`. float64 and integer tensors stay as they are."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype != dtype and value.dtype in CASTABLE else value
    if value is None or type(value) in _SCALARS:
        return value
    if type(value) is dict:
        return {key: cast(item, dtype) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(found != dtype for found in castable_dtypes(value)):
        items = [cast(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

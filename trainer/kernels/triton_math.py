"""Loads, stores and scalar maths that behave the same compiled and in Triton's interpreter."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device; its interpreter warns about every inf and NaN."""
    return np.errstate(all="ignore") if device.type == "cpu" else torch.accelerator.device_index(device.index)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers, mask=inside, other=0.0) if MASKED else tl.load(pointers)
    if INTERPRETED and values.dtype == tl.bfloat16:
        # The interpreter's own conversion mishandles subnormal numbers.
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, MASKED: tl.constexpr) -> None:
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # The interpreter truncates where hardware rounds to nearest even.
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values != values, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        rounded = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(pointers.dtype.element_ty)
    if MASKED:
        tl.store(pointers, rounded, mask=inside)
    else:
        tl.store(pointers, rounded)


@triton.jit
def at_least(x: tl.tensor, floor: tl.constexpr) -> tl.tensor:
    # tl.maximum drops NaN in some versions.
    return tl.where(x < floor, floor, x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The interpreter has no libdevice. Dividing by the rounded increment cancels the error of 1 + x.
    shifted = 1.0 + x
    return tl.where(shifted == 1.0, x, tl.log(shifted) * (x / (shifted - 1.0)))

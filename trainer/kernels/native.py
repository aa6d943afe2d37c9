"""Calls the C kernels, and lends them torch's threads and memory to work in."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.compat.torch_private import TORCH_EXTENSION, dispatch_mode_count, is_profiling
from trainer.kernels import building
from trainer.kernels.first_use import is_concrete
from trainer.runtime import device as hardware

_ALIGNMENT = 128  # bytes: two cache lines, which a processor fetches together
_NUMBERS = frozenset({int, float, bool})
_kernels: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}
_per_thread = threading.local()


class Host(ctypes.Structure):
    """`Host` in cpu/host.h. Each Python thread has one, whose memory grows to the most that a call needs."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("memory", ctypes.c_void_p),
        ("capacity", ctypes.c_int64),
        ("needed", ctypes.c_int64),
        ("bytes_per_thread", ctypes.c_int64),
    )

    def grow(self) -> None:
        self.capacity, self.buffer = 0, None
        # numpy asks the system for huge pages, and torch's dispatch modes do not count its memory.
        self.buffer = np.empty(self.needed + _ALIGNMENT, np.uint8)
        address = self.buffer.ctypes.data
        self.memory, self.capacity = address + -address % _ALIGNMENT, self.needed


def _new_host() -> Host:
    # This function of torch's stable C interface runs a loop on the threads of its own operators. A second
    # pool would compete with those, since they spin for a while after each operator.
    torch_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else TORCH_EXTENSION)
    return Host(ctypes.cast(torch_library.torch_parallel_for, ctypes.c_void_p))


def call(source: str, function: str, *fields: Any, dtype: torch.dtype | None = None) -> float:
    """Run a kernel on the fields of its task: tensors, None, integers, and floats where C has a double.

    With a `dtype`, the source is built for that dtype alone.
    """
    key = (source, function, dtype, hardware.processor)
    if key not in _kernels:
        kernel = getattr(building.load(source, hardware.processor, dtype), function)
        kernel.argtypes, kernel.restype = (ctypes.POINTER(Host), ctypes.c_char_p), ctypes.c_double
        _kernels[key] = kernel, struct.Struct("".join("d" if type(each) is float else "q" for each in fields))
    kernel, layout = _kernels[key]
    numbers = [each if type(each) in _NUMBERS else _as_integer(each) for each in fields]
    task = layout.pack(*numbers)
    if (host := getattr(_per_thread, "host", None)) is None:
        host = _per_thread.host = _new_host()
    host.threads, host.needed = torch.get_num_threads(), 0
    result = kernel(host, task)
    if host.needed > host.capacity:
        host.grow()
        result = kernel(host, task)
    return result


def _as_integer(field: Any) -> int:
    """A tensor's address, 0 for None, or the value of one of numpy's integers."""
    return field.data_ptr() if isinstance(field, Tensor) else int(field or 0)


def operator(name: str, empty_result: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Makes a function of tensors an operator of torch's, so that compilers and tracers can see it."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        torch.library.define(f"ampclas::{name}", torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(f"ampclas::{name}", "cpu", function)
        torch.library.register_fake(f"ampclas::{name}", empty_result)
        registered = getattr(torch.ops.ampclas, name).default

        def run(first: Tensor, second: Tensor, *rest: Any) -> Tensor:
            # torch's dispatcher takes as long as a small kernel, so it is skipped unless something traces.
            unwatched = is_concrete(first) and is_concrete(second) and not is_profiling()
            return (function if unwatched and not dispatch_mode_count() else registered)(first, second, *rest)

        return run

    return register

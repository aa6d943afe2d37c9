"""Builds `update_cpu.c` with the system's C compiler and calls it."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from trainer.kernels.bundle import Bundle, Rule

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# Without contraction, the vector body and the scalar tail of a loop round alike.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=off"]
# On Linux the library shares torch's OpenMP threads. On macOS a second runtime would abort the process.
_OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
_TUNINGS: tuple[list[str], ...] = (["-march=native", *_OPENMP], ["-march=native"], [])


@functools.cache
def _library() -> ctypes.CDLL:
    """Built anew by each process, since a cached build may meet another processor on a shared disk."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder) / "update_cpu.so"
        for tuning in _TUNINGS:
            command = [*compiler, *_FLAGS, *tuning, str(source), "-o", str(target), "-lm"]
            try:
                build = subprocess.run(command, capture_output=True, text=True, check=False)
            except FileNotFoundError:
                raise OSError(f"there is no C compiler {compiler[0]!r}; install one or set CC") from None
            if build.returncode == 0:
                return ctypes.CDLL(str(target))
    raise OSError(f"{compiler[0]} could not build it: {build.stderr}")


def _call(name: str, bundle: Bundle, *rest: Tensor | int) -> None:
    chunks = bundle.chunk_table
    grad_dtype = _DTYPE_CODES[bundle.grads[0].dtype]
    arguments = (chunks, ctypes.c_int64(len(chunks)), bundle.grad_table, grad_dtype, *rest)
    raw = [ctypes.c_void_p(arg.data_ptr()) if isinstance(arg, Tensor) else arg for arg in arguments]
    getattr(_library(), name)(*raw, min(torch.get_num_threads(), len(chunks)))


def squared_norms(bundle: Bundle, inverse_scale: Tensor) -> Tensor:
    partial_sums = inverse_scale.new_empty(len(bundle.chunk_table))
    _call("squared_norms", bundle, inverse_scale, partial_sums)
    return bundle.sum_by_tensor(partial_sums)


def update(bundle: Bundle, rule: Rule, coefficients: Tensor, skip: Tensor) -> None:
    param_dtype = _DTYPE_CODES[bundle.params[0].dtype]
    _call("update", bundle, bundle.state_table, param_dtype, int(rule), coefficients, skip)

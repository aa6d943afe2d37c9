"""Builds the C kernels with the system's compiler, and holds what their callers share."""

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

from trainer import device as hardware

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# Without contraction, the vector body and the scalar tail of a loop round alike.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=off"]
# On Linux the library shares torch's OpenMP threads. On macOS a second runtime would abort the process.
_OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
_TUNINGS: tuple[list[str], ...] = (["-march=native", *_OPENMP], ["-march=native"], [])


@functools.cache
def library(name: str) -> ctypes.CDLL:
    """Built anew by each process, since a cached build may meet another processor on a shared disk."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name(f"{name}.c")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder) / f"{name}.so"
        for tuning in _TUNINGS:
            command = [*compiler, *_FLAGS, *tuning, str(source), "-o", str(target), "-lm"]
            try:
                build = subprocess.run(command, capture_output=True, text=True, check=False)
            except FileNotFoundError:
                raise OSError(f"there is no C compiler {compiler[0]!r}; install one or set CC") from None
            if build.returncode == 0:
                return ctypes.CDLL(str(target))
    raise OSError(f"{compiler[0]} could not build it: {build.stderr}")


def serves_convolution(x: Tensor, weight: Tensor) -> bool:
    """Only in training, so that a trained model's scores stay those of torch's own convolution."""
    trains = weight.requires_grad and torch.is_grad_enabled() and weight.is_cpu
    return trains and x.is_contiguous(memory_format=torch.channels_last) and hardware.cpu_has_only_avx2()


def made_up(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]

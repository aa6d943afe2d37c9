"""Builds the C kernels with the system's compiler, and holds what their callers share."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.first_use import made_up as made_up
from trainer.runtime.storage import cache_folder

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# Without contraction, the vector body and the scalar tail of a loop round alike.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=off"]
# On Linux the library shares torch's OpenMP threads. On macOS a second runtime would abort the process.
_OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
_TUNINGS: tuple[list[str], ...] = (["-march=native", *_OPENMP], ["-march=native"], [])

_FOLDER = Path(__file__).parent
_PLAIN = frozenset({int, float, bool, type(None)})
_functions: dict[tuple[str, str], Any] = {}


@functools.cache
def library(name: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = _FOLDER / f"{name}.c"
    for tuning in _TUNINGS:
        try:
            return _built([*compiler, *_FLAGS, *tuning], source)
        except FileNotFoundError:
            raise OSError(f"there is no C compiler {compiler[0]!r}; install one or set CC") from None
        except subprocess.CalledProcessError as error:
            complaint = error.stderr.decode(errors="replace")
    raise OSError(f"{compiler[0]} could not build it: {complaint}")


def _built(command: list[str], source: Path) -> ctypes.CDLL:
    """A build is kept under a hash of all that goes into it, since a shared disk serves many processors."""
    # The compiler's own macros name its version and each feature of this processor.
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c", os.devnull], capture_output=True, check=True)
    parts = [str(command).encode(), str(platform.libc_ver()).encode(), *sorted(macros.stdout.splitlines())]
    parts += [path.read_bytes() for path in (source, *sorted(_FOLDER.rglob("*.h")))]
    digest = hashlib.sha256(b"|".join(parts)).hexdigest()[:32]
    kept = cache_folder() / "kernels" / f"{source.stem}-{digest}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder) / kept.name
        subprocess.run([*command, str(source), "-o", str(target), "-lm"], capture_output=True, check=True)
        with contextlib.suppress(OSError):  # The folder may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(target, kept.with_suffix(f".{uuid.uuid4().hex}"))).replace(kept)
        return ctypes.CDLL(str(target))


def call(source: str, function: str, *arguments: Any) -> float:
    """Call a C function that takes pointers, doubles and 64-bit integers, and last the count of threads."""
    raw = [each if type(each) in _PLAIN else each.data_ptr() for each in arguments]
    if (kernel := _functions.get((source, function))) is None:
        kernel = _functions[source, function] = getattr(library(source), function)
        kernel.argtypes = [_c_type(each) for each in (*arguments, 0)]
        kernel.restype = ctypes.c_double
    return kernel(*raw, torch.get_num_threads())


def _c_type(value: object) -> type:
    return (
        ctypes.c_int64
        if isinstance(value, int)
        else ctypes.c_double
        if isinstance(value, float)
        else ctypes.c_void_p
    )


def serves_convolution(x: Tensor, weight: Tensor) -> bool:
    """Only in training, so that a trained model's scores stay those of torch's own convolution."""
    trains = weight.requires_grad and torch.is_grad_enabled() and weight.is_cpu
    return trains and x.is_contiguous(memory_format=torch.channels_last)

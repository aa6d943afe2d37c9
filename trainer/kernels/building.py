"""Builds a C kernel on its first use, with the compiler that pip installs as `ziglang`, and keeps it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from trainer.runtime.device import Processor
from trainer.runtime.errors import UserError
from trainer.runtime.files import replacing
from trainer.runtime.storage import cache_folder

FOLDER = Path(__file__).parent
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in cpu/vectors.h

# Without contraction, the vector body and the scalar tail of a loop round alike.
_ARITHMETIC = ["-O3", "-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing"]
_FREESTANDING = ["-ffreestanding", "-nostdinc", "-fno-stack-protector", "-fPIC", "-fvisibility=hidden"]
_SYSTEMS = {"win32": "windows-gnu", "darwin": "apple-macos11"}
_INSTRUCTIONS = {
    "avx512": ["-march=x86-64-v4", "-mprefer-vector-width=512"],  # Or clang splits each vector in two.
    "avx2": ["-march=x86-64-v3"],
    "sse2": [],
    "neon": ["-mno-outline-atomics"],  # Outlined atomics would call into a library.
}


def _flags(processor: Processor, dtype: torch.dtype | None) -> list[str]:
    """The compiler's flags. They name a kind of processor, not one model, so machines can share a cache."""
    instructions = _INSTRUCTIONS[processor.vectors] + (["-mavx512bf16"] if processor.bfloat16 else [])
    pairs = processor.pairs and dtype is torch.bfloat16
    constants = [] if dtype is None else [f"-DDTYPE={DTYPE_CODES[dtype]}", f"-DPAIRS={int(pairs)}"]
    return [*instructions, *constants, *_ARITHMETIC, *_FREESTANDING]


def build(
    source: Path, target: Path, processor: Processor, dtype: torch.dtype | None, system: str = sys.platform
) -> None:
    """Compile and link a library. The compiler's own files go beside `target`.

    It calls the clang and the linkers inside zig, since `zig cc` needs file locks that not every system has.
    """
    architecture, compiled = "aarch64" if processor.vectors == "neon" else "x86_64", f"{target.stem}.o"
    triple = f"{architecture}-{_SYSTEMS.get(system, 'linux-gnu')}"
    linkers = {
        "win32": ["lld-link", "-dll", "-noentry", "-nodefaultlib", f"-out:{target.name}"],
        "darwin": ["cc", "-target", f"{architecture}-macos", "-shared", "-nostdlib", "-o", target.name],
    }
    zig = Path(str(importlib.resources.files("ziglang")))
    compiler = ["clang", f"--target={triple}", "-isystem", str(zig / "lib" / "include")]
    linker = linkers.get(system, ["ld.lld", "-shared", "-z", "defs", "-o", target.name])
    for command in (
        [*compiler, *_flags(processor, dtype), "-c", str(source), "-o", compiled],
        [*linker, compiled],
    ):
        done = subprocess.run(
            [zig / "zig", *command],
            cwd=target.parent,
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": "zig", "ZIG_LOCAL_CACHE_DIR": "zig"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise OSError(f"ziglang could not build it: {done.stderr.decode(errors='replace')}")


@functools.cache
def load(name: str, processor: Processor, dtype: torch.dtype | None = None) -> ctypes.CDLL:
    """The library of the C file `name`. A build is kept under a hash of all that goes into it."""
    source = FOLDER / f"{name}.c"
    parts = [str([importlib.metadata.version("ziglang"), sys.platform, processor, dtype]).encode()]
    parts += [path.read_bytes() for path in (Path(__file__), source, *sorted(FOLDER.rglob("*.h")))]
    digest = hashlib.sha256(b"|".join(parts)).hexdigest()[:32]
    suffix = "dll" if sys.platform == "win32" else "so"
    kept = cache_folder().absolute() / "kernels" / f"{source.stem}-{digest}.{suffix}"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder) / kept.name
        build(source, target, processor, dtype)
        with contextlib.suppress(OSError, UserError):  # The cache may be read-only, or forbid running files.
            with replacing(kept, cached=True) as scratch:
                shutil.copyfile(target, scratch)
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(target))

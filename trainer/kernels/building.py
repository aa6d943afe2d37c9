"""Builds a C kernel on its first use, with the compiler that pip installs as `ziglang`, and keeps it."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from trainer.runtime.device import Processor
from trainer.runtime.storage import cache_folder

FOLDER = Path(__file__).parent

# Without contraction, the vector body and the scalar tail of a loop round alike.
_ARITHMETIC = ["-O3", "-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing"]
_LINKING = ["-shared", "-fPIC", "-nostdlib", "-ffreestanding", "-fvisibility=hidden", "-s"]
_SYSTEMS = {"win32": "windows-gnu", "darwin": "macos"}
_INSTRUCTIONS = {"avx512": "x86_64_v4", "avx2": "x86_64_v3", "sse2": "baseline", "neon": "baseline"}


def flags_for(processor: Processor, system: str = sys.platform) -> list[str]:
    """A build suits every processor of a kind, so machines can share a cache."""
    architecture = "aarch64" if processor.vectors == "neon" else "x86_64"
    instructions = _INSTRUCTIONS[processor.vectors] + ("+avx512bf16" if processor.bfloat16 else "")
    # Without this, clang would split each vector of 512 bits in two.
    width = ["-mprefer-vector-width=512"] if processor.vectors == "avx512" else []
    target = f"{architecture}-{_SYSTEMS.get(system, 'linux-none')}"
    return ["-target", target, f"-mcpu={instructions}", *width, *_ARITHMETIC, *_LINKING]


def build(source: Path, flags: Sequence[str], target: Path) -> None:
    """The compiler's own files go beside `target`, since the user's home may be read-only."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(target.parent / "zig"))
    command = [sys.executable, "-m", "ziglang", "cc", *flags, str(source), "-o", str(target)]
    done = subprocess.run(
        command, env=os.environ | caches, cwd=target.parent, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        raise OSError(f"ziglang could not build it: {done.stderr.decode(errors='replace')}")


def load(name: str, flags: Sequence[str]) -> ctypes.CDLL:
    """The library of the C file `name`. A build is kept under a hash of all that goes into it."""
    source = FOLDER / f"{name}.c"
    parts = [str([importlib.metadata.version("ziglang"), *flags]).encode()]
    parts += [path.read_bytes() for path in (source, *sorted(FOLDER.rglob("*.h")))]
    digest = hashlib.sha256(b"|".join(parts)).hexdigest()[:32]
    suffix = "dll" if sys.platform == "win32" else "so"
    kept = cache_folder().absolute() / "kernels" / f"{source.stem}-{digest}.{suffix}"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = Path(folder) / kept.name
        build(source, flags, target)
        with contextlib.suppress(OSError):  # The cache may be read-only, or forbid running its files.
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(target, kept.with_suffix(f".{uuid.uuid4().hex}"))).replace(kept)
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(target))

"""The places outside a run's folder where things are kept."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder for what later runs can use again: downloads, built kernels and decoded images."""
    try:
        return platformdirs.user_cache_path("ampclas", appauthor=False)
    except RuntimeError:  # A container's user may have no home.
        return _stand_in()


def private_cache(name: str) -> Path | None:
    """A folder of the cache that only this user can read, or None if it cannot be written to."""
    with contextlib.suppress(OSError):
        (folder := cache_folder() / name).mkdir(0o700, parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None


@functools.cache
def _stand_in() -> Path:
    return Path(tempfile.mkdtemp(prefix="ampclas-"))

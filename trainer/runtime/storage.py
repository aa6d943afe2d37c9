"""The places outside a run's folder where things are kept."""

import functools
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder for what later runs can use again: downloads, built kernels and decoded images."""
    try:
        return platformdirs.user_cache_path("ampclas", appauthor=False)
    except RuntimeError:  # A container's user may have no home.
        return _stand_in()


@functools.cache
def _stand_in() -> Path:
    return Path(tempfile.mkdtemp(prefix="ampclas-"))

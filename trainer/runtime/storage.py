"""The places outside a run's folder where things are kept."""

import functools
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """For what later runs can use again: downloads, built kernels and decoded images."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ampclas"
    except RuntimeError:  # A container's user may have no home.
        return _stand_in()


@functools.cache
def _stand_in() -> Path:
    return Path(tempfile.mkdtemp(prefix="ampclas-"))

"""What a process needs to start another of ours, or to know that it is one of several."""

import os
import sys
from pathlib import Path


def child_environment() -> dict[str, str]:
    """An environment in which a new interpreter imports the same code as this one."""
    search_path = [str(Path(__file__).resolve().parent.parent), *filter(None, sys.path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


def launched_ranks() -> int | None:
    """How many ranks torchrun or our launcher started, if this process is one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ) else None

"""What a process needs to start another of ours, or to know that it is one of several."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

CHILD_MODULE = "ampclas._child"  # what a new process of ours runs first
SOURCE_FOLDER = str(Path(__file__).resolve().parents[2])  # holds `ampclas` and `trainer`

# Schedulers warn of a job's end with the last two: submitit with SIGUSR2, most SLURM scripts with SIGUSR1.
_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name))


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Delay stop signals until the block ends. A process started inside the block never gets them."""
    if sys.platform == "win32":
        # Windows cannot hold Ctrl-C back, but a new process inherits that it is ignored.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
        try:
            yield
        finally:
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def child_environment() -> dict[str, str]:
    """An environment in which a new interpreter imports the same code as this one."""
    search_path = [SOURCE_FOLDER, *filter(None, sys.path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


def launched_ranks() -> int | None:
    """How many ranks torchrun or our launcher started, if this process is one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ) else None

"""How long a command has been running, without the time that it waited for downloads."""

import contextlib
import os
import time
from collections.abc import Iterator

_STARTED = "AMPCLAS_STARTED_AT"  # It is in the environment, so that ranks count from their launcher's start.


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Starts the clock, unless a block around this one, or the process that started this one, has done so."""
    if _STARTED in os.environ:
        yield
        return
    os.environ[_STARTED] = repr(time.time())
    try:
        yield
    finally:
        del os.environ[_STARTED]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """The block has a clock of its own, which starts now."""
    outer = os.environ.pop(_STARTED)
    try:
        with running():
            yield
    finally:
        os.environ[_STARTED] = outer


def seconds() -> float:
    return time.time() - float(os.environ[_STARTED])


def add(earlier_seconds: float) -> None:
    """Counts the time of a command that this one continues."""
    os.environ[_STARTED] = repr(float(os.environ[_STARTED]) - earlier_seconds)


@contextlib.contextmanager
def downloading() -> Iterator[None]:
    """The clock stands still while this block waits. What the block computes still counts."""
    started, computed = time.time(), time.process_time()
    try:
        yield
    finally:
        waited = time.time() - started - (time.process_time() - computed)
        if _STARTED in os.environ and waited > 0:
            add(-waited)

"""Lets a forked child use torch's threads, as the workers of a server that preloads its model must.

GNU OpenMP keeps a pool of threads for each thread that has run parallel work. A child inherits the pool
without its threads, and waits for them for ever. So the pool is ended before a fork. Parent and child each
start a new one when they need it, of the same size, and so they compute the same bits.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

import torch

_OMP_PAUSE_SOFT = 1  # This kind of pause keeps OpenMP's settings, such as the number of threads.


@functools.cache
def prepare_for_forks() -> None:
    """From now on, every fork that Python makes is preceded by `end_idle_threads`."""
    if sys.platform == "linux":
        os.register_at_fork(before=end_idle_threads)


def end_idle_threads() -> None:
    # A loader's worker has one thread, and may hold a dead pool from its parent, which cannot be ended.
    if torch.get_num_threads() > 1 and (pause := _openmp_pause()):
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    """`omp_pause_resource_all` of the OpenMP that torch uses. Outside Linux it is not needed."""
    if sys.platform != "linux":
        return None
    try:
        return ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        return None

"""How many cores, how much memory and how many open files this process may use, in a job or container too."""

import math
import os
import sys
from pathlib import Path

import psutil

from trainer.runtime import slurm

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's control group and of its ancestors, whose limits all apply.

    In cgroup v1 each controller has a tree of its own. The single tree of v2 has the name "".
    """
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        lines = []
    names: list[str] = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            names = [name for name in path.split("/") if name]
    tree = _CGROUP / controller
    # A container may be told the host's path, though only its own part of the tree is mounted.
    while names and not os.access(tree.joinpath(*names), os.F_OK):
        del names[0]
    return [tree.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _numbers(folder: Path, *names: str) -> list[float]:
    """The whole numbers in these files of a control group. `max` and -1 mean no limit."""
    try:
        words = [word for name in names for word in (folder / name).read_text().split()]
    except OSError:
        return []
    return [int(word) if word.isdigit() else math.inf for word in words]


def cores() -> int:
    """`joblib.cpu_count` would miss the quota of a nested control group, such as a SLURM job's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group, "cpu.max") for group in _control_groups("")]
    quotas += [_numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _control_groups("cpu")]
    return math.ceil(min([count, *(quota / period for quota, period in filter(None, quotas))]))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_per_rank() -> int:
    """This rank's share of the cores. srun may have bound it to that share already."""
    usable = cores()
    shared = slurm.cores_on_node() or usable
    return max(1, min(usable, shared // local_ranks()))


def memory_bytes() -> float:
    """The memory that is free on the machine, or the tightest limit of a control group if that is less."""
    limits: list[float] = [psutil.virtual_memory().available]
    for group in _control_groups(""):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.high")
    for group in _control_groups("memory"):
        limits += _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def open_files() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit

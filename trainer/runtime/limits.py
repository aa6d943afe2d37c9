"""How many cores, how much memory and how many open files this process may use, in a container too."""

import contextlib
import math
import os
import re
import sys
from pathlib import Path

_CGROUP, _MEMINFO = Path("/sys/fs/cgroup"), Path("/proc/meminfo")


def _numbers(*names: str) -> list[float]:
    """The whole numbers in these files of the container's control group. `max` and -1 mean no limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) if word.isdigit() else math.inf for word in words]


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return math.ceil(min(count, quota[0] / quota[1])) if quota else count


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def memory_bytes() -> float:
    """What is available, shared memory included. It is infinite where the system does not say."""
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    with contextlib.suppress(OSError):
        limits += [
            int(kilobytes) * 1024 for kilobytes in re.findall(r"MemAvailable:\s*(\d+)", _MEMINFO.read_text())
        ]
    return min(limits, default=math.inf)


def open_files() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit

import os
from types import SimpleNamespace

import psutil
import pytest

from trainer.runtime import limits, slurm

V1_QUOTA = {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"}
V1_NO_QUOTA = {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}
V1_NO_LIMIT = {"memory.limit_in_bytes": "9223372036854771712"}
V2_NO_LIMITS = {"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"}
GROUPS = {
    "no groups": (None, {}, 64, 2048),
    "v2 container": ("0::/", {"": {"cpu.max": "350000 100000", "memory.max": "1000"}}, 4, 1000),
    "v2 without limits": ("0::/", {"": V2_NO_LIMITS}, 64, 2048),
    "v2 job": (
        "0::/slurm/job_7/step_0/task_1",
        {
            "slurm/job_7": {"cpu.max": "800000 100000", "memory.max": "500"},
            "slurm/job_7/step_0": {"cpu.max": "150000 50000", "memory.max": "900"},
            "slurm/job_7/step_0/task_1": V2_NO_LIMITS,
            "slurm/job_8": {"cpu.max": "100000 100000", "memory.max": "1"},
        },
        3,
        500,
    ),
    "v2 throttled": ("0::/job", {"job": {"memory.high": "70", "memory.max": "max"}}, 64, 70),
    "v1 without limits": ("2:cpu:/\n1:memory:/", {"cpu": V1_NO_QUOTA, "memory": V1_NO_LIMIT}, 64, 2048),
    "v1 job": (
        "4:cpuset:/other\n3:cpu,cpuacct:/user/job\n2:memory:/slurm/job_7/step_0\n1:name=systemd:/\n0::/",
        {
            "cpu/user": V1_QUOTA,
            "cpu/user/job": V1_NO_QUOTA,
            "memory/slurm/job_7": {"memory.limit_in_bytes": "9"},
            "memory/slurm/job_7/step_0": V1_NO_LIMIT,
        },
        2,
        9,
    ),
    "v1 container that is told the host's paths": (
        "2:cpu:/docker/abc\n1:memory:/docker/abc/job",
        {"cpu": V1_QUOTA, "memory": V1_NO_LIMIT, "memory/job": {"memory.limit_in_bytes": "9"}},
        2,
        9,
    ),
}


@pytest.mark.parametrize(("membership", "groups", "cores", "memory"), GROUPS.values(), ids=GROUPS)
def test_the_tightest_limit_above_this_process_counts(
    monkeypatch, tmp_path, membership, groups, cores, memory
):
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(f"{text}\n")
    if membership:
        (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2048))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (limits.cores(), limits.memory_bytes()) == (cores, memory)


@pytest.mark.parametrize(("by_srun", "usable", "share"), [(True, 8, 8), (True, 64, 8), (False, 8, 2)])
def test_cores_are_shared_out_once_whether_or_not_srun_binds_its_tasks(monkeypatch, by_srun, usable, share):
    monkeypatch.setattr(limits, "cores", lambda: usable)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "32")
    if by_srun:
        monkeypatch.setenv(slurm.STEP, "7.0")
    assert limits.cores_per_rank() == share

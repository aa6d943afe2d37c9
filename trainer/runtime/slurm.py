"""Reads SLURM's variables for this process, and translates them to those that torchrun would set."""

import os
import re
import stat
import zlib
from pathlib import Path

from trainer.runtime.processes import launched_ranks

STEP = "AMPCLAS_SLURM_STEP"  # Holds the step's name while srun's tasks are the ranks of a run.
LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 32768)  # Linux hands out the higher ones to outgoing connections.


def tasks() -> int:
    """How many processes srun started for this command. It is 1 where another launcher makes the ranks.

    SLURM_NTASKS is no guide, because a batch script, which runs once, has it too.
    """
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    return 1 if count == 1 or launched_ranks() or _typed_in_a_shell() else count


def rank() -> int:
    return int(os.environ.get("SLURM_PROCID", "0")) if tasks() > 1 else 0


def _typed_in_a_shell() -> bool:
    """Whether the variables are those of `srun --pty bash`, whose other tasks never run the command.

    An srun or sbatch that is typed there inherits SLURM_PTY_PORT. Only srun gives its tasks a pipe as input.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID")
    if task == str(os.getpid()):
        return False
    for process in (task, "self"):  # A container may hide the task's process.
        try:
            return not stat.S_ISFIFO(Path(f"/proc/{process}/fd/0").stat().st_mode)
        except OSError:
            continue
    return True


def tasks_per_node() -> list[int]:
    """The number of tasks on each node. SLURM writes [2, 2, 2, 1] as `2(x3),1`."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or str(tasks())
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]


def cores_on_node() -> int | None:
    """The cores that the ranks on this node have together, if srun started those ranks."""
    count = os.environ.get("SLURM_CPUS_ON_NODE") if STEP in os.environ else None
    return int(count) if count else None


def rank_environment() -> dict[str, str]:
    """The variables that make this task a rank. An address, port or interface that the user set is kept."""
    counts = tasks_per_node()
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    # Every task must arrive at the same port, and steps that share a node at different ones.
    defaults = {"MASTER_PORT": str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)])}
    if len(counts) == 1:
        defaults |= {"MASTER_ADDR": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    else:
        defaults["MASTER_ADDR"] = _first_host(os.environ["SLURM_STEP_NODELIST"])
    return {name: os.environ.get(name) or value for name, value in defaults.items()} | {
        STEP: step,
        "RANK": str(rank()),
        "WORLD_SIZE": str(tasks()),
        "LOCAL_RANK": os.environ.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": str(counts[int(os.environ.get("SLURM_NODEID", "0"))]),
    }


def _first_host(hosts: str) -> str:
    """`gpu07` for a list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]

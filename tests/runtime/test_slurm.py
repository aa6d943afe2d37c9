import os
import subprocess
import sys

import pytest

from trainer.runtime import slurm

JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4"}
TERMINAL = {"SLURM_PTY_PORT": "40000"}
STARTS = {
    "no SLURM": ({}, 1),
    "srun -n4": (STEP, 4),
    "sbatch --ntasks=4 without srun": (JOB, 1),
    "srun -n1 --preserve-env": (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, 1),
    "torchrun under srun": (STEP | {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "first"}, 1),
    "a script that exports all but the rank": (STEP | {"WORLD_SIZE": "4", "MASTER_ADDR": "first"}, 4),
    "a later task of an srun from a shell": (STEP | TERMINAL | {"SLURM_PROCID": "1"}, 4),
}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(("variables", "tasks"), STARTS.values(), ids=STARTS)
def test_only_the_tasks_of_an_srun_are_ranks(environment, variables, tasks):
    environment.update(variables)
    assert slurm.tasks() == tasks


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
@pytest.mark.parametrize(("started_by", "tasks"), [("srun --pty", 1), ("sbatch", 1), ("srun", 4)])
def test_a_command_in_an_interactive_shell_runs_alone_unless_srun_starts_it(environment, started_by, tasks):
    terminal = os.openpty()
    stdin = {"srun --pty": terminal[1], "sbatch": subprocess.DEVNULL, "srun": subprocess.PIPE}[started_by]
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
        environment.update(STEP | TERMINAL | {"SLURM_TASK_PID": str(task.pid)})
        found = slurm.tasks()
        task.kill()
    for end in terminal:
        os.close(end)
    assert found == tasks


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[07-09,12]", "gpu07"), ("big,gpu[1-3]", "big"), ("r[2-3]n[01,04].ib", "r2n01.ib"), ("a1,b", "a1")],
)
def test_a_task_on_the_last_of_several_nodes_finds_the_first(environment, hosts, first):
    environment.update(STEP, SLURM_STEP_NUM_TASKS="8", SLURM_STEP_TASKS_PER_NODE="1,2(x2),3")
    environment.update(SLURM_STEP_NODELIST=hosts, SLURM_PROCID="6", SLURM_LOCALID="1", SLURM_NODEID="3")
    found = slurm.rank_environment()
    names = ("MASTER_ADDR", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert [found[name] for name in names] == [first, "6", "8", "1", "3"]
    assert "GLOO_SOCKET_IFNAME" not in found


def test_each_step_has_its_own_port_unless_the_user_names_one(environment):
    ports = set()
    for step in "012":
        environment.update(STEP, SLURM_STEP_ID=step)
        ports.add(slurm.rank_environment()["MASTER_PORT"])
    assert len(ports) == 3
    environment["MASTER_PORT"] = "1234"
    assert slurm.rank_environment()["MASTER_PORT"] == "1234"

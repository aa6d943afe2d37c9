"""SLURM's tasks and torchrun's nodes, as processes on loopback."""

import contextlib
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist
from hydra import compose, initialize_config_dir

import ampclas
from tests.processes import TRAIN_SCRIPT, Process
from tests.support import Output, refusal
from trainer.commands import cli
from trainer.config.train import parse_train_config
from trainer.distributed import meeting, srun
from trainer.engine import fit
from trainer.runtime.errors import UserError

TINY = ["device=cpu", "model.width=2", "amp.level=O0", "train.log_every=1"]
TRAIN = [TRAIN_SCRIPT, *TINY]
WAITS = "callbacks=[{_target_:tests.own_parts.Waits}]"


class Signals:
    def __init__(self, name):
        self.number = getattr(signal, name)

    def on_log(self, run, record):
        if run.step == 2:
            signal.raise_signal(self.number)


def srun_variables(rank, tasks):
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": tasks}
    task = {"NTASKS": tasks, "NODEID": 0, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": str(value) for name, value in (step | task).items()}


@pytest.fixture
def start(tmp_path):
    """Starts Python in `tmp_path`. What is left of it is killed after the test."""
    with contextlib.ExitStack() as started:
        yield lambda arguments, variables: started.enter_context(
            Process(*arguments, cwd=tmp_path, OMP_NUM_THREADS="1", **variables)
        )


def folder_once_waiting(tmp_path, processes):
    def waiting():
        for process in processes:
            assert process.returncode is None, process.stderr
        return list(tmp_path.glob("outputs/*/waiting"))

    processes[0].wait_until(waiting)
    return waiting()[0].parent


def test_the_tasks_of_an_srun_are_one_run_which_a_warning_to_every_process_saves(tmp_path, start):
    tasks = [start([*TRAIN, WAITS, "data.workers=1"], srun_variables(rank, 2)) for rank in range(2)]
    folder = folder_once_waiting(tmp_path, tasks)
    workers = [worker for task in tasks for worker in task.children(recursive=True)]
    assert len(workers) >= 2
    for process in (*workers, *tasks):
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGUSR2)
    (folder / "waiting").unlink()
    codes, printed = [task.wait() for task in tasks], [task.stdout + task.stderr for task in tasks]
    assert (codes, printed[1]) == ([130, 130], ""), printed
    summary = Output(folder).summary
    assert (summary["status"], summary["ranks"]) == ("interrupted", 2)
    assert f"Step {summary['steps']} is saved. To go on, repeat the command" in printed[0]
    assert list(folder.parent.iterdir()) == [folder]


def test_tasks_with_different_settings_are_refused():
    def beside(changes):
        return SimpleNamespace(gather=lambda own: [own, own | changes])

    with initialize_config_dir(str(cli.CONFIG_DIR), version_base="1.3"):
        config = parse_train_config(cli.plain_values(compose("train")))
    srun._require_one_config(beside({"output_dir": "later", "data.root": "/scratch"}), config)
    with pytest.raises(UserError, match=r"they differ in seed\. For separate runs"):
        srun._require_one_config(beside({"seed": config.seed + 1}), config)


def test_srun_refuses_a_sweep_and_another_number_of_processes(tmp_path, monkeypatch):
    for name, value in srun_variables(0, 2).items():
        monkeypatch.setenv(name, value)
    assert "--ntasks-per-node=4" in refusal("train", tmp_path, "distributed.nproc=4")
    with pytest.raises(SystemExit, match="a sweep cannot run under"):
        cli.run("train", ["-m", "seed=1,2", f"output_dir={tmp_path}"])


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_the_callers_handler_gets_a_warning_once_the_run_is_saved(tmp_path, name):
    """submitit's handler puts the job back in the queue, and exits."""
    number = getattr(signal, name)

    def requeue(*_):
        sys.exit(Output(tmp_path).summary["status"])

    signals = f"callbacks=[{{_target_:tests.distributed.test_clusters.Signals,args:{{name:{name}}}}}]"
    before = signal.signal(number, requeue)
    try:
        with pytest.raises(SystemExit, match="interrupted"):
            ampclas.train(*TINY, signals, f"output_dir={tmp_path}")
    finally:
        signal.signal(number, before)
    assert f"Step {Output(tmp_path).summary['steps']} is saved" in Output(tmp_path).log


def test_two_torchrun_nodes_resume_their_run_when_a_worker_is_killed(tmp_path, start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    callbacks = "callbacks=[tests.own_parts.Waits,{_target_:tests.own_parts.ProcessIds,every_rank:true}]"
    command = [*torchrun, *TRAIN, callbacks, "train.max_steps=6", "train.checkpoint_every=1"]
    nodes = [start(command, {"GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo"}) for _ in range(2)]
    folder = folder_once_waiting(tmp_path, nodes)
    second_rank = Output(folder).json("pids1.json")[0]
    # The node of rank 0 may then restart for the other's sake, which it does not count as a restart.
    psutil.Process(second_rank).kill()
    (folder / "waiting").rename(folder / "waited")
    assert [node.wait() for node in nodes] == [0, 0], [node.stderr for node in nodes]
    run = Output(folder)
    assert "Resuming after step" in run.log
    assert (run.summary["status"], run.summary["ranks"]) == ("completed", 2)
    assert [line["step"] for line in run.metrics("train")] == [1, 2, 3, 4, 5, 6]
    assert list(folder.parent.iterdir()) == [folder]


def test_each_attempt_gets_a_new_name_whatever_earlier_ones_left_in_the_store():
    store, names = dist.HashStore(), []
    with ThreadPoolExecutor(3) as pool:
        for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2)):
            agreed = set(pool.map(lambda rank: meeting.agree_on_attempt(store, rank, 3, 30), order))
            assert len(agreed) == 1
            names += agreed
    assert len(set(names)) == 3
    with pytest.raises(UserError, match="2 of the 3 ranks did not start"):
        meeting.agree_on_attempt(store, 0, 3, 0.1)


def test_windows_refuses_several_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "sys", SimpleNamespace(platform="win32"))
    assert "on Windows a run is one process" in refusal("train", tmp_path / "run", "distributed.nproc=2")
    assert not (tmp_path / "run").exists()

import csv
import json
import socket
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests import processes
from tests.processes import TRAIN_SCRIPT, Process
from tests.support import Output
from trainer import amp
from trainer.data.loading.order import TrainingOrder, in_order
from trainer.runs import checkpoint

TRAIN = [TRAIN_SCRIPT, "device=cpu"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def alive_after(seconds, pids):
    deadline = time.monotonic() + seconds
    while (alive := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return alive


@pytest.mark.parametrize(
    ("how", "strategy", "expected"),
    [
        ("raise", "ddp", "Rank 1 raised ArithmeticError: planted"),
        ("die", "stage2", "Rank 1 was killed by SIGKILL"),
        ("freeze", "ddp", "Rank 1 died or froze"),
        ("hang", "stage3", "Rank 1 hangs"),
    ],
)
def test_a_rank_that_fails_ends_the_job_and_is_named(tmp_path, how, strategy, expected):
    model = [
        "model=custom",
        "model._target_=tests.models.FailsOnRankOne",
        "+model.batches=[4]",
        f"+model.how={how}",
    ]
    keys = ["distributed.nproc=2", f"distributed.strategy={strategy}", "distributed.timeout=6"]
    keys += ["train.checkpoint_every=1", "data.workers=1"]
    keys += ["callbacks=[{_target_:tests.own_parts.ProcessIds,every_rank:true}]"]
    done = processes.run(*TRAIN, *model, *keys, f"output_dir={tmp_path}")
    noted = [Output(tmp_path).json(f"pids{rank}.json") for rank in (0, 1)]
    ranks, workers = [pids[0] for pids in noted], [pid for pids in noted for pid in pids[1:]]
    assert len(workers) == 4  # Each rank has one for training and one for evaluation.
    # The launcher waits for its ranks. Their workers are not its children, and take a moment to go.
    assert (alive_after(0, ranks), alive_after(2, workers)) == ([], [])
    assert (done.returncode, done.stderr.count(f"Error: {expected}")) == (1, 1), done.stderr
    assert done.stderr.startswith("Error: ")
    assert Output(tmp_path).summary["status"] == "failed"
    assert expected in Output(tmp_path).summary["error"]
    assert checkpoint.load(str(tmp_path), "resume", "last").state["steps"] == 3


def test_two_torchrun_nodes_share_one_run_folder_though_one_starts_late(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return Process(*torchrun, *TRAIN, "train.epochs=3", "distributed.strategy=stage1", cwd=tmp_path)

    with node(0) as first:
        time.sleep(1.1)  # A new folder is named for the second in which its run starts.
        with node(1) as second:
            assert (first.wait(), second.wait(), second.stdout) == (0, 0, ""), first.stderr + second.stderr
    (folder,) = (tmp_path / "outputs").iterdir()
    run = Output(folder)
    assert (run.summary["ranks"], run.summary["steps"], run.summary["val"]["samples"]) == (2, 36, 359)
    assert run.summary["val"]["top1"] > 0.9
    assert [line["step"] for line in run.metrics("val")] == [12, 24, 36]


def test_a_sweep_of_jobs_on_two_ranks_outlives_one_that_fails(tmp_path):
    # In float16 this model overflows for good; in fp32 it trains.
    model = ["model=custom", "model._target_=tests.faults.planted", "+model.fault=conv", "amp.dtype=float16"]
    model.append("amp.on_overflow=stop")
    swept = ["amp.level=O2,O0", "distributed.strategy=stage3,ddp", "distributed.nproc=2", "train.max_steps=2"]
    done = processes.run(TRAIN_SCRIPT, "-m", "device=cpu", *model, *swept, f"hydra.sweep.dir={tmp_path}")
    with (tmp_path / "sweep.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["failed"] * 2 + ["completed"] * 2
    assert done.stderr.count("diagnose.py") == 2
    assert (tmp_path / "0/checkpoints/overflow.safetensors").is_file()
    torch.testing.assert_close(*(Output(tmp_path / job).tensors() for job in "23"), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("distributed.offload=true", "ddp has no sharded state"),
        ("distributed.sync_batch_norm=true", "torch has none for cpu"),
        (
            "distributed.strategy=stage1 optimizer=custom optimizer._target_=tests.own_parts.lamb",
            "whole tensors",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, overrides, reason):
    done = processes.run(*TRAIN, "distributed.nproc=2", *overrides.split(), f"output_dir={tmp_path / 'run'}")
    assert (done.returncode, done.stderr[:7]) == (1, "Error: ")
    assert reason in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_callback_that_fails_on_the_leader_ends_the_job_with_its_steps_saved(tmp_path):
    failing = "callbacks=[{_target_:tests.own_parts.Recorder,fails_in:on_log}]"
    done = processes.run(*TRAIN, "distributed.nproc=2", "model.width=2", failing, f"output_dir={tmp_path}")
    assert (done.returncode, done.stderr[:7]) == (1, "Error: ")
    assert 'raise ConnectionError("the server is down")' in done.stderr
    assert "Step 1 is saved" in done.stderr
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_sync_batch_norm_is_one_call_to_the_policy():
    norm = amp.decorate(nn.SyncBatchNorm(2), amp.Policy("O2", "float16", use_promote=False))
    with amp.collect_operator_stats() as stats:
        assert norm(torch.randn(4, 2)).dtype == torch.float16
    assert (set(stats.counts), norm.running_mean.dtype) == ({"batch_norm", "cast"}, torch.float32)


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 3), st.integers(2, 5))
def test_ranks_share_each_step_as_one_process_would_take_it(count, batch_size, accumulate, ranks):
    def shares(*orders):
        total = torch.zeros(count, dtype=torch.float64)
        for request in (request for order in orders for request in order.requests(2, 3)):
            for index in request.indices:
                total[index] += request.weight / len(request.indices) / len(orders)
        return total

    spread = [TrainingOrder(count, batch_size, accumulate, False, 0, rank, ranks) for rank in range(ranks)]
    torch.testing.assert_close(
        shares(*spread), shares(TrainingOrder(count, batch_size * ranks, accumulate, False, 0))
    )
    scored = [
        i
        for rank in range(ranks)
        for request in in_order(count, batch_size, rank, ranks)
        for i in request.indices
    ]
    assert sorted(scored) == list(range(count))

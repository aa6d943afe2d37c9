"""One rank runs out of memory, and all go on with the same smaller micro-batch."""

import pickle
import socket

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests import processes
from tests.hungry import hungry
from tests.support import ROOT, Output, assert_identical

LAST = "checkpoints/last.safetensors"
SHORT = ["train.max_steps=4", "train.batch_size=16", "eval.batch_size=200", "train.ema_decay=0.9"]
# DDP has one bucket of gradients in its first step, and agrees on several in its second.
CASES = {
    "first": (hungry(room=8, rank=1), []),
    "everywhere": (hungry(room=4, where="backward"), ["amp.master_grad=true"]),
    "second": (hungry(room=8, rank=0, start=2), []),
    "midway": (hungry(room=8, rank=1, start=3, where="backward"), []),
    "unused": (hungry(room=8, rank=1, start=3, where="backward", spare=True), ["train.accumulate=2"]),
}


def torchrun(*arguments, restarts=0):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = processes.run("-m", "torch.distributed.run", *options, f"--max-restarts={restarts}", *arguments)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), {}
    for name, (model, more) in CASES.items():
        shared = jobs[name] = [*model, *SHORT, *more, "schedule=constant"]
        start = next((int(key[-1]) for key in model if key.startswith("+model.start")), 1)
        told = [*shared, f"train.micro_batch={4 if name == 'everywhere' else 8}"]
        if start > 1:
            jobs[f"{name}-before"] = [*shared, f"train.max_steps={start - 1}"]
            told.append(f"resume='{folder / name}-before'")
        jobs[f"{name}-told"] = told
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        configs = {name: OmegaConf.to_container(compose("train", keys)) for name, keys in jobs.items()}
    (folder / "jobs.pickle").write_bytes(pickle.dumps(configs))
    torchrun("-m", "tests.distributed.ranks", folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_ddp_takes_the_step_again_as_if_it_had_been_told_the_micro_batch(runs, name):
    healed, told = Output(runs / name), Output(runs / f"{name}-told")
    assert ("ran out of memory" in healed.log, "ran out of memory" in told.log) == (True, False)
    sizes = [Output(runs).json(f"{name}.rank{rank}.json")["micro_batch"] for rank in (0, 1)]
    assert sizes == [told.summary["micro_batch"]] * 2
    assert_identical(healed.tensors(LAST), told.tensors(LAST))


@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
def test_sharded_ranks_start_again_from_their_checkpoint(tmp_path, launcher):
    keys = [*hungry(room=8, rank=1, start=3), *SHORT, "distributed.strategy=stage3", f"output_dir={tmp_path}"]
    keys += ["train.checkpoint_every=2"]
    if launcher == "ours":
        done = processes.run(processes.TRAIN_SCRIPT, *keys, "distributed.nproc=2")
        assert done.returncode == 0, done.stderr
    else:
        torchrun(processes.TRAIN_SCRIPT, *keys, restarts=1)
    run = Output(tmp_path)
    assert (run.summary["status"], run.summary["steps"], run.summary["micro_batch"]) == ("completed", 4, 8)
    assert "Resuming after step 2 of 4" in run.log
    assert "Batch norm now takes its statistics from fewer images" in run.log

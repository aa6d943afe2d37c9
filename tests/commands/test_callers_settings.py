"""TF32, autotuning and the current GPU belong to the whole process, so they are only ever borrowed."""

import contextlib

import pytest
import torch
from torch import backends

import ampclas as api
from tests.support import ampclas
from trainer.diagnosis.subject import Subject
from trainer.models.classifier import Classifier
from trainer.runtime import device as hardware
from trainer.runtime import tf32

CUDA = torch.device("cuda", 1)
SHORT = ["train.max_steps=1", "model.trial=false"]
NEW = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
CALLERS = {
    "nothing": lambda: None,
    "old on": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "new, all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "new, products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "new, convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture(autouse=True)
def settings_put_back():
    with hardware.borrowed(torch.device("cpu")):
        yield
        backends.fp32_precision = "none"


def settings():
    """All that a caller can read, and which of it torch refuses to tell."""
    found = [backends.cudnn.benchmark, *(each.fp32_precision for each in NEW)]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found


def rounds():
    """Whether CUDA's products, convolutions and recurrent layers, and the CPU's products, lose digits."""
    return tuple(each.fp32_precision in ("tf32", "bf16") for each in NEW)


def noting(monkeypatch, owner, name, note):
    notes, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: notes.append(note()) or method(*args))
    return notes


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("caller", CALLERS)
def test_tf32_is_set_in_both_of_torchs_ways_and_put_back(caller, allowed):
    CALLERS[caller]()
    before = settings()
    with contextlib.suppress(KeyError), tf32.only_if(allowed, CUDA):
        assert rounds() == (allowed, allowed, allowed, False)
        assert backends.cudnn.allow_tf32 == backends.cuda.matmul.allow_tf32 == allowed
        raise KeyError
    assert settings() == before


def test_diagnosis_and_healing_compare_with_true_fp32(tmp_path, monkeypatch):
    CALLERS["medium"]()
    before, seen = rounds(), noting(monkeypatch, Subject, "forward", rounds)
    keys = ["model=custom", "model._target_=tests.faults.planted", "+model.fault=conv", "amp.dtype=float16"]
    keys += [*SHORT, "train.batch_size=4"]
    assert ampclas("train", tmp_path / "run", *keys).summary["heals"]
    healing = len(seen)
    ampclas("diagnose", tmp_path / "diagnosis", *keys, "diagnose.timed_steps=0", "diagnose.batches=1")
    assert 0 < healing < len(seen)
    assert (set(seen), rounds()) == ({(False,) * 4}, before)


@pytest.mark.parametrize(
    ("keys", "training", "predicting"),
    [
        ("train.autotune=false train.tf32=true", (False, True, True), True),
        ("train.tf32=false", (True, False, False), False),
        ("", (True, False, True), False),
    ],
)
def test_each_use_of_a_run_has_its_settings(
    monkeypatch, tmp_path, on_colours, colours, keys, training, predicting
):
    tune, only_if = hardware.tune, tf32.only_if
    monkeypatch.setattr(hardware, "tune", lambda device, *rest: tune(CUDA, *rest))
    monkeypatch.setattr(tf32, "only_if", lambda allowed, device: only_if(allowed, CUDA))
    seen = noting(monkeypatch, Classifier, "__call__", lambda: (backends.cudnn.benchmark, *rounds()[:2]))
    before, run = settings(), tmp_path / "run"
    api.train(*on_colours, *SHORT, *keys.split(), f"output_dir={run}")
    assert (seen[-1], settings()) == (training, before)
    api.load(run).scores(colours / "val")
    assert (seen[-1][1:], settings()) == ((predicting, predicting), before)
    ampclas("infer", tmp_path / "infer", f"checkpoint={run}", f"input={colours}/val")
    assert seen[-1] == (training[0], predicting, predicting)
    ampclas("eval", tmp_path / "eval", f"checkpoint={run}")
    assert seen[-1] == training


def test_the_callers_gpu_stays_current(monkeypatch, tmp_path, on_colours, colours):
    """The machine claims two GPUs, and the second one computes on the CPU."""
    current, find, make_current = [0], hardware.find, hardware.current

    def exchange(index):
        before, current[0] = current[0], index
        return before

    def found(name):
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "accelerator", lambda: torch.device("cuda"))
            patch.setattr(torch.accelerator, "device_count", lambda: 2)
            patch.setattr(torch, "ones", lambda shape, device: torch.tensor(1))
            assert find(name) == CUDA
        return torch.device("cpu")

    for name in ("setDeviceIndex", "exchangeDevice", "maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, f"_accelerator_{name}", exchange)
    monkeypatch.setattr(hardware, "find", found)
    monkeypatch.setattr(hardware, "current", lambda device: make_current(CUDA))
    seen = noting(monkeypatch, Classifier, "__call__", lambda: current[0])
    api.train(*on_colours, *SHORT, "device=cuda:1", f"output_dir={tmp_path}")
    assert (set(seen), current) == ({1}, [0])
    seen.clear()
    api.load(tmp_path, "cuda:1").scores(colours / "val")
    assert (set(seen), current) == ({1}, [0])

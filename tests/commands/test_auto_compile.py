"""`train.compile=auto`, under a clock that says how long each kind of step takes."""

import types

import pytest
import torch
from omegaconf import OmegaConf

from tests.support import ampclas, assert_identical
from trainer.engine import auto_compile, counting
from trainer.engine.step import TrainingStep

LAST = "checkpoints/last.safetensors"
AUTO = "train.compile=auto"
SHORT = ["model=custom", "model._target_=tests.hungry.Hungry", "+model.room=99", "train.batch_size=8"]
SHORT += ["schedule=constant", "train.max_steps=6", "eval.batch_size=400", "train.ema_decay=0.9"]


@pytest.fixture
def machine(monkeypatch):
    """Its `compiled` and `eager` are the seconds of a step. It counts steps taken and graphs built."""
    machine = types.SimpleNamespace(now=0.0, eager=1.0, compiled=0.5, steps=0, graphs=0, is_broken=False)
    take_step, compile = TrainingStep.__call__, torch.compile

    def timed(step, *arguments):
        machine.now += machine.compiled if step.is_compiled else machine.eager
        machine.steps += 1
        return take_step(step, *arguments)

    def backend(graph, _inputs):
        if machine.is_broken:
            raise RuntimeError("no working C++ compiler")
        machine.graphs += 1
        return graph

    clock = types.SimpleNamespace(perf_counter=lambda: machine.now)
    for module in (auto_compile, counting):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(TrainingStep, "__call__", timed)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend))
    torch.compiler.reset()
    return machine


@pytest.fixture
def cheap_compiler(monkeypatch):
    """Then even a run of a few steps repays it."""
    monkeypatch.setattr(auto_compile, "_SECONDS_TO_START", -1000)


def choice(run):
    written = OmegaConf.load(run.folder / "config.yaml").train.compile
    assert written is run.summary["compiled"]
    return written


def test_a_short_run_is_not_compiled_and_loses_no_time(tmp_path, machine):
    run = ampclas("train", tmp_path / "auto", *SHORT, AUTO)
    assert (choice(run), machine.graphs, machine.steps) == (False, 0, 6)
    assert "would not repay" in run.log
    assert_identical(run.tensors(LAST), ampclas("train", tmp_path / "eager", *SHORT).tensors(LAST))


def test_a_long_run_is_compiled(tmp_path, machine):
    stop = "callbacks=[{_target_:tests.own_parts.Recorder,stop_at:3}]"
    run = ampclas("train", tmp_path, *SHORT, AUTO, "train.max_steps=100000", "train.log_every=1", stop)
    assert (choice(run), machine.graphs) == (True, 1)


@pytest.mark.usefixtures("cheap_compiler")
@pytest.mark.parametrize(
    ("compiled", "is_broken", "level", "expected"),
    [(0.5, False, "O2", True), (1.0, False, "O0", False), (0.5, True, "O2", False)],
)
def test_the_faster_step_is_kept_and_the_trial_leaves_no_trace(
    tmp_path, machine, compiled, is_broken, level, expected
):
    machine.compiled, machine.is_broken = compiled, is_broken
    run = ampclas("train", tmp_path / "auto", *SHORT, f"amp.level={level}", AUTO)
    assert (choice(run), run.summary["skipped_steps"]) == (expected, 0)
    assert ("no working C++ compiler" in run.log) == is_broken
    told = ampclas("train", tmp_path / "told", *SHORT, f"amp.level={level}", f"train.compile={expected}")
    assert_identical(run.tensors(LAST), told.tensors(LAST))


@pytest.mark.usefixtures("cheap_compiler")
def test_a_resume_keeps_the_choice_unless_the_run_gets_another_length(tmp_path, machine):
    stop = "callbacks=[{_target_:tests.own_parts.Recorder,stop_at:3}]"
    run = ampclas("train", tmp_path, *SHORT, AUTO, "train.log_every=1", stop)
    machine.compiled = 2.0
    ampclas("train", tmp_path, *SHORT, AUTO, "resume=auto")
    assert (choice(run), run.summary["steps"], run.log.count("train.compile=auto: the run")) == (True, 6, 1)
    ampclas("train", tmp_path, *SHORT, AUTO, "resume=auto")
    assert choice(ampclas("train", tmp_path, *SHORT, AUTO, "resume=auto", "train.max_steps=8")) is False


def test_a_step_that_ran_out_of_memory_is_compiled_for_its_parts(tmp_path, machine):
    run = ampclas("train", tmp_path, *SHORT, "train.compile=true", "train.batch_size=14", "model.room=4")
    assert (run.summary["micro_batch"], machine.graphs) == (4, 2)  # The parts have 4, 4, 3 and 3 images.

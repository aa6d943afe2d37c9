"""`train.minutes`, under a clock that only steps and evaluations advance."""

import os
import time
import types

import pytest
from omegaconf import OmegaConf

from tests import processes
from tests.support import Output, ampclas, assert_identical, refusal
from trainer.engine import log_window, validation
from trainer.engine.callbacks import pacing
from trainer.engine.step import TrainingStep
from trainer.runtime import clock

TINY = ["model=custom", "model._target_=tests.models.Plain", "amp.level=O0", "eval.batch_size=400"]
TEN = "train.minutes=10"


@pytest.fixture
def machine(monkeypatch):
    """`step` gives the seconds of a step from its index. An evaluation takes as long as three steps."""
    machine = types.SimpleNamespace(now=0.0, step=lambda index: 8.0, rates=[])
    take_step, scores = TrainingStep.__call__, validation.scores

    def timed_step(step, index, *rest):
        machine.latest = machine.step(index)
        machine.now += machine.latest
        machine.rates.append(step.schedule(index))
        return take_step(step, index, *rest)

    def timed_scores(*arguments):
        machine.now += 3 * machine.latest
        return scores(*arguments)

    def now():
        return machine.now

    for module in (clock, log_window, pacing):
        monkeypatch.setattr(
            module, "time", types.SimpleNamespace(time=now, perf_counter=now, process_time=now)
        )
    monkeypatch.setattr(TrainingStep, "__call__", timed_step)
    monkeypatch.setattr(validation, "scores", timed_scores)
    return machine


@pytest.mark.parametrize(
    "speed",
    [
        lambda index: 8.0,
        lambda index: 100.0 if index == 0 else 6.0,
        lambda index: 4.0 if index < 30 else 12.0,
        lambda index: 12.0 if index < 20 else 4.0,
        lambda index: 40.0,
    ],
    ids=["steady", "slow start", "slows down", "speeds up", "less than an epoch"],
)
def test_a_run_ends_on_time_annealed_and_evaluated(tmp_path, machine, speed):
    machine.step = speed
    run = ampclas("train", tmp_path, *TINY, TEN)
    assert 540 <= machine.now <= 630
    assert run.metrics("val")[-1]["step"] == run.summary["steps"] == len(machine.rates)
    peak = machine.rates.index(max(machine.rates))
    assert machine.rates[peak:] == sorted(machine.rates[peak:], reverse=True)
    assert machine.rates[-1] < 0.001 * 0.002 < 0.8 * 0.002 < machine.rates[peak]


def test_its_config_trains_again_to_the_same_bits_without_a_clock(tmp_path, machine):
    machine.step = lambda index: 4.0 if index < 30 else 12.0
    timed = ampclas("train", tmp_path / "timed", *TINY, TEN, "data.mix.mixup_alpha=0.2")
    saved = OmegaConf.load(timed.folder / "config.yaml").train
    assert (saved.minutes, saved.max_steps) == (None, timed.summary["steps"])
    machine.step, file = lambda index: 1000.0, [f"--config-dir={timed}", "--config-name=config"]
    assert_identical(ampclas("train", tmp_path / "again", *file).tensors(), timed.tensors())
    machine.rates.clear()
    ampclas("train", tmp_path / "shorter", *file, "train.max_steps=20")
    assert (len(machine.rates), machine.rates[-1] < 1e-6) == (20, True)


def test_milestones_keep_their_share_of_the_run(tmp_path, machine):
    keys = ["schedule=piecewise", "schedule.milestones=[5]", "schedule.warmup_epochs=0"]
    ampclas("train", tmp_path, *TINY, TEN, *keys)
    lowered = [rate < 0.001 for rate in machine.rates]
    assert sum(lowered) / len(lowered) == pytest.approx(0.5, abs=0.05)


def test_a_length_that_the_user_sets_is_not_exceeded(tmp_path, machine):
    timed = ampclas("train", tmp_path / "timed", *TINY, TEN, "train.epochs=1")
    assert_identical(timed.tensors(), ampclas("train", tmp_path / "plain", *TINY, "train.epochs=1").tensors())
    machine.now = 0.0
    ampclas("train", tmp_path / "long", *TINY, TEN, "train.epochs=1000")
    assert 540 <= machine.now <= 630
    filled = ampclas("train", tmp_path / "filled", *TINY, TEN, "train.epochs=1", "train.fill_minutes=true")
    assert filled.summary["steps"] > 2 * timed.summary["steps"]


def test_a_resumed_run_has_the_time_that_was_left(tmp_path, machine):
    def fails_once(index):
        if index == 23:
            machine.step = lambda index: 8.0
            raise KeyboardInterrupt
        return 8.0

    machine.step = fails_once
    with pytest.raises(SystemExit):
        ampclas("train", tmp_path, *TINY, TEN)
    machine.now += 5000  # The time between two commands does not count.
    steps = ampclas("train", tmp_path, *TINY, TEN, "resume=auto").summary["steps"]
    assert 540 <= machine.now - 5000 <= 630
    assert ampclas("train", tmp_path, *TINY, TEN, "resume=auto").summary["steps"] == steps
    machine.rates.clear()
    ampclas("train", tmp_path, *TINY, "train.minutes=20", "resume=auto")
    assert 1080 <= machine.now - 5000 <= 1260
    assert machine.rates[-1] < 1e-6 < 0.0005 < machine.rates[0]


def test_too_little_time_still_gives_a_scored_run_and_says_so(tmp_path, machine):
    run = ampclas("train", tmp_path, *TINY, "train.minutes=0.1")
    assert (run.summary["steps"], run.summary["status"]) == (2, "completed")
    assert "It cannot be shorter" in run.log


def test_waiting_for_a_download_does_not_count(monkeypatch):
    times = types.SimpleNamespace(wall=100.0, computed=0.0)
    fake = types.SimpleNamespace(time=lambda: times.wall, process_time=lambda: times.computed)
    monkeypatch.setattr(clock, "time", fake)
    before = dict(os.environ)
    with clock.running():
        with clock.running(), clock.downloading():
            times.wall, times.computed = 160.0, 2.0
        assert clock.seconds() == 2
    assert dict(os.environ) == before


def test_a_stretch_must_rise(tmp_path):
    assert "train.stretch" in refusal("train", tmp_path, "train.stretch=[[0,5],[9,1]]")


@pytest.mark.skipif(os.name == "nt", reason="on Windows a run is one process")
def test_ranks_end_at_the_same_step_by_the_launchers_clock(tmp_path):
    """The time is up already when the ranks start."""
    keys = [*TINY, TEN, "distributed.nproc=2", f"output_dir={tmp_path}"]
    done = processes.run(processes.TRAIN_SCRIPT, *keys, AMPCLAS_STARTED_AT=str(time.time() - 600))
    assert (done.returncode, Output(tmp_path).summary["status"]) == (0, "completed"), done.stderr
    assert Output(tmp_path).summary["steps"] <= 3

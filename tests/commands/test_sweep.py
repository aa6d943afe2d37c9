import csv
import json
import math
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from tests import processes
from tests.processes import TRAIN_SCRIPT
from tests.support import Output, ampclas, assert_identical
from trainer.commands import sweep
from trainer.runs.sweeps import Sweep


def rows_of(folder):
    with (folder / "sweep.csv").open() as file:
        return list(csv.DictReader(file))


def run_sweep(folder, *overrides):
    done = processes.run(TRAIN_SCRIPT, "-m", *overrides, f"hydra.sweep.dir={folder}", cwd=folder.parent)
    return done, rows_of(folder)


def test_a_failed_job_is_marked_and_nothing_leaks_into_the_next(tmp_path):
    shared = ["train.max_steps=2", "data.image_size=32", "device=cpu"]
    done, rows = run_sweep(tmp_path / "sweep", "train.batch_size=1024,0,8", *shared)
    assert [(row["train.batch_size"], row["status"]) for row in rows] == [
        ("1024", "completed"),
        ("0", "failed"),
        ("8", "completed"),
    ]
    assert "train.batch_size: must be at least 1" in rows[1]["error"]
    assert int(rows[2]["peak_memory_bytes"]) < int(rows[0]["peak_memory_bytes"])
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "job  train.batch_size  status" in done.stdout
    alone = ampclas("train", tmp_path / "alone", "train.batch_size=8", *shared)
    assert_identical(Output(tmp_path / "sweep/2").tensors(), alone.tensors())
    assert float(rows[2]["top1"]) == alone.summary["val"]["top1"]

    again, kept = run_sweep(tmp_path / "sweep", "amp.level=O0,O1")
    assert ("holds a sweep" in again.stderr, kept) == (True, rows)


def test_the_joblib_launcher_works(tmp_path):
    """Here the sweep and its jobs are new interpreters, as they are for users."""
    overrides = [
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "loss=bce,cross_entropy",
        "train.max_steps=1",
        "eval.monitor=loss",
    ]
    command = [sys.executable, TRAIN_SCRIPT, "-m", *overrides, "hydra.sweep.dir=sweep"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = rows_of(tmp_path / "sweep")
    assert (tmp_path / "sweep/sweep.png").read_bytes().startswith(b"\x89PNG")
    assert [(row["loss"], row["status"]) for row in rows] == [
        ("bce", "completed"),
        ("cross_entropy", "completed"),
    ]
    assert "different losses, and are not ranked" in done.stdout
    assert "winner" not in done.stdout
    assert float(rows[0]["val_loss"]) < float(rows[1]["val_loss"])


@pytest.mark.parametrize("monitor", ["loss", "no such metric"])
def test_a_job_returns_the_monitored_metric_or_nan(tmp_path, monitor):
    values = {"data": {"name": "digits"}, "model": {"source": "small_cnn"}, "loss": {"name": "auto"}}
    values |= {"optimizer": {"name": "adamw", "lr": 0.01}, "schedule": {"name": "constant"}}
    values |= {"train": {"max_steps": 1}, "eval": {"monitor": monitor}}
    result = sweep.run_job("train", values, [], tmp_path, 0)
    assert result == Output(tmp_path).summary["val"]["loss"] if monitor == "loss" else math.isnan(result)


def test_a_job_whose_config_is_incomplete_does_not_stop_the_sweep(tmp_path):
    _, rows = run_sweep(tmp_path / "sweep", "data=folder,digits", "train.max_steps=1")
    assert [row["status"] for row in rows] == ["failed", "completed"]
    assert "data.root" in rows[0]["error"]


TINY = ["model.width=2", "train.max_steps=2", "eval.batch_size=400", "resume=auto"]


def test_a_repeated_sweep_finds_each_job_by_its_settings_and_keeps_a_users_files(tmp_path):
    folder = tmp_path / "sweep"
    mine = [folder / name for name in ("sweep.csv", "multirun.yaml", "0/summary.json", "notes/job.json")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    _, first = run_sweep(folder, "optimizer.lr=0.01,0.1", *TINY)
    done, second = run_sweep(folder, "optimizer.lr=0.000001,1e-2", "data.workers=0", *TINY)
    assert done.returncode == 0, done.stderr
    assert [row["job"] for row in first + second] == ["1", "2", "3", "1"]
    assert second[1]["loss"] == first[0]["loss"] != second[0]["loss"]
    rates = [OmegaConf.load(folder / job / "config.yaml").optimizer.lr for job in "123"]
    assert rates == [0.01, 0.1, 0.000001]
    assert "1 earlier job" in done.stdout
    kept = [*folder.glob("*.original*"), *mine[2:]]
    assert [path.read_text() for path in kept] == ["mine"] * 4


def claimed(folder, command_id, order, swept=(), **values):
    """The name of the folder that a job gets."""
    overrides = [f"{key}={value}" for key, value in values.items()]
    job = Sweep(folder, command_id, list(swept)).claim(values, overrides, folder / str(order), order)
    return str(job["number"])


def test_a_folder_goes_to_one_job_of_a_command_however_often_that_job_starts(tmp_path):
    assert [claimed(tmp_path, "first", order, lr=1) for order in (0, 1, 0)] == ["0", "1", "0"]
    assert claimed(tmp_path, "second", 0, lr=1, epochs=2) == "2"
    assert claimed(tmp_path, "second", 1, lr=1.0, device="cpu", resume="auto") == "0"
    assert claimed(tmp_path, "third", 0, ["device"], lr=1, device="cuda") == "3"


def test_a_longer_sweep_extends_its_jobs_unless_it_sweeps_over_the_length(tmp_path):
    assert claimed(tmp_path, "first", 0, train={"epochs": 2}) == "0"
    assert claimed(tmp_path, "longer", 0, train={"epochs": 4}) == "0"
    assert claimed(tmp_path, "shorter", 0, train={"epochs": 3}) == "1"
    assert claimed(tmp_path, "again", 0, train={"epochs": 4}) == "0"
    assert claimed(tmp_path, "swept", 0, ["train.epochs"], train={"epochs": 8}) == "2"


def test_the_jobs_of_a_released_sweep_are_found_by_their_overrides(tmp_path):
    for number, rate in enumerate(("0.01", "1e-05")):
        (tmp_path / str(number)).mkdir()
        job = {"number": number, "overrides": {"lr": rate}, "status": "completed", "val": {}}
        (tmp_path / f"{number}/job.json").write_text(json.dumps(job))
    rates = ("0.000001", "0.00001", "0.01")
    found = [claimed(tmp_path, "new", order, lr=rate, resume="auto") for order, rate in enumerate(rates)]
    assert found == ["2", "1", "0"]


def optimizing(folder, monitor, *overrides):
    """A sweep's config, with the one key of Optuna's sweeper that matters here."""
    hydra = {"sweep": {"dir": str(folder)}, "sweeper": {"direction": "minimize"}}
    hydra["overrides"] = {"task": list(overrides)}
    return OmegaConf.create({"hydra": hydra, "eval": {"monitor": monitor}})


@pytest.mark.parametrize(("monitor", "direction"), [(None, "maximize"), ("loss", "minimize")])
def test_an_optimizing_sweeper_follows_the_monitor_and_a_failed_job_is_its_worst(
    tmp_path, monitor, direction
):
    config = optimizing(tmp_path, monitor, "optimizer.lr=interval(0.1,1)")
    sweep.Report().on_multirun_start(config)
    value = sweep.run_job("train", {}, [], tmp_path / "0", 0, str(tmp_path))
    with pytest.raises(SystemExit, match="1 of the sweep's jobs did not complete"):
        sweep.Report().on_multirun_end(config)
    assert (config.hydra.sweeper.direction, value) == (direction, math.inf if monitor else -math.inf)


@pytest.mark.parametrize("key", ["loss.label_smoothing", "data.split_seed", "eval.monitor"])
def test_an_optimizing_sweeper_is_given_no_scores_that_do_not_compare(tmp_path, key):
    with pytest.raises(SystemExit, match=f"{key}: the sweeper would rank"):
        sweep.Report().on_multirun_start(optimizing(tmp_path, "loss", f"{key}=choice(0,1)"))

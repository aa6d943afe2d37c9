import csv
import math
import subprocess
import sys

import pytest

from tests import processes
from tests.processes import TRAIN_SCRIPT
from tests.support import Output, ampclas, assert_identical
from trainer.commands import sweep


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
    assert "The winner is job 0, with loss" in done.stdout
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

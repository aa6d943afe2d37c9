"""Which of a run's files open as the run, and which may stand in for its best weights."""

import dataclasses
import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import Output, assert_identical
from trainer.runs import checkpoint
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError

SECTIONS = ("model", "loss", "split")


@pytest.fixture
def run(colour_run, tmp_path):
    return Output(shutil.copytree(colour_run.folder, tmp_path / "run"))


@pytest.fixture
def last(run):
    return open_run(run.folder, "run", sections=SECTIONS, preferred="last").saved


def assert_opens_as(path, expected):
    opened = open_run(path, "run", sections=SECTIONS).saved
    assert checkpoint.is_checkpoint(path)
    assert (opened.classes, opened.preprocessing) == (expected.classes, expected.preprocessing)
    assert opened.config == expected.config
    assert_identical(opened.tensors, expected.tensors)


def test_final_weights_fit_the_plain_model_and_open_as_the_run(last, tmp_path):
    last.tensors["loss"] = {"weight": torch.rand(3)}
    last.save_weights(path := tmp_path / "alone.safetensors")
    assert_identical(safetensors.torch.load(path.read_bytes()), last.tensors["model"])
    assert last.tensors["split"]
    assert_opens_as(path, last)


def test_what_is_too_large_for_the_header_comes_from_the_last_checkpoint(run, last, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAX_PACKED_BYTES", 1)
    last.save_weights(path := run.folder / "weights.safetensors")
    assert_opens_as(path, last)
    last.path.unlink()
    assert open_run(path, "run").saved.identity == last.identity
    with pytest.raises(UserError, match="no room for the run's split"):
        open_run(path, "run", sections=SECTIONS)


def test_bare_final_weights_take_the_rest_from_their_runs_checkpoints(run, last):
    checkpoint.save_tensors(last.tensors["model"], path := run.folder / "weights.safetensors")
    assert_opens_as(path, last)
    shutil.rmtree(last.path.parent)
    assert not checkpoint.is_checkpoint(path)
    with pytest.raises(UserError, match="bare weights"):
        open_run(path, "run")


@pytest.mark.parametrize("left", ["checkpoints/last.safetensors", "weights.safetensors"])
@pytest.mark.parametrize(
    ("best", "stands_in"),
    [
        ({"step": 9, "weights": "raw"}, True),
        ({"step": 6, "weights": "raw"}, False),
        ({"step": 9, "weights": "ema"}, False),
        ({"step": 9, "weights": "raw", "identity": "of other statistics"}, False),
    ],
)
def test_only_the_best_weights_stand_in_for_a_lost_best_checkpoint(last, tmp_path, left, best, stands_in):
    saved = dataclasses.replace(last, state=last.state | {"best": best})
    folder = tmp_path / "thinned"
    (saved.save_weights if left == "weights.safetensors" else saved.save)(folder / left)
    assert open_run(folder / left, "run").saved.identity == last.identity
    if stands_in:
        assert open_run(folder, "run").path == folder / left
        (folder / "summary.json").write_text(json.dumps({"best": {"step": 12, "weights": "raw"}}))
    with pytest.raises(UserError, match=r"has lost checkpoints/best\.safetensors"):
        open_run(folder, "run")


def test_a_run_folder_comes_before_a_file_of_its_name(run, last):
    last.save(run.folder.with_suffix(".safetensors"))
    assert open_run(run.folder, "run").path == run.folder / "checkpoints/best.safetensors"
    assert open_run(run.folder / "checkpoints/last", "run").path == last.path


def test_a_file_that_may_not_be_read_is_not_called_damaged(run, monkeypatch):
    def refuse(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(type(run.folder), "open", refuse)
    with pytest.raises(UserError, match=r"no permission to read .*best\.safetensors"):
        open_run(run.folder, "run")

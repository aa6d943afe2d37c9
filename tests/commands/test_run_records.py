"""A run says how it was made, and its folder can be trusted."""

import json
import re
import shutil

import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image

from tests.support import Output, ampclas, as_the_shell_reads, assert_identical, refusal
from trainer.commands import cli
from trainer.engine.step import TrainingStep
from trainer.reporting.spreadsheets import as_text
from trainer.runtime.literals import for_override
from trainer.runtime.resume_hint import resume_command

TINY = ["model.width=2", "train.max_steps=2", "device=cpu"]


@pytest.mark.parametrize(
    "loss",
    [
        "loss.class_weights=[50,1,1,1,1,0,0,0,0,0] loss.label_smoothing=0.1",
        "loss=sum loss.terms=[{name:cross_entropy,class_weights:[50,1,1,1,1,1,1,1,1,1]},{name:bce}]",
    ],
)
def test_class_weights_give_the_same_step_however_it_is_accumulated(tmp_path, loss):
    shared = [
        "model=custom",
        "model._target_=tests.models.Plain",
        "amp.level=O0",
        "optimizer=sgd",
        *TINY[1:],
        *loss.split(),
    ]
    whole = ampclas("train", tmp_path / "whole", *shared)
    parts = ampclas("train", tmp_path / "parts", *shared, "train.batch_size=2", "train.accumulate=32")
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=1e-6)
    assert parts.summary["val"]["loss"] == pytest.approx(whole.summary["val"]["loss"], rel=1e-5)


@pytest.mark.parametrize("way", ["resume={run}", "resume=auto output_dir={run}"])
def test_resume_alone_takes_the_runs_own_config(tmp_path, on_colours, way):
    shared = [*on_colours, "optimizer=sgd", "optimizer.lr=0.01", "schedule=constant", "amp.level=O1"]
    run = ampclas("train", tmp_path / "run", *shared, "train.max_steps=2")
    cli.run("train", [*way.format(run=run).split(), "train.epochs=2"])
    assert_identical(
        run.tensors(), ampclas("train", tmp_path / "straight", *shared, "train.epochs=2").tensors()
    )
    assert "optimizer.momentun: unknown key" in refusal(
        "train", tmp_path / "x", f"resume={run}", "optimizer.momentun=0"
    )


def test_resume_alone_calls_no_code_that_only_the_checkpoint_names(tmp_path):
    run = ampclas("train", tmp_path, "model=custom", "model._target_=tests.models.Plain", *TINY[1:])
    again = [f"resume={run}", "train.max_steps=3"]
    keys = refusal("train", tmp_path, *again).rpartition("add ")[2]
    assert ampclas("train", tmp_path, *again, *as_the_shell_reads(keys)).summary["steps"] == 3


def test_nor_a_teachers_factory(tmp_path):
    teacher = ampclas(
        "train", tmp_path / "teacher", "model=custom", "model._target_=tests.models.Plain", *TINY[1:]
    )
    taught = [f"distill.checkpoint={teacher}", "distill.target=tests.models.Plain"]
    run = ampclas("train", tmp_path / "run", *TINY, *taught)
    assert "tests.models.Plain for distill.target" in refusal("train", run.folder, f"resume={run}")
    for steps, named in ((3, taught[1]), (4, "targets=[tests.models.Plain]")):
        assert (
            ampclas("train", run.folder, f"resume={run}", f"train.max_steps={steps}", named).summary["steps"]
            == steps
        )


def test_a_runs_config_starts_a_fresh_run_even_if_it_once_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ampclas("train", tmp_path / "run", *TINY)
    config = run.folder / "config.yaml"
    config.write_text(config.read_text().replace("resume: null", f"resume: {run}"))  # as a release wrote it
    cli.run("train", ["--config-dir", str(run), "--config-name", "config", "seed=1"])
    (fresh,) = map(Output, (tmp_path / "outputs").iterdir())
    assert len(fresh.metrics("train")) == 2
    assert not torch.equal(fresh.tensors()["head.weight"], run.tensors()["head.weight"])


def test_a_run_that_is_being_extended_leaves_nothing_stale(tmp_path, monkeypatch):
    run, call = ampclas("train", tmp_path / "run", *TINY), TrainingStep.__call__

    def as_if_killed(self, index, *rest):
        if index == 3:
            shutil.copytree(run.folder, tmp_path / "killed")
        return call(self, index, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingStep, "__call__", as_if_killed)
        ampclas("train", run.folder, f"resume={run}", "train.max_steps=4", "train.checkpoint_every=1")
    killed = Output(tmp_path / "killed")
    assert killed.summary["status"] == "running"
    assert not (killed.folder / "weights.safetensors").exists()
    table = (run.folder / "per_class.csv").read_text()
    for name in ("confusion_matrix.png", "per_class.csv"):
        (run.folder / name).unlink()
    ampclas("train", run.folder, f"resume={run}")
    assert (run.folder / "confusion_matrix.png").exists()
    assert (run.folder / "per_class.csv").read_text() == table


@pytest.mark.parametrize("fate", ["missing", "damaged"])
def test_a_lost_best_checkpoint_is_named_and_made_again(tmp_path, fate):
    run = ampclas("train", tmp_path / "run", *TINY)
    best = run.folder / "checkpoints/best.safetensors"
    if fate == "missing":
        best.unlink()
    else:
        best.write_bytes(best.read_bytes()[:-9])
    assert f"best.safetensors, from step 2, is {fate}" in ampclas("train", run.folder, f"resume={run}").log
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={best}").summary["val"] == run.summary["val"]


def test_a_run_records_its_start_its_classes_and_its_time_left(tmp_path, colours, on_colours):
    root = shutil.copytree(colours, tmp_path / "data")
    for index in range(80):
        shutil.copy(root / "train/red/0.png", root / f"train/red/copy{index}.png")
    run = ampclas(
        "train", tmp_path / "run", *on_colours, f"data.root={root}", "train.max_steps=3", "train.log_every=1"
    )
    start = run.json("environment.json")
    assert start["command"].endswith(f"train.log_every=1 output_dir={run}")
    assert (start["versions"]["torch"], start["hardware"]["device"][:3]) == (torch.__version__, "cpu")
    for expected in ("blue: 8 + 2, green: 8 + 2, red: 88 + 2", "strongly imbalanced", "experiment=finetune"):
        assert expected in run.log
    assert re.search(r"step 2/3 .* \d\d:\d\d left", run.log)
    ampclas("train", run.folder, f"resume={run}")
    assert run.json("environment.json")["earlier"][0]["command"] == start["command"]


def test_infer_names_what_it_leaves_out(tmp_path, capsys):
    run, photos = ampclas("train", tmp_path / "run", *TINY), tmp_path / "photos"
    photos.mkdir()
    (photos / "camera.NEF").touch()
    Image.new("L", (8, 8)).save(photos / "moving.gif", append_images=[Image.new("L", (8, 8), 9)])
    ampclas("infer", tmp_path, f"checkpoint={run}", f"input={photos}")
    assert re.search(r"(?s)camera.NEF.*several pages.*moving.gif", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["2024_01_05", "007", "1e5", "true", "a\\b", "x,y (2)", "p${seed}q", "it's"])
def test_paths_stay_as_typed_everywhere(tmp_path, colours, on_colours, monkeypatch, name):
    for folder in ("data", "runs"):
        (tmp_path / folder / name).mkdir(parents=True)
    shutil.copytree(colours, tmp_path / "data" / name, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "data")
    cli.run("train", [*on_colours, f"data.root={name}", *TINY, f"output_dir=../runs/{name}"])
    monkeypatch.chdir(tmp_path / "runs")
    run = Output(tmp_path / "runs" / name)
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={name}").summary["val"] == run.summary["val"]
    assert OmegaConf.load(run.folder / "config.yaml").data.root == str(tmp_path / "data" / name)
    with monkeypatch.context() as patch:
        patch.setenv("AMPCLAS_ARGUMENTS", json.dumps(["train.max_steps=3"]))
        printed = as_the_shell_reads(resume_command(run.folder.relative_to(tmp_path / "runs")))
    cli.run("train", printed[2:])
    assert (run.summary["steps"], run.log.count("Resuming after step 2")) == (3, 1)


def test_a_reference_in_a_path_still_works_and_a_config_files_path_stays_as_typed(
    tmp_path, colours, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(colours, "2023_11")
    (tmp_path / "mine.yaml").write_text(
        "defaults: [train, {override data: folder}, _self_]\ndata: {root: 2023_11, image_size: 8}\n"
    )
    cli.run(
        "train",
        ["--config-dir", str(tmp_path), "--config-name", "mine", *TINY, "seed=5", "output_dir=run${seed}"],
    )
    assert yaml.safe_load((tmp_path / "run5/config.yaml").read_text())["data"]["root"] == str(
        tmp_path / "2023_11"
    )


@given(st.text("a1_.e/\\ \"'${}[],=:猫-", min_size=1, max_size=8))
def test_any_text_survives_as_an_override(text):
    (override,) = OverridesParser.create().parse_overrides([f"key={for_override(text)}"])
    assert OmegaConf.create({"key": override.value()}).key == text


def test_names_that_a_spreadsheet_would_change_stay_text():
    changed = ["Mar-1", "TRUE", "false", "1-Mar", "SEPT2", "March 2024", "#N/A", "(5)", "3 pm", "007"]
    kept = ["March", "marble 1", "true bug", "12", "2a", "decal"]
    assert list(map(as_text, changed + kept)) == [f"'{name}" for name in changed] + kept

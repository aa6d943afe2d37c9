"""`experiment=auto`, with tiny networks of random weights, and a clock that only their passes advance."""

import os
import shutil
import types

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from omegaconf import OmegaConf
from PIL import Image
from timm.models import save_for_hf

import ampclas as api
from tests import processes, second_device
from tests.support import Output, ampclas, assert_identical, refusal
from trainer.engine import fitted_head
from trainer.engine.training import Training
from trainer.features import frozen
from trainer.models import pretrained
from trainer.models.libraries import timm_model
from trainer.plans import search, shapes
from trainer.runs.opening import open_run
from trainer.runtime import clock

CNN, VIT, LARGER_VIT = "test_resnet", "test_vit", "test_vit3"
AUTO = [
    "experiment=auto",
    f"auto.models=[[{CNN}],[{VIT},{LARGER_VIT}]]",
    "train.batch_size=16",
    "auto.fallbacks=[test_byobnet]",
]
FROZEN = [*AUTO, "auto.fine_tune=false"]


@pytest.fixture
def machine(monkeypatch):
    """An image of 32 by 32 takes `seconds`. `seen` has each batch's shape. `offline` models are missing."""
    machine = types.SimpleNamespace(now=0.0, seconds=0.1, seen=[], offline=set(), interrupts_after=None)
    features = frozen.FrozenNetwork._features

    def timed(network, pixels):
        if len(machine.seen) == machine.interrupts_after:
            machine.interrupts_after = None
            raise KeyboardInterrupt
        machine.seen.append(pixels.shape)
        machine.now += machine.seconds * pixels[:, 0].numel() / 32**2
        return features(network, pixels)

    def published(config, size, key):
        if config.name in machine.offline:
            raise pretrained.NotFetchedError(config, key, "there is no network")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm_model(config, size).state_dict()

    monkeypatch.setattr(frozen.FrozenNetwork, "_features", timed)
    monkeypatch.setattr(pretrained, "_from_library", published)
    monkeypatch.setattr(frozen, "time", types.SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(time=lambda: machine.now, process_time=float))
    monkeypatch.setattr(shapes, "SIDES", (16, 32, 64))
    monkeypatch.setattr(shapes, "_FIRST_SIDE", 32)
    monkeypatch.setattr(shapes, "USUAL_SIDE", 64)
    return machine


def write_images(root, count, size=lambda index: (30, 30), deep=False):
    """Two classes, of which one is brighter."""
    generator = np.random.default_rng(0)
    for name, level in (("dark", 70), ("light", 180)):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.normal(level, 20, size(index)).clip(0, 255)
            pixels = (pixels * 16).astype(np.uint16) if deep else pixels.astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return f"data.root={root}"


def tried(run):
    return [(each["model"], *each["image_size"]) for each in run.summary["auto"]]


def recorded(run):
    return OmegaConf.load(run.folder / "config.yaml")


@pytest.mark.parametrize("model", [CNN, VIT])
def test_the_result_is_an_ordinary_run(tmp_path, machine, colours, model):
    run = ampclas("train", tmp_path / "run", *FROZEN, f"auto.models=[[{model}]]", f"data.root={colours}")
    assert (run.summary["status"], run.summary["val"]["top1"]) == ("completed", 1)
    assert [each["chosen"] for each in run.summary["auto"]].count(True) == 1
    assert {"model", "image_size", "score", "seconds"} <= run.summary["auto"][0].keys()
    assert "The licence of its weights is apache-2.0" in run.log
    assert not (run.folder / ".search").exists()
    assert api.evaluate(run.folder, {"output_dir": tmp_path / "eval"})["val"] == run.summary["val"]
    answers = api.load(run.folder).predict(sorted(colours.glob("val/*/0.png")))
    assert [each["labels"][0] for each in answers] == ["blue", "green", "red"]
    ampclas("export", tmp_path / "onnx", f"checkpoint={run}")  # It checks its own outputs.
    assert (tmp_path / "onnx/model.onnx").is_file()
    if model == VIT:
        assert "Use format=onnx" in refusal("export", tmp_path / "timm", f"checkpoint={run}", "format=timm")


@pytest.mark.parametrize("keys", [FROZEN, [*AUTO, "train.epochs=2"]], ids=["frozen", "fine-tuned"])
def test_its_config_trains_the_same_weights_without_a_clock(tmp_path, machine, colours, keys):
    run = ampclas("train", tmp_path / "run", *keys, f"data.root={colours}")
    assert (recorded(run).auto, recorded(run).train.minutes) == (None, None)
    assert run.summary["steps"] == (0 if keys is FROZEN else 4)
    again = api.train({"output_dir": tmp_path / "again"}, config=run.folder / "config.yaml")
    assert "auto" not in again
    assert_identical(Output(tmp_path / "again").tensors(), run.tensors())


def test_more_time_tries_more_and_is_kept_to(tmp_path, machine):
    data, counts = write_images(tmp_path / "data", 80), []
    for seconds in (30, 60, 400):
        machine.now = 0
        run = ampclas("train", tmp_path / str(seconds), *FROZEN, data, f"train.minutes={seconds / 60}")
        assert machine.now < seconds
        counts.append(len(tried(run)))
    assert counts[0] == 1 < counts[1] < counts[2]


def test_no_image_is_taken_twice_through_one_candidate(tmp_path, machine, colours):
    run = ampclas("train", tmp_path, *FROZEN, f"data.root={colours}")
    assert sum(shape[0] for shape in machine.seen) == 24 * len(tried(run))


def test_a_set_too_large_for_the_time_gets_smaller_images_and_then_fewer(tmp_path, machine):
    machine.seconds = 1.0
    keys = [f"auto.models=[[{VIT}]]", write_images(tmp_path / "data", 300), "train.minutes=3.5"]
    run = ampclas("train", tmp_path / "run", *AUTO, *keys)
    assert tried(run) == [(VIT, 16, 16)]
    assert 64 <= recorded(run).train.fit_head < 540
    assert (machine.now < 210, run.summary["steps"], run.summary["val"]["top1"]) == (True, 0, 1)


def test_a_large_hold_out_is_cut_unless_its_share_is_given(tmp_path, machine, monkeypatch):
    monkeypatch.setattr("trainer.plans.auto._MOST_HELD_OUT", 4)
    keys = [*FROZEN, write_images(tmp_path / "data", 50), "data.image_size=16"]
    assert ampclas("train", tmp_path / "a", *keys).summary["val"]["samples"] == 4
    assert ampclas("train", tmp_path / "b", *keys, "data.val_fraction=0.2").summary["val"]["samples"] == 20


def test_time_that_is_left_goes_to_fine_tuning_and_a_start_that_is_better_stays(
    tmp_path, machine, colours, monkeypatch
):
    assert ampclas("train", tmp_path / "few images", *AUTO, f"data.root={colours}").summary["steps"] == 0
    monkeypatch.setattr(search, "_FEWEST_TO_FINE_TUNE", 24)
    harmful = ["optimizer.weight_decay=5000", "eval.every=10"]
    run = ampclas("train", tmp_path, *AUTO, f"data.root={colours}", *harmful)
    assert run.summary["steps"] == 40
    assert (run.summary["best"]["step"], run.summary["val"]["top1"]) == (0, 1)


def test_fine_tuning_favours_rare_classes_unless_the_user_balances_them(tmp_path, machine, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    for index in range(6):
        (root / f"train/red/{index}.png").unlink()
    keys = [*AUTO, f"data.root={root}", "data.image_size=32", "train.epochs=1"]
    blue, green, red = recorded(ampclas("train", tmp_path / "a", *keys)).loss.class_weights
    assert blue == green < 1 < red
    assert (
        recorded(ampclas("train", tmp_path / "b", *keys, "data.sampler=balanced")).loss.class_weights is None
    )


def test_the_choice_sees_neither_validation_nor_test_images(tmp_path, machine, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    (root / "val/red").rename(root / "val/other")
    (root / "val/blue").rename(root / "val/red")
    (root / "val/other").rename(root / "val/blue")
    (root / "test/red").mkdir(parents=True)
    (root / "test/red/damaged.png").write_bytes(b"no image")
    runs = [
        ampclas("train", tmp_path / name, *FROZEN, f"data.root={place}")
        for name, place in (("a", colours), ("b", root))
    ]
    assert [run.summary["val"]["top1"] for run in runs] == [1, 1 / 3]
    assert [each["loss"] for each in runs[0].summary["auto"]] == [
        each["loss"] for each in runs[1].summary["auto"]
    ]
    assert_identical(runs[0].tensors(), runs[1].tensors())


def test_a_table_as_the_root_has_its_groups_respected(tmp_path, machine):
    """Each patient's images look alike, and the label is a coin's."""
    generator, rows = np.random.default_rng(0), ["path,label,patient"]
    for patient in range(24):
        look = generator.integers(20, 230, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for index in range(4):
            pixels = (look + generator.integers(3, size=look.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{patient}-{index}.png")
            rows.append(f"{patient}-{index}.png,{'ab'[patient % 2]},p{patient}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    keys = [*FROZEN, f"data.root={tmp_path / 'labels.csv'}", "data.image_size=32"]
    grouped = ampclas("train", tmp_path / "grouped", *keys, "data=list", "data.columns.group=patient")
    loose = ampclas("train", tmp_path / "loose", *keys)
    assert max(each["score"] for each in grouped.summary["auto"]) < 0.8
    assert max(each["score"] for each in loose.summary["auto"]) > 0.95


def test_a_data_frame_of_tags(tmp_path, machine, colours):
    paths = sorted(colours.glob("*/*/*.png"))
    tags = [[path.parent.name, *(["warm"] if path.parent.name == "red" else [])] for path in paths]
    frame = pd.DataFrame({"path": paths, "label": tags})
    summary = api.train(
        *AUTO, {"output_dir": tmp_path, "train.epochs": 1, "data.val_fraction": 0.3}, table=frame
    )
    assert (summary["val"]["map"], summary["val"]["f1"]) == (1, 1)
    assert ampclas("train", tmp_path, f"resume={tmp_path}").summary["auto"] == summary["auto"]


def test_long_deep_grey_images_keep_their_shape(tmp_path, machine):
    data = write_images(tmp_path / "data", 5, lambda index: (20, 180), deep=True)
    run = ampclas("train", tmp_path / "run", *FROZEN, f"auto.models=[[{VIT}]]", data, "data.channels=1")
    assert tried(run) == [(VIT, 16, 96), (VIT, 16, 176)]
    assert (run.summary["val"]["top1"], recorded(run).data.intensity_range[1] > 255) == (1, True)


@pytest.mark.parametrize("keys", [[], ["data.train_transforms=[flip]"]])
def test_mixed_shapes_are_tried_in_a_letterbox_unless_transforms_are_given(tmp_path, machine, keys):
    data = write_images(tmp_path / "data", 6, lambda index: (20, 60) if index % 2 else (60, 20))
    run = ampclas("train", tmp_path / "run", *FROZEN, data, *keys)
    assert any(each["letterbox"] for each in run.summary["auto"]) == (not keys)


def test_a_model_and_a_size_that_are_given_stay(tmp_path, machine, colours):
    keys = ["model.name=test_efficientnet", "data.image_size=48", f"data.root={colours}"]
    assert tried(ampclas("train", tmp_path, *FROZEN, *keys)) == [("test_efficientnet", 48, 48)]


@pytest.mark.parametrize(
    ("offline", "used"),
    [({CNN, VIT}, LARGER_VIT), ({VIT, LARGER_VIT}, CNN), ({CNN, VIT, LARGER_VIT}, "test_byobnet")],
)
def test_offline_it_takes_the_weights_that_are_there(tmp_path, machine, colours, offline, used):
    machine.offline = offline
    run = ampclas("train", tmp_path, *FROZEN, f"data.root={colours}")
    assert {model for model, *_ in tried(run)} == {used}


def test_without_any_weights_it_says_what_to_download_and_leaves_the_folder_usable(
    tmp_path, machine, colours
):
    machine.offline = {CNN, VIT, LARGER_VIT, "test_byobnet"}
    assert f"hf download timm/{CNN}\n  hf download timm/{VIT}" in refusal(
        "train", tmp_path, *AUTO, f"data.root={colours}"
    )
    machine.offline = set()
    assert ampclas("train", tmp_path, *FROZEN, f"data.root={colours}").summary["status"] == "completed"


@pytest.mark.parametrize("repeats_the_command", [True, False])
def test_a_stopped_search_goes_on_where_it_was(tmp_path, machine, colours, repeats_the_command):
    keys = [*FROZEN, f"data.root={colours}"]
    straight = ampclas("train", tmp_path / "straight", *keys)
    batches, machine.seen, machine.interrupts_after = len(machine.seen), [], 6
    with pytest.raises(SystemExit, match="130"):
        ampclas("train", tmp_path / "run", *keys)
    again = [*keys, "resume=auto"] if repeats_the_command else [f"resume={tmp_path / 'run'}"]
    run = ampclas("train", tmp_path / "run", *again)
    assert "Resuming the search after 2 trial(s)" in run.log
    assert (len(machine.seen), tried(run)) == (batches, tried(straight))
    assert_identical(run.tensors(), straight.tensors())


def test_a_stopped_search_is_begun_anew_for_other_images(tmp_path, machine, colours):
    machine.interrupts_after = 6
    with pytest.raises(SystemExit, match="130"):
        ampclas("train", tmp_path / "run", *FROZEN, f"data.root={colours}")
    run = ampclas("train", tmp_path / "run", *FROZEN, write_images(tmp_path / "data", 5), "resume=auto")
    assert {each["images"] for each in run.summary["auto"]} == {8}


def test_a_repeated_command_resumes_the_chosen_run(tmp_path, machine, colours):
    keys = [*AUTO, f"auto.models=[[{VIT}]]", f"data.root={colours}", "train.epochs=3", "resume=auto"]
    straight = ampclas("train", tmp_path / "straight", *keys)
    with pytest.raises(SystemExit):
        ampclas(
            "train",
            tmp_path / "run",
            *keys,
            "callbacks=[{_target_:tests.own_parts.Recorder,fails_in:on_log}]",
        )
    machine.seen = []
    assert "a file may not choose what code runs" in refusal("train", tmp_path / "run", *keys)
    run = ampclas("train", tmp_path / "run", *keys, "callbacks=[]")
    assert open_run(run.folder, "run", preferred="last").config.train.minutes == 5
    assert (machine.seen, tried(run), (run.folder / ".search").exists()) == ([], tried(straight), False)
    assert_identical(run.tensors(), straight.tensors())


def test_a_kill_before_the_first_checkpoint_loses_no_features(tmp_path, machine, colours, monkeypatch):
    monkeypatch.chdir(colours)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Training, "last_checkpoint", lambda self: 1 / 0)
        ampclas("train", tmp_path, *FROZEN, "data.root=.")
    machine.seen = []
    monkeypatch.chdir(tmp_path)
    run = ampclas("train", tmp_path, f"resume={tmp_path}")
    assert (machine.seen, run.summary["val"]["top1"]) == ([], 1)


def test_an_unreadable_image_is_skipped_and_named(tmp_path, machine, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    os.truncate(root / "train/red/0.png", 100)
    keys = [*FROZEN, f"data.root={root}"]
    assert "0.png" in refusal("train", tmp_path / "run", *keys)
    run = ampclas("train", tmp_path / "run", *keys, "data.max_unreadable=0.1")
    assert (run.summary["skipped_images"], run.summary["val"]["top1"]) == (1, 1)


@second_device.present
def test_on_a_second_device(tmp_path, machine, colours):
    run = ampclas("train", tmp_path, *AUTO, f"data.root={colours}", "train.epochs=1", "data.image_size=32")
    assert (recorded(run).device.startswith("second"), run.summary["val"]["top1"]) == (True, 1)


@pytest.mark.skipif(os.name == "nt", reason="on Windows a run is one process")
def test_ranks_search_together(tmp_path, colours):
    save_for_hf(timm.create_model(CNN), tmp_path / "weights", safe_serialization=True)
    keys = ["experiment=auto", f"model.name=local-dir:{tmp_path / 'weights'}", f"data.root={colours}"]
    keys += ["data.image_size=32", "train.epochs=1", "amp.level=O0"]
    done = processes.run(
        processes.TRAIN_SCRIPT, *keys, "distributed.nproc=2", f"output_dir={tmp_path / 'two'}"
    )
    assert done.returncode == 0, done.stderr
    one, two = ampclas("train", tmp_path / "one", *keys).summary, Output(tmp_path / "two").summary
    assert (two["ranks"], two["val"]["top1"]) == (2, 1)
    assert two["auto"][0]["loss"] == pytest.approx(one["auto"][0]["loss"], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("key", ["train.minutes=null", "train.fit_head=false", "model.pretrained=false"])
def test_it_needs_a_time_a_head_and_weights(tmp_path, colours, key):
    assert "use experiment=finetune" in refusal("train", tmp_path, *AUTO, f"data.root={colours}", key)


def test_a_fitted_head_serves_any_run(tmp_path):
    """The digits' network has random weights, whose features are still worth much."""
    run = ampclas("train", tmp_path, "train.fit_head=true", "train.epochs=0")
    assert run.summary["val"]["top1"] > 0.7


def test_training_goes_on_from_a_fitted_head_without_a_jump(tmp_path):
    run = ampclas("train", tmp_path, "train.fit_head=true", "train.max_steps=1", "model.dropout=0")
    assert run.metrics("train")[0]["loss"] < 1.5 * run.metrics("val")[0]["loss"] + 0.1


def test_features_that_overflow_in_16_bits_are_computed_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen.hardware, "cpu_has_low_matmul", lambda dtype: True)
    found = []
    monkeypatch.setattr(fitted_head.ridge, "fit_head", lambda *given: found.append(given[0]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ampclas("train", tmp_path, "train.fit_head=64", "amp.dtype=float16", "data.std=[0.000001]")
    assert found[0].isfinite().all()


def test_a_head_that_is_not_linear_is_refused(tmp_path, on_colours):
    keys = ["model=torchvision", "model.name=squeezenet1_1", "data.image_size=32", "train.fit_head=true"]
    assert "do not come from one linear layer" in refusal("train", tmp_path, *on_colours[:2], *keys)

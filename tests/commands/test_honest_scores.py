"""A score belongs to the weights, the settings and the images that made it."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ampclas as package
from tests.data.test_identity import save
from tests.data.test_splits import noise
from tests.support import Output, ampclas, assert_identical, posix_only, refusal

SMALL = ["data=folder", "data.image_size=8", "model.width=4", "train.batch_size=8", "data.workers=0"]


def greys(root, levels, count, spread=2, seed=0):
    """A class for each grey level."""
    generator = np.random.default_rng(seed)
    for name, level in levels.items():
        for index in range(count):
            pixels = generator.normal(generator.normal(level, spread), 2, (8, 8, 3)).clip(0, 255)
            save(Image.fromarray(pixels.astype(np.uint8)), root / name / f"{seed}-{index}.png")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Two classes that overlap, and a finished run on them."""
    place = tmp_path_factory.mktemp("overlap")
    for seed, split in enumerate(("train", "val", "test")):
        greys(place / "data" / split, {"good": 100, "reject": 130}, 12, spread=20, seed=seed)
    keys = [*SMALL, f"data.root={place / 'data'}", "train.epochs=3", "eval.target_recall=0.9"]
    ampclas("train", place / "run", *keys)
    return place


@pytest.fixture
def run(first, tmp_path):
    shutil.copytree(first / "data", tmp_path / "data")
    return Output(shutil.copytree(first / "run", tmp_path / "run"))


def resumed(run, *keys):
    return ampclas("train", run.folder, f"resume={run}", f"data.root={run.folder.parent / 'data'}", *keys)


def evaluated(run, *keys):
    return ampclas("eval", run.folder.with_name("eval"), f"checkpoint={run}", *keys)


def test_a_finished_run_takes_no_credit_for_other_settings_or_images(run, tmp_path):
    before, config = run.summary["val"], (run.folder / "config.yaml").read_bytes()
    for change in ("optimizer.lr=1e-07", "amp.level=O0", "train.batch_size=9"):
        assert change.partition("=")[0] in refusal("train", run.folder, f"resume={run}", change)
    assert (run.folder / "config.yaml").read_bytes() == config
    assert resumed(run).summary["val"] == before
    greys(tmp_path / "data/train", {"good": 90}, 1, seed=9)
    assert "training images" in refusal(
        "train", run.folder, f"resume={run}", f"data.root={tmp_path / 'data'}"
    )


def test_the_best_of_another_recipe_is_set_aside_and_that_of_a_shorter_run_competes(run):
    best, weights = run.summary["best"], run.tensors("checkpoints/best.safetensors")["model/head.weight"]
    assert resumed(run, "train.epochs=4", "optimizer.lr=1e-09").summary["best"]["epoch"] == 4 > best["epoch"]
    assert_identical(run.tensors("checkpoints/best.original.safetensors")["model/head.weight"], weights)
    assert resumed(run, "train.epochs=5").summary["best"]["epoch"] in (4, 5)
    assert len(list(run.folder.glob("checkpoints/best.*"))) == 2


@pytest.mark.parametrize("more", [[], ["train.epochs=4"]])
def test_the_best_is_scored_again_on_todays_images(run, tmp_path, more):
    greys(tmp_path / "data/val", {"good": 200, "reject": 30}, 10, seed=5)
    summary = resumed(run, *more).summary
    assert summary["val"]["samples"] == 44
    assert summary["val"] == evaluated(run).summary["val"]
    assert len((run.folder / "predictions.csv").read_text().splitlines()) == 45
    assert len({record["step"] for record in run.metrics("val")}) == len(run.metrics("val"))


@posix_only("Windows has no ranks")
def test_sharded_ranks_score_the_best_again_and_choose_its_thresholds(run, tmp_path):
    greys(tmp_path / "data/val", {"good": 200, "reject": 30}, 10, seed=5)
    summary = resumed(run, "train.epochs=4", "distributed.nproc=2", "distributed.strategy=stage3").summary
    alone = evaluated(run)
    assert (summary["ranks"], summary["val"]) == (2, pytest.approx(alone.summary["val"]))
    assert run.json("thresholds.json") == alone.json("thresholds.json")


def test_a_best_file_from_beyond_the_resumed_step_gets_no_other_weights_score(run):
    ahead = (run.folder / "checkpoints/last.safetensors").read_bytes()
    (run.folder / "checkpoints/best.safetensors").unlink()
    resumed(run, "train.epochs=6", "eval.every=6")
    (run.folder / "checkpoints/last.safetensors").write_bytes(ahead)
    summary = resumed(run, "train.epochs=3").summary
    assert summary["best"]["epoch"] == 3
    assert summary["val"] == evaluated(run).summary["val"]


def test_thresholds_keep_their_recall_in_the_predictor_and_in_any_eval(run, first):
    chosen = run.json("thresholds.json")
    rejects = sorted((first / "data/val/reject").iterdir())
    answers = package.load(run.folder, thresholds=True).predict(rejects)
    recall = np.mean([answer["labels"][0] == "reject" for answer in answers])
    assert chosen["classes"][1]["recall"] == pytest.approx(recall)
    assert recall >= 0.9
    for keys in ([], ["amp.level=O0"], ["data.std=[0.4]"], ["eval.target_recall=0.5"]):
        on_val, on_test = (
            evaluated(run, *keys, f"split={each}").json("thresholds.json") for each in ("val", "test")
        )
        assert on_val == on_test
        assert (on_test == chosen) == (keys in ([], ["amp.level=O0"]))


def test_edited_thresholds_are_kept_and_used(run):
    edited = run.json("thresholds.json")
    edited["classes"][1]["threshold"] = 0.0
    (run.folder / "thresholds.json").write_text(json.dumps(edited))
    resumed(run, "train.epochs=5", "optimizer.lr=0.01")
    assert run.json("thresholds.json") == edited
    assert evaluated(run, "split=test").summary["test_at_thresholds"]["per_class"]["recall"] == [0, 1]
    (run.folder / "thresholds.json").unlink()
    assert resumed(run).json("thresholds.json")["classes"][1]["threshold"] > 0


def test_nothing_is_chosen_on_a_fold(tmp_path):
    """Swapping the labels of the fold's images changes its score, and neither the epoch nor the threshold."""
    root = noise(tmp_path / "data", count=16)
    keys = [*SMALL, f"data.root={root}", "data.folds=2", "train.epochs=4", "train.ema_decay=0.5"]
    run = ampclas("train", tmp_path / "run", *keys, "train.early_stopping=1")
    assert run.summary["best"] == {"step": 8, "epoch": 4, "weights": "ema"}
    assert "train.early_stopping" in run.summary["no_effect"]
    fold = (run.folder / "held_out.csv").read_text().split()[1:]
    for cat, dog in zip(fold[:8], fold[8:], strict=True):
        first, second = (root / cat).read_bytes(), (root / dog).read_bytes()
        (root / cat).write_bytes(second), (root / dog).write_bytes(first)
    swapped = ampclas("train", tmp_path / "swapped", *keys)
    assert swapped.summary["val"]["top1"] == 1 - run.summary["val"]["top1"]
    thresholds = [
        [row["threshold"] for row in each.json("thresholds.json")["classes"]]
        for each in (run, swapped, evaluated(swapped))
    ]
    assert thresholds[0] == thresholds[1] == thresholds[2]


def test_a_monitor_that_validation_cannot_give_is_refused(run, tmp_path):
    shutil.rmtree(tmp_path / "data/val/reject")
    message = refusal("train", tmp_path / "no", *SMALL, f"data.root={tmp_path / 'data'}", "eval.monitor=auc")
    assert "they all have 'good'" in message


@pytest.mark.parametrize("more", [[], ["train.ema_decay=0.1"]])
def test_a_short_run_is_scored_with_the_norm_statistics_of_its_data(tmp_path, more):
    levels = dict(zip("abcd", (100, 108, 116, 124), strict=True))
    greys(tmp_path / "data/train", levels, 16, spread=0)
    greys(tmp_path / "data/val", levels, 8, spread=0, seed=1)
    keys = ["data=folder", f"data.root={tmp_path / 'data'}", "data.image_size=8", "data.train_transforms=[]"]
    run = ampclas("train", tmp_path / "run", *keys, "amp.level=O0", "data.eval_transforms=[]", *more)
    assert min(each["top1"] for each in run.summary["last"].values()) >= 0.9
    # torch's own cumulative average is the oracle.
    classifier = package.load(run.folder / "weights.safetensors").classifier
    norms = [each for each in classifier.model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    saved = [(norm.running_mean.clone(), norm.running_var.clone()) for norm in norms]
    pixels = [torch.from_numpy(np.array(Image.open(path))) for path in tmp_path.glob("data/train/*/*")]
    for norm in norms:
        norm.train().momentum = 1.0
    classifier(torch.stack(pixels).permute(0, 3, 1, 2))
    torch.testing.assert_close(
        [(norm.running_mean, norm.running_var) for norm in norms], saved, atol=1e-5, rtol=1e-3
    )


def test_a_mean_and_std_in_levels_are_read_as_such(first, tmp_path):
    keys = [*SMALL, f"data.root={first / 'data'}", "train.max_steps=2"]
    in_levels = ["data.mean=[127.5]", "data.std=[63.75]"]
    run = ampclas("train", tmp_path / "levels", *keys, *in_levels)
    plain = ampclas("train", tmp_path / "plain", *keys, "data.mean=[0.5]", "data.std=[0.25]")
    assert_identical(run.tensors(), plain.tensors())
    assert (
        ampclas("train", run.folder, *keys, *in_levels, "resume=auto").summary["val"] == plain.summary["val"]
    )
    assert "neither the scale" in refusal(
        "train", tmp_path / "no", *keys, "data.mean=[127.5]", "data.std=[0.25]"
    )

"""`distill.once` and `distill.unlabelled`: a teacher's scores as soft labels."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import ampclas as api
from tests import processes, second_device
from tests.support import Output, ampclas, assert_identical, posix_only, refusal
from trainer.engine.objective import Objective
from trainer.features.frozen import FrozenNetwork

SMALL = ["data.image_size=16", "train.batch_size=8", "model.width=4", "amp.level=O0", "data.workers=0"]
CLASSES = ["blue", "green", "red"]


def photo(path, seed):
    """Smooth blots, which are still themselves after a resize. One colour prevails, by the seed."""
    blots = np.random.default_rng(seed).integers(120, size=(6, 6, 3)) + 130 * np.eye(3)[2 - seed % 3]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blots.astype(np.uint8)).resize((128, 128), Image.Resampling.BICUBIC).save(path)


def write_photos(root):
    for split, seeds in (("train", range(24)), ("val", range(30, 36)), ("test", range(60, 66))):
        for seed in seeds:
            photo(root / "data" / split / CLASSES[seed % 3] / f"{seed}.png", seed)
    for seed in range(90, 102):
        photo(root / "more" / f"{seed}.png", seed)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("taught")
    write_photos(root)
    ampclas("train", root / "teacher", "data=folder", f"data.root={root / 'data'}", *SMALL, "train.epochs=4")
    return root


@pytest.fixture
def keys(shared):
    data = ["data=folder", f"data.root={shared / 'data'}"]
    return [*data, *SMALL, "train.epochs=1", f"distill.checkpoint={shared / 'teacher'}"]


def targets_by_path(monkeypatch):
    """Fills with the label that the loss is given for each file."""
    seen, inputs = {}, Objective.inputs

    def noting(objective, batch, images):
        images, labels = inputs(objective, batch, images)
        seen.update(zip(map(objective._images.path, batch.request.indices), labels, strict=True))
        return images, labels

    monkeypatch.setattr(Objective, "inputs", noting)
    return seen


def scores_of(run, path):
    answer = api.load(run).predict([path], top_k=3)[0]
    return torch.tensor([answer["scores"][answer["labels"].index(name)] for name in CLASSES])


def test_labels_are_blended_with_the_teachers_scores_and_unlabelled_images_get_those(
    tmp_path, shared, keys, monkeypatch
):
    seen = targets_by_path(monkeypatch)
    ampclas("train", tmp_path, *keys, f"distill.unlabelled={shared / 'more'}", "distill.weight=0.25")
    assert len(seen) == 24 + 12
    for path, target in seen.items():
        expected, folder = scores_of(shared / "teacher", path), Path(path).parent.name
        if folder in CLASSES:
            expected = 0.25 * expected + 0.75 * F.one_hot(torch.tensor(CLASSES.index(folder)), 3)
        torch.testing.assert_close(target, expected, atol=1e-5, rtol=0)


def test_a_limited_teacher_takes_unlabelled_images_first(tmp_path, shared, keys, monkeypatch):
    seen = targets_by_path(monkeypatch)
    for count, expected in ((5, (0, 5)), (20, (8, 12))):
        seen.clear()
        limit = [f"distill.unlabelled={shared / 'more'}", f"distill.once={count}"]
        ampclas("train", tmp_path / str(count), *keys, *limit)
        soft = [path for path, target in seen.items() if target.max() < 1]
        assert tuple(sum(part in path for path in soft) for part in ("train", "more")) == expected


def test_no_picture_of_a_scored_image_is_trained_on(tmp_path, shared, keys, monkeypatch):
    more, data = shutil.copytree(shared / "more", tmp_path / "more"), shared / "data"
    shutil.copy(data / "val/blue/30.png", more / "copy.png")
    shutil.copy(data / "train/blue/0.png", more / "labelled.png")
    Image.open(data / "test/blue/60.png").resize((200, 200)).save(more / "resized.jpg", quality=85)
    Image.open(data / "test/green/61.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
        more / "61_flip.png"
    )
    (more / "damaged.png").write_bytes(b"no image")
    seen = targets_by_path(monkeypatch)
    run = ampclas("train", tmp_path / "run", *keys, f"distill.unlabelled={more}")
    assert {Path(path).name for path in seen if str(more) in path} == {f"{n}.png" for n in range(90, 102)}
    assert "3 unlabelled image(s) show a validation or test image" in run.log
    assert "damaged.png" in run.log


def test_an_unlabelled_image_that_was_trained_on_is_never_scored(tmp_path, shared, keys):
    run = ampclas("train", tmp_path / "run", *keys, f"distill.unlabelled={shared / 'more'}")
    data = shutil.copytree(shared / "data", tmp_path / "data")
    shutil.copy(shared / "more/90.png", data / "test/blue")
    summary = ampclas(
        "eval", tmp_path / "eval", f"checkpoint={run}", "split=test", f"data.root={data}"
    ).summary
    assert (summary["leaked"], summary["test"]["samples"]) == (1, 6)


def test_the_teachers_hold_out_is_kept_when_images_are_added(tmp_path, shared):
    data = shutil.copytree(shared / "data/train", tmp_path / "data")
    keys = ["data=folder", f"data.root={data}", *SMALL, "train.epochs=1", "data.val_fraction=0.25"]
    teacher = ampclas("train", tmp_path / "teacher", *keys)
    photo(data / "blue/00.png", 300)
    student = ampclas(
        "train",
        tmp_path / "student",
        *keys,
        f"distill.checkpoint={teacher}",
        f"distill.unlabelled={data}",
        "data.split_seed=7",
    )
    before, after = (set((each.folder / "held_out.csv").read_text().split()) for each in (teacher, student))
    assert after - {"blue/00.png"} == before
    assert "and 0 unlabelled" in student.log


def test_a_test_folder_without_classes_may_be_the_unlabelled_one(tmp_path, shared, keys):
    data = shutil.copytree(shared / "data", tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    more = shutil.copytree(shared / "more", data / "test")
    run = ampclas("train", tmp_path / "run", *keys, f"data.root={data}", f"distill.unlabelled={more}")
    assert "and 12 unlabelled" in run.log


def test_an_unreadable_image_shifts_no_other_images_label(tmp_path, shared, keys, monkeypatch):
    data = shutil.copytree(shared / "data", tmp_path / "data")
    os.truncate(data / "train/green/1.png", 100)
    seen = targets_by_path(monkeypatch)
    keys = [*keys, f"data.root={data}", "distill.once=true", "distill.weight=0.1", "data.max_unreadable=0.1"]
    ampclas("train", tmp_path / "run", *keys)
    assert len(seen) == 23
    assert all(CLASSES[target.argmax()] in path for path, target in seen.items())


@pytest.mark.parametrize("further", ["data.mix.mixup_alpha=0.5", "distill.features=10"])
def test_a_resume_keeps_its_bits_and_scores_nothing_again(tmp_path, shared, keys, monkeypatch, further):
    keys = [*keys, f"distill.unlabelled={shared / 'more'}", "train.epochs=2", further]
    straight = ampclas("train", tmp_path / "straight", *keys)
    (tmp_path / "run").mkdir()
    with pytest.raises(SystemExit):
        ampclas(
            "train",
            tmp_path / "run",
            *keys,
            "callbacks=[{_target_:tests.own_parts.Recorder,fails_in:on_log}]",
        )
    monkeypatch.setattr(FrozenNetwork, "_features", None)
    run = ampclas("train", tmp_path / "run", *keys, "resume=auto")
    assert_identical(run.tensors(), straight.tensors())


def test_tags(tmp_path, colours, shared, monkeypatch):
    keys = ["data=list", f"data.root={colours}", "data.multilabel=true", *SMALL, "train.epochs=1"]
    keys += ["data.train_list=train_multi.txt", "data.val_list=val_multi.txt"]
    teacher = ampclas("train", tmp_path / "teacher", *keys)
    seen = targets_by_path(monkeypatch)
    ampclas(
        "train",
        tmp_path / "run",
        *keys,
        f"distill.checkpoint={teacher}",
        f"distill.unlabelled={shared / 'more'}",
    )
    path = str(shared / "more/90.png")
    torch.testing.assert_close(
        seen[path], api.load(teacher.folder).scores([path])[0].float(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["distill.unlabelled=nowhere"], "there is no folder 'nowhere'"),
        (["distill.unlabelled=.", "distill.checkpoint=null"], "only a teacher can label"),
    ],
)
def test_refusals(tmp_path, keys, given, said):
    assert said in refusal("train", tmp_path / "run", *keys, *given)


@second_device.present
def test_on_a_second_device(tmp_path, shared, keys):
    run = ampclas("train", tmp_path, *keys, f"distill.unlabelled={shared / 'more'}", "distill.features=1")
    assert (run.summary["steps"], "on second" in run.log) == (5, True)


@posix_only("on Windows a run is one process")
@pytest.mark.parametrize("strategy", ["ddp", "stage3"])
def test_ranks_share_the_scoring_and_take_the_steps_of_one_process(tmp_path, shared, keys, strategy):
    keys = [*keys, f"distill.unlabelled={shared / 'more'}", "train.max_steps=2", "model.dropout=0"]
    keys += ["model.freeze=[norm*]", "distill.features=1", f"distributed.strategy={strategy}"]
    two = ["distributed.nproc=2", "train.batch_size=4", f"output_dir={tmp_path / 'two'}"]
    done = processes.run(processes.TRAIN_SCRIPT, *keys, *two)
    assert done.returncode == 0, done.stderr
    one = ampclas("train", tmp_path / "one", *keys)
    assert Output(tmp_path / "two").metrics("train")[1]["loss"] == pytest.approx(
        one.metrics("train")[1]["loss"], rel=1e-5
    )


@pytest.mark.parametrize("further", [[], ["amp.level=O2"], ["amp.level=O2", "train.compile=true"]], ids=str)
def test_the_loss_for_features_is_the_error_on_the_teachers_standardised_ones(
    tmp_path, shared, keys, monkeypatch, further
):
    monkeypatch.setattr(
        nn.Linear, "reset_parameters", lambda layer: [p.data.zero_() for p in layer.parameters()]
    )
    keys = [
        *keys,
        *further,
        "train.batch_size=24",
        "train.epochs=3",
        "optimizer.lr=1e-9",
        "train.log_every=1",
    ]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        run = ampclas("train", tmp_path / "run", *keys, "distill.features=7")
    features = api.load(shared / "teacher").embed(shared / "data/train")
    spread = features.std(0, correction=0)
    expected = math.log(3) + 7 * float((spread / (spread + 1e-3)).square().mean())
    assert [each["loss"] for each in run.metrics("train")] == pytest.approx([expected] * 3, rel=0.03)
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"] == run.summary["val"]

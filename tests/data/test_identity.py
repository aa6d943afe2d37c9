"""An image is known by its content. Copies, variants and groups stay together, and leaks are not scored."""

import csv
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.test_files import load
from tests.data.test_splits import TINY, held_out, noise, scored, trained
from tests.support import ROOT, Output, ampclas, refusal
from trainer.config.data import FolderData, ListData
from trainer.data import content, identity, splits
from trainer.data.sources import FileImages
from trainer.runs import checkpoint, run_thresholds
from trainer.runtime import storage


def picture(seed, size=8):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def brighter(image):
    return image.point(lambda value: min(255, value + 9))


def groups_of(root, *names):
    images = FileImages(str(root), names, torch.tensor([int(name.startswith("dog")) for name in names]), 3)
    identity.identify([images], ["cat", "dog"], join_copies=True)
    return list(range(len(names))) if images.groups is None else images.groups.tolist()


def test_copies_are_known_through_other_names_tags_and_lossless_formats(tmp_path):
    tags = Image.Exif()
    tags[270] = "a description"
    save(picture(0), tmp_path / "a.png")
    save(picture(0), tmp_path / "b.png", compress_level=0)
    save(picture(0), tmp_path / "c.bmp")
    save(picture(1), tmp_path / "d.jpg")
    save(picture(1), tmp_path / "e.jpg", exif=tags)
    save(picture(2), tmp_path / "f.jpg")
    for name in ("g.png", "h.png"):
        (tmp_path / name).touch()
    names = ["a.png", "b.png", "c.bmp", "d.jpg", "e.jpg", "f.jpg", "g.png", "h.png", "gone.png", "lost.png"]
    assert groups_of(tmp_path, *names) == [0, 0, 0, 3, 3, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ("cat/IMG_7_jpg.rf.0a1b.jpg", "cat/IMG_7_jpg.rf.9f8e.jpg", True),
        ("cat/IMG_7_jpg.rf.0a1b.jpg", "cat/IMG_70_jpg.rf.9f8e.jpg", False),
        ("cat/1_jpg.rf.0a1b.jpg", "dog/1_jpg.rf.9f8e.jpg", False),
        (
            "cat/cat_original_7.jpg_0b5e1c3a-1111-4222-8333-123456789abc.jpg",
            "cat/cat_original_7.jpg_ab5e1c3a-9999-4222-8333-123456789abc.jpg",
            True,
        ),
        ("cat/7.jpg", "cat/7_flip.jpg", True),
        ("cat/7.jpg", "cat/7_rot90_aug_2.png", True),
        ("cat/7.jpg", "cat/aug_3_7.jpg", True),
        ("cat/7.jpg", "cat/7 - Copy (2).jpg", True),
        ("cat/7.jpg", "cat/more/7_flipLR.jpg", True),
        ("cat/7.jpg", "dog/7_flip.jpg", False),
        ("cat/2024_aug_3.jpg", "cat/2024_aug_4.jpg", False),
        ("cat/cat (1).jpg", "cat/cat (2).jpg", False),
        ("cat/car.jpg", "cat/carrot.jpg", False),
    ],
)
def test_variants_of_a_photo_are_known_by_their_names(tmp_path, first, second, together):
    save(picture(0), tmp_path / first)
    save(picture(1), tmp_path / second)
    assert groups_of(tmp_path, first, second) == [0, 0 if together else 1]


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "cache_folder", lambda: tmp_path / "cache")
    for seed in range(3):
        save(picture(seed), tmp_path / f"{seed}.bmp")
        os.utime(tmp_path / f"{seed}.bmp", (1e9, 1e9))
    hashed, hash_file = [], content._hash_file
    monkeypatch.setattr(content, "_hash_file", lambda *given: hashed.append(given[0]) or hash_file(*given))
    images = FileImages(str(tmp_path), ["0.bmp", "1.bmp", "2.bmp"], torch.zeros(3), 3)
    first = content.marks_of(images)
    assert (content.marks_of(images).tolist(), len(hashed)) == (first.tolist(), 3)
    save(picture(0), tmp_path / "2.bmp")
    assert (content.marks_of(images).tolist(), len(hashed)) == (first[[0, 1, 0]].tolist(), 4)
    (cache,) = (tmp_path / "cache").rglob("*.npy")
    cache.write_bytes(cache.read_bytes()[:-9])
    assert content.marks_of(images).tolist() == first[[0, 1, 0]].tolist()


@pytest.mark.parametrize("keys", [{}, {"folds": 3, "fold": 1}])
def test_copies_and_variants_stay_on_one_side(tmp_path, keys):
    for photo in range(30):
        folder = tmp_path / "ab"[photo % 2]
        for copy in range(2):
            save(picture(photo), folder / f"{photo}_ ({copy}).png")
            save(brighter(picture(photo + 99 * copy)), folder / f"{photo + 30}_jpg.rf.{copy}f.jpg")
    data = load(FolderData, tmp_path, val_fraction=0.2, **keys)
    train, val = ({name.split("_")[0] for name in each.names} for each in (data.train, data.val))
    assert (len(val), train & val) == (20 if keys else 12, set())
    assert len(set(data.val.groups)) == len(val)
    kept = load(FolderData, tmp_path, val_fraction=0.2, leaks="keep", **keys)
    assert {name.split("_")[0] for name in kept.train.names} & {name.split("_")[0] for name in kept.val.names}


def test_each_tag_is_held_out_and_trained_on():
    generator = np.random.default_rng(0)
    labels = torch.zeros(100, 10)
    for tag in range(10):
        labels[generator.choice(100, 10, replace=False), tag] = 1
    for seed in range(10):
        drawn = splits.held_out(labels, None, ListData(root="", multilabel=True, split_seed=seed))
        assert 10 <= drawn.sum() <= 14
        assert labels[drawn].any(0).all()
        assert labels[~drawn].any(0).all()


def test_a_data_set_that_ignores_its_split_is_refused(tmp_path):
    own = ["data=custom", "data._target_=tests.data.test_identity.TheSameForEachSplit", *TINY]
    assert "the same images for split=train and split=val" in refusal("train", tmp_path, *own)


class TheSameForEachSplit(list):
    classes = ("cat", "dog")

    def __init__(self, split):
        super().__init__((picture(seed), seed % 2) for seed in range(8))


def test_shared_images_are_left_out_of_the_score_and_none_left_is_refused(tmp_path):
    root = noise(tmp_path / "data/train").parent
    noise(root / "val", count=3, seed=1)
    shutil.copy(root / "train/cat/0.png", root / "val/cat/copy.png")
    save(brighter(Image.open(root / "val/dog/0.png")), root / "val/dog/photo.png")
    save(picture(5), root / "train/dog/photo_flip.png")
    run = trained(root)
    assert (run.summary["leaked"], run.summary["val"]["samples"]) == (2, 6)
    assert scored(run)["val"] == run.summary["val"]
    assert trained(root, "data.leaks=keep", folder="kept").summary["val"]["samples"] == 8
    shutil.rmtree(root / "val")
    shutil.copytree(root / "train", root / "val")
    same = ["data=folder", f"data.root={root}", *TINY]
    assert "data.leaks=keep" in refusal("train", tmp_path / "no", *same)
    assert not (tmp_path / "no").exists()
    untrained = ampclas("train", tmp_path / "untrained", *same, "train.max_steps=0").summary
    assert (untrained["leaked"], untrained["val"]["samples"]) == (0, 21)


def table(root, rows):
    with (root / "all.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "patient", "part"), *rows])
    keys = ["data.train_list=all.csv", "data.columns.path=path", "data.columns.label=label"]
    return ["data=list", f"data.root={root}", *keys, *TINY]


def patients(root):
    """Patient p0 is in the training rows and in the test rows."""
    parts = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    rows = [
        (f"{name}/{index}.png", name, f"p{index % 9}", part)
        for name in ("cat", "dog")
        for index, part in enumerate(parts)
    ]
    return table(noise(root), rows)


@pytest.mark.parametrize("declared_in", ["train", "eval"])
def test_a_patient_who_was_trained_on_is_not_tested(tmp_path, declared_in):
    group = {"train": [], "eval": []} | {declared_in: ["data.columns.group=patient"]}
    run = ampclas("train", tmp_path / "run", *patients(tmp_path / "data"), *group["train"])
    summary = scored(run, "split=test", *group["eval"])
    assert (summary["leaked"], summary["test"]["samples"]) == (2, 2)


@pytest.mark.parametrize("declared", [True, False])
def test_a_column_of_splits_is_followed_unless_it_is_turned_off(tmp_path, declared):
    keys = [key for key in patients(tmp_path / "data") if declared or "columns" not in key]
    run = ampclas("train", tmp_path / "run", *keys)
    assert "12 training and 4 validation" in run.log
    assert ampclas("train", run.folder, *keys, "resume=auto").summary["val"] == run.summary["val"]
    assert (
        "18 training and 2 val"
        in ampclas("train", tmp_path / "pooled", *keys, "data.columns.split=false").log
    )


def test_the_hold_out_survives_a_new_layout_and_a_resized_copy(tmp_path):
    root = tmp_path / "data"
    for seed in range(20):
        save(picture(seed).resize((64, 64), Image.Resampling.BICUBIC), root / f"{'ab'[seed % 2]}/{seed}.png")
    run = trained(root)
    for path in root.glob("*/*"):
        save(
            Image.open(path).resize((48, 48)), tmp_path / "small" / path.relative_to(root).with_suffix(".jpg")
        )
    (tmp_path / "new").mkdir()
    root.rename(tmp_path / "new/train")
    save(picture(99), tmp_path / "new/train/a/00.png")
    assert scored(run, f"data.root={tmp_path / 'new'}")["val"] == run.summary["val"]
    small = ampclas("eval", tmp_path / "eval", f"checkpoint={run}", f"data.root={tmp_path / 'small'}")
    with (small.folder / "predictions.csv").open() as file:
        names = [os.path.relpath(row["path"], tmp_path / "small") for row in csv.DictReader(file)]
    assert [name.replace(os.sep, "/").replace(".jpg", ".png") for name in names] == held_out(run)


def test_training_on_from_a_run_keeps_each_side_through_the_generations(tmp_path):
    root = noise(tmp_path / "data")
    first = trained(root, folder="first")
    before = {f"{path.parent.name}/{path.name}" for path in root.glob("*/*")}
    for seed in range(10):
        save(picture(seed + 50), root / f"{('cat', 'dog')[seed % 2]}/00{seed}.png")
    second = trained(
        root, f"model.pretrained={first}/weights.safetensors", "data.split_seed=1", folder="second"
    )
    assert set(held_out(second)) & before == set(held_out(first)) < set(held_out(second))
    other = noise(tmp_path / "other", seed=7)
    third = trained(other, f"model.pretrained={second}", folder="third")
    assert scored(third, f"data.root={root}")["val"]["samples"] == len(held_out(second))


def test_no_name_can_be_read_from_a_checkpoint(tmp_path):
    for seed in range(12):
        save(picture(seed), tmp_path / f"data/{'ab'[seed % 2]}/patient_{seed}.png")
    run = trained(tmp_path / "data")
    files = list(run.folder.rglob("*.safetensors"))
    assert len(files) > 2
    for path in files:
        assert b"patient_" not in path.read_bytes()
        record = checkpoint.load(str(path), "run", sections=("split",)).tensors["split"]
        assert {each.dtype for each in record.values()} == {torch.int64}


def test_a_run_that_recorded_names_keeps_its_split_and_scores_no_copy(tmp_path):
    """In its data, 6.png of each class is held out, and is a copy of the training image 0.png."""
    place = shutil.copytree(ROOT / "tests/commands/runs_on_files", tmp_path / "old")
    run, data = Output(place / "format_3"), f"data.root={place / 'pets'}"
    recorded = held_out(run)
    assert (len(recorded), scored(run, data)["leaked"], scored(run, data)["val"]["samples"]) == (6, 2, 4)
    assert scored(run, data, "data.leaks=keep")["val"]["loss"] == pytest.approx(run.summary["val"]["loss"])
    assert run_thresholds.edited(checkpoint.load(str(run), "run", sections=("scores",))) is None
    save(picture(77), place / "pets/cat/00.png")
    for steps in (3, 4):  # The second resume reads the record that the first one wrote.
        ampclas("train", run.folder, f"resume={run}", data, f"train.max_steps={steps}")
        assert "9 training and 4 validation" in run.log.rpartition("Data: ")[2]
        assert held_out(run) == [name for name in recorded if "6" not in name]


def test_a_run_that_recorded_hashes_knows_its_images_wherever_they_are(tmp_path):
    place = shutil.copytree(ROOT / "tests/commands/runs_on_files", tmp_path / "old")
    run, data = Output(place / "format_4"), f"data.root={place / 'pets'}"
    for number, path in enumerate(sorted(place.glob("pets/*/*"), reverse=True)):
        path.rename(path.with_stem(f"renamed {number}"))
    assert scored(run, data)["val"] == pytest.approx(run.summary["val"], rel=1e-5)
    assert scored(run, data)["val_images"] == run.summary["val_images"]
    weights = ampclas("eval", tmp_path / "eval", f"checkpoint={run}/weights.safetensors", data)
    assert weights.summary["val_images"] == run.summary["val_images"]
    assert ampclas("train", run.folder, f"resume={run}", data, "train.max_steps=3").summary["steps"] == 3

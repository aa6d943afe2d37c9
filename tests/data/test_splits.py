import csv
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.data.test_files import load, paths
from tests.support import Output, ampclas, refusal
from trainer.config.data import Columns, Digits, FolderData, ListData
from trainer.data import splits
from trainer.data.sources import held_out_share
from trainer.data.split_record import HELD_OUT, SplitRecord
from trainer.reporting import sweep_table
from trainer.runs import checkpoint
from trainer.runtime.files import write_json

TINY = ["data.image_size=8", "model.width=2", "train.max_steps=2", "train.batch_size=8", "device=cpu"]


def noise(root, classes=("cat", "dog"), count=10, seed=0):
    generator = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                root / name / f"{index}.png"
            )
    return root


def held_out(run):
    return (run.folder / "held_out.csv").read_text().split()[1:]


@pytest.fixture
def root(tmp_path):
    return noise(tmp_path / "data")


def trained(root, *more, folder="run"):
    return ampclas(
        "train",
        root.parent / folder,
        "data=folder",
        f"data.root={root}",
        "data.val_fraction=0.3",
        *TINY,
        *more,
    )


@pytest.fixture(scope="module")
def first_state(tmp_path_factory):
    """A folder with data and a run that trained on it, and a copy of that folder."""
    place = tmp_path_factory.mktemp("trained")
    trained(noise(place / "data"))
    return place, shutil.copytree(place, tmp_path_factory.mktemp("kept") / "copy")


@pytest.fixture
def root_and_run(first_state):
    """The data and its run, as training left them. They stay in one place, which the run has recorded."""
    place, copy = first_state
    shutil.rmtree(place)
    shutil.copytree(copy, place)
    return place / "data", Output(place / "run")


def scored(run, *more):
    return ampclas("eval", run.folder.with_name("eval"), f"checkpoint={run}", *more).summary


def a_training_image(root, run):
    return next(path for path in sorted(root.glob("cat/*")) if f"cat/{path.name}" not in held_out(run))


def test_each_image_keeps_its_side_when_the_data_changes(root_and_run, tmp_path):
    root, run = root_and_run
    before = held_out(run)
    a_training_image(root, run).rename(root / "dog/renamed.png")
    shutil.copy(noise(tmp_path / "new", seed=1) / "cat/0.png", root / "cat/new.png")
    assert scored(run)["val"] == run.summary["val"]
    (root / before[0]).unlink()
    (root / before[1]).rename(root / "dog/relabelled.png")
    assert scored(run)["val"]["samples"] == 5
    resumed = trained(root, "resume=auto", "train.max_steps=3", "data.split_seed=4")
    assert held_out(resumed) == [*before[2:], "dog/relabelled.png"]
    assert "data.split_seed has no effect" in run.log
    assert "1 new image(s) are for training: cat/new.png" in run.log


def test_moved_data_is_known_and_other_data_of_the_same_names_is_not(root_and_run, tmp_path, capsys):
    root, run = root_and_run
    assert scored(run, f"data.root={noise(tmp_path / 'other', seed=1)}")["val"]["samples"] == 20
    assert "trained on" not in capsys.readouterr().err
    assert scored(run, f"data.root={root.rename(tmp_path / 'moved')}")["val"] == run.summary["val"]
    assert capsys.readouterr().err == ""
    resumed = ampclas(
        "train", tmp_path / "more", f"resume={run}", f"data.root={tmp_path / 'moved'}", "train.max_steps=3"
    )
    assert held_out(resumed) == held_out(run)


def test_any_eval_leaves_out_the_images_that_the_run_trained_on(root_and_run, tmp_path, capsys):
    root, run = root_and_run
    seen, mixed = a_training_image(root, run), noise(tmp_path / "mixed", seed=1)
    clean = scored(run, f"data.root={mixed}")
    shutil.copy(seen, mixed / "cat/another name.png")
    summary = scored(run, f"data.root={mixed}")
    assert (summary["val"], summary["leaked"], clean["leaked"]) == (clean["val"] | {"leaked": 1}, 1, 0)
    assert summary["val_images"] == clean["val_images"] != run.summary["val_images"]
    assert "1 of the 21 validation images are training images" in capsys.readouterr().err
    (tmp_path / "all.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in root.glob("*/*")))
    listed = ["data=list", f"data.root={tmp_path}", "data.val_list=all.txt"]
    assert scored(run, *listed)["val"] == pytest.approx(run.summary["val"] | {"leaked": 14})
    kept = scored(run, *listed, "data.leaks=keep")
    assert (kept["val"]["samples"], kept["leaked"]) == (20, 14)


def test_a_run_that_saved_no_split_keeps_it_and_says_when_that_is_unsure(root_and_run, capsys):
    root, run = root_and_run
    best = checkpoint.load(str(run), "checkpoint")
    best.save(best.path)
    assert not any(name.startswith("split/") for name in run.tensors("checkpoints/best.safetensors"))
    capsys.readouterr()
    assert scored(run)["val"] == run.summary["val"]
    assert capsys.readouterr().err == ""
    mixed = noise(root.with_name("mixed"), count=4, seed=1)
    shutil.copy(a_training_image(root, run), mixed / "dog")
    assert scored(run, f"data.root={mixed}")["leaked"] == 1
    assert (
        scored(run, f"data.root={shutil.copytree(root, root.with_name('copy'))}")["val"] == run.summary["val"]
    )
    assert "can't be verified" in capsys.readouterr().err
    (first := a_training_image(root, run)).rename(root / "cat/renamed.png")
    os.utime(root / "cat", (2e9, 2e9))
    scored(run)
    assert "can't be verified" in capsys.readouterr().err
    shutil.copy(mixed / "cat/0.png", root / "cat/0 new.png")
    os.utime(root / "cat/0 new.png", (2e9, 2e9))
    (root / "cat/renamed.png").rename(root / f"cat/{first.name}")
    assert scored(run)["val"] == run.summary["val"]
    (root / f"cat/{first.name}").unlink()
    (root / "cat/0 new.png").unlink()
    assert "leaves none to score" in refusal("eval", root.with_name("no"), f"checkpoint={run}")


def test_the_hold_out_is_still_the_released_one():
    drawn = held_out_share(torch.arange(20) % 2, 0.2, 0).nonzero()[:, 0].tolist()
    assert drawn == [1, 8, 18, 19]
    config = ListData(root="", val_fraction=0.2)
    assert (
        splits.held_out(torch.arange(20) % 2, np.arange(20)[::-1], config).nonzero()[:, 0].tolist() == drawn
    )


@pytest.mark.parametrize("names", [("Training", "Test"), ("Training", "Testing")])
def test_splits_may_have_other_names(tmp_path, names):
    noise(tmp_path / names[0]), noise(tmp_path / names[1], count=2)
    config = FolderData(root=str(tmp_path))
    data = config.build()
    assert (data.classes, len(data.train) + len(data.val)) == (["cat", "dog"], 20)
    assert len(config.build_split(data.classes, "test")) == 4


def test_a_test_folder_is_scored_only_by_eval(tmp_path):
    root = noise(tmp_path / "data/train").parent
    test = noise(root / "test", count=2, seed=1)
    (test / "cat/broken.png").touch()
    run = trained(root)
    assert (run.summary["classes"], run.summary["val"]["samples"]) == (["cat", "dog"], 6)
    (test / "cat/broken.png").unlink()
    summary = scored(run, "split=test")
    assert (summary["test"]["samples"], "val" in summary) == (4, False)
    shutil.rmtree(test)
    assert "no test split" in refusal("eval", tmp_path / "none", f"checkpoint={run}", "split=test")


def test_classes_may_be_called_training_and_test(tmp_path):
    assert load(FolderData, noise(tmp_path, ["resting", "test", "training"])).classes == [
        "resting",
        "test",
        "training",
    ]


def test_classes_that_hold_the_same_sub_folders_are_doubted(tmp_path):
    noise(tmp_path / "seg_a"), noise(tmp_path / "seg_b")
    with pytest.raises(ValueError, match="each holds the same sub-folders: cat, dog"):
        load(FolderData, tmp_path)


def test_a_split_column_gives_the_three_splits(root):
    sides = ["Train"] * 6 + ["valid"] * 3 + ["test"]
    rows = [
        (f"{name}/{index}.png", name, side) for name in ("cat", "dog") for index, side in enumerate(sides)
    ]
    with (root / "all.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "part"), *rows])
    listed = ["data=list", f"data.root={root}", "data.train_list=all.csv", *TINY]
    run = ampclas("train", root.parent / "run", *listed, "data.columns.split=part")
    assert "cat: 6 + 3, dog: 6 + 3" in run.log
    assert (scored(run)["val"], scored(run, "split=test")["test"]["samples"]) == (run.summary["val"], 2)


def test_a_test_list_is_the_test_split(root):
    (root / "all.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in root.glob("*/*")))
    (root / "test.txt").write_text("cat/9.png cat\n")
    config = ListData(root=str(root), train_list="all.csv", test_list="test.txt").with_absolute_paths()
    assert len(config.build_split(config.build().classes, "test")) == 1


def test_repeats_are_counted_and_stay_on_one_side(root, caplog):
    lines = [f"{path.relative_to(root)} {path.parent.name}\n" for path in sorted(root.glob("*/*"))]
    (root / "train_list.txt").write_text(
        "".join([*lines, *(f"./{line}" for line in lines), "cat/0.png dog\n"])
    )
    data = load(ListData, root, val_fraction=0.3, conflicts="keep")
    train, val = ({os.path.normpath(path) for path in paths(images)} for images in (data.train, data.val))
    assert (len(train), len(val), train & val) == (14, 6, set())
    assert "21 line(s) repeat a path, 1 of them with another label" in caplog.text


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_folds_divide_every_class_evenly(labels, count, seed):
    labels = torch.tensor(labels)
    folds = torch.stack(
        [
            splits.held_out(labels, None, FolderData(root="", folds=count, fold=fold, split_seed=seed))
            for fold in range(count)
        ]
    )
    assert (folds.sum(0) == 1).all()
    sizes = torch.stack([labels[fold].bincount(minlength=4) for fold in folds])
    assert (sizes.amax(0) - sizes.amin(0)).max() <= 1
    assert folds.sum(1).max() - folds.sum(1).min() <= 1


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 11)), max_size=60),
    st.sampled_from([None, 3]),
    st.booleans(),
)
def test_a_group_is_never_on_both_sides(rows, folds, multilabel):
    labels, groups = torch.tensor([(0, 0), (1, 1), (0, 2), *rows]).T
    labels = torch.eye(3)[labels] if multilabel else labels
    drawn = splits.held_out(labels, groups.numpy(), ListData(root="", folds=folds, columns=Columns(group=2)))
    assert drawn.any()
    assert not set(groups[drawn].tolist()) & set(groups[~drawn].tolist())


def test_groups_are_held_out_in_about_the_share_of_each_class():
    groups = np.repeat(np.arange(200), np.random.default_rng(0).integers(1, 20, 200))
    labels = torch.from_numpy(groups % 10 == 0).long()
    drawn = splits.held_out(labels, groups, ListData(root="", val_fraction=0.2, columns=Columns(group=2)))
    assert (labels[drawn].bincount() / labels.bincount()).tolist() == pytest.approx([0.2, 0.2], abs=0.03)


def test_a_new_image_joins_the_side_of_its_group(root):
    rows = [f"{name}/{index}.png,{name},p{index % 5}\n" for index in range(10) for name in ("cat", "dog")]
    (root / "train_list.txt").write_text("".join(rows[:10]))
    before = load(ListData, root, columns=Columns(group=2), val_fraction=0.2)
    record = SplitRecord().extended(before.train, before.val, drawn=True)
    (root / "train_list.txt").write_text("".join(rows))
    after = load(ListData, root, columns=Columns(group=2), val_fraction=0.2)
    sides = zip(after.pool.images.names, record.sides(after.pool.images), strict=True)
    first, second = list(before.val.names), [name for name, side in sides if side == HELD_OUT]
    assert len({int(name[4]) % 5 for name in second}) == 1
    assert (len(first), len(second), second[:2]) == (2, 4, first)


def test_any_data_set_has_folds_and_eval_repeats_them(tmp_path):
    whole, first, second = (Digits(**keys).build() for keys in ({}, {"folds": 2}, {"folds": 2, "fold": 1}))
    assert torch.equal(first.val.pixels, second.train.pixels)
    assert len(first.train) + len(first.val) == len(whole.train)
    run = ampclas("train", tmp_path / "run", *TINY, "data.folds=4", "data.fold=3")
    assert scored(run)["val"] == run.summary["val"]
    assert "data.folds=4 data.fold=3" in refusal("eval", tmp_path / "no", f"checkpoint={run}", "data.fold=0")
    assert "trained on images of fold 0" in refusal(
        "train", tmp_path / "no", f"model.pretrained={run}", "data.folds=4"
    )
    assert "there are 4 folds" in refusal("train", tmp_path / "no", "data.folds=4", "data.fold=4")


def test_a_sweep_over_folds_ends_with_their_mean_and_spread(tmp_path, capsys):
    scores = [("O0", 0.5), ("O0", 0.7), ("O0", 0.9), ("O2", 0.4), ("O2", 0.6), ("O2", None)]
    for number, (level, top1) in enumerate(scores):
        job = {"number": number, "overrides": {"amp.level": level, "data.fold": str(number % 3)}}
        job |= {"status": "completed" if top1 else "failed", "val": {"top1": top1} if top1 else {}}
        write_json(tmp_path / f"{number}/job.json", job | {"peak_memory_bytes": 1, "train_images_per_s": 1.0})
    sweep_table.report(tmp_path)
    printed = capsys.readouterr().out
    assert "amp.level=O0  top1  0.7000 +/- 0.2000  (3 folds)" in printed
    assert "amp.level=O2  top1  0.5000 +/- 0.1414  (only 2 of 3 folds)" in printed


def test_a_runs_folds_do_not_divide_other_data(root, tmp_path):
    run = trained(root, "data.folds=4", "data.fold=1")
    other = noise(tmp_path / "other/train", seed=1).parent
    noise(other / "val", count=3, seed=2)
    assert scored(run, f"data.root={other}")["val"]["samples"] == 6
    assert scored(run, f"data.root={other}/train")["val"]["samples"] == 20
    (root / "train_list.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in root.glob("*/*")))
    (root / "two.txt").write_text("cat/0.png cat\ndog/0.png dog\n")
    listed = ampclas("train", tmp_path / "listed", "data=list", f"data.root={root}", "data.folds=4", *TINY)
    assert scored(listed, "data.val_list=two.txt", "data.leaks=keep")["val"]["samples"] == 2

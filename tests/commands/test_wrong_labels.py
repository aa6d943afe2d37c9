"""`check_data labels=true`, with a tiny network of random weights, which tells colours well enough."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ampclas as api
from tests.conftest import COLOURS
from tests.support import ampclas, refusal
from trainer.features.frozen import FrozenNetwork
from trainer.models import pretrained
from trainer.models.libraries import timm_model

KEYS = ["labels=true", "label_models=[test_vit,test_resnet]", "data.image_size=32"]
WRONG = {"train/red/blue3.png": "blue", "train/blue/green5.png": "green", "test/green/red41.png": "red"}


@pytest.fixture(autouse=True)
def only_one_model_is_cached(monkeypatch, tmp_path):
    def published(config, size, key):
        if config.name != "test_resnet":
            raise pretrained.NotFetchedError(config, key, "there is no network")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm_model(config, size).state_dict()

    monkeypatch.setattr(pretrained, "_from_library", published)
    monkeypatch.setattr("trainer.runtime.storage.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def root(tmp_path):
    root, generator = tmp_path / "data", np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for index in range(44):
            path = root / ("train" if index < 40 else "test") / name / f"{name}{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.normal(colour, 30, (24, 24, 3)).clip(0, 255).astype(np.uint8)).save(
                path
            )
    for path, name in WRONG.items():
        (root / path).parent.with_name(name).joinpath(Path(path).name).rename(root / path)
    return root


def suggestions(found, root):
    return {Path(each["path"]).relative_to(root).as_posix(): each["suggested"] for each in found["suspects"]}


def test_swapped_labels_are_shown_with_the_right_one_and_no_file_changes(tmp_path, root):
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    found = ampclas("check_data", tmp_path / "out", "data=folder", f"data.root={root}", *KEYS).json(
        "check_data.json"
    )
    assert suggestions(found, root) == WRONG
    assert [each["label"] for each in found["suspects"]] == [
        Path(each["path"]).parent.name for each in found["suspects"]
    ]
    doubts = [each["doubt"] for each in found["suspects"]]
    assert doubts == sorted(doubts, reverse=True)
    assert (tmp_path / "out/check_data.html").read_text(encoding="utf-8").count("suggested <b>") == 3
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_the_corrected_table_is_data_and_its_check_computes_nothing_again(tmp_path, root, monkeypatch):
    api.check_data(root, *KEYS, {"output_dir": tmp_path / "out"})
    with (tmp_path / "out/labels_to_correct.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [bool(row["suggested"]) for row in rows] == [True] * 3 + [False] * 129
    with (table := tmp_path / "corrected.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": row["suggested"] or row["label"]} for row in rows)
    monkeypatch.setattr(FrozenNetwork, "_features", None)
    keys = ["data=list", f"data.root={root}", f"data.train_list={table}"]
    keys += ["data.columns={path:path,label:label,split:split,group:group}"]
    found = ampclas("check_data", tmp_path / "again", *keys, *KEYS).json("check_data.json")
    assert (found["suspects"], found["counts"]["test"]) == ([], dict.fromkeys(COLOURS, 4))


def test_copies_do_not_vouch_for_each_other(tmp_path, root):
    for copy in range(30):
        shutil.copy(root / "train/red/blue3.png", root / f"train/red/again{copy}.png")
    found = suggestions(api.check_data(root, *KEYS, {"output_dir": tmp_path / "out"}), root)
    assert [found.get(f"train/red/again{copy}.png") for copy in range(30)] == ["blue"] * 30


def test_a_wrong_tag_in_a_config_file_of_ones_own(tmp_path, root):
    lines = ["path,label"]
    for path in sorted(root.rglob("*.png")):
        colour = path.stem.rstrip("0123456789")
        is_warm = (colour == "red") != (path.stem == "green7")
        lines.append(f"{path.relative_to(root).as_posix()},{colour}{' warm' if is_warm else ''}")
    (root / "tags.csv").write_text("\n".join(lines))
    (file := tmp_path / "mine.yaml").write_text(
        "defaults: [train, {override data: list}, _self_]\n"
        "data: {train_list: tags.csv, multilabel: true, columns: {path: path, label: label}}"
    )
    found = api.check_data(root, *KEYS, {"output_dir": tmp_path / "out"}, config=file)
    assert suggestions(found, root) == {"train/green/green7.png": "green"}


def test_an_unreadable_image_is_passed_over(tmp_path, root):
    (root / "train/red/red0.png").write_bytes(b"no image")
    found = api.check_data(root, *KEYS, {"output_dir": tmp_path / "out"})
    assert (suggestions(found, root), len(found["unreadable"])) == (WRONG, 1)


def test_without_weights_it_says_what_to_download(tmp_path, root):
    said = refusal("check_data", tmp_path / "out", "data=folder", f"data.root={root}", "labels=true")
    assert "hf download timm/vit_small_patch14_dinov2" in said

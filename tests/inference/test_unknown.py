"""`unknown=true`: pictures unlike the training images are told, in the predictor and in the ONNX file."""

import csv
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import ampclas
from tests import support
from trainer.features.novelty import Reference
from trainer.inference.standalone import Model
from trainer.runtime.errors import UserError

KEYS = [
    "data=folder",
    "data.image_size=16",
    "train.epochs=6",
    "train.batch_size=16",
    "data.train_transforms=[]",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Noisy stripes that run one way or the other, and as strangers blank and random pictures."""
    root, generator = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    stripes = np.tile([60, 60, 190, 190], (16, 4))
    for split, count in (("train", 40), ("val", 40), ("test", 50)):
        for name, pattern in (("down", stripes), ("across", stripes.T)):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.normal(pattern, 15).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).convert("RGB").save(root / split / name / f"{index}.png")
    (root / "strangers").mkdir()
    for index in range(10):
        Image.new("RGB", (20, 30), (28 * index,) * 3).save(root / f"strangers/blank{index}.png")
        Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            root / f"strangers/{index}.png"
        )
    return root


@pytest.fixture(scope="module")
def run(train, root):
    return train(*KEYS, f"data.root={root}", "model.width=8")


def share_unknown(model, folder):
    return np.mean([record["unknown"] for record in model.predict(sorted(folder.rglob("*.png")))])


def test_novelty_is_the_cosine_distance_to_the_three_nearest_and_more_near_a_blank():
    training, blanks, held_out = (torch.randn(count, 8) + 3 for count in (50, 9, 99))
    reference = Reference.of(training, blanks, held_out)
    own, blank = (
        NearestNeighbors(n_neighbors=count, metric="cosine").fit(each).kneighbors(held_out)[0].mean(1)
        for each, count in ((training, 3), (blanks, 1))
    )
    assert 0 < (blank < own).mean() < 1
    np.testing.assert_allclose(reference.novelty(held_out), own + (own - blank).clip(min=0), atol=1e-5)
    assert (reference.novelty(held_out) > reference.threshold).sum() == 4


def test_strangers_are_unknown_and_few_of_the_users_own(run, root):
    model = ampclas.load(run.folder, unknown=True)
    assert share_unknown(model, root / "strangers") == 1
    assert share_unknown(model, root / "val") <= 0.05
    assert share_unknown(model, root / "test") <= 0.12  # That is 3 standard errors above 5%.
    assert "unknown" not in ampclas.load(run.folder).predict(root / "strangers")[0]


def test_the_images_are_needed_only_the_first_time(run, root, tmp_path):
    first = ampclas.load(run.folder, unknown=True).predict(root / "val")
    alone = shutil.copy(run.folder / "checkpoints/best.safetensors", tmp_path)
    hidden = (root / "train").rename(root / ".train")
    try:
        assert ampclas.load(run.folder, unknown=True).predict(root / "val") == first
        with pytest.raises(UserError, match="this needs the run's training and validation images"):
            ampclas.load(alone, unknown=True)
    finally:
        hidden.rename(root / "train")


def test_infer_has_both_in_each_format(run, root, tmp_path):
    keys = [
        f"checkpoint={run}",
        f"input=[{root / 'strangers/0.png'},{root / 'train/down/0.png'}]",
        "unknown=true",
    ]
    lines = support.ampclas("infer", tmp_path / "a", *keys).lines("predictions.jsonl")
    assert [line["unknown"] for line in lines] == [True, False]
    support.ampclas("infer", tmp_path / "b", *keys, "format=csv")
    rows = list(csv.DictReader((tmp_path / "b/predictions.csv").read_text().splitlines()))
    assert [(float(row["novelty"]), row["unknown"]) for row in rows] == [
        (each["novelty"], str(each["unknown"])) for each in lines
    ]


@pytest.mark.parametrize("keys", [["opset=17"], ["input=image"], ["input=image", "quantize=int8"]], ids=str)
def test_the_onnx_file_has_them_as_outputs(run, root, tmp_path, keys):
    support.ampclas("export", tmp_path, f"checkpoint={run}", "unknown=true", *keys)
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert [each.name for each in outputs][1:] == ["novelty", "unknown"]
    model, paths = Model(tmp_path), sorted(root.glob("test/*/*.png"))
    assert (share_unknown(model, root / "strangers"), share_unknown(model, root / "val") <= 0.05) == (1, True)
    if "quantize=int8" not in keys:
        ours, theirs = (
            [each["novelty"] for each in one.predict(paths)]
            for one in (ampclas.load(run.folder, unknown=True), model)
        )
        np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_tags_with_a_model_of_timms(train, colours, tmp_path):
    keys = ["data=list", f"data.root={colours}", "data.multilabel=true", "data.train_list=train_multi.txt"]
    run = train(
        *keys,
        "data.val_list=val_multi.txt",
        "model=timm",
        "model.name=test_vit",
        "data.image_size=32",
        "train.epochs=1",
    )
    support.ampclas("export", tmp_path, f"checkpoint={run}", "unknown=true")
    paths = sorted(colours.glob("val/*/*.png"))
    ours, theirs = (
        [each["novelty"] for each in one.predict(paths)]
        for one in (ampclas.load(run.folder, unknown=True), Model(tmp_path))
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_other_formats_are_refused(run, tmp_path):
    assert "for an ONNX file" in support.refusal(
        "export", tmp_path, f"checkpoint={run}", "unknown=true", "format=pt2"
    )

"""The recall that a run asked for holds wherever its model answers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ampclas
from tests import support
from tests.support import Output
from trainer.inference.standalone import Model

REJECTS = 20


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Parts whose brightness overlaps, so that the likelier class misses many rejects."""
    root, generator = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for split in ("train", "val"):
        for name, count, level in (("good", 100, 110), ("reject", REJECTS, 135)):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.normal(generator.normal(level, 15), 8, (8, 8)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def run(train, root):
    keys = ["data=folder", f"data.root={root}", "data.image_size=8", "data.train_transforms=[]"]
    return train(*keys, "model.width=4", "train.epochs=4", "train.batch_size=16", "eval.target_recall=0.95")


@pytest.fixture(scope="module")
def rejects(root):
    return sorted((root / "val/reject").iterdir())


def recall(records):
    return sum(record["labels"][0] == "reject" for record in records) / REJECTS


def test_the_asked_for_recall_is_the_default(run, root, rejects, tmp_path):
    assert recall(ampclas.load(run.folder).predict(rejects)) >= 0.95
    assert recall(ampclas.load(run.folder, thresholds=False).predict(rejects)) < 0.9
    keys = [f"checkpoint={run}", f"input={root / 'val/reject'}"]
    assert recall(support.ampclas("infer", tmp_path, *keys).lines("predictions.jsonl")) >= 0.95
    for other in ("thresholds=false", "threshold=0.5"):
        assert recall(support.ampclas("infer", tmp_path, *keys, other).lines("predictions.jsonl")) < 0.9


def test_weights_on_their_own_keep_it(run, root, rejects, tmp_path):
    alone = shutil.copy(run.folder / "checkpoints/best.safetensors", tmp_path / "model.safetensors")
    hidden = root.rename(root.with_name("hidden"))
    try:
        model = ampclas.load(alone)
    finally:
        hidden.rename(root)
    assert recall(model.predict(rejects)) >= 0.95


def test_other_weights_get_thresholds_of_their_own_or_are_refused(run, root, rejects):
    earlier = run.folder / "checkpoints/previous.safetensors"
    model = ampclas.load(earlier)
    assert recall(model.predict(rejects)) >= 0.95
    hidden = root.rename(root.with_name("hidden"))
    try:
        with pytest.raises(ampclas.UserError, match="set thresholds to false"):
            ampclas.load(earlier)
        assert ampclas.load(earlier, thresholds=False).thresholds is None
    finally:
        hidden.rename(root)


@pytest.mark.parametrize("form", ["format=onnx", "quantize=int8 max_drop=1"])
def test_an_export_keeps_it(run, rejects, tmp_path, form):
    support.ampclas("export", tmp_path, f"checkpoint={run}", *form.split())
    model = Model(tmp_path)
    assert recall(model.predict(rejects)) >= 0.95
    is_as_in_fp32 = model.about["thresholds"] == ampclas.load(run.folder).thresholds.values
    assert is_as_in_fp32 == (form == "format=onnx")


def test_edited_numbers_are_used_as_they_are(run, tmp_path):
    copy = Output(shutil.copytree(run.folder, tmp_path / "run"))
    edited = copy.json("thresholds.json")
    edited["classes"][1]["threshold"] = 0.75
    (copy.folder / "thresholds.json").write_text(json.dumps(edited))
    assert ampclas.load(copy.folder).thresholds.values[1] == 0.75
    exported = support.ampclas(
        "export", tmp_path / "int8", f"checkpoint={copy}", "quantize=int8", "max_drop=1"
    )
    assert exported.json("model.json")["thresholds"][1] == 0.75


def test_each_tag_keeps_it(train, colours):
    keys = [
        "data=list",
        f"data.root={colours}",
        "data.multilabel=true",
        "data.image_size=12",
        "model.width=4",
    ]
    keys += ["data.train_list=train_multi.txt", "data.val_list=val_multi.txt", "train.max_steps=2"]
    run = train(*keys, "amp.level=O2", "eval.target_recall=1")
    rows = [line.split("\t") for line in (colours / "val_multi.txt").read_text().splitlines()]
    for checkpoint in (run.folder, run.folder / "weights.safetensors"):
        records = ampclas.load(checkpoint).predict(colours / path for path, _ in rows)
        for record, (_, tags) in zip(records, rows, strict=True):
            assert {str(tag) for tag, has in enumerate(tags.split(",")) if has == "1"} <= {*record["labels"]}


def test_a_run_that_asked_for_nothing_has_none(tagging_run):
    assert ampclas.load(tagging_run.folder).thresholds is None
    assert len(ampclas.load(tagging_run.folder, thresholds=True).thresholds.values) == 3

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import ampclas
from tests import support
from tests.support import ROOT, assert_identical


@pytest.fixture(scope="module")
def model(colour_run):
    return ampclas.load(colour_run.folder)


@pytest.fixture
def paths(colours):
    return sorted(map(str, colours.glob("val/*/*.png")))


def rows_of(folder):
    with (folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_it_equals_infer_and_its_own_module(model, colour_run, colours, paths, tmp_path):
    inferred = support.ampclas("infer", tmp_path, f"checkpoint={colour_run}", f"input={colours / 'val'}")
    assert model.predict(paths) == model.predict(colours / "val") == inferred.lines("predictions.jsonl")
    assert model.classes == ["blue", "green", "red"]
    best = colour_run.tensors("checkpoints/best.safetensors")
    assert_identical(model.module.state_dict()["head.weight"], best["model/head.weight"])
    batch = torch.stack([model.preprocess(Image.open(path)) for path in paths])
    torch.testing.assert_close(model.scores(paths), model.module(batch).softmax(1))
    assert [len(record["labels"]) for record in model.predict(paths[0], top_k=2)] == [2]
    assert model.predict(paths[0], threshold=1)[0]["labels"] == model.predict([]) == []


def test_every_kind_of_input_is_read_as_its_file(model, paths, tmp_path):
    image, expected = Image.open(paths[0]), model.preprocess(paths[0])
    exif = Image.Exif()
    exif[274] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    kinds = [Path(paths[0]), image, np.array(image), transforms.PILToTensor()(image), image.convert("RGBA")]
    for given in (*kinds, Image.open(tmp_path / "turned.png")):
        assert_identical(model.preprocess(given), expected)
    assert_identical(model.scores(kinds), model.scores(np.stack([image] * 5)))
    deep = np.random.default_rng(0).integers(4096, size=(20, 30)).astype(np.uint16)
    Image.fromarray(deep).save(tmp_path / "deep.png")
    by_hand = ((deep - 100.0) / 3900 * 255).clip(0, 255).round().astype(np.uint8)
    for given in (deep, deep.astype(float), Image.open(tmp_path / "deep.png"), tmp_path / "deep.png"):
        torch.testing.assert_close(model.preprocess(given), model.preprocess(by_hand), atol=0.02, rtol=0)


def test_what_could_be_misread_is_refused(tagging_run, paths, tmp_path):
    model = ampclas.load(tagging_run.folder)
    (tmp_path / "broken.png").write_text("no image")
    for given, message in [
        (np.zeros((8, 8, 3), np.float32), "which float32 value is white"),
        (np.zeros((3, 8, 8), np.uint8), r"\[height, width, channels\]"),
        (b"bytes", "got bytes"),
        (tmp_path / "absent.png", "there is no file"),
        ([paths[0], tmp_path / "broken.png"], "broken.png: cannot read"),
    ]:
        with pytest.raises(ampclas.UserError, match=message):
            model.scores(given)
    assert ["error" in record for record in model.predict([paths[0], tmp_path / "broken.png"])] == [
        False,
        True,
    ]
    with pytest.raises(ampclas.UserError, match="top_k"):
        model.predict(paths, top_k=0)


def test_it_leaves_the_callers_random_numbers_alone(colour_run, paths):
    before = torch.get_rng_state()
    ampclas.load(colour_run.folder).predict([paths[0], Image.open(paths[1])])
    assert_identical(torch.get_rng_state(), before)


@pytest.mark.parametrize("version", [1, 2])
def test_released_runs_load(version):
    model = ampclas.load(ROOT / f"tests/commands/format_{version}")
    assert model.scores(np.zeros((8, 8), np.uint8)).shape == (1, 10)


def test_a_runs_own_code_is_called_only_when_it_is_named(train_on_colours, paths):
    own = ["tests.models.Plain", "tests.own_parts.inverted"]
    run = train_on_colours(
        "model=custom",
        f"model._target_={own[0]}",
        f"data.eval_transforms=[{{name:custom,_target_:{own[1]}}}]",
    )
    for named in ([], own[:1], own[1:]):
        with pytest.raises(ampclas.UserError, match=rf"targets=\[{','.join(own)}\]"):
            ampclas.load(run.folder, targets=named)
    model = ampclas.load(run.folder, targets=own)
    assert model.preprocess(Image.new("RGB", (9, 9))).min() > 2  # Black has become white.
    torch.testing.assert_close(model.module.head(model.embed(paths)).softmax(1), model.scores(paths))


def test_a_convolution_can_be_torchvisions_head(train_on_colours, paths):
    run = train_on_colours("model=torchvision", "model.name=squeezenet1_1", "data.image_size=48")
    model = ampclas.load(run.folder)
    batch = torch.stack([model.preprocess(path) for path in paths])
    torch.testing.assert_close(model.embed(paths), model.module.features(batch).mean((2, 3)))


@pytest.mark.parametrize(
    "keys",
    [
        "model.name=test_vit data.image_size=32 data.channels=1 +model.args.depth=1 data.eval_transforms=[]",
        "model.name=test_resnet "  # 16 / 0.94118 is just below 17.
        "data.eval_transforms=[{name:center_crop,fraction:0.94118,interpolation:bicubic}]",
    ],
)
def test_timm_loads_its_folder_and_gives_the_same_scores_and_embeddings(
    train_on_colours, paths, tmp_path, capsys, keys
):
    run = train_on_colours("model=timm", *keys.split())
    support.ampclas("export", tmp_path, f"checkpoint={run}", "format=timm")
    assert "cannot repeat" not in capsys.readouterr().err
    theirs, ours = (
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(),
        ampclas.load(run.folder),
    )
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    prepare = transforms.Compose([transforms.Grayscale(), prepare]) if "channels=1" in keys else prepare
    batch = torch.stack([prepare(Image.open(path)) for path in paths])
    assert theirs.pretrained_cfg["label_names"] == ours.classes
    torch.testing.assert_close(ours.scores(paths), theirs(batch).softmax(1))
    theirs.reset_classifier(0)
    torch.testing.assert_close(ours.embed(paths), theirs(batch))


def test_csv_and_embeddings_keep_a_row_for_each_image(train_on_colours, colours, tmp_path):
    names = {"blue": "007", "green": "=1+1", "red": "path"}
    for old, new in names.items():
        shutil.copytree(colours / "train" / old, tmp_path / "data" / new)
    run = train_on_colours(f"data.root={tmp_path / 'data'}", "model.width=4")
    shutil.copytree(colours / "val/red", tmp_path / "in")
    (tmp_path / "in/0a.png").write_text("no image")
    keys = [f"checkpoint={run}", f"input={tmp_path / 'in'}", "format=csv", "embeddings=true", "batch_size=2"]
    assert "0a.png" in support.refusal("infer", tmp_path / "out", *keys, "workers=0")
    header, first, broken, last = rows_of(tmp_path / "out")
    assert header == ["path", "predicted", "'007", "'=1+1", "path (class)"]
    assert broken == [str(tmp_path / "in/0a.png"), "", "", "", ""]
    model, paths = ampclas.load(run.folder), [first[0], last[0]]
    scores = torch.tensor([list(map(float, row[2:])) for row in (first, last)])
    torch.testing.assert_close(scores, model.scores(paths))
    assert [first[1], last[1]] == [["'007", "'=1+1", "path"][best] for best in scores.argmax(1)]
    embeddings = torch.from_numpy(np.load(tmp_path / "out/embeddings.npy"))
    torch.testing.assert_close(embeddings[::2], model.embed(paths))
    assert embeddings[1].isnan().all()


def test_csv_lists_every_tag_that_reaches_the_threshold(tagging_run, colours, tmp_path):
    keys = [f"checkpoint={tagging_run}", f"input={colours / 'val'}", "format=csv"]
    lowest = float(ampclas.load(tagging_run.folder).scores(colours / "val")[0].median()) - 1e-6
    header, *rows = rows_of(support.ampclas("infer", tmp_path, *keys, f"threshold={lowest}").folder)
    for _, predicted, *scores in rows:
        reached = {name for name, score in zip(header[2:], scores, strict=True) if float(score) >= lowest}
        assert set(filter(None, predicted.split("|"))) == reached
    assert rows[0][1].count("|") == 1

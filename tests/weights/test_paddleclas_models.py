"""`model=paddleclas` against logits that PaddleClas computed."""

import logging
import types

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.paddleclas_recordings import (
    RECORDINGS,
    TOLERANCE,
    arrays_of,
    difference,
    images_of,
    model_of,
    read,
    save,
)
from tests.support import ampclas, assert_identical, refusal
from trainer.engine import inheriting, starting
from trainer.models.paddleclas import catalogue
from trainer.models.paddleclas.layers import ShrinkingDropout
from trainer.models.paddleclas_api import paddleclas_model
from trainer.runs import checkpoint
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError

SMALL = "PPLCNet_x0_25"


def recorded(name):
    return read(RECORDINGS / f"{name}.json.xz")


@pytest.fixture(scope="module")
def small():
    return recorded(SMALL)


@pytest.mark.parametrize(
    "name",
    """PPLCNet_x0_25-strides MobileNetV2_x0_25 MobileNetV3_small_x0_35 ShuffleNetV2_x0_25 SqueezeNet1_1
    ResNet18 EfficientNetB0-100px FasterNet_T0 PVT_V2_B0""".split(),
)
def test_a_model_gives_paddles_logits_whatever_the_order_of_the_file(tmp_path, name):
    recording = recorded(name)
    backwards = dict(reversed(arrays_of(recording).items()))
    assert difference(recording, model_of(recording, save(backwards, tmp_path / "a.pdparams"))) < TOLERANCE


def test_every_family_that_is_built_has_a_recording():
    names = {path.name.partition(".")[0].partition("-")[0] for path in RECORDINGS.glob("*.json.xz")}
    assert {catalogue.rows()[name].family for name in names} == set(catalogue.families())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("InceptionV4", "has not been checked"),
        ("SwinTransformerV2_tiny_patch4_window8_256", "has not been checked"),
        ("ResNet50vd", "Did you mean 'ResNet50_vd'"),
    ],
)
def test_an_architecture_without_a_recording_is_refused(name, reason):
    with pytest.raises(UserError, match=reason):
        paddleclas_model(name)


def test_a_distillation_file_gives_its_student_or_else_its_teacher(tmp_path, small):
    arrays, other = arrays_of(small), recorded("ShuffleNetV2_x0_25")
    student = {f"Student.{key}": value for key, value in arrays.items()}
    twin = {f"Teacher.{key}": 2 * value for key, value in arrays.items()}
    assert difference(small, model_of(small, save(twin | student, tmp_path / "a.pdparams"))) < TOLERANCE
    teacher = {f"Teacher.{key}": value for key, value in arrays_of(other).items()}
    assert difference(other, model_of(other, save(student | teacher, tmp_path / "b.pdparams"))) < TOLERANCE


@pytest.mark.parametrize("head", ["of another size", "absent"])
def test_a_new_head_leaves_the_rest_loaded_and_is_no_warning(tmp_path, small, caplog, head):
    arrays = arrays_of(small)
    whole = model_of(small, save(arrays, tmp_path / "whole.pdparams")).state_dict()
    kept = {key: value for key, value in arrays.items() if head != "absent" or not key.startswith("fc.")}
    with caplog.at_level(logging.INFO, "trainer"):
        new = paddleclas_model(SMALL, 3, save(kept, tmp_path / "a.pdparams")).state_dict()
    assert new.pop("classifier.weight").shape == (3, 1280) and new.pop("classifier.bias").shape == (3,)
    assert_identical(new, {name: whole[name] for name in new})
    assert "The head is new" in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.INFO}


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: arrays_of(recorded("MobileNetV3_small_x0_35")),
        lambda arrays: {key: value for key, value in arrays.items() if not key.startswith("blocks5.3.")},
        lambda arrays: arrays | {"blocks6.2.dw_conv.conv.weight": arrays["blocks6.1.dw_conv.conv.weight"]},
        lambda arrays: {key.replace("pw_conv", "point"): value for key, value in arrays.items()},
        lambda arrays: arrays | {"last_conv.weight": arrays["last_conv.weight"][:64]},
    ],
    ids=["family", "shallower", "deeper", "names", "width"],
)
def test_another_architectures_file_is_refused(tmp_path, small, change):
    with pytest.raises(UserError, match=f"does not hold a {SMALL}.*another architecture"):
        model_of(small, save(change(arrays_of(small)), tmp_path / "a.pdparams"))


def test_a_fourth_input_channel_that_only_saw_zeros_is_dropped(tmp_path):
    recording = recorded("ResNet18")
    arrays = arrays_of(recording)
    stem = arrays["stem.0.conv.weight"]
    arrays["stem.0.conv.weight"] = np.concatenate([stem, stem[:, :1]], axis=1)
    assert difference(recording, model_of(recording, save(arrays, tmp_path / "a.pdparams"))) < TOLERANCE


def test_dropout_scales_in_evaluation_and_not_in_training():
    dropout, ones = ShrinkingDropout(0.25), torch.ones(100)
    assert dropout(ones).unique().tolist() == pytest.approx([0, 1])
    assert dropout.eval()(ones).unique().tolist() == [0.75]


def test_a_run_fine_tunes_teaches_and_exports(tmp_path, small, colours):
    save(arrays_of(small), tmp_path / "best_model.pdparams")
    (tmp_path / "best_model").mkdir()  # as PaddleClas leaves it
    model = ["model=paddleclas", f"model.name={SMALL}", f"model.pretrained={tmp_path}/best_model"]
    run = ampclas(
        "train", tmp_path / "run", *model, "optimizer.lr=0", "train.max_steps=1", "model.freeze=[*bn?]"
    )
    restored = open_run(run.folder, "checkpoint").classifier(torch.device("cpu")).model
    grey = images_of(small)[:, :1]
    expected = model_of(small, tmp_path / "best_model.pdparams")(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(restored(grey), expected, rtol=0, atol=TOLERANCE)
    assert run.warnings_before_the_end == []

    exported = ampclas("export", tmp_path / "export", f"checkpoint={run}", "format=pt2")
    assert (exported.folder / "model.pt2").is_file()

    teacher = f"distill.model={{source:paddleclas,name:{SMALL},pretrained:{tmp_path}/best_model}}"
    taught, alone = (
        ampclas("train", tmp_path / str(index), *extra, "model.width=2", "train.max_steps=1")
        for index, extra in enumerate([[teacher, "++distill.mean=[0.25]", "data.std=[2]"], []])
    )
    assert taught.metrics("train")[0]["loss"] != alone.metrics("train")[0]["loss"]
    config = checkpoint.load(str(taught), "checkpoint").config
    digits = types.SimpleNamespace(
        classes=list("0123456789"), channels=1, size=(8, 8), mean=(0.0,), std=(1.0,)
    )
    card = inheriting.card_of(config.distill.model, "distill.model")
    own = starting.teacher(config, config.distill.model, card, digits, torch.device("cpu"))
    assert (*own.preprocessing.mean, *own.preprocessing.std) == pytest.approx((0.25, 0.226))
    data = ["data=folder", f"data.root={colours}", "data.image_size=32"]
    assert "trained on these classes" in refusal("train", tmp_path / "three", teacher, *data)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model=paddleclas model.name=ResNet50_vd model.pretrained=true",
            "bcebos.com/dygraph/legendary_models/ResNet50_vd_pretrained.pdparams",
        ),
        ("model=paddleclas model.name=ResNet50 model.pretrained=https://example.com/a", "Download it"),
        ("model=paddleclas model.name=resnet50", "model.source=timm"),
        (f"model=paddleclas model.name={SMALL} +model.args.dropout=0.1", "cannot build"),
        ("model=resnet18 model.pretrained=FILE", "Use model=paddleclas"),
        ("model=timm model.name=ResNet50_vd", "use model=paddleclas"),
    ],
)
def test_a_mistake_names_the_way_out(tmp_path, overrides, message):
    file = save({}, tmp_path / "a.pdparams")
    assert message in refusal("train", tmp_path / "run", *overrides.replace("FILE", str(file)).split())


def test_fresh_weights_give_scores_of_a_usable_size():
    model = paddleclas_model("MobileNetV3_small_x0_35", 5)
    assert nn.functional.cross_entropy(model(torch.randn(8, 3, 32, 32)), torch.arange(8) % 5) < 2 * np.log(5)

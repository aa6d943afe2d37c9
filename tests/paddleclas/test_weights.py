"""What the importer makes of weights and teachers, and of the keys that PaddleClas ignores."""

import pytest
import torch
from torch import nn

from tests.paddleclas.recipes import DISTILLATION, NORMALIZE, TRAIN, config, conversion, notes, saved
from tests.support import refusal
from trainer.commands import cli
from trainer.config import transforms as steps

PUBLISHED = "https://paddle-imagenet-models-name.bj.bcebos.com/dygraph/legendary_models"
OPS = f"{TRAIN}.dataset.transform_ops"


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))


def distillation(teacher, **arch):
    models = [{"Teacher": teacher}, {"Student": {"name": "PPLCNet_x0_5"}}]
    return DISTILLATION | {"Arch": DISTILLATION["Arch"] | {"models": models, **arch}}


def built(changes):
    with torch.device("meta"):
        return config(changes).model.build(3, 3, (224, 224))


@pytest.mark.parametrize(
    ("changes", "file"),
    [
        ({"Arch.pretrained": "old/best"}, "old/best.pdparams"),
        ({"Arch.pretrained": True, "Global.pretrained_model": "old/a.pdparams"}, "old/a.pdparams"),
        ({"Global.pretrained_model": "old/best", "Global.checkpoints": "old/last"}, "old/last.pdparams"),
    ],
)
def test_local_weights_are_carried_over_in_paddleclas_order(changes, file):
    assert config(changes).model.pretrained == file
    assert f"there is no file {file}" in str(notes(conversion(changes), "notice"))
    assert "Before you train" not in str(notes(conversion(changes), "approximated"))


def test_an_address_is_named_with_its_key_unless_paddleclas_has_downloaded_it(tmp_path):
    changes, file = {"Arch.pretrained": True, "Arch.use_ssld": True}, "PPLCNet_x0_5_ssld_pretrained.pdparams"
    assert config(changes).model.pretrained == f"{PUBLISHED}/{file}"
    note = notes(conversion(changes), "approximated")["Arch.pretrained"]
    assert f"download {PUBLISHED}/{file} and add model.pretrained={file}" in note
    (tmp_path / ".paddleclas/weights").mkdir(parents=True)
    (tmp_path / ".paddleclas/weights" / file).touch()
    assert config(changes).model.pretrained == f"~/.paddleclas/weights/{file}"


@pytest.mark.parametrize(
    ("name", "advised"),
    [("GhostNet_x1_0", True), ("GhostNet_x0_5", False), ("Res2Net200_vd_26w_4s", False)],
)
def test_library_weights_are_advised_only_where_they_exist_and_fit(name, advised):
    changes = {"Arch.name": name, "Arch.pretrained": "old/best"}
    assert config(changes).model.pretrained == "old/best.pdparams"
    assert config(changes | {"Arch.pretrained": True}).model.pretrained is True
    assert (
        "model.pretrained=true" in notes(conversion(changes), "approximated")["Arch.pretrained"]
    ) == advised


@pytest.mark.parametrize(
    ("changes", "replacement", "cause"),
    [
        ({"Arch.pretrained": True}, [], "is an address. Download it"),
        ({"Global.pretrained_model": "old/best"}, ["model=timm:resnet18"], "holds Paddle weights"),
        ({"Arch.pretrained": True}, ["model=small_cnn"], "holds Paddle weights"),
    ],
)
def test_a_config_that_asked_for_weights_does_not_train_without(tmp_path, changes, replacement, cause):
    saved(tmp_path / "theirs.yaml", changes)
    cli.run(
        "import_paddleclas", [f"input={tmp_path}/theirs.yaml", f"output={tmp_path}/ours.yaml", *replacement]
    )
    message = refusal("train", tmp_path / "run", f"--config-dir={tmp_path}", "--config-name=ours")
    assert message.startswith("Error: model.pretrained:") and cause in message


def test_the_configs_normalisation_wins_over_the_one_that_weights_bring():
    assert config({"Arch.name": "ViT_base_patch16_224"}).data.mean == (0.485, 0.456, 0.406)


def test_a_teacher_is_carried_over_and_sees_the_students_images():
    teacher = {"name": "PPLCNet_x2_5", "pretrained": "big", "dropout_prob": 0.5}
    halves = {"NormalizeImage": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    ours = config(distillation(teacher) | {OPS: [{"RandCropImage": {"size": 32}}, halves]}).distill
    assert (ours.model.source, ours.model.name, ours.model.pretrained) == (
        "paddleclas",
        "PPLCNet_x2_5",
        "big.pdparams",
    )
    assert (ours.model.args, ours.mean, ours.std) == ({"dropout_prob": 0.5}, (0.5,) * 3, (0.25,) * 3)
    listed = config(distillation(teacher, pretrained_list=["a", "b"]))
    assert (listed.distill.model.pretrained, listed.model.pretrained) == ("a.pdparams", "b.pdparams")
    both = config(distillation(teacher) | {"Global.pretrained_model": "pair"})
    assert both.distill.model.pretrained == both.model.pretrained == "pair.pdparams"


def test_a_teacher_at_an_address_is_named_with_its_key():
    assert config(DISTILLATION).distill.model.pretrained == "ResNet34_pretrained.pdparams"
    note = notes(conversion(DISTILLATION), "approximated")["Arch.models.0.Teacher.pretrained"]
    assert f"{PUBLISHED}/ResNet34_pretrained.pdparams" in note and "distill.model.pretrained=" in note


@pytest.mark.parametrize("teacher", [{"name": "ResNet34"}, {"name": "ResNeSt50", "pretrained": "big"}])
def test_a_teacher_that_cannot_have_its_weights_is_refused(teacher):
    assert "teacher=RUN" in notes(conversion(distillation(teacher)), "refused")["Arch.models.0.Teacher"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("MobileNetV3_small_x0_35", {(0.1, 1e-5)}),
        ("MobileNetV3_large_x1_25", {(0.1, 1e-5)}),
        ("Xception41_deeplab", {(0.01, 1e-3)}),
        ("FasterNet_T0", {(0.9, 1e-5), (0.1, 1e-5)}),
        ("EfficientNetB0", {(0.01, 1e-3)}),
        ("DPN68", {(0.1, 1e-5)}),
    ],
)
def test_batch_norms_have_paddleclas_momentum_and_epsilon(name, expected):
    norms = [each for each in built({"Arch.name": name}).modules() if isinstance(each, nn.BatchNorm2d)]
    assert {(norm.momentum, norm.eps) for norm in norms} == expected


def test_pplcnets_strides_can_keep_the_width():
    model = built({"Arch.stride_list": [2, [2, 1], [2, 1], [2, 1], [2, 1]]})
    assert model.forward_features(torch.empty(2, 3, 64, 160, device="meta")).shape[2:] == (2, 80)


@pytest.mark.parametrize(
    ("optimizer", "words", "ignored"),
    [("Momentum", None, True), ("Momentum", "fc", False), ("RMSProp", None, False), ("AdamW", None, False)],
)
def test_momentum_exempts_vectors_only_beside_names(optimizer, words, ignored):
    settings = {"one_dim_param_no_weight_decay": True, "no_weight_decay_name": words, "weight_decay": 0.1}
    changes = {"Optimizer": {"name": optimizer, "lr": {"learning_rate": 1}, **settings}}
    assert config(changes).optimizer.decay_norms_and_biases == ignored
    assert ("Optimizer.one_dim_param_no_weight_decay" in notes(conversion(changes), "no_effect")) == ignored


@pytest.mark.parametrize(("name", "epochs"), [("Constant", 0), (None, 0), ("ConstLR", 2)])
def test_a_constant_rate_warms_up_only_as_constlr(name, epochs):
    changes = {"Optimizer.lr": {"name": name, "learning_rate": 1, "warmup_epoch": 2}}
    assert config(changes).schedule.warmup_epochs == epochs
    assert ("Optimizer.lr.warmup_epoch" in notes(conversion(changes), "no_effect")) == (not epochs)


def test_a_multi_scale_data_set_drops_the_crops_settings():
    crop = {"RandCropImage": {"size": 32, "scale": [0.5, 1], "ratio": [1, 1], "interpolation": "bicubic"}}
    changes = {
        OPS: [crop, NORMALIZE],
        f"{TRAIN}.dataset.name": "MultiScaleDataset",
        f"{TRAIN}.sampler": {"name": "MultiScaleSampler", "scales": [32, 64], "first_bs": 8},
    }
    assert config(changes).data.train_transforms == (steps.RandomResizedCrop(),)
    idle = notes(conversion(changes), "no_effect")
    assert {f"{OPS}.0.RandCropImage.{key}" for key in crop["RandCropImage"]} <= set(idle)


@pytest.mark.parametrize(
    ("changes", "synced"),
    [
        ({"Arch.name": "PPLCNet_x1_0"}, True),
        ({"Arch.name": "PPLCNet_x1_0", "Global.device": "cpu"}, False),
        ({"Arch.name": "MobileNetV3_small_x0_35"}, False),
        ({"Arch.name": "ResNet50_vd"}, False),
    ],
)
def test_batch_norms_are_synced_only_where_paddle_syncs_them(changes, synced):
    changes = changes | {"Arch.use_sync_bn": True}
    assert config(changes).distributed.sync_batch_norm == synced
    assert ("Arch.use_sync_bn" in notes(conversion(changes), "no_effect")) != synced

"""What a run takes from the run, the export or the card that its first weights come from."""

import json
import shutil

import numpy as np
import pytest
import timm
import timm.data
import torch
import yaml
from PIL import Image, ImageOps

from tests.support import ampclas, assert_identical, refusal
from trainer.config.model import LibraryModel
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.engine.teacher import Teacher
from trainer.models import cards
from trainer.runs.opening import open_run

QUICK = ["data.workers=0", "amp.level=O0"]
AS_IT_IS = [*QUICK, "train.epochs=0"]
RESNET = ["model=timm", "model.name=test_resnet"]
UNUSUAL = [
    *("data.image_size=24", "data.channels=1", "data.mean=[0.05]", "data.std=[0.1]"),
    *("data.intensity_range=[0,4095]", "data.eval_transforms=[{name:resize,interpolation:bicubic}]"),
    "model.args.act_layer=tanh",
]
PREPROCESSING = ("image_size", "channels", "mean", "std", "intensity_range", "eval_transforms")


def deep_images(root, dim=700, bright=1100):
    generator = np.random.default_rng(bright)
    for split, count in (("train", 4), ("val", 2)):
        for name, level in (("bright", bright), ("dim", dim)):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                values = level * generator.uniform(0.9, 1.1, (20, 30))
                Image.fromarray(values.astype(np.uint16)).save(root / split / name / f"{index}.png")
    return ["data=folder", f"data.root={root}"]


def settings_of(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text(encoding="utf-8"))


def preprocessing_of(run):
    return {key: settings_of(run)["data"][key] for key in PREPROCESSING}


def inverted():
    return ImageOps.invert


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return deep_images(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def first(tmp_path_factory, deep):
    folder = tmp_path_factory.mktemp("first") / "run"
    return ampclas("train", folder, *deep, *QUICK, *RESNET, *UNUSUAL, "train.epochs=1")


@pytest.mark.parametrize("part", ["", "checkpoints/last.safetensors", "weights.safetensors"])
def test_a_run_gives_its_architecture_and_preprocessing(tmp_path, deep, first, part):
    model = RESNET if part else []
    again = ampclas("train", tmp_path, *deep, *AS_IT_IS, *model, f"model.pretrained={first.folder / part}")
    assert preprocessing_of(again) == preprocessing_of(first)
    assert again.summary["val"] == first.summary["val"]
    assert "model.args.act_layer=tanh" in again.log


def test_so_does_its_export_for_timm(tmp_path, deep, first):
    folder = ampclas("export", tmp_path / "timm", f"checkpoint={first}", "format=timm")
    by_name = ["model=timm", f"model.name=local-dir:{folder}", "model.pretrained=true"]
    for name, keys in (("folder", [f"model.pretrained={folder}"]), ("name", by_name)):
        again = ampclas("train", tmp_path / name, *deep, *AS_IT_IS, *keys)
        assert preprocessing_of(again) == preprocessing_of(first)
        assert again.summary["val"] == first.summary["val"]


def test_a_key_that_the_user_states_wins_even_at_its_default(tmp_path, colours, first):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [train, {override data: folder}, _self_]\n"
        "data:\n  eval_transforms: [{name: center_crop, fraction: 0.875}]\n"
    )
    keys = [f"--config-dir={tmp_path}", "--config-name=mine", f"data.root={colours}", *AS_IT_IS, *RESNET]
    chosen = ["data.channels=3", "data.image_size=32", "model.args.act_layer=relu"]
    tuned = ampclas("train", tmp_path / "run", *keys, *chosen, f"model.pretrained={first}")
    data = preprocessing_of(tuned)
    assert (data["channels"], data["image_size"], data["mean"]) == (3, [32, 32], [0.05] * 3)
    assert data["eval_transforms"][0]["name"] == "center_crop"
    assert settings_of(tuned)["model"]["args"]["act_layer"] == "relu"
    assert "data.channels was 1 and is 3" in tuned.log


def test_the_same_command_resumes_after_the_first_run_is_gone(tmp_path, deep, first):
    shutil.copytree(first.folder, source := tmp_path / "source")
    keys = [*deep, *QUICK, f"model.pretrained={source}", "resume=auto", "schedule=constant"]
    whole = ampclas("train", tmp_path / "whole", *keys, "train.epochs=2")
    ampclas("train", tmp_path / "run", *keys, "train.epochs=1")
    shutil.rmtree(source)
    assert_identical(ampclas("train", tmp_path / "run", *keys, "train.epochs=2").tensors(), whole.tensors())


@pytest.mark.parametrize(("levels", "problem"), [((20_000, 50_000), "mostly clipped"), ((10, 30), "blank")])
def test_images_of_another_depth_need_a_range(tmp_path, first, levels, problem):
    keys = [*deep_images(tmp_path / "data", *levels), *AS_IT_IS, f"model.pretrained={first}"]
    message = refusal("train", tmp_path / "run", *keys)
    assert problem in message and "data.intensity_range=[0,4095]" in message
    tuned = ampclas("train", tmp_path / "run", *keys, f"data.intensity_range=[0,{levels[1]}]")
    assert preprocessing_of(tuned)["intensity_range"] == [0, levels[1]]


def test_a_runs_own_step_comes_along_only_if_it_is_named(tmp_path, colours):
    target, keys = f"{__name__}.inverted", ["data=folder", f"data.root={colours}", *AS_IT_IS]
    steps = [f"data.{each}_transforms=[{{_target_:{target}}}]" for each in ("train", "eval")]
    run = ampclas("train", tmp_path / "run", *keys, *steps, "model.width=2", "data.image_size=16")
    assert f"targets=[{target}]" in refusal("train", tmp_path / "again", *keys, f"model.pretrained={run}")
    again = ampclas("train", tmp_path / "again", *keys, f"model.pretrained={run}", f"targets=[{target}]")
    assert again.summary["val"] == run.summary["val"]
    assert settings_of(again)["data"]["train_transforms"] == settings_of(run)["data"]["train_transforms"]
    assert target in refusal("train", tmp_path / "taught", *keys, f"distill.checkpoint={run}")


@pytest.mark.parametrize("key", ["checkpoint", "model"])
def test_a_teacher_answers_as_its_run_does(tmp_path, deep, first, monkeypatch, key):
    made, follow = [], Teacher.follow
    monkeypatch.setattr(Teacher, "follow", lambda self, policy: (made.append(self), follow(self, policy)))
    named = first if key == "checkpoint" else f"{{source:timm,name:test_resnet,pretrained:'{first}'}}"
    student = ["model.width=2", "data.image_size=16", "data.intensity_range=[0,1365]"]
    ampclas("train", tmp_path, *deep, *AS_IT_IS, *student, f"distill.{key}={named}")
    teacher, own = made[0], open_run(first.folder, "key").classifier(torch.device("cpu"))
    # The student's white is a third of the teacher's.
    seen = teacher.view(teacher.student(torch.full((2, 3, 16, 16), 210, dtype=torch.uint8)))
    pixels = torch.full((2, 1, 24, 24), 70, dtype=torch.uint8)
    torch.testing.assert_close(seen, own.normalize(pixels), atol=1e-3, rtol=0)  # luma's weights sum to 0.9999
    torch.testing.assert_close(teacher.classifier(pixels), own(pixels))


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "efficientnet_b3.ra2_in1k", "vit_base_patch16_clip_384.laion2b_ft_in1k"]
)
def test_timms_card_prepares_an_image_as_timm_does(name):
    card = cards.of_published(LibraryModel(source="timm", name=name), "model")
    theirs = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8))
    ours = Pipeline(card.eval_transforms, Preprocessing(3, card.size, *card.statistics)).transform(image)
    expected = timm.data.create_transform(**theirs, normalize=False)(image)
    assert np.array_equal(ours, expected.permute(1, 2, 0))
    assert card.statistics == (theirs["mean"], theirs["std"])


def test_published_weights_that_are_not_trained_have_their_size_and_crop(tmp_path, colours):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "hub.pth")
    overlay = [
        f"model.args.pretrained_cfg_overlay.{each}" for each in ("input_size=[3,40,40]", "crop_pct=0.5")
    ]
    overlay.append(f"model.args.pretrained_cfg_overlay.file={tmp_path / 'hub.pth'}")
    keys = ["data=folder", f"data.root={colours}", *QUICK, *RESNET, "model.pretrained=true", *overlay]
    scored, trained = (
        preprocessing_of(ampclas("train", tmp_path / str(steps), *keys, f"train.max_steps={steps}"))
        for steps in (0, 1)
    )
    assert (scored["image_size"], scored["eval_transforms"][0]["fraction"]) == ([40, 40], 0.5)
    assert trained["image_size"] == [224, 224]
    assert trained["eval_transforms"] != scored["eval_transforms"]


def test_a_timm_folders_head_is_matched_by_name(tmp_path, colours):
    model = timm.create_model("test_resnet", num_classes=4)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    card = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    names = ["Red", "sky", "blue, azure", "green"]
    (tmp_path / "config.json").write_text(json.dumps(card | {"label_names": names}))
    keys = ["data=folder", f"data.root={colours}", *AS_IT_IS, f"model.pretrained={tmp_path}"]
    assert_identical(
        ampclas("train", tmp_path / "run", *keys).tensors()["fc.weight"], model.fc.weight[[2, 3, 0]]
    )


@pytest.mark.parametrize(("name", "is_changed"), [("test_efficientnet", True), ("test_resnet", False)])
def test_a_new_head_starts_with_small_logits(tmp_path, colours, name, is_changed):
    """An EfficientNet's own head for three classes is several times as large as torch's usual one."""
    torch.save(timm.create_model(name).state_dict(), weights := tmp_path / "published.pth")
    keys = ["data=folder", f"data.root={colours}", "data.image_size=32", "model=timm", f"model.name={name}"]
    keys += ["train.max_steps=1", "optimizer.lr=1e-9"]
    layer = timm.create_model(name).default_cfg["classifier"]
    own, new = (
        ampclas("train", tmp_path / str(index), *keys, f"model.pretrained={source}").tensors()[
            f"{layer}.weight"
        ]
        for index, source in enumerate(("false", weights))
    )
    assert new.norm(dim=1).max() < 1
    assert torch.allclose(own, new, atol=1e-6) != is_changed

"""What a run on the user's own images gets when nothing is chosen, and what keeps other settings."""

import shutil

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image, ImageDraw

from tests.support import ROOT, ampclas, assert_identical
from trainer.config import transforms
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models import cards
from trainer.models.classifier import Classifier

FORMER = [
    "data.train_transforms=[{name:random_resized_crop,scale:[0.5,1.0]},flip]",
    "data.eval_transforms=[center_crop]",
    "optimizer.head_lr_multiplier=1",
]
FINETUNE = ["experiment=finetune", "model=small_cnn", "model.pretrained=false", "amp.level=O0"]


def recorded(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text(encoding="utf-8"))


def steps_of(run):
    data = recorded(run)["data"]
    return [[step["name"] for step in data[key]] for key in ("train_transforms", "eval_transforms")]


def test_left_and_right_arrows_are_learnt(tmp_path):
    generator = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 10)):
        for name, sign in (("left", -1), ("right", 1)):
            (folder := tmp_path / "arrows" / split / name).mkdir(parents=True)
            for index in range(count):
                image = Image.fromarray(generator.integers(60, size=(32, 32), dtype=np.uint8))
                x, y = generator.integers(12, 20, 2).tolist()
                corners = [(x + 10 * sign, y), (x - 10 * sign, y - 8), (x - 10 * sign, y + 8)]
                ImageDraw.Draw(image).polygon(corners, 255)
                image.save(folder / f"{index}.png")
    keys = ["data=folder", f"data.root={tmp_path / 'arrows'}", "data.image_size=16", "data.leaks=keep"]
    keys += ["data.workers=0", "model.width=8", "train.batch_size=8", "optimizer.lr=0.01", "eval.every=10"]
    assert ampclas("train", tmp_path / "run", *keys).summary["val"]["top1"] == 1


@pytest.mark.parametrize("name", ["resnet50_o1", "resnet50_o2", "vit_mixup"])
def test_imagenets_recipes_keep_their_crops_and_flip(tmp_path, colours, on_colours, name):
    model = ["model=small_cnn", "~model.args"] if name == "vit_mixup" else ["model=small_cnn"]
    keys = [f"experiment={name}", *model, *on_colours[1:], "optimizer.no_decay=[]", "train.epochs=0"]
    training, evaluation = steps_of(ampclas("train", tmp_path, *keys))
    assert (training[:2], evaluation) == (["random_resized_crop", "flip"], ["center_crop"])


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ([], 10),
        (["optimizer=momentum", "optimizer.lr=0.1"], 10),
        (["optimizer=lion"], 10),
        (["optimizer=custom", "optimizer._target_=torch.optim.Adamax"], 10),
        (["optimizer.lr_multipliers=[[head,3]]"], 3),
    ],
)
def test_fine_tuning_moves_only_the_head_faster(tmp_path, on_colours, keys, factor):
    shared = [*FINETUNE, *on_colours, *keys, "schedule.warmup_epochs=0", "train.max_steps=1"]
    start, plain, fast = (
        ampclas("train", tmp_path / str(index), *shared, *own).tensors()
        for index, own in enumerate(
            (["train.max_steps=0"], ["optimizer.head_lr_multiplier=1", "optimizer.lr_multipliers=[]"], [])
        )
    )
    for name in start:
        if name.startswith("head."):
            torch.testing.assert_close(fast[name] - start[name], factor * (plain[name] - start[name]))
        elif name.endswith(("weight", "bias")):
            assert_identical(fast[name], plain[name])
    assert not torch.equal(fast["head.weight"], plain["head.weight"])


@pytest.mark.parametrize(("steps", "factor"), [(3, 10), (100, 5), (10000, 1.2)])
def test_the_heads_rate_follows_the_runs_length(tmp_path, on_colours, steps, factor):
    stop = "callbacks=[{_target_:tests.own_parts.Recorder,stop_at:1}]"
    stop_again = stop.replace("stop_at:1", "stop_at:2")
    run = ampclas("train", tmp_path, *FINETUNE, *on_colours, f"train.max_steps={steps}", stop)
    assert recorded(run)["optimizer"]["head_lr_multiplier"] == factor
    ampclas(
        "train", tmp_path, *FINETUNE, *on_colours, f"train.max_steps={2 * steps}", stop_again, "resume=auto"
    )
    assert recorded(run)["optimizer"]["head_lr_multiplier"] == factor


def test_a_head_is_found_in_a_library_model_and_as_a_bare_parameter():
    def head(model):
        return Classifier(model, list("abc"), Preprocessing(3, (8, 8), (0,), (1,))).head_parameters()

    assert head(timm.create_model("test_vit", num_classes=3)) == {"head.weight", "head.bias"}
    cosines = torch.nn.Sequential(torch.nn.Linear(4, 8))
    cosines.centres = torch.nn.Parameter(torch.ones(8, 3))
    assert head(cosines) == {"centres"}


@pytest.mark.parametrize("first", [FORMER, []], ids=["former defaults", "today's"])
def test_a_repeated_command_resumes_with_the_recipe_that_the_run_began_with(tmp_path, on_colours, first):
    keys = [*FINETUNE, *on_colours, "schedule=constant", "resume=auto"]
    straight = ampclas("train", tmp_path / "straight", *keys, *first, "train.epochs=2")
    ampclas("train", tmp_path / "run", *keys, *first, "train.epochs=1")
    resumed = ampclas("train", tmp_path / "run", *keys, "train.epochs=2")
    weights = [run.tensors("checkpoints/last.safetensors") for run in (resumed, straight)]
    assert_identical(*({name: each[name] for name in each if name.startswith("model")} for each in weights))
    assert steps_of(resumed) == steps_of(straight)
    changed = ampclas("train", tmp_path / "run", *keys, "train.epochs=3", "data.eval_transforms=[resize]")
    assert steps_of(changed) == [steps_of(straight)[0], ["resize"]]


def test_an_old_runs_crop_is_kept_to_score_its_weights_but_not_to_train_them_anew(tmp_path):
    place = shutil.copytree(ROOT / "tests/commands/runs_on_files", tmp_path / "old")
    keys = [f"model.pretrained={place / 'format_3'}", "data=folder", f"data.root={place / 'pets'}"]
    assert steps_of(ampclas("train", tmp_path / "a", *keys, "train.epochs=0"))[1] == ["center_crop"]
    trained = ampclas("train", tmp_path / "b", *keys, "train.max_steps=1")
    assert steps_of(trained) == [["random_zoom"], ["resize"]]


def test_a_library_models_bare_file_is_scored_on_the_usual_crop(tmp_path, on_colours):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "a.pth")
    keys = [*on_colours[:3], "model=timm", "model.name=test_resnet", f"model.pretrained={tmp_path / 'a.pth'}"]
    assert steps_of(ampclas("train", tmp_path / "run", *keys, "train.epochs=0"))[1] == ["center_crop"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["data.eval_transforms=[letterbox]"], [["letterbox"], ["letterbox"]]),
        (["data.train_transforms=[letterbox,flip]"], [["letterbox", "flip"], ["letterbox"]]),
        (["data.train_transforms=[letterbox]", "data.eval_transforms=[resize]"], [["letterbox"], ["resize"]]),
    ],
)
def test_a_letterbox_fills_the_list_that_is_left_open(tmp_path, on_colours, keys, expected):
    assert steps_of(ampclas("train", tmp_path, *on_colours, *keys, "train.max_steps=1")) == expected


@pytest.mark.parametrize("channels", [1, 3])
def test_timm_repeats_a_letterbox_from_the_exported_folder(tmp_path, on_colours, caplog, channels):
    keys = [*on_colours[:4], "model=timm", "model.name=test_resnet", "data.eval_transforms=[letterbox]"]
    run = ampclas("train", tmp_path / "run", *keys, f"data.channels={channels}", "train.epochs=0")
    shipped = ampclas("export", tmp_path / "shipped", f"checkpoint={run}", "format=timm")
    assert shipped.json("config.json")["pretrained_cfg"]["crop_mode"] == "border"
    assert "cannot repeat" not in caplog.text
    assert cards.of_folder(shipped.folder, "").eval_transforms == (transforms.Letterbox(),)
    (shipped.folder / "model.json").unlink()
    assert cards.of_folder(shipped.folder, "").eval_transforms == (transforms.Letterbox(),)

"""A library's model is the library's own, before a checkpoint and after it."""

import json
import shutil

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from tests.support import ampclas, assert_identical
from trainer.config.model import LibraryModel, TransformersModel
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models.classifier import Classifier
from trainer.runs.opening import open_run

WANTED = Preprocessing(3, (32, 32), (0.5,) * 3, (0.25,) * 3)


@pytest.fixture
def short(on_colours):
    return [*on_colours[:2], "data.image_size=32", "train.batch_size=4", "train.max_steps=1", "amp.level=O0"]


def model_of(run):
    return open_run(run.folder, "run").classifier(torch.device("cpu")).model


def epsilons(model):
    return {each.eps for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)}


def saved_by_timm(folder, name, **args):
    folder.mkdir()
    model = timm.create_model(name, num_classes=3, **args)
    settings = {"architecture": name, "num_classes": 3, "model_args": args}
    (folder / "config.json").write_text(json.dumps(settings | {"pretrained_cfg": model.pretrained_cfg}))
    safetensors.torch.save_model(model, folder / "model.safetensors")
    return folder


def test_a_model_that_asks_for_the_version_of_its_weights_is_averaged_and_loaded(tmp_path, short):
    run = ampclas(
        "train", tmp_path, *short, "model=torchvision", "model.name=mnasnet0_5", "train.ema_decay=0.5"
    )
    theirs = torchvision.models.mnasnet0_5(num_classes=3).eval()
    weights = theirs.state_dict()
    weights.update(open_run(run.folder, "run").saved.tensors["model"])
    theirs.load_state_dict(weights)
    loaded = model_of(run)
    assert_identical(dict(loaded.state_dict()), dict(theirs.state_dict()))


def test_published_weights_get_the_architecture_that_timm_gives_them(tmp_path, short):
    folder = saved_by_timm(tmp_path / "source", "fbnetc_100")
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True)
    model = ["model=timm", f"model.name=local-dir:{folder}", "model.pretrained=true"]
    run = ampclas("train", tmp_path / "run", *short, *model)
    assert epsilons(model_of(run)) == epsilons(theirs) == {1e-3}


@pytest.mark.parametrize("name", ["torchvision/mnasnet0_5", "timm/fbnetc_100"])
def test_a_run_that_starts_from_another_takes_its_model_as_it_is(tmp_path, short, name):
    source, name = name.split("/")
    first = ampclas("train", tmp_path / "first", *short, f"model={source}", f"model.name={name}")
    second = ampclas("train", tmp_path / "second", *short, f"model.pretrained={first}")
    assert epsilons(model_of(second)) == epsilons(model_of(first)) == {1e-5}


def test_a_run_that_recorded_no_definition_keeps_the_architecture_that_it_had():
    config = LibraryModel(source="timm", name="fbnetc_100", pretrained=True)
    new = Classifier.build(config.for_published_weights(), list("ab"), WANTED).model
    for saved, expected in ((config, 1e-5), (config.settled(new), 1e-3)):
        restored = Classifier.restore(saved, list("ab"), WANTED, new.state_dict(), WANTED.size, "a file")
        assert epsilons(restored.model) == {expected}


def test_a_run_needs_no_folder_of_timms_and_takes_other_sizes(tmp_path, short):
    folder = saved_by_timm(tmp_path / "source", "test_vit", depth=1, img_size=64)
    model = ["model=timm", f"model.name=local-dir:{folder}", "model.pretrained=true"]
    run = ampclas("train", tmp_path / "run", *short, *model)
    shutil.rmtree(folder)
    ampclas("train", run.folder, f"resume={run}", "train.max_steps=2")
    theirs = timm.create_model("test_vit", num_classes=3, depth=1, img_size=32).eval()
    theirs.load_state_dict(open_run(run.folder, "run").saved.tensors["model"])
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model_of(run)(images), theirs(images))
    larger = ampclas("eval", tmp_path / "eval", f"checkpoint={run}", "data.image_size=48")
    assert larger.summary["status"] == "completed"
    exported = ampclas("export", tmp_path / "export", f"checkpoint={run}", "format=timm")
    assert len(timm.create_model(f"local-dir:{exported}", pretrained=True).blocks) == 1
    for file in (*exported.folder.iterdir(), *run.folder.rglob("*.safetensors")):
        assert tmp_path.name.encode() not in file.read_bytes()


def test_a_definition_cannot_have_a_file_loaded(tmp_path):
    definition = {"args": {"checkpoint_path": str(tmp_path / "absent.pt"), "pretrained": True, "depth": 1}}
    config = LibraryModel(source="timm", name="test_vit", definition={"test_vit": definition})
    assert len(config.build(2, 3, (32, 32)).blocks) == 1


def test_levit_does_not_answer_from_the_weights_that_it_was_built_with():
    pytest.importorskip("transformers")
    settings = {"model_type": "levit", "image_size": 64, "depths": [1, 1, 1]}
    config = TransformersModel(name="levit", definition={"levit": settings})
    classifier = Classifier.build(config, list("ab"), Preprocessing(3, (64, 64), WANTED.mean, WANTED.std))
    classifier = classifier.to(torch.device("cpu"), channels_last=True)
    caches = [
        each.attention_bias_cache for each in classifier.model.modules() if "Attention" in str(type(each))
    ]
    assert caches and not any(caches)

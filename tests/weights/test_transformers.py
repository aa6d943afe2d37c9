"""`model=transformers`, on small models that are saved here."""

import http.server
import json
import re
import shutil
import threading

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from PIL import Image

from tests.support import ampclas, assert_identical, refusal
from trainer.config.model import TransformersModel
from trainer.config.transforms import CenterCrop, Resize
from trainer.models import hugging_face, image_processors
from trainer.models.pretrained import Pretrained, load_matching

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)


@pytest.fixture
def vit(tmp_path):
    import transformers

    settings = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=3, **SMALL)
    model = transformers.ViTForImageClassification(settings).eval()
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(tmp_path / "vit")
    return model


def test_a_folder_trains_with_its_own_normalisation_and_the_run_then_needs_no_folder(tmp_path, vit, colours):
    from trainer.runs.opening import open_run

    model = ["model=transformers", f"model.name={tmp_path}/vit", "optimizer.lr=0", "train.max_steps=1"]
    data = ["data=folder", f"data.root={colours}", "data.image_size=48", "data.workers=0"]
    run = ampclas("train", tmp_path / "run", *model, *data)
    shutil.rmtree(tmp_path / "vit")
    saved = open_run(run.folder, "checkpoint")
    assert (saved.preprocessing.mean, saved.preprocessing.std) == (MEAN, STD)
    restored, images = (
        saved.classifier(torch.device("cpu")).model,
        torch.randn(2, 3, 48, 48),
    )
    torch.testing.assert_close(restored(images).logits, vit(images, interpolate_pos_encoding=True).logits)
    longer = ampclas("train", tmp_path / "run", *model, *data, "resume=auto", "train.max_steps=2")
    assert longer.summary["steps"] == 2


def test_a_backbone_gets_a_new_head_and_takes_grey_images(tmp_path, vit):
    vit.vit.save_pretrained(tmp_path / "vit")
    model = ["model=transformers", f"model.name={tmp_path}/vit", "optimizer.lr=0", "train.max_steps=1"]
    run = ampclas("train", tmp_path / "run", *model, "+model.args.hidden_dropout_prob=0.1")
    assert "The head is new" in run.log
    assert run.warnings_before_the_end == []
    assert_identical(run.tensors()["vit.embeddings.cls_token"], vit.vit.embeddings.cls_token)


def test_a_model_that_reads_bgr_is_given_what_its_processor_would_give(tmp_path):
    import transformers

    transformers.MobileViTV2Config(width_multiplier=0.25).save_pretrained(tmp_path)
    (processor := transformers.MobileViTImageProcessor()).save_pretrained(tmp_path)
    config = TransformersModel(name=str(tmp_path))
    assert image_processors.statistics(processor) == ((0, 0, 0), (1, 1, 1))
    model, seen = config.build(2, 3, (64, 64)).eval(), []
    model.base_model.conv_stem.register_forward_pre_hook(lambda _, images: seen.append(images[0][0, :, 0, 0]))
    model(torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64))
    theirs = processor(Image.new("RGB", (64, 64), "red"), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(seen[0], theirs[0, :, 100, 100])


@pytest.mark.parametrize("kind", ["deit", "clip"])
def test_other_model_types_take_other_sizes(tmp_path, kind):
    import transformers

    settings = {"vision_config": SMALL} if kind == "clip" else SMALL
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    model = TransformersModel(name=str(tmp_path)).build(3, 3, (64, 64))
    assert model(torch.zeros(2, 3, 64, 64)).logits.shape == (2, 3)


def test_code_in_a_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    )
    assert "cannot read" in refusal("train", tmp_path / "run", "model=transformers", f"model.name={tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_mistakes_name_the_way_out(tmp_path, vit):
    def refused(*overrides):
        return refusal("train", tmp_path / "run", *overrides)

    folder = ["model=transformers", f"model.name={tmp_path}/vit"]
    assert "use model=transformers" in refused("model=timm", "model.name=facebook/dinov2-small")
    assert "is resnet18.a1_in1k" in refused("model=timm", "model.name=timm/resnet18.a1_in1k")
    assert "Did you mean 'hidden_dropout_prob'" in refused(*folder, "+model.args.hidden_dropout=0.1")
    (tmp_path / "vit" / "config.json").write_text('{"model_type": "bert"}')
    assert "no image classifier" in refused(*folder)


def test_a_head_is_matched_by_name_and_never_scored_by_position(tmp_path, vit, colours):
    keys = ["model=transformers", f"model.name={tmp_path}/vit", "data=folder", f"data.root={colours}"]
    keys += ["data.image_size=32", "data.workers=0", "train.epochs=0"]
    vit.config.id2label = dict(enumerate(["red", "Blue", "green"]))
    vit.config.save_pretrained(tmp_path / "vit")
    run = ampclas("train", tmp_path / "run", *keys)
    assert_identical(run.tensors()["classifier.weight"], vit.classifier.weight[[1, 2, 0]])
    vit.config.id2label = dict(enumerate(["rot", "blau", "gruen"]))
    vit.config.save_pretrained(tmp_path / "vit")
    assert "has the classes 'rot', 'blau'" in refusal("train", tmp_path / "other", *keys)


def test_a_file_that_transformers_saved_loads_whole(tmp_path, vit):
    shutil.copy(tmp_path / "vit" / "model.safetensors", file := tmp_path / "copy.safetensors")
    keys = ["model=transformers", f"model.name={tmp_path}/vit", f"model.pretrained={file}", "train.epochs=0"]
    weights = ampclas("train", tmp_path / "run", *keys).tensors()
    assert_identical({name: weights[f"vit.{name}"] for name in vit.vit.state_dict()}, vit.vit.state_dict())


def test_so_does_one_for_a_model_that_wraps_it(tmp_path, vit):
    saved = safetensors.torch.load_file(tmp_path / "vit" / "model.safetensors")
    model = torch.nn.ModuleDict({"body": type(vit)(vit.config), "more": torch.nn.Linear(3, 3)})
    fresh = load_matching(model, Pretrained("", {f"body.{name}": saved[name] for name in saved}, None), "key")
    assert fresh == ["more.weight", "more.bias"]
    assert_identical(model.body.state_dict(), vit.state_dict())


@pytest.mark.parametrize("optimizer", [["optimizer=adamw"], ["optimizer=timm", "optimizer.algorithm=nadamw"]])
def test_a_run_with_the_names_of_an_earlier_transformers_opens_and_resumes(tmp_path, vit, optimizer):
    from trainer.runs import checkpoint

    keys = ["model=transformers", f"model.name={tmp_path}/vit", "schedule=constant", "train.ema_decay=0.9"]
    keys += [*optimizer, "amp.level=O0", "resume=auto"]
    whole = ampclas("train", tmp_path / "whole", *keys, "train.max_steps=2")
    ampclas("train", tmp_path / "run", *keys, "train.max_steps=1")
    # The files that transformers saves keep the names that its models had in version 5.0.
    in_the_file = safetensors.torch.load_file(tmp_path / "vit" / "model.safetensors")
    old_names = {new: old for old, new in hugging_face.new_names(vit, in_the_file).items()}

    def old(text):
        return re.sub(r"[\w.]+", lambda name: old_names.get(name[0], name[0]), text)

    saved = checkpoint.load(str(tmp_path / "run"), "key", "last", checkpoint.SECTIONS)
    saved.state = json.loads(old(json.dumps(saved.state)))
    saved.tensors = {key: {old(name): part[name] for name in part} for key, part in saved.tensors.items()}
    assert saved.tensors["model"].keys() == in_the_file.keys()
    saved.save(saved.path)
    resumed = ampclas("train", tmp_path / "run", *keys, "train.max_steps=2")
    assert_identical(*(run.tensors("checkpoints/last.safetensors") for run in (resumed, whole)))


@pytest.mark.parametrize(
    ("kind", "settings", "steps"),
    [
        ("ViT", {}, [Resize()]),
        ("CLIP", {}, [CenterCrop(fraction=1.0, interpolation="bicubic")]),
        ("ConvNext", {"size": {"shortest_edge": 224}, "resample": 2}, [CenterCrop(fraction=0.875)]),
        ("DeiT", {"resample": 2}, [Resize(), CenterCrop(fraction=0.875)]),
    ],
)
def test_an_image_processors_crop_is_found(kind, settings, steps):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    assert image_processors.geometry(processor) == ((224, 224), tuple(steps))


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [
        (["model=transformers", "model.name=some/one"], "GatedRepo", "is gated: accept its terms"),
        (["model=timm", "model.name=hf-hub:some/one"], "RepoNotFound", "for a private or gated model"),
        (["model=timm", "model.name=test_resnet"], "GatedRepo", "is gated: accept its terms"),
    ],
)
def test_a_hub_that_denies_access_is_explained(tmp_path, model, code, cause):
    class Denies(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Denies) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        message = refusal("train", tmp_path / "run", *model, "model.pretrained=true")
        server.shutdown()
    assert cause in message and "HF_TOKEN" in message

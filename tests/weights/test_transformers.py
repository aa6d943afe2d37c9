"""`model=transformers`, on small models that are saved here."""

import json
import shutil

import pytest
import torch
from PIL import Image

from tests.support import ampclas, assert_identical, refusal
from trainer.config.model import TransformersModel
from trainer.models import hugging_face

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
    assert hugging_face.statistics(processor) == ((0, 0, 0), (1, 1, 1))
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

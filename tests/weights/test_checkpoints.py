"""Other trainers' checkpoints as `model.pretrained`."""

import argparse
import collections
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.utils.serialization
import torchvision
from omegaconf import OmegaConf
from timm.layers import resample_abs_pos_embed
from torch import nn

from tests.support import ampclas, assert_identical, refusal
from trainer.config.after_training import overridden
from trainer.models.auxiliary import note_further_heads
from trainer.models.pretrained import Pretrained, load_matching
from trainer.models.torch_files import read_tensors
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError


@pytest.fixture(autouse=True)
def everything_logged(caplog):
    caplog.set_level(logging.INFO, "trainer")


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno > logging.INFO]


def resnet(classes=10):
    return timm.create_model("test_resnet", num_classes=classes)


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def loaded(model, content, tmp_path, **options):
    torch.save(content, path := tmp_path / "model_best.pth.tar", **options)
    load_matching(model, Pretrained("the file", read_tensors(path, "key"), None), "key")
    return model.state_dict()


class Settings(dict):
    """As Lightning's AttributeDict. Reading a file must not make one."""

    made = 0

    def __new__(cls):
        cls.made += 1
        return super().__new__(cls)


EXTRAS = {"args": argparse.Namespace(lr=0.1), "metric": np.float64(0.9), "curve": np.ones(3)}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_timms_checkpoint_loads(tmp_path, zipped):
    weights = resnet().state_dict()
    content = {"state_dict": weights, "optimizer": {"state": {0: {"momentum": torch.ones(2)}}}, **EXTRAS}
    assert_identical(loaded(resnet(), content, tmp_path, _use_new_zipfile_serialization=zipped), weights)


def test_objects_beside_the_weights_are_never_made(tmp_path):
    weights, settings = resnet().state_dict(), Settings()
    settings.update(
        root=Path("data"), config=OmegaConf.create({"a": [1]}), counts=collections.defaultdict(int)
    )
    before = Settings.made
    assert_identical(loaded(resnet(), {"hyper_parameters": settings, "net": weights}, tmp_path), weights)
    assert Settings.made == before


def test_no_call_in_a_file_is_made(tmp_path):
    class Calls:
        def __init__(self, function):
            self.function = function

        def __reduce__(self):
            return self.function, (str(tmp_path / "ran"),)

    weights = resnet().state_dict()
    with pytest.raises(UserError, match=r"asks to call \w+\.mkdir"):
        loaded(resnet(), {"model": weights, "x": Calls(os.mkdir)}, tmp_path)
    assert_identical(loaded(resnet(), {"model": weights, "x": Calls(logging.FileHandler)}, tmp_path), weights)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_refused(tmp_path):
    torch.save(resnet().state_dict(), path := tmp_path / "a.pth")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match="damaged"):
        read_tensors(path, "key")


@pytest.mark.parametrize(
    ("wrap", "part"),
    [
        (
            lambda own, _: {"state_dict": under("model.", own) | {"criterion.weight": torch.ones(10)}},
            "state_dict.model.",
        ),
        (lambda own, _: {"run": {"weights": under("module.net._orig_mod.", own)}}, "run.weights.net."),
        (lambda own, other: {"state_dict_ema": other, "state_dict": own}, "state_dict."),
        (lambda own, other: under("teacher.", other) | under("student.", own), "student."),
        (lambda own, _: [{"epoch": 1}, own], "1."),
    ],
)
def test_the_weights_are_found_under_any_wrapper(tmp_path, caplog, wrap, part):
    weights = resnet().state_dict()
    assert_identical(loaded(resnet(), wrap(weights, resnet().state_dict()), tmp_path), weights)
    assert f"Took {part}* from" in caplog.text
    assert warnings_in(caplog) == []


def test_a_backbones_file_fills_a_model_that_wraps_one(tmp_path, caplog):
    backbone = resnet(0)
    model = nn.Sequential(collections.OrderedDict(body=resnet(0), out=nn.Linear(backbone.num_features, 3)))
    loaded(model, backbone.state_dict(), tmp_path)
    assert_identical(model.body.state_dict(), backbone.state_dict())
    assert warnings_in(caplog) == []


def test_one_block_that_fits_by_chance_is_not_taken(tmp_path):
    source = resnet()
    block = {"conv1": source.layer1[0].conv1, **{f"more{index}": nn.Linear(2, 2) for index in range(3)}}
    with pytest.raises(UserError, match="another architecture"):
        loaded(nn.ModuleDict(block), source.state_dict(), tmp_path)


def test_only_a_new_head_goes_without_a_warning(tmp_path, caplog):
    weights = resnet().state_dict()
    loaded(resnet(3), weights, tmp_path)
    assert warnings_in(caplog) == []
    del weights["layer1.0.conv1.weight"]
    loaded(resnet(3), weights, tmp_path)
    assert "layer1.0.conv1.weight" in warnings_in(caplog)[0]


@pytest.mark.parametrize(("old", "new"), [((32, 32), (64, 64)), ((64, 64), (32, 48)), ((32, 64), (64, 32))])
def test_position_embeddings_are_resampled_as_timm_does_it(old, new):
    source, model = (timm.create_model("test_vit", img_size=size) for size in (old, new))
    known = None if old[0] == old[1] else old
    assert load_matching(model, Pretrained("", source.state_dict(), None, known), "key", new) == []
    grids = [list(each.patch_embed.grid_size) for each in (model, source)]
    # timm takes two grids with as many patches for the same, so it is given a tensor without the token.
    cells = source.pos_embed[:, 1:].reshape(1, *grids[1], -1).permute(0, 3, 1, 2)
    cells = nn.functional.interpolate(cells, grids[0], mode="bicubic", antialias=True).flatten(2).mT
    expected = (
        torch.cat([source.pos_embed[:, :1], cells], 1)
        if known
        else resample_abs_pos_embed(source.pos_embed, *grids)
    )
    torch.testing.assert_close(model.pos_embed, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda side: torchvision.models.VisionTransformer(side, 8, 1, 1, 8, 8),
        lambda side: timm.create_model("deit_tiny_distilled_patch16_224", img_size=side, depth=1),
        lambda side: timm.create_model("pit_ti_224", img_size=side, depth=[1, 1, 1]),
        lambda side: timm.create_model(
            "swin_tiny_patch4_window7_224", img_size=side, embed_dim=24, depths=[1] * 4
        ),
    ],
    ids=["torchvision", "two tokens", "a 4-d table", "relative positions"],
)
def test_other_kinds_of_position_tables_are_resampled_too(make):
    source, model = make(64), make(96)
    tables = [
        name for name, value in model.state_dict().items() if value.shape != source.state_dict()[name].shape
    ]
    weights = source.state_dict() | {name: torch.full_like(source.state_dict()[name], 3) for name in tables}
    assert tables and load_matching(model, Pretrained("", weights, None), "key", (96, 96)) == []
    for name in tables:
        torch.testing.assert_close(model.state_dict()[name], torch.full_like(model.state_dict()[name], 3))


def test_a_table_that_does_not_follow_the_image_size_is_left_alone():
    source, model = (torchvision.models.VisionTransformer(224, 16, 1, 1, 8, 8) for _ in range(2))
    load_matching(model, Pretrained("", source.state_dict(), None, (256, 192)), "key", (192, 256))
    assert_identical(model.encoder.pos_embedding, source.encoder.pos_embedding)


def test_a_vits_run_is_evaluated_and_fine_tuned_at_another_size(tmp_path):
    model = ["model=timm", "model.name=test_vit", "train.max_steps=1"]
    run = ampclas("train", tmp_path / "run", *model, "data.image_size=32", "+model.args.img_size=32")
    expected = resample_abs_pos_embed(run.tensors()["pos_embed"], [4, 4])
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={run}", "data.image_size=64")
    assert scored.summary["val"]["samples"] == run.summary["val"]["samples"]
    saved = open_run(run.folder, "checkpoint")
    resized = saved.under(overridden(saved.config, data={"image_size": 64}))
    torch.testing.assert_close(resized.classifier(torch.device("cpu")).model.pos_embed, expected)
    larger = ["data.image_size=64", f"model.pretrained={run}", "optimizer.lr=0"]
    torch.testing.assert_close(
        ampclas("train", tmp_path / "64", *model, *larger).tensors()["pos_embed"], expected
    )


def test_a_size_that_cannot_be_resampled_is_refused_in_eval(tmp_path):
    model = ["model=timm", "model.name=gmlp_ti16_224", "train.max_steps=1"]
    run = ampclas("train", tmp_path / "run", *model, "data.image_size=32")
    message = refusal("eval", tmp_path / "eval", f"checkpoint={run}", "data.image_size=64")
    assert "was trained at [32, 32]" in message


def test_auxiliary_heads_are_named_and_the_look_changes_nothing(caplog):
    model = torchvision.models.googlenet(num_classes=3, init_weights=False)
    before, random = (
        {name: value.clone() for name, value in model.state_dict().items()},
        torch.get_rng_state(),
    )
    note_further_heads(model, (3, 32, 32), 3)
    assert "auxiliary heads are not trained" in warnings_in(caplog)[0]
    assert_identical((dict(model.state_dict()), torch.get_rng_state()), (before, random))
    caplog.clear()
    note_further_heads(
        timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, depth=1), (3, 224, 224), 3
    )
    assert caplog.text == ""
    model.aux_logits, model.aux1, model.aux2 = False, None, None
    note_further_heads(model, (3, 32, 32), 3)
    assert "without its auxiliary heads" in caplog.text


def split_off_head(weights, backbone, head):
    return {
        head + name.removeprefix("fc.") if name.startswith("fc.") else backbone + name: value
        for name, value in weights.items()
    }


@pytest.mark.parametrize(
    ("backbone", "head"),
    [("backbone.", "head.fc."), ("model.encoder.", "model.classifier."), ("", "fc.1."), ("net.0.", "out.")],
)
def test_a_head_is_found_beside_its_backbone(tmp_path, caplog, backbone, head):
    weights = resnet().state_dict()
    content = {
        "state_dict_ema": split_off_head(resnet().state_dict(), backbone, head),
        "state_dict": split_off_head(weights, backbone, head) | {"loss.weight": torch.ones(10)},
    }
    assert_identical(loaded(resnet(), content, tmp_path), weights)


def test_a_deeper_head_is_not_taken_and_its_file_is_not_scored_as_it_is():
    model = resnet()
    weights = split_off_head(resnet().state_dict(), "backbone.", "head.2.")
    found = Pretrained("", weights | {"head.0.weight": torch.eye(model.num_features)}, None)
    assert load_matching(model, found, "key") == ["fc.weight", "fc.bias"]
    with pytest.raises(UserError, match=r"head that does not fit this model's, at head\.2\.weight"):
        load_matching(model, found, "key", as_they_are=True)


def test_a_deeper_network_is_not_cut_short_for_scoring():
    deeper = Pretrained("", timm.create_model("test_resnet", layers=(2, 1, 1, 1)).state_dict(), None)
    with pytest.raises(UserError, match=r"layers that this model lacks, such as layer1\.1"):
        load_matching(resnet(1000), deeper, "key", as_they_are=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {name: weights[name] for name in weights if not name.startswith("layer")},
        lambda weights: {name.replace(".conv2.", ".second."): value for name, value in weights.items()},
    ],
    ids=["absent", "renamed"],
)
def test_a_backbone_that_largely_fails_to_load_is_refused(tmp_path, change):
    with pytest.raises(UserError, match="would stay random"):
        loaded(resnet(), change(resnet().state_dict()), tmp_path)


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda value: value.to(torch.int8), "is quantised: fc.weight is int8"),
        (lambda value: value.to(torch.float8_e4m3fn), "is quantised: fc.weight is float8"),
        (lambda value: torch.quantize_per_tensor(value, 0.1, 0, torch.qint8), "is quantised"),
        (lambda value: (torch.quantize_per_tensor(value, 0.1, 0, torch.qint8), None), "is quantised"),
        (lambda value: value.to("meta"), "no values for fc.weight"),
        (lambda value: value * torch.nan, "fc.weight of the file holds NaN"),
    ],
    ids=["int8", "float8", "qint8", "packed", "meta", "NaN"],
)
def test_tensors_without_the_weights_values_are_refused(tmp_path, change, cause):
    weights = resnet().state_dict()
    with pytest.raises(UserError, match=cause):
        loaded(resnet(), weights | {"fc.weight": change(weights["fc.weight"])}, tmp_path)


def test_zeroed_bytes_are_noticed_if_the_file_has_checksums(tmp_path):
    weights, path = {"weight": torch.ones(100, 100)}, tmp_path / "a.pth"
    torch.save(weights, path)
    content = path.read_bytes()
    path.write_bytes(content[:10_000] + bytes(1000) + content[11_000:])
    with pytest.raises(UserError, match="damaged: the checksum"):
        read_tensors(path, "key")
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(weights, path)
    assert_identical(read_tensors(path, "key"), weights)


def test_a_file_is_known_by_its_content_not_its_name(tmp_path):
    weights = {"weight": torch.randn(3, 3)}
    safetensors.torch.save_file(weights, tmp_path / "a.bin")
    torch.save(weights, tmp_path / "a.safetensors")
    for name in ("a.bin", "a.safetensors"):
        assert_identical(read_tensors(tmp_path / name, "key"), weights)
    (tmp_path / "b.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        read_tensors(tmp_path / "b.bin", "key")


def test_a_file_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    def denied(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "open", denied)  # A file's mode does not stop an administrator.
    with pytest.raises(UserError, match="no permission to read"):
        read_tensors(tmp_path / "a.safetensors", "key")

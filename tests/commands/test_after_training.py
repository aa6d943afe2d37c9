import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tests.support import Output, ampclas, refusal
from trainer.runs import checkpoint


@pytest.fixture(scope="module")
def run(tmp_path_factory, colours):
    overrides = ["data=folder", f"data.root={colours}", "data.image_size=16", "train.batch_size=8"]
    return ampclas("train", tmp_path_factory.mktemp("run"), *overrides, "train.epochs=5", "model.width=8")


def test_eval_repeats_the_runs_score_exactly(run, tmp_path, figures):
    best = ampclas("eval", tmp_path / "best", f"checkpoint={run}")
    last = ampclas("eval", tmp_path / "last", f"checkpoint={run}/checkpoints/last.safetensors")
    assert (best.summary["val"], last.summary["val"]) == (run.summary["val"], run.summary["last"]["raw"])
    with (best.folder / "per_class.csv").open() as file:
        assert list(csv.reader(file))[1:] == [[name, "2", *["1.0"] * 4] for name in ("blue", "green", "red")]
    assert Image.open(best.folder / "confusion_matrix.png").format == "PNG"


def test_eval_runs_at_any_precision(run, tmp_path):
    precisions = ["amp.level=O0", "amp.dtype=float16", "amp.dtype=bfloat16"]
    results = [ampclas("eval", tmp_path / p[-7:], f"checkpoint={run}", p).summary["val"] for p in precisions]
    assert len({result["loss"] for result in results}) == 3
    assert {result["top1"] for result in results} == {1}


def test_eval_on_other_data_keeps_the_checkpoints_classes(run, tmp_path, colours):
    shutil.copytree(colours / "val/red", tmp_path / "data/red")
    folder = ampclas("eval", tmp_path / "a", f"checkpoint={run}", f"data.root={tmp_path / 'data'}")
    assert (folder.summary["val"]["samples"], folder.summary["val"]["top1"]) == (2, 1)
    lists = ["data=list", f"data.root={colours}", "data.val_list=val_list.txt"]
    assert ampclas("eval", tmp_path / "b", f"checkpoint={run}", *lists).summary["val"] == run.summary["val"]
    (tmp_path / "data/red").rename(tmp_path / "data/rred")
    assert "Did you mean 'red'" in refusal(
        "eval", tmp_path / "c", f"checkpoint={run}", f"data.root={tmp_path / 'data'}"
    )


def test_infer_names_classes_and_survives_an_unreadable_file(run, tmp_path, colours):
    shutil.copytree(colours / "val", tmp_path / "in")
    (tmp_path / "in/broken.jpg").write_text("no image")
    message = refusal(
        "infer", tmp_path / "out", f"checkpoint={run}", f"input={tmp_path / 'in'}", "batch_size=4"
    )
    assert "broken.jpg" in message
    records = Output(tmp_path / "out").lines("predictions.jsonl")
    good = [record for record in records if "error" not in record]
    assert (len(records), len(good)) == (7, 6)
    for record in good:
        assert record["labels"][0] == Path(record["path"]).parent.name
        assert record["scores"] == sorted(record["scores"], reverse=True)
        assert sum(record["scores"]) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_an_exported_file_and_its_description_reproduce_infer(run, tmp_path, colours, kind):
    records = ampclas("infer", tmp_path, f"checkpoint={run}", f"input={colours / 'val'}").lines(
        "predictions.jsonl"
    )
    description = ampclas("export", tmp_path, f"checkpoint={run}", f"format={kind}").json("model.json")
    wanted = description["preprocessing"]
    assert [step["name"] for step in wanted["transforms"]] == ["resize"]
    steps = [transforms.Resize(wanted["size"]), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(wanted["mean"], wanted["std"])])
    images = torch.stack([prepare(Image.open(record["path"])) for record in records])
    if kind == "onnx":
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    else:
        logits = torch.export.load(tmp_path / "model.pt2").module()(images).detach()
    scores, order = logits.softmax(1).sort(descending=True)
    assert np.array(description["classes"])[order].tolist() == [record["labels"] for record in records]
    torch.testing.assert_close(scores, torch.tensor([record["scores"] for record in records]))


def test_a_file_that_disagrees_with_its_model_is_not_kept(tmp_path):
    target = "model._target_=tests.models.Noisy"
    noisy = ampclas(
        "train", tmp_path / "run", "model=custom", target, "train.max_steps=1", "model.trial=false"
    )
    assert "differs from the model" in refusal(
        "export", tmp_path / "out", f"checkpoint={noisy}", target, "format=pt2"
    )
    assert list((tmp_path / "out").iterdir()) == []


def test_a_checkpoints_factory_is_called_only_when_the_user_names_it(tmp_path):
    target = "model._target_=tests.models.Plain"
    run = ampclas(
        "train", tmp_path / "run", "model=custom", target, "+model.args.hidden=2", "train.max_steps=1"
    )
    assert f"add {target}" in refusal("eval", tmp_path / "out", f"checkpoint={run}")
    assert ampclas("eval", tmp_path / "out", f"checkpoint={run}", target).summary["val"] == run.summary["val"]


def test_files_that_are_no_usable_checkpoint_are_named(run, tmp_path, monkeypatch):
    whole = (run.folder / "checkpoints/best.safetensors").read_bytes()
    (tmp_path / "cut.safetensors").write_bytes(whole[:-100])
    assert "cut.safetensors is damaged" in refusal(
        "eval", tmp_path, f"checkpoint={tmp_path / 'cut.safetensors'}"
    )
    checkpoint.save_tensors(run.tensors(), tmp_path / "bare.safetensors")
    assert "bare weights" in refusal("eval", tmp_path, f"checkpoint={tmp_path / 'bare.safetensors'}")
    assert "holds a run" in refusal("eval", run.folder, f"checkpoint={run}")
    assert "amp.levl: unknown key" in refusal("eval", tmp_path, f"checkpoint={run}", "amp.levl=O0")
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    assert "Upgrade ampclas" in refusal("eval", tmp_path, f"checkpoint={run}")


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_a_run_folder_of_each_format_still_opens(tmp_path, version):
    kept = Path(__file__).parent / f"format_{version}"
    summary = json.loads((kept / "summary.json").read_text())
    named = "targets=[tests.own_parts.Tempered]"
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={kept}", "device=cpu", named).summary["val"]
    assert scored == pytest.approx(summary["val"], rel=1e-5)
    overrides = ["model.width=2", "train.ema_decay=0.9", f"train.max_steps={summary['steps'] + 1}"]
    if version == 3:
        overrides += ["loss=custom", "loss._target_=tests.own_parts.Tempered", "optimizer=lamb"]
        overrides += ["callbacks=[tests.own_parts.Recorder]"]
    run = ampclas("train", tmp_path / "run", f"resume={kept}", *overrides)
    resumed = run.tensors("checkpoints/last.safetensors")
    if version == 3:  # Lamb counts its steps in its groups.
        assert resumed["optimizer//groups.norm1.weight.step"] == summary["steps"] + 1
        assert run.lines("calls0.jsonl")[0]["lines"] == summary["steps"]
    else:
        assert resumed["optimizer/head.weight/step"] == summary["steps"] + 1
    assert resumed["ema/updates"] == summary["steps"] + 1


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_float16_onnx_graph_holds_the_policy(run, tmp_path, level):
    overrides = [f"amp.level={level}", "amp.fp32_modules=[conv2]", "amp.custom_black_list=[linear]"]
    description = ampclas("export", tmp_path, f"checkpoint={run}", *overrides).json("model.json")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    computed = [types[node.output[0]] for node in graph.node if node.op_type in ("Conv", "Gemm")]
    assert computed == [half, single, half, half, half, single]
    assert description["op_stats"]["conv2d"] == {"float16": 4, "bfloat16": 0, "float32": 1, "other": 0}
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_bfloat16_exports_as_pt2_only(run, tmp_path):
    assert "format=pt2" in refusal("export", tmp_path, f"checkpoint={run}", "amp.dtype=bfloat16")
    description = ampclas("export", tmp_path, f"checkpoint={run}", "amp.dtype=bfloat16", "format=pt2").json(
        "model.json"
    )
    assert description["op_stats"]["conv2d"]["bfloat16"] == 5


def test_a_loss_weighted_by_rarity_uses_each_splits_labels_and_eval_repeats_it(tmp_path, colours):
    overrides = ["data=list", f"data.root={colours}", "data.multilabel=true", "data.image_size=8", "loss=bce"]
    overrides += [
        "data.train_list=train_multi.txt",
        "data.val_list=val_multi.txt",
        "loss.weight_by_rarity=true",
    ]
    weighted = ampclas("train", tmp_path / "run", *overrides, "train.max_steps=1")
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={weighted}")
    plain = ampclas("train", tmp_path / "plain", *overrides[:-1], "train.max_steps=1")
    assert scored.summary["val"] == weighted.summary["val"]
    # Each weight is the exponential of 1/3, 1/2 or 2/3. Shares of one half would weigh every label alike.
    ratio = weighted.metrics("train")[0]["loss"] / plain.metrics("train")[0]["loss"]
    assert math.exp(1 / 3) < ratio < math.exp(2 / 3)
    assert ratio != pytest.approx(math.exp(0.5), rel=1e-3)

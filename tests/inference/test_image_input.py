"""`export input=image` and `opset`."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

import ampclas as api
from tests.support import ampclas, refusal
from trainer.config import transforms
from trainer.config.after_training import overridden
from trainer.data.transforms.pipeline import Pipeline, Preprocessing
from trainer.inference import image_input, standalone
from trainer.inference.description import describe
from trainer.runs.opening import open_run

SIZES = [(1, 1), (18, 14), (14, 18), (37, 23), (23, 38), (120, 90), (3, 700), (45, 45)]


def photos(channels=3):
    generator = np.random.default_rng(0)
    blots = (Image.fromarray(generator.integers(40, 215, (5, 5, 3), np.uint8)) for _ in SIZES)
    mode = "RGB" if channels == 3 else "L"
    return [each.resize(size).convert(mode) for each, size in zip(blots, SIZES, strict=True)]


def scores_of(folder, images):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return np.stack([session.run(["scores"], {"image": np.atleast_3d(each)})[0] for each in images])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("kind", [transforms.Resize, transforms.Letterbox, transforms.CenterCrop])
def test_the_graph_prepares_the_pixels_of_evaluation(colour_run, kind, interpolation):
    run, step = open_run(colour_run.folder, "checkpoint"), kind(interpolation=interpolation)
    given = [{"name": step.name, "interpolation": interpolation}]
    about = describe(run.under(overridden(run.config, data={"eval_transforms": given})))
    about |= {"activation": None, "classes": list(range(3 * 14 * 18))}
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("images", "logits")]
    graph = helper.make_graph([helper.make_node("Identity", ["images"], ["logits"])], "pixels", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    image_input.wrap(model, about)
    session, wanted = onnxruntime.InferenceSession(model.SerializeToString()), run.preprocessing
    pipeline = Pipeline([step], Preprocessing(3, (14, 18), wanted.mean, wanted.std))
    for photo in photos():
        normalised = session.run(None, {"image": np.asarray(photo)})[0].reshape(3, 14, 18).transpose(1, 2, 0)
        levels = np.round((normalised * wanted.std + wanted.mean) * 255)
        # Each of a filter's two passes rounds to 8 bits.
        np.testing.assert_allclose(
            levels, pipeline.transform(photo), atol=0 if interpolation == "nearest" else 2
        )


@pytest.mark.parametrize("shape", [(281, 117), (117, 281), (261, 208), (271, 216), (100, 61)], ids=str)
def test_the_axes_are_resized_in_pillows_order_so_that_nearly_every_pixel_is_the_same(shape):
    node, pixels = (
        image_input._Preprocessing(1),
        np.random.default_rng(0).integers(256, size=shape, dtype="B"),
    )
    node(
        "Identity", node.apply({"op": "resize", "size": [160, 160], "filter": "bilinear"}, "in"), output="out"
    )
    ends = [[helper.make_tensor_value_info(name, TensorProto.UINT8, None)] for name in ("in", "out")]
    graph = helper.make_graph(node.nodes, "resize", *ends, node.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"in": pixels[None, None]})[0]
    assert (
        found[0, 0] != Image.fromarray(pixels).resize((160, 160), Image.Resampling.BILINEAR)
    ).mean() < 0.02


@pytest.mark.parametrize("keys", [[], ["quantize=int8", "max_drop=1"], ["amp.level=O2", "opset=18"]], ids=str)
def test_the_file_gives_the_predictors_scores_for_any_size(tmp_path, colour_run, colours, keys):
    ampclas("export", tmp_path, f"checkpoint={colour_run}", "input=image", *keys)
    expected = api.load(colour_run.folder).scores(photos())
    np.testing.assert_allclose(scores_of(tmp_path, photos()), expected, atol=0.02)
    model = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in model.graph.node} == {""}
    assert json.loads({each.key: each.value for each in model.metadata_props}["classes"]) == [
        "blue",
        "green",
        "red",
    ]
    path = colours / "val/red/0.png"
    np.testing.assert_array_equal(
        standalone.Model(tmp_path).scores(path), scores_of(tmp_path, [Image.open(path)])[0]
    )


def test_a_grey_model_of_tags_has_its_thresholds_in_the_file(tmp_path, tagging_run):
    about = ampclas("export", tmp_path, f"checkpoint={tagging_run}", "input=image", "thresholds=true").json(
        "model.json"
    )
    np.testing.assert_allclose(
        scores_of(tmp_path, photos(1)), api.load(tagging_run.folder).scores(photos(1)), atol=0.02
    )
    metadata = {
        each.key: json.loads(each.value) for each in onnx.load(tmp_path / "model.onnx").metadata_props
    }
    assert (len(metadata["thresholds"]), metadata["multilabel"]) == (3, True)
    assert (metadata["thresholds"], about["image_input"]["checked_images"]) == (about["thresholds"], 6)


def test_a_file_that_disagrees_is_not_kept_even_without_the_data(tmp_path, monkeypatch, train, colours):
    root = shutil.copytree(colours, tmp_path / "data")
    run = train(
        "data=folder", f"data.root={root}", "data.image_size=16", "model.width=4", "train.batch_size=4"
    )
    shutil.rmtree(root)
    wrap = image_input.wrap

    def with_another_mean(model, about):
        wrap(model, about | {"preprocessing": about["preprocessing"] | {"mean": [0, 1, 0]}})

    assert ampclas("export", tmp_path / "out", f"checkpoint={run}", "input=image").json("model.json")[
        "image_input"
    ]
    before = (tmp_path / "out/model.onnx").read_bytes()
    monkeypatch.setattr(image_input, "wrap", with_another_mean)
    assert "differs from the predictor's" in refusal(
        "export", tmp_path / "out", f"checkpoint={run}", "input=image"
    )
    assert (tmp_path / "out/model.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("step", "named"),
    [
        ("{name:resize,interpolation:lanczos}", "resize with interpolation=lanczos"),
        ("{name:custom,_target_:torchvision.transforms.v2.Identity}", "torchvision.transforms.v2.Identity"),
    ],
)
def test_a_transform_without_an_operator_is_named(tmp_path, train_on_colours, step, named):
    run = train_on_colours("model.width=4", f"data.eval_transforms=[{step}]")
    assert f"the transform {named}." in refusal("export", tmp_path, f"checkpoint={run}", "input=image")


@pytest.mark.parametrize(
    ("keys", "opset", "ir_version"), [([], 12, 7), (["quantize=int8", "max_drop=1"], 13, 7), ([], 17, 8)]
)
def test_an_older_opset_comes_with_its_ir_version(tmp_path, colour_run, colours, keys, opset, ir_version):
    ampclas("export", tmp_path, f"checkpoint={colour_run}", f"opset={opset}", *keys)
    model, path = onnx.load(tmp_path / "model.onnx"), colours / "val/red/0.png"
    assert ([each.version for each in model.opset_import if not each.domain], model.ir_version) == (
        [opset],
        ir_version,
    )
    np.testing.assert_allclose(
        standalone.Model(tmp_path).scores(path), api.load(colour_run.folder).scores(path)[0], atol=0.02
    )


def test_what_needs_a_newer_opset_is_named(tmp_path, train_on_colours):
    run = f"checkpoint={train_on_colours('model=timm', 'model.name=test_vit')}"
    assert "LayerNormalization. The model needs opset 17" in refusal("export", tmp_path, run, "opset=16")
    assert "Resize, which came in opset 18" in refusal("export", tmp_path, run, "opset=17", "input=image")
    assert "it is for ONNX" in refusal("export", tmp_path, run, "opset=17", "format=pt2")
    assert not (tmp_path / "model.onnx").exists()

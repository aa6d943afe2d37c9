import shutil
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from onnx.numpy_helper import from_array, to_array
from torch import nn

import ampclas
from tests import support
from trainer.config.data import Digits
from trainer.inference.int8 import quantizing
from trainer.inference.int8.calibration import Statistics
from trainer.inference.int8.graph import Graph
from trainer.inference.int8.search import Search
from trainer.inference.sessions import latencies


class Fragile(nn.Module):
    """One channel of `block.wide` is so large that 8 bits leave nothing of the others."""

    def __init__(self, num_classes, in_chans, alone=False):
        super().__init__()
        self.stem = nn.Identity() if alone else nn.Conv2d(in_chans, 16, 3, padding=1)
        self.block = nn.ModuleDict({"wide": nn.Conv2d(in_chans if alone else 16, 11, 8)})
        self.head = nn.Identity() if alone else nn.Linear(10, num_classes)
        self.block.wide.bias.data[-1] = 1e5

    def forward(self, x):
        return self.head(self.block.wide(self.stem(x).relu()).flatten(1)[:, :10])


FRAGILE = "tests.inference.test_int8.Fragile"


def run_file(model, images, optimized=None):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(optimized or ""), 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, {"images": np.asarray(images)})[0]


def assert_standard_and_safe_without_vnni(model):
    """There, a pair of uint8 x int8 products is summed in 16 bits."""
    stored = {each.name: to_array(each) for each in model.graph.initializer}
    weights = [each for each in stored.values() if each.dtype == np.int8 and each.ndim > 1]
    assert 0 < 2 * 255 * max(np.abs(each.astype(int)).max() for each in weights) < 2**15
    zero_points = [stored[node.input[2]] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    assert {each.dtype.name for each in zero_points} == {"uint8"}
    assert {node.domain for node in model.graph.node} == {""}


def time_as(monkeypatch, fp32, int8):
    """The files are still run, but each is said to take these seconds, by what it holds."""

    def is_int8(path):
        return any(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node)

    def fixed(paths, images):
        assert len(latencies(paths, images)) == len(paths)
        return [int8 if is_int8(path) else fp32 for path in paths]

    monkeypatch.setattr(quantizing, "latencies", fixed)


def test_the_layer_that_int8_breaks_stays_in_float_and_the_report_is_true(
    train, tmp_path, capsys, monkeypatch
):
    time_as(monkeypatch, fp32=0.003, int8=0.002)
    run = train("model=custom", f"model._target_={FRAGILE}", "train.epochs=3", "optimizer.lr=0.01")
    keys = [f"checkpoint={run}", f"targets=[{FRAGILE}]", "quantize=int8", "max_drop=0.03"]
    report = support.ampclas("export", tmp_path, *keys).json("model.json")["quantization"]
    assert (report["float_layers"], report["int8_layers"]) == (["block.wide"], 2)
    printed = capsys.readouterr()
    assert "Left in float: block.wide" in printed.out
    assert "2 ms against 3 ms, 1.50x the speed" in printed.out
    assert "not faster" not in printed.err
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {".ampclas.json", "model.json", "model.onnx", "predict.py"}

    model, val = ampclas.load(run.folder, targets=[FRAGILE]), Digits().build().val
    answers = run_file(tmp_path / "model.onnx", torch.stack(list(map(model.preprocess, val.pixels)))).argmax(
        1
    )
    assert report["score"] == pytest.approx(np.mean(answers == val.labels.numpy()))
    assert report["agreement"] == pytest.approx(
        np.mean(answers == model.scores(val.pixels).argmax(1).numpy())
    )
    assert report["score"] + 0.03 >= report["score_fp32"] == run.summary["val"]["top1"] > 0.8
    assert report["bytes"] == (tmp_path / "model.onnx").stat().st_size
    assert [report[key] for key in ("latency_ms_fp32", "latency_ms", "speed_up")] == [3, 2, 1.5]
    assert_standard_and_safe_without_vnni(onnx.load(tmp_path / "model.onnx"))


def test_a_budget_that_cannot_be_held_leaves_the_folder_as_it_was(train, tmp_path):
    run = train("model=custom", f"model._target_={FRAGILE}", "model.args.alone=true", "train.epochs=3")
    (tmp_path / "model.onnx").write_text("an earlier one")
    message = support.refusal(
        "export", tmp_path, f"checkpoint={run}", f"targets=[{FRAGILE}]", "quantize=int8"
    )
    assert "max_drop=0.01 cannot be held" in message
    assert f"against {run.summary['val']['top1']:.4f} in fp32" in message
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier one"]


def test_moved_multi_label_data_is_judged_by_its_loss(tagging_run, colours, tmp_path, capsys, monkeypatch):
    time_as(monkeypatch, fp32=0.00102, int8=0.001)  # So small a lead is within the noise of a timing.
    shutil.copytree(colours, tmp_path / "moved")
    (tmp_path / "moved/train/red/0.png").write_text("no image")
    keys = [f"checkpoint={tagging_run}", "quantize=int8"]
    assert "add data.root=" in support.refusal("export", tmp_path, *keys, f"data.root={tmp_path / 'absent'}")
    exported = support.ampclas("export", tmp_path, *keys, f"data.root={tmp_path / 'moved'}")
    report, warnings = exported.json("model.json")["quantization"], capsys.readouterr().err
    assert report["score_fp32"] == pytest.approx(tagging_run.summary["val"]["loss"], rel=1e-5)
    assert report["score_fp32"] != report["score"] <= report["score_fp32"] + 0.01
    assert report["calibration_images"] == 23
    for expected in ("too small to show a drop of 0.01", "not faster", "red/0.png"):
        assert expected in warnings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("quantize=int8 format=pt2", "not as format=pt2"),
        ("quantize=int8 amp.level=O2", "Leave out the amp keys"),
        ("quantize=int8 data.image_size=8", "keeps the preprocessing"),
        ("format=timm", "this run's model is small_cnn"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(colour_run, tmp_path, keys, message):
    assert message in support.refusal("export", tmp_path, f"checkpoint={colour_run}", *keys.split())


def test_a_budget_without_quantize_is_said_to_be_idle(colour_run, tmp_path, capsys):
    support.refusal("export", tmp_path, f"checkpoint={colour_run}", "format=timm", "max_drop=0.02")
    assert "max_drop has no effect" in capsys.readouterr().out


IMAGES = np.random.default_rng(0).uniform(3, 4, (64, 16, 2, 2)).astype(np.float32)


def chain(folder, layers=3, op="Conv", change=lambda weights: None):
    """Layers l0, l1, ... of 16 channels. Most of a convolution's taps are padding."""
    generator, nodes, stored = np.random.default_rng(1), [], {}
    names = ["images", *(f"x{index}" for index in range(layers))]
    for index in range(layers):
        weight, bias = f"model.l{index}.weight", f"model.l{index}.bias"
        stored[weight] = generator.normal(0, 0.15, (16, 16, 3, 3) if op == "Conv" else (2, 16))
        stored[bias] = generator.normal(0, 0.1, 16)
        given, made = names[index : index + 2]
        if op == "Conv":
            nodes += [helper.make_node(op, [given, weight, bias], [made], made, pads=[1] * 4)]
        else:
            nodes += [helper.make_node(op, [given, weight], ["product"], "product")]
            nodes += [helper.make_node("Add", ["product", bias], [made], made)]
    change(stored)
    shapes = {"images": ["batch", *IMAGES.shape[1:]], names[-1]: ["batch", 16, 2, 2 if op == "Conv" else 16]}
    given, made = ([helper.make_tensor_value_info(name, 1, shape)] for name, shape in shapes.items())
    tensors = [from_array(value.astype(np.float32), name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "chain", given, made, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), folder / "m"
    )
    graph = Graph(folder / "m")
    statistics = Statistics(graph.model, graph.activations(), graph.layer_inputs())
    for image in IMAGES:
        statistics.add(image[None])
    return graph, statistics


def test_a_float_layer_between_int8_ones_also_runs_in_float(tmp_path):
    graph, statistics = chain(tmp_path)
    run_file(graph.quantized(["l0", "l2"], statistics.ranges(2)), IMAGES, tmp_path / "as_run.onnx")
    ops = [node.op_type for node in onnx.load(tmp_path / "as_run.onnx").graph.node]
    assert [op for op in ops if "Conv" in op] == ["QLinearConv", "Conv", "QLinearConv"]


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_corrected_biases_take_back_the_mean_error(tmp_path, op):
    graph, statistics = chain(tmp_path, 1, op)
    ranges, exact = statistics.ranges(6), run_file(graph.model, IMAGES)

    def mean_error():
        error = run_file(graph.quantized(["l0"], ranges), IMAGES) - exact
        return np.abs(error.mean((0, 2, 3) if op == "Conv" else (0, 1, 2))).mean()

    before = mean_error()
    graph.correct_biases(ranges, statistics.means())
    assert mean_error() < before / 5


def test_a_dead_channel_keeps_its_bias_far_from_the_end_of_int32(tmp_path):
    def kill(weights):
        weights["model.l0.weight"][0] *= 1e-9

    graph, statistics = chain(tmp_path, 1, change=kill)
    model = graph.quantized(["l0"], statistics.ranges(2))
    (bias,) = (
        each for each in map(to_array, model.graph.initializer) if each.dtype == np.int32 and each.any()
    )
    assert np.abs(bias.astype(int)).max() + 255 * 64 * 16 * 9 < 2**31


def test_calibration_clips_a_long_tail_in_constant_memory(tmp_path):
    graph, _ = chain(tmp_path, 1)
    statistics, sizes = Statistics(graph.model, ["images"], ["images"]), []
    images = np.random.default_rng(0).laplace(size=(2000, 1, 16, 2, 2)).astype(np.float32).clip(-1)
    tracemalloc.start()
    for part in (images[:100], images[100:]):
        for image in part:
            statistics.add(image)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < images.nbytes / 10
    np.testing.assert_allclose(statistics.means()["images"], images.mean(0), atol=1e-5)

    def error(low, high):
        step = (high - low) / 255
        return np.square(((images.clip(low, high) - low) / step).round() * step + low - images).mean()

    low, high = statistics.ranges(2)["images"]
    assert low == -1 and high <= statistics.ranges(6)["images"][1] <= images.max()
    assert error(low, high) < 1.1 * min(error(-1, top) for top in np.linspace(2, images.max(), 30))


def test_the_search_keeps_only_what_is_needed_and_then_grows_more_careful(tmp_path):
    def spoil(weights):
        for layer in (2, 5):  # A channel that is always zero, whose weights in the next layer set the scale.
            weights[f"model.l{layer - 1}.weight"][0] = weights[f"model.l{layer - 1}.bias"][0] = 0
            weights[f"model.l{layer}.weight"][:, 0] = 100

    graph, statistics = chain(tmp_path, 8, change=spoil)
    exact = run_file(graph.model, IMAGES)

    def holds(model, what):
        return (run_file(model, IMAGES) - exact).std() < 0.6 * exact.std(0).mean()

    first, *later = Search(graph, statistics, IMAGES[:8], False, holds).choices()
    assert first == {"l2", "l5"}
    assert later and all(fewer < more for fewer, more in zip([first, *later], later, strict=False))
    assert len(later[-1]) < 8

"""Puts a run's preprocessing before an ONNX network and its activation after it, in standard operators."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from trainer.runtime.errors import UserError

OPSET = 18  # the first whose Resize antialiases

Step = dict[str, Any]  # as model.json lists it

_IN_THE_METADATA = ("classes", "multilabel", "top_k", "threshold", "thresholds", "positive_class")
_OF_THE_PIXELS = ("channel_order", "decoding", "intensity_range")

# With these, Resize takes the same pixels with the same weights as Pillow.
_SMOOTH = {"antialias": 1, "exclude_outside": 1}
_FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear", **_SMOOTH},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **_SMOOTH},
}


def require_standard(steps: Sequence[Step], opset: int | None) -> None:
    if opset is not None and opset < OPSET:
        raise UserError(
            f"opset={opset}: input=image needs the antialiasing of Resize, which came in opset {OPSET}. "
            "Raise opset, or leave out input=image."
        )
    for step in steps:
        if step["op"] == "custom" or step.get("filter", "nearest") not in ("nearest", *_FILTERS):
            what = step.get("_target_") or f"{step['op']} with interpolation={step['filter']}"
            raise UserError(
                f"input=image: ONNX has no operator for the transform {what}. Export without input=image, "
                "and let predict.py prepare the images."
            )


class Builder:
    """Collects nodes. An argument is the name of a value, or numbers that become a constant."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def __call__(self, op: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        output = output or next(self._names)
        inputs = [each if isinstance(each, str) else self._constant(each) for each in arguments]
        self.nodes.append(helper.make_node(op, inputs, [output], f"{output}_{op}", **attributes))
        return output

    def _constant(self, numbers: Any) -> str:
        array = numbers if isinstance(numbers, np.ndarray) else np.array(numbers, np.int64)
        self.constants.append(numpy_helper.from_array(array, name := next(self._names)))
        return name


def _pillow_may_begin_with_the_rows() -> bool:
    """Recent releases do, where an image loses more than twice as many rows as columns."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 11), dtype=np.uint8))
    return tall.resize((8, 8)) != tall.resize((8, tall.height)).resize((8, 8))


class _Preprocessing(Builder):
    def __init__(self, channels: int) -> None:
        super().__init__("pixels")
        self.channels = channels

    def apply(self, step: Step, image: str) -> str:
        """`image` is uint8 as [1, channel, row, column]. Each size here is a pair of rows and columns."""
        size = self("Shape", image, start=2)
        if step["op"] == "resize":
            return self._resized(image, size, self._constant(step["size"]), step["filter"])
        if step["op"] == "limit_aspect_ratio":
            longest = self("Mul", self("ReduceMin", size), [step["most"]])
            return self._centre(image, size, self("Min", size, longest))
        if step["op"] == "center_crop":
            return self._centre(image, size, step["size"])
        if step["op"] == "resize_to_cover":
            scaled = self("Div", self("Mul", size, step["size"][::-1]), self("Gather", size, [1, 0]))
            return self._resized(image, size, self("Max", scaled, step["size"]), step["filter"])
        assert step["op"] == "letterbox"
        return self._letterboxed(image, size, step)

    def _resized(self, image: str, size: str, wanted: str, name: str) -> str:
        if name == "nearest":
            return self._nearest(image, size, wanted)
        # Pillow resizes one axis, rounds, and resizes the other. The order decides a fifth of the pixels.
        rows_first: Any = np.array(False)
        if _pillow_may_begin_with_the_rows():
            lost = self("Sub", size, wanted)
            least = self("Max", self("Mul", self("Gather", lost, [1]), [2]), [0])
            rows_first = self("Greater", self("Gather", lost, [0]), least)
        between = self("Where", self("Xor", rows_first, np.array([False, True])), wanted, size)
        for each in (between, wanted):
            sizes = self("Concat", [1, self.channels], each, axis=0)
            image = self("Resize", image, "", "", sizes, **_FILTERS[name])
        return image

    def _nearest(self, image: str, size: str, wanted: str) -> str:
        """Between two pixels, Resize and Pillow choose differently. This adds up places as Pillow does."""
        strides = self("Div", *(self("Cast", each, to=TensorProto.DOUBLE) for each in (size, wanted)))
        for axis in (0, 1):
            stride = self("Gather", strides, [axis])
            later = self("Expand", stride, self("Sub", self("Gather", wanted, [axis]), [1]))
            places = self("CumSum", self("Concat", self("Mul", stride, np.array(0.5)), later, axis=0), 0)
            image = self("Gather", image, self("Cast", places, to=TensorProto.INT64), axis=2 + axis)
        return image

    def _centre(self, image: str, size: str, wanted: Any) -> str:
        spare = self("Cast", self("Sub", size, wanted), to=TensorProto.FLOAT)
        start = self._rounded(self("Mul", spare, np.array(0.5, np.float32)))
        return self("Slice", image, start, self("Add", start, wanted), [2, 3])

    def _rounded(self, value: str) -> str:
        """A half goes to the even number, as in Python."""
        return self("Cast", self("Round", value), to=TensorProto.INT64)

    def _letterboxed(self, image: str, size: str, step: Step) -> str:
        exact = self("Cast", size, to=TensorProto.DOUBLE)
        factor = self("ReduceMax", self("Div", exact, np.array(step["size"], np.float64)))
        inner = self("Max", self._rounded(self("Div", exact, factor)), [1])
        spare = self("Sub", step["size"], inner)
        before = self("Div", spare, [2])
        pads = self("Concat", [0, 0], before, [0, 0], self("Sub", spare, before), axis=0)
        image = self._resized(image, size, inner, step["filter"])
        planes = (self("Slice", image, [each], [each + 1], [1]) for each in range(self.channels))
        fills = (np.array(level, np.uint8) for level in step["fill"])
        return self(
            "Concat",
            *(self("Pad", each, pads, fill) for each, fill in zip(planes, fills, strict=True)),
            axis=1,
        )


def _pool_in_place_of_means(model: onnx.ModelProto) -> None:
    """onnxruntime changes a map's layout twice for a mean over its places, and not for the equal pooling."""
    graph = model.graph
    tensors = {each.name: each for each in graph.initializer}
    tensors |= {each.output[0]: each.attribute[0].t for each in graph.node if each.op_type == "Constant"}
    types = {
        each.name: each.type.tensor_type for each in onnx.shape_inference.infer_shapes(model).graph.value_info
    }
    for node in graph.node:
        if node.op_type != "ReduceMean" or node.input[0] not in types or node.input[-1] not in tensors:
            continue
        kind, axes = types[node.input[0]], numpy_helper.to_array(tensors[node.input[-1]])
        keeps_dimensions = all(each.i for each in node.attribute if each.name == "keepdims")
        is_a_map = len(kind.shape.dim) == 4 and kind.elem_type == TensorProto.FLOAT
        if is_a_map and keeps_dimensions and sorted(axes % 4) == [2, 3]:
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))
    # onnxruntime would warn of axes that nothing reads.
    read = {name for node in graph.node for name in node.input}
    has_subgraphs = any(each.HasField("g") for node in graph.node for each in node.attribute)
    for unread in [each for each in graph.initializer if each.name not in read and not has_subgraphs]:
        graph.initializer.remove(unread)


def wrap(model: onnx.ModelProto, about: dict[str, Any]) -> None:
    """Changes a model from `images` to `logits` into one from `image` to `scores`. `about` is model.json."""
    _pool_in_place_of_means(model)
    wanted, graph = about["preprocessing"], model.graph
    node = _Preprocessing(wanted["channels"])
    image = node("Unsqueeze", node("Transpose", "image", perm=[2, 0, 1]), [0])
    for step in wanted["steps"]:
        image = node.apply(step, image)
    # The size is always the same here, and saying so lets a runtime plan the network's memory.
    image = node("Reshape", image, [1, wanted["channels"], *wanted["size"]])
    mean, std = (np.array(wanted[key], np.float32).reshape(-1, 1, 1) for key in ("mean", "std"))
    scaled = node("Div", node("Cast", image, to=TensorProto.FLOAT), np.array(255, np.float32))
    node("Div", node("Sub", scaled, mean), std, output="images")
    first = len(node.nodes)
    activation = {"softmax": "Softmax", "sigmoid": "Sigmoid", None: "Identity"}[about["activation"]]
    node(activation, node("Reshape", "logits", [-1]), output="scores")
    # Further outputs have a number for each image of a batch, and here there is just the one image.
    further = {each.name: each.type.tensor_type.elem_type for each in graph.output[1:]}
    for each in graph.node:
        for names in (each.input, each.output):
            names[:] = [f"{name}_of_the_batch" if name in further else name for name in names]
    for name in further:
        node("Squeeze", f"{name}_of_the_batch", [0], output=name)

    network = list(graph.node)
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend([*node.nodes[:first], *network, *node.nodes[first:]])
    graph.initializer.extend(node.constants)
    shape = ["height", "width", wanted["channels"]]
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))
    graph.output.append(helper.make_tensor_value_info("scores", TensorProto.FLOAT, [len(about["classes"])]))
    graph.output.extend(helper.make_tensor_value_info(name, kind, []) for name, kind in further.items())
    described = {key: about[key] for key in _IN_THE_METADATA} | {key: wanted[key] for key in _OF_THE_PIXELS}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})

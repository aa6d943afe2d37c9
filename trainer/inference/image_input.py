"""Puts a run's preprocessing before an ONNX network and its activation after it, in standard operators."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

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


class _Builder:
    """Collects nodes. An argument is the name of a value, or numbers that become a constant."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names = (f"pixels_{number}" for number in itertools.count())

    def __call__(self, op: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        output = output or next(self._names)
        inputs = [each if isinstance(each, str) else self._constant(each) for each in arguments]
        self.nodes.append(helper.make_node(op, inputs, [output], f"{output}_{op}", **attributes))
        return output

    def _constant(self, numbers: Any) -> str:
        array = numbers if isinstance(numbers, np.ndarray) else np.array(numbers, np.int64)
        self.constants.append(numpy_helper.from_array(array, name := next(self._names)))
        return name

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
        return self(
            "Resize", image, "", "", self("Concat", [1, self.channels], wanted, axis=0), **_FILTERS[name]
        )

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


def wrap(model: onnx.ModelProto, about: dict[str, Any]) -> None:
    """Changes a model from `images` to `logits` into one from `image` to `scores`. `about` is model.json."""
    wanted, graph = about["preprocessing"], model.graph
    node = _Builder(wanted["channels"])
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

    network = list(graph.node)
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend([*node.nodes[:first], *network, *node.nodes[first:]])
    graph.initializer.extend(node.constants)
    shape = ["height", "width", wanted["channels"]]
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))
    graph.output.append(helper.make_tensor_value_info("scores", TensorProto.FLOAT, [len(about["classes"])]))
    described = {key: about[key] for key in _IN_THE_METADATA} | {key: wanted[key] for key in _OF_THE_PIXELS}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})

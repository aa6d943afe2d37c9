"""Finds the layers of an fp32 ONNX graph, and has onnxruntime quantize any choice of them."""

import ast
import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from trainer.inference.int8 import biases
from trainer.inference.int8.calibration import Ranges

_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")
# Between two int8 layers these ops run in int8 too, which saves converting to float and back.
_BETWEEN = ("Relu", "Clip", "Add", "MaxPool", "Concat")
# These ops' int8 kernels can give floats, so the logits and a transformer's residuals are not rounded.
_GIVE_FLOATS = ("Gemm", "MatMul")
# onnxruntime moves a DequantizeLinear through these, or drops them.
_TRANSPARENT = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Pad", "Identity")


class Graph:
    """A layer is a convolution or a linear layer, under the name of its module."""

    def __init__(self, path: Path) -> None:
        self.model = onnx.shape_inference.infer_shapes(onnx.load(path))
        graph = self.model.graph
        self._weights = {each.name: list(each.dims) for each in graph.initializer}
        tensors = (*graph.input, *graph.value_info, *graph.output)
        self._types = {each.name: each.type.tensor_type for each in tensors}
        self.layers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.always_float: list[str] = []
        self._shifts: dict[str, np.ndarray] = {}
        varying = {"images"}
        for node in graph.node:
            if varying.intersection(node.input):
                varying.update(node.output)
            if node.op_type in _WITH_WEIGHTS and node.input[0] in varying and node.input[1] not in varying:
                rank = len(self._weights.get(node.input[1], ()))
                if (rank == 2 or (rank and node.op_type == "Conv")) and self._is_float(node.input[0]):
                    self.layers[_module_of(node)].append(node)
                else:
                    self.always_float.append(_module_of(node))
        for node in graph.node:
            del node.metadata_props[:]  # Stack traces, which can outweigh a small model's weights.

    def costs(self) -> dict[str, float]:
        """Each layer's cost in float: the mean of its shares of the multiplications and of the weights."""
        amounts = np.array([np.sum(list(map(self._amounts, nodes)), 0) for nodes in self.layers.values()])
        return dict(zip(self.layers, (amounts / amounts.sum(0)).mean(1).tolist(), strict=True))

    def _amounts(self, node: onnx.NodeProto) -> tuple[int, int]:
        shape = [dim.dim_value or 1 for dim in self._types[node.output[0]].shape.dim]
        weights = math.prod(self._weights[node.input[1]])
        return weights * math.prod(shape[2:] if node.op_type == "Conv" else shape[:-1]), weights

    def _is_float(self, tensor: str) -> bool:
        return tensor in self._types and self._types[tensor].elem_type == onnx.TensorProto.FLOAT

    def activations(self) -> list[str]:
        """The tensors that some choice of layers would quantize."""
        nodes = self._nodes(self.layers)
        tensors = (name for node in nodes for name in (*node.input, *node.output))
        return [name for name in dict.fromkeys(tensors) if name not in self._weights and self._is_float(name)]

    def layer_inputs(self) -> list[str]:
        return [node.input[0] for nodes in self.layers.values() for node in nodes]

    def correct_biases(self, ranges: Ranges, means: dict[str, np.ndarray]) -> None:
        """From now on, a layer in int8 has a bias that makes up for the rounding of its weights."""
        nodes = (node for nodes in self.layers.values() for node in nodes)
        self._shifts = biases.mean_shifts(self.model, self.quantized(self.layers, ranges), nodes, means)

    def _nodes(self, layers: Collection[str]) -> list[onnx.NodeProto]:
        chosen = {node.name for layer in layers for node in self.layers[layer]}
        in_int8: set[str] = set()
        nodes = []
        for node in self.model.graph.node:
            operands = node.input[:1] if node.op_type == "Clip" else node.input
            if node.name in chosen or (node.op_type in _BETWEEN and in_int8.issuperset(operands)):
                nodes.append(node)
                if node.op_type not in _GIVE_FLOATS:
                    in_int8.update(node.output)
        return nodes

    def quantized(self, layers: Collection[str], ranges: Ranges) -> onnx.ModelProto:
        """A QDQ graph with these layers in int8."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        nodes = self._nodes(layers)
        names = [node.name for node in nodes]
        biases.subtract(model.graph, {name: self._shifts[name] for name in names if name in self._shifts})
        limits = {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in ranges.items()}
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            # Without VNNI, x86 adds two products in 16 bits. 2 * 255 * 64 fits there, and 127 would not.
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, limits),
            nodes_to_quantize=names,
            nodes_to_exclude=[],
            op_types_to_quantize=list({node.op_type for node in nodes}),
            extra_options={
                "OpTypesToExcludeOutputQuantization": _GIVE_FLOATS,
                # The scale of a dead channel would be so small that its bias overflowed the int32 sum.
                "MinimumRealRange": 1e-4,
            },
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        _shield_float_layers(quantizer.model.graph(), set(names))
        return quantizer.model.model


def _shield_float_layers(graph: onnx.GraphProto, quantized: set[str]) -> None:
    """On loading, onnxruntime quantizes a float layer between two int8 ones, with one scale and all 8 bits.

    A Sum of one term changes no value, and hides that pattern.
    """
    dequantized, exposed = set(), []
    for index, node in enumerate(graph.node):
        follows = bool(node.input) and node.input[0] in dequantized
        if node.op_type == "DequantizeLinear" or (follows and node.op_type in _TRANSPARENT):
            dequantized.update(node.output)
        elif follows and node.op_type in (*_WITH_WEIGHTS, "ConvTranspose") and node.name not in quantized:
            exposed.append(index)
    for index in reversed(exposed):
        node = graph.node[index]
        name = f"{node.name}_float_input"
        shield = onnx.helper.make_node("Sum", [node.input[0]], [name], name)
        node.input[0] = name
        graph.node.insert(index, shield)


def _module_of(node: onnx.NodeProto) -> str:
    """A node's module, by its weight's name if possible: a convolution takes a folded norm's scope."""
    if node.input[1].endswith(".weight"):
        return node.input[1].removesuffix(".weight").removeprefix("model.")
    scopes = [
        ast.literal_eval(each.value) for each in node.metadata_props if each.key.endswith("name_scopes")
    ]
    return scopes[0][-2].removeprefix("model.") if scopes and len(scopes[0]) > 1 else node.name

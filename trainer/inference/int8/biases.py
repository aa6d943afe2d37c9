"""Rounded weights shift the mean of a layer's output. The layer's bias can undo that, at no cost.

This is the bias correction of Nagel et al., "Data-Free Quantization", 2019, with measured inputs.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array, to_array

from trainer.inference.sessions import open_session


def mean_shifts(
    exact: onnx.ModelProto,
    quantized: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    means: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """For each node's name, by how much each output channel is too high. `means` holds the mean inputs."""
    stored = {each.name: each for model in (exact, quantized) for each in model.graph.initializer}
    weight_of = {node.name: node.input[1] for node in quantized.graph.node if len(node.input) > 1}
    producers = {node.output[0]: node for node in quantized.graph.node}
    shifts = {}
    for node in nodes:
        dequantize = producers[weight_of[node.name]]
        levels, scale = (to_array(stored[name]) for name in dequantize.input[:2])
        axis = next((each.i for each in dequantize.attribute if each.name == "axis"), 1)
        error = (levels.swapaxes(axis, -1) * scale).swapaxes(axis, -1) - to_array(stored[node.input[1]])
        # The layer is linear, so the mean input gives the mean error, with its padding and groups.
        output = _run_alone(node, means[node.input[0]], error, exact)
        channels = np.moveaxis(output, 1, -1) if node.op_type == "Conv" else output
        shifts[node.name] = channels.reshape(-1, channels.shape[-1]).mean(0)
    return shifts


def _run_alone(
    node: onnx.NodeProto, input: np.ndarray, weight: np.ndarray, model: onnx.ModelProto
) -> np.ndarray:
    alone = helper.make_node(node.op_type, ["input", "weight"], ["output"])
    alone.attribute.extend(node.attribute)
    given = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in alone.input]
    graph = helper.make_graph([alone], "alone", given, [onnx.ValueInfoProto(name="output")])
    single = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return open_session(single.SerializeToString()).run(None, {"input": input, "weight": weight})[0]


def subtract(graph: onnx.GraphProto, shifts: Mapping[str, np.ndarray]) -> None:
    """Subtract each node's shift from a copy of its bias, since the exporter shares equal tensors."""
    stored = {each.name: each for each in graph.initializer}
    for node in [node for node in graph.node if node.name in shifts]:
        holder, place = node, 2
        if node.op_type == "MatMul":  # Its bias is in the Add that follows.
            readers = [each for each in graph.node if node.output[0] in each.input]
            if [each.op_type for each in readers] != ["Add"]:
                continue
            holder, place = readers[0], int(readers[0].input[0] == node.output[0])
        old = holder.input[place] if place < len(holder.input) else ""
        if (old and old not in stored) or any(each.name == "beta" and each.f != 1 for each in node.attribute):
            continue
        bias = (to_array(stored[old]) if old else 0) - shifts[node.name]
        graph.initializer.append(new := from_array(bias, f"{node.name}_bias"))
        stored[new.name] = new
        holder.input[place : place + 1] = [new.name]

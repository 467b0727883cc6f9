"""Cross-layer equalization: an exact graph rewrite that reduces the error of per-tensor INT8 quantization.

All channels of a quantized tensor share one scale. A channel can be multiplied by any positive gain in the convolutions
that produce it and divided by that gain in those that consume it, because ReLU, pooling, resizing and addition commute
with the gain. This module uses that property to amplify the channels that have a small range.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from calib.graph import OnnxGraph
from calib.ranges import collect_statistics
from runtime.common.types import Frame

_SCALE_EQUIVARIANT_OPS = ("Relu", "MaxPool", "Resize", "Add")

# Larger values would move the range imbalance into the weights, which have only seven bits on a CPU.
GAIN_EXPONENT = 0.25
MAX_GAIN = 4


def equalise_channels(model: bytes, frames: Sequence[Frame]) -> bytes:
    """Return the serialized graph `model` with its channel ranges equalized, as measured on `frames`."""
    graph = OnnxGraph(model)
    statistics = collect_statistics(model, frames)
    groups = {tuple(sorted(group)) for group in graph.find_connected_tensors(*_SCALE_EQUIVARIANT_OPS).values()}
    for group in sorted(groups):
        producers = [node for tensor in group if (node := graph.producer[tensor]).op_type not in _SCALE_EQUIVARIANT_OPS]
        consumers = [
            node for tensor in group for node in graph.consumers[tensor] if node.op_type not in _SCALE_EQUIVARIANT_OPS
        ]
        measured_peaks = [
            statistics[tensor].channel_peaks
            for tensor in group
            if tensor in statistics and graph.get_op_type(tensor) != "Conv"
        ]
        if not measured_peaks or _has_constant_summand(graph, group):
            continue
        if not all(map(_is_ungrouped_convolution, producers + consumers)):
            continue
        peaks = np.max(measured_peaks, 0) + 1e-9
        gains = ((peaks.max() / peaks) ** GAIN_EXPONENT).clip(1, MAX_GAIN).astype(np.float32)
        for node in producers:
            _scale_constant_input(graph, node, 1, gains[:, None, None, None])
            _scale_constant_input(graph, node, 2, gains)
        for node in consumers:
            _scale_constant_input(graph, node, 1, 1 / gains[:, None, None])
    return graph.to_bytes()


def _has_constant_summand(graph: OnnxGraph, tensors: Sequence[str]) -> bool:
    additions = [graph.producer[tensor] for tensor in tensors if graph.get_op_type(tensor) == "Add"]
    return any(name in graph.constants for node in additions for name in node.input)


def _is_ungrouped_convolution(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and all(attribute.i == 1 for attribute in node.attribute if attribute.name == "group")


def _scale_constant_input(graph: OnnxGraph, node: onnx.NodeProto, index: int, factors: np.ndarray) -> None:
    """Multiply input `index` of `node` by `factors`, if the node has that input.

    The product is stored under a new name, because nodes share constants that are equal.
    """
    if index < len(node.input):
        scaled = graph.constants[node.input[index]] * factors
        node.input[index] = graph.set_constant(f"{node.output[0]}/{index}", scaled)

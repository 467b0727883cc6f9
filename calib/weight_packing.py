"""Lossless storage of weight matrices as INT8, which makes a model file four times smaller.

This applies to weights that training has already rounded to 8-bit levels. A DequantizeLinear node restores them, so
the graph's outputs do not change.
"""

import numpy as np
from onnx.helper import make_node

from calib.graph import OnnxGraph

_ROUNDING_TOLERANCE_LEVELS = 1e-3


def pack_weights(model: bytes) -> bytes:
    """Return `model` with each weight matrix stored as INT8, if it lies on 255 levels for each output channel."""
    graph = OnnxGraph(model)
    products = [graph.producer[tensor] for tensor in graph.find_outputs("MatMul", "Gemm")]
    for name in dict.fromkeys(node.input[1] for node in products if node.input[1] in graph.constants):
        scale = np.abs(graph.constants[name]).max(0).clip(1e-12) / np.float32(127)
        levels = graph.constants[name] / scale
        if np.abs(levels - levels.round()).max() < _ROUNDING_TOLERANCE_LEVELS:
            del graph.constants[name]
            levels_name = graph.set_constant(f"{name}/levels", levels.round().astype(np.int8))
            scale_name = graph.set_constant(f"{name}/step", scale)
            graph.nodes.insert(0, make_node("DequantizeLinear", [levels_name, scale_name], [name], name, axis=1))
    return graph.to_bytes()


def unpack_weights(model: bytes) -> bytes:
    """Return `model` with its packed weights restored to float constants, which TensorRT requires."""
    graph = OnnxGraph(model)
    packed_names = [name.removesuffix("/levels") for name in graph.constants if name.endswith("/levels")]
    for name in packed_names:
        graph.set_constant(name, graph.constants[f"{name}/levels"] * graph.constants[f"{name}/step"])
    graph.nodes = [node for node in graph.nodes if node.output[0] not in graph.constants]
    return graph.to_bytes()

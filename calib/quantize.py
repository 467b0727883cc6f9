"""Construction of reduced-precision graphs: FP16 and INT8 for TensorRT, and INT8 for ONNX Runtime on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto
from onnx.helper import make_node

from calib import qdq_placement, stem
from calib.fp16 import convert_to_fp16, find_fp16_tensors
from calib.graph import OnnxGraph
from calib.weight_packing import unpack_weights
from runtime.backends.model_file import Int8Calibration

CPU_WEIGHT_BITS = 7
"""x86 CPUs without VNNI add two products in 16 bits, which can overflow with 8-bit weights but not with 7-bit ones."""
SEVEN_BIT_WEIGHTS = CPU_WEIGHT_BITS <= 7

_SIGNED_GREY_LEVEL = 128
_UNSIGNED_GREY_LEVEL = 114


def build_fp32_graph(model: Path) -> bytes:
    """Return the graph of the model file `model`, with float weights."""
    return unpack_weights(model.read_bytes())


def build_fp16_graph(model: Path) -> bytes:
    """Return the graph of the model file `model` in FP16, except for its head and layer normalizations."""
    graph = OnnxGraph(build_fp32_graph(model))
    convert_to_fp16(graph, find_fp16_tensors(graph))
    return graph.to_bytes()


def build_tensorrt_int8_graph(model: Path, calibration: Int8Calibration) -> bytes:
    """Return the graph of `model` with signed, symmetric INT8 quantization.

    The nodes between the last quantized convolution and the head run in FP16.
    """
    graph = OnnxGraph(model)
    placement = qdq_placement.plan_tensorrt_placement(graph)
    int8_tensors = graph.find_ancestors(map(graph.get_activation_output, placement.convolutions))
    fp16_tensors = find_fp16_tensors(graph) - int8_tensors
    _insert_qdq_nodes(graph, placement, calibration, signed=True)
    convert_to_fp16(graph, fp16_tensors)
    return graph.to_bytes()


def build_cpu_int8_graph(model: Path, calibration: Int8Calibration) -> bytes:
    """Return the graph of `model` with unsigned, asymmetric INT8 activations.

    ONNX Runtime's CPU kernels require this format, which also has one more bit of resolution after a ReLU.
    """
    graph = OnnxGraph(model)
    _insert_qdq_nodes(graph, qdq_placement.plan_cpu_placement(graph), calibration, signed=False)
    return graph.to_bytes()


def _insert_qdq_nodes(
    graph: OnnxGraph, placement: qdq_placement.QdqPlacement, calibration: Int8Calibration, signed: bool
) -> None:
    """Quantize the weights and activations that `placement` lists, using the ranges in `calibration`."""
    ranges = qdq_placement.trim_summand_ranges(graph, qdq_placement.unify_ranges(graph, calibration.ranges))
    parameters = {tensor: _compute_scale_and_zero_point(*bounds, signed) for tensor, bounds in ranges.items()}
    means = {tensor: np.array(values) for tensor, values in calibration.means.items()}
    if centred_input := stem.find_centred_input(graph):
        grey_level = _SIGNED_GREY_LEVEL if signed else _UNSIGNED_GREY_LEVEL
        zero_point = np.array(0, np.int8) if signed else np.array(grey_level, np.uint8)
        parameters[centred_input] = np.array(1, np.float32), zero_point
        means[centred_input] += stem.centre_on_grey_level(graph, centred_input, grey_level)
        if not signed:
            pixels_per_block = stem.apply_space_to_depth(graph, centred_input)
            means[centred_input] = np.tile(means[centred_input], pixels_per_block)

    nodes: list[NodeProto] = []
    quantized_tensors: set[str] = set()
    for node in graph.nodes:
        if node.output[0] in placement.convolutions:
            nodes += _quantize_weights(graph, node, means[node.input[0]], store_as_float=signed)
        for index, tensor in enumerate(node.input):
            if (node.output[0], tensor) in placement.inputs:
                if tensor not in quantized_tensors:
                    quantized_tensors.add(tensor)
                    nodes += _create_qdq_pair(graph, tensor, *parameters[tensor])
                node.input[index] = f"{tensor}/dq"
        nodes.append(node)
    graph.nodes = nodes


def _compute_scale_and_zero_point(low: float, high: float, signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8-bit quantization parameters that cover the range from `low` to `high`."""
    if signed:
        return np.array(max(-low, high, 1e-6) / 127, np.float32), np.array(0, np.int8)
    scale = max(high - low, 1e-6) / 255
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _create_qdq_pair(
    graph: OnnxGraph, tensor: str, scale: np.ndarray, zero_point: np.ndarray, **attributes: Any
) -> list[NodeProto]:
    """Return the QuantizeLinear and DequantizeLinear nodes for `tensor`, and add their parameters to `graph`."""
    parameters = graph.set_constant(f"{tensor}/scale", scale), graph.set_constant(f"{tensor}/zero", zero_point)
    return [
        make_node("QuantizeLinear", [tensor, *parameters], [f"{tensor}/q"], f"{tensor}/q", **attributes),
        make_node("DequantizeLinear", [f"{tensor}/q", *parameters], [f"{tensor}/dq"], f"{tensor}/dq", **attributes),
    ]


def _quantize_weights(
    graph: OnnxGraph, convolution: NodeProto, input_means: np.ndarray, store_as_float: bool
) -> list[NodeProto]:
    """Quantize the weights of `convolution` per output channel, and return the nodes to insert before it.

    The bias is corrected for the mean rounding error, using the per-channel `input_means`. TensorRT requires float
    weights followed by a Q/DQ pair (`store_as_float`), and ONNX Runtime requires integers followed by a DQ node.
    """
    name = convolution.output[0]
    weights = graph.constants[convolution.input[1]]
    max_level = 127 if store_as_float else 2 ** (CPU_WEIGHT_BITS - 1)
    scale = (np.abs(weights).max((1, 2, 3)).clip(1e-7) / max_level).astype(np.float32)
    levels = _round_kernels(weights / scale[:, None, None, None]).clip(-max_level, max_level)
    rounded_weights = levels * scale[:, None, None, None]

    kernel_errors = (rounded_weights - weights).sum((2, 3))
    group_means = input_means.reshape(-1, weights.shape[1])
    mean_output_errors = (kernel_errors * group_means.repeat(len(weights) // len(group_means), 0)).sum(1)
    bias = graph.constants[convolution.input[2]] if len(convolution.input) > 2 else 0
    corrected_bias = (bias - mean_output_errors).astype(np.float32)

    quantize_node, dequantize_node = _create_qdq_pair(
        graph, f"{name}/weights", scale, np.zeros(len(scale), np.int8), axis=0
    )
    if store_as_float:
        graph.set_constant(f"{name}/weights", rounded_weights.astype(np.float32))
    else:
        graph.set_constant(f"{name}/weights/q", levels.astype(np.int8))
    convolution.input[1:] = [f"{name}/weights/dq", graph.set_constant(f"{name}/bias", corrected_bias)]
    return [quantize_node, dequantize_node] if store_as_float else [dequantize_node]


def _round_kernels(weights: np.ndarray) -> np.ndarray:
    """Round `weights` to integers with the largest remainder method, which preserves each spatial kernel's sum.

    Neighbouring inputs are correlated, so the error in a kernel's sum dominates the error in its output.
    """
    kernels = weights.reshape(*weights.shape[:2], -1)
    rounded_down = np.floor(kernels)
    remainders = kernels - rounded_down
    remainder_ranks = (-remainders).argsort(2).argsort(2)
    round_up_counts = np.rint(remainders.sum(2, keepdims=True))
    return (rounded_down + (remainder_ranks < round_up_counts)).reshape(weights.shape)

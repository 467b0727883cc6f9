"""Small ONNX graphs for backend tests."""

import numpy as np
import pytest

from runtime.backends.model_file import INPUT_NAME, OUTPUT_NAME, ModelInfo


def build_graph(signature, body, **constants):
    """Serialize a graph from ONNX's text syntax, with `constants` as its initializers."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> test {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model.SerializeToString()


def build_matmul_graph(weights):
    """Build a graph that multiplies its input by the int8 `weights`, stored in `calib.weight_packing`'s format."""
    row_count, column_count = weights.shape
    return build_graph(
        f"(float[N, {row_count}] {INPUT_NAME}) => (float[N, {column_count}] {OUTPUT_NAME})",
        f"matrix = DequantizeLinear <axis = 1> (weights, scale) {OUTPUT_NAME} = MatMul({INPUT_NAME}, matrix)",
        weights=weights,
        scale=np.ones(column_count, np.float32),
    )


def write_failing_model(path):
    """Write a model file that loads, and whose Reshape node fails on every frame."""
    graph = build_graph(
        f"(uint8[H, W, 3] {INPUT_NAME}) => (float[1, 1] {OUTPUT_NAME})",
        f"pixels = Cast <to = 1> ({INPUT_NAME}) {OUTPUT_NAME} = Reshape(pixels, shape)",
        shape=np.array([1, 1], np.int64),
    )
    from calib.model_file import write_model  # This imports onnx, which `build_graph` has checked for.

    write_model(path, graph, ModelInfo(preset="edge", folded=True, stride=8, multiple=32))
    return path

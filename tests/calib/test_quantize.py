import numpy as np
import onnx
import pytest

from calib import qdq_placement, quantize
from calib.graph import OnnxGraph
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.images import list_images, read_image


@pytest.fixture(scope="module")
def graphs_by_name():
    calibration = ModelFile.load().info.calibration
    return {
        "fp16": quantize.build_fp16_graph(SHIPPED_MODEL),
        "int8": quantize.build_tensorrt_int8_graph(SHIPPED_MODEL, calibration),
        "cpu": quantize.build_cpu_int8_graph(SHIPPED_MODEL, calibration),
    }


def infer_tensor_types(graph):
    inferred = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), strict_mode=True).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*inferred.value_info, *inferred.output)}


@pytest.mark.parametrize("name", ["fp16", "int8", "cpu"])
def test_graph_is_valid_opset_17_with_fp32_head(graphs_by_name, name):
    model = onnx.load_from_string(graphs_by_name[name])
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
    [softplus] = OnnxGraph(graphs_by_name[name]).find_outputs("Softplus")
    assert infer_tensor_types(graphs_by_name[name])[softplus] == onnx.TensorProto.FLOAT


def test_fp16_graph_has_fp16_convolutions_and_products(graphs_by_name):
    types = infer_tensor_types(graphs_by_name["fp16"])
    assert {types[name] for name in OnnxGraph(graphs_by_name["fp16"]).find_outputs("Conv", "MatMul")} == {
        onnx.TensorProto.FLOAT16
    }


def test_tensorrt_int8_graph_has_fusable_qdq_placement(graphs_by_name):
    graph = OnnxGraph(graphs_by_name["int8"])
    for node in graph.nodes:
        input_op_types = [graph.get_op_type(name) for name in node.input]
        if node.op_type == "Conv":
            assert input_op_types == ["DequantizeLinear", "DequantizeLinear", ""]
            assert graph.constants[graph.producer[node.input[1]].input[1]].ndim == 1
        if node.op_type == "QuantizeLinear":
            zero_point = graph.constants[node.input[2]]
            assert (zero_point.dtype, zero_point.any()) == (np.int8, False)
        if node.op_type == "Add" and "encoder" in node.name:
            assert sorted(input_op_types) == ["Conv", "DequantizeLinear"]
        if node.op_type in ("MatMul", "Softmax", "Softplus"):
            assert "DequantizeLinear" not in input_op_types


@pytest.mark.data
@pytest.mark.parametrize("part", "AB")
@pytest.mark.parametrize("name", ["int8", "cpu"])
def test_int8_drift_is_below_one_percent_on_shanghaitech(graphs_by_name, data_root, part, name):
    images = list_images(data_root / f"ShanghaiTech/part_{part}_final/test_data/images")[::20]
    backends = OnnxRuntimeBackend(SHIPPED_MODEL), OnnxRuntimeBackend(graphs_by_name[name], optimise=name == "cpu")
    fp32_counts, int8_counts = np.array(
        [[backend.predict_count(read_image(path)) for path in images] for backend in backends]
    )
    assert np.abs(int8_counts - fp32_counts).sum() < 0.01 * fp32_counts.sum()


def test_summand_range_excludes_values_that_relu_zeroes():
    graph, ranges = OnnxGraph(SHIPPED_MODEL), ModelFile.load().info.calibration.ranges
    trimmed = qdq_placement.trim_summand_ranges(graph, ranges)
    narrowed = [tensor for tensor in ranges if trimmed[tensor] != ranges[tensor]]
    assert narrowed
    for tensor in narrowed:
        (addition,) = graph.consumers[tensor]
        (other_summand,) = set(addition.input) - {tensor}
        assert graph.get_op_type(graph.get_activation_output(addition.output[0])) == "Relu"
        assert trimmed[tensor] == (-ranges[other_summand][1], ranges[tensor][1])

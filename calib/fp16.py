"""Conversion of a graph's tensor types to FP16, which is the only way to request FP16 from TensorRT 11."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, shape_inference
from onnx.helper import make_node

from calib.graph import OnnxGraph

# Only the first input of these operators is data. The others are shapes, indices or scale factors.
_SINGLE_DATA_INPUT_OPS = ("Resize", "Gather", "Reshape", "Slice", "Expand", "Split", "Squeeze", "Unsqueeze")


def find_fp16_tensors(graph: OnnxGraph) -> set[str]:
    """Return the float tensors of `graph` up to and including the last convolution or matrix product.

    The head stays in FP32 because its small densities would underflow in FP16. Layer normalizations stay in FP32
    because their squares would overflow.
    """
    value_info = shape_inference.infer_shapes(graph.model).graph.value_info
    float_tensors = {tensor.name for tensor in value_info if tensor.type.tensor_type.elem_type == TensorProto.FLOAT}
    fp32_tensors = graph.find_outputs("LayerNormalization", "Cast", "ConstantOfShape")
    candidates = graph.find_ancestors(graph.find_outputs("Conv", "MatMul", "Gemm"))
    return candidates.intersection(float_tensors).difference(fp32_tensors)


def convert_to_fp16(graph: OnnxGraph, tensors: set[str]) -> None:
    """Rewrite `graph` to compute `tensors` in FP16, with a Cast on each edge that enters or leaves that subgraph."""
    fp16_tensors = {name for node in graph.nodes if tensors.intersection(node.output) for name in node.output}
    nodes: list[NodeProto] = []
    cast_outputs: set[str] = set()
    for node in graph.nodes:
        is_fp16 = node.output[0] in fp16_tensors
        for index, name in enumerate(_get_data_inputs(node)):
            if name in graph.constants:
                if is_fp16 and graph.constants[name].dtype == np.float32:
                    node.input[index] = graph.set_constant(f"{name}/fp16", graph.constants[name].astype(np.float16))
            elif name and is_fp16 != (name in fp16_tensors):
                cast_output = f"{name}/{'fp16' if is_fp16 else 'fp32'}"
                node.input[index] = cast_output
                if cast_output not in cast_outputs:
                    cast_outputs.add(cast_output)
                    target_type = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                    nodes.append(make_node("Cast", [name], [cast_output], cast_output, to=target_type))
        nodes.append(node)
    graph.nodes = nodes


def _get_data_inputs(node: NodeProto) -> Sequence[str]:
    """Return the leading inputs of `node` whose type must match its precision."""
    if node.op_type == "Shape":
        return []
    return node.input[:1] if node.op_type in _SINGLE_DATA_INPUT_OPS else node.input

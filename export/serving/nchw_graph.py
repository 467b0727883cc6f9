"""Conversion of a model file's graph to a batched NCHW input, and verification of the result."""

import numpy as np
import onnx
import onnx.parser

from calib.drift import DRIFT_BUDGETS
from calib.graph import CELLS_OUTPUT_NAME, PADDED_INPUT_NAME, OnnxGraph
from calib.stress_frames import VALIDATION_FRAME_INDICES, generate_stress_frames
from export.padding import format_padding_constants, format_padding_nodes
from runtime.backends.model_file import OUTPUT_NAME, ModelInfo
from runtime.backends.onnx_runtime import OnnxRuntimeBackend, open_session
from runtime.common.errors import UserError

IMAGE_INPUT_NAME = "image"
COUNT_OUTPUT_NAME = "count"

# Neither side is a multiple of a stride, so that padding and cropping are verified too.
_VERIFICATION_SIZE_WH = (283, 197)


def convert_to_nchw(frame_graph: bytes, info: ModelInfo) -> bytes:
    """Return `frame_graph` with its preprocessing and postprocessing replaced by batched equivalents.

    The network's nodes and weights are not modified, so the result keeps the precision of `frame_graph`.
    """
    source = OnnxGraph(frame_graph)
    network_tensors = source.find_ancestors([CELLS_OUTPUT_NAME])
    network_nodes = [node for node in source.nodes if network_tensors.intersection(node.output)]

    wrapper_model = _build_wrapper_model(info.multiple, info.stride)
    wrapper_model.ir_version = source.model.ir_version
    wrapper_model.opset_import.extend(source.model.opset_import)
    graph = OnnxGraph(wrapper_model.SerializeToString())
    insertion_index = 1 + graph.nodes.index(graph.producer[PADDED_INPUT_NAME])
    graph.nodes[insertion_index:insertion_index] = network_nodes
    graph.constants |= source.constants

    model = onnx.load_from_string(graph.to_bytes())
    model.doc_string = info.licence or ""
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def verify_nchw_graph(nchw_graph: bytes, frame_graph: bytes) -> None:
    """Raise a `UserError` unless one batch through `nchw_graph` matches its frames through `frame_graph`."""
    frames_by_kind = generate_stress_frames(VALIDATION_FRAME_INDICES, frames_per_kind=1)
    width, height = _VERIFICATION_SIZE_WH
    frames = [kind_frames[0][:height, :width] for kind_frames in frames_by_kind.values()]
    with OnnxRuntimeBackend(frame_graph, optimise=False) as backend:
        expected_densities = np.stack([backend.predict_density(frame) for frame in frames])

    images = np.stack(frames)[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 255
    session = open_session(nchw_graph, optimise=False)
    remedy = "export from the model's checkpoint instead of its model file"
    try:
        densities, counts = session.run([OUTPUT_NAME, COUNT_OUTPUT_NAME], {IMAGE_INPUT_NAME: images})
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise UserError(f"the model's graph cannot run a batch of {len(frames)} images", remedy) from error

    expected_counts = expected_densities.sum((1, 2))
    density_errors = np.abs(densities[:, 0] - expected_densities).sum((1, 2))
    errors = np.maximum(density_errors, np.abs(counts[:, 0] - expected_counts))
    max_relative_error = (errors / expected_counts.clip(min=1)).max()
    if not max_relative_error <= DRIFT_BUDGETS["fp32"]:  # The negated comparison also rejects NaN.
        raise UserError(f"a batch differs from its single frames by {max_relative_error:.2%} of the count", remedy)


def _build_wrapper_model(multiple: int, stride: int) -> onnx.ModelProto:
    """Return the nodes that convert RGB in 0..1 to the network's padded BGR input, and those that crop its output.

    Names start with `nchw_`, so that they cannot collide with the names in the network's graph.
    """
    return onnx.parser.parse_model(f"""
        <producer_name: "l2hcount">
        l2hcount (float[batch, 3, height, width] {IMAGE_INPUT_NAME})
            => (float[batch, 1, rows, columns] {OUTPUT_NAME}, float[batch, 1] {COUNT_OUTPUT_NAME})
        <
            int64[3] nchw_bgr_order = {{2, 1, 0}}, float nchw_max_level = {{255}},
            int64[2] nchw_image_axes = {{2, 3}}, int64[2] nchw_origin = {{0, 0}},
            {format_padding_constants(multiple, prefix="nchw_")},
            int64[1] nchw_stride = {{{stride}}}, int64[1] nchw_under_stride = {{{stride - 1}}}
        >
        {{
            nchw_shape = Shape({IMAGE_INPUT_NAME})
            nchw_size = Gather(nchw_shape, nchw_image_axes)
            {format_padding_nodes(prefix="nchw_")}
            nchw_bgr = Gather<axis = 1>({IMAGE_INPUT_NAME}, nchw_bgr_order)
            nchw_levels = Mul(nchw_bgr, nchw_max_level)
            {PADDED_INPUT_NAME} = Pad(nchw_levels, nchw_pads, nchw_grey)

            nchw_cells_raised = Add(nchw_size, nchw_under_stride)
            nchw_size_in_cells = Div(nchw_cells_raised, nchw_stride)
            {OUTPUT_NAME} = Slice({CELLS_OUTPUT_NAME}, nchw_origin, nchw_size_in_cells, nchw_image_axes)
            {COUNT_OUTPUT_NAME} = ReduceSum<keepdims = 0>({OUTPUT_NAME}, nchw_image_axes)
        }}""")

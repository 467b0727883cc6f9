"""Export of a network to an ONNX graph that maps a uint8 frame of any size to a density map."""

import io
import warnings

import onnx
import onnx.parser
import onnxsim
import torch

from export.fold import FoldedNetwork, UnfoldedNetwork
from export.padding import format_padding_constants, format_padding_nodes
from runtime.backends.model_file import INPUT_NAME, OUTPUT_NAME

# These are the newest versions that both TensorRT 8.5 and JetPack 6's ONNX Runtime support.
OPSET_VERSION = 17
IR_VERSION = 8


def trace_network(module: FoldedNetwork | UnfoldedNetwork, dynamic_batch: bool = False) -> onnx.ModelProto:
    """Trace `module` to ONNX, and insert its nodes between the preprocessing and the postprocessing nodes.

    Without `dynamic_batch`, a batch size of 1 may be folded into the network's constants.
    """
    network = module.network
    traced_graph = _export_and_simplify(module, dynamic_batch).graph
    network_nodes = []
    for node in traced_graph.node:
        if node.op_type == "Constant":
            node.attribute[0].t.name = node.output[0]
            traced_graph.initializer.append(node.attribute[0].t)
        else:
            network_nodes.append(node)

    model = _build_wrapper_model(network.multiple, network.stride, network.stride // module.stride)
    nodes = list(model.graph.node)
    insertion_index = 1 + next(index for index, node in enumerate(nodes) if "padded" in node.output)
    nodes[insertion_index:insertion_index] = network_nodes
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(traced_graph.initializer)
    return model


def _export_and_simplify(module: FoldedNetwork | UnfoldedNetwork, dynamic_batch: bool) -> onnx.ModelProto:
    """Return the ONNX model of `module`, with the input `padded` and the output `cells`."""
    multiple = module.network.multiple
    batch_axis = {0: "batch"} if dynamic_batch else {}
    dynamic_axes = {
        "padded": batch_axis | {2: "padded_height", 3: "padded_width"},
        "cells": batch_axis | {2: "down", 3: "across"},
    }
    return trace_module(module, torch.zeros(1, 3, 2 * multiple, 3 * multiple), dynamic_axes)


def trace_module(
    module: torch.nn.Module, example_input: torch.Tensor, dynamic_axes: dict[str, dict[int, str]]
) -> onnx.ModelProto:
    """Return the simplified ONNX model of `module`. The two keys of `dynamic_axes` name its input and its output."""
    input_name, output_name = dynamic_axes
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The TorchScript exporter warns that it is deprecated, but the dynamo exporter cannot write opset 17.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (example_input,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET_VERSION,
            input_names=[input_name],
            output_names=[output_name],
            dynamic_axes=dynamic_axes,
        )
    simplified, _ = onnxsim.simplify(onnx.load_from_string(buffer.getvalue()))
    return simplified


def _build_wrapper_model(multiple: int, stride: int, upsampling: int) -> onnx.ModelProto:
    """Return the preprocessing nodes, which produce `padded`, and the postprocessing nodes, which consume `cells`.

    Preprocessing pads each side of the frame to a multiple of `multiple` pixels. It starts with a Cast, which TensorRT
    requires for a uint8 input. Postprocessing crops the density map to the frame size divided by `stride`, and
    enlarges it by the factor `upsampling`.
    """
    output_nodes = f"{OUTPUT_NAME} = Squeeze(cropped, leading_axes)"
    upsampling_constants = ""
    if upsampling > 1:
        upsampling_constants = (
            f", float[4] scales = {{1, 1, {upsampling}, {upsampling}}}, float area = {{{upsampling**2}}}"
        )
        output_nodes = f"""
            upsampled = Resize<mode = "linear">(cropped, "", scales)
            per_pixel = Div(upsampled, area)
            {OUTPUT_NAME} = Squeeze(per_pixel, leading_axes)"""
    return onnx.parser.parse_model(f"""
        <ir_version: {IR_VERSION}, opset_import: ["" : {OPSET_VERSION}], producer_name: "l2hcount">
        l2hcount (uint8[height, width, 3] {INPUT_NAME}) => (float[rows, columns] {OUTPUT_NAME})
        <
            int64[1] first_axis = {{0}}, int64[2] leading_axes = {{0, 1}}, int64[2] picture_axes = {{2, 3}},
            int64[2] origin = {{0, 0}}, {format_padding_constants(multiple)},
            int64[1] stride = {{{stride}}}, int64[1] under_stride = {{{stride - 1}}}{upsampling_constants}
        >
        {{
            pixels = Cast<to = 1>({INPUT_NAME})
            frame_shape = Shape(pixels)
            size = Gather(frame_shape, leading_axes)
            {format_padding_nodes()}
            batch = Unsqueeze(pixels, first_axis)
            planes = Transpose<perm = [0, 3, 1, 2]>(batch)
            padded = Pad(planes, pads, grey)

            size_in_cells_raised = Add(size, under_stride)
            size_in_cells = Div(size_in_cells_raised, stride)
            cropped = Slice(cells, origin, size_in_cells, picture_axes)
            {output_nodes}
        }}""")

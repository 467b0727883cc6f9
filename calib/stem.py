"""Exact INT8 rewrites of the stem, which is the convolution that consumes a folded graph's input pixels."""

import numpy as np
from onnx.helper import get_attribute_value, make_attribute, make_node

from calib.graph import PADDED_INPUT_NAME, OnnxGraph


def find_centred_input(graph: OnnxGraph) -> str | None:
    """Return the name of the mean-subtracted input if its only consumer is a convolution, or else None."""
    first_node = graph.consumers[PADDED_INPUT_NAME][0]
    consumer_types = [node.op_type for node in graph.consumers[first_node.output[0]]]
    return first_node.output[0] if first_node.op_type == "Sub" and consumer_types == ["Conv"] else None


def centre_on_grey_level(graph: OnnxGraph, centred_input: str, grey_level: int) -> np.ndarray:
    """Subtract the integer `grey_level` instead of the mean colour, so that `centred_input` quantizes losslessly.

    The stem's bias compensates for the change. Return the mean colour minus `grey_level`, for each channel.
    """
    subtraction = graph.producer[centred_input]
    [convolution] = graph.consumers[centred_input]
    _, weights_name, bias_name = convolution.input
    offsets = graph.constants[subtraction.input[1]].ravel() - grey_level
    subtraction.input[1] = graph.set_constant("grey_level", np.array(grey_level, np.float32))
    graph.set_constant(bias_name, graph.constants[bias_name] - graph.constants[weights_name].sum((2, 3)) @ offsets)
    return offsets


def apply_space_to_depth(graph: OnnxGraph, centred_input: str) -> int:
    """Replace a stride-2 stem on 3 channels with the equivalent stride-1 stem on the 12 channels of each 2x2 block.

    ONNX Runtime's fast INT8 kernels require many input channels. Return the number of pixels at each position of
    `centred_input`: 4, or 1 if the stem's geometry does not allow the rewrite.
    """
    subtraction = graph.producer[centred_input]
    [convolution] = graph.consumers[centred_input]
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in convolution.attribute}
    weights = graph.constants[convolution.input[1]]
    radius = weights.shape[2] // 2
    has_odd_square_kernel = weights.shape[2:] == (2 * radius + 1,) * 2
    if attributes["strides"] != [2, 2] or attributes["pads"] != [radius] * 4 or not has_odd_square_kernel:
        return 1

    kernel_padding = (radius % 2, 1 - radius % 2)
    kernel_side = radius + 1
    padded_weights = np.pad(weights, ((0, 0), (0, 0), kernel_padding, kernel_padding))
    blocks = padded_weights.reshape(-1, 3, kernel_side, 2, kernel_side, 2).transpose(0, 3, 5, 1, 2, 4)
    graph.set_constant(convolution.input[1], blocks.reshape(-1, 12, kernel_side, kernel_side))

    pad_before = (radius + 1) // 2
    pad_after = radius - pad_before
    del convolution.attribute[:]
    convolution.attribute.append(make_attribute("pads", [pad_before, pad_before, pad_after, pad_after]))
    subtraction.input[0] = "blocks_of_pixels"
    space_to_depth = make_node("SpaceToDepth", [PADDED_INPUT_NAME], [subtraction.input[0]], blocksize=2)
    graph.nodes.insert(graph.nodes.index(subtraction), space_to_depth)
    return 4

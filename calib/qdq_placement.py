"""Placement of QuantizeLinear/DequantizeLinear (Q/DQ) node pairs.

Only the convolutional trunk is quantized. The attention, the head and the patch gate stay in floating point.
"""

from dataclasses import dataclass

from calib.graph import OnnxGraph

_SCALE_PRESERVING_OPS = ("Concat", "MaxPool", "Resize")

TensorRanges = dict[str, tuple[float, float]]
"""The minimum and maximum value of each tensor, by tensor name."""


@dataclass(frozen=True)
class QdqPlacement:
    """The weights and the graph edges that receive Q/DQ pairs.

    Attributes:
        convolutions: The convolutions whose weights are quantized.
        inputs: The (node, tensor) pairs in which the node consumes the tensor through a Q/DQ pair.
    """

    convolutions: set[str]
    inputs: set[tuple[str, str]]


def find_trunk_convolutions(graph: OnnxGraph) -> set[str]:
    """Return the convolutions of `graph` that precede the attention's Softmax."""
    return graph.find_ancestors(graph.find_outputs("Softmax")).intersection(graph.find_outputs("Conv"))


def plan_tensorrt_placement(graph: OnnxGraph) -> QdqPlacement:
    """Quantize each convolution's input but not its output, so that TensorRT fuses it with the next Add and ReLU.

    The inputs of pooling, resizing and concatenation, and the residual input of each Add, are also quantized, so that
    no float tensor remains between convolutions.
    """
    convolutions = find_trunk_convolutions(graph)
    inputs: set[tuple[str, str]] = set()
    for tensor in graph.find_ancestors(convolutions):
        node = graph.producer[tensor]
        activations = [name for name in node.input if name in graph.producer]
        if node.op_type == "Add":
            fusable = [name for name in activations if name in convolutions]
            main_branch = max(fusable, key=lambda name: len(graph.find_ancestors([name])), default=None)
            inputs.update((tensor, name) for name in activations if name != main_branch)
        elif node.op_type in ("Conv", *_SCALE_PRESERVING_OPS):
            inputs.update((tensor, name) for name in activations)
    return QdqPlacement(convolutions, inputs)


def plan_cpu_placement(graph: OnnxGraph) -> QdqPlacement:
    """Quantize both inputs and outputs, as ONNX Runtime's kernels require. The last convolution stays in float."""
    convolutions = find_trunk_convolutions(graph)
    convolution_inputs = {graph.producer[tensor].input[0] for tensor in convolutions}
    inner_tensors = graph.find_ancestors(convolution_inputs)
    quantized_tensors = convolution_inputs | {
        graph.get_activation_output(tensor)
        for tensor in inner_tensors
        if graph.get_op_type(tensor) in ("Conv", "Add", *_SCALE_PRESERVING_OPS)
    }
    inputs = {(node.output[0], tensor) for tensor in quantized_tensors for node in graph.consumers[tensor]}
    return QdqPlacement(convolutions & inner_tensors, inputs)


def list_calibrated_tensors(graph: OnnxGraph) -> list[str]:
    """Return the sorted names of the tensors whose range the TensorRT or the CPU placement requires."""
    inputs = plan_tensorrt_placement(graph).inputs | plan_cpu_placement(graph).inputs
    return sorted({tensor for _, tensor in inputs})


def unify_ranges(graph: OnnxGraph, ranges: TensorRanges) -> TensorRanges:
    """Give all inputs and outputs of each Concat, MaxPool and Resize one range, so that none has to requantize."""
    components = graph.find_connected_tensors(*_SCALE_PRESERVING_OPS)
    unified = {}
    for tensor in ranges:
        bounds = [ranges[connected] for connected in components[tensor] if connected in ranges]
        unified[tensor] = min(low for low, _ in bounds), max(high for _, high in bounds)
    return unified


def trim_summand_ranges(graph: OnnxGraph, ranges: TensorRanges) -> TensorRanges:
    """Raise the lower bound of each input of an Add that is followed by a ReLU.

    A summand below the negated maximum of the other summand always produces 0, so it needs no quantization levels.
    """
    trimmed = dict(ranges)
    for sum_tensor in graph.find_outputs("Add"):
        summands = graph.producer[sum_tensor].input
        has_relu = graph.get_activation_output(sum_tensor) != sum_tensor
        if has_relu and all(summand in ranges for summand in summands):
            for summand, other_summand in (summands, summands[::-1]):
                if len(graph.consumers[summand]) == 1:
                    low, high = ranges[summand]
                    trimmed[summand] = max(low, -ranges[other_summand][1]), high
    return trimmed

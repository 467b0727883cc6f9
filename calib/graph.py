"""An ONNX graph with the lookup tables that graph rewrites need."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

PADDED_INPUT_NAME = "padded"
"""The tensor that is the output of preprocessing and the input of the network."""
CELLS_OUTPUT_NAME = "cells"
"""The tensor that is the output of the network and the input of postprocessing."""


class OnnxGraph:
    """A mutable ONNX graph in which each node is identified by the name of its first output.

    `producer` and `consumers` map tensor names to nodes. They describe the graph as loaded, and rewrites do not
    update them.
    """

    def __init__(self, model: Path | bytes) -> None:
        self.model = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
        self.nodes = list(self.model.graph.node)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        self.producer = {output: node for node in self.nodes for output in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def get_op_type(self, tensor: str) -> str:
        """Return the operator type of the node that produces `tensor`, or "" if no node produces it."""
        return self.producer[tensor].op_type if tensor in self.producer else ""

    def find_outputs(self, *op_types: str) -> list[str]:
        """Return the first output of each node whose operator type is in `op_types`."""
        return [node.output[0] for node in self.nodes if node.op_type in op_types]

    def find_ancestors(self, tensors: Iterable[str]) -> set[str]:
        """Return `tensors` and every tensor that they depend on, excluding the padded input and preprocessing."""
        ancestors = set()
        pending = list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor in self.producer and tensor != PADDED_INPUT_NAME and tensor not in ancestors:
                ancestors.add(tensor)
                pending += self.producer[tensor].input
        return ancestors

    def get_activation_output(self, tensor: str) -> str:
        """Return the output of the ReLU that is the only consumer of `tensor`, or `tensor` if there is none."""
        consumers = self.consumers[tensor]
        return consumers[0].output[0] if len(consumers) == 1 and consumers[0].op_type == "Relu" else tensor

    def find_connected_tensors(self, *op_types: str) -> dict[str, set[str]]:
        """Map each tensor to its connected component in the subgraph of nodes whose type is in `op_types`."""
        components = {tensor: {tensor} for tensor in self.producer}
        for node in self.nodes:
            if node.op_type in op_types:
                names = [name for name in (*node.input, *node.output) if name in components]
                merged = set().union(*(components[name] for name in names))
                components.update(dict.fromkeys(merged, merged))
        return components

    def set_constant(self, name: str, value: np.ndarray) -> str:
        """Add or replace the initializer `name`, and return `name`."""
        self.constants[name] = value
        return name

    def to_bytes(self) -> bytes:
        """Serialize the graph, omitting the nodes and constants that no output depends on."""
        original = self.model.graph
        live_tensors = {output.name for output in original.output}
        live_nodes = []
        for node in reversed(self.nodes):
            if live_tensors.intersection(node.output):
                live_tensors.update(node.input)
                live_nodes.append(node)
        initializers = [
            numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in live_tensors
        ]
        graph = onnx.helper.make_graph(live_nodes[::-1], original.name, original.input, original.output, initializers)
        model = onnx.helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            ir_version=self.model.ir_version,
            producer_name=self.model.producer_name,
        )
        return model.SerializeToString()

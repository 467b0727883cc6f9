"""Roofline lower bounds on each network's latency, and the latency estimates for Orin boards derived from them."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx

from runtime.benchmark.table import TableRow
from runtime.common.types import Size

# NVIDIA's published dense INT8 TOPS, dense FP16 TFLOPS and memory bandwidth in GB/s.
PEAK_PERFORMANCE = {
    "H100 SXM": (1979, 989, 3350),
    "Orin Nano Super": (33, 17, 102),
    "Orin NX 16 GB Super": (38, 19, 102),
    "AGX Orin 64 GB": (85, 43, 205),
}
# The fractions of peak throughput that such networks reach at batch size 1. They give the bounds of each estimate.
UTILIZATION_RANGE = (0.5, 0.25)


def compute_layer_costs(model_path: Path, size_wh: Size) -> list[tuple[int, int]]:
    """Return the operation count and the number of values transferred for each Conv and MatMul node at `size_wh`.

    All other nodes are assumed to be fused into these.
    """
    model = onnx.utils.Extractor(_load_with_static_shape(model_path, size_wh)).extract_model(["padded"], ["cells"])
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        for value in graph.value_info
    }
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    costs = []
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul"):
            source, weights, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
            depth = math.prod(weights[1:]) if node.op_type == "Conv" else weights[-2]
            costs.append((2 * depth * math.prod(result), sum(map(math.prod, (source, weights, result)))))
    return costs


def _load_with_static_shape(model_path: Path, size_wh: Size) -> onnx.ModelProto:
    model = onnx.load(model_path)
    for name, shape in (("padded", [1, 3, size_wh[1], size_wh[0]]), ("cells", [1, 1, None, None])):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return model


def estimate_latencies(models: dict[str, Path], size_wh: Size) -> Iterator[TableRow]:
    """Yield the latency bound and estimate on each GPU, for each of `models` in FP16 and INT8.

    A layer's bound is the larger of its compute time at peak throughput and its transfer time at peak bandwidth.
    """
    for name, path in models.items():
        costs = compute_layer_costs(path, size_wh)
        for precision, bytes_per_value in (("FP16", 2), ("INT8", 1)):
            row: TableRow = {
                "network": name,
                "precision": precision,
                "gflop": sum(operations for operations, _ in costs) / 1e9,
                "moved_mb": bytes_per_value * sum(values for _, values in costs) / 1e6,
            }
            for gpu_name, (int8_tops, fp16_tflops, bandwidth_gb_s) in PEAK_PERFORMANCE.items():
                peak_tops = int8_tops if precision == "INT8" else fp16_tflops
                bound_ms = sum(
                    max(operations / peak_tops / 1e9, bytes_per_value * values / bandwidth_gb_s / 1e6)
                    for operations, values in costs
                )
                number_format = ".2g" if bound_ms < 20 else ".0f"
                estimate = " to ".join(format(bound_ms / fraction, number_format) for fraction in UTILIZATION_RANGE)
                row[f"{gpu_name}, ms"] = f"{bound_ms:.3g} ({estimate})"
            yield row

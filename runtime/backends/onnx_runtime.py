"""The CPU backend, which uses ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from runtime.backends import cpu
from runtime.backends.base import Backend
from runtime.backends.model_file import INPUT_NAME, OUTPUT_NAME
from runtime.common.errors import UserError
from runtime.common.types import Density, Frame

# NodeProto.op_type in protobuf's encoding (tag, length, value). It is searched for because `onnx` is an optional extra.
_QUANTIZE_OP_TYPE = b"\x22\x0eQuantizeLinear"
_LOG_SEVERITY_FATAL = 4  # ONNX Runtime also raises every error that it logs


def has_int8_products() -> bool:
    """Return whether `open_session`'s `int8_products` is known to be supported and faster on this machine."""
    version = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
    return version >= (1, 32) and cpu.has_vnni()


def _create_backend_error(action: str, error: Exception) -> UserError:
    message = str(error).replace("; ", ", ")  # so that the displayed line has a semicolon only before the remedy
    return UserError(
        f"ONNX Runtime {onnxruntime.__version__} failed to {action}: {type(error).__name__}: {message}",
        "export the model again, or install another release of onnxruntime",
    )


def _describe_graph(graph: Path | bytes) -> str:
    return "the graph" if isinstance(graph, bytes) else str(graph)


def open_session(
    graph: Path | bytes,
    optimise: bool = True,
    threads: int | None = None,
    seven_bit_weights: bool = False,
    minimise_memory: bool = False,
    int8_products: bool = False,
    int8_activations: bool = False,
) -> onnxruntime.InferenceSession:
    """Create a CPU inference session.

    Args:
        graph: The path of an ONNX file, or a serialized ONNX graph.
        optimise: If False, run each node as written, which reproduces the arithmetic of a graph made for TensorRT.
        threads: The number of intra-op threads. The default is one for each core that this process may use.
        seven_bit_weights: Whether the INT8 weights are within 64 of zero, so that no kernel can overflow.
        minimise_memory: If True, free each intermediate buffer as early as possible.
        int8_products: If True, quantize the activations that multiply a packed matrix, with a scale for each 32 values.
        int8_activations: Whether the file at `graph` has QuantizeLinear nodes. It is detected for a serialized graph.
    """
    # Without a dot product instruction, INT8 activations times eight-bit weights can overflow a 16-bit sum.
    # x64quantprecision avoids that by converting the weights to UINT8. It must stay off for every other graph: it
    # gives packed weights a zero point of the wrong shape, and their DequantizeLinear nodes then fail on every frame.
    can_overflow = (
        not seven_bit_weights
        and not cpu.has_int8_dot_product()
        and (_QUANTIZE_OP_TYPE in graph if isinstance(graph, bytes) else int8_activations)
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.enable_mem_pattern = False  # a pattern is cached for every frame size, and doubles its memory use
    options.add_session_config_entry("session.x64quantprecision", "1" if can_overflow else "0")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads yield to the decoders
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "4" if int8_products else "1")
    options.add_session_config_entry("session.qdq_matmulnbits_block_size", "32")
    options.intra_op_num_threads = threads or cpu.get_affinity_core_count() or 0  # 0 ignores the affinity mask
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if minimise_memory:
        options.enable_mem_reuse = False  # reuse keeps a buffer allocated until its next use
    source = graph if isinstance(graph, bytes) else str(graph)
    try:  # the fallback would print a banner and retry with the same provider
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise _create_backend_error(f"load {_describe_graph(graph)}", error) from error


class OnnxRuntimeBackend(Backend):
    """Runs an ONNX graph synchronously on the CPU. The constructor's arguments are those of `open_session`."""

    def __init__(
        self,
        graph: Path | bytes,
        optimise: bool = True,
        threads: int | None = None,
        seven_bit_weights: bool = False,
        minimise_memory: bool = False,
        int8_products: bool = False,
        int8_activations: bool = False,
    ) -> None:
        self._session = open_session(
            graph, optimise, threads, seven_bit_weights, minimise_memory, int8_products, int8_activations
        )
        self._graph_name = _describe_graph(graph)

    def submit_frame(self, frame: Frame) -> Callable[[], Density]:
        density = self.compute_output(OUTPUT_NAME, frame)
        return lambda: density

    def compute_output(self, output_name: str, frame: Frame) -> np.ndarray:
        """Run the graph on `frame`, and return a copy of its output `output_name`."""
        if self._session is None:
            raise UserError("this counter has been closed", "create a new Counter")
        try:
            return self._session.run([output_name], {INPUT_NAME: np.ascontiguousarray(frame)})[0].copy()
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            action = f"run {self._graph_name} on a {frame.shape[1]}x{frame.shape[0]} frame"
            raise _create_backend_error(action, error) from error

    def close(self) -> None:
        self._session = None

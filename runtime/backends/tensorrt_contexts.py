"""Assignment of TensorRT execution contexts to frames.

Changing a context's shape or addresses requires a stream synchronization and invalidates its CUDA graph. A recurring
binding therefore gets a dedicated context and graph, and all other bindings share one context.
"""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from runtime.backends import nvidia
from runtime.backends.cuda import CudaDriver
from runtime.backends.model_file import INPUT_NAME, OUTPUT_NAME
from runtime.backends.tensorrt_engine import TensorRTEngine
from runtime.common.errors import UserError

log = logging.getLogger(__name__)

DEDICATED_CONTEXT_MIN_RUNS = 4
"""A binding gets a dedicated context after this many runs."""
MAX_IDLE_RUNS = 1000
"""A dedicated context may be reassigned after this many consecutive runs of other contexts."""


class BufferBinding(NamedTuple):
    """The input shape and the device addresses of one inference."""

    frame_shape: tuple[int, ...]
    frame_address: int
    density_address: int


class _BoundContext:
    """A TensorRT execution context with its current binding and its CUDA graph."""

    def __init__(self, engine: TensorRTEngine, stream: int) -> None:
        self.execution_context = engine.create_context()
        self._stream = stream
        self.binding: BufferBinding | None = None
        self.density_shape: tuple[int, ...] = ()
        self.launch_graph: Callable[[], None] | None = None
        self.graph_resources = ExitStack()
        self.run_count = 0
        self.last_run_index = 0

    def set_input_shape(self, frame_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Clear the binding and the graph, and return the output shape for `frame_shape`. The stream must be idle."""
        self.graph_resources.close()
        self.binding = self.launch_graph = None
        self.run_count = 0
        if not self.execution_context.set_input_shape(INPUT_NAME, frame_shape):
            nvidia.drain_error_messages()
            raise UserError(
                f"the engine does not accept {frame_shape[1]}x{frame_shape[0]} frames", "build one without --size"
            )
        return tuple(self.execution_context.get_tensor_shape(OUTPUT_NAME))

    def set_binding(self, binding: BufferBinding) -> None:
        self.density_shape = self.set_input_shape(binding.frame_shape)
        for tensor_name, address in ((INPUT_NAME, binding.frame_address), (OUTPUT_NAME, binding.density_address)):
            if not self.execution_context.set_tensor_address(tensor_name, address):
                raise nvidia.create_tensorrt_error(f"rejected the buffer for {tensor_name}", "build the engine again")
        self.binding = binding

    def enqueue_inference(self) -> None:
        if not self.execution_context.execute_async_v3(self._stream):
            raise nvidia.create_tensorrt_error("failed on a frame", "run python -m runtime.doctor")

    def close(self) -> None:
        self.graph_resources.close()
        self.execution_context = None


class ExecutionContextPool:
    """Runs `engine` on `stream` with shared and dedicated contexts. The CUDA context must be current for every call."""

    def __init__(self, cuda: CudaDriver, engine: TensorRTEngine, stream: int) -> None:
        self._cuda = cuda
        self._engine = engine
        self._stream = stream
        self._shared_context = _BoundContext(engine, stream)
        self._dedicated_contexts: dict[BufferBinding, _BoundContext] = {}
        self._max_dedicated_count = engine.max_extra_contexts
        self._shared_run_counts: Counter[BufferBinding] = Counter()
        self._run_index = 0
        self._captures_graphs = not nvidia.is_rtx()  # TensorRT for RTX captures its own graphs

    def get_density_shape(self, frame_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output shape for `frame_shape`, or raise `UserError` if the engine does not accept it."""
        self._cuda.synchronize_stream(self._stream)
        return self._shared_context.set_input_shape(frame_shape)

    def enqueue_inference(self, binding: BufferBinding) -> tuple[int, ...]:
        """Enqueue one inference with `binding`, and return the shape of its density map."""
        self._run_index += 1
        context = self._dedicated_contexts.get(binding) or self._assign_context(binding) or self._shared_context
        if context.binding != binding:
            self._cuda.synchronize_stream(self._stream)
            context.set_binding(binding)
        context.run_count += 1
        context.last_run_index = self._run_index
        # The first run at a shape performs initialization, which cannot be captured.
        if context.run_count == 2 and context is not self._shared_context and self._captures_graphs:
            self._capture_graph(context)
        (context.launch_graph or context.enqueue_inference)()
        return context.density_shape

    def inspect_layers(self) -> str:
        return self._engine.inspect_layers(self._shared_context.execution_context)

    def _assign_context(self, binding: BufferBinding) -> _BoundContext | None:
        """Return a dedicated context if `binding` has reached `DEDICATED_CONTEXT_MIN_RUNS` and one is available."""
        if len(self._shared_run_counts) > MAX_IDLE_RUNS:  # still images have an unbounded number of distinct sizes
            self._shared_run_counts.clear()
        self._shared_run_counts[binding] += 1
        if self._shared_run_counts[binding] < DEDICATED_CONTEXT_MIN_RUNS:
            return None
        if context := self._create_context() or self._reclaim_idle_context():
            self._dedicated_contexts[binding] = context
            del self._shared_run_counts[binding]
        return context

    def _create_context(self) -> _BoundContext | None:
        if len(self._dedicated_contexts) >= self._max_dedicated_count:
            return None
        try:
            return _BoundContext(self._engine, self._stream)
        except UserError as error:
            log.warning("further frame sizes share a context, which is slower: %s", error)
            self._max_dedicated_count = len(self._dedicated_contexts)
            return None

    def _reclaim_idle_context(self) -> _BoundContext | None:
        for binding, context in self._dedicated_contexts.items():
            if self._run_index - context.last_run_index > MAX_IDLE_RUNS:
                return self._dedicated_contexts.pop(binding)
        return None

    def _capture_graph(self, context: _BoundContext) -> None:
        self._cuda.synchronize_stream(self._stream)
        try:
            context.launch_graph = self._cuda.capture_graph(
                context.enqueue_inference, self._stream, context.graph_resources
            )
        except UserError as error:
            log.warning("counting without CUDA graphs, which is slightly slower, because the capture failed: %s", error)
            self._captures_graphs = False

    def close(self) -> None:
        for context in (*self._dedicated_contexts.values(), self._shared_context):
            context.close()

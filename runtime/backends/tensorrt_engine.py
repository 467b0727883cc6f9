"""A deserialized TensorRT engine. This module hides the runtime API differences between TensorRT versions."""

from typing import Any

from runtime.backends import nvidia
from runtime.backends.cuda import CudaDriver

MAX_CONTEXT_COUNT = 24
MAX_COPIED_BYTES = 48_000_000
"""The total size of the engine copies that additional contexts need before TensorRT 10."""


class TensorRTEngine:
    """Deserializes `plan` and creates its execution contexts. The CUDA context must be current for every call.

    All execution contexts share one scratch buffer, so they must run on the same stream.
    """

    def __init__(self, cuda: CudaDriver, plan: bytes) -> None:
        self._tensorrt = nvidia.load_tensorrt()
        self._runtime = nvidia.create_tensorrt_object(self._tensorrt.Runtime)
        self._engine = engine = self._deserialize_plan(plan)
        self.scratch_bytes: int = (
            engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size
        )
        self._scratch_address = cuda.allocate_device(max(1, self.scratch_bytes))
        self._rtx_config_and_cache = self._create_rtx_config() if nvidia.is_rtx() else None
        self._has_context = False
        # Before TensorRT 10, an optimization profile serves one context, so each additional one needs an engine copy.
        self._plan_to_copy = plan if nvidia.is_tensorrt_older_than(10) else None
        self.max_extra_contexts = (
            min(MAX_CONTEXT_COUNT, MAX_COPIED_BYTES // len(plan)) if self._plan_to_copy else MAX_CONTEXT_COUNT
        )

    def _deserialize_plan(self, plan: bytes) -> Any:
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise nvidia.create_tensorrt_error("cannot load the engine", "free GPU memory, or build the engine again")
        return engine

    def _create_rtx_config(self) -> tuple[Any, Any]:
        """Return a runtime config for TensorRT for RTX, and its kernel cache, which must be kept alive with it.

        TensorRT for RTX compiles kernels at run time, and the cache shares them between contexts. It must capture the
        CUDA graphs itself, because a graph that is captured too early retains the slower generic kernels.
        """
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._tensorrt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if hasattr(self._tensorrt, "CudaGraphStrategy"):
            config.cuda_graph_strategy = self._tensorrt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        kernel_cache = config.create_runtime_cache()
        config.set_runtime_cache(kernel_cache)
        return config, kernel_cache

    def create_context(self) -> Any:
        """Return a new execution context that uses the shared scratch buffer. It holds a reference to its engine."""
        if self._rtx_config_and_cache:
            context = self._engine.create_execution_context(self._rtx_config_and_cache[0])
        elif self._plan_to_copy:
            engine = self._deserialize_plan(self._plan_to_copy) if self._has_context else self._engine
            context = engine.create_execution_context_without_device_memory()
        else:
            context = self._engine.create_execution_context(
                self._tensorrt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
        if context is None:
            raise nvidia.create_tensorrt_error("cannot create an execution context", "free GPU memory")
        self._has_context = True
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(self._scratch_address, self.scratch_bytes)
        else:
            context.device_memory = self._scratch_address
        return context

    def inspect_layers(self, context: Any) -> str:
        """Return the inspector's JSON for the layers at the input shape of `context`, the engine's first context."""
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = context
        return inspector.get_engine_information(self._tensorrt.LayerInformationFormat.JSON)

    def close(self) -> None:
        """Release the engine. The caller must have released every execution context."""
        self._rtx_config_and_cache = self._engine = self._runtime = None  # in this order: each depends on the next

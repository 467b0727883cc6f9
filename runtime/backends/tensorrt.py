"""The GPU backend, which uses TensorRT.

Two frames can be in flight. Each uses a slot with its own buffers and copy stream, and inference runs on a third
stream, so one frame's copies overlap the other's inference. The engine reads and writes the slot's buffers directly.
Every buffer is allocated once, for the engine's maximum input size.
"""

import math
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import numpy as np

from runtime.backends import nvidia
from runtime.backends.base import Backend
from runtime.backends.cuda import CudaDriver, open_cuda
from runtime.backends.engine_cache import EngineKey
from runtime.backends.model_file import ModelInfo
from runtime.backends.tensorrt_contexts import BufferBinding, ExecutionContextPool
from runtime.backends.tensorrt_engine import TensorRTEngine
from runtime.backends.tiling import submit_in_tiles
from runtime.common.errors import UserError
from runtime.common.types import Density, Frame, Size

SLOT_COUNT = 2
_FLOAT32_BYTES = 4


class _HostDeviceBuffer:
    """A pinned host buffer with a device counterpart. On an integrated GPU they are one mapped allocation."""

    def __init__(self, cuda: CudaDriver, size_bytes: int) -> None:
        self._cuda = cuda
        self._is_mapped = nvidia.has_integrated_gpu()
        if self._is_mapped:
            self.host, self.address = cuda.allocate_mapped(size_bytes)
        else:
            self.host, self.address = cuda.allocate_pinned(size_bytes), cuda.allocate_device(size_bytes)

    def copy_to_device(self, size_bytes: int, stream: int) -> None:
        if not self._is_mapped:
            self._cuda.copy_to_device(self.address, self.host[:size_bytes], stream)

    def copy_to_host(self, size_bytes: int, stream: int) -> None:
        if not self._is_mapped:
            self._cuda.copy_to_host(self.host[:size_bytes], self.address, stream)


class _InferenceSlot:
    """The buffers and the copy stream of one in-flight frame."""

    def __init__(self, cuda: CudaDriver, compute_stream: int, frame_bytes: int, density_bytes: int) -> None:
        self.frame_buffer = _HostDeviceBuffer(cuda, frame_bytes)
        self.density_buffer = _HostDeviceBuffer(cuda, density_bytes)
        self.copy_stream = cuda.create_stream()
        self.enqueue_upload_barrier = cuda.create_stream_barrier(self.copy_stream, compute_stream)
        self.enqueue_compute_barrier = cuda.create_stream_barrier(compute_stream, self.copy_stream)
        self.collect_density: Callable[[], Density] | None = None

    def flush_result(self) -> None:
        """Copy the pending density map into its collector's cache, so that the buffers can be reused."""
        if self.collect_density:
            self.collect_density()


def _collect_density(cuda: CudaDriver, stream: int, density_view: Density) -> Density:
    with cuda:
        cuda.synchronize_stream(stream)
    return density_view.copy()


def _free_resources(cuda: CudaDriver, resources: ExitStack) -> None:
    try:
        with cuda:
            resources.close()
    finally:
        cuda.close()


class TensorRTBackend(Backend):
    """Runs a TensorRT engine asynchronously on the first GPU.

    Args:
        plan: The serialized engine.
        max_wh: The engine's maximum input size in pixels.
        library: The name of the CUDA library. The default is the result of `cuda.select_library_name`.
        tiling_info: The model's metadata, which enables tiling. Without it, frames above `max_wh` are rejected.
    """

    in_flight = SLOT_COUNT

    def __init__(
        self, plan: bytes, max_wh: Size, library: str | None = None, tiling_info: ModelInfo | None = None
    ) -> None:
        self._cuda = open_cuda(library)
        self._max_wh = max_wh
        self._tiling_info = tiling_info
        self._last_bindings: list[BufferBinding] = []
        resources = ExitStack()
        self._finalizer = weakref.finalize(self, _free_resources, self._cuda, resources)
        self._finalizer.atexit = False  # another thread may still be running inference at exit
        with self._cuda:
            try:
                self._load_plan(plan, resources)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # the stack frames hold references to GPU memory
                self.close()
                raise

    @classmethod
    def from_key(cls, plan: bytes, key: EngineKey, model: ModelInfo) -> "TensorRTBackend":
        """Open `plan` with the input size limit and the tiling that `key` specifies."""
        return cls(plan, key.profile_range_wh[1], tiling_info=model if key.tile_wh else None)

    def _load_plan(self, plan: bytes, resources: ExitStack) -> None:
        self._compute_stream = self._cuda.create_stream()
        engine = TensorRTEngine(self._cuda, plan)
        resources.callback(engine.close)
        self._context_pool = ExecutionContextPool(self._cuda, engine, self._compute_stream)
        resources.callback(self._context_pool.close)
        resources.callback(self._cuda.synchronize_stream, self._compute_stream)
        max_frame_shape = self._max_wh[1], self._max_wh[0], 3
        frame_bytes = math.prod(max_frame_shape)
        density_bytes = _FLOAT32_BYTES * math.prod(self._context_pool.get_density_shape(max_frame_shape))
        self._slots = [
            _InferenceSlot(self._cuda, self._compute_stream, frame_bytes, density_bytes) for _ in range(SLOT_COUNT)
        ]
        for slot in self._slots:
            resources.callback(slot.flush_result)
        self.scratch_bytes = engine.scratch_bytes

    def submit_frame(self, frame: Frame) -> Callable[[], Density]:
        if not self._finalizer.alive:
            raise UserError("this counter has been closed", "create a new Counter")
        self._last_bindings = []
        if self._tiling_info:
            return submit_in_tiles(self._submit_to_slot, frame, self._max_wh, self._tiling_info)
        return self._submit_to_slot(frame)

    def _submit_to_slot(self, frame: Frame) -> Callable[[], Density]:
        self._slots.reverse()  # alternates between the two slots
        slot = self._slots[0]
        slot.flush_result()
        binding = BufferBinding(frame.shape, slot.frame_buffer.address, slot.density_buffer.address)
        with self._cuda:
            if frame.size > slot.frame_buffer.host.size:
                self._context_pool.get_density_shape(frame.shape)  # raises the error for an unsupported size
            np.copyto(slot.frame_buffer.host[: frame.size].reshape(frame.shape), frame)
            slot.frame_buffer.copy_to_device(frame.size, slot.copy_stream)
            slot.enqueue_upload_barrier()
            density_shape = self._context_pool.enqueue_inference(binding)
            slot.enqueue_compute_barrier()
            density_bytes = _FLOAT32_BYTES * math.prod(density_shape)
            slot.density_buffer.copy_to_host(density_bytes, slot.copy_stream)
        self._last_bindings.append(binding)
        density_view = slot.density_buffer.host[:density_bytes].view(np.float32).reshape(density_shape)
        slot.collect_density = cache(partial(_collect_density, self._cuda, slot.copy_stream, density_view))
        return slot.collect_density

    def inspect_layers(self) -> str:
        """Return the engine's layers in the JSON format of TensorRT's engine inspector."""
        with self._cuda:
            return self._context_pool.inspect_layers()

    def repeat_last_inference(self, repeat_count: int) -> None:
        """Run the last frame's inference `repeat_count` times without any copies, for benchmarking."""
        for slot in self._slots:
            slot.flush_result()
        with self._cuda:
            for binding in self._last_bindings * repeat_count:
                self._context_pool.enqueue_inference(binding)
            self._cuda.synchronize_stream(self._compute_stream)

    def close(self) -> None:
        self._finalizer()

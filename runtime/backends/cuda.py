"""The CUDA driver calls that the TensorRT backend needs, implemented with cuda-bindings and with pycuda.

Device addresses and stream handles are plain integers.
"""

import ctypes
import importlib.util
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import numpy as np

from runtime.backends import nvidia
from runtime.common.errors import UserError

_INITIALIZATION_LOCK = threading.Lock()
_CU_STREAM_NON_BLOCKING = 1  # the stream does not synchronize with the default stream, which any thread may use


class CudaDriver(ABC):
    """Wraps the first GPU's primary context, and owns the resources that are created through it.

    A `with` block makes the context current in the calling thread. The context is retained until the process exits:
    releasing it would destroy the resources of TensorRT and of other backends, and pycuda would leave it current.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None: ...

    @abstractmethod
    def allocate_device(self, size_bytes: int) -> int:
        """Allocate device memory and return its address."""

    @abstractmethod
    def allocate_pinned(self, size_bytes: int) -> np.ndarray:
        """Allocate page-locked host memory and return it as a uint8 array."""

    @abstractmethod
    def allocate_mapped(self, size_bytes: int) -> tuple[np.ndarray, int]:
        """Allocate page-locked host memory that the GPU can access, and return it with its device address."""

    @abstractmethod
    def create_stream(self) -> int: ...

    @abstractmethod
    def copy_to_device(self, address: int, host: np.ndarray, stream: int) -> None: ...

    @abstractmethod
    def copy_to_host(self, host: np.ndarray, address: int, stream: int) -> None: ...

    @abstractmethod
    def create_stream_barrier(self, producer_stream: int, consumer_stream: int) -> Callable[[], None]:
        """Return a callable that makes `consumer_stream` wait for the work enqueued so far on `producer_stream`."""

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    def capture_graph(
        self, enqueue_work: Callable[[], None], stream: int, resources: ExitStack
    ) -> Callable[[], None] | None:
        """Capture the work that `enqueue_work` puts on `stream` as a CUDA graph, without running it.

        Returns:
            A callable that launches the graph until `resources` is closed, or None if the library has no graph API.

        Raises:
            UserError: The capture failed. `stream` remains usable.
        """
        return None

    def close(self) -> None:
        """Free every allocation, stream and event that this object has created."""
        with self:
            self._resources.close()


def _create_cuda_error(cause: str, is_out_of_memory: bool) -> UserError:
    if is_out_of_memory:
        return UserError(f"the GPU is out of memory ({cause})", "stop other programs, or build with a smaller --tile")
    return UserError(f"CUDA's {cause}", "run python -m runtime.doctor")


class PyCudaDriver(CudaDriver):
    """The pycuda implementation.

    It returns no pycuda objects, because their destructors free resources and must run while the context is current.
    """

    def __init__(self) -> None:
        super().__init__()
        from pycuda import driver

        self._driver = driver
        self._context = self._retain_primary_context(driver)
        self._streams: dict[int, Any] = {}
        self._events: list[Any] = []
        self._resources.callback(self._streams.clear)
        self._resources.callback(self._events.clear)

    @staticmethod
    @cache
    def _retain_primary_context(driver: Any) -> Any:
        driver.init()
        context = driver.Device(0).retain_primary_context()
        # The extra reference prevents the destructor, which would detach the primary context at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
        return context

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._driver.Context.pop()
        if isinstance(error, self._driver.Error):
            raise _create_cuda_error(str(error), isinstance(error, self._driver.MemoryError)) from None

    def allocate_device(self, size_bytes: int) -> int:
        allocation = self._driver.mem_alloc(size_bytes)
        self._resources.callback(allocation.free)
        return int(allocation)

    def allocate_pinned(self, size_bytes: int, flags: int = 0) -> np.ndarray:
        host = self._driver.pagelocked_empty(size_bytes, np.uint8, mem_flags=flags)
        self._resources.callback(host.base.free)
        return host

    def allocate_mapped(self, size_bytes: int) -> tuple[np.ndarray, int]:
        host: Any = self.allocate_pinned(size_bytes, self._driver.host_alloc_flags.DEVICEMAP)
        return host, int(host.base.get_device_pointer())

    def create_stream(self) -> int:
        stream = self._driver.Stream(_CU_STREAM_NON_BLOCKING)
        self._streams[int(stream.handle)] = stream
        return int(stream.handle)

    def copy_to_device(self, address: int, host: np.ndarray, stream: int) -> None:
        self._driver.memcpy_htod_async(address, host, self._streams[stream])

    def copy_to_host(self, host: np.ndarray, address: int, stream: int) -> None:
        self._driver.memcpy_dtoh_async(host, address, self._streams[stream])

    def create_stream_barrier(self, producer_stream: int, consumer_stream: int) -> Callable[[], None]:
        event_index = len(self._events)  # the closure must not keep the event alive
        self._events.append(self._driver.Event(self._driver.event_flags.DISABLE_TIMING))

        def enqueue_barrier() -> None:
            event = self._events[event_index].record(self._streams[producer_stream])
            self._streams[consumer_stream].wait_for_event(event)

        return enqueue_barrier

    def synchronize_stream(self, stream: int) -> None:
        self._streams[stream].synchronize()


def _call_driver(function_name: str, *arguments: Any) -> Any:
    """Call a cuda-bindings driver function, check its status, and return its first output value, if any."""
    from cuda.bindings import driver

    status, *values = getattr(driver, function_name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        is_out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise _create_cuda_error(f"{function_name} failed with {status.name}", is_out_of_memory)
    return values[0] if values else None


class CudaBindingsDriver(CudaDriver):
    """The cuda-bindings implementation, which also supports CUDA graphs."""

    def __init__(self) -> None:
        super().__init__()
        from cuda.bindings import driver

        self._driver = driver
        self._context = self._retain_primary_context()

    @staticmethod
    @cache
    def _retain_primary_context() -> Any:
        _call_driver("cuInit", 0)
        return _call_driver("cuDevicePrimaryCtxRetain", _call_driver("cuDeviceGet", 0))

    def _create_resource(self, constructor_name: str, destructor_name: str, *arguments: Any) -> Any:
        handle = _call_driver(constructor_name, *arguments)
        self._resources.callback(_call_driver, destructor_name, handle)
        return handle

    def __enter__(self) -> None:
        _call_driver("cuCtxPushCurrent", self._context)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        _call_driver("cuCtxPopCurrent")

    def allocate_device(self, size_bytes: int) -> int:
        return int(self._create_resource("cuMemAlloc", "cuMemFree", size_bytes))

    def allocate_pinned(self, size_bytes: int, flags: int = 0) -> np.ndarray:
        pointer = self._create_resource("cuMemHostAlloc", "cuMemFreeHost", size_bytes, flags)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(int(pointer)))

    def allocate_mapped(self, size_bytes: int) -> tuple[np.ndarray, int]:
        host = self.allocate_pinned(size_bytes, self._driver.CU_MEMHOSTALLOC_DEVICEMAP)
        return host, int(_call_driver("cuMemHostGetDevicePointer", host.ctypes.data, 0))

    def create_stream(self) -> int:
        return int(self._create_resource("cuStreamCreate", "cuStreamDestroy", _CU_STREAM_NON_BLOCKING))

    def copy_to_device(self, address: int, host: np.ndarray, stream: int) -> None:
        _call_driver("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, stream)

    def copy_to_host(self, host: np.ndarray, address: int, stream: int) -> None:
        _call_driver("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, stream)

    def create_stream_barrier(self, producer_stream: int, consumer_stream: int) -> Callable[[], None]:
        flags = self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        event = self._create_resource("cuEventCreate", "cuEventDestroy", flags)

        def enqueue_barrier() -> None:
            _call_driver("cuEventRecord", event, producer_stream)
            _call_driver("cuStreamWaitEvent", consumer_stream, event, 0)

        return enqueue_barrier

    def synchronize_stream(self, stream: int) -> None:
        _call_driver("cuStreamSynchronize", stream)

    def capture_graph(self, enqueue_work: Callable[[], None], stream: int, resources: ExitStack) -> Callable[[], None]:
        capture_mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call_driver("cuStreamBeginCapture", stream, capture_mode)
        try:
            enqueue_work()
        except BaseException:
            with suppress(UserError):  # ending an invalidated capture returns an error and no graph
                _call_driver("cuGraphDestroy", _call_driver("cuStreamEndCapture", stream))
            raise
        graph = _call_driver("cuStreamEndCapture", stream)
        try:
            executable_graph = _call_driver("cuGraphInstantiate", graph, 0)
        finally:
            _call_driver("cuGraphDestroy", graph)
        resources.callback(_call_driver, "cuGraphExecDestroy", executable_graph)
        return lambda: _call_driver("cuGraphLaunch", executable_graph, stream)


LIBRARIES: dict[str, type[CudaDriver]] = {"cuda-bindings": CudaBindingsDriver, "pycuda": PyCudaDriver}
"""The implementation for each library name, in order of preference."""


def list_installed_libraries() -> list[str]:
    module_specs = {
        "cuda-bindings": importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"),
        "pycuda": importlib.util.find_spec("pycuda"),
    }
    return [name for name in LIBRARIES if module_specs[name]]


def get_install_hint(library_name: str) -> str:
    """Return the command that installs `library_name` in a version that matches the driver."""
    if library_name == "pycuda":
        return "run pip install '.[pycuda]', which compiles it and needs the CUDA toolkit"
    cuda_version = nvidia.get_driver_cuda_version()
    return f"run pip install 'cuda-bindings=={cuda_version}.*'" if cuda_version else "run pip install '.[tensorrt]'"


def open_cuda(library_name: str | None = None) -> CudaDriver:
    """Open the first GPU through `library_name`, which defaults to the result of `select_library_name`."""
    library_name = library_name or select_library_name()
    try:
        with _INITIALIZATION_LOCK:
            return LIBRARIES[library_name]()
    except Exception as error:  # a version mismatch with the driver raises library-specific exceptions
        raise UserError(f"{library_name} cannot open the GPU ({error})", get_install_hint(library_name)) from None


def select_library_name() -> str:
    """Return the value of `L2HCOUNT_CUDA` if it is set, and otherwise the first installed entry of `LIBRARIES`."""
    installed_names = list_installed_libraries()
    requested_name = os.environ.get("L2HCOUNT_CUDA")
    if requested_name and requested_name not in LIBRARIES:
        raise UserError(f"L2HCOUNT_CUDA is {requested_name!r}", f"set it to {' or '.join(LIBRARIES)}")
    if requested_name and requested_name not in installed_names:
        raise UserError(
            f"L2HCOUNT_CUDA is {requested_name!r}, which is not installed", get_install_hint(requested_name)
        )
    if not installed_names:
        raise UserError("neither cuda-bindings nor pycuda is installed", get_install_hint("cuda-bindings"))
    return requested_name or installed_names[0]

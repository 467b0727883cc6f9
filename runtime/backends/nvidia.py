"""Detection of the NVIDIA GPU and its driver, and loading of the TensorRT module."""

import ctypes
import importlib
import importlib.util
import sys
import threading
from collections import deque
from functools import cache
from types import ModuleType
from typing import Any

from runtime.common.errors import UserError

TENSORRT_INSTALL_HINT = (
    "run pip install '.[tensorrt]' (on a Jetson it uses JetPack's: make the venv with --system-site-packages)"
)
# Values of the driver API's CUdevice_attribute.
_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
_ATTRIBUTE_INTEGRATED = 18
_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
_LOGGER_LOCK = threading.Lock()


@cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _get_device_attribute(attribute: int) -> int:
    value = ctypes.c_int()
    if driver := _load_driver():
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    return value.value


def get_gpu_name() -> str | None:
    """Return the first GPU's name, or None if there is no usable GPU.

    The name is part of an engine's key. It includes the compute capability and the SM count, because every Orin
    variant reports the name "Orin".
    """
    driver = _load_driver()
    name = ctypes.create_string_buffer(256)
    if driver is None or driver.cuDeviceGetName(name, len(name), 0) != 0:
        return None
    major = _get_device_attribute(_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    minor = _get_device_attribute(_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return f"{name.value.decode()} (sm_{major}{minor}, {_get_device_attribute(_ATTRIBUTE_MULTIPROCESSOR_COUNT)} SMs)"


def has_integrated_gpu() -> bool:
    """Return whether the GPU shares physical memory with the CPU, as on a Jetson."""
    return bool(_get_device_attribute(_ATTRIBUTE_INTEGRATED))


def get_driver_cuda_version() -> int | None:
    """Return the highest major CUDA version that the driver supports, or None if there is no driver."""
    driver = _load_driver()
    version = ctypes.c_int()
    return version.value // 1000 if driver and driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


@cache
def load_tensorrt() -> ModuleType:
    """Import `tensorrt`, or `tensorrt_rtx` if only that is installed."""
    for module_name in ("tensorrt", "tensorrt_rtx"):
        if importlib.util.find_spec(module_name):
            try:
                return importlib.import_module(module_name)
            except (ImportError, OSError) as error:
                raise UserError(f"{module_name} is installed but does not load ({error})", "reinstall it") from None
    raise UserError("TensorRT is not installed", TENSORRT_INSTALL_HINT)


def is_rtx() -> bool:
    """Return whether the loaded module is TensorRT for RTX."""
    return load_tensorrt().__name__ == "tensorrt_rtx"


def is_tensorrt_older_than(*version: int) -> bool:
    """Return whether TensorRT's major and minor version precede `version`.

    The result is False for TensorRT for RTX, which is versioned separately and has every feature of TensorRT 10.
    """
    return not is_rtx() and tuple(map(int, load_tensorrt().__version__.split(".")[:2])) < version


def get_tensorrt_name() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {load_tensorrt().__version__}"


def get_tensorrt_logger() -> Any:
    """Return the process-wide logger, which buffers the latest messages. TensorRT uses only its first logger."""
    with _LOGGER_LOCK:
        return _create_logger()


@cache
def _create_logger() -> Any:
    base = load_tensorrt().ILogger

    class BufferingLogger(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)
            self.warnings: deque[str] = deque(maxlen=2)
            self.notes: deque[str] = deque(maxlen=50)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.ERROR):
                self.errors.append(message)
            elif int(severity) == int(base.WARNING):
                self.warnings.append(message)
            elif int(severity) == int(base.INFO):
                self.notes.append(message)

    return BufferingLogger()


def drain_error_messages() -> str:
    """Return TensorRT's buffered errors as one line, and clear the buffers.

    If there are no errors, the warnings are returned, because TensorRT logs the cause of some failures as a warning.
    """
    logger = get_tensorrt_logger()
    messages = ", ".join(logger.errors.copy() or logger.warnings.copy())
    logger.errors.clear()
    logger.warnings.clear()
    return " ".join(messages.split()) or "no reason given"


def create_tensorrt_error(failure: str, remedy: str) -> UserError:
    """Return an error whose cause is TensorRT's name, then `failure`, then TensorRT's buffered messages."""
    return UserError(f"{get_tensorrt_name()} {failure} ({drain_error_messages()})", remedy)


def create_tensorrt_object(tensorrt_class: type) -> Any:
    """Instantiate `tensorrt_class`, a `Builder` or a `Runtime`. An incompatible driver first fails at this point."""
    try:
        return tensorrt_class(get_tensorrt_logger())
    except TypeError:  # the bindings raise this when the factory function returns a null pointer
        raise create_tensorrt_error("cannot start on this GPU", _get_driver_remedy()) from None


def _get_driver_remedy() -> str:
    cuda_version = get_driver_cuda_version()
    if has_integrated_gpu():
        return "use JetPack's own TensorRT and no wheel, and run python -m runtime.doctor"
    if cuda_version and cuda_version < 13:
        package = "tensorrt-rtx" if is_rtx() else "tensorrt"
        return (
            f"the driver runs CUDA {cuda_version} and plain {package} is built for CUDA 13, so update the driver, "
            f"or uninstall the tensorrt packages and pip install {package}-cu{cuda_version}"
        )
    return "check the GPU and its free memory with nvidia-smi"

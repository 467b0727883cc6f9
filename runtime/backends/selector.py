"""Selects the backend for each frame size, and builds a missing engine on demand.

`BackendSelector` is a state machine, with these transitions:

    From                        Event                                                 To
    any but _Building           no engine fits a frame, and a precision is untried    _Building
    _Building                   the build succeeds, or is cancelled                   _Idle
    _Building                   the build fails                                       _Failed
    any but _Building           a cached engine fails to load                         _Failed
    _Failed                     no engine fits a frame, and no precision is untried   _CpuFallback

The last transition requires the precision `auto`. With an explicit precision, or if the environment variable
`L2HCOUNT_REQUIRE_GPU` is set, the error is raised instead.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runtime.backends import cpu, nvidia
from runtime.backends.base import Backend
from runtime.backends.build_process import EngineBuildProcess
from runtime.backends.cuda import select_library_name
from runtime.backends.engine_cache import (
    CPU_PLATFORM,
    EngineFile,
    EnginePlatform,
    list_cached_engines,
    select_fastest_engine,
)
from runtime.backends.model_file import ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend, has_int8_products
from runtime.backends.tensorrt import TensorRTBackend
from runtime.common.errors import ErrorMessage, UserError
from runtime.common.types import Size

log = logging.getLogger(__name__)

REQUIRE_GPU_VARIABLE = "L2HCOUNT_REQUIRE_GPU"


def detect_platform() -> tuple[EnginePlatform, str]:
    """Return the fastest usable platform of this machine, and the reason for the selection."""
    gpu_name = nvidia.get_gpu_name()
    if gpu_name is None:
        return CPU_PLATFORM, "no NVIDIA GPU was found"
    try:
        return EnginePlatform(library=nvidia.get_tensorrt_name(), device=gpu_name), f"through {select_library_name()}"
    except UserError as error:
        return CPU_PLATFORM, ErrorMessage(f"{gpu_name} is idle because {error.cause}", error.remedy)


def load_engine(engine: EngineFile, threads: int | None = None) -> Backend:
    """Open the backend that runs `engine`. `threads` limits the threads of a CPU engine."""
    key = engine.info.key
    if key.platform == CPU_PLATFORM:
        return OnnxRuntimeBackend(
            engine.read_payload(), threads=threads, seven_bit_weights=engine.info.seven_bit_weights
        )
    local_platform, _ = detect_platform()
    if key.platform != local_platform:
        raise UserError(
            f"{engine.path} was built for {key.platform}, but this machine has {local_platform}",
            "pass the model file instead, so that an engine is built for this machine",
        )
    return TensorRTBackend.from_key(engine.read_payload(), key, engine.info.model)


@dataclass(frozen=True)
class _Idle:
    """No build is running, and there is no error."""


@dataclass(frozen=True)
class _Building:
    """An engine build is running."""

    process: EngineBuildProcess
    precision: str


@dataclass(frozen=True)
class _Failed:
    """A build or a load has failed. The error is reported if a frame can get no other engine."""

    error_message: str


@dataclass(frozen=True)
class _CpuFallback:
    """The error has been reported, and frames that fit no engine are counted on the CPU."""

    error_message: str


class _BackendPool:
    """Lists one model's usable engines by platform, and loads each backend at most once.

    Args:
        model: The model file.
        precision: The requested precision, or "auto".
        threads: The maximum number of threads for a CPU backend.
        on_load_error: Receives the message of each engine that fails to load.
    """

    def __init__(
        self, model: ModelFile, precision: str, threads: int | None, on_load_error: Callable[[str], None]
    ) -> None:
        self._model = model
        self._precision = precision
        self._threads = threads
        self._on_load_error = on_load_error
        self.uses_int8_products = precision == "auto" and model.info.takes_int8_products and has_int8_products()
        self.engines_by_platform: dict[EnginePlatform, list[EngineFile]] = {}
        self.backends_by_path: dict[Path, Backend] = {}

    def scan_cache(self, platform: EnginePlatform) -> None:
        """List the cached engines for `platform` that have the requested precision and have run at least once."""
        engines = [
            engine
            for engine in list_cached_engines(self._model)
            if engine.info.key.platform == platform
            and self._precision in ("auto", engine.info.key.precision)
            and engine.info.latency_ms is not None
        ]
        if platform == CPU_PLATFORM and self._precision == "auto":
            engines = [engine for engine in engines if cpu.has_exact_int8_kernels(engine.info.seven_bit_weights)]
        self.engines_by_platform[platform] = engines

    def load_fastest_engine(self, platform: EnginePlatform, size_wh: Size) -> EngineFile | None:
        """Load and return the fastest engine for `size_wh`. An engine that fails to load is removed from the list."""
        engines = self.engines_by_platform[platform]
        while (engine := select_fastest_engine(engines, size_wh)) and engine.path not in self.backends_by_path:
            try:
                self.backends_by_path[engine.path] = load_engine(engine, self._threads)
            except (UserError, OSError) as error:
                log.warning("skipping an engine: %s", error)
                engines.remove(engine)
                self._on_load_error(str(error))
        return engine

    def get_backend(self, engine: EngineFile | None) -> Backend:
        """Return the backend of a loaded `engine`. For None, return one that runs the model file on the CPU."""
        if engine:
            return self.backends_by_path[engine.path]
        if self._model.path not in self.backends_by_path:
            self.backends_by_path[self._model.path] = OnnxRuntimeBackend(
                self._model.path,
                threads=self._threads,
                int8_products=self.uses_int8_products,
                int8_activations=self._model.info.precision == "int8",
            )
        return self.backends_by_path[self._model.path]

    def close_backends(self) -> None:
        while self.backends_by_path:
            self.backends_by_path.popitem()[1].close()


class BackendSelector:
    """Provides the fastest verified backend for each frame size, and builds an engine when a frame fits none.

    Args:
        model: The model file.
        precision: "fp32", "fp16", "int8" or "auto".
        max_side: The longest frame side, in pixels, that a new engine must accept.
        size_wh: The expected frame size, whose backend is loaded immediately.
        wait_for_engine: If True, block during a build. Otherwise, frames that fit no engine use the CPU meanwhile.
        on_cpu: If True, do not use the GPU.
        threads: The maximum number of threads for a CPU backend.
    """

    def __init__(
        self,
        model: ModelFile,
        precision: str,
        max_side: int,
        size_wh: Size,
        wait_for_engine: bool,
        on_cpu: bool,
        threads: int | None = None,
    ) -> None:
        self._model = model
        self._precision = precision
        self._max_side = max_side
        self._wait_for_engine = wait_for_engine
        self._platform, self._platform_reason = (CPU_PLATFORM, "the CPU was requested") if on_cpu else detect_platform()
        if self.on_cpu and precision == "fp16":
            raise UserError(f"FP16 needs TensorRT on a GPU, and {self._platform_reason}", "leave the precision at auto")
        self._state: _Idle | _Building | _Failed | _CpuFallback = _Idle()
        self._untried_precisions = _list_build_precisions(model, precision, self._platform)
        self._active_engine: EngineFile | None = None
        self._pool = _BackendPool(model, precision, threads, self._record_load_error)
        for platform in {self._platform, CPU_PLATFORM}:
            self._pool.scan_cache(platform)
        try:
            self.get_backend(self._select_initial_size_wh(size_wh))
        except BaseException:
            self.close()
            raise

    @property
    def on_cpu(self) -> bool:
        """Whether the CPU is the selected platform, and not just a fallback."""
        return self._platform == CPU_PLATFORM

    @property
    def description(self) -> str:
        """The backend that received the last frame, and the reason why it was selected."""
        engine = self._active_engine
        if engine is None:
            precision = "FP32 with INT8 matrix products" if self._pool.uses_int8_products else "FP32"
            return f"ONNX Runtime, {precision}, on the CPU: {self._describe_state()}"
        reason = self._platform_reason if engine.info.key.platform == self._platform else self._describe_state()
        return f"{engine.info.key}: {reason}"

    @property
    def in_flight(self) -> int:
        """The number of frames that every loaded backend can process concurrently."""
        backends = list(self._pool.backends_by_path.values())  # copied, because another thread may load one
        return min((backend.in_flight for backend in backends), default=1)

    def get_backend(self, size_wh: Size) -> Backend:
        """Return the backend for frames of `size_wh`, and advance the state machine."""
        has_switched = False
        if isinstance(self._state, _Building) and self._state.process.has_ended:
            self._finish_build(self._state)
            has_switched = True
        while (engine := self._pool.load_fastest_engine(self._platform, size_wh)) is None:
            if not isinstance(self._state, _Building) and self._untried_precisions:
                self._start_build(self._untried_precisions.pop(0))
            if isinstance(self._state, _Failed):
                self._fall_back_to_cpu(self._state)
            if not (isinstance(self._state, _Building) and self._wait_for_engine):
                break
            self._finish_build(self._state)
            has_switched = self._active_engine is not None
        self._active_engine = engine or self._pool.load_fastest_engine(CPU_PLATFORM, size_wh)
        if has_switched and not isinstance(self._state, _Building):
            log.info("now counting with %s", self.description)
        return self._pool.get_backend(self._active_engine)

    def close(self) -> None:
        if isinstance(self._state, _Building):
            self._state.process.cancel()
            self._state = _Idle()
        self._pool.close_backends()

    def _select_initial_size_wh(self, expected_wh: Size) -> Size:
        """Return `expected_wh`, unless only engines for other sizes are cached.

        Such an engine was built for one camera and may fit every actual frame, so no build is started in advance.
        """
        size_wh = min(expected_wh[0], self._max_side), min(expected_wh[1], self._max_side)
        engines = self._pool.engines_by_platform[self._platform]
        if engines and not select_fastest_engine(engines, size_wh):
            return engines[0].info.key.max_wh
        return size_wh

    def _describe_state(self) -> str:
        """Return the reason why a frame that fits no engine of the selected platform is counted on the CPU."""
        state = self._state
        if isinstance(state, _Building):
            return f"an {state.precision.upper()} engine for {self._platform} is being built, which can take minutes"
        if isinstance(state, _Failed | _CpuFallback) and not self.on_cpu:
            return f"the engine for {self._platform} could not be built or loaded: {state.error_message}"
        return self._platform_reason

    def _start_build(self, precision: str) -> None:
        self._state = _Building(EngineBuildProcess(self._model, precision, self._max_side, self.on_cpu), precision)
        if self._wait_for_engine or self._pool.backends_by_path:  # otherwise the caller logs `description` next
            log.info("%s", self._describe_state())

    def _finish_build(self, state: _Building) -> None:
        error_message = state.process.wait_for_error()
        if error_message is None:
            self._state = _Idle()
            self._pool.close_backends()
            self._pool.scan_cache(self._platform)
            return
        self._state = _Failed(error_message)
        if self._untried_precisions:
            log.warning("the engine for %s could not be built: %s", self._platform, error_message)

    def _record_load_error(self, error_message: str) -> None:
        if not isinstance(self._state, _Building):
            self._state = _Failed(error_message)

    def _fall_back_to_cpu(self, state: _Failed) -> None:
        if self._precision != "auto" or (os.environ.get(REQUIRE_GPU_VARIABLE) and not self.on_cpu):
            raise UserError(state.error_message)
        self._state = _CpuFallback(state.error_message)
        if not self.on_cpu:
            log.warning("%s", self._describe_state())


def _list_build_precisions(model: ModelFile, precision: str, platform: EnginePlatform) -> list[str]:
    """Return the precisions to build for `platform`, in the order in which they are tried.

    With "auto", INT8 precedes FP16 if it is the selected precision on any GPU platform in the cache. The precision
    then survives a TensorRT upgrade, and a change of a Jetson's power mode, which changes the number of SMs.
    """
    if platform == CPU_PLATFORM:
        return ["int8"] if precision == "int8" else []
    if precision != "auto":
        return [precision]
    gpu_engines = [engine for engine in list_cached_engines(model) if engine.info.key.platform != CPU_PLATFORM]
    prefers_int8 = any(_is_preferred_int8_engine(engine, gpu_engines) for engine in gpu_engines)
    return ["int8", "fp16"] if prefers_int8 and model.info.takes_int8 else ["fp16"]


def _is_preferred_int8_engine(engine: EngineFile, engines: list[EngineFile]) -> bool:
    """Return whether `engine` is INT8, and no engine of another precision in `engines` is faster on its platform."""
    key = engine.info.key
    same_platform_engines = [other for other in engines if other.info.key.platform == key.platform]
    fastest_engine = select_fastest_engine(same_platform_engines, key.max_wh) or engine
    return key.precision == fastest_engine.info.key.precision == "int8"


class FixedEngineSelector:
    """Provides the backend of one explicitly specified engine file for every frame size."""

    def __init__(self, engine: EngineFile, threads: int | None = None) -> None:
        self._backend = load_engine(engine, threads)
        self.in_flight = self._backend.in_flight
        self.on_cpu = engine.info.key.platform == CPU_PLATFORM
        self.description = f"{engine.info.key}: {engine.path} was given"

    def get_backend(self, size_wh: Size) -> Backend:
        return self._backend

    def close(self) -> None:
        self._backend.close()

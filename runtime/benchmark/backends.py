"""Measures the latency, throughput, memory use and count drift of each available backend."""

import multiprocessing
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from runtime.backends.base import Backend
from runtime.backends.engine_cache import CPU_PLATFORM, EngineFile, list_cached_engines
from runtime.backends.model_file import ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.selector import detect_platform, load_engine
from runtime.backends.tensorrt import TensorRTBackend
from runtime.benchmark.clip import create_tiled_frame
from runtime.benchmark.table import TableRow
from runtime.benchmark.timing import measure_median_ms, measure_times_ms
from runtime.common.types import Density, Frame, Size

_BURST_FRAME_COUNT = 50


def benchmark_backends(model: ModelFile, sizes_wh: Sequence[Size], duration_s: float) -> Iterator[TableRow]:
    """Yield a row for `model` itself and for each of its usable engines, at each inference resolution in `sizes_wh`.

    Each backend runs in a separate process, so that its peak memory is measured in isolation.
    """
    usable_platforms = CPU_PLATFORM, detect_platform()[0]
    engines_by_key = {
        engine.info.key: engine for engine in list_cached_engines(model) if engine.info.key.platform in usable_platforms
    }
    targets: list[ModelFile | EngineFile] = [model, *engines_by_key.values()]
    reference_counts: dict[str, float] = {}
    for target in targets:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            for size_wh in sorted(sizes_wh):
                if isinstance(target, ModelFile) or target.info.key.supports_size(size_wh):
                    row = executor.submit(_measure_backend, target, size_wh, duration_s).result()
                    reference_count = reference_counts.setdefault(row["size"], row["count"])
                    yield row | {"drift_percent": 100 * abs(row["count"] - reference_count) / max(reference_count, 1)}


def _measure_backend(target: ModelFile | EngineFile, size_wh: Size, duration_s: float) -> TableRow:
    frame = create_tiled_frame(size_wh)
    backend: Backend
    if isinstance(target, ModelFile):
        platform, precision = CPU_PLATFORM, "fp32"
        backend = OnnxRuntimeBackend(target.path, int8_activations=target.info.precision == "int8")
    else:
        platform, precision = target.info.key.platform, target.info.key.precision
        backend = load_engine(target)
    with backend:
        times_ms = measure_times_ms(lambda: backend.predict_density(frame), duration_s)
        row = {
            "backend": platform.library,
            "precision": precision,
            "size": "{}x{}".format(*size_wh),
            "runs": len(times_ms),
            "median_ms": float(np.median(times_ms)),
            "p99_ms": float(np.percentile(times_ms, 99)),
            "fps": 1000 / float(np.mean(times_ms)),
            "memory_mb": read_peak_memory_mb(),
            "count": backend.predict_count(frame),
        }
        if isinstance(backend, TensorRTBackend):
            row["fps"] = 1000 / measure_pipelined_ms(backend, frame, duration_s)
            row["engine_alone_ms"] = measure_engine_only_ms(backend, frame, duration_s)
            row["gpu_scratch_mb"] = backend.scratch_bytes / 1e6
        return row


def measure_pipelined_ms(backend: Backend, frame: Frame, duration_s: float) -> float:
    """Return the time per frame with two frames in flight, including the copies and the sum of the density map."""
    collectors: deque[Callable[[], Density]] = deque([backend.submit_frame(frame)])

    def run_burst() -> None:
        for _ in range(_BURST_FRAME_COUNT):
            collectors.append(backend.submit_frame(frame))
            collectors.popleft()().sum()

    return measure_median_ms(run_burst, duration_s) / _BURST_FRAME_COUNT


def measure_engine_only_ms(backend: TensorRTBackend, frame: Frame, duration_s: float) -> float:
    """Return the inference time per frame, excluding the copies between host and device."""
    backend.predict_density(frame)
    return measure_median_ms(lambda: backend.repeat_last_inference(_BURST_FRAME_COUNT), duration_s) / _BURST_FRAME_COUNT


def read_peak_memory_mb(process_id: int | str = "self") -> float | None:
    """Return the peak resident set size of the process `process_id`, or None on a system without /proc."""
    status_path = Path(f"/proc/{process_id}/status")
    match = re.search(r"VmHWM:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    return int(match[1]) * 1024 / 1e6 if match else None

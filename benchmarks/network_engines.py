"""Build and time the TensorRT engines that `benchmarks.networks` compares. This module does not import torch."""

import math
from collections.abc import Iterator
from pathlib import Path

from export.tensorrt.engine import BuildRequest, build_engine, create_engine_key
from export.tensorrt.target import detect_tensorrt_platform
from runtime.backends.engine_cache import EngineFile, get_cache_directory
from runtime.backends.model_file import ModelFile
from runtime.backends.tensorrt import TensorRTBackend
from runtime.benchmark.backends import measure_engine_only_ms, measure_pipelined_ms
from runtime.benchmark.clip import create_tiled_frame
from runtime.benchmark.table import TableRow
from runtime.common.precisions import Precision
from runtime.common.types import Size
from runtime.counting.size_selector import get_typical_size_wh

# The graph and the precision of each engine. The first entry is the baseline.
ENGINES: dict[str, tuple[str, Precision]] = {
    "paper-literal-fp16": ("paper literal", "fp16"),
    "edge-int8": ("edge", "int8"),
    "paper-folded-fp16": ("paper folded", "fp16"),
    "paper-folded-int8": ("paper folded", "int8"),
    "edge-fp16": ("edge", "fp16"),
}


def create_request(engine_name: str, model_paths: dict[str, Path], size_wh: Size) -> BuildRequest:
    """Return the build request for an engine that is tuned for `size_wh`.

    `edge` uses its default engine if that is tuned for `size_wh`, so `export.verify_gpu --keep` supplies it.
    `paper` has no drift budget, which would be meaningless for random weights.
    """
    graph, precision = ENGINES[engine_name]
    model = ModelFile.load(model_paths[graph])
    if graph == "edge" and size_wh == get_typical_size_wh(model.info.max_side):
        return BuildRequest(model, precision)
    budget = None if graph == "edge" else math.inf
    return BuildRequest(model, precision, camera_wh=size_wh, max_side=max(size_wh), budget=budget)


def find_cached_engine(request: BuildRequest) -> EngineFile | None:
    path = get_cache_directory() / create_engine_key(request, detect_tensorrt_platform())[0].file_name
    return EngineFile.open(path) if path.exists() else None


def get_or_build_engine(request: BuildRequest) -> EngineFile:
    return find_cached_engine(request) or build_engine(request)


def time_engines(model_paths: dict[str, Path], size_wh: Size, seconds: float, cached_only: bool) -> Iterator[TableRow]:
    """Yield a row for each of `ENGINES`. A missing engine is built, or with `cached_only` gets a row without times."""
    frame = create_tiled_frame(size_wh)
    for engine_name, (graph, precision) in ENGINES.items():
        request = create_request(engine_name, model_paths, size_wh)
        row: TableRow = {"graph": f"{graph}, TensorRT {precision.upper()}"}
        engine = find_cached_engine(request) if cached_only else get_or_build_engine(request)
        if engine is None:
            yield row | {"note": f"not in the cache; run --build {engine_name}"}
            continue
        with TensorRTBackend.from_key(engine.read_payload(), engine.info.key, engine.info.model) as backend:
            yield row | {
                "ms": measure_engine_only_ms(backend, frame, seconds),
                "host_to_count_ms": measure_pipelined_ms(backend, frame, seconds),
                "drift_percent": 100 * engine.info.drift,
            }

"""The engine build: convert the graph to a precision, compile it, validate its counts, and write it to the cache."""

import hashlib
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from calib import quantize
from calib.calibration import require_int8_support, resize_to_inference_resolution, select_calibration
from calib.drift import DRIFT_BUDGETS, CountDrift, FramesByKind, count_frames_by_kind
from calib.frame_selection import DEFAULT_FRAME_COUNT, sample_diverse_frames
from calib.graph import OnnxGraph
from calib.model_file import write_model
from calib.stress_frames import VALIDATION_FRAME_INDICES, generate_stress_frames
from export.tensorrt.builder import compile_graph, read_logged_scratch_bytes
from export.tensorrt.precision_check import check_precision
from export.tensorrt.requirements import get_preset_requirements
from export.tensorrt.target import NO_GPU, describe_unsupported_tensorrt, detect_tensorrt_platform
from runtime.backends.base import Backend
from runtime.backends.engine_cache import (
    CPU_PLATFORM,
    EngineFile,
    EngineInfo,
    EngineKey,
    EnginePlatform,
    get_cache_directory,
)
from runtime.backends.model_file import ModelFile, ModelInfo
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.tensorrt import SLOT_COUNT, TensorRTBackend
from runtime.backends.tiling import DEFAULT_TILE_SIDE_PX, MIN_TILE_SIDE_PX, OVERLAP_PX
from runtime.benchmark.timing import measure_median_ms
from runtime.common.errors import UserError
from runtime.common.precisions import Precision
from runtime.common.resize import MAX_SIDE_PX, fit_inside
from runtime.common.types import Frame, Size
from runtime.counting.size_selector import InputSizeSelector, get_typical_size_wh, validate_side

log = logging.getLogger(__name__)

CPU_MAX_WH = (MAX_SIDE_PX, MAX_SIDE_PX)  # A CPU graph accepts every input size.
MIN_WORKSPACE_BYTES = 64 << 20

_HELD_OUT_FRAMES = slice(1, None, 4)  # These site frames are used for validation instead of calibration.


@dataclass(frozen=True)
class BuildRequest:
    """The parameters of an engine build.

    Attributes:
        model: The FP32 model file to compile.
        precision: The precision of the engine.
        cpu: Whether to build an INT8 graph for ONNX Runtime instead of a TensorRT engine.
        camera_wh: A camera resolution. If set, the engine supports only that camera's inference resolutions.
        max_side: The maximum input side in pixels. The default is the model's maximum.
        calibration_source: A directory, video or camera on which to collect INT8 ranges.
        budget: The maximum count drift as a fraction of the count. The default depends on `precision`.
        tile_side: The side in pixels of the tiles into which larger frames are split. The default is
            `DEFAULT_TILE_SIDE_PX`, or no tiling if `camera_wh` is set.
    """

    model: ModelFile
    precision: Precision = "fp16"
    cpu: bool = False
    camera_wh: Size | None = None
    max_side: int | None = None
    calibration_source: str | None = None
    budget: float | None = None
    tile_side: int | None = None


def build_engine(request: BuildRequest) -> EngineFile:
    """Build and validate the engine for `request`, and write it to the engine cache."""
    model_info = request.model.info
    key, optimal_wh = create_engine_key(request, CPU_PLATFORM if request.cpu else detect_tensorrt_platform())
    if not request.cpu and (reason := describe_unsupported_tensorrt(request.model)):
        raise UserError(reason, "upgrade TensorRT, or run this model on the CPU")
    graph, validation_frames = _prepare_graph(request, key, optimal_wh)
    payload = graph if request.cpu else compile_graph(graph, key, optimal_wh, compute_workspace_bytes(key, model_info))

    can_run = key.platform.device != NO_GPU
    with _open_backend(payload, key, model_info) if can_run else OnnxRuntimeBackend(graph, optimise=False) as backend:
        drift = _check_drift(backend, request, validation_frames)
        latency_ms = None
        if can_run:
            latency_ms = _measure_latency_ms(backend, cv2.resize(validation_frames["dense"][0], optimal_wh))
        if isinstance(backend, TensorRTBackend):
            check_precision(backend.inspect_layers(), key.precision, len(OnnxGraph(graph).find_outputs("Conv")))
            scratch_bytes: int | None = backend.scratch_bytes
        else:
            scratch_bytes = None if request.cpu else read_logged_scratch_bytes()
    if not can_run:
        log.info("no GPU is available, so the engine has not run and the drift was measured with ONNX Runtime")

    info = EngineInfo(
        key=key,
        model=model_info.model_copy(update={"calibration": None}),
        drift=drift.relative_error,
        latency_ms=latency_ms,
        payload_digest=hashlib.sha256(payload).hexdigest(),
        seven_bit_weights=request.cpu and quantize.SEVEN_BIT_WEIGHTS,
        memory_mb=None if scratch_bytes is None else _estimate_memory_mb(scratch_bytes, payload, key, model_info),
    )
    return EngineFile.write(get_cache_directory() / key.file_name, info, payload)


def build_verified_graph(request: BuildRequest) -> bytes:
    """Return the graph for `request` without compiling it, after checking its count drift with ONNX Runtime."""
    graph, validation_frames = _prepare_graph(request, *create_engine_key(request, CPU_PLATFORM))
    with OnnxRuntimeBackend(graph, optimise=request.cpu) as backend:
        _check_drift(backend, request, validation_frames)
    return graph


def write_graph(request: BuildRequest, path: Path) -> None:
    """Write the verified graph for `request` to `path` as a model file."""
    info = request.model.info.model_copy(update={"calibration": None, "precision": request.precision})
    write_model(path, build_verified_graph(request), info)


def create_engine_key(request: BuildRequest, platform: EnginePlatform) -> tuple[EngineKey, Size]:
    """Return the cache key of the engine for `request` on `platform`, and the input size to optimize it for."""
    max_side = validate_side(request.max_side or request.model.info.max_side)
    min_wh, optimal_wh, max_wh = (1, 1), get_typical_size_wh(max_side), (max_side, max_side)
    tile_side: int | None = request.tile_side or DEFAULT_TILE_SIDE_PX
    if request.cpu:
        max_wh, tile_side = CPU_MAX_WH, None
    elif request.camera_wh:
        size_selector = InputSizeSelector(max_side, allow_upscale=request.model.info.any_scale)
        min_wh, optimal_wh, max_wh = size_selector.get_size_range_wh(request.camera_wh)
        tile_side = request.tile_side
    tile_wh = None
    if tile_side and tile_side < max(max_wh):
        if tile_side < MIN_TILE_SIDE_PX:
            raise UserError(
                f"tiles of {tile_side} px would be mostly overlap", f"give --tile {MIN_TILE_SIDE_PX} or more"
            )
        tile_wh = min(max_wh[0], tile_side), min(max_wh[1], tile_side)
        optimal_wh = fit_inside(optimal_wh, tile_wh)
    key = EngineKey(
        model_digest=request.model.digest,
        platform=platform,
        precision=request.precision,
        min_wh=min_wh,
        max_wh=max_wh,
        tile_wh=tile_wh,
    )
    return key, optimal_wh


def compute_workspace_bytes(key: EngineKey, model_info: ModelInfo) -> int:
    """Return the TensorRT workspace limit for the largest padded input in the profile of `key`."""
    multiple = model_info.multiple
    pixel_count = math.prod(math.ceil(side / multiple) * multiple for side in key.profile_range_wh[1])
    bytes_per_pixel = get_preset_requirements(model_info).workspace_bytes_per_pixel
    if key.precision == "fp32":
        bytes_per_pixel *= 2
    return max(MIN_WORKSPACE_BYTES, pixel_count * bytes_per_pixel)


def _estimate_memory_mb(scratch_bytes: int, payload: bytes, key: EngineKey, model_info: ModelInfo) -> float:
    """Log and return the GPU memory of the loaded engine. The size of `payload` approximates weights and kernels."""
    width, height = key.profile_range_wh[1]
    frame_bytes = 3 * width * height
    density_bytes = 4 * math.ceil(width / model_info.stride) * math.ceil(height / model_info.stride)
    buffer_bytes = SLOT_COUNT * (frame_bytes + density_bytes)
    sizes_mb = [size / 1e6 for size in (scratch_bytes, len(payload), buffer_bytes)]
    total_mb = sum(sizes_mb)
    log.info("%.0f MB of GPU memory: %.0f of activations, %.0f of weights and %.0f of buffers", total_mb, *sizes_mb)
    return total_mb


def _prepare_graph(request: BuildRequest, key: EngineKey, optimal_wh: Size) -> tuple[bytes, FramesByKind]:
    """Return the graph in the requested precision, and validation frames that were not used to calibrate it."""
    _validate_request(request)
    model = request.model
    validation_frames = _generate_validation_frames(model.info, key, optimal_wh)
    if request.precision == "fp32":
        return quantize.build_fp32_graph(model.path), validation_frames
    if request.precision == "fp16":
        return quantize.build_fp16_graph(model.path), validation_frames

    calibration = model.info.calibration
    site_frames = []
    if request.calibration_source:
        site_frames = sample_diverse_frames(request.calibration_source, DEFAULT_FRAME_COUNT)
        site_frames = resize_to_inference_resolution(model, site_frames)
        if held_out := site_frames[_HELD_OUT_FRAMES]:
            validation_frames["site"] = [
                frame if key.supports_size((frame.shape[1], frame.shape[0])) else cv2.resize(frame, optimal_wh)
                for frame in held_out
            ]
        del site_frames[_HELD_OUT_FRAMES]
    elif calibration is None:
        log.info("%s has no INT8 ranges, so it is calibrated on the demo clip; --calib adds your scenes", model.path)
    if site_frames or calibration is None:
        calibration = select_calibration(model, site_frames, "a site")
    build_int8_graph = quantize.build_cpu_int8_graph if request.cpu else quantize.build_tensorrt_int8_graph
    return build_int8_graph(model.path, calibration), validation_frames


def _validate_request(request: BuildRequest) -> None:
    model = request.model
    if request.precision != "int8" and (request.cpu or request.calibration_source):
        raise UserError(f"--cpu and --calib require INT8, got {request.precision.upper()}", "add --int8")
    if model.info.precision != "fp32":
        raise UserError(
            f"the model {model.path} is in {model.info.precision.upper()}, expected FP32",
            "give the model that it was converted from",
        )
    if request.precision == "int8":
        require_int8_support(model)


def _generate_validation_frames(model_info: ModelInfo, key: EngineKey, optimal_wh: Size) -> FramesByKind:
    """Return stress frames of a size that `key` supports, plus one frame that spans two tiles if it uses tiling."""
    requirements = get_preset_requirements(model_info)
    size_wh = requirements.validation_wh if key.supports_size(requirements.validation_wh) else optimal_wh
    frames = generate_stress_frames(VALIDATION_FRAME_INDICES, requirements.validation_frames_per_kind, size_wh)
    if key.tile_wh and key.tile_wh[0] < key.max_wh[0]:
        # This frame detects a network whose receptive field exceeds the tile overlap.
        width = min(key.max_wh[0], key.tile_wh[0] + OVERLAP_PX)
        strip = frames["dense"][0][:OVERLAP_PX]
        repeat_count = math.ceil(width / strip.shape[1])
        frames["tiled"] = [np.tile(strip, (1, repeat_count, 1))[:, :width]]
    return frames


def _open_backend(payload: bytes, key: EngineKey, model_info: ModelInfo) -> Backend:
    if key.platform == CPU_PLATFORM:
        return OnnxRuntimeBackend(payload, seven_bit_weights=quantize.SEVEN_BIT_WEIGHTS)
    return TensorRTBackend.from_key(payload, key, model_info)


def _check_drift(backend: Backend, request: BuildRequest, frames: FramesByKind) -> CountDrift:
    """Return the drift of `backend` from FP32 on `frames`, or raise a `UserError` if it exceeds the budget."""
    with OnnxRuntimeBackend(request.model.path) as reference_backend:
        drift = CountDrift(count_frames_by_kind(backend, frames), count_frames_by_kind(reference_backend, frames))
    log.info("%s count drift against FP32: %s", request.precision.upper(), drift)
    budget = DRIFT_BUDGETS[request.precision] if request.budget is None else request.budget
    if violation := drift.describe_violation(budget):
        remedy = "build in FP16, use --calib on varied scenes" if request.precision == "int8" else "build with --fp32"
        raise UserError(f"{violation}, so no file was written", f"{remedy}, or raise --budget")
    return drift


def _measure_latency_ms(backend: Backend, frame: Frame) -> float:
    latency_ms = measure_median_ms(lambda: backend.predict_density(frame), seconds=0.5)
    log.info("%.2f ms per frame at %dx%d", latency_ms, frame.shape[1], frame.shape[0])
    return latency_ms

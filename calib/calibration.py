"""Selection of a model's INT8 activation ranges by the count drift that they cause."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from calib.drift import CountDrift, CountsByKind, FramesByKind, count_frames_by_kind
from calib.model_file import write_model
from calib.quantize import SEVEN_BIT_WEIGHTS, build_cpu_int8_graph, build_tensorrt_int8_graph
from calib.ranges import CALIBRATION_METHODS, ActivationStats, collect_statistics
from calib.stress_frames import CALIBRATION_FRAME_INDICES, generate_stress_frames
from runtime.backends.model_file import Int8Calibration, ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.errors import UserError
from runtime.common.resize import downscale_frame
from runtime.common.types import Frame
from runtime.counting.counter import Counter
from runtime.counting.size_selector import BASE_SIDE_PX

log = logging.getLogger(__name__)

MAX_EVALUATION_FRAME_COUNT = 12
"""The maximum number of site frames on which each calibration method's drift is measured."""


def require_int8_support(model: ModelFile) -> None:
    """Raise a `UserError` if the architecture of `model` cannot be quantized to INT8."""
    if not model.info.takes_int8:
        raise UserError(
            f"the model's preset is {model.info.preset}, whose counts do not hold in INT8",
            "use FP16, or the edge model",
        )


def resize_to_inference_resolution(model: ModelFile, frames: Sequence[Frame]) -> list[Frame]:
    """Downscale each of `frames` to the inference resolution that the runtime selects for it with `model`."""
    with Counter(model.path, "fp32", on_cpu=True) as counter:
        return [
            downscale_frame(frame, counter.count(frame).size_wh) if max(frame.shape) > BASE_SIDE_PX else frame
            for frame in frames
        ]


def calibrate_model(
    model_path: Path | None, frames: Sequence[Frame], output_path: Path, source: str = "a site"
) -> None:
    """Write a copy of the model to `output_path`, with INT8 ranges that cover both `frames` and dense crowds.

    `source` describes the origin of `frames` in the model's metadata.
    """
    model = ModelFile.load(model_path)
    calibration = select_calibration(model, resize_to_inference_resolution(model, frames), source)
    write_model(output_path, model.path.read_bytes(), model.info.model_copy(update={"calibration": calibration}))


def select_calibration(model: ModelFile, frames: Sequence[Frame], source: str) -> Int8Calibration:
    """Evaluate each calibration method on `frames` and the stress frames, and return the one with the least drift.

    A scene that is empty during calibration may be crowded later. Therefore no range is narrower than the range on the
    stress frames, or than the range already stored in `model`.
    """
    require_int8_support(model)
    stress_frames = generate_stress_frames(CALIBRATION_FRAME_INDICES)
    evaluation_frames = {kind: group[::3] for kind, group in stress_frames.items()}
    evaluation_frames["dense"] = stress_frames["dense"]  # Dense frames drift the most, so all of them are used.
    statistics = [collect_statistics(model.path, [frame for group in evaluation_frames.values() for frame in group])]
    sources = [model.info.calibration.source if model.info.calibration else "stress frames from the demo clip"]
    if frames:
        statistics.append(collect_statistics(model.path, frames))
        sources.append(f"{len(frames)} frames of {source}")
        evaluation_frames["site"] = list(frames[:: math.ceil(len(frames) / MAX_EVALUATION_FRAME_COUNT)])
    with OnnxRuntimeBackend(model.path) as backend:
        reference_counts = count_frames_by_kind(backend, evaluation_frames)

    calibrations, drifts = {}, {}
    for method in tqdm(CALIBRATION_METHODS, desc="measuring drift", leave=False, disable=None):
        calibrations[method] = _build_calibration(statistics, model.info.calibration, method, "; ".join(sources))
        drifts[method] = _measure_max_drift(model, calibrations[method], evaluation_frames, reference_counts)
    best_method = min(drifts, key=lambda method: _compute_drift_cost(drifts[method]))
    summary = ", ".join(f"{method} {drift.relative_error:.2%}" for method, drift in drifts.items())
    log.info("selected %s ranges; drift: %s", best_method, summary)
    return calibrations[best_method]


def calibrate_min_max(model: ModelFile, frames: Sequence[Frame], source: str) -> Int8Calibration:
    """Return each tensor's full range on `frames`, without measuring the drift."""
    return _build_calibration([collect_statistics(model.path, frames)], None, "min-max", source)


def _measure_max_drift(
    model: ModelFile, calibration: Int8Calibration, frames: FramesByKind, reference_counts: CountsByKind
) -> CountDrift:
    """Return the larger drift of the TensorRT graph and the CPU graph, which both use `calibration`."""
    tensorrt_graph = build_tensorrt_int8_graph(model.path, calibration)
    cpu_graph = build_cpu_int8_graph(model.path, calibration)
    with (
        OnnxRuntimeBackend(tensorrt_graph, optimise=False) as tensorrt_graph_backend,
        OnnxRuntimeBackend(cpu_graph, seven_bit_weights=SEVEN_BIT_WEIGHTS) as cpu_graph_backend,
    ):
        drifts = [
            CountDrift(count_frames_by_kind(backend, frames), reference_counts)
            for backend in (tensorrt_graph_backend, cpu_graph_backend)
        ]
    return max(drifts, key=_compute_drift_cost)


def _compute_drift_cost(drift: CountDrift) -> float:
    return drift.relative_error + drift.min_budget


def _build_calibration(
    statistics: list[dict[str, ActivationStats]], existing: Int8Calibration | None, method: str, source: str
) -> Int8Calibration:
    """Return the union of the ranges in `existing` and those that `method` computes for each item of `statistics`.

    The channel means come from the last item of `statistics`, which describes the site's frames if there are any.
    """
    compute_threshold = CALIBRATION_METHODS[method]
    ranges, means = {}, {}
    for tensor in statistics[0]:
        tensor_stats = [stats_by_tensor[tensor] for stats_by_tensor in statistics]
        bounds = [stats.clip_range(compute_threshold(stats)) for stats in tensor_stats]
        if existing:
            bounds.append(existing.ranges[tensor])
        ranges[tensor] = min(low for low, _ in bounds), max(high for _, high in bounds)
        channel_means = tensor_stats[-1].channel_sums / tensor_stats[-1].position_count
        means[tensor] = channel_means.astype(float).round(4).tolist()
    return Int8Calibration(method=method, source=source, ranges=ranges, means=means)

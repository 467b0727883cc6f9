"""Numerical verification of an exported graph against its PyTorch network."""

import logging
import math
from collections.abc import Iterable

import numpy as np

from calib.drift import DRIFT_BUDGETS, CountDrift, count_frames_by_kind
from calib.stress_frames import VALIDATION_FRAME_INDICES, generate_stress_frames
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.errors import UserError
from runtime.common.types import Frame
from train.checkpoint import load_checkpoint
from train.model import Network

log = logging.getLogger(__name__)

_CROP_WH_BY_KIND = {"sparse": (480, 352), "dense": (333, 217), "dark": (95, 161), "saturated": (257, 64)}


def verify_graph(graph: bytes, network: Network) -> float:
    """Return the largest difference between `graph` and `network` on the stress frames, as a fraction of the count.

    Density maps of equal shape are compared cell by cell, so that errors cannot cancel. A difference above the FP32
    drift budget raises a `UserError`.
    """
    frames = generate_stress_frames(VALIDATION_FRAME_INDICES, frames_per_kind=1)
    max_relative_error = 0.0
    with OnnxRuntimeBackend(graph) as backend:
        for kind, (width, height) in _CROP_WH_BY_KIND.items():
            frame = frames[kind][0][:height, :width]
            expected = network.predict(frame).numpy()
            actual = backend.predict_density(frame)
            if not math.isfinite(expected.sum()):
                raise UserError(
                    f"the checkpoint predicts a count of {expected.sum()}, which is not finite",
                    "its training diverged, so train it again",
                )
            if actual.shape == expected.shape:
                absolute_error = np.abs(actual - expected).sum()
            else:
                absolute_error = abs(actual.sum() - expected.sum())
            relative_error = float(absolute_error / max(expected.sum(), 1))
            if not relative_error <= DRIFT_BUDGETS["fp32"]:  # The negated comparison also rejects NaN.
                raise UserError(
                    f"the exported graph counts {actual.sum():.3f} where PyTorch counts {expected.sum():.3f} at "
                    f"{width}x{height}, so no file was written",
                    "export with --literal, and report this as a bug",
                )
            max_relative_error = max(max_relative_error, relative_error)
    return max_relative_error


def validate_int8_products(graph: bytes) -> bool:
    """Return whether the counts of `graph` with INT8 matrix products stay within the FP16 drift budget.

    This does not require VNNI, because AVX2 computes the same products more slowly. If the counts equal those of FP32
    exactly, ONNX Runtime ignored the option and nothing was verified, so the result is False.
    """
    frames = generate_stress_frames(VALIDATION_FRAME_INDICES, frames_per_kind=2, size_wh=(576, 288))
    with OnnxRuntimeBackend(graph, int8_products=True) as int8_backend, OnnxRuntimeBackend(graph) as fp32_backend:
        drift = CountDrift(count_frames_by_kind(int8_backend, frames), count_frames_by_kind(fp32_backend, frames))
    if drift.relative_error == 0:
        log.warning(
            "ONNX Runtime computed no matrix product in INT8, so this model file will use FP32 on every CPU; "
            "export it with ONNX Runtime 1.32 or later on a CPU with AVX2"
        )
        return False
    return not drift.describe_violation(DRIFT_BUDGETS["fp16"])


def count_with_shipped_checkpoint(frames: Iterable[Frame]) -> list[float]:
    """Return the PyTorch count of each of `frames`, using the shipped `edge` checkpoint."""
    network = load_checkpoint().network
    return [float(network.predict(frame).sum()) for frame in frames]

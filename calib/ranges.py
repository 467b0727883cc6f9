"""Activation statistics in constant memory, and the calibration methods that derive a clipping threshold from them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import onnx
from tqdm import tqdm

from calib.graph import OnnxGraph
from calib.qdq_placement import list_calibrated_tensors
from runtime.backends.model_file import INPUT_NAME
from runtime.backends.onnx_runtime import open_session
from runtime.common.errors import UserError
from runtime.common.types import Frame

HISTOGRAM_BIN_COUNT = 2048
QUANTIZATION_LEVEL_COUNT = 128
MAX_TILE_SIDE_PX = 512
PERCENTILE = 99.999


@dataclass
class ActivationStats:
    """Running statistics of one tensor's values.

    `histogram` counts the absolute values from 0 to `histogram_limit`, which doubles whenever a value reaches it.
    """

    low: float = 0.0
    high: float = 0.0
    histogram_limit: float = 2.0**-10
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(HISTOGRAM_BIN_COUNT))
    channel_sums: np.ndarray = field(default_factory=lambda: np.zeros(1))
    channel_peaks: np.ndarray = field(default_factory=lambda: np.zeros(1))
    position_count: int = 0

    def add_values(self, values: np.ndarray) -> None:
        """Update the statistics with `values`, whose shape is [1, channels, ...]."""
        channels = values.reshape(values.shape[1], -1)
        low, high = float(channels.min()), float(channels.max())
        if not np.isfinite([low, high]).all():
            raise UserError(
                f"the model's activations range from {low} to {high}, expected finite values",
                "export it again from a valid checkpoint",
            )
        self.low, self.high = min(self.low, low), max(self.high, high)
        while self.histogram_limit <= self.max_magnitude:
            self.histogram_limit *= 2
            self.histogram = np.pad(self.histogram.reshape(-1, 2).sum(1), (0, HISTOGRAM_BIN_COUNT // 2))
        magnitudes = np.abs(channels) if low < 0 else channels
        self.histogram += cv2.calcHist(
            [magnitudes], [0], None, [HISTOGRAM_BIN_COUNT], [0, self.histogram_limit]
        ).ravel()
        self.channel_sums = self.channel_sums + channels.sum(1)
        self.channel_peaks = np.maximum(self.channel_peaks, magnitudes.max(1))
        self.position_count += channels.shape[1]

    @property
    def max_magnitude(self) -> float:
        """The largest absolute value observed."""
        return max(-self.low, self.high)

    def clip_range(self, threshold: float) -> tuple[float, float]:
        """Return the observed minimum and maximum, each limited to an absolute value of `threshold`."""
        return max(self.low, -threshold), min(self.high, threshold)


def compute_min_max_threshold(statistics: ActivationStats) -> float:
    """Return the smallest threshold that clips no observed value."""
    return statistics.max_magnitude


def compute_percentile_threshold(statistics: ActivationStats) -> float:
    """Return the threshold below which `PERCENTILE` percent of the absolute values lie."""
    cumulative_counts = statistics.histogram.cumsum()
    bin_count = np.searchsorted(cumulative_counts, cumulative_counts[-1] * PERCENTILE / 100) + 1
    return float(bin_count) * statistics.histogram_limit / HISTOGRAM_BIN_COUNT


def compute_entropy_threshold(statistics: ActivationStats) -> float:
    """Return the threshold that minimizes the Kullback-Leibler divergence caused by quantization.

    The first bin is replaced with a copy of the second, so that the zeros of a ReLU do not dominate the result.
    """
    histogram = np.concatenate([statistics.histogram[1:2], statistics.histogram[1:]])

    def compute_divergence(bin_count: int) -> float:
        in_range = histogram[:bin_count]
        clipped = np.concatenate([in_range[:-1], [histogram[bin_count - 1 :].sum()]])
        is_occupied = clipped > 0
        bin_levels = np.arange(bin_count) * QUANTIZATION_LEVEL_COUNT // bin_count
        level_means = np.bincount(bin_levels, in_range) / np.bincount(bin_levels, is_occupied).clip(1)
        quantized = level_means[bin_levels][is_occupied].clip(1e-9)
        reference = clipped[is_occupied] / clipped.sum()
        return float((reference * np.log(reference * quantized.sum() / quantized)).sum())

    best_bin_count = min(range(2 * QUANTIZATION_LEVEL_COUNT, HISTOGRAM_BIN_COUNT + 1, 16), key=compute_divergence)
    return best_bin_count * statistics.histogram_limit / HISTOGRAM_BIN_COUNT


CALIBRATION_METHODS: dict[str, Callable[[ActivationStats], float]] = {
    "min-max": compute_min_max_threshold,
    "percentile": compute_percentile_threshold,
    "entropy": compute_entropy_threshold,
}


def collect_statistics(model: Path | bytes, frames: Sequence[Frame]) -> dict[str, ActivationStats]:
    """Run `model` on `frames`, and return the statistics of each tensor that is quantized.

    Frames are processed in tiles, because the activations of a full frame can occupy gigabytes.
    """
    graph = OnnxGraph(model)
    tensors = list_calibrated_tensors(graph)
    del graph.model.graph.output[:]
    graph.model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in tensors
    )
    session = open_session(graph.to_bytes())
    statistics = {name: ActivationStats() for name in tensors}
    for frame in tqdm(frames, desc="collecting ranges", leave=False, disable=None):
        for tile in _split_into_tiles(frame):
            for name, values in zip(tensors, session.run(tensors, {INPUT_NAME: tile}), strict=True):
                statistics[name].add_values(values)
    return statistics


def _split_into_tiles(frame: Frame) -> Iterator[Frame]:
    row_count, column_count = (math.ceil(side / MAX_TILE_SIDE_PX) for side in frame.shape[:2])
    for row in np.array_split(frame, row_count):
        yield from map(np.ascontiguousarray, np.array_split(row, column_count, axis=1))

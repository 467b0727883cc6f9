"""The backend-independent steps from a frame to its `Result`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from runtime.common.errors import UserError
from runtime.common.interval import DensityShape, Interval, IntervalCalibration
from runtime.common.quality_flags import QualityFlag, get_codes, get_messages
from runtime.common.resize import resize_frame
from runtime.common.types import Density, Frame, Size
from runtime.counting import quality
from runtime.counting.density_shape import measure_density_shape
from runtime.counting.incremental import DensityCollector, NetworkHandle, Recount
from runtime.counting.localization import find_heads
from runtime.counting.scene_model import SceneEstimate, SceneEstimateCache
from runtime.counting.size_selector import DensityStats, InputSizeSelector

MAX_BLEND_RATIO = 2
"""The ratio of two blended counts is clipped to this, which limits the error when the probe model detects nobody."""


def blend_counts(count: float, probe_count: float) -> float:
    """Return the geometric mean of a positive `count` and the probe model's `probe_count`."""
    ratio = min(max(probe_count / count, 1 / MAX_BLEND_RATIO), MAX_BLEND_RATIO)
    return count * math.sqrt(ratio)


@dataclass(frozen=True)
class Result:
    """The count and the density map of one image.

    Attributes:
        count: The number of people.
        density: People per cell. It sums to `count`.
        extent_wh: The image's size in cells. It can end inside the last row and column of `density`.
        size_wh: The inference resolution in pixels.
        quality_flags: The reasons why `count` may be unreliable.
        image_wh: The image's original size in pixels. None means that it equals `size_wh`.
        other_density: The probe model's density map, if a probe model also counted the image.
        interval_calibration: The model's parameters for `interval`.
    """

    count: float
    density: Density
    extent_wh: tuple[float, float]
    size_wh: Size = (0, 0)
    quality_flags: list[QualityFlag] = field(default_factory=list)
    image_wh: Size | None = None
    other_density: "Density | None" = field(default=None, repr=False)
    interval_calibration: IntervalCalibration | None = field(default=None, repr=False)

    @property
    def doubts(self) -> list[str]:
        """The message of each quality flag."""
        return get_messages(self.quality_flags)

    @property
    def doubt_codes(self) -> list[str]:
        """The stable code of each entry of `doubts`, in the same order."""
        return get_codes(self.quality_flags)

    @property
    def stride(self) -> int:
        """The side of a density cell, in pixels at the inference resolution."""
        return round(self.size_wh[0] / self.extent_wh[0])

    @cached_property
    def crowding(self) -> float:
        """The mean local density around a person, in people per 8x8 pixels."""
        return DensityStats.from_density(self.density, self.stride).crowding

    @cached_property
    def density_shape(self) -> DensityShape:
        """The statistics of `density` from which `interval` is predicted."""
        return measure_density_shape(self.density, self.crowding)

    @property
    def other_count(self) -> float | None:
        """The probe model's count, or None if there is no probe model."""
        return None if self.other_density is None else float(self.other_density.sum())

    @cached_property
    def interval(self) -> Interval | None:
        """The [low, high] range that holds the true count for 80% of images, or None for an uncalibrated model."""
        calibration = self.interval_calibration
        return calibration.predict_interval(self.count, self.density_shape, self.other_count) if calibration else None

    @cached_property
    def heads(self) -> list[list[float]]:
        """The [x, y] positions of `round(count)` heads in image pixels, in order of decreasing likelihood."""
        points_xy = find_heads(self.density, self.extent_wh, self.image_wh or self.size_wh)
        return points_xy.astype(float).round(1).tolist()


@dataclass(frozen=True)
class PendingResult:
    """A submitted frame whose inference may still be running.

    Attributes:
        collect_density: Waits for the inference and returns the density map.
        size_wh: The inference resolution in pixels.
        stride: The side of a density cell in pixels.
        image_wh: The image's original size in pixels.
        frame_flags: The quality flags that were computed at submission.
        probe_result: The probe model's result for the same frame.
        blend: Whether to blend the count with that of `probe_result`.
        interval_calibration: The model's parameters for `Result.interval`.
        scene: The scene model's estimate for the frame.
    """

    collect_density: DensityCollector
    size_wh: Size
    stride: int
    image_wh: Size | None = None
    frame_flags: Sequence[QualityFlag] = ()
    probe_result: Result | None = None
    blend: bool = False
    interval_calibration: IntervalCalibration | None = None
    scene: SceneEstimate | None = None

    def result(self) -> Result:
        """Wait for the inference and return its result."""
        result = self._collect_result()
        if self.probe_result:
            result.quality_flags.extend(quality.check_model_agreement(result.count, self.probe_result.count))
            if self.blend and result.count:
                blended_count = blend_counts(result.count, self.probe_result.count)
                result = replace(result, count=blended_count, density=result.density * (blended_count / result.count))
        if self.scene:
            result.quality_flags.extend(quality.check_scene(self.scene, result.count, lambda: result.density_shape))
        return result

    def _collect_result(self) -> Result:
        """Return the result of this network alone."""
        density = self.collect_density()
        count = float(density.sum())
        if not math.isfinite(count) or count < 0:
            raise UserError(
                f"the model gave a count of {count}, expected a finite number of at least 0",
                "try --precision fp32, or export the model again",
            )
        result = Result(
            count=count,
            density=density,
            extent_wh=(self.size_wh[0] / self.stride, self.size_wh[1] / self.stride),
            size_wh=self.size_wh,
            quality_flags=list(self.frame_flags),
            image_wh=self.image_wh,
            other_density=self.probe_result.density if self.probe_result else None,
            interval_calibration=self.interval_calibration,
        )
        result.quality_flags.extend(quality.check_crowding(result.crowding))  # `interval` reuses the cached value.
        return result

    @property
    def density_stats(self) -> DensityStats:
        """The statistics of the density map. Reading them waits for the inference."""
        return DensityStats.from_density(self.collect_density(), self.stride)


@dataclass(frozen=True)
class Predictor:
    """Selects a frame's inference resolution, runs a network at it, and applies the quality checks.

    Attributes:
        network: The network that produces the density map.
        probe: A faster predictor. It evaluates candidate resolutions and rotations, and cross-checks the count.
        blend: If True, the density map is scaled to `blend_counts` of the network's and the probe's counts.
        interval_calibration: The model's parameters for `Result.interval`.
        scene_estimates: The source of the scene model's estimates, or None to skip the checks that need them.
    """

    network: NetworkHandle
    probe: "Predictor | None" = None
    blend: bool = False
    interval_calibration: IntervalCalibration | None = None
    scene_estimates: SceneEstimateCache | None = None

    def submit_frame(
        self, frame: Frame, sizer: InputSizeSelector, source_wh: Size | None = None, recount: Recount | None = None
    ) -> PendingResult:
        """Start counting `frame` at the resolution that `sizer` selects. The arguments are `Counter.submit`'s.

        A prediction that was made during resolution selection is reused.
        """
        frame_wh = frame.shape[1], frame.shape[0]
        main_cache = _PredictionCache(self, frame)
        probe_cache = _PredictionCache(self.probe, frame) if self.probe else None
        size_wh = sizer.select_size_wh(source_wh or frame_wh, (probe_cache or main_cache).compute_stats, frame_wh)

        flags = quality.check_brightness(frame)
        probe_result = None
        if probe_cache:
            probe_result = probe_cache.get_prediction(size_wh).result()
            flags += quality.check_orientation(
                frame, probe_result.count, lambda rotated: probe_cache.predictor.submit_resized(rotated).density_stats
            )

        if recount:
            cached = main_cache.predictions.get(size_wh)
            collect_density = recount.submit_frame(
                self.network, resize_frame(frame, size_wh), cached.collect_density if cached else None
            )
        else:
            collect_density = main_cache.get_prediction(size_wh).collect_density
        return PendingResult(
            collect_density=collect_density,
            size_wh=size_wh,
            stride=self.network.stride,
            image_wh=source_wh or frame_wh,
            frame_flags=flags,
            probe_result=probe_result,
            blend=self.blend,
            interval_calibration=self.interval_calibration,
            scene=self.scene_estimates.get_estimate(sizer, frame) if self.scene_estimates else None,
        )

    def submit_resized(self, resized_frame: Frame) -> PendingResult:
        """Start the network on `resized_frame` at its current size, without the probe model or the frame checks."""
        height, width = resized_frame.shape[:2]
        return PendingResult(self.network.submit_frame(resized_frame), (width, height), self.network.stride)


@dataclass(frozen=True)
class _PredictionCache:
    """Caches one predictor's predictions for one frame by inference resolution."""

    predictor: Predictor
    frame: Frame
    predictions: dict[Size, PendingResult] = field(default_factory=dict)

    def get_prediction(self, size_wh: Size) -> PendingResult:
        if size_wh not in self.predictions:
            self.predictions[size_wh] = self.predictor.submit_resized(resize_frame(self.frame, size_wh))
        return self.predictions[size_wh]

    def compute_stats(self, size_wh: Size) -> DensityStats:
        return self.get_prediction(size_wh).density_stats

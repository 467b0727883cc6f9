"""Selection of the inference resolution: the size in pixels at which a frame is passed to the network."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import cv2

from runtime.common.errors import UserError
from runtime.common.resize import MAX_SIDE_PX, fit_inside
from runtime.common.types import Density, Size

BASE_SIDE_PX = 1024
CANDIDATE_SIDES_PX = (BASE_SIDE_PX, 1440, 2048, 2880, 4096, 5760)
BELOW_BASE_SIDE_PX = 720
"""The side that is one step below `BASE_SIDE_PX`. It is used for comparison only."""
UPSCALE_FACTORS = (1.41, 2, 2.83, 4)
MAX_CROWDING = 0.3
"""A higher resolution is selected above this `DensityStats.crowding`."""
MAX_GAIN_FRACTION = 0.2
MAX_GAIN_HEADS = 2
"""A higher resolution is selected if one step adds more heads than this and `MAX_GAIN_FRACTION` of those before it."""
MAX_SPARSE_UPSCALE_SIDE_PX = 400
"""Above this side, only crowding justifies upscaling, because most of the heads that it would add are false."""
MIN_PEAK_DENSITY = 0.025
"""Cells above this density count as heads. It is in people per 8x8 pixels, averaged over 32x32 pixels."""
HYSTERESIS_FACTOR = 0.6
"""Scales the limits for sizes below a stream's current one, so that the resolution does not oscillate."""
CHECK_INTERVAL_FRAMES = 50
CONFIRMATION_INTERVAL_FRAMES = 5
REQUIRED_CONFIRMATION_COUNT = 3

_MIN_STEP_RATIO = 1.1  # a candidate within this ratio of the maximum size is redundant
_UNSELECTED_WH: Size = (0, 0)


def validate_side(side: int) -> int:
    """Return `side` in pixels, or raise `UserError` if it is not a supported inference resolution."""
    if not 0 < side <= MAX_SIDE_PX:
        raise UserError(f"frames cannot be counted at {side} px a side", f"choose a size up to {MAX_SIDE_PX}")
    return side


def get_typical_size_wh(max_side: int) -> Size:
    """Return the size that a dynamic-shape engine with the limit `max_side` is optimized for."""
    return fit_inside((BASE_SIDE_PX, BASE_SIDE_PX * 3 // 4), (max_side, max_side))


class DensityStats(NamedTuple):
    """Density statistics used to select the inference resolution.

    Attributes:
        crowding: The mean local density around a person, in people per 8x8 pixels. The higher it is, the more
            heads the network merges.
        head_count: The number of people in distinct peaks. It excludes the background density, which grows with the
            image area.
    """

    crowding: float
    head_count: float

    @classmethod
    def from_density(cls, density: Density, stride: int) -> "DensityStats":
        """Compute the statistics of `density`, whose cells have a side of `stride` pixels."""
        window_cells = max(1, 32 // stride)
        local_density = cv2.blur(density, (window_cells, window_cells)) * (8 / stride) ** 2
        return cls(
            crowding=float((density * local_density).sum() / max(density.sum(), 1)),
            head_count=float(density[local_density > MIN_PEAK_DENSITY].sum()),
        )


StatsProvider: TypeAlias = Callable[[Size], DensityStats]
"""Runs a network on the current frame at the given resolution, and returns the statistics of the density map."""


class InputSizeSelector:
    """Selects one camera's inference resolution and keeps it stable from frame to frame.

    It selects the smallest candidate at which the crowd is not too dense to resolve and one step up in resolution adds
    few heads. The candidates start at `BASE_SIDE_PX` for a larger frame, and at the native size for a smaller one.

    Args:
        max_side: The maximum length of the longer side, in pixels.
        size_wh: A fixed bounding size in pixels, which disables the selection.
        allow_upscale: Whether a small frame may be upscaled, up to `BASE_SIDE_PX`.
    """

    def __init__(self, max_side: int, size_wh: Size | None = None, allow_upscale: bool = False) -> None:
        self._upscale_factors = UPSCALE_FACTORS if allow_upscale else ()
        self._bounds_wh = size_wh or (max_side, max_side)
        self._is_fixed = size_wh is not None
        self._frame_wh: Size | None = None
        self._selected_wh = _UNSELECTED_WH
        self._frames_until_check = 0
        self._confirmation_count = 0

    def get_max_size_wh(self, frame_wh: Size) -> Size:
        """Return the largest resolution for frames of size `frame_wh` that needs no upscaling."""
        return fit_inside(frame_wh, self._bounds_wh)

    def list_candidate_sizes(self, frame_wh: Size) -> list[Size]:
        """Return the resolutions that may be selected for frames of size `frame_wh`, in ascending order."""
        max_size_wh = self.get_max_size_wh(frame_wh)
        if self._is_fixed:
            return [max_size_wh]
        downscaled_sizes = [
            fit_inside(frame_wh, (side, side))
            for side in CANDIDATE_SIDES_PX
            if side * _MIN_STEP_RATIO < max(max_size_wh)
        ]
        upscaled_sizes = [
            (round(factor * frame_wh[0]), round(factor * frame_wh[1]))
            for factor in self._upscale_factors
            if factor * max(frame_wh) <= min(BASE_SIDE_PX, *self._bounds_wh)
        ]
        return [*downscaled_sizes, max_size_wh, *upscaled_sizes]

    def get_size_range_wh(self, frame_wh: Size) -> tuple[Size, Size, Size]:
        """Return the minimum, typical and maximum resolutions that are evaluated for frames of size `frame_wh`."""
        candidates = self.list_candidate_sizes(frame_wh)
        min_wh = typical_wh = candidates[0]
        if typical_wh < self.get_max_size_wh(frame_wh):
            min_side = round(max(typical_wh) * BELOW_BASE_SIDE_PX / BASE_SIDE_PX)
            min_wh = fit_inside(typical_wh, (min_side, min_side))
        return min_wh, typical_wh, candidates[-1]

    def get_decode_size_wh(self, frame_wh: Size) -> Size:
        """Return the size to which a decoder may downscale the next frame. Any thread may call this.

        It is the selected resolution, or the maximum size when a check is due.
        """
        max_size_wh = self.get_max_size_wh(frame_wh)
        is_stable = frame_wh == self._frame_wh and self._frames_until_check > 0 and self._selected_wh != _UNSELECTED_WH
        return min(self._selected_wh, max_size_wh) if is_stable else max_size_wh

    def select_size_wh(self, frame_wh: Size, compute_stats: StatsProvider, delivered_wh: Size | None = None) -> Size:
        """Return the inference resolution for the current frame.

        The selection is checked every `CHECK_INTERVAL_FRAMES`, and changes only after `REQUIRED_CONFIRMATION_COUNT`
        consecutive checks have preferred a different resolution.

        Args:
            frame_wh: The source's native size in pixels.
            compute_stats: Evaluates the current frame at a candidate resolution.
            delivered_wh: The decoded frame's size. A check is postponed while it is below the maximum size.
        """
        has_full_resolution = (delivered_wh or frame_wh) >= self.get_max_size_wh(frame_wh)
        if frame_wh != self._frame_wh:
            self._selected_wh = _UNSELECTED_WH  # disables the hysteresis for the first selection
            self._frame_wh = None  # If compute_stats raises, the next frame repeats the selection.
            self._selected_wh = self._find_best_size_wh(frame_wh, compute_stats)
            self._frame_wh = frame_wh
            self._confirmation_count = 0
            self._frames_until_check = CHECK_INTERVAL_FRAMES
        elif self._frames_until_check <= 0 and has_full_resolution:
            self._check_selection(frame_wh, compute_stats)
        self._frames_until_check -= 1
        return self._selected_wh

    def _check_selection(self, frame_wh: Size, compute_stats: StatsProvider) -> None:
        best_wh = self._find_best_size_wh(frame_wh, compute_stats)
        self._confirmation_count = 0 if best_wh == self._selected_wh else self._confirmation_count + 1
        if self._confirmation_count == REQUIRED_CONFIRMATION_COUNT:
            self._selected_wh = best_wh
            self._confirmation_count = 0
        self._frames_until_check = CONFIRMATION_INTERVAL_FRAMES if self._confirmation_count else CHECK_INTERVAL_FRAMES

    def _find_best_size_wh(self, frame_wh: Size, compute_stats: StatsProvider) -> Size:
        """Return the smallest sufficient candidate, or the largest candidate if none is sufficient."""
        candidates = self.list_candidate_sizes(frame_wh)
        previous_wh = self.get_size_range_wh(frame_wh)[0]
        for size_wh, next_wh in pairwise(candidates):
            limit_scale = HYSTERESIS_FACTOR if size_wh < self._selected_wh else 1
            stats = compute_stats(size_wh)
            if stats.crowding > limit_scale * MAX_CROWDING:
                is_sufficient = False
            elif size_wh < self.get_max_size_wh(frame_wh):  # The previous step is cheaper to evaluate than the next.
                is_sufficient = not _step_adds_heads(compute_stats(previous_wh), stats, limit_scale)
            elif max(size_wh) <= MAX_SPARSE_UPSCALE_SIDE_PX:
                is_sufficient = not _step_adds_heads(stats, compute_stats(next_wh), limit_scale)
            else:
                is_sufficient = True
            if is_sufficient:
                return size_wh
            previous_wh = size_wh
        return candidates[-1]


def _step_adds_heads(lower: DensityStats, upper: DensityStats, limit_scale: float) -> bool:
    """Return whether `upper`'s head count exceeds `lower`'s by more than the gain limits, times `limit_scale`."""
    max_gain_heads = max(MAX_GAIN_FRACTION * lower.head_count, MAX_GAIN_HEADS)
    return upper.head_count - lower.head_count > limit_scale * max_gain_heads

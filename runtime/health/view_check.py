"""Checks each frame of a camera for a covered lens, a changed view, blur or a lost signal."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import cv2
import numpy as np

from runtime.common.quality_flags import FlagCode, QualityFlag
from runtime.common.types import Frame
from runtime.health.reference_view import (
    MIN_MATCHED_FRACTION,
    ReferenceView,
    ViewComparison,
    parse_views,
    serialize_views,
)
from runtime.health.view_descriptor import (
    CELL_GRID_WH,
    DESCRIPTOR_SIZE_WH,
    GridArray,
    ViewDescriptor,
    average_per_cell,
    correlate_cells,
)
from runtime.health.view_learning import PlainViewLearner, RelitViewLearner
from runtime.health.view_result import ViewCheckResult
from runtime.health.view_shortcut import TrustedFrame, sample_gray

ViewSourceKind = Literal["camera", "recording", "pictures"]
MaskPolygon = Sequence[tuple[float, float]]

# These thresholds apply to the fraction of the monitored cells that have detail.
_BLANK_DETAIL_FRACTION = 0.01
_OBSCURED_DETAIL_FRACTION = 0.12
_LOW_DETAIL_FRACTION = 0.22

_MAX_NOISE_LAYOUT_CONTRAST = 0.22
_MAX_NOISE_CORRELATION = 0.2
_MAX_NOISE_STEP_S = 2

# These thresholds apply to fractions of the landmarks.
_ALL_LOST_FRACTION = 0.9
_MOSTLY_LOST_FRACTION = 0.6
_PARTLY_LOST_FRACTION = 0.25

# These thresholds apply to the sharpness relative to the initial view.
_SEVERE_BLUR_SHARPNESS = 0.5
_MILD_BLUR_SHARPNESS = 0.75
_MIN_SHORTCUT_SHARPNESS = 0.9

_HYSTERESIS_MARGIN = 0.05
"""A fault clears only when its measurement has recovered by this margin, so that a borderline one does not flap."""
_MAX_SHIFT_FRACTION = 0.04
"""The camera has moved if the view shifts by more than this fraction of its width or height."""
_STABILIZATION_S = 2
_LIGHTING_CHANGE_DURATION_S = 10
"""A camera may take this long to adjust its exposure or to switch to infrared."""
_MAX_VIEW_COUNT = 4
_VIEW_SELECTION_INTERVAL_S = 10
_MAX_STEP_S = 30
_MAX_SAVE_INTERVAL_S = 600
_NO_SIGNAL_REMEDY = "check the lens, the lighting and the video signal"


class ViewChecker:
    """Compares each frame with its camera's reference views, the first of which it learns once the view is stable.

    Args:
        saved_state: An earlier result of `export_state`.
        ignored_polygons: Regions to exclude from the check, in fractions of the frame's width and height.
        kind: A "camera" can accept a new view, and a "recording" cannot. For "pictures", which are unrelated images, no
            reference view is learned.
    """

    def __init__(
        self,
        saved_state: str | None = None,
        ignored_polygons: Iterable[MaskPolygon] = (),
        kind: ViewSourceKind = "camera",
    ) -> None:
        self._kind = kind
        self._monitored_cells = _find_monitored_cells(ignored_polygons)
        self._views = parse_views(saved_state, self._monitored_cells) if saved_state and kind != "pictures" else []
        """The reference views, one for each lighting. The most recently matched one is first."""
        self._time_since_selection_s = 0.0
        self._unstable_view: ReferenceView | None = None
        self._plain_view_learner = PlainViewLearner(self._monitored_cells)
        self._relit_view_learner = RelitViewLearner(self._monitored_cells)
        self._accept_requested = False
        self._fault_duration_s: float | None = None
        self._last_trusted_descriptor: ViewDescriptor | None = None
        self._fault_began_with_lighting_change = False
        self._previous: tuple[ViewDescriptor, float] | None = None
        self._trusted_frame: TrustedFrame | None = None
        self._trusted_comparison: ViewComparison | None = None
        """The comparison of the last fully checked frame, if it matched the current view with no fault."""
        self._saved_age_s = self._total_age_s if self._views else None

    def check_frame(self, frame: Frame, time_s: float) -> ViewCheckResult:
        """Check the BGR `frame` captured at `time_s`, and update the reference view if it has no fault.

        The full check is omitted if too few landmarks have changed since a recent trusted frame to cause a fault.
        """
        samples = sample_gray(frame)
        if self._trusted_frame and not self._accept_requested and self._trusted_frame.covers_frame(samples, time_s):
            return ViewCheckResult()
        self._trusted_frame = self._trusted_comparison = None
        result = self._check_descriptor(ViewDescriptor.from_frame(frame), time_s)
        if (comparison := self._trusted_comparison) and comparison.relative_sharpness >= _MIN_SHORTCUT_SHARPNESS:
            spare_count = _count_spare_landmarks(comparison)
            self._trusted_frame = TrustedFrame(samples, time_s, comparison.landmark_cells, spare_count)
        return result

    def _check_descriptor(self, descriptor: ViewDescriptor, time_s: float) -> ViewCheckResult:
        previous_descriptor, previous_time_s = self._previous or (None, time_s)
        self._previous = descriptor, time_s
        elapsed_s = min(max(time_s - previous_time_s, 0), _MAX_STEP_S)
        if previous_descriptor and elapsed_s <= _MAX_NOISE_STEP_S and self._is_noise(descriptor, previous_descriptor):
            return ViewCheckResult("the frame contains only noise; check the lighting, the cable and the video signal")
        if self._kind == "pictures":
            return self._check_without_reference(descriptor)
        if self._accept_requested and self._measure_detail_fraction(descriptor) > _BLANK_DETAIL_FRACTION:
            self._accept_descriptor(descriptor)
        self._accept_requested = False
        if not self._views:
            return self._check_until_stable(descriptor, elapsed_s)
        result = self._check_against_views(descriptor, elapsed_s)
        self._track_fault(descriptor, result, elapsed_s)
        return result

    def accept_view(self) -> None:
        """Make the next frame a reference view, unless that frame is blank.

        It replaces the other views, except if it shows the same scene or appeared with a change of lighting.
        """
        self._accept_requested = True

    @property
    def needs_saving(self) -> bool:
        """Whether the reference view has changed or aged enough since the last `export_state` to be saved again."""
        if not self._views:
            return False
        if self._saved_age_s is None:
            return True
        return self._total_age_s - self._saved_age_s > min(_MAX_SAVE_INTERVAL_S, 30 + self._saved_age_s)

    def export_state(self) -> str | None:
        """Return the reference views as JSON and mark them as saved, or return None if there is no stable view yet."""
        if not self._views:
            return None
        self._saved_age_s = self._total_age_s
        return serialize_views(self._views)

    @property
    def _total_age_s(self) -> float:
        return sum(view.age_s for view in self._views)

    def _add_view(self, view: ReferenceView) -> None:
        self._views = [view, *self._views[: _MAX_VIEW_COUNT - 1]]
        self._saved_age_s = None

    def _accept_descriptor(self, descriptor: ViewDescriptor) -> None:
        accepted_view = ReferenceView(descriptor, self._monitored_cells)
        comparisons = [view.compare_descriptor(descriptor) for view in self._views]
        has_moved = any(
            comparison.matched_fraction >= MIN_MATCHED_FRACTION and not comparison.is_stationary
            for comparison in comparisons
        )
        has_same_scene = any(view.has_same_scene(accepted_view) for view in self._views)
        if not has_same_scene and (has_moved or not self._fault_began_with_lighting_change):
            self._views = []  # The zones will be redrawn, so the old views must not be trusted again.
        self._add_view(accepted_view)

    def _check_until_stable(self, descriptor: ViewDescriptor, elapsed_s: float) -> ViewCheckResult:
        """Check a frame, and restart the reference view if the camera moved. A handheld camera is never stable."""
        has_low_detail = self._measure_detail_fraction(descriptor) < _LOW_DETAIL_FRACTION
        if has_low_detail and (plain_view := self._plain_view_learner.learn_view(descriptor, elapsed_s)):
            self._add_view(plain_view)
            return self._check_against_views(descriptor, 0)
        result = self._check_without_reference(descriptor)
        if view := self._unstable_view:
            comparison = view.compare_descriptor(descriptor)
            if comparison.is_stationary:
                if _is_mostly_covered(comparison) and comparison.lost_fraction < _ALL_LOST_FRACTION:
                    return self._build_covered_result()
                if (
                    comparison.matched_fraction >= MIN_MATCHED_FRACTION
                    and comparison.lost_fraction < _PARTLY_LOST_FRACTION
                    and not result.obscured_reason
                ):
                    view.update_reference(descriptor, comparison, elapsed_s)
                    if view.age_s >= _STABILIZATION_S:
                        self._add_view(view)
                    return result
        if not result.obscured_reason and not has_low_detail:
            self._unstable_view = ReferenceView(descriptor, self._monitored_cells)
        return result

    def _check_against_views(self, descriptor: ViewDescriptor, elapsed_s: float) -> ViewCheckResult:
        """Check `descriptor` against the current view, then against the others, and then try to learn its view."""
        self._time_since_selection_s += elapsed_s
        if self._time_since_selection_s >= _VIEW_SELECTION_INTERVAL_S:
            self._switch_to_closer_view(descriptor)
        current_view = self._views[0]
        comparison = current_view.compare_descriptor(descriptor)
        result = self._classify_comparison(comparison, descriptor)
        if result.is_trusted:
            current_view.update_reference(descriptor, comparison, elapsed_s)
            self._trusted_comparison = comparison
            return result
        if self._switch_to_closer_view(descriptor):
            return ViewCheckResult()
        may_be_relit = (
            comparison.matched_fraction < MIN_MATCHED_FRACTION + _HYSTERESIS_MARGIN
            and comparison.lost_fraction < _PARTLY_LOST_FRACTION
            and not result.obscured_reason
        )
        if not may_be_relit:
            self._relit_view_learner.reset_candidate()
        elif relit_view := self._relit_view_learner.learn_view(descriptor, elapsed_s, self._views):
            self._add_view(relit_view)
        return result

    def _switch_to_closer_view(self, descriptor: ViewDescriptor) -> bool:
        """Select another view that `descriptor` matches with no fault, and return whether there is one.

        It must be closer than the current view. Otherwise, a night view with a dark region would hide a cover by day.
        """
        self._time_since_selection_s = 0.0
        current_view, *other_views = self._views
        for view in other_views:
            if not view.is_closer_match(descriptor, current_view):
                continue
            if self._classify_comparison(view.compare_descriptor(descriptor), descriptor).is_trusted:
                self._views.remove(view)
                self._views.insert(0, view)
                return True
        return False

    def _track_fault(self, descriptor: ViewDescriptor, result: ViewCheckResult, elapsed_s: float) -> None:
        """Record how long `result` has had a fault, and whether the lighting changed when the fault began."""
        if result.is_trusted:
            self._fault_duration_s = None
            self._last_trusted_descriptor = descriptor
            self._fault_began_with_lighting_change = False
            self._relit_view_learner.reset_candidate()
            return
        self._fault_duration_s = 0 if self._fault_duration_s is None else self._fault_duration_s + elapsed_s
        if self._last_trusted_descriptor and self._fault_duration_s <= _LIGHTING_CHANGE_DURATION_S:
            self._fault_began_with_lighting_change = descriptor.has_different_lighting(self._last_trusted_descriptor)

    def _classify_comparison(self, comparison: ViewComparison, descriptor: ViewDescriptor) -> ViewCheckResult:
        margin = 0 if self._fault_duration_s is None else _HYSTERESIS_MARGIN
        is_recognized = comparison.matched_fraction >= MIN_MATCHED_FRACTION + margin
        is_partly_lost = comparison.lost_fraction >= _PARTLY_LOST_FRACTION - margin
        shift_fraction = max(
            abs(shift) / side for shift, side in zip(comparison.shift_xy, DESCRIPTOR_SIZE_WH, strict=True)
        )
        if not is_recognized or comparison.relative_sharpness < _SEVERE_BLUR_SHARPNESS:
            result = self._check_without_reference(descriptor)
            if result.obscured_reason:
                return result
        if _is_mostly_covered(comparison):
            return self._build_covered_result()
        if is_recognized and shift_fraction > _MAX_SHIFT_FRACTION:
            return self._build_flagged_result(
                "camera_moved", f"the camera has turned by {shift_fraction:.0%} of its frame, so zones are misaligned"
            )
        if is_partly_lost and _is_remainder_matched(comparison):
            return self._build_flagged_result(
                "view_partly_hidden", "part of the reference view is hidden or dark, so people there are missed"
            )
        if not is_recognized or is_partly_lost:
            return self._build_flagged_result(
                "view_not_recognised",
                "the reference view is not recognised: the camera is turned or blocked, or a crowd fills the frame",
            )
        if comparison.relative_sharpness < _MILD_BLUR_SHARPNESS + margin:
            return self._build_flagged_result(
                "view_blurred", "the frame is more blurred than the reference view, so people may be missed"
            )
        return ViewCheckResult()

    def _check_without_reference(self, descriptor: ViewDescriptor) -> ViewCheckResult:
        """Check only that `descriptor` has enough detail to show a scene."""
        detail_fraction = self._measure_detail_fraction(descriptor)
        if detail_fraction <= _BLANK_DETAIL_FRACTION:
            return ViewCheckResult(f"the frame shows nothing; {_NO_SIGNAL_REMEDY}")
        if detail_fraction < _OBSCURED_DETAIL_FRACTION and self._kind != "pictures":
            return self._build_obscured_result("the frame shows almost nothing", _NO_SIGNAL_REMEDY)
        if detail_fraction < _LOW_DETAIL_FRACTION or descriptor.layout_contrast < _MAX_NOISE_LAYOUT_CONTRAST:
            return self._build_flagged_result("low_detail", "the frame has little detail, so the lens may be blocked")
        return ViewCheckResult()

    def _is_noise(self, descriptor: ViewDescriptor, previous: ViewDescriptor) -> bool:
        """Return whether two consecutive frames contain only noise.

        One frame is not enough: a very dense crowd also looks like noise, but stays correlated between frames.
        """
        if max(descriptor.layout_contrast, previous.layout_contrast) >= _MAX_NOISE_LAYOUT_CONTRAST:
            return False
        if self._measure_detail_fraction(descriptor) <= _BLANK_DETAIL_FRACTION:
            return False
        return bool(np.median(correlate_cells(descriptor.pattern, previous.pattern)) < _MAX_NOISE_CORRELATION)

    def _measure_detail_fraction(self, descriptor: ViewDescriptor) -> float:
        return float(descriptor.find_sharp_cells()[self._monitored_cells].mean())

    def _build_covered_result(self) -> ViewCheckResult:
        cause = "most of the reference view is hidden or dark"
        return self._build_obscured_result(cause, "clear the lens and check the lighting")

    def _build_obscured_result(self, cause: str, remedy: str) -> ViewCheckResult:
        if self._kind != "camera":
            return ViewCheckResult(f"{cause}; {remedy}")
        return ViewCheckResult(f"{cause}; {remedy}, or accept this view", can_accept_view=True)

    def _build_flagged_result(self, code: FlagCode, cause: str) -> ViewCheckResult:
        if self._kind != "camera":
            return ViewCheckResult(quality_flags=(QualityFlag(code, cause),))
        flag = QualityFlag(code, f"{cause}; check the camera, or accept this view")
        return ViewCheckResult(quality_flags=(flag,), can_accept_view=True)


def _count_spare_landmarks(comparison: ViewComparison) -> int:
    """Return how many more landmarks could be lost, or cease to match, before `comparison` would be a fault."""
    spare_fraction = min(
        _PARTLY_LOST_FRACTION - comparison.lost_fraction, comparison.matched_fraction - MIN_MATCHED_FRACTION
    )
    return math.ceil(spare_fraction * np.count_nonzero(comparison.landmark_cells)) - 1


def _is_remainder_matched(comparison: ViewComparison) -> bool:
    """Return whether most of the landmarks that are not lost still match.

    That holds for a partial cover, but not for a camera that has turned toward a plainer scene.
    """
    return comparison.matched_fraction > (1 - comparison.lost_fraction) / 2


def _is_mostly_covered(comparison: ViewComparison) -> bool:
    if comparison.lost_fraction >= _ALL_LOST_FRACTION:
        return True
    return comparison.lost_fraction >= _MOSTLY_LOST_FRACTION and _is_remainder_matched(comparison)


def _find_monitored_cells(ignored_polygons: Iterable[MaskPolygon]) -> GridArray:
    """Return a mask of the cells that lie mostly outside `ignored_polygons`, or of all cells if there are none."""
    pixel_mask = np.ones(DESCRIPTOR_SIZE_WH[::-1], np.float32)
    for polygon in ignored_polygons:
        cv2.fillPoly(pixel_mask, [np.multiply(polygon, DESCRIPTOR_SIZE_WH).round().astype(np.int32)], (0,))
    cell_mask = average_per_cell(pixel_mask) > 0.5
    return cell_mask if cell_mask.any() else np.ones(CELL_GRID_WH[::-1], bool)

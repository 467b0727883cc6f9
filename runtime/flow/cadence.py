"""The rate and continuity of a camera's distinct frames.

Cameras and recorders often reach their nominal frame rate by repeating frames. A tracker that took those at face value
would see people stop and then jump, so repeats are skipped. A scene in which nobody moves has the same pixels, but its
frames are tracked as usual. Only a source that repeats frames shows people stopping in mid-stride and then jumping.
"""

import statistics
from collections import deque
from enum import Enum, auto

import cv2
import numpy as np

from runtime.common.types import Array
from runtime.flow.crossings import MIN_WALKING_SPEED_PX_S
from runtime.flow.frame_features import FrameFeatures
from runtime.flow.points import compute_norm
from runtime.flow.tracking import TrackMotion

MIN_FLOW_FPS = 1.5
MAX_FRAME_INTERVAL_S = 1.5

_MIN_FRAME_INTERVAL_S = 0.09  # A higher frame rate adds cost without improving accuracy.
_INTERVAL_HISTORY_LENGTH = 9
_MIN_CHANGE_INTERVAL_COUNT = 3
_MIN_REPEATED_JUMP_FRACTION = 1 / 3  # A source repeats frames if this fraction of its jumps follows a repeat.
_MIN_WALKING_FRACTION = 0.25
_MIN_WALKED_DISTANCE_PX = 24  # This excludes the movement that camera shake gives to new tracks.

# Frames are compared only around heads, so that a clock overlay or moving foliage does not hide a repeat.
_MIN_HEAD_PEOPLE_PER_CELL = 0.02
# A pixel has changed if it differs by more than an encoder's successive versions of one frame do. The threshold is
# lower in a frame with less contrast.
_MAX_CHANGE_THRESHOLD_LEVELS = 32
_CHANGE_THRESHOLD_CONTRAST_FRACTION = 0.2
_MIN_JUMP_COUNT = 0.6  # The people who must vanish from the changed cells for a change to be a jump.
_NEIGHBOURHOOD_KERNEL = np.ones((3, 3), np.uint8)


class FrameAction(Enum):
    """What a tracker should do with a frame."""

    TRACK = auto()
    SKIP = auto()
    """The frame repeats the last tracked frame."""
    RESTART = auto()
    """Frames are missing before this one."""
    SUSPEND = auto()
    """The rate of distinct frames is below `MIN_FLOW_FPS`."""


class _FrameChange(Enum):
    UNKNOWN = auto()
    """There is no comparable earlier frame, or there are no heads to compare."""
    NONE = auto()
    SMALL = auto()
    JUMP = auto()
    """A head has moved by about its own width or more."""


class FrameCadence:
    """Selects the `FrameAction` for each frame of one camera. `fps` is the frame rate, if it is known in advance."""

    def __init__(self, fps: float | None) -> None:
        self._reference: FrameFeatures | None = None
        self._previous_time_s: float | None = None
        self._change_time_s = 0.0
        self._was_walking_at_change = False
        self._frame_intervals_s = deque([1 / fps] if fps else [], maxlen=_INTERVAL_HISTORY_LENGTH)
        self._change_intervals_s: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._did_jumps_follow_repeats: deque[bool] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self.step_interval_s = 0.0
        """The time over which people have moved from the last tracked frame to the frame that is to be tracked."""
        self._tracked_time_s = 0.0
        self.elapsed_s = 0.0
        """The time between those two frames, which is longer than `step_interval_s` if the scene was still."""

    def is_too_soon(self, time_s: float) -> bool:
        """Return whether a frame at `time_s` follows the previous frame too closely to be worth examining."""
        return self._previous_time_s is not None and 0 <= time_s - self._previous_time_s < _MIN_FRAME_INTERVAL_S

    def clear_reference(self) -> None:
        """Do not compare the next frame with an earlier one, because the video has a discontinuity."""
        self._reference = None

    def record_motion(self, motion: TrackMotion) -> None:
        """Record the `motion` of the frame that was just tracked."""
        if self._tracked_time_s == self._change_time_s:
            is_walking = compute_norm(motion.velocity) >= MIN_WALKING_SPEED_PX_S
            is_walking &= compute_norm(motion.end_xy - motion.origin_xy) >= _MIN_WALKED_DISTANCE_PX
            walking_count = motion.weights[is_walking].sum()
            self._was_walking_at_change = bool(walking_count > _MIN_WALKING_FRACTION * motion.weights.sum())

    def select_action(self, features: FrameFeatures, time_s: float) -> FrameAction:
        """Return the action for the frame with `features`, captured at `time_s`."""
        interval_s = None if self._previous_time_s is None else time_s - self._previous_time_s
        change = _classify_change(self._reference, features) if self._reference else _FrameChange.UNKNOWN
        has_gap = False
        if interval_s is not None:
            has_gap = not 0 < interval_s <= MAX_FRAME_INTERVAL_S or self._has_resumed_from_freeze(change, time_s)
            if interval_s > 0:
                self._record_interval(interval_s, change, time_s)
        self._previous_time_s = time_s
        if change is not _FrameChange.NONE:
            self._change_time_s = time_s

        action = FrameAction.RESTART if has_gap else FrameAction.TRACK
        if self._is_rate_too_low():
            action = FrameAction.SUSPEND
        if action is FrameAction.TRACK and change is _FrameChange.NONE and self._is_repeat_likely(time_s):
            return FrameAction.SKIP
        self.elapsed_s = time_s - self._tracked_time_s
        self.step_interval_s = interval_s if interval_s and change is _FrameChange.NONE else self.elapsed_s
        self._reference, self._tracked_time_s = features, time_s
        return action

    def _is_repeat_likely(self, time_s: float) -> bool:
        """Return whether an unchanged frame at `time_s` is more likely a repeat than a view of a still scene."""
        if time_s - self._change_time_s >= MAX_FRAME_INTERVAL_S:
            return False
        history = self._did_jumps_follow_repeats
        return self._was_walking_at_change or sum(history) >= _MIN_REPEATED_JUMP_FRACTION * len(history)

    def _has_resumed_from_freeze(self, change: _FrameChange, time_s: float) -> bool:
        """Return whether people stopped in mid-stride, and have jumped after over `MAX_FRAME_INTERVAL_S`."""
        is_late = time_s - self._change_time_s > MAX_FRAME_INTERVAL_S
        return change is _FrameChange.JUMP and is_late and self._was_walking_at_change

    def _record_interval(self, interval_s: float, change: _FrameChange, time_s: float) -> None:
        self._frame_intervals_s.append(interval_s)
        if change is _FrameChange.JUMP:
            self._change_intervals_s.append(time_s - self._change_time_s)
            self._did_jumps_follow_repeats.append(self._previous_time_s != self._change_time_s)
        elif change is _FrameChange.SMALL:
            self._change_intervals_s.append(interval_s)

    def _is_rate_too_low(self) -> bool:
        """Return whether frames arrive, or change, less often than `MIN_FLOW_FPS`."""
        max_interval_s = 1.001 / MIN_FLOW_FPS  # This accepts exactly MIN_FLOW_FPS despite rounded timestamps.
        if self._frame_intervals_s and statistics.median_low(self._frame_intervals_s) > max_interval_s:
            return True
        has_enough_changes = len(self._change_intervals_s) >= _MIN_CHANGE_INTERVAL_COUNT
        return has_enough_changes and statistics.median_low(self._change_intervals_s) > max_interval_s


def _classify_change(reference: FrameFeatures, current: FrameFeatures) -> _FrameChange:
    """Return how the pixels around the heads of both frames have changed from `reference` to `current`."""
    if reference.size_wh != current.size_wh:
        return _FrameChange.UNKNOWN
    has_head = np.maximum(reference.density, current.density) > _MIN_HEAD_PEOPLE_PER_CELL
    if not has_head.any():
        return _FrameChange.UNKNOWN
    shape_hw = has_head.shape
    contrast = cv2.morphologyEx(current.thumbnail, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD_KERNEL)
    head_contrast = _compute_cell_maxima(contrast, shape_hw)[has_head].max()
    threshold = min(_MAX_CHANGE_THRESHOLD_LEVELS, _CHANGE_THRESHOLD_CONTRAST_FRACTION * head_contrast)
    differences = _compute_cell_maxima(cv2.absdiff(reference.thumbnail, current.thumbnail), shape_hw)
    has_changed = has_head & (differences > threshold)
    if not has_changed.any():
        return _FrameChange.NONE
    vanished_count = (reference.density - current.density)[has_changed].clip(0).sum()
    return _FrameChange.JUMP if vanished_count >= _MIN_JUMP_COUNT else _FrameChange.SMALL


def _compute_cell_maxima(values: Array, shape_hw: tuple[int, ...]) -> Array:
    """Return the maximum of the thumbnail's `values` in and around each cell of a density map of shape `shape_hw`."""
    maxima = cv2.dilate(values, _NEIGHBOURHOOD_KERNEL, iterations=2)
    return cv2.resize(maxima, shape_hw[::-1], interpolation=cv2.INTER_NEAREST)

"""Distinguishes a frozen video stream from a static scene.

A live stream shows motion or sensor noise outside its text overlays. Two analyzers turn frames into events, and
`FreezeDetector` applies those events to the state machine in `_TRANSITIONS`.
"""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

import cv2
import numpy as np

from runtime.common.errors import ErrorMessage
from runtime.common.quality_flags import QualityFlag
from runtime.common.types import Frame

FROZEN_MESSAGE = ErrorMessage("the video is frozen", "restart the camera or its recorder")
MOTION_STOPPED_FLAG = QualityFlag("motion_stopped", "all motion stopped abruptly, so the video may be frozen")
"""Unlike `NO_SENSOR_NOISE_FLAG`, this flag prevents a count from clearing an alarm."""
NO_SENSOR_NOISE_FLAG = QualityFlag("no_sensor_noise", "there is no motion or sensor noise, so the video may be frozen")

_MAX_SAMPLE_WH = (320, 240)
_BLOCK_SIDE_PX = 8
_MIN_MOTION_STEP_S = 0.2
_MAX_MOTION_STEP_S = 1.1
_MOTION_HISTORY_LENGTH = 4
_MIN_ACTIVITY_TIMEOUT_S = 10
"""This covers two key frames at the intervals that most cameras use."""
_OVERLAY_HEIGHT_FRACTION = 0.2
"""The fraction of the height, at both the top and the bottom, that may contain a running clock."""
_MOTION_THRESHOLD_LEVELS = 30
_TEXTURE_THRESHOLD_LEVELS = 2
_NOISE_THRESHOLD_LEVELS = 1.0
_DUPLICATE_THRESHOLD_FRACTION = 0.25
"""Two frames are duplicates if less than this fraction of their textured blocks differ."""
_MIN_NOISY_FRAME_COUNT = 8
"""After this many consecutive noisy frames, a duplicate counts even if it is not known to be a key frame."""


class FreezeResult(NamedTuple):
    """The outcome for one frame: `obscured_reason` if it is frozen, or `quality_flags` if it may be."""

    obscured_reason: str | None = None
    quality_flags: tuple[QualityFlag, ...] = ()


class _FreezeEvent(Enum):
    MOTION = auto()
    ABRUPT_STOP = auto()
    """Widespread motion ended without slowing down."""
    NOISE = auto()
    """Consecutive key frames differ by sensor noise."""
    DUPLICATE = auto()
    """Consecutive key frames are the same."""


class _FreezeState(Enum):
    """The evidence since the last motion. The `STOPPED` states mean that this motion ended abruptly."""

    MOVING = auto()
    NOISY = auto()
    DUPLICATED = auto()
    STOPPED = auto()
    STOPPED_NOISY = auto()
    STOPPED_DUPLICATED = auto()


# MOTION leads to MOVING from every state. Any other pair that is not listed leaves the state unchanged.
_TRANSITIONS = {
    (_FreezeState.MOVING, _FreezeEvent.ABRUPT_STOP): _FreezeState.STOPPED,
    (_FreezeState.MOVING, _FreezeEvent.NOISE): _FreezeState.NOISY,
    (_FreezeState.MOVING, _FreezeEvent.DUPLICATE): _FreezeState.DUPLICATED,
    (_FreezeState.NOISY, _FreezeEvent.ABRUPT_STOP): _FreezeState.STOPPED_NOISY,
    (_FreezeState.NOISY, _FreezeEvent.DUPLICATE): _FreezeState.DUPLICATED,
    (_FreezeState.DUPLICATED, _FreezeEvent.ABRUPT_STOP): _FreezeState.STOPPED_DUPLICATED,
    (_FreezeState.DUPLICATED, _FreezeEvent.NOISE): _FreezeState.NOISY,
    (_FreezeState.STOPPED, _FreezeEvent.NOISE): _FreezeState.STOPPED_NOISY,
    (_FreezeState.STOPPED, _FreezeEvent.DUPLICATE): _FreezeState.STOPPED_DUPLICATED,
    (_FreezeState.STOPPED_NOISY, _FreezeEvent.DUPLICATE): _FreezeState.STOPPED_DUPLICATED,
    (_FreezeState.STOPPED_DUPLICATED, _FreezeEvent.NOISE): _FreezeState.STOPPED_NOISY,
}

_LIVE = FreezeResult()
_FROZEN = FreezeResult(FROZEN_MESSAGE)
_NO_NOISE = FreezeResult(quality_flags=(NO_SENSOR_NOISE_FLAG,))
_MOTION_STOPPED = FreezeResult(quality_flags=(MOTION_STOPPED_FLAG,))
# Each state's result after `frozen_after_s` without motion or noise, and its result after the activity timeout.
_RESULTS_BY_STATE = {
    _FreezeState.MOVING: (_LIVE, _NO_NOISE),
    _FreezeState.NOISY: (_LIVE, _NO_NOISE),
    _FreezeState.DUPLICATED: (_FROZEN, _FROZEN),
    _FreezeState.STOPPED: (_MOTION_STOPPED, _FROZEN),
    _FreezeState.STOPPED_NOISY: (_LIVE, _FROZEN),
    _FreezeState.STOPPED_DUPLICATED: (_FROZEN, _FROZEN),
}


class FreezeDetector:
    """Detects a frozen stream after at least `frozen_after_s` seconds without motion or sensor noise.

    A stream is frozen if two key frames are duplicates, or if motion stopped abruptly and the camera's noise stays
    absent for the activity timeout.
    """

    def __init__(self, frozen_after_s: float) -> None:
        self._frozen_after_s = frozen_after_s
        self._motion_analyzer = _MotionAnalyzer()
        self._noise_analyzer = _NoiseAnalyzer()
        self._state = _FreezeState.MOVING
        self._last_motion_s = 0.0
        self._last_activity_s = 0.0

    def check_frame(self, frame: Frame, time_s: float, is_key_frame: bool | None = None) -> FreezeResult:
        """Update the state with `frame`, and return whether the stream is frozen.

        Args:
            frame: Luma or BGR pixels as decoded. Scaling would remove the noise.
            time_s: The frame's time on the source's clock.
            is_key_frame: None if the decoder does not report it.
        """
        sample = _TimedSample(_sample_pixels(frame), time_s)
        if self._motion_analyzer.is_discontinuity(sample):
            self._motion_analyzer.reset_reference(sample)
            self._noise_analyzer.clear_reference()
            self._apply_event(_FreezeEvent.MOTION, time_s)
        elif event := self._motion_analyzer.detect_event(sample):
            self._apply_event(event, time_s)
        if event := self._noise_analyzer.detect_event(sample, is_key_frame, self._last_motion_s, self._last_activity_s):
            self._apply_event(event, time_s)
        return self._get_result(time_s - self._last_activity_s)

    def _apply_event(self, event: _FreezeEvent, time_s: float) -> None:
        if event in (_FreezeEvent.MOTION, _FreezeEvent.NOISE):
            self._last_activity_s = time_s
        # Noise in the frame that also shows motion is no evidence about the time after that motion.
        if event is _FreezeEvent.MOTION or (event is _FreezeEvent.NOISE and time_s == self._last_motion_s):
            self._state, self._last_motion_s = _FreezeState.MOVING, time_s
        else:
            self._state = _TRANSITIONS.get((self._state, event), self._state)

    def _get_result(self, inactive_s: float) -> FreezeResult:
        if inactive_s < self._frozen_after_s:
            return _LIVE
        activity_timeout_s = max(_MIN_ACTIVITY_TIMEOUT_S, 2.2 * self._noise_analyzer.key_frame_interval_s)
        before_timeout, after_timeout = _RESULTS_BY_STATE[self._state]
        return after_timeout if inactive_s >= activity_timeout_s else before_timeout


class _TimedSample(NamedTuple):
    pixels: Frame
    time_s: float


class _MotionStats(NamedTuple):
    block_fraction: float
    region_count: int


class _MotionAnalyzer:
    """Compares samples at least `_MIN_MOTION_STEP_S` apart, to detect motion and its abrupt end."""

    def __init__(self) -> None:
        self._reference: _TimedSample | None = None
        self._history: deque[_MotionStats] = deque(maxlen=_MOTION_HISTORY_LENGTH)

    def is_discontinuity(self, sample: _TimedSample) -> bool:
        """Return whether `sample` is the first, has a new size, or is earlier than the reference sample."""
        reference = self._reference
        return reference is None or reference.pixels.shape != sample.pixels.shape or sample.time_s < reference.time_s

    def reset_reference(self, sample: _TimedSample) -> None:
        self._reference = sample

    def detect_event(self, sample: _TimedSample) -> _FreezeEvent | None:
        """Return `MOTION`, `ABRUPT_STOP` or None for `sample`."""
        reference = self._reference
        if reference is None or (step_s := sample.time_s - reference.time_s) < _MIN_MOTION_STEP_S:
            return None
        self._reference = sample
        if step_s > _MAX_MOTION_STEP_S:
            self._history.clear()
        motion = _measure_motion(sample.pixels, reference.pixels)
        if motion.region_count:
            self._history.append(motion)
            return _FreezeEvent.MOTION
        stopped_abruptly = _is_sustained_motion(self._history)
        self._history.clear()
        return _FreezeEvent.ABRUPT_STOP if stopped_abruptly else None


class _NoiseAnalyzer:
    """Compares consecutive key frames, because an encoder drops a static scene's noise from all other frames.

    A small difference is neither noise nor a duplicate: an encoder keeps producing new versions of one frozen frame as
    its quality drifts.
    """

    def __init__(self) -> None:
        self.key_frame_interval_s = 0.0
        self._reference: _TimedSample | None = None
        self._baseline_noise_level: float | None = None
        self._consecutive_noisy_count = 0
        self._previous_was_key_frame = False

    def clear_reference(self) -> None:
        self._reference = None

    def detect_event(
        self, sample: _TimedSample, is_key_frame: bool | None, last_motion_s: float, last_activity_s: float
    ) -> _FreezeEvent | None:
        """Return `NOISE`, `DUPLICATE` or None for `sample`. If `is_key_frame` is None, every frame is compared."""
        is_intra_only = bool(is_key_frame) and self._previous_was_key_frame
        self._previous_was_key_frame = bool(is_key_frame)
        if is_key_frame is False:
            return None
        reference, self._reference = self._reference, sample
        if reference is None or (changes := _measure_textured_changes(sample.pixels, reference.pixels)) is None:
            return None
        # Noise reaches every block, unlike the effect of a clock overlay on the encoder.
        noise_level = float(np.percentile(changes, 10))
        changed_fraction = float((changes > 0).mean())
        if is_key_frame:
            self.key_frame_interval_s = sample.time_s - reference.time_s
            if reference.time_s < last_motion_s:  # The stream was live, so its static blocks show its normal noise.
                self._baseline_noise_level = noise_level
                self._consecutive_noisy_count = 0
                return None
        if self._is_sensor_noise(noise_level) or (is_intra_only and changed_fraction > _DUPLICATE_THRESHOLD_FRACTION):
            if not is_key_frame:  # Noise after a pause identifies a key frame.
                self.key_frame_interval_s = sample.time_s - last_activity_s
            self._consecutive_noisy_count += 1
            return _FreezeEvent.NOISE
        expects_noise = is_key_frame or self._consecutive_noisy_count >= _MIN_NOISY_FRAME_COUNT
        self._consecutive_noisy_count = 0
        return _FreezeEvent.DUPLICATE if expects_noise and changed_fraction < _DUPLICATE_THRESHOLD_FRACTION else None

    def _is_sensor_noise(self, noise_level: float) -> bool:
        if self._baseline_noise_level:
            return noise_level >= min(_NOISE_THRESHOLD_LEVELS, 0.6 * self._baseline_noise_level)
        return noise_level >= _NOISE_THRESHOLD_LEVELS


def _sample_pixels(frame: Frame) -> Frame:
    """Return a small grayscale copy of `frame` in complete blocks. It is not averaged, which would remove the noise."""
    height, width = frame.shape[:2]
    size_wh = [
        max(_BLOCK_SIDE_PX, min(side, max_side) // _BLOCK_SIDE_PX * _BLOCK_SIDE_PX)
        for side, max_side in zip((width, height), _MAX_SAMPLE_WH, strict=True)
    ]
    sample = cv2.resize(frame, size_wh, interpolation=cv2.INTER_NEAREST)
    return sample if sample.ndim == 2 else cv2.cvtColor(sample, cv2.COLOR_BGR2GRAY)


def _average_per_block(values: Frame) -> Frame:
    scale = 1 / _BLOCK_SIDE_PX
    return cv2.resize(values.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _measure_motion(sample: Frame, reference: Frame) -> _MotionStats:
    """Measure the motion from `reference` to `sample`, ignoring a small change that is confined to the overlay rows."""
    moving_blocks = _average_per_block(cv2.absdiff(sample, reference) > _MOTION_THRESHOLD_LEVELS) > 0.05
    overlay_row_count = round(_OVERLAY_HEIGHT_FRACTION * len(moving_blocks))
    scene_blocks = moving_blocks[overlay_row_count : len(moving_blocks) - overlay_row_count]
    if not scene_blocks.any() and moving_blocks.mean() < 0.05:
        return _MotionStats(0, 0)
    label_count = cv2.connectedComponents(cv2.dilate(moving_blocks.astype(np.uint8), np.ones((3, 3), np.uint8)))[0]
    return _MotionStats(float(moving_blocks.mean()), region_count=label_count - 1)


def _is_sustained_motion(history: deque[_MotionStats]) -> bool:
    """Return whether `history` shows several objects or a crowd moving without slowing down.

    A change of the entire frame, as in a pan or a change of lighting, does not qualify.
    """
    if len(history) < _MOTION_HISTORY_LENGTH:
        return False
    *complete_steps, last_step = history  # The motion may have stopped during the last step.
    fractions = [step.block_fraction for step in complete_steps]
    is_widespread = all(step.region_count > 1 or step.block_fraction > 0.1 for step in complete_steps)
    return is_widespread and max(*fractions, last_step.block_fraction) < min(0.6, 2.5 * min(fractions))


def _measure_textured_changes(sample: Frame, reference: Frame) -> "Frame | None":
    """Return the mean absolute change of each textured block, or None if too few blocks have texture.

    Flat blocks are excluded because they stay constant in a live stream too.
    """
    is_textured = _average_per_block(cv2.absdiff(sample, cv2.blur(sample, (3, 3)))) > _TEXTURE_THRESHOLD_LEVELS
    return _average_per_block(cv2.absdiff(sample, reference))[is_textured] if is_textured.mean() > 0.03 else None


def is_blank_frame(frame: Frame) -> bool:
    """Return whether 97% of the BGR `frame` lies within 8 gray levels once sensor noise is averaged out.

    The remaining 3% allows for a clock or a "no signal" overlay.
    """
    sample = cv2.cvtColor(cv2.resize(frame, (320, 180), interpolation=cv2.INTER_NEAREST), cv2.COLOR_BGR2GRAY)
    cells = cv2.resize(sample, (64, 36), interpolation=cv2.INTER_AREA)
    cumulative_counts = np.cumsum(np.bincount(cells.ravel().astype(int) + 8, minlength=264))
    return bool((cumulative_counts[8:] - cumulative_counts[:-8]).max() >= 0.97 * cells.size)

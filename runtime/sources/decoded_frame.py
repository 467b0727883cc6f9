"""Decoded frames: their inspection at the stored size, and their conversion to upright BGR."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import cv2

from runtime.common.errors import ErrorMessage
from runtime.common.quality_flags import QualityFlag
from runtime.common.types import Frame, Size
from runtime.health.freeze import FreezeDetector, is_blank_frame
from runtime.sources.feed import FeedOptions, rotate_frame

ASPECT_SQUEEZED_FLAG = QualityFlag(
    "aspect_squeezed",
    ErrorMessage("the frame is probably squeezed, which changes the count", "set the camera's aspect, such as 16:9"),
)
# At these sizes, recorders send only half of a scene's columns or half of its rows.
_ANAMORPHIC_SIZES_WH = {
    (704, 240),
    (704, 288),
    (720, 240),
    (720, 288),
    (944, 1080),
    (960, 1080),
    (1280, 1440),
    (1280, 1944),
    (1296, 1944),
    (1920, 2160),
}
_MAX_PIXEL_ASPECT = 8
_INSPECTION_INTERVAL_S = 0.25


@dataclass(kw_only=True)
class DecodedFrame(ABC):
    """A frame in its decoder's format. Conversion costs as much as decoding, so it is deferred until it is needed."""

    stored_wh: Size
    time_s: float
    """The frame's time on the source's clock."""
    capture_time_s: float = 0.0
    """For a live source, the frame's time on the `time.monotonic()` clock."""
    is_key_frame: bool = True
    is_corrupt: bool = False
    pixel_aspect: float = 1.0
    rotation_degrees: int = 0
    """The clockwise rotation that the source's metadata specifies."""

    @abstractmethod
    def to_bgr(self, size_wh: Size) -> Frame:
        """Return the frame as BGR, scaled to `size_wh` and not rotated."""

    @abstractmethod
    def get_luma(self) -> Frame:
        """Return the luma plane at the stored size, or BGR if there is none. It is valid only while `self` exists."""


def compute_upright_size(decoded: DecodedFrame, options: FeedOptions) -> Size:
    """Return the size of `decoded` with square pixels, after its own rotation and `options.rotate`.

    The compressed dimension is enlarged, so that no detail is lost.
    """
    width, height = decoded.stored_wh
    pixel_aspect = decoded.pixel_aspect
    if options.aspect:
        stored_aspect = 1 / options.aspect if decoded.rotation_degrees % 180 else options.aspect
        pixel_aspect = stored_aspect * height / width
    pixel_aspect = min(max(pixel_aspect, 1 / _MAX_PIXEL_ASPECT), _MAX_PIXEL_ASPECT)
    size_wh = (round(width * pixel_aspect), height) if pixel_aspect >= 1 else (width, round(height / pixel_aspect))
    return _rotate_size(size_wh, decoded.rotation_degrees + options.rotate)


def render_frame(decoded: DecodedFrame, options: FeedOptions, size_wh: Size) -> Frame:
    """Return `decoded` as an upright BGR frame of `size_wh`. It is rotated after downscaling, which is cheaper."""
    degrees = (decoded.rotation_degrees + options.rotate) % 360
    return rotate_frame(decoded.to_bgr(_rotate_size(size_wh, degrees)), degrees)


def _rotate_size(size_wh: Size, degrees: int) -> Size:
    return (size_wh[1], size_wh[0]) if degrees % 180 else size_wh


class InspectionResult(NamedTuple):
    """The faults that were found in a frame at its stored size."""

    obscured_reason: str | None = None
    quality_flags: tuple[QualityFlag, ...] = ()
    is_blank: bool = False
    """A change of this hint delivers the frame immediately. The view check decides whether it is obscured."""


class FrameInspector:
    """Detects the faults that only unscaled frames reveal: frozen video and a squeezed aspect ratio."""

    def __init__(self, options: FeedOptions) -> None:
        self._has_aspect_override = options.aspect is not None
        self._freeze_detector = FreezeDetector(options.frozen_after_s)
        self._last_inspection_s = -math.inf
        self._previous_was_key_frame = False
        self._result = InspectionResult()

    def inspect_frame(self, decoded: DecodedFrame, time_s: float) -> InspectionResult:
        """Inspect `decoded` if it is due, and return the latest result. `time_s` must not decrease between calls."""
        is_new_key_frame = decoded.is_key_frame and not self._previous_was_key_frame
        if is_new_key_frame or time_s - self._last_inspection_s >= _INSPECTION_INTERVAL_S:
            self._result = self._run_checks(decoded, time_s)
            self._last_inspection_s = time_s
        self._previous_was_key_frame = decoded.is_key_frame
        return self._result

    def _run_checks(self, decoded: DecodedFrame, time_s: float) -> InspectionResult:
        luma = decoded.get_luma()
        sample = cv2.resize(luma, (320, 180), interpolation=cv2.INTER_NEAREST)
        is_blank = is_blank_frame(sample if sample.ndim == 3 else cv2.cvtColor(sample, cv2.COLOR_GRAY2BGR))
        obscured_reason, flags = self._freeze_detector.check_frame(luma, time_s, decoded.is_key_frame)
        if decoded.stored_wh in _ANAMORPHIC_SIZES_WH and decoded.pixel_aspect == 1 and not self._has_aspect_override:
            flags = (*flags, ASPECT_SQUEEZED_FLAG)
        return InspectionResult(obscured_reason, flags, is_blank)

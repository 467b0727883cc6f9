"""The interface through which the counting loop reads a camera or a recording."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import cv2

from runtime.common.quality_flags import QualityFlag
from runtime.common.types import Frame, Size

OutputSizeCallback = Callable[[Size], Size]
DecoderSetting = Literal["auto", "ffmpeg", "gstreamer"]
TimestampSetting = Literal["auto", "camera", "arrival"]
_ROTATION_CODES = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


@dataclass(frozen=True)
class FeedOptions:
    """Settings that control how a source is decoded, sampled and monitored."""

    rotate: int = 0
    """The clockwise rotation to apply, in degrees."""
    max_fps: float | None = None
    decoder: DecoderSetting = "auto"
    capture_size: Size | None = None
    """The resolution to request from a USB or CSI camera."""
    timestamps: TimestampSetting = "auto"
    """Whether a stream's timestamps or its arrival times determine the age of a frame."""
    certificate_sha256: str | None = None
    """The only TLS certificate to accept, as 64 lowercase hexadecimal digits."""
    stale_after_s: float = 3.0
    frozen_after_s: float = 3.0
    aspect: float | None = None
    """The scene's width divided by its height, before `rotate`. It overrides the stream's pixel aspect ratio."""
    loop: bool = False
    """Whether to play a video file repeatedly in real time, like a camera."""
    every_s: float | None = None
    """If set, a video file delivers one frame per interval of this length."""
    from_s: float = 0.0
    to_s: float | None = None
    """A video file delivers the frames from `from_s` (inclusive) to `to_s` (exclusive)."""


@dataclass(frozen=True)
class CapturedFrame:
    """One frame of a feed, with its timing and health information."""

    frame: Frame
    """The upright, possibly downscaled BGR image with square pixels. The caller owns the array."""
    capture_time_s: float
    """The `time.monotonic()` of the capture, so that transport delay is included in the frame's age."""
    obscured_reason: str | None = None
    """The cause and remedy if the frame must not be counted."""
    position_s: float | None = None
    """The offset into a video file. It is None for a camera or a directory of images."""
    time_s: float = 0.0
    """The frame's time on its source's clock, which never decreases. For a video file, it equals `position_s`."""
    sequence_number: int = 0
    """This increases by 1 for each frame of the source, so a larger step means that frames were dropped."""
    connection_index: int = 0
    """This increases when a camera reconnects or a looped video restarts."""
    source_wh: Size | None = None
    """The size of the frame before downscaling. Every feed sets it."""
    quality_flags: tuple[QualityFlag, ...] = ()
    """The reasons why a count of this frame may be wrong."""
    decoder_name: str | None = None
    """The decoder of a live source, such as "FFmpeg" or "the hardware decoder"."""


class FrameFeed(ABC):
    """Receives frames in the background. No method blocks to wait for a frame."""

    is_live = False
    """Whether the feed is endless and drops frames that are not polled, as a camera or a looped video does."""
    is_finished = False
    has_read_errors = False
    """Whether part of a recording could not be read."""
    fps: float | None = None
    """The rate at which a video file delivers frames, measured on its own clock."""
    creation_time_unix_s: float | None = None
    """The creation time in a video file's metadata."""

    def warm_up(self) -> None:  # noqa: B027
        """Do any initialization that can precede `start`, without opening the source."""

    @abstractmethod
    def start(self, get_output_size: OutputSizeCallback) -> None:
        """Start reading the source.

        `get_output_size` maps a frame's full size to the size to which the feed may downscale it. It is called for
        every delivered frame, possibly from another thread.
        """

    @abstractmethod
    def poll_frame(self) -> CapturedFrame | None:
        """Return the next frame to count, or None if none has arrived since the last call."""

    @abstractmethod
    def close(self) -> None: ...

    def get_stale_reason(self) -> str | None:
        """Return why no recent frame has arrived, or None if the feed is not stale."""
        return None

    def get_progress(self) -> float | None:
        """Return the fraction of a recording that has been delivered, from 0 to 1, or None if it is unknown."""
        return None

    def is_next_frame_obscured(self) -> bool:
        """Return whether the next frame of `poll_frame` needs no inference, so that it can bypass the queue."""
        return False


def rotate_frame(frame: Frame, clockwise_degrees: int) -> Frame:
    """Return `frame` rotated by `clockwise_degrees`, which is 0, 90, 180 or 270."""
    return cv2.rotate(frame, _ROTATION_CODES[clockwise_degrees]) if clockwise_degrees else frame

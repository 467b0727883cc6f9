"""The messages that a live feed exchanges with its capture process."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias

from runtime.common.errors import ErrorMessage, UserError
from runtime.common.types import Size
from runtime.sources.address import Source
from runtime.sources.decoded_frame import DecodedFrame, InspectionResult
from runtime.sources.decoder_options import DecoderOption
from runtime.sources.feed import FeedOptions

NO_FRAMES_MESSAGE = ErrorMessage("no frame is arriving", "check the camera and its connection")
STARTUP_TIMEOUT_S = 60.0
OPEN_TIMEOUT_S = 10.0
RELEASE_TIMEOUT_S = 2.0
"""The time that a capture process has to release its camera before it is killed."""


class LoginRefusedError(UserError):
    """The camera rejected the user name or password."""

    def __init__(self) -> None:
        super().__init__("the camera refused the login", "check the user name and password")


@dataclass(frozen=True)
class CaptureRequest:
    """Asks the capture process to connect to `source` once, and to decode it with `decoder_option`."""

    source: Source
    options: FeedOptions
    decoder_option: DecoderOption

    @property
    def read_timeout_s(self) -> float:
        return self.options.stale_after_s + 2


@dataclass(frozen=True)
class SetTimeout:
    """Reports that no frame is ready, and extends the timeout for the next message by `extra_timeout_s`.

    If `reason` is None, the feed retains its previous stale reason.
    """

    reason: str | None = None
    extra_timeout_s: float = 0.0


@dataclass(frozen=True)
class KeepAlive:
    """Declares the last frame current until `until_s`, a value of `time.monotonic()`."""

    until_s: float


class LoginAccepted:
    """Reports that the camera has accepted the credentials."""


@dataclass(frozen=True)
class DecoderSelected:
    """Reports whether the requested decoder option is in use. The hardware decoder does not support every codec."""

    uses_requested_option: bool


@dataclass(frozen=True)
class FrameAvailable:
    """Announces a decoded frame. The feed replies with the size at which to deliver it, or with None to drop it."""

    source_wh: Size
    time_s: float
    capture_time_s: float
    inspection: InspectionResult


class FrameWritten:
    """Reports that the frame is in shared memory, at the requested size."""


@dataclass(frozen=True)
class StreamEnded:
    """Reports that the source failed to open, or has stopped."""

    reason: str | None = None
    login_refused: bool = False
    pipeline_failed: bool = False


CaptureEvents: TypeAlias = Generator[
    DecodedFrame | SetTimeout | KeepAlive | LoginAccepted | DecoderSelected, None, None
]
"""The events of one connection. The generator ends with it, or raises a `UserError` that is safe to display."""

"""Frame sources: USB, CSI and network cameras, video files, directories of images and the demo clip."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING

from runtime.common.errors import ErrorMessage, UserError
from runtime.sources.address import TLS_SCHEMES, Source, check_source_exists, parse_source

if TYPE_CHECKING:
    from runtime.common.types import Frame
    from runtime.sources.feed import CapturedFrame, FeedOptions, FrameFeed

_FIRST_FRAME_TIMEOUT_S = 10.0
_POLL_INTERVAL_S = 0.25


def is_live_source(source: str) -> bool:
    """Return whether the string `source` names a camera rather than a recording."""
    return parse_source(source).is_live


def open_feed(source: Source, options: "FeedOptions", notify: Callable[[], None] = lambda: None) -> "FrameFeed":
    """Create a feed for `source`, without starting it or contacting a camera.

    The feed calls `notify` from another thread whenever `poll_frame` has a new result.

    Raises:
        UserError: `options` do not apply to `source`, or `source` is a recording that cannot be read.
    """
    from runtime.sources.live import LiveFeed
    from runtime.sources.recorded import RecordedFeed

    if options.to_s is not None and options.to_s <= options.from_s:
        raise UserError(
            f"the time range from {options.from_s:g} s to {options.to_s:g} s is empty", "set --to later than --from"
        )
    if options.certificate_sha256 and source.target.partition("://")[0] not in TLS_SCHEMES:
        raise UserError(
            f"certificate_sha256 is set, but {source.label} does not use TLS", "use https, rtsps or rtmps, or remove it"
        )
    if options.capture_size and source.kind not in ("usb", "csi"):
        raise UserError(f"capture_size is set, but {source.label} is not a USB or CSI camera", "remove it")
    recorded_feed = None if source.is_live else RecordedFeed(source, options, notify)
    is_video = bool(recorded_feed and recorded_feed.fps)
    if options.loop and not source.is_live and not is_video:
        raise UserError(f"{source.label} is not a video, so it cannot loop", "remove the loop setting")
    selects_frames = options.every_s or options.from_s or options.to_s is not None
    if selects_frames and (options.loop or not is_video):
        raise UserError(
            f"{source.label} cannot be sampled or trimmed: expected a video file that does not loop",
            "remove --every, --from and --to" + (", or limit the rate with --max-fps" if source.is_live else ""),
        )
    return recorded_feed if recorded_feed and not options.loop else LiveFeed(source, options, notify)


def read_frames(source: str) -> Generator["Frame", None, None]:
    """Yield BGR frames from `source`: every intact frame of a recording, or the newest frame of a camera.

    Closing the generator closes the source.
    """
    from runtime.sources.decoded_frame import compute_upright_size, render_frame
    from runtime.sources.feed import FeedOptions
    from runtime.sources.recorded import RecordingReader

    parsed_source, options = parse_source(source), FeedOptions()
    if parsed_source.is_live:
        with closing(read_captured_frames(parsed_source, options)) as captured_frames:
            for captured in captured_frames:
                yield captured.frame
    else:
        with closing(RecordingReader(parsed_source, options).decode_frames()) as decoded_frames:
            for decoded in decoded_frames:
                if not decoded.is_corrupt:
                    yield render_frame(decoded, options, compute_upright_size(decoded, options))


def read_captured_frames(source: Source, options: "FeedOptions") -> Generator["CapturedFrame", None, None]:
    """Yield the frames of `source` at full resolution, blocking until each one arrives.

    Raises:
        UserError: A camera is stale and has delivered no frame for `_FIRST_FRAME_TIMEOUT_S` seconds.
    """
    check_source_exists(source)
    frame_available = threading.Event()
    with closing(open_feed(source, options, frame_available.set)) as feed:
        feed.start(lambda source_wh: source_wh)
        deadline_s = time.monotonic() + _FIRST_FRAME_TIMEOUT_S
        while not feed.is_finished:
            frame_available.clear()
            if captured := feed.poll_frame():
                yield captured
                deadline_s = time.monotonic() + _FIRST_FRAME_TIMEOUT_S
            elif time.monotonic() > deadline_s and (reason := feed.get_stale_reason()):
                message = ErrorMessage.from_text(reason)
                raise UserError(f"{source.label}: {message.cause}", message.remedy)
            elif not feed.is_finished:
                frame_available.wait(_POLL_INTERVAL_S)

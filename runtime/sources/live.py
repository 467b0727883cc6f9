"""The feed of a live source. It reconnects indefinitely, and converts frames only as often as they are counted."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

from runtime.common.errors import ErrorMessage
from runtime.common.types import Frame, Size
from runtime.sources.address import Source
from runtime.sources.capture_process import CaptureProcess
from runtime.sources.decoder_options import DecoderOption, list_decoder_options
from runtime.sources.feed import CapturedFrame, FeedOptions, FrameFeed, OutputSizeCallback
from runtime.sources.login_limiter import get_login_limiter
from runtime.sources.messages import (
    NO_FRAMES_MESSAGE,
    OPEN_TIMEOUT_S,
    RELEASE_TIMEOUT_S,
    CaptureRequest,
    DecoderSelected,
    FrameAvailable,
    FrameWritten,
    KeepAlive,
    LoginAccepted,
    LoginRefusedError,
    SetTimeout,
    StreamEnded,
)

logger = logging.getLogger(__name__)

_MIN_RETRY_DELAY_S = 0.25
_MAX_RETRY_DELAY_S = 8.0
_TIMEOUT_MARGIN_S = 2.0
_REFRESH_INTERVAL_S = 0.2
"""A frame that has not been polled is replaced at this interval."""
_JITTER_TOLERANCE_FRACTION = 0.25
"""A frame may be early by this fraction of the rate limit's period, so a source at exactly that rate loses none."""
_PREFERRED_DECODER_RETRY_S = 600.0
_PROCESS_FAILED_MESSAGE = ErrorMessage("the capture process failed", "run python -m runtime.doctor")


class _DecoderSelector:
    """Falls back through the decoder options of `source`. It runs in the feed, since decoders can crash."""

    def __init__(self, source: Source, options: FeedOptions) -> None:
        self._label = source.label
        self._options = list_decoder_options(source, options.decoder, options.capture_size)
        self._index = 0
        self._last_failure_s = 0.0
        self._failure_reason: str | None = None
        self._logged_unsupported_stream = False
        self.is_unconfirmed = False
        """Whether the current option is in use and has not yet delivered a frame."""
        self.active_name = self._options[-1].name

    def select_option(self) -> DecoderOption:
        if time.monotonic() - self._last_failure_s > _PREFERRED_DECODER_RETRY_S:
            self._index = 0
        self.is_unconfirmed = False
        return self._options[self._index]

    def record_selection(self, uses_requested_option: bool) -> None:
        """Record the decoder in use. It is the last option if the requested one does not support the stream."""
        skipped_preferred = not uses_requested_option and self._index == 0 and len(self._options) > 1
        if skipped_preferred and not self._logged_unsupported_stream:
            self._logged_unsupported_stream = True
            logger.info("%s is decoded on the CPU: GStreamer supports only H.264 and H.265, and no UDP", self._label)
        self.is_unconfirmed = uses_requested_option
        self.active_name = self._options[self._index if uses_requested_option else -1].name

    def record_success(self) -> None:
        if self._index > 0 and self._failure_reason:
            logger.warning(
                "%s is decoded on the CPU by %s, since %s failed: %s",
                self._label,
                self._options[self._index].name,
                self._options[0].name,
                self._failure_reason,
            )
        self.is_unconfirmed = False
        self._failure_reason = None

    def record_failure(self, reason: str) -> None:
        if self._index == 0:
            self._failure_reason = reason
        self._index = (self._index + 1) % len(self._options)
        self._last_failure_s = time.monotonic()


class LiveFeed(FrameFeed):
    """Delivers the newest frame of `source` and drops the others. A thread supervises its capture process."""

    is_live = True

    def __init__(self, source: Source, options: FeedOptions, notify: Callable[[], None]) -> None:
        self._source = source
        self._options = options
        self._notify = notify
        self._decoder_selector = _DecoderSelector(source, options)
        self._login_limiter = get_login_limiter(source)
        self._is_local_device = source.kind in ("usb", "csi")
        self._lock = threading.Lock()
        self._started = threading.Event()
        self._closed = threading.Event()
        self._process: CaptureProcess | None = None
        self._pending_frame: CapturedFrame | None = None
        self._stale_deadline_s = time.monotonic() + options.stale_after_s
        self._stale_reason: str = NO_FRAMES_MESSAGE
        self._retry_delay_s = _MIN_RETRY_DELAY_S
        self._sequence_number = 0
        self._connection_index = 0
        self._connection_has_frames = False
        self._next_delivery_s = -math.inf
        self._last_delivery_s = -math.inf
        self._last_frame_time_s = -math.inf
        self._last_delivered_health: tuple[str | None, bool] = (None, False)
        self._thread = threading.Thread(target=self._supervise_process, name=f"capture {source.label}", daemon=True)

    def warm_up(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def start(self, get_output_size: OutputSizeCallback) -> None:
        self._get_output_size = get_output_size
        self._stale_deadline_s = time.monotonic() + self._options.stale_after_s
        self._started.set()
        self.warm_up()

    def poll_frame(self) -> CapturedFrame | None:
        with self._lock:
            pending, self._pending_frame = self._pending_frame, None
        return None if self.get_stale_reason() else pending

    def get_stale_reason(self) -> str | None:
        return self._stale_reason if time.monotonic() > self._stale_deadline_s else None

    def is_next_frame_obscured(self) -> bool:
        pending = self._pending_frame
        return bool(pending and pending.obscured_reason)

    def close(self) -> None:
        self._closed.set()
        self._started.set()
        with self._lock:
            if self._process:
                self._process.channel.disconnect()
        if self._thread.is_alive():
            self._thread.join(RELEASE_TIMEOUT_S + 0.5 if self._is_local_device else 0.05)

    def _supervise_process(self) -> None:
        """Run a capture process until the feed closes, replacing it whenever it crashes or hangs."""
        while not self._closed.is_set():
            try:
                self._process = process = CaptureProcess(RELEASE_TIMEOUT_S if self._is_local_device else 0)
            except (EOFError, ConnectionError, TimeoutError):
                self._wait_before_retry(_PROCESS_FAILED_MESSAGE)
                continue
            except OSError:
                self._wait_before_retry(ErrorMessage("no capture process can be started", "check the free memory"))
                continue
            reason = NO_FRAMES_MESSAGE
            try:
                self._run_reconnect_loop(process)
            except (EOFError, OSError) as error:
                if not isinstance(error, TimeoutError):
                    reason = _PROCESS_FAILED_MESSAGE
                if self._decoder_selector.is_unconfirmed:
                    self._decoder_selector.record_failure(reason)
            with self._lock:
                self._process = self._pending_frame = None
            process.close()
            self._wait_before_retry(reason)

    def _run_reconnect_loop(self, process: CaptureProcess) -> None:
        self._started.wait()
        while not self._closed.is_set():
            if self._login_limiter and not self._login_limiter.try_begin_attempt(self._source.target):
                if self._login_limiter.has_recent_failure:
                    self._stale_reason = LoginRefusedError().message
                self._closed.wait(_MIN_RETRY_DELAY_S)
                continue
            ended = self._run_connection(process)
            if self._decoder_selector.is_unconfirmed and (ended.pipeline_failed or self._is_local_device):
                self._decoder_selector.record_failure(ended.reason or NO_FRAMES_MESSAGE)
            self._wait_before_retry(ended.reason or self._stale_reason)

    def _run_connection(self, process: CaptureProcess) -> StreamEnded:
        """Send one `CaptureRequest` to `process`, and handle its messages until the stream ends."""
        request = CaptureRequest(self._source, self._options, self._decoder_selector.select_option())
        timeout_s = request.read_timeout_s + _TIMEOUT_MARGIN_S
        extra_timeout_s = 0.0
        self._connection_has_frames = False
        with ExitStack() as login_attempt:
            if self._login_limiter:
                login_attempt.callback(self._login_limiter.end_attempt)
            process.channel.send_message(request)
            while not isinstance(message := process.channel.receive_message(timeout_s + extra_timeout_s), StreamEnded):
                extra_timeout_s = 0
                match message:
                    case FrameAvailable():
                        metadata = message
                        size_wh = self._select_delivery_size(metadata)
                        process.channel.send_message(size_wh)
                    case FrameWritten():
                        self._store_frame(process.read_frame(cast(Size, size_wh)), metadata)
                    case SetTimeout(reason, extra_timeout_s):
                        self._stale_reason = reason or self._stale_reason
                    case KeepAlive(until_s):
                        self._stale_deadline_s = until_s
                    case DecoderSelected(uses_requested_option):
                        self._decoder_selector.record_selection(uses_requested_option)
                        extra_timeout_s = OPEN_TIMEOUT_S
                    case LoginAccepted() if self._login_limiter:
                        self._login_limiter.record_success(self._source.target)
                        login_attempt.close()
            if message.login_refused and self._login_limiter:
                self._login_limiter.record_failure(self._source.target)
        return message

    def _select_delivery_size(self, metadata: FrameAvailable) -> Size | None:
        """Return the size at which to deliver the frame described by `metadata`, or None to drop it.

        A frame is delivered if the rate limit allows it and the previous frame has been polled or is due for a refresh.
        A change in the camera's health is always delivered immediately.
        """
        if self._sequence_number and not self._connection_has_frames:
            self._connection_index += 1
        self._connection_has_frames = True
        self._sequence_number += 1
        self._retry_delay_s = _MIN_RETRY_DELAY_S
        now_s = time.monotonic()
        period_s = 1 / (self._options.max_fps or math.inf)
        health = metadata.inspection.obscured_reason, metadata.inspection.is_blank
        is_rate_limited = now_s < self._next_delivery_s - _JITTER_TOLERANCE_FRACTION * period_s
        has_recent_pending_frame = self._pending_frame and now_s < self._last_delivery_s + _REFRESH_INTERVAL_S
        if health != self._last_delivered_health or self.get_stale_reason():
            self._next_delivery_s = now_s
        elif is_rate_limited or has_recent_pending_frame:
            self._extend_stale_deadline(metadata)
            return None
        self._next_delivery_s = max(self._next_delivery_s, now_s) + period_s
        self._last_delivery_s, self._last_delivered_health = now_s, health
        return self._get_output_size(metadata.source_wh)

    def _store_frame(self, frame: Frame, metadata: FrameAvailable) -> None:
        # A new capture process restarts from the monotonic clock, which may be behind the previous process's time.
        self._last_frame_time_s = max(self._last_frame_time_s, metadata.time_s)
        pending = CapturedFrame(
            frame=frame,
            capture_time_s=metadata.capture_time_s,
            obscured_reason=metadata.inspection.obscured_reason,
            time_s=self._last_frame_time_s,
            sequence_number=self._sequence_number,
            connection_index=self._connection_index,
            source_wh=metadata.source_wh,
            quality_flags=metadata.inspection.quality_flags,
            decoder_name=self._decoder_selector.active_name,
        )
        with self._lock:
            self._pending_frame = pending
            self._extend_stale_deadline(metadata)
        self._decoder_selector.record_success()
        self._notify()

    def _extend_stale_deadline(self, metadata: FrameAvailable) -> None:
        self._stale_reason = NO_FRAMES_MESSAGE
        self._stale_deadline_s = max(self._stale_deadline_s, metadata.capture_time_s + self._options.stale_after_s)

    def _wait_before_retry(self, reason: str) -> None:
        self._stale_reason = reason
        self._closed.wait(self._retry_delay_s)
        self._retry_delay_s = min(2 * self._retry_delay_s, _MAX_RETRY_DELAY_S)

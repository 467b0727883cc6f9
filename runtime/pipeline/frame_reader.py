"""Reading and checking of a camera's frames outside the site's thread."""

import threading
from collections import deque
from collections.abc import Callable

from runtime.pipeline.camera_threads import CameraThread
from runtime.pipeline.frame_checker import CheckedFrame, FrameChecker
from runtime.sources.feed import FrameFeed


class FrameReader:
    """Reads and checks one frame for each request, as soon as the feed has one.

    Frames are read only on request, because a live feed does not convert the frames that nobody reads. A live frame
    that was already requested is checked in the feed's thread as it arrives, and any other in the camera's thread.

    Args:
        notify: Called when the site's thread has something to do for this camera.
    """

    def __init__(self, notify: Callable[[], None]) -> None:
        self._has_unread_frame = False
        """Whether the feed may have a frame, or has reached its end."""
        self._notify = notify
        self._is_requested = False
        self._is_scheduled = False
        self._outcomes: deque[CheckedFrame | Exception] = deque(maxlen=1)
        self._last_sequence_number = 0
        self._schedule_lock = threading.Lock()
        self._read_lock = threading.Lock()

    def start(self, feed: FrameFeed, frame_checker: FrameChecker, thread: CameraThread) -> None:
        self._feed = feed
        self._frame_checker = frame_checker
        self._thread = thread

    def signal_frame(self) -> None:
        """Record that the feed has a new frame. The feed calls this from its own thread."""
        self._has_unread_frame = True
        if not self._claim_request():
            if not self._is_requested:
                self._notify()
        elif self._feed.is_live:
            self._serve_request()
        else:
            self._thread.submit_task(self._serve_request)

    def request_frame(self) -> None:
        """Make the next frame available to `pop_outcome`, unless it already is."""
        with self._schedule_lock:
            self._is_requested = self._is_requested or not self._outcomes
        self._schedule_read()

    def pop_outcome(self) -> CheckedFrame | Exception | None:
        """Return the requested frame or the error in reading it, or None if it is not ready."""
        return self._outcomes.popleft() if self._outcomes else None

    def refresh_frame(self, checked_frame: CheckedFrame) -> CheckedFrame:
        """Return a newer frame to count if a live feed has one, and otherwise `checked_frame`.

        This reads in the calling thread. An obscured frame or an error is left for `pop_outcome`.
        """
        if not self._feed.is_live or not self._has_unread_frame:
            return checked_frame
        with self._read_lock:
            if checked_frame.sequence_number != self._last_sequence_number:  # A later frame is already on its way.
                return checked_frame
            outcome = self._read_frame()
            if isinstance(outcome, CheckedFrame) and not outcome.obscured_reason:
                return outcome
            if outcome:
                self._outcomes.append(outcome)
                self._notify()
        return checked_frame

    def _claim_request(self) -> bool:
        """Return whether the caller must arrange a call of `_serve_request`, of which at most one is ever pending."""
        with self._schedule_lock:
            is_claimed = self._is_requested and self._has_unread_frame and not self._is_scheduled
            self._is_scheduled |= is_claimed
            return is_claimed

    def _schedule_read(self) -> None:
        if self._claim_request():
            self._thread.submit_task(self._serve_request)

    def _serve_request(self) -> None:
        with self._read_lock:
            outcome = self._read_frame()
            with self._schedule_lock:
                self._is_scheduled = False
                if outcome:
                    self._is_requested = False
                    self._outcomes.append(outcome)
        if outcome or self._feed.is_finished:
            self._notify()
        else:
            self._schedule_read()  # A frame may have arrived during the read.

    def _read_frame(self) -> CheckedFrame | Exception | None:
        self._has_unread_frame = False
        try:
            if not (captured_frame := self._feed.poll_frame()):
                return None
            if not self._feed.is_live:  # A recording decodes several frames ahead.
                self._has_unread_frame = True
            self._last_sequence_number = captured_frame.sequence_number
            return self._frame_checker.check_frame(captured_frame)
        except Exception as error:
            return error

"""Limits failed logins, because cameras lock out a client for half an hour after a few of them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from urllib.parse import urlsplit

from runtime.sources.address import Source, redact_source

_MAX_FAILURES_PER_WINDOW = 3
_WINDOW_S = 600.0
_FIRST_RETRY_DELAY_S = 30.0
"""This is short because a camera that is starting up may reject valid credentials once."""
_LATER_RETRY_DELAY_S = 301.0


class LoginRateLimiter:
    """Limits the failed logins of one set of credentials at one host, across all streams such as a recorder's channels.

    An attempt in progress counts as a failure. A stream whose own login failed waits long enough to leave one attempt
    per window for the other streams.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._failure_times_s: list[float] = []
        self._active_attempt_count = 0
        self._retry_time_by_stream_s: dict[str, float] = {}

    @property
    def has_recent_failure(self) -> bool:
        return bool(self._failure_times_s)

    def try_begin_attempt(self, stream: str) -> bool:
        """Return whether the URL `stream` may log in now. If it may, the caller must later call `end_attempt`."""
        with self._lock:
            now_s = self._clock()
            self._failure_times_s = [time_s for time_s in self._failure_times_s if now_s - time_s <= _WINDOW_S]
            if len(self._failure_times_s) + self._active_attempt_count >= _MAX_FAILURES_PER_WINDOW:
                return False
            if now_s < self._retry_time_by_stream_s.get(stream, now_s):
                return False
            self._active_attempt_count += 1
            return True

    def end_attempt(self) -> None:
        with self._lock:
            self._active_attempt_count -= 1

    def record_success(self, stream: str) -> None:
        with self._lock:
            self._retry_time_by_stream_s.pop(stream, None)

    def record_failure(self, stream: str) -> None:
        with self._lock:
            now_s = self._clock()
            self._failure_times_s.append(now_s)
            delay_s = _LATER_RETRY_DELAY_S if stream in self._retry_time_by_stream_s else _FIRST_RETRY_DELAY_S
            self._retry_time_by_stream_s[stream] = now_s + delay_s


_limiters: defaultdict[str, LoginRateLimiter] = defaultdict(LoginRateLimiter)


def get_login_limiter(source: Source) -> LoginRateLimiter | None:
    """Return the limiter for the host and credentials of `source`, or None if its URL contains no secret.

    A limiter outlives its feeds, so only a change of credentials resets the limit.
    """
    if source.kind != "network" or redact_source(source.target) == source.target:
        return None
    netloc = urlsplit(source.target).netloc
    return _limiters[netloc if "@" in netloc else source.target]

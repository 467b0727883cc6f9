"""Sliding-window rate limiting of requests."""

import math
import time
from collections import deque

from runtime.web.errors import HttpError

_WINDOW_S = 60


class RateLimiter:
    """Limits requests to `max_per_minute` across all clients, because it protects the device's own resources.

    `item_label` is the plural noun for the limited requests in error messages.
    """

    def __init__(self, max_per_minute: int, item_label: str) -> None:
        self._max_per_minute = max_per_minute
        self._item_label = item_label
        self._request_times_s: deque[float] = deque(maxlen=max_per_minute)

    def admit_request(self) -> None:
        """Count a request, or raise `HttpError` with status 429 if the limit has been reached."""
        now_s = time.monotonic()
        if len(self._request_times_s) == self._max_per_minute:
            wait_s = math.ceil(self._request_times_s[0] + _WINDOW_S - now_s)
            if wait_s > 0:
                raise HttpError(
                    f"the limit of {self._max_per_minute} {self._item_label} per minute has been reached",
                    f"try again in {wait_s} s",
                    status=429,
                    retry_after_s=wait_s,
                )
        self._request_times_s.append(now_s)

"""The time limit of a run whose recipe sets `minutes`."""

import math
import time


class TimeLimit:
    """A timer that starts at the end of the first step, so that compilation and data loading are excluded."""

    def __init__(self, minutes: float | None) -> None:
        self.limit_s = 60 * minutes if minutes else math.inf
        self.elapsed_s = 0.0
        self._last_step_time_s: float | None = None

    @property
    def elapsed_fraction(self) -> float:
        """The fraction of the limit that has elapsed, at most 1. It stays 0 if there is no limit."""
        return min(1, self.elapsed_s / self.limit_s)

    def record_step(self) -> None:
        now_s = time.monotonic()
        if self._last_step_time_s is not None:
            self.elapsed_s += now_s - self._last_step_time_s
        self._last_step_time_s = now_s

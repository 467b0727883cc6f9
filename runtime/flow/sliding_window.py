"""Running sums over a sliding time window."""

from collections import deque

import numpy as np

from runtime.common.types import Array

_BUCKET_COUNT = 60


class SlidingWindow:
    """Sums of `value_count` quantities over the most recent `span_s` seconds of observed time.

    Samples are merged into about `_BUCKET_COUNT` buckets, so memory does not depend on the frame rate. Element 0 of
    each bucket is its duration in seconds.
    """

    def __init__(self, span_s: float, value_count: int = 1) -> None:
        self._span_s = span_s
        self._buckets: deque[Array] = deque()
        self._totals = np.zeros(1 + value_count)

    @property
    def duration_s(self) -> float:
        return float(self._totals[0])

    @property
    def sums(self) -> Array:
        return self._totals[1:]

    def add_sample(self, duration_s: float, *values: float) -> None:
        """Add `values`, which were observed during `duration_s` seconds, and drop the buckets that have expired."""
        if not self._buckets or self._buckets[-1][0] >= self._span_s / _BUCKET_COUNT:
            self._buckets.append(np.zeros_like(self._totals))
        self._buckets[-1] += (duration_s, *values)
        self._totals += (duration_s, *values)
        while self._totals[0] - self._buckets[0][0] >= self._span_s:
            self._totals -= self._buckets.popleft()

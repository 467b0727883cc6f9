"""Measures the wall-clock time of repeated function calls."""

import statistics
import time
from collections.abc import Callable


def measure_times_ms(function: Callable[[], object], seconds: float, min_run_count: int = 3) -> list[float]:
    """Call `function` for about `seconds` and at least `min_run_count` times, and return the time of each call.

    The measurement is preceded by a warm-up of a quarter of `seconds`.
    """
    warmup_deadline_s = time.perf_counter() + seconds / 4
    function()
    while time.perf_counter() < warmup_deadline_s:
        function()
    times_ms: list[float] = []
    deadline_s = time.perf_counter() + seconds
    while len(times_ms) < min_run_count or time.perf_counter() < deadline_s:
        start_s = time.perf_counter()
        function()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return times_ms


def measure_median_ms(function: Callable[[], object], seconds: float) -> float:
    return statistics.median(measure_times_ms(function, seconds))

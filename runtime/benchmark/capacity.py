"""Measures the frame rate that each camera of a site can sustain on this machine."""

import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from runtime.benchmark.table import TableRow
from runtime.benchmark.timing import measure_median_ms
from runtime.config.outputs import OutputsConfig
from runtime.config.site import SiteConfig
from runtime.counting.counter import Counter
from runtime.pipeline.counter_pool import CounterPool
from runtime.site.runner import Runner
from runtime.state.records import Record

_FRAME_COST_DURATION_S = 0.5


def compute_fair_rates(costs_s: dict[str, float], limits_fps: dict[str, float | None]) -> dict[str, float]:
    """Return the max-min fair frame rate of each camera under round-robin scheduling.

    Args:
        costs_s: The inference time per frame, by camera name.
        limits_fps: The maximum rate, or None, by camera name. Time that a limited camera leaves goes to the others.
    """
    rates_fps: dict[str, float] = {}
    for name in sorted(costs_s, key=lambda name: limits_fps[name] or float("inf")):
        available_s = 1 - sum(rate_fps * costs_s[other] for other, rate_fps in rates_fps.items())
        round_cost_s = sum(cost_s for other, cost_s in costs_s.items() if other not in rates_fps)
        equal_rate_fps = available_s / round_cost_s
        rates_fps[name] = min(equal_rate_fps, limits_fps[name] or equal_rate_fps)
    return rates_fps


def measure_camera_fps(runner: Runner, counter: Counter, duration_s: float) -> dict[str, float]:
    """Run `runner` for `duration_s`, and return the frame rate of each camera with at least two `ok` records."""
    timestamps_s: dict[str, list[float]] = defaultdict(list)

    def store_timestamp(record: Record) -> None:
        if record.camera_reading.status == "ok":
            timestamps_s[record.camera_reading.place].append(time.monotonic())

    timer = threading.Timer(duration_s, runner.stop)
    timer.start()
    try:
        runner.run(counter, on_record=store_timestamp)
    finally:
        timer.cancel()
    return {name: (len(times) - 1) / (times[-1] - times[0]) for name, times in timestamps_s.items() if len(times) > 1}


def benchmark_site_capacity(site: SiteConfig, site_path: Path, counter: Counter, duration_s: float) -> list[TableRow]:
    """Run the cameras of `site` for `duration_s` with alarms and outputs disabled, and return a row for each.

    `measured_fps` is the observed rate. `sustainable_fps` is the rate that the inference time allows within each
    camera's `max_fps`, assuming that the cameras are fast enough. `unlimited_fps` is the same without `max_fps`.
    """
    runner = Runner(site.model_copy(update={"outputs": OutputsConfig(), "alarms": {}}), site_path, dry_run=True)
    measured_fps = measure_camera_fps(runner, counter, duration_s)
    rows: dict[str, TableRow] = {}
    costs_s = {}
    counter_pool = CounterPool(site, site_path.parent, counter)
    for name, camera_counter in counter_pool.load_camera_counters(site).items():
        camera = runner.latest.snapshot.cameras[name]
        rows[name] = {"camera": name, "status": camera.record.status if camera.record else "stale"}
        if camera.preview_frame and (result := camera.preview_frame.result):
            frame = camera.preview_frame.captured_frame.frame
            count_frame = partial(camera_counter.count, frame, camera_counter.sizer(result.size_wh))
            costs_s[name] = measure_median_ms(count_frame, _FRAME_COST_DURATION_S) / 1000
            rows[name] |= {"counted_at": "{}x{}".format(*result.size_wh), "frame_ms": 1000 * costs_s[name]}
    for close_counter in counter_pool.release_unused():
        close_counter()
    limits_fps = {name: camera.max_fps for name, camera in site.cameras.items()}
    rates_by_column: dict[str, TableRow] = {
        "max_fps": limits_fps,
        "measured_fps": measured_fps,
        "sustainable_fps": compute_fair_rates(costs_s, limits_fps),
        "unlimited_fps": compute_fair_rates(costs_s, dict.fromkeys(limits_fps)),
    }
    return [row | {column: rates.get(name) for column, rates in rates_by_column.items()} for name, row in rows.items()]

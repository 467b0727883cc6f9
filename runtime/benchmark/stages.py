"""Measures the time per frame of each pipeline stage."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2

from runtime.benchmark.clip import write_clip
from runtime.benchmark.table import TableRow
from runtime.benchmark.timing import measure_median_ms
from runtime.common.resize import downscale_frame
from runtime.common.schema import validate_settings
from runtime.common.types import Size
from runtime.config.site import SiteConfig
from runtime.counting.counter import Counter
from runtime.counting.visualization import draw_heat_map
from runtime.health.freeze import FreezeDetector
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.sources import read_frames
from runtime.sources.feed import CapturedFrame
from runtime.state.site_state import SiteState
from runtime.state.snapshot import PersistedState

_CLIP_FRAME_COUNT = 25


def create_benchmark_site(source: str, **outputs: Any) -> SiteConfig:
    """Return a site with `outputs` and one camera on `source`, with four zones, a mask, a group and three alarms."""
    zones = {
        f"z{index}": {"polygon": [[left, 0], [left + 0.25, 0], [left + 0.25, 1], [left, 1]], "area_m2": 9}
        for index, left in enumerate((0.0, 0.25, 0.5, 0.75))
    }
    camera = {
        "source": source,
        "second_opinion": False,
        "zones": zones,
        "ignore": {"sky": {"polygon": [[0, 0], [1, 0], [1, 0.1]]}},
    }
    alarms = {measure: {"watch": "west", "measure": measure, "above": 2} for measure in ("count", "density", "rise")}
    values = {"cameras": {"c": camera}, "groups": {"west": ["c/z0", "c/z1"]}, "alarms": alarms, "outputs": outputs}
    return validate_settings(SiteConfig, values, "the benchmark")


def benchmark_stages(counter: Counter, sizes_wh: Sequence[Size], duration_s: float) -> Iterator[TableRow]:
    """Yield a row of stage times for each source size in `sizes_wh`. `duration_s` is the time spent on the network."""
    with tempfile.TemporaryDirectory() as directory:
        for size_wh in sizes_wh:
            clip_path = write_clip(Path(directory, "clip.mp4"), size_wh, _CLIP_FRAME_COUNT)
            yield _measure_stages(counter, str(clip_path), duration_s / 4)


def _measure_stages(counter: Counter, clip: str, duration_s: float) -> TableRow:
    frame = next(read_frames(clip))
    site = create_benchmark_site(clip)
    freeze_detector = FreezeDetector(60)
    pipeline = CameraPipeline("c", site.cameras["c"], Path(), lambda: None)
    state = SiteState(site, PersistedState(), lambda event: None)
    result = counter.count(frame)
    resized_frame = downscale_frame(frame, result.size_wh)
    sizer = counter.sizer(result.size_wh)
    checked_frame = CheckedFrame(resized_frame, time.monotonic())
    captured_frame = CapturedFrame(resized_frame, time.monotonic())
    return {
        "input": f"{frame.shape[1]}x{frame.shape[0]}",
        "counted_at": "{}x{}".format(*result.size_wh),
        "decode_ms": measure_median_ms(lambda: sum(1 for _ in read_frames(clip)), duration_s) / _CLIP_FRAME_COUNT,
        "health_ms": measure_median_ms(
            lambda: (freeze_detector.check_frame(frame, 0), pipeline.frame_checker.check_frame(captured_frame)),
            duration_s,
        ),
        "resize_ms": measure_median_ms(lambda: downscale_frame(frame, result.size_wh), duration_s),
        "network_ms": measure_median_ms(lambda: counter.count(resized_frame, sizer), 4 * duration_s),
        "zones_alarms_ms": measure_median_ms(
            lambda: state.process_observation(pipeline.observe_outcome(checked_frame, result)), duration_s
        ),
        "draw_ms": measure_median_ms(lambda: draw_heat_map(frame, result), duration_s),
        "encode_ms": measure_median_ms(lambda: cv2.imencode(".jpg", frame), duration_s),
    }

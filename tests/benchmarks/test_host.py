"""Tests of the host benchmark's replay and instrumentation."""

import pkgutil

import cv2
import numpy as np

from benchmarks.host.instrumented_site import CURRENT_NAMES, SiteMonitor
from benchmarks.host.measurements import CpuMeasurement
from benchmarks.host.replay import ReplayBackend, draw_frame_index


def test_replay_returns_map_of_frame_after_compression_and_scaling(tmp_path):
    maps = np.arange(64, dtype=np.float32).reshape(64, 1, 1)
    np.savez(tmp_path / "maps.npz", **{"720x405": maps})
    backend = ReplayBackend(tmp_path / "maps.npz", delay_s=0)
    for index in (0, 21, 42, 63):
        frame = np.full((1080, 1920, 3), 128, np.uint8)
        draw_frame_index(frame, index)
        decoded = cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], cv2.IMREAD_COLOR)
        assert backend.submit_frame(cv2.resize(decoded, (720, 405)))().item() == index


def test_rate_and_cost_include_frames_whose_records_are_not_yet_published():
    monitor = SiteMonitor()
    submit_frame = monitor.add_frame_counter(lambda: None)
    submit_frame()
    first = monitor.collect_sample() | {"time_s": 0, "process_s": 0, "capture_s": 0}
    for _ in range(20):
        submit_frame()
    last = monitor.collect_sample() | {"time_s": 2, "process_s": 0.1, "capture_s": 0}
    measurement = CpuMeasurement.from_samples(first, last, line_count=4, has_page=False)
    assert (measurement.fps, measurement.host_ms) == (10, 5)


def test_every_timed_function_exists():
    assert all(callable(pkgutil.resolve_name(name)) for names in CURRENT_NAMES.values() for name in names)

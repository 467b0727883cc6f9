"""Tests of the cross-check's scheduling, tiling and worker process."""

import json
import threading
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from runtime import Counter
from runtime.config.cameras import CameraConfig
from runtime.counting.predictor import Result
from runtime.counting.quality import CROSS_CHECK_HIGHER
from runtime.counting.size_selector import InputSizeSelector
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.cross_check import FLAG_LIFETIME_S, MIN_CHECK_INTERVAL_S, THREAD_NAME, CrossChecker
from runtime.pipeline.recording_driver import RecordingDriver
from tests.support.processes import wait_until


class CrossCheckClock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


def create_uniform_frame_and_result(head_count, size_wh=(64, 64)):
    density = np.full((size_wh[1] // 8, size_wh[0] // 8), 64 * head_count / np.prod(size_wh), np.float32)
    return np.zeros((*size_wh[::-1], 3), np.uint8), Result(head_count, density, density.shape[::-1], size_wh)


def wait_for_checks():
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()


@pytest.fixture
def fake_cross_check(monkeypatch):
    """Return a frame submitter, the checked tiles and a checker that flags counts under 10 and fails at 0."""
    checker, checked_tiles = CrossChecker(clock := CrossCheckClock()), []

    def run_fake_worker(image, unmasked_weights, count):
        checked_tiles.append((image.shape[1::-1], round(count)))
        checker._next_check_s = clock.now_s + MIN_CHECK_INTERVAL_S
        if count == 0:
            return None
        return [CROSS_CHECK_HIGHER] if count < 10 else []

    def submit_frame(time_s, camera, *frame_and_result, timeline_s=None):
        clock.now_s = time_s
        flags = checker.submit_frame(camera, *frame_and_result, time_s if timeline_s is None else timeline_s)
        wait_for_checks()
        return flags

    monkeypatch.setattr(checker, "_run_worker", run_fake_worker)
    return submit_frame, checked_tiles, checker


def test_cameras_are_checked_round_robin_and_inactive_camera_is_skipped(fake_cross_check):
    submit_frame, checked_tiles, _ = fake_cross_check
    submit_frame(0, "inactive", *create_uniform_frame_and_result(99))
    for time_s in range(1, 90):
        flags = [
            submit_frame(time_s, camera, *create_uniform_frame_and_result(head_count))
            for camera, head_count in (("a", 5), ("b", 50))
        ]
    assert [count for _, count in checked_tiles] == [5, 50, 5, 50] and flags == [[CROSS_CHECK_HIGHER], []]
    for time_s in range(90, 150):
        flags = submit_frame(time_s, "a", *create_uniform_frame_and_result(20))
    assert flags == []


def test_flag_survives_failed_checks_until_it_expires(fake_cross_check):
    submit_frame, checked_tiles, _ = fake_cross_check
    submit_frame(20, "a", *create_uniform_frame_and_result(5))
    for time_s in (40, 60, FLAG_LIFETIME_S):
        assert submit_frame(time_s, "a", *create_uniform_frame_and_result(0)) == [CROSS_CHECK_HIGHER]
    assert len(checked_tiles) == 4
    assert submit_frame(FLAG_LIFETIME_S + 20, "a", *create_uniform_frame_and_result(0)) == []


def test_flag_of_recording_expires_on_its_timeline(fake_cross_check):
    submit_frame, *_ = fake_cross_check
    frame_and_result = create_uniform_frame_and_result(5)
    submit_frame(20, "a", *frame_and_result, timeline_s=0)
    assert submit_frame(21, "a", *frame_and_result, timeline_s=FLAG_LIFETIME_S - 1) == [CROSS_CHECK_HIGHER]
    assert submit_frame(22, "a", *frame_and_result, timeline_s=FLAG_LIFETIME_S) == []


def test_flag_is_renewed_before_it_expires_on_large_site(fake_cross_check):
    submit_frame, *_ = fake_cross_check
    flagged, unflagged = create_uniform_frame_and_result(5), create_uniform_frame_and_result(50)
    submit_frame(20, "flagged", *flagged)
    for time_s in range(30, int(FLAG_LIFETIME_S) + 300, 10):
        assert submit_frame(time_s, "flagged", *flagged) == [CROSS_CHECK_HIGHER]
        # Each new camera has never been checked, so round-robin order alone would always prefer it.
        submit_frame(time_s, time_s, *unflagged)
        submit_frame(time_s, time_s - 10, *unflagged)


def test_large_frame_is_checked_in_tiles_that_cover_it(fake_cross_check):
    submit_frame, checked_tiles, _ = fake_cross_check
    for check_number in range(1, 5):
        submit_frame(check_number * MIN_CHECK_INTERVAL_S, "a", *create_uniform_frame_and_result(400, (2048, 1152)))
    assert checked_tiles == [((1024, 576), 100)] * 4


def test_worker_detects_rotated_camera_and_next_check_is_deferred(demo_frame):
    checker = CrossChecker(clock := CrossCheckClock())
    frame = cv2.rotate(demo_frame[100:380, 200:770], cv2.ROTATE_90_COUNTERCLOCKWISE)
    result = Counter(size_wh=(570, 570)).count(frame)
    clock.now_s = MIN_CHECK_INTERVAL_S
    assert checker.submit_frame("gate", frame, result, 0) == []
    wait_for_checks()
    flags = checker.submit_frame("gate", frame, result, 1)
    assert any(flag.code == "not_upright" and "90 degrees" in flag.message for flag in flags)
    assert not any(thread.name == THREAD_NAME for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("script", "expected_cause"),
    [
        ("echo 'error: ONNX Runtime failed to load large.onnx' >&2; exit 1", "failed: ONNX Runtime failed to load"),
        ("exit 3", "exited with status 3"),
        ("kill -TERM $$", "received signal 15"),
        ("kill -KILL $$", "SIGKILL"),
    ],
)
def test_worker_failure_retains_flags_and_is_logged_once(tmp_path, monkeypatch, caplog, script, expected_cause):
    fake_python = tmp_path / "python"
    (tmp_path / "response").write_text(json.dumps({"quality_flags": [vars(CROSS_CHECK_HIGHER)], "cpu_time_s": 1}))
    fake_python.write_text(f"#!/bin/sh\ncat '{tmp_path}/response'\n")
    fake_python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(fake_python))
    checker = CrossChecker(clock := CrossCheckClock())
    frame_and_result = create_uniform_frame_and_result(5)
    clock.now_s = MIN_CHECK_INTERVAL_S
    checker.submit_frame("gate", *frame_and_result, 0)
    wait_for_checks()
    fake_python.write_text(f"#!/bin/sh\n{script}\n")
    for timeline_s in (1, 2, 3):
        clock.now_s += 3600
        assert checker.submit_frame("gate", *frame_and_result, timeline_s) == [CROSS_CHECK_HIGHER]
        wait_for_checks()
    [message] = caplog.messages
    assert expected_cause in message
    assert ("memory" in message) == (expected_cause == "SIGKILL")


def test_accepting_view_discards_flags_of_previous_view(fake_cross_check, tmp_path, thread):
    submit_frame, _, checker = fake_cross_check
    pipeline = CameraPipeline("gate", CameraConfig(source="demo", loop=True), tmp_path, lambda: None)
    pipeline.start(SimpleNamespace(sizer=lambda size_wh: InputSizeSelector(1024)), None, checker, thread)
    try:
        frame_and_result = create_uniform_frame_and_result(5)
        submit_frame(20, pipeline, *frame_and_result)
        assert submit_frame(21, pipeline, *frame_and_result) == [CROSS_CHECK_HIGHER]
        pipeline.accept_view()
        assert submit_frame(22, pipeline, *frame_and_result) == []
    finally:
        pipeline.close()


@pytest.mark.parametrize("check_duration_s", [0, 0.2])
def test_flags_of_recording_start_at_same_frame_for_any_check_duration(tmp_path, monkeypatch, thread, check_duration_s):
    def run_fake_worker(*arguments):
        time.sleep(check_duration_s)
        return [CROSS_CHECK_HIGHER]

    monkeypatch.setattr(CrossChecker, "_run_worker", run_fake_worker)
    monkeypatch.setattr("runtime.pipeline.cross_check.RECORDING_CHECK_INTERVAL_FRAMES", 3)
    _, result = create_uniform_frame_and_result(5)
    counter = SimpleNamespace(sizer=lambda size_wh: InputSizeSelector(1024), info=SimpleNamespace(preset="edge"))
    scheduler = SimpleNamespace(enqueue_job=lambda job: setattr(job, "outcome", result))
    pipeline = CameraPipeline("gate", CameraConfig(source="demo"), tmp_path, lambda: None)
    driver = RecordingDriver([pipeline], scheduler, max_frames=6)
    observations = []

    def poll_driver():
        observations.extend(driver.poll_observations(lambda: False, has_live_cameras=False))
        return driver.is_done

    pipeline.start(counter, None, CrossChecker(), thread)
    try:
        wait_until(poll_driver)
    finally:
        pipeline.close()
    assert [CROSS_CHECK_HIGHER in item.quality_flags for item in observations] == [False] * 3 + [True] * 3


def test_worker_is_killed_after_timeout(tmp_path, monkeypatch, caplog):
    fake_python = tmp_path / "python"
    fake_python.write_text("#!/bin/sh\nexec sleep 60\n")
    fake_python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(fake_python))
    monkeypatch.setattr("runtime.pipeline.cross_check._WORKER_TIMEOUT_S", 0.05)
    checker = CrossChecker(clock := CrossCheckClock())
    clock.now_s = MIN_CHECK_INTERVAL_S
    checker.submit_frame("gate", *create_uniform_frame_and_result(5), 0)
    wait_for_checks()
    assert "did not finish within 0.05 s" in caplog.text

"""Tests of the work that runs in the cameras' threads, and of its hand-over to the site's thread."""

import threading
import time
from collections import deque
from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from runtime.counting.predictor import Predictor
from runtime.pipeline.camera_flow import CameraFlowMeter
from runtime.pipeline.camera_threads import CameraThreadPool
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.frame_reader import FrameReader
from runtime.pipeline.live_driver import STALLED_REASON
from tests.support.cameras import render_block_scene, write_video
from tests.support.processes import wait_until
from tests.support.sites import LEFT_ZONE, BlockCounter, RunningSite, write_site

DOOR_LINES = {"door": {"points": [[0.5, 0], [0.5, 1]]}}


def test_pool_balances_cameras_over_at_most_one_thread_per_core(monkeypatch):
    monkeypatch.setattr("runtime.pipeline.camera_threads.get_affinity_core_count", lambda: 2)
    with closing(CameraThreadPool()) as pool:
        first, second, third, fourth = (pool.acquire_thread() for _ in range(4))
        assert (third, fourth) == (first, second) and first is not second
        pool.release_thread(second)
        assert pool.acquire_thread() is second


class ReaderHarness:
    """A `FrameReader` with a fake live feed, and a camera thread whose tasks run when `run_tasks` is called."""

    is_live = True
    is_finished = False

    def __init__(self):
        self.checked_numbers = []
        self._frames = deque(maxlen=1)
        self._tasks = deque()
        self.reader = FrameReader(lambda: None)
        self.reader.start(self, self, SimpleNamespace(submit_task=self._tasks.append))

    def poll_frame(self):
        return self._frames.popleft() if self._frames else None

    def check_frame(self, frame):
        self.checked_numbers.append(frame.sequence_number)
        if frame.obscured_reason == "raise":
            raise OSError
        return frame

    def deliver_frame(self, sequence_number, obscured_reason=None):
        self._frames.append(CheckedFrame(None, 0, obscured_reason, sequence_number=sequence_number))
        self.reader.signal_frame()

    def run_tasks(self):
        while self._tasks:
            self._tasks.popleft()()

    def read_frame(self, sequence_number):
        self.reader.request_frame()
        self.deliver_frame(sequence_number)
        self.run_tasks()
        return self.reader.pop_outcome()


def test_reader_checks_one_frame_per_request():
    harness = ReaderHarness()
    assert harness.read_frame(1).sequence_number == 1
    for sequence_number in (2, 3):
        harness.deliver_frame(sequence_number)
        harness.run_tasks()
    for _ in range(2):  # The second request is for the frame that is already waiting.
        harness.reader.request_frame()
        harness.run_tasks()
    harness.deliver_frame(4)
    harness.run_tasks()
    assert harness.checked_numbers == [1, 3]


def test_refresh_never_overtakes_a_later_frame():
    harness = ReaderHarness()
    first, second = harness.read_frame(1), harness.read_frame(2)
    harness.deliver_frame(3)
    assert harness.reader.refresh_frame(first) is first
    assert harness.reader.refresh_frame(second).sequence_number == 3


@pytest.mark.parametrize(("obscured_reason", "expected_type"), [("covered", CheckedFrame), ("raise", OSError)])
def test_refresh_leaves_obscured_frame_or_error_for_driver(obscured_reason, expected_type):
    harness = ReaderHarness()
    first = harness.read_frame(1)
    harness.deliver_frame(2, obscured_reason)
    assert harness.reader.refresh_frame(first) is first
    assert isinstance(harness.reader.pop_outcome(), expected_type)


@pytest.fixture
def flow_gate(monkeypatch):
    """Return the events with which a test blocks each flow measurement, and learns that one is blocked."""
    gate = SimpleNamespace(is_open=threading.Event(), is_blocking=threading.Event(), thread_names=set())
    gate.is_open.set()
    measure_flow = CameraFlowMeter.measure_flow

    def measure_when_open(*arguments):
        gate.thread_names.add(threading.current_thread().name)
        if not gate.is_open.is_set():
            gate.is_blocking.set()
            gate.is_open.wait(60)
        return measure_flow(*arguments)

    monkeypatch.setattr(CameraFlowMeter, "measure_flow", measure_when_open)
    return gate


def write_block_video(directory, frame_count, size_wh=(160, 96)):
    write_video(directory / "a.avi", [render_block_scene(3, seed, size_wh) for seed in range(frame_count)], 20)
    return {"source": "a.avi"}


@pytest.mark.parametrize("loop", [False, True])
def test_frame_being_measured_is_recorded_with_its_settings_before_they_change(tmp_path, flow_gate, loop):
    camera = write_block_video(tmp_path, 30) | {"loop": loop, "lines": DOOR_LINES}
    flow_gate.is_open.clear()
    with RunningSite(write_site(tmp_path, cameras={"a": camera})) as site:
        assert flow_gate.is_blocking.wait(60)
        write_site(tmp_path, cameras={"a": camera | {"zones": {"left": LEFT_ZONE}}})
        wait_until(lambda: not site.runner._loop._requests.empty())
        flow_gate.is_open.set()
        wait_until(lambda: site.records and site.records[-1]["zones"])
    counted = [record for record in site.records if record["count"] is not None]
    assert not counted[0]["zones"]
    assert [record["frame"] for record in counted] == list(range(len(counted)))
    assert flow_gate.thread_names == {"camera 0"}


def test_hung_flow_measurement_makes_camera_stale_until_it_ends(tmp_path, flow_gate, monkeypatch):
    monkeypatch.setattr("runtime.site.loop.MIN_STALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr("runtime.site.loop.BROKEN_TIMEOUT_S", 0.1)
    camera = write_block_video(tmp_path, 30) | {"loop": True, "lines": DOOR_LINES}
    with RunningSite(write_site(tmp_path, cameras={"a": camera})) as site:
        site.wait_for_record(count=3)
        start_index = site.get_record_count()
        flow_gate.is_open.clear()
        site.wait_for_record(start_index, status="stale", reason=STALLED_REASON)
        wait_until(lambda: site.runner._loop.is_broken)
        flow_gate.is_open.set()
        site.wait_for_next_record(count=3)


class SizeLoggingCounter(BlockCounter):
    """A fake counter that uses the resolution selector as `Counter` does, and logs the width of each decoded frame."""

    def __init__(self, delay_s):
        super().__init__(delay_s)
        self.widths = []
        self._predictor = Predictor(SimpleNamespace(stride=8, submit_frame=lambda frame: lambda: np.zeros((4, 4), "f")))

    def submit(self, frame, sizer=None, source_wh=None, recount=None):
        time.sleep(self.delay_s)
        self.widths.append(frame.shape[1])
        return self._predictor.submit_frame(frame, sizer, source_wh)


def test_decoded_sizes_of_recording_do_not_depend_on_inference_time(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.counting.size_selector.CHECK_INTERVAL_FRAMES", 8)
    path = write_site(tmp_path, cameras={"a": write_block_video(tmp_path, 20, (1280, 96))})
    opencv_thread_count = cv2.getNumThreads()
    for delay_s in (0, 0.02):
        counter = SizeLoggingCounter(delay_s)
        RunningSite(path, counter).run_to_completion()
        assert counter.widths == [1280] * 5 + [1024] * 7 + [1280] * 5 + [1024] * 3
    assert cv2.getNumThreads() == opencv_thread_count

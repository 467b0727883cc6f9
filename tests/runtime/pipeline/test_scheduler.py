"""Tests of the scheduler with a fake clock and a fake worker, and of the inference worker with a fake counter."""

import threading
from functools import cache
from types import SimpleNamespace

import pytest

from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.frame_job import FrameJob
from runtime.pipeline.inference_worker import InferenceWorker
from runtime.pipeline.scheduler import InferenceScheduler
from tests.support.processes import wait_until


class FakePipeline:
    """The attributes of a live camera's pipeline that a `FrameJob` reads. An upper-case `name` has lines."""

    feed = SimpleNamespace(is_live=True)
    frame_reader = SimpleNamespace(refresh_frame=lambda checked_frame: checked_frame)
    size_selector = None
    lagged_decode_size = None
    recount = None

    def __init__(self, name, counter):
        self.name = name
        self.counter = counter
        self.thread = SimpleNamespace(has_backlog=False)
        self.settings = SimpleNamespace(needs_tracking=name.isupper())


@cache
def get_pipeline(name, in_flight=1):
    """Return the same fake pipeline for equal arguments, because the scheduler identifies cameras by pipeline."""
    return FakePipeline(name, SimpleNamespace(in_flight=in_flight))


def create_job(name, in_flight=1, on_dispatch=None):
    return FrameJob(get_pipeline(name, in_flight), CheckedFrame(None, 0), on_dispatch)


class SchedulerHarness:
    """A scheduler with a manual clock, for which this object acts as the inference worker."""

    def __init__(self):
        self.now_s = 0.0
        self.started_cameras = []
        self._outcomes = []
        self.scheduler = InferenceScheduler(self, lambda: self.now_s)

    def submit_task(self, job):
        self.started_cameras.append(job.pipeline.name)

    def drain_outcomes(self):
        while self._outcomes:
            yield self._outcomes.pop(0)

    def enqueue_jobs(self, *jobs):
        for job in jobs:
            self.scheduler.enqueue_job(job)
        self.scheduler.dispatch_jobs()

    def complete_job(self, duration_s=0.1, outcome="result"):
        """Advance the clock by `duration_s`, and end the oldest running job with `outcome`."""
        self.now_s += duration_s
        self._outcomes.append(outcome)
        self.scheduler.collect_outcomes()
        self.scheduler.dispatch_jobs()


@pytest.fixture
def harness():
    return SchedulerHarness()


def test_cameras_are_scheduled_round_robin_regardless_of_job_duration(harness):
    harness.enqueue_jobs(*map(create_job, "abc"))
    for _ in range(6):
        running_camera = harness.started_cameras[-1]
        harness.enqueue_jobs(create_job(running_camera))
        harness.complete_job(3 if running_camera == "a" else 0.01)
    assert "".join(harness.started_cameras) == "abcabca"


@pytest.mark.parametrize(
    ("cameras", "duration_s", "min_tracking_fps", "min_fraction_of_share"),
    [
        ("Labcdefg", 0.15, 3, 0.5),
        ("Labcdefg", 0.4, 1.8, 0.25),
        ("LMNabcde", 0.12, 2, 0.25),
        ("LMNOPabc", 1, 0.125, 0.25),  # No schedule can reach the target rate.
        ("Labc", 0.02, 12, 0.98),  # Round-robin order already exceeds the target rate.
    ],
)
def test_cameras_with_lines_get_their_rate_without_starving_others(
    harness, cameras, duration_s, min_tracking_fps, min_fraction_of_share
):
    job_count = 800
    harness.enqueue_jobs(*map(create_job, cameras))
    for _ in range(job_count):
        harness.enqueue_jobs(create_job(harness.started_cameras[-1]))
        harness.complete_job(duration_s)
    for camera in cameras:
        dispatch_count = harness.started_cameras.count(camera)
        if camera.isupper():
            assert dispatch_count / harness.now_s >= min_tracking_fps
        else:
            assert dispatch_count >= min_fraction_of_share * job_count / len(cameras)


@pytest.mark.parametrize(
    ("in_flight_limits", "expected_count"), [((1, 1, 1, 1), 1), ((2, 2, 2, 2), 3), ((2, 2, 1, 2), 2)]
)
def test_concurrent_jobs_are_limited_by_backend_in_flight(harness, in_flight_limits, expected_count):
    harness.enqueue_jobs(*(create_job(str(index), limit) for index, limit in enumerate(in_flight_limits)))
    assert len(harness.started_cameras) == expected_count


def test_job_dropped_at_dispatch_does_not_delay_next_job(harness):
    harness.enqueue_jobs(create_job("a", on_dispatch=lambda job: False), create_job("b"))
    assert harness.started_cameras == ["b"]


def test_tracking_job_keeps_its_turn_until_its_thread_has_no_backlog(harness, monkeypatch):
    jobs = [create_job(name) for name in "Lab"]
    monkeypatch.setattr(jobs[0].pipeline.thread, "has_backlog", True)
    harness.enqueue_jobs(*jobs)
    jobs[0].pipeline.thread.has_backlog = False
    harness.complete_job()
    assert harness.started_cameras == ["a", "L"]


def test_outcomes_are_assigned_in_order_except_to_cancelled_jobs(harness):
    jobs = [create_job(name, in_flight=2) for name in "abcb"]
    harness.enqueue_jobs(*jobs)
    harness.scheduler.cancel_jobs(jobs[1].pipeline)
    error = RuntimeError()
    for outcome in (error, "second", "third"):
        harness.complete_job(outcome=outcome)
    assert [job.outcome for job in jobs] == [error, None, "third", None]
    assert harness.started_cameras == ["a", "b", "c"]


@pytest.mark.parametrize(("median_s", "within_timeout_s", "past_timeout_s"), [(0.1, 3, 4), (5, 19, 21)])
def test_stall_timeout_scales_with_median_job_duration(harness, median_s, within_timeout_s, past_timeout_s):
    for duration_s in (median_s, median_s, 25, median_s):  # A single outlier does not raise the timeout.
        harness.enqueue_jobs(create_job("a"))
        harness.complete_job(duration_s)
    harness.now_s += 1000
    assert not harness.scheduler.is_stalled
    harness.enqueue_jobs(create_job("a"))
    harness.now_s += within_timeout_s
    assert not harness.scheduler.is_stalled
    harness.now_s += past_timeout_s - within_timeout_s
    assert harness.scheduler.is_stalled
    harness.complete_job()
    assert not harness.scheduler.is_stalled


def test_scheduler_is_broken_after_one_minute_of_hang_or_consecutive_failures(harness):
    harness.enqueue_jobs(create_job("a"))
    harness.now_s += 61
    assert harness.scheduler.is_broken
    for outcome, is_broken in (("result", False), (OSError(), False), (OSError(), True), ("result", False)):
        harness.complete_job(61, outcome)
        harness.enqueue_jobs(create_job("a"))
        assert harness.scheduler.is_broken == is_broken


@pytest.mark.parametrize(("in_flight", "expected_calls"), [(1, "aAbBcCx"), (2, "abAcBCx")])
def test_worker_overlaps_jobs_and_preserves_order_after_failure(in_flight, expected_calls):
    calls = []

    class CallLoggingCounter:
        """Logs its name in lower case on submission, and in upper case when the result is collected."""

        def __init__(self, name):
            self.name = name
            self.in_flight = in_flight

        def submit(self, *args):
            calls.append(self.name)
            return self

        def result(self):
            calls.append(self.name.upper())
            if self.name == "b":
                raise ValueError
            return self.name

    worker = InferenceWorker(threading.Event().set)
    for name in "abc":
        job = FrameJob(FakePipeline(name, CallLoggingCounter(name)), CheckedFrame(None, 0))
        assert job.prepare_dispatch()
        worker.submit_task(job)
    worker.submit_task(lambda: calls.append("x"))
    worker.start()
    wait_until(lambda: "x" in calls)
    outcomes = list(worker.drain_outcomes())
    worker.close(30)
    assert "".join(calls) == expected_calls
    assert outcomes[::2] == ["a", "c"]
    assert isinstance(outcomes[1], ValueError)

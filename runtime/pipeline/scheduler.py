"""The queue of frame jobs, and the detection of stalled inference. The scheduler has no thread and never blocks."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable

from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_job import FrameJob
from runtime.pipeline.inference_worker import InferenceWorker

MIN_STALL_TIMEOUT_S = 3.5
_STALL_DURATION_FACTOR = 4
BROKEN_TIMEOUT_S = 60.0
_DURATION_HISTORY_LENGTH = 5
TRACKING_TARGET_FPS = 3.0
"""A live camera with lines or flow has priority up to this rate, which is twice the minimum for tracking."""
_MAX_PRIORITY_TIME_RATIO = 3  # Prioritized jobs take at most this multiple of the inference time of the other jobs.


class InferenceScheduler:
    """Dispatches jobs to `worker` in FIFO order, which is round-robin when each camera keeps one job queued.

    A late frame only delays a count, but it makes a camera with lines or flow miss people. The job of such a camera
    therefore goes first when waiting would take it below `TRACKING_TARGET_FPS`, within a budget that leaves the other
    cameras at least a quarter of their share.
    """

    def __init__(self, worker: InferenceWorker, clock: Callable[[], float] = time.monotonic) -> None:
        self._worker = worker
        self._clock = clock
        self._queued_jobs: list[FrameJob] = []
        self._running_jobs: deque[FrameJob] = deque()
        self._cancelled_jobs: set[FrameJob] = set()
        self._durations_s: dict[CameraPipeline, deque[float]] = defaultdict(
            lambda: deque(maxlen=_DURATION_HISTORY_LENGTH)
        )
        self._dispatch_times_s: dict[CameraPipeline, float] = {}
        self._priority_budget_s = 0.0
        self._oldest_job_start_s = 0.0
        self._failing_since_s: float | None = None

    @property
    def is_stalled(self) -> bool:
        """Whether the oldest running job has taken several times the median duration of its camera's jobs."""
        if not self._running_jobs:
            return False
        median_s = self._estimate_duration_s(self._running_jobs[0])
        timeout_s = max(MIN_STALL_TIMEOUT_S, _STALL_DURATION_FACTOR * median_s)
        return self._clock() - self._oldest_job_start_s > timeout_s

    @property
    def is_broken(self) -> bool:
        """Whether one job has been running, or every job has failed, for longer than `BROKEN_TIMEOUT_S`.

        A GPU in that state recovers only when the process is restarted.
        """
        now_s = self._clock()
        is_hung = bool(self._running_jobs) and now_s - self._oldest_job_start_s > BROKEN_TIMEOUT_S
        is_failing = self._failing_since_s is not None and now_s - self._failing_since_s > BROKEN_TIMEOUT_S
        return is_hung or is_failing

    def enqueue_job(self, job: FrameJob) -> None:
        self._queued_jobs.append(job)

    def cancel_jobs(self, pipeline: CameraPipeline) -> None:
        """Drop the queued jobs of `pipeline`, and discard the outcomes of its running jobs."""
        self._queued_jobs = [job for job in self._queued_jobs if job.pipeline is not pipeline]
        self._cancelled_jobs.update(job for job in self._running_jobs if job.pipeline is pipeline)
        self._durations_s.pop(pipeline, None)
        self._dispatch_times_s.pop(pipeline, None)

    def collect_outcomes(self) -> None:
        """Set the `outcome` of each job that has ended, and record its duration."""
        for outcome in self._worker.drain_outcomes():
            job = self._running_jobs.popleft()
            now_s = self._clock()
            duration_s = now_s - self._oldest_job_start_s
            self._oldest_job_start_s = now_s
            if not isinstance(outcome, Exception):
                self._failing_since_s = None
            elif self._failing_since_s is None:
                self._failing_since_s = now_s
            if job in self._cancelled_jobs:
                self._cancelled_jobs.remove(job)
            else:
                self._durations_s[job.pipeline].append(duration_s)
                job.outcome = outcome
                job.pipeline.needs_polling = True

    def dispatch_jobs(self) -> None:
        """Start queued jobs until the backends' concurrency limit is reached."""
        while ready_jobs := [job for job in self._queued_jobs if not job.is_deferred]:
            job = self._select_next_job(ready_jobs)
            if not self._has_capacity_for(job):
                return
            is_prioritized = job is not ready_jobs[0]
            self._queued_jobs.remove(job)
            if job.prepare_dispatch():
                self._record_dispatch(job, is_prioritized)
                if not self._running_jobs:
                    self._oldest_job_start_s = self._clock()
                self._running_jobs.append(job)
                self._worker.submit_task(job)

    def _select_next_job(self, jobs: list[FrameJob]) -> FrameJob:
        """Return the first of `jobs`, or the first tracking job that would be late if it waited for that job."""
        first_job = jobs[0]
        if first_job.needs_steady_rate or self._priority_budget_s <= 0:
            return first_job
        late_before_s = self._clock() + self._estimate_duration_s(first_job) - 1 / TRACKING_TARGET_FPS
        late_jobs = (
            job
            for job in jobs
            if job.needs_steady_rate and self._dispatch_times_s.get(job.pipeline, -math.inf) < late_before_s
        )
        return next(late_jobs, first_job)

    def _record_dispatch(self, job: FrameJob, is_prioritized: bool) -> None:
        """Record the dispatch time of `job`, and update the priority budget with its estimated duration."""
        self._dispatch_times_s[job.pipeline] = self._clock()
        duration_s = self._estimate_duration_s(job)
        if is_prioritized:
            self._priority_budget_s -= duration_s
        elif not job.needs_steady_rate:  # An overdraft is carried over, but an unused budget is not.
            self._priority_budget_s = min(self._priority_budget_s, 0) + _MAX_PRIORITY_TIME_RATIO * duration_s

    def _estimate_duration_s(self, job: FrameJob) -> float:
        """Return the median duration of the recent jobs of the same camera, or 0 if there are none."""
        return statistics.median_low(self._durations_s.get(job.pipeline) or [0.0])

    def _has_capacity_for(self, job: FrameJob) -> bool:
        """Return whether `job` can start now.

        A backend that overlaps jobs receives one extra job, so that it does not idle until this thread wakes up.
        """
        max_in_flight = min(other.counter.in_flight for other in (job, *self._running_jobs))
        return len(self._running_jobs) < (max_in_flight + 1 if max_in_flight > 1 else 1)

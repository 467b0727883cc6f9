"""The driver for a live camera or a directory of images, which is scheduled round-robin on the system clock."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.frame_job import FrameJob
from runtime.pipeline.observation import Observation
from runtime.pipeline.scheduler import InferenceScheduler

STALLED_REASON = "counting is stalled; check the system load and the log"
_STALE_REPORT_INTERVAL_S = 1.0
_FRAME_REFRESH_INTERVAL_S = 0.5
_MAX_TRACKING_JOBS = 2  # One job is counted while the flow of another is measured. More would only add latency.


class LiveCameraDriver:
    """Keeps one job queued for a camera, and gives that job the newest frame when it is dispatched.

    Stale and obscured observations need no inference, so they bypass the scheduler's queue.
    """

    def __init__(self, pipeline: CameraPipeline, scheduler: InferenceScheduler, max_frames: int | None) -> None:
        self.pipeline = pipeline
        self._scheduler = scheduler
        self._remaining_frame_count = max_frames or math.inf
        self._next_frame: CheckedFrame | None = None
        self._has_queued_job = False
        self._has_reported_end = False
        self._running_jobs: deque[FrameJob] = deque()
        self._last_read_time_s = 0.0
        self._next_stale_report_s = 0.0

    @property
    def is_done(self) -> bool:
        if not self._remaining_frame_count:
            return True
        return self.pipeline.has_ended and not self._next_frame and not self._running_jobs

    @property
    def is_down(self) -> bool:
        return not self._running_jobs and self.pipeline.get_error_message() is not None

    def poll_observations(
        self, is_stalled: bool, is_congested: Callable[[], bool], has_live_cameras: bool
    ) -> Iterator[Observation]:
        """Yield the observations that are ready, and enqueue a job for the next frame.

        Args:
            is_stalled: Whether counting has stalled. A live camera's frames and results are then outdated, and dropped.
            is_congested: Returns whether an output has a backlog. A directory of images waits, and a camera does not.
            has_live_cameras: Whether the site continues to run after this source has ended.
        """
        is_live = self.pipeline.feed.is_live
        self.pipeline.needs_polling = not is_live  # A directory of images also waits for the outputs.
        if is_stalled and is_live and not self.is_done:
            self.pipeline.pop_frame()
            self._next_frame = None
            self._running_jobs.clear()
            yield from self._report_stale(STALLED_REASON)
            return
        for job in self._running_jobs:
            job.start_measurement()
        while self._running_jobs and (observation := self._running_jobs[0].get_observation()):
            self._running_jobs.popleft()
            if observation.captured_frame:
                self._record_delivered_frame()
                yield observation
            else:
                yield from self._report_stale(str(observation.reason))
        if self._remaining_frame_count > len(self._running_jobs) and (is_live or not is_congested()):
            yield from self._schedule_next_frame()
        if reason := self.pipeline.get_error_message():
            self._next_frame = None
            if not self._running_jobs and not self.is_done:
                yield from self._report_stale(reason)
        if self.is_done and self.pipeline.has_ended and has_live_cameras and not self._has_reported_end:
            self._has_reported_end = True
            yield self.pipeline.observe_stale(self.pipeline.get_end_reason())

    def _schedule_next_frame(self) -> Iterator[Observation]:
        """Enqueue a job for the next frame, or yield its observation directly if it is obscured."""
        self._store_frame(self.pipeline.read_frame() if self._should_read_frame() else self.pipeline.pop_frame())
        if self._next_frame and self._next_frame.obscured_reason and not self._running_jobs:
            observation = self.pipeline.observe_obscured(self._next_frame)
            self._next_frame = None
            self._record_delivered_frame()
            yield observation
            self._store_frame(self.pipeline.read_frame())
        if self._has_queued_job or not self._remaining_frame_count:
            return
        if self.pipeline.settings.needs_tracking and len(self._running_jobs) >= _MAX_TRACKING_JOBS:
            return
        if self._next_frame and not self._next_frame.obscured_reason:
            self._has_queued_job = True
            self._scheduler.enqueue_job(FrameJob(self.pipeline, self._next_frame, self._assign_newest_frame))

    def _should_read_frame(self) -> bool:
        """Return whether no frame is waiting, or a live camera's waiting frame is due for replacement."""
        feed = self.pipeline.feed
        if feed.is_live and self._running_jobs and not self._running_jobs[-1].has_final_frame:
            return False  # That job will read the feed's frame itself.
        if not self._next_frame:
            return True
        is_refresh_due = time.monotonic() - self._last_read_time_s > _FRAME_REFRESH_INTERVAL_S
        return feed.is_live and (feed.is_next_frame_obscured() or is_refresh_due)

    def _store_frame(self, checked_frame: CheckedFrame | None) -> None:
        if checked_frame:
            self._next_frame = checked_frame
            self._last_read_time_s = time.monotonic()

    def _assign_newest_frame(self, job: FrameJob) -> bool:
        """Give `job` the newest frame as it is dispatched, and return False if there is no frame to count."""
        self._has_queued_job = False
        self._store_frame(self.pipeline.pop_frame())
        if not self._next_frame or self._next_frame.obscured_reason:
            self.pipeline.wake_driver()
            return False
        job.checked_frame, self._next_frame = self._next_frame, None
        self._running_jobs.append(job)
        return True

    def _record_delivered_frame(self) -> None:
        self._remaining_frame_count -= 1
        self._next_stale_report_s = 0.0

    def _report_stale(self, reason: str) -> Iterator[Observation]:
        """Yield a stale observation with `reason`, at most once in every `_STALE_REPORT_INTERVAL_S`."""
        if time.monotonic() >= self._next_stale_report_s:
            self._next_stale_report_s = time.monotonic() + _STALE_REPORT_INTERVAL_S
            yield self.pipeline.observe_stale(reason)

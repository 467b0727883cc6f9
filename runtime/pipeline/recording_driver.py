"""The driver for video files, which counts every frame in timestamp order as fast as possible."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.decode_size import MAX_PENDING_FRAMES
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.frame_job import FrameJob
from runtime.pipeline.observation import Observation
from runtime.pipeline.scheduler import InferenceScheduler

_GAP_REASON = "the recording has a gap here"
_MIN_GAP_FRAME_INTERVALS = 2.5
_INTERVAL_HISTORY_LENGTH = 5


class _RecordingCursor:
    """The read position in one recording, with one frame of lookahead.

    A camera with lines has two frames of lookahead, so that its last frame is recognized and can flush the pending
    crossings into the totals.
    """

    def __init__(self, pipeline: CameraPipeline, max_frames: int | None) -> None:
        self.pipeline = pipeline
        self._remaining_frame_count = max_frames or math.inf
        self._has_reported_end = False
        self._has_reported_gap = False
        self._next_frame: CheckedFrame | None = None
        self._frame_after_next: CheckedFrame | None = None
        self._previous_time_s: float | None = None
        self._frame_intervals_s: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)

    @property
    def is_exhausted(self) -> bool:
        return self._has_reported_end or not self._remaining_frame_count

    def peek_time_s(self) -> float | None:
        """Return the timeline time of the entry that `pop_entry` returns next, or None if it is not decoded yet."""
        self._next_frame = self._next_frame or self.pipeline.read_frame()
        if self._next_frame and self.pipeline.settings.lines:
            self._frame_after_next = self._frame_after_next or self.pipeline.read_frame()
            if not self._frame_after_next and not self.pipeline.has_ended:
                return None
        if self._next_frame:
            return self.pipeline.get_timestamp_at(self._find_gap_start_s() or self._next_frame.time_s).clock_s
        return self.pipeline.get_timestamp_at(self._estimate_end_s()).clock_s if self.pipeline.has_ended else None

    def pop_entry(self) -> CheckedFrame | Observation:
        """Return the next frame, or a stale observation at a gap or at the end of the recording."""
        checked_frame = self._next_frame
        if not checked_frame:
            self._has_reported_end = True
            return self.pipeline.observe_stale(self.pipeline.get_end_reason(), self._estimate_end_s())
        if gap_start_s := self._find_gap_start_s():
            self._has_reported_gap = True
            return self.pipeline.observe_stale(_GAP_REASON, gap_start_s)
        if self._previous_time_s is not None:
            self._frame_intervals_s.append(checked_frame.time_s - self._previous_time_s)
        self._previous_time_s = checked_frame.time_s
        self._has_reported_gap = False
        self._next_frame, self._frame_after_next = self._frame_after_next, None
        self._remaining_frame_count -= 1
        is_last = not self._remaining_frame_count or (not self._next_frame and self.pipeline.has_ended)
        return replace(checked_frame, is_last=is_last)

    def _estimate_frame_interval_s(self) -> float:
        if self._frame_intervals_s:
            return statistics.median(self._frame_intervals_s)
        return 1 / (self.pipeline.feed.fps or 1)

    def _estimate_end_s(self) -> float:
        return 0.0 if self._previous_time_s is None else self._previous_time_s + self._estimate_frame_interval_s()

    def _find_gap_start_s(self) -> float | None:
        """Return the position at which the previous count expires, if an unreported gap precedes the next frame."""
        if not self._next_frame or self._previous_time_s is None or self._has_reported_gap:
            return None
        if not self._frame_intervals_s:
            return None
        min_gap_s = _MIN_GAP_FRAME_INTERVALS * self._estimate_frame_interval_s()
        expiry_s = self._previous_time_s + max(self.pipeline.settings.stale_after_s, min_gap_s)
        return expiry_s if self._next_frame.time_s > expiry_s else None


class RecordingDriver:
    """Merges the frames of several recordings into one timeline, and yields their observations in order.

    A recording without a start time starts with the earliest recording that has one, or else at the current time.
    """

    def __init__(
        self, pipelines: Sequence[CameraPipeline], scheduler: InferenceScheduler, max_frames: int | None
    ) -> None:
        start_times_s = [pipeline.started_unix_s for pipeline in pipelines if pipeline.started_unix_s is not None]
        default_start_s = min(start_times_s, default=round(time.time(), 3))
        for pipeline in pipelines:
            if pipeline.started_unix_s is None:
                pipeline.started_unix_s = default_start_s
        self._scheduler = scheduler
        self._pipelines = list(pipelines)
        self._cursors = [_RecordingCursor(pipeline, max_frames) for pipeline in pipelines]
        self._pending_entries: deque[FrameJob | Observation] = deque()

    @property
    def is_done(self) -> bool:
        return not self._cursors and not self._pending_entries

    def remove_pipeline(self, pipeline: CameraPipeline) -> None:
        self._pipelines = [other for other in self._pipelines if other is not pipeline]
        self._cursors = [cursor for cursor in self._cursors if cursor.pipeline is not pipeline]
        self._pending_entries = deque(
            entry for entry in self._pending_entries if _get_camera_name(entry) != pipeline.name
        )

    def poll_observations(self, is_congested: Callable[[], bool], has_live_cameras: bool) -> Iterator[Observation]:
        """Yield the observations that are ready, and enqueue jobs for the following frames.

        Args:
            is_congested: Returns whether an output has a backlog. Nothing is yielded while it returns True.
            has_live_cameras: Whether the site continues to run after the recordings have ended.
        """
        for entry in self._pending_entries:
            if isinstance(entry, FrameJob):
                entry.start_measurement()
        for _ in range(MAX_PENDING_FRAMES):
            yield from self.drain_observations(lambda: is_congested() or self._is_cross_checking())
            if len(self._pending_entries) >= MAX_PENDING_FRAMES or not self._enqueue_next_entry(has_live_cameras):
                return

    def drain_observations(self, is_paused: Callable[[], bool] = lambda: False) -> Iterator[Observation]:
        """Yield the observations that are ready, in order, until `is_paused` returns True."""
        while self._pending_entries and not is_paused():
            entry = self._pending_entries[0]
            observation = entry.get_observation() if isinstance(entry, FrameJob) else entry
            if observation is None:
                return
            self._pending_entries.popleft()
            yield observation

    def _is_cross_checking(self) -> bool:
        """Return whether a cross-check is running, whose flags the following observations must include."""
        return any(pipeline.is_cross_checking for pipeline in self._pipelines)

    def _enqueue_next_entry(self, has_live_cameras: bool) -> bool:
        """Enqueue the earliest entry of all recordings. Return False if there is none or a decoder is not ready."""
        times_s = {cursor: time_s for cursor in self._cursors if (time_s := cursor.peek_time_s()) is not None}
        if not times_s or len(times_s) < len(self._cursors):
            return False
        cursor = min(times_s, key=times_s.__getitem__)
        entry = cursor.pop_entry()
        if cursor.is_exhausted:
            self._cursors.remove(cursor)
        if isinstance(entry, Observation):
            # A stale observation is omitted when no other source remains to be counted after it.
            if has_live_cameras or not all(other.pipeline.has_ended for other in self._cursors):
                self._pending_entries.append(entry)
        elif entry.obscured_reason:
            self._pending_entries.append(cursor.pipeline.observe_obscured(entry))
        else:
            job = FrameJob(cursor.pipeline, entry)
            self._pending_entries.append(job)
            self._scheduler.enqueue_job(job)
        return True


def _get_camera_name(entry: FrameJob | Observation) -> str:
    return entry.pipeline.name if isinstance(entry, FrameJob) else entry.camera

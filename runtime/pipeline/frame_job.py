"""The unit of work that the scheduler passes to the inference thread."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.observation import Observation

if TYPE_CHECKING:
    from runtime.counting.predictor import PendingResult, Result


class FrameJob:
    """Inference on one frame, including any other resolutions that the camera's size selector tries on it.

    Args:
        pipeline: The camera that the frame belongs to.
        checked_frame: The frame to count.
        on_dispatch: Called with the job just before it starts. It may replace `checked_frame` with a newer frame, and
            returns False to drop the job.
    """

    def __init__(
        self,
        pipeline: CameraPipeline,
        checked_frame: CheckedFrame,
        on_dispatch: "Callable[[FrameJob], bool] | None" = None,
    ) -> None:
        self.pipeline = pipeline
        self.checked_frame = checked_frame
        self.counter = pipeline.counter
        self.outcome: Result | Exception | None = None
        """The result or error, which the scheduler sets when the job has ended."""
        self.has_final_frame = False
        """Whether the inference thread has had its opportunity to replace `checked_frame` with a newer frame."""
        self._on_dispatch = on_dispatch
        self._is_measuring = False
        self._observation: Observation | None = None

    @property
    def needs_steady_rate(self) -> bool:
        """Whether the camera tracks people in real time, so that a delay between its frames loses crossings."""
        return self.pipeline.feed.is_live and self.pipeline.settings.needs_tracking

    @property
    def is_deferred(self) -> bool:
        """Whether the job should stay queued, where its frame is kept new, because its flow would have to wait."""
        return self.needs_steady_rate and self.pipeline.thread.has_backlog

    def prepare_dispatch(self) -> bool:
        """Bind the job to the camera's current frame and settings, and return whether it should still run."""
        if self._on_dispatch and not self._on_dispatch(self):
            return False
        # The site file may have been reloaded while the job was queued.
        self.counter = self.pipeline.counter
        self._size_selector = self.pipeline.size_selector
        if not self.pipeline.feed.is_live:  # The time spent in the read-ahead buffer is not latency.
            self.checked_frame = replace(self.checked_frame, capture_time_s=time.monotonic())
        return True

    def submit_frame(self) -> "PendingResult":
        """Start inference on the camera's newest frame. Only this method is called in the inference thread."""
        self.checked_frame = checked_frame = self.pipeline.frame_reader.refresh_frame(self.checked_frame)
        self.has_final_frame = True
        source_wh = checked_frame.source_wh
        pending_result = self.counter.submit(checked_frame.frame, self._size_selector, source_wh, self.pipeline.recount)
        if (decode_size := self.pipeline.lagged_decode_size) and source_wh:
            decode_size.record_request(checked_frame.sequence_number, source_wh, self._size_selector)
        return pending_result

    def start_measurement(self) -> None:
        """Start converting the outcome to an observation, unless the job has not ended or that has already started.

        This advances the camera's tracking state, so call it in frame order.
        """
        if self._is_measuring or (outcome := self.outcome) is None:
            return
        self._is_measuring = True

        def measure_in_thread() -> None:
            self._observation = self.pipeline.observe_outcome(self.checked_frame, outcome)
            self.pipeline.wake_driver()

        if self.pipeline.settings.needs_tracking:
            self.pipeline.thread.submit_task(measure_in_thread)
        else:  # Zone counts alone take less time than a switch of threads.
            self._observation = self.pipeline.observe_outcome(self.checked_frame, outcome)

    def get_observation(self) -> Observation | None:
        """Return the observation, or None if it is not ready. Do not call this again after it has returned one."""
        return self._observation and self.pipeline.apply_cross_check(self._observation)

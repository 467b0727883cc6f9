"""The only thread that uses the counters, so that a slow or hung model blocks no other part of the site."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from runtime.pipeline.frame_job import FrameJob

if TYPE_CHECKING:
    from runtime.counting.predictor import PendingResult, Result


class InferenceWorker:
    """Runs jobs in submission order, overlapping up to `in_flight` of them, and calls `notify` after each outcome."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._tasks: queue.SimpleQueue[FrameJob | Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
        self._pending_results: deque[PendingResult] = deque()
        self._thread = threading.Thread(target=self._process_tasks, name="inference", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit_task(self, task: FrameJob | Callable[[], None]) -> None:
        """Queue a job, or a function that is called after all earlier jobs have ended and has no outcome."""
        self._tasks.put(task)

    def drain_outcomes(self) -> "Iterator[Result | Exception]":
        """Yield the outcomes of the jobs that have ended since the previous call, in submission order."""
        while not self._outcomes.empty():
            yield self._outcomes.get()

    def close(self, timeout_s: float) -> None:
        """Stop the thread after the queued tasks, and wait at most `timeout_s` seconds for it."""
        self._tasks.put(None)
        self._thread.join(timeout_s)

    def _process_tasks(self) -> None:
        while (task := self._tasks.get()) is not None:
            if isinstance(task, FrameJob):
                self._start_job(task)
            else:
                self._collect_results()
                task()
            while self._pending_results and self._tasks.empty():
                self._collect_results(max_pending=len(self._pending_results) - 1)
        self._collect_results()

    def _start_job(self, job: FrameJob) -> None:
        try:
            self._pending_results.append(job.submit_frame())
        except Exception as error:
            self._collect_results()  # The outcomes of the earlier jobs must be published first.
            self._publish_outcome(error)
        self._collect_results(max_pending=job.counter.in_flight - 1)

    def _collect_results(self, max_pending: int = 0) -> None:
        """Wait for the oldest pending results and publish them, until at most `max_pending` remain."""
        while len(self._pending_results) > max_pending:
            try:
                self._publish_outcome(self._pending_results.popleft().result())
            except Exception as error:
                self._publish_outcome(error)

    def _publish_outcome(self, outcome: "Result | Exception") -> None:
        self._outcomes.put(outcome)
        self._notify()

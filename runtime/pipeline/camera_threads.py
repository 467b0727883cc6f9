"""The threads that measure flow and read frames, so that this work spreads over the cores."""

import os
import queue
import threading
import time
from collections.abc import Callable

from runtime.backends.cpu import get_affinity_core_count

_SHUTDOWN_TIMEOUT_S = 1.0
_BACKLOG_TASK_COUNT = 2


class CameraThread:
    """Runs tasks in submission order. A task must not raise, and each camera limits its own number of queued tasks."""

    def __init__(self, name: str) -> None:
        self.camera_count = 0
        self.task_start_s: float | None = None
        """The monotonic time at which the running task started, or None if the thread is idle."""
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_tasks, name=name, daemon=True)
        self._thread.start()

    @property
    def has_backlog(self) -> bool:
        """Whether enough tasks are waiting that another would only add latency."""
        return self._tasks.qsize() >= _BACKLOG_TASK_COUNT

    def submit_task(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def wait_for_tasks(self) -> None:
        """Block until every task that has been submitted so far has ended."""
        has_ended = threading.Event()
        self.submit_task(has_ended.set)
        has_ended.wait()

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join(_SHUTDOWN_TIMEOUT_S)

    def _process_tasks(self) -> None:
        while task := self._tasks.get():
            self.task_start_s = time.monotonic()
            task()
            self.task_start_s = None
            del task  # It may hold a frame.


class CameraThreadPool:
    """Assigns each camera to one thread, which keeps its frames in order. There is at most one thread for each core."""

    def __init__(self) -> None:
        self._max_thread_count = get_affinity_core_count() or os.cpu_count() or 1
        self._threads: list[CameraThread] = []

    def acquire_thread(self) -> CameraThread:
        """Return the thread with the fewest cameras. Pass it to `release_thread` when its camera is removed."""
        if len(self._threads) < self._max_thread_count and all(thread.camera_count for thread in self._threads):
            self._threads.append(CameraThread(f"camera {len(self._threads)}"))
        thread = min(self._threads, key=lambda thread: thread.camera_count)
        thread.camera_count += 1
        return thread

    def release_thread(self, thread: CameraThread) -> None:
        thread.camera_count -= 1

    def has_task_older_than(self, duration_s: float) -> bool:
        """Return whether any thread has been running its current task for longer than `duration_s`."""
        deadline_s = time.monotonic() - duration_s
        return any((thread.task_start_s or deadline_s) < deadline_s for thread in self._threads)

    def wait_for_tasks(self) -> None:
        for thread in self._threads:
            thread.wait_for_tasks()

    def close(self) -> None:
        for thread in self._threads:
            thread.close()

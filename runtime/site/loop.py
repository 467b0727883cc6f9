"""The main loop of the site's thread, which alone modifies the state and blocks on no camera, model or output."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any, Protocol, runtime_checkable

from runtime.common.errors import UserError
from runtime.config.outputs import format_output_place
from runtime.outputs.manager import OutputManager
from runtime.pipeline.observation import Observation, Timestamp
from runtime.pipeline.scheduler import BROKEN_TIMEOUT_S, MIN_STALL_TIMEOUT_S, InferenceScheduler
from runtime.site.camera_manager import CameraManager
from runtime.site.publisher import WriteAheadPublisher
from runtime.state.renames import Renames
from runtime.state.site_state import SiteState
from runtime.state.snapshot import SnapshotProvider

_REQUEST_POLL_INTERVAL_S = 0.05
_CONGESTED_POLL_INTERVAL_S = 0.002
_PERIODIC_TASK_INTERVAL_S = 0.1


@runtime_checkable
class _RenamingOutput(Protocol):
    """An output that stores names, such as `HistoryWriter`, whose module a site without a history does not import."""

    def enqueue_renames(
        self, new_names: Mapping[str, str], new_alarm_names: Mapping[str, str], rename_id: str | None
    ) -> None: ...

    def get_undelivered_items(self) -> list[Any]: ...


class SiteLoop:
    """Passes observations from the cameras to the state, and the resulting records to the outputs.

    Other threads set `wake_event` when a frame, an inference outcome or a request is available.
    """

    def __init__(
        self,
        state: SiteState,
        snapshot_provider: SnapshotProvider,
        publisher: WriteAheadPublisher,
        cameras: CameraManager,
        scheduler: InferenceScheduler,
        outputs: OutputManager,
        wake_event: threading.Event,
    ) -> None:
        self._state = state
        self._snapshot_provider = snapshot_provider
        self._publisher = publisher
        self._cameras = cameras
        self._scheduler = scheduler
        self._outputs = outputs
        self._wake_event = wake_event
        self._requests: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._next_periodic_tasks_s = 0.0
        self._has_hung_camera_thread = False
        self.has_ended = False

    def call_in_loop(self, function: Callable[[], None]) -> None:
        """Run `function` between two iterations, wait for it, and re-raise its error. Call this from another thread."""
        future: Future[None] = Future()
        self._requests.put((function, future))
        self._wake_event.set()
        while not wait([future], _REQUEST_POLL_INTERVAL_S).done:
            if self.has_ended:
                raise UserError("the site has stopped", "start it again")
        future.result()

    @property
    def is_broken(self) -> bool:
        """Whether inference or a camera's thread has hung or keeps failing, so that only a restart can help."""
        thread_pool = self._cameras.thread_pool
        return self._scheduler.is_broken or (
            self._has_hung_camera_thread and thread_pool.has_task_older_than(BROKEN_TIMEOUT_S)
        )

    def run_iteration(self) -> None:
        """Process the pending requests and observations, dispatch jobs, and wait briefly for more work."""
        start_s = time.monotonic()
        is_periodic = start_s >= self._next_periodic_tasks_s
        self._wake_event.clear()
        self._process_requests()
        if is_periodic:
            self._has_hung_camera_thread = self._cameras.thread_pool.has_task_older_than(MIN_STALL_TIMEOUT_S)
        # Read this before collecting outcomes, because a stalled job that has just ended has an outdated frame.
        self._state.is_stalled = self._scheduler.is_stalled or self._has_hung_camera_thread
        self._scheduler.collect_outcomes()
        self._process_observations(
            self._cameras.poll_observations(self._is_stalled, self._outputs.is_congested, includes_idle=is_periodic)
        )
        self._publisher.publish_saved()
        self._scheduler.dispatch_jobs()
        is_done = self._cameras.is_done
        if is_periodic or is_done:
            self._next_periodic_tasks_s = start_s + _PERIODIC_TASK_INTERVAL_S
            self.run_periodic_tasks()
        self._snapshot_provider.heartbeat_s = start_s
        if not is_done:
            idle_s = self._next_periodic_tasks_s - time.monotonic()
            self._wake_event.wait(_CONGESTED_POLL_INTERVAL_S if self._outputs.is_congested() else idle_s)

    def run_periodic_tasks(self) -> None:
        """Poll the reference views, the recordings' progress, the quarantined files and the outputs' statuses."""
        self._cameras.collect_reference_views()
        self._state.progress = self._cameras.get_progress()
        for writer in self._outputs.writers:
            while writer.quarantine_messages:
                reason = writer.quarantine_messages.popleft()
                place = format_output_place(writer.name)
                self._state.emit_event("output", "set aside", Timestamp.now(), place=place, reason=reason)
        self._state.update_output_statuses(self._outputs.get_statuses(), Timestamp.now())
        if self._state.pending_renames and not any(writer.get_undelivered_items() for writer in self._list_histories()):
            self._state.pending_renames = ()
        self._publish_snapshot()

    def enqueue_renames(self, renames: Renames) -> None:
        """Queue `renames` in the history, after the records that have been published."""
        for writer in self._list_histories():
            writer.enqueue_renames(renames.places, renames.alarms, renames.id)

    def _list_histories(self) -> list[_RenamingOutput]:
        return [output for output in self._outputs.outputs if isinstance(output, _RenamingOutput)]

    def _is_stalled(self) -> bool:
        """Return whether inference has stalled, or this thread was blocked until its snapshot expired."""
        return self._state.is_stalled or self._snapshot_provider.is_expired

    def _process_observations(self, observations: Iterable[Observation]) -> None:
        for observation in observations:
            record = self._state.process_observation(observation)
            self._publisher.submit_snapshot(self._state.create_snapshot(), record)

    def _process_requests(self) -> None:
        while not self._requests.empty():
            self._process_observations(self._cameras.flush_observations(self._is_stalled))
            function, future = self._requests.get()
            try:
                self._publisher.flush()  # Earlier records must reach the outputs before the settings change.
                function()
                self._publish_snapshot()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    def _publish_snapshot(self) -> None:
        self._publisher.submit_snapshot(self._state.create_snapshot())

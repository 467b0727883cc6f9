"""Assembly, execution, reloading and ordered shutdown of a site."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.common.types import ModelIdentity
from runtime.config.audit import build_settings_tree
from runtime.config.editing import SiteChanges
from runtime.config.site import SiteConfig
from runtime.outputs.background_writer import stop_writers
from runtime.outputs.base import Output
from runtime.outputs.manager import OutputManager
from runtime.outputs.terminal import JsonStdoutOutput, LogOutput, StatusLineOutput
from runtime.pipeline.counter_pool import CounterPool
from runtime.pipeline.inference_worker import InferenceWorker
from runtime.pipeline.scheduler import InferenceScheduler
from runtime.site.camera_manager import CameraManager
from runtime.site.loop import SiteLoop
from runtime.site.publisher import WriteAheadPublisher
from runtime.site.settings import check_paths, get_base_directory
from runtime.site.site_file import SiteFile
from runtime.site.state_store import StateStore
from runtime.site.watchdog import SystemdWatchdog
from runtime.state.records import Record
from runtime.state.renames import Renames, extract_renames
from runtime.state.site_state import SiteState
from runtime.state.snapshot import SnapshotProvider
from runtime.web.server_manager import HttpServerManager

if TYPE_CHECKING:
    from runtime.counting.counter import Counter

logger = logging.getLogger(__name__)

_SITE_FILE_POLL_INTERVAL_S = 0.5
_FLUSH_TIMEOUT_AFTER_STOP_S = 0.8
_MIN_FLUSH_TIMEOUT_S = 0.4
_STATE_FLUSH_GRACE_S = 0.3
_INFERENCE_SHUTDOWN_TIMEOUT_S = 10.0

_SITE_FILE_ORIGIN = "site file"
_STOPPED_ORIGIN = "site file (while stopped)"
_COMMAND_LINE_ORIGIN = "command line"
_PROGRAM_ORIGIN = "program"

_edit_origin: ContextVar[str] = ContextVar("edit_origin", default=_SITE_FILE_ORIGIN)
"""The origin of the settings that the current thread is applying."""
_edit_renames: ContextVar[Renames | None] = ContextVar("edit_renames", default=None)
"""The renames of the edit that the current thread is applying."""


class Runner:
    """Runs a site once. The constructor raises `UserError` if a source or an output is invalid.

    Args:
        site: The site's settings.
        site_path: The site file. Relative paths are resolved against its directory, and changes to it take effect
            while the site runs.
        override: A function that is applied to `site` and to every reloaded version, such as command-line options.
        dry_run: Use `site_path` only to resolve relative paths, without locking, persisting or reloading anything.
    """

    def __init__(
        self,
        site: SiteConfig,
        site_path: Path | None = None,
        override: Callable[[SiteConfig], SiteConfig] = lambda site: site,
        dry_run: bool = False,
    ) -> None:
        self.is_stdout_closed = False
        """Whether the process that reads standard output has closed the pipe."""
        self._site_path = site_path
        self._override = override
        self._initial_settings = build_settings_tree(site)
        self._stop_time_s: float | None = None
        self._video_paths: list[Path] = []
        self._iteration_callbacks: list[Callable[[], None]] = []
        with ExitStack() as cleanup:
            self._create_components(override(site), None if dry_run else site_path, cleanup)
            self._cleanup = cleanup.pop_all()

    def _create_components(self, site: SiteConfig, watched_path: Path | None, cleanup: ExitStack) -> None:
        check_paths(site, self._site_path)
        base_directory = get_base_directory(self._site_path)
        wake_event = threading.Event()
        self._worker = InferenceWorker(wake_event.set)
        self._scheduler = InferenceScheduler(self._worker)
        self._cameras = CameraManager(site, base_directory, self._scheduler, wake_event.set)

        has_live_cameras = any(pipeline.feed.is_live for pipeline in self._cameras.pipelines.values())
        self._state_store = StateStore(site, watched_path, has_live_cameras)
        cleanup.callback(self._state_store.close)
        self._state = SiteState(
            site, self._state_store.restored_state, lambda event: self._output_manager.enqueue_event(event)
        )
        self.latest = SnapshotProvider(self._state.create_snapshot())
        """A callable that returns the site's latest snapshot, and may be called from any thread."""

        self._output_manager = OutputManager(base_directory, self.latest)
        commit_outputs = self._output_manager.prepare_settings(site)
        commit_outputs()
        self._output_manager.outputs.append(LogOutput())
        self._output_manager.state_writers = self._state_store.writers
        self._cameras.reference_views = self._state_store.reference_views
        self._publisher = WriteAheadPublisher(self.latest, self._state_store.alarm_file)
        self._state_store.set_providers(
            lambda: self._publisher.pending_snapshot, lambda: self.outputs, lambda: self._cameras.reference_views
        )

        self._loop = SiteLoop(
            self._state, self.latest, self._publisher, self._cameras, self._scheduler, self._output_manager, wake_event
        )
        for renames in self._state.pending_renames:
            self._loop.enqueue_renames(renames)
        self._site_file = None
        if watched_path and watched_path.is_file():  # A pipe cannot be read a second time.
            self._site_file = SiteFile(watched_path, self._apply_site, self._report_site_file_error)
        self.listeners = HttpServerManager(self.latest, self, base_directory)
        cleanup.callback(self.listeners.close)
        self.listeners.apply_settings(site.outputs)

    @property
    def outputs(self) -> list[Output]:
        """The running outputs. A program may append its own before it calls `run`."""
        return self._output_manager.outputs

    @property
    def editable(self) -> bool:
        """Whether the site has a file that `edit` can save changes to."""
        return self._site_file is not None

    def get_camera_models(self) -> dict[str, ModelIdentity]:
        """Return the model that counts each camera. Any thread may call this while the site runs."""
        return {name: pipeline.counter.model_identity for name, pipeline in self._cameras.pipelines.items()}

    def apply_overrides(self, site: SiteConfig) -> SiteConfig:
        """Return the saved `site` as it would run, with the command-line options applied."""
        return self._override(site)

    def warm_up(self) -> None:
        """Start the capture processes so that they initialize while the model loads. Call `run` afterwards."""
        for pipeline in self._cameras.pipelines.values():
            pipeline.feed.warm_up()

    def print_to_stdout(self, json_lines: bool) -> None:
        """Add an output that prints each record as JSON if `json_lines` is true, or otherwise a status line."""

        def handle_closed_pipe() -> None:
            self.is_stdout_closed = True
            self.stop()

        if json_lines:
            self.outputs.append(JsonStdoutOutput(handle_closed_pipe))
        else:
            self.outputs.append(StatusLineOutput(self.latest, handle_closed_pipe))

    def write_video(self, path: Path) -> None:
        """Add an output that writes the heat map video to `path`, with a numbered file for each of several cameras."""
        from runtime.outputs.video import VideoFileOutput, get_video_paths

        paths = get_video_paths(path, self._cameras.pipelines)
        self._video_paths += paths.values()
        check_paths(self._state.site, self._site_path, self._video_paths)
        for name, pipeline in self._cameras.pipelines.items():
            feed = pipeline.feed
            self.outputs.append(VideoFileOutput(paths[name], name, self.latest, feed.is_live, feed.fps))

    def show_windows(self) -> None:
        """Show each camera's heat map in a window during `run`, and stop the site when the user quits."""
        from runtime.outputs.video import PreviewWindows

        windows = PreviewWindows(self.latest)
        self._cleanup.callback(windows.close)

        def update_windows() -> None:
            if not windows.update_windows():
                self.stop()

        self._iteration_callbacks.append(update_windows)

    def run(
        self, counter: "Counter", max_frames: int | None = None, on_record: Callable[[Record], None] | None = None
    ) -> bool:
        """Count until every source has ended or delivered `max_frames` frames, or until `stop` is called.

        Args:
            counter: The counter for cameras that have no model of their own. It is used from the inference thread.
            max_frames: The maximum number of frames to count for each camera, or None for no limit.
            on_record: Called in the current thread with every record.

        Returns:
            Whether every recording was counted completely and no output lost data.
        """
        self._publisher.record_callbacks += [self._output_manager.enqueue_record, self.listeners.add_record]
        if on_record:
            self._publisher.record_callbacks.append(on_record)
        watchdog = SystemdWatchdog(self.latest)
        with self._cleanup:
            self._start_components(counter, max_frames)
            while not self._cameras.is_done and not self._stop_time_s:
                self._loop.run_iteration()
                if not self._loop.is_broken:
                    watchdog.send_heartbeat()
                for callback in self._iteration_callbacks:
                    callback()
            self._publisher.flush()
        are_inputs_complete = self._report_input_failures()
        are_outputs_complete = self._output_manager.report_losses(self._state_store.persists_events)
        return are_inputs_complete and are_outputs_complete

    def stop(self) -> None:
        """Make `run` flush the outputs and return. This is safe in a signal handler and from any thread."""
        self._stop_time_s = self._stop_time_s or time.monotonic()

    def edit(self, change: Callable[[SiteConfig], SiteChanges], origin: str = _PROGRAM_ORIGIN) -> None:
        """Save the changes that `change` returns for the saved site, and wait until they have taken effect.

        Call this and the other actions from another thread while the site runs. The audit trail records each with
        its `origin`, such as "page (192.0.2.5)".
        """
        if not self._site_file:
            raise UserError("there is no site file to save to", "start with --config")

        def collect_changes(saved_site: SiteConfig) -> SiteChanges:
            changes = change(saved_site)
            _edit_origin.set(origin)
            _edit_renames.set(extract_renames(saved_site, changes))
            return changes

        copy_context().run(self._site_file.edit_site, collect_changes)

    def accept_view(self, camera: str, origin: str = _PROGRAM_ORIGIN) -> None:
        """Make the current view of `camera` its reference view."""

        def reset_reference_view() -> None:
            self._state.site.require_camera(camera)
            self._cameras.pipelines[camera].accept_view()
            self._state.reset_camera(camera)
            logger.info("%s: the current view is accepted", camera)
            self._state.record_action("view accepted", f"the view of {camera} was accepted", origin, place=camera)

        self._loop.call_in_loop(reset_reference_view)

    def acknowledge_alarm(self, name: str, origin: str = _PROGRAM_ORIGIN) -> None:
        """Acknowledge the alarm `name` until it is no longer raised. Raise `UserError` if it is not raised."""
        self._loop.call_in_loop(lambda: self._state.acknowledge_alarm(name, origin))

    def set_occupancy_count(self, place: str, count: int, origin: str = _PROGRAM_ORIGIN) -> None:
        """Restart the occupancy `place` with `count` people inside, which discards its missed time."""
        self._loop.call_in_loop(lambda: self._state.set_occupancy_count(place, count, origin))

    def record_action(self, state: str, description: str, origin: str = _PROGRAM_ORIGIN) -> None:
        """Add an event with `state` to the audit trail. `description` must not contain a secret."""
        self._loop.call_in_loop(lambda: self._state.record_action(state, description, origin))

    def _start_components(self, counter: "Counter", max_frames: int | None) -> None:
        """Start each component and register its shutdown, which runs in the reverse order."""
        self._counter_pool = CounterPool(self._state.site, get_base_directory(self._site_path), counter)
        self._worker.start()
        self._cleanup.callback(self._stop_inference)
        counters = self._counter_pool.load_camera_counters(self._state.site)
        self._state.audited_settings = self._state_store.restored_settings
        self._state.audit_settings(self._initial_settings, _STOPPED_ORIGIN)
        self._output_manager.start()
        self._cleanup.callback(self._flush_outputs)
        self._cleanup.callback(self._cameras.close)
        self._cameras.start(counters, max_frames)
        self.latest.heartbeat_s = time.monotonic()
        self._loop.run_periodic_tasks()
        self._cleanup.callback(setattr, self._loop, "has_ended", True)
        self.listeners.start()
        if self._site_file:
            threading.Thread(target=self._poll_files, args=(self._site_file,), name="site file", daemon=True).start()

    def _poll_files(self, site_file: SiteFile) -> None:
        """Poll `site_file` for changes and the state directory for accept-view requests, until the site stops."""
        while not self._loop.has_ended:
            try:
                site_file.poll_changes()
                if camera := self._state_store.pop_accept_view_request():
                    self.accept_view(camera, _COMMAND_LINE_ORIGIN)
            except UserError as error:
                logger.warning("%s", error)
            time.sleep(_SITE_FILE_POLL_INTERVAL_S)

    def _apply_site(self, saved_site: SiteConfig) -> None:
        """Switch the running site to `saved_site`.

        Every step that is slow or can fail runs first, in the calling thread. The site's thread then only commits.
        """
        site, edit_renames = self._override(saved_site), _edit_renames.get()
        settings, origin = build_settings_tree(saved_site), _edit_origin.get()
        check_paths(site, self._site_path, self._video_paths)
        try:
            counters = self._counter_pool.load_camera_counters(site)
            commit_cameras = self._cameras.prepare_settings(site, counters)
            commit_outputs = self._output_manager.prepare_settings(site)
            with self._state_store.relocate_state(site):
                self.listeners.apply_settings(site.outputs)

            def commit_site() -> None:
                commit_cameras()
                # Both an output that this change removes and one that it adds receive its audit events.
                events = self._state.audit_settings(settings, origin)
                old_output_names = {output.name for output in self.outputs}
                commit_outputs()
                for output, event in product(self.outputs, events):
                    if output.name not in old_output_names:
                        output.enqueue_event(event)
                if renames := self._state.apply_settings(site, edit_renames):
                    self._loop.enqueue_renames(renames)

            self._loop.call_in_loop(commit_site)
        finally:
            counters_in_use = [pipeline.counter for pipeline in self._cameras.pipelines.values()]
            for close_counter in self._counter_pool.release_unused(counters_in_use):
                self._worker.submit_task(close_counter)

    def _report_site_file_error(self, error_message: str | None) -> None:
        self._loop.call_in_loop(lambda: self._state.set_site_file_error(error_message))

    def _stop_inference(self) -> None:
        for close_counter in self._counter_pool.release_unused():
            self._worker.submit_task(close_counter)
        self._worker.close(_INFERENCE_SHUTDOWN_TIMEOUT_S)

    def _flush_outputs(self) -> None:
        """Stop the outputs and then the state writers, which save the events that the outputs could not deliver.

        The flush has a timeout only after `stop` has been called.
        """
        start_s = time.monotonic()

        def is_timed_out(grace_s: float = 0) -> bool:
            if self._stop_time_s is None:
                return False
            deadline_s = max(self._stop_time_s + _FLUSH_TIMEOUT_AFTER_STOP_S, start_s + _MIN_FLUSH_TIMEOUT_S)
            return time.monotonic() > deadline_s + grace_s

        stop_writers(self.outputs, is_timed_out)
        stop_writers(self._state_store.writers, lambda: is_timed_out(_STATE_FLUSH_GRACE_S))
        for writer in self._output_manager.writers:
            for message in writer.quarantine_messages:
                logger.warning("%s: %s", writer.name, message)

    def _report_input_failures(self) -> bool:
        """Log each source that failed, and return whether all were read completely. Raise if every source failed."""
        pipelines = self._cameras.pipelines
        failures = {name: pipeline.failure for name, pipeline in pipelines.items() if pipeline.failure}
        if len(failures) == len(pipelines):
            raise next(iter(failures.values()))
        for name, failure in failures.items():
            logger.warning("%s was not counted to its end: %s", name, format_error(failure))
        return not failures and not any(pipeline.feed.has_read_errors for pipeline in pipelines.values())

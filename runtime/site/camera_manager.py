"""The lifecycle of a site's camera pipelines and their drivers."""

import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import cv2

from runtime.common.allocator import share_heap_between_threads
from runtime.common.errors import UserError
from runtime.config.site import SiteConfig
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.camera_threads import CameraThreadPool
from runtime.pipeline.cross_check import CrossChecker
from runtime.pipeline.live_driver import LiveCameraDriver
from runtime.pipeline.observation import Observation
from runtime.pipeline.recording_driver import RecordingDriver
from runtime.pipeline.scheduler import InferenceScheduler

if TYPE_CHECKING:
    from runtime.counting.counter import Counter


class CameraManager:
    """Starts, reconfigures and stops the camera pipelines so that they match the current `SiteConfig`."""

    def __init__(
        self, site: SiteConfig, base_directory: Path, scheduler: InferenceScheduler, notify: Callable[[], None]
    ) -> None:
        share_heap_between_threads()  # This has no effect on the threads that already exist.
        self._base_directory = base_directory
        self._scheduler = scheduler
        self._notify = notify
        self.pipelines = {
            name: CameraPipeline(name, settings, base_directory, notify) for name, settings in site.cameras.items()
        }
        self.reference_views: Mapping[str, str] = {}
        """The serialized views by view key. The mapping is replaced and never mutated, so any thread may read it."""
        self.thread_pool = CameraThreadPool()
        self._live_drivers: dict[str, LiveCameraDriver] = {}
        self._closing_threads: list[threading.Thread] = []

    @property
    def is_done(self) -> bool:
        """Whether every source has ended or reached the frame limit.

        With a frame limit, cameras that are down are not waited for once another camera has finished.
        """
        if not self._max_frames:
            return all(driver.is_done for driver in self._live_drivers.values()) and self._recording_driver.is_done
        unfinished = [driver for driver in self._live_drivers.values() if not driver.is_done]
        has_finished_camera = len(unfinished) < len(self.pipelines)
        can_skip_unfinished = has_finished_camera and all(driver.is_down for driver in unfinished)
        return self._recording_driver.is_done and (not unfinished or can_skip_unfinished)

    def start(self, counters: "Mapping[str, Counter]", max_frames: int | None) -> None:
        """Start every pipeline with its counter from `counters`, limiting each to `max_frames` frames."""
        # The cameras already run in parallel, and OpenCV's own threads busy-wait after each of their small tasks.
        self._opencv_thread_count = cv2.getNumThreads()
        cv2.setNumThreads(1)
        self._max_frames = max_frames
        self._cross_checker = CrossChecker()
        recordings = [pipeline for pipeline in self.pipelines.values() if pipeline.is_recording]
        self._recording_driver = RecordingDriver(recordings, self._scheduler, max_frames)
        for pipeline in self.pipelines.values():
            self._start_pipeline(pipeline, counters[pipeline.name])

    def prepare_settings(self, site: SiteConfig, counters: "Mapping[str, Counter]") -> Callable[[], None]:
        """Create pipelines for the cameras of `site` whose source is new, and return a function that commits them.

        Invalid settings raise `UserError` here, before anything changes. Call the function in the site's thread,
        after `flush_observations`.
        """
        new_pipelines = {
            name: CameraPipeline(name, settings, self._base_directory, self._notify)
            for name, settings in site.cameras.items()
            if name not in self.pipelines or not self.pipelines[name].can_apply_settings(settings)
        }
        for name, pipeline in new_pipelines.items():
            if pipeline.is_recording:
                raise UserError(
                    f"the recording {name!r} cannot be added to a running site", "restart the site, or set loop: true"
                )

        def commit_settings() -> None:
            self.collect_reference_views(force=True)
            for name, pipeline in self.pipelines.items():
                if name in new_pipelines or name not in site.cameras:
                    self._stop_pipeline(pipeline)
                else:
                    pipeline.apply_settings(site.cameras[name], counters[name])
            for name, pipeline in new_pipelines.items():
                self._start_pipeline(pipeline, counters[name])
            self.pipelines = {name: new_pipelines.get(name) or self.pipelines[name] for name in site.cameras}

        return commit_settings

    def poll_observations(
        self, is_stalled: Callable[[], bool], is_congested: Callable[[], bool], includes_idle: bool
    ) -> Iterator[Observation]:
        """Yield the observations that the drivers have ready, and let the drivers enqueue their next jobs.

        Args:
            is_stalled: Returns whether counting has stalled.
            is_congested: Returns whether an output has a backlog.
            includes_idle: Whether to poll the cameras without a new frame or result too, which detects stale ones.
        """
        drivers = self._live_drivers.values()
        has_live_cameras = any(driver.pipeline.feed.is_live and not driver.is_done for driver in drivers)
        for driver in drivers:
            if includes_idle or driver.pipeline.needs_polling:
                yield from driver.poll_observations(is_stalled(), is_congested, has_live_cameras)
        if not self._recording_driver.is_done:
            yield from self._recording_driver.poll_observations(is_congested, has_live_cameras)

    def flush_observations(self, is_stalled: Callable[[], bool]) -> Iterator[Observation]:
        """Wait for the flow measurements that have started, and yield their observations.

        They have the zones and lines of the current settings, so they must reach the state before the settings change.
        """
        self.thread_pool.wait_for_tasks()
        yield from self._recording_driver.drain_observations()
        yield from self.poll_observations(is_stalled, lambda: False, includes_idle=False)

    def get_progress(self) -> float | None:
        """Return the mean processed fraction of the recordings, or None if the length of any source is unknown."""
        fractions = [
            1.0 if pipeline.has_ended else pipeline.feed.get_progress() for pipeline in self.pipelines.values()
        ]
        known_fractions = [fraction for fraction in fractions if fraction is not None]
        return sum(known_fractions) / len(fractions) if len(known_fractions) == len(fractions) else None

    def collect_reference_views(self, force: bool = False) -> None:
        """Update `reference_views` from the live cameras whose view needs saving, or from all of them if `force`."""
        checkers = [pipeline.frame_checker for pipeline in self.pipelines.values() if pipeline.source.is_live]
        updated_views = {
            checker.view_key: view
            for checker in checkers
            if (force or checker.needs_saving) and (view := checker.export_view())
        }
        if updated_views:
            keys_in_use = [checker.view_key for checker in checkers]
            retained_views = {key: self.reference_views[key] for key in keys_in_use if key in self.reference_views}
            self.reference_views = retained_views | updated_views

    def close(self) -> None:
        self._cross_checker.close()
        self.collect_reference_views(force=True)
        for pipeline in self.pipelines.values():
            self._close_in_background(pipeline)
        for thread in self._closing_threads:
            thread.join()
        self.thread_pool.close()
        cv2.setNumThreads(self._opencv_thread_count)

    def _start_pipeline(self, pipeline: CameraPipeline, counter: "Counter") -> None:
        saved_view = self.reference_views.get(pipeline.frame_checker.view_key)
        pipeline.start(counter, saved_view, self._cross_checker, self.thread_pool.acquire_thread())
        if not pipeline.is_recording:
            self._live_drivers[pipeline.name] = LiveCameraDriver(pipeline, self._scheduler, self._max_frames)

    def _stop_pipeline(self, pipeline: CameraPipeline) -> None:
        self._scheduler.cancel_jobs(pipeline)
        self._cross_checker.remove_camera(pipeline)
        self._recording_driver.remove_pipeline(pipeline)
        self._live_drivers.pop(pipeline.name, None)
        self.thread_pool.release_thread(pipeline.thread)
        self._close_in_background(pipeline)

    def _close_in_background(self, pipeline: CameraPipeline) -> None:
        """Close `pipeline` in a new thread, because disconnecting from a camera can take seconds."""
        thread = threading.Thread(target=pipeline.close, name=f"close {pipeline.name}", daemon=True)
        thread.start()
        self._closing_threads = [*filter(threading.Thread.is_alive, self._closing_threads), thread]

"""The processing of one camera, which starts, is reconfigured, fails and closes independently of the others."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.common.images import is_image
from runtime.common.quality_flags import deduplicate_flags
from runtime.common.types import Size
from runtime.config.cameras import CameraConfig
from runtime.config.value_parsers import ensure_time_zone
from runtime.config.variables import resolve_source
from runtime.counting.incremental import Recount
from runtime.flow.meter import FlowUpdate
from runtime.pipeline.camera_flow import CameraFlowMeter
from runtime.pipeline.camera_threads import CameraThread
from runtime.pipeline.cross_check import CrossChecker, RecordingCrossChecker
from runtime.pipeline.decode_size import LaggedDecodeSize
from runtime.pipeline.frame_checker import CheckedFrame, FrameChecker
from runtime.pipeline.frame_reader import FrameReader
from runtime.pipeline.observation import Observation, Timestamp
from runtime.pipeline.zones import ZoneWeights
from runtime.sources import open_feed
from runtime.sources.address import Source

if TYPE_CHECKING:
    from runtime.counting.counter import Counter
    from runtime.counting.predictor import Result

logger = logging.getLogger(__name__)


def is_recording(source: Source, loop: bool) -> bool:
    """Return whether `source` is a video file that plays once, so that its frames have their own timestamps."""
    return source.kind == "file" and not loop and not is_image(Path(source.target))


class CameraPipeline:
    """Reads and checks one camera's frames, and converts their inference outcomes to observations.

    It is used from the site's thread, except for `observe_outcome`, which may run in `thread`. Frames must reach that
    method in capture order, and `apply_settings` must not be called while it runs.

    Args:
        name: The camera's name.
        settings: The camera's section of the site file.
        base_directory: The directory against which a relative source path is resolved.
        notify: Called from a background thread when a frame or an observation is available.
    """

    def __init__(self, name: str, settings: CameraConfig, base_directory: Path, notify: Callable[[], None]) -> None:
        self.name = name
        self.settings = settings
        self.source = resolve_source(settings.source, base_directory)
        self._notify = notify
        self.needs_polling = True
        """Whether a frame, an outcome or an observation has arrived. The driver clears it when it polls."""
        self.frame_reader = FrameReader(self.wake_driver)
        self.feed = open_feed(self.source, settings.get_feed_options(), self.frame_reader.signal_frame)
        self.is_recording = is_recording(self.source, settings.loop)
        if settings.started and not self.is_recording:
            raise UserError(
                f"'started' is set, but {self.source.label} has no timestamps of its own",
                "use 'started' only for a video that does not loop",
            )
        self.started_unix_s = ensure_time_zone(settings.started).timestamp() if settings.started else None
        self.frame_checker = FrameChecker(self.source, settings, self.is_recording or settings.loop)
        self.failure: Exception | None = None
        """The error that ended a source that is not live."""
        self._zone_weights: ZoneWeights | None = None
        self._cross_checker: CrossChecker | None = None
        self._flow_meter: CameraFlowMeter | None = None
        self._recount = Recount()
        self.lagged_decode_size = LaggedDecodeSize() if self.is_recording else None
        self._read_error_message: str | None = None
        self._has_logged_traceback = False

    @property
    def has_ended(self) -> bool:
        return self.feed.is_finished or self.failure is not None

    @property
    def is_cross_checking(self) -> bool:
        """Whether this camera's checker is running a cross-check."""
        return self._cross_checker is not None and self._cross_checker.is_checking

    @property
    def recount(self) -> Recount | None:
        """The state for incremental counting, or None if every frame is counted in full."""
        return self._recount if self.settings.skip_unchanged and self._is_continuous else None

    @property
    def _is_continuous(self) -> bool:
        """Whether consecutive frames show the same scene, which is not true of a directory of images."""
        return self.feed.is_live or self.is_recording

    def start(
        self, counter: "Counter", saved_view: str | None, cross_checker: CrossChecker, thread: CameraThread
    ) -> None:
        """Restore the reference view from `saved_view`, and start reading frames for `counter` in `thread`.

        Live cameras share `cross_checker`, and a recording has its own.
        """
        self._cross_checker = RecordingCrossChecker() if self.is_recording else cross_checker
        self.frame_checker.apply_settings(self.settings, saved_view)
        self.counter = counter
        self.size_selector = counter.sizer(self.settings.size)
        self.thread = thread
        self.frame_reader.start(self.feed, self.frame_checker, thread)
        self.feed.start(self._select_decode_size_wh)

    def wake_driver(self) -> None:
        """Make the site's thread poll this camera's driver. Any thread may call this."""
        self.needs_polling = True
        self._notify()

    def can_apply_settings(self, settings: CameraConfig) -> bool:
        """Return whether `settings` can be applied without reopening the source."""
        return (
            settings.source == self.settings.source
            and settings.get_feed_options() == self.settings.get_feed_options()
            and settings.started == self.settings.started
        )

    def apply_settings(self, settings: CameraConfig, counter: "Counter") -> None:
        """Switch to `settings` and `counter`, resetting only the state that depends on a changed value."""
        has_inference_changed = counter is not self.counter or settings.size != self.settings.size
        have_masks_changed = settings.ignore != self.settings.ignore
        if self._cross_checker and (has_inference_changed or have_masks_changed or not settings.second_opinion):
            self._cross_checker.remove_camera(self)
        if has_inference_changed:
            self.counter = counter
            self.size_selector = counter.sizer(settings.size)
            if self.lagged_decode_size:
                self.lagged_decode_size.clear_requests()
        if have_masks_changed or settings.fixed != self.settings.fixed:
            self.frame_checker.apply_settings(settings, self.frame_checker.export_view())
        if settings != self.settings:
            self.settings = settings
            self._zone_weights = None
            if self._flow_meter and settings.needs_tracking:
                self._flow_meter.apply_settings(settings)
            else:
                self._flow_meter = None

    def accept_view(self) -> None:
        """Make the current view the reference view, and discard the cross-check's flags for the previous view."""
        self.frame_checker.accept_view()
        if self._cross_checker:
            self._cross_checker.remove_camera(self)

    def close(self) -> None:
        if self.is_recording and self._cross_checker:
            self._cross_checker.close()
        self.feed.close()

    def read_frame(self) -> CheckedFrame | None:
        """Return the next checked frame, or request it and return None. It must not be counted if it is obscured."""
        if not (checked_frame := self.pop_frame()) and not self.has_ended:
            self.frame_reader.request_frame()
        return checked_frame

    def pop_frame(self) -> CheckedFrame | None:
        """Return the frame that an earlier call of `read_frame` requested, or None if there is none yet."""
        outcome = self.frame_reader.pop_outcome()
        if isinstance(outcome, Exception):
            self._read_error_message = self._handle_error(outcome)
            return None
        if outcome is None or self.has_ended:
            return None
        self._read_error_message = None
        return outcome

    def get_error_message(self) -> str | None:
        """Return the reason why the camera delivers no frames, or None if it is working."""
        return self.feed.get_stale_reason() or (self._read_error_message if self.feed.is_live else None)

    def get_end_reason(self) -> str:
        return format_error(self.failure) if self.failure else "the recording has ended"

    def get_timestamp_at(self, position_s: float) -> Timestamp:
        """Convert the offset `position_s` in this recording to a timestamp on the site's timeline."""
        unix_s = (self.started_unix_s or 0) + position_s
        return Timestamp(unix_s, unix_s, position_s)

    def observe_outcome(self, checked_frame: CheckedFrame, outcome: "Result | Exception") -> Observation:
        """Return the observation for the inference `outcome` of `checked_frame`, which is stale after an error."""
        try:
            if isinstance(outcome, Exception):
                raise outcome
            return self._observe_result(checked_frame, outcome)
        except Exception as error:
            return Observation(self.name, self._get_frame_timestamp(checked_frame), reason=self._handle_error(error))

    def apply_cross_check(self, observation: Observation) -> Observation:
        """Submit the frame of `observation` to the cross-check if it is enabled, and add the camera's current flags."""
        result, checked_frame = observation.result, observation.captured_frame
        if not (result and checked_frame and self._cross_checker):
            return observation
        # With `large`, the cross-check would run the same model.
        if not (self.settings.second_opinion and self._is_continuous) or self.counter.info.preset == "large":
            return observation
        unmasked_weights = self._get_zone_weights(result).unmasked_weights if self.settings.ignore else None
        flags = self._cross_checker.submit_frame(
            self, checked_frame.frame, result, observation.timestamp.clock_s, unmasked_weights
        )
        if not flags:
            return observation
        return replace(observation, quality_flags=deduplicate_flags((*observation.quality_flags, *flags)))

    def observe_obscured(self, checked_frame: CheckedFrame) -> Observation:
        """Return the observation for a frame that is not counted because it is obscured."""
        return Observation(
            self.name,
            self._get_frame_timestamp(checked_frame),
            captured_frame=checked_frame,
            reason=checked_frame.obscured_reason,
            has_new_view=checked_frame.has_new_view,
        )

    def observe_stale(self, reason: str, position_s: float | None = None) -> Observation:
        """Return an observation without a frame, at `position_s` in a recording or else at the current time."""
        timestamp = Timestamp.now() if position_s is None else self.get_timestamp_at(position_s)
        return Observation(self.name, timestamp, reason=reason)

    def _select_decode_size_wh(self, source_wh: Size) -> Size:
        if self.lagged_decode_size:
            return self.lagged_decode_size.select_next_size_wh(source_wh, self.size_selector)
        return self.size_selector.get_decode_size_wh(source_wh)

    def _get_frame_timestamp(self, checked_frame: CheckedFrame) -> Timestamp:
        if self.is_recording:
            return self.get_timestamp_at(checked_frame.time_s)
        return Timestamp(checked_frame.arrival_time_s, time.time())

    def _observe_result(self, checked_frame: CheckedFrame, result: "Result") -> Observation:
        zone_counts = {}
        zone_weights = None
        unzoned_count = result.count
        if self.settings.zones or self.settings.ignore or self.settings.flow:
            zone_weights = self._get_zone_weights(result)
            _, unzoned_count, *counts = zone_weights.compute_counts(result.density)
            zone_counts = dict(zip(self.settings.zones, counts, strict=True))
            if self.settings.ignore:
                result = zone_weights.apply_masks(result)
        if checked_frame.fault_reason:  # The count is only a lower bound, which the calibration does not cover.
            result = replace(result, interval_calibration=None)
        return Observation(
            self.name,
            self._get_frame_timestamp(checked_frame),
            captured_frame=checked_frame,
            reason=checked_frame.fault_reason,
            result=result,
            zone_counts=zone_counts,
            unzoned_count=unzoned_count,
            quality_flags=deduplicate_flags((*checked_frame.quality_flags, *result.quality_flags)),
            has_new_view=checked_frame.has_new_view,
            flow=self._measure_flow(checked_frame, result, zone_weights) if self.settings.needs_tracking else None,
        )

    def _get_zone_weights(self, result: "Result") -> ZoneWeights:
        """Return the zone weights for the density map of `result`, recomputing them if its geometry has changed."""
        map_geometry = (result.density.shape, result.extent_wh)
        weights = self._zone_weights
        if weights is None or weights.map_geometry != map_geometry:
            self._zone_weights = weights = ZoneWeights(self.settings, *map_geometry)
        return weights

    def _measure_flow(self, checked_frame: CheckedFrame, result: "Result", weights: ZoneWeights | None) -> FlowUpdate:
        if self._flow_meter is None:
            fps = self.settings.max_fps if self.feed.is_live else self.feed.fps
            self._flow_meter = CameraFlowMeter(self.name, self.settings, fps)
        return self._flow_meter.measure_flow(checked_frame, result, weights)

    def _handle_error(self, error: Exception) -> str:
        """Return the status reason for `error`, which ends the source unless it is live.

        The traceback of an unexpected exception type is logged once for each camera.
        """
        if not self.feed.is_live:
            self.failure = self.failure or error
        if not isinstance(error, UserError | OSError) and not self._has_logged_traceback:
            self._has_logged_traceback = True
            logger.error("%s failed; please report this", self.name, exc_info=error)
        return f"counting failed: {format_error(error) or type(error).__name__}"

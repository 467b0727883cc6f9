"""The adapter between a camera's settings and frames and its `FlowMeter`."""

from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from runtime.common.quality_flags import QualityFlag
from runtime.config.cameras import CameraConfig
from runtime.config.geometry import FULL_FRAME_POLYGON, Vertices
from runtime.config.site import format_place
from runtime.flow.cadence import MIN_FLOW_FPS
from runtime.flow.meter import (
    FRAME_RATE_LIMITED_BY_LOAD,
    FRAME_RATE_LIMITED_BY_SETTINGS,
    FRAME_RATE_TOO_LOW,
    FlowMeter,
    FlowUpdate,
)
from runtime.flow.zones import ZoneDefinition
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.zones import ZoneWeights

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

_RECENT_FRAME_COUNT = 10


class CameraFlowMeter:
    """Measures one camera's flow, and resets tracking when the camera reconnects or the recording ends.

    In each `FlowUpdate`, crossings are keyed by line name and zone measures by place name.
    """

    def __init__(self, name: str, settings: CameraConfig, fps: float | None) -> None:
        self._camera_name = name
        self._connection_index = 0
        self._recent_frames: deque[tuple[int, float]] = deque(maxlen=_RECENT_FRAME_COUNT)
        """The sequence number and time of each recently counted frame."""
        self._meter = FlowMeter({}, fps=fps)
        self.apply_settings(settings)

    def apply_settings(self, settings: CameraConfig) -> None:
        self._is_looping = settings.loop
        max_fps = min(settings.max_fps or MIN_FLOW_FPS, 1 / settings.every_s if settings.every_s else MIN_FLOW_FPS)
        self._is_limited_by_settings = max_fps < MIN_FLOW_FPS
        ground = settings.ground.create_plane() if settings.ground else None
        polygons: dict[str, Vertices] = {self._camera_name: FULL_FRAME_POLYGON}
        polygons |= {format_place(self._camera_name, name): zone.polygon for name, zone in settings.zones.items()}
        zones = {
            place: ZoneDefinition(polygon, ground, settings.usual_direction_deg) for place, polygon in polygons.items()
        }
        lines = {name: line.points for name, line in settings.lines.items()}
        self._meter.apply_settings(lines, zones if settings.flow else {})

    def measure_flow(self, checked_frame: CheckedFrame, result: "Result", weights: ZoneWeights | None) -> FlowUpdate:
        """Return the flow of `checked_frame`, including crossings that a reconnection or the last frame completes."""
        has_reconnected = checked_frame.connection_index != self._connection_index
        self._connection_index = checked_frame.connection_index
        flushed_before = self._meter.reset_tracking() if has_reconnected else FlowUpdate()
        zone_weights = dict(zip(self._meter.zones, weights.region_weights if weights else (), strict=False))
        update = self._meter.process_frame(
            checked_frame.frame, result.density, result.extent_wh, checked_frame.time_s, zone_weights, result.stride
        )
        flushed_after = self._meter.reset_tracking() if checked_frame.is_last else FlowUpdate()
        has_outage = has_reconnected and not self._is_looping
        is_incomplete = update.is_incomplete or bool(checked_frame.fault_reason) or has_outage
        update = update.merge_crossings(flushed_before).merge_crossings(flushed_after)
        if has_reconnected:
            self._recent_frames.clear()
        self._recent_frames.append((checked_frame.sequence_number, checked_frame.time_s))
        quality_flag = self._diagnose_low_rate() if update.is_frame_rate_too_low else update.quality_flag
        return replace(update, is_incomplete=is_incomplete, quality_flag=quality_flag)

    def _diagnose_low_rate(self) -> QualityFlag:
        """Return the `frame_rate_too_low` flag whose remedy fits what limits the rate."""
        if self._is_limited_by_settings:
            return FRAME_RATE_LIMITED_BY_SETTINGS
        (first_number, first_time_s), (last_number, last_time_s) = self._recent_frames[0], self._recent_frames[-1]
        required_count = MIN_FLOW_FPS * (last_time_s - first_time_s)
        is_dropping_frames = len(self._recent_frames) - 1 < required_count <= last_number - first_number
        return FRAME_RATE_LIMITED_BY_LOAD if is_dropping_frames else FRAME_RATE_TOO_LOW

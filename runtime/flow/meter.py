"""Flow measurement for one camera, from frames and density maps to line crossings and zone measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from runtime.common.quality_flags import QualityFlag
from runtime.common.types import Array, Frame
from runtime.flow.cadence import MAX_FRAME_INTERVAL_S as MAX_FRAME_INTERVAL_S
from runtime.flow.cadence import MIN_FLOW_FPS, FrameAction, FrameCadence
from runtime.flow.crossings import CrossingCounter
from runtime.flow.frame_features import FrameFeatures
from runtime.flow.points import CELL_SIZE_PX, NormalizedPoints
from runtime.flow.sliding_window import SlidingWindow
from runtime.flow.tracking import HeadTracker, TrackMotion
from runtime.flow.zones import ZoneDefinition, ZoneFlow, ZoneMeter

_RATE_REQUIREMENT = f"flow needs {MIN_FLOW_FPS} counted frames a second or more"
FRAME_RATE_TOO_LOW = QualityFlag(
    "frame_rate_too_low", f"{_RATE_REQUIREMENT}, but the source has fewer distinct frames; raise its frame rate"
)
FRAME_RATE_LIMITED_BY_SETTINGS = QualityFlag(
    "frame_rate_too_low", f"{_RATE_REQUIREMENT}, but the camera's settings allow fewer; raise max_fps or lower every_s"
)
FRAME_RATE_LIMITED_BY_LOAD = QualityFlag(
    "frame_rate_too_low",
    f"{_RATE_REQUIREMENT}, but this machine cannot keep up; lower the size of this camera or of the others",
)
MOTION_TOO_FAST = QualityFlag(
    "motion_too_fast",
    "people move too far between counted frames, so some crossings are missed; count more frames a second",
)

# Tracking is considered to be failing when too many of the recent heads were matched with no track.
_TRACK_LOSS_WINDOW_S = 20
_MIN_TRACK_LOSS_SAMPLE_SIZE = 60
_MAX_UNMATCHED_HEAD_FRACTION = 0.22


@dataclass(frozen=True)
class FlowUpdate:
    """The crossings and zone measures that one frame contributes."""

    crossings: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The numbers of people who crossed inward and outward, by line name."""
    duration_s: float = 0
    """The time during which `crossings` were counted."""
    is_incomplete: bool = False
    """Whether other people may have crossed without being counted."""
    zones: Mapping[str, ZoneFlow] = field(default_factory=dict)
    quality_flag: QualityFlag | None = None

    @property
    def is_frame_rate_too_low(self) -> bool:
        return self.quality_flag is not None and self.quality_flag.code == FRAME_RATE_TOO_LOW.code

    def merge_crossings(self, other: "FlowUpdate") -> "FlowUpdate":
        """Return a copy of this update with the crossings of `other` added."""
        crossings = dict(self.crossings)
        for name, (other_inward, other_outward) in other.crossings.items():
            inward, outward = crossings.get(name, (0, 0))
            crossings[name] = inward + other_inward, outward + other_outward
        return replace(self, crossings=crossings)


class FlowMeter:
    """Measures the `lines` and `zones` of one camera from its frames, which must arrive in chronological order.

    `fps` is the frame rate, if it is known in advance.
    """

    def __init__(
        self,
        lines: Mapping[str, NormalizedPoints],
        zones: Mapping[str, ZoneDefinition] | None = None,
        fps: float | None = None,
    ) -> None:
        self.lines: dict[str, CrossingCounter] = {}
        self.zones: dict[str, ZoneMeter] = {}
        self.apply_settings(lines, zones or {})
        self._tracker: HeadTracker | None = None
        self._cadence = FrameCadence(fps)
        self._head_counts = SlidingWindow(_TRACK_LOSS_WINDOW_S, 2)
        self._previous_update = FlowUpdate()

    def apply_settings(self, lines: Mapping[str, NormalizedPoints], zones: Mapping[str, ZoneDefinition]) -> None:
        """Replace the measured `lines` and `zones`, preserving the state of those that are unchanged."""
        unchanged_lines = {name: line for name, line in self.lines.items() if line.path == lines.get(name)}
        unchanged_zones = {name: zone for name, zone in self.zones.items() if zone.definition == zones.get(name)}
        self.lines = {name: unchanged_lines.get(name) or CrossingCounter(path) for name, path in lines.items()}
        self.zones = {name: unchanged_zones.get(name) or ZoneMeter(definition) for name, definition in zones.items()}

    def process_frame(
        self,
        frame: Frame,
        density: Array,
        extent_wh: tuple[float, float],
        time_s: float,
        zone_weights: Mapping[str, Array] | None = None,
        stride: int = CELL_SIZE_PX,
    ) -> FlowUpdate:
        """Track the heads into `frame`, and return the new crossings and the current zone measures.

        Args:
            frame: The BGR frame, at any resolution.
            density: The frame's density map.
            extent_wh: The frame's size in density map cells.
            time_s: The frame's capture time.
            zone_weights: The fraction of each cell that lies in each zone, by zone name.
            stride: The side of a density map cell, in pixels at the inference resolution.
        """
        if self._cadence.is_too_soon(time_s):
            return self._repeat_previous_update()
        features = FrameFeatures(frame, density, extent_wh, stride)
        action = self._cadence.select_action(features, time_s)
        if action is FrameAction.SKIP:
            return self._repeat_previous_update()

        motion = None
        if action is FrameAction.SUSPEND:
            update = replace(self._end_tracks(), quality_flag=FRAME_RATE_TOO_LOW)
        elif action is FrameAction.RESTART:
            update = self._end_tracks()
            self._tracker = HeadTracker(features)
        elif self._tracker:
            motion = self._tracker.update_tracks(features, self._cadence.step_interval_s)
            motion = replace(motion, duration_s=self._cadence.elapsed_s)
            update = self._count_line_crossings(motion)
            self._cadence.record_motion(motion)
        else:
            update = FlowUpdate(is_incomplete=self._previous_update.is_frame_rate_too_low)
            self._tracker = HeadTracker(features)

        zone_flows = {
            name: self.zones[name].measure_flow(density, extent_wh, weights, motion)
            for name, weights in (zone_weights or {}).items()
        }
        self._previous_update = replace(update, zones=zone_flows)
        return self._previous_update

    def reset_tracking(self) -> FlowUpdate:
        """End all tracks at a discontinuity in the video, and return the crossings that were in progress."""
        self._cadence.clear_reference()
        return self._end_tracks()

    def _end_tracks(self) -> FlowUpdate:
        self._tracker = None
        for zone in self.zones.values():
            zone.reset_tracking()
        return FlowUpdate({name: line.flush_crossings() for name, line in self.lines.items()}, is_incomplete=True)

    def _repeat_previous_update(self) -> FlowUpdate:
        """Return the update for a frame that is not tracked, which has the previous measures and quality flag."""
        previous = self._previous_update
        return replace(previous, crossings={}, duration_s=0, is_incomplete=previous.quality_flag is not None)

    def _count_line_crossings(self, motion: TrackMotion) -> FlowUpdate:
        self._head_counts.add_sample(motion.duration_s, motion.head_count, motion.unmatched_head_count)
        head_count, unmatched_count = self._head_counts.sums
        max_unmatched_count = _MAX_UNMATCHED_HEAD_FRACTION * max(head_count, _MIN_TRACK_LOSS_SAMPLE_SIZE)
        is_losing_tracks = bool(unmatched_count > max_unmatched_count)
        return FlowUpdate(
            crossings={name: line.count_crossings(motion) for name, line in self.lines.items()},
            duration_s=motion.duration_s,
            is_incomplete=is_losing_tracks,
            quality_flag=MOTION_TOO_FAST if is_losing_tracks else None,
        )

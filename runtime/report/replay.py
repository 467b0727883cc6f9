"""A dry run of a site of recordings, which collects the readings, events and frames that a report needs."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from runtime.common.interval import Interval
from runtime.common.quality_flags import Uncertainty, deduplicate_flags, get_uncertainty
from runtime.config.site import SiteConfig
from runtime.outputs.interval_aggregation import get_crossing_uncertainty
from runtime.pipeline.observation import PreviewFrame
from runtime.report.aggregation import (
    AGGREGATED_MEASURES,
    DIRECTIONS,
    MISSED_CROSSINGS_REASON,
    RowBatch,
)
from runtime.report.camera_motion import CameraMotionDetector
from runtime.report.report_data import QualityFlagSummary
from runtime.site.runner import Runner
from runtime.state.records import CrossingIncrement, Reading, Record

if TYPE_CHECKING:
    from runtime.counting.counter import Counter

FramesByCamera = Mapping[str, PreviewFrame]

_MAX_ILLUSTRATED_ALARMS = 8
_BASE_COLUMNS = (
    "start_s",
    "count",
    "per_m2",
    "reason_index",
    "uncertainty",
    "crossed_in",
    "crossed_out",
    "uncounted_s",
)


class _PendingReading(NamedTuple):
    unix_s: float
    reading: Reading
    gap_reason: str
    frames: FramesByCamera


class PlaceLog:
    """Stores the readings of one place as compact rows, and retains the frames of its peak.

    Of several readings with the same time, only the last is stored, because a group has one for each of its cameras.
    A line's readings are all stored, because each has its own crossings. The exception is its first time, at which
    nobody can have crossed yet, and at which a group of lines is incomplete until each camera has had a frame.
    """

    def __init__(self, kind: str, flow_keys: Sequence[str]) -> None:
        self.peak_time_s: float | None = None
        self.peak_frames: FramesByCamera = {}
        self.peak_flag_messages: tuple[str, ...] = ()
        self.peak_interval: Interval | None = None
        self._kind = kind
        self._flow_keys = flow_keys
        self._peak_sort_key = (-1.0, False)
        self._values = array("d")  # The rows of _BASE_COLUMNS and flow_keys, in row-major order.
        self._reason_indices = {"": 0}
        self._pending: _PendingReading | None = None

    def add_reading(self, unix_s: float, reading: Reading, gap_reason: str, frames: FramesByCamera) -> None:
        """Add `reading`. `gap_reason` says why its count is missing or uncertain, and is empty otherwise."""
        if self._pending and (unix_s > self._pending.unix_s or (self._kind == "line" and self._values)):
            self._commit_pending_reading()
        self._pending = _PendingReading(unix_s, reading, gap_reason, frames)

    @property
    def is_last_reading_complete(self) -> bool:
        """Whether the last reading has a complete count. It is valid until `to_row_batch` is called."""
        return self._pending is not None and not self._pending.gap_reason

    def to_row_batch(self, end_s: float) -> RowBatch:
        """Return the readings as rows. Each lasts until the next, and the last one until the Unix time `end_s`."""
        self._commit_pending_reading()
        names = (*_BASE_COLUMNS, *self._flow_keys)
        columns = dict(zip(names, np.array(self._values).reshape(-1, len(names)).T, strict=True))
        start_s, reason_index = columns["start_s"], columns["reason_index"]
        crossings = {}
        if self._kind == "line":
            crossings = {direction: columns[f"crossed_{direction}"] for direction in DIRECTIONS}
            # The time that a line missed during one row is reported by the following reading.
            has_missed_time = np.append(columns["uncounted_s"][1:] > 0, False)
            missed_index = self._register_reason(MISSED_CROSSINGS_REASON)
            reason_index = np.where(has_missed_time & (reason_index == 0), missed_index, reason_index)
        return RowBatch(
            start_s=start_s,
            end_s=np.append(start_s[1:], max(end_s, start_s[-1])),
            mean=columns["count"],
            peak=columns["count"],
            peak_per_m2=columns["per_m2"],
            coverage=(reason_index == 0).astype(float),
            uncertainty=columns["uncertainty"],
            reason_index=reason_index,
            reasons=list(self._reason_indices),
            crossings=crossings,
            measures={key: columns[key] for key in AGGREGATED_MEASURES if key in columns},
        )

    def _register_reason(self, reason: str) -> int:
        """Return the index of `reason`, and assign the next index if it is new."""
        return self._reason_indices.setdefault(reason, len(self._reason_indices))

    def _commit_pending_reading(self) -> None:
        if not self._pending:
            return
        unix_s, reading, gap_reason, frames = self._pending
        self._pending = None
        count = np.nan if reading.count is None else reading.count
        flow_values = (reading.flow.get(key) for key in self._flow_keys)
        self._values.extend((unix_s, count, count / (reading.area_m2 or np.nan), self._register_reason(gap_reason)))
        increment = reading.increment or CrossingIncrement()
        crossings = (increment.inward, increment.outward) if reading.flow else (np.nan, np.nan)
        self._values.extend((_get_row_uncertainty(reading), *crossings, increment.missed_s))
        self._values.extend(np.nan if value is None else value for value in flow_values)
        sort_key = (count, not gap_reason)
        if reading.count is not None and sort_key > self._peak_sort_key:
            self._peak_sort_key = sort_key
            self.peak_time_s = unix_s
            self.peak_frames = frames
            self.peak_flag_messages = reading.doubts
            self.peak_interval = reading.interval


class RecordingReplay:
    """Runs a site of recordings without locking it or saving its state, and collects the results.

    The constructor raises `UserError` if a recording is invalid.
    """

    def __init__(self, site: SiteConfig, site_path: Path | None) -> None:
        self.site = site
        self.place_logs: dict[str, PlaceLog] = {}
        self.frame_times_s: dict[str, list[float]] = {camera: [] for camera in site.cameras}
        self.alarm_events: list[dict[str, Any]] = []
        """The alarm events, as history rows."""
        self.alarm_frames: dict[tuple[str, float], FramesByCamera] = {}
        """The frames at which alarms were raised, by place and Unix time."""
        self.last_counted_frames: dict[str, PreviewFrame] = {}
        self.is_complete = True
        self._place_cameras = site.get_place_cameras()
        self._flow_keys = site.get_flow_measures()
        self._runner = Runner(site, site_path, dry_run=True)
        # For each alarm, these are alternately the start and the end of a period in which it could be evaluated,
        # or was outside its active hours.
        self._evaluation_changes_s: dict[str, list[float]] = {name: [] for name in site.alarms}
        self._flag_summaries: dict[tuple[str, str], QualityFlagSummary] = {}
        self._counted_frame_counts: dict[str, int] = defaultdict(int)
        self._camera_gap_reasons = dict.fromkeys(site.cameras, "its recording has not begun")
        # A camera that measures flow is fixed, so the tracking pass does not pay for this check.
        self._motion_detectors = {
            name: CameraMotionDetector() for name, camera in site.cameras.items() if not camera.needs_tracking
        }
        self._current_frames: dict[str, PreviewFrame] = {}

    @property
    def frame_count(self) -> int:
        """The number of processed frames of all cameras."""
        return sum(len(times_s) for times_s in self.frame_times_s.values())

    def process_recordings(self, counter: "Counter", progress_label: str) -> None:
        """Run the site with `counter` until all recordings have ended, and show a progress bar."""
        bar_format = "{desc} {percentage:.0f}% {bar:20} {remaining} left"
        with tqdm(desc=progress_label, total=1.0, bar_format=bar_format, delay=2, leave=False, disable=None) as bar:

            def on_record(record: Record) -> None:
                self._collect_record(record)
                bar.update(min(1, self._runner.latest.snapshot.progress or 0) - bar.n)

            self.is_complete = self._runner.run(counter, on_record=on_record)

    def summarize_flags(self, camera_suffix: str = "") -> list[QualityFlagSummary]:
        """Return a summary of each quality flag of each camera, with `camera_suffix` appended to the camera's name."""
        return [
            replace(summary, camera=camera + camera_suffix, total_frame_count=self._counted_frame_counts[camera])
            for (camera, _), summary in self._flag_summaries.items()
        ]

    def list_moving_cameras(self) -> list[str]:
        """Return the cameras that are configured with `fixed: false`, or whose view changed repeatedly."""
        detectors = self._motion_detectors
        return [name for name in detectors if detectors[name].is_moving or not self.site.cameras[name].fixed]

    def compute_evaluated_s(self, alarm: str, end_s: float) -> float:
        """Return the number of seconds before the Unix time `end_s` during which `alarm` could be evaluated."""
        times_s = np.minimum([*self._evaluation_changes_s[alarm], end_s], end_s)
        return float(np.diff(times_s)[::2].sum())

    def get_peak_frames(self) -> dict[tuple[str, float], FramesByCamera]:
        """Return the frames of each place's peak, by place and Unix time. Call `PlaceLog.to_row_batch` first."""
        return {
            (place, log.peak_time_s): log.peak_frames
            for place, log in self.place_logs.items()
            if log.peak_time_s is not None
        }

    def _collect_record(self, record: Record) -> None:
        snapshot, camera = self._runner.latest.snapshot, record.camera
        self._camera_gap_reasons[camera] = _get_camera_gap_reason(record)
        self._current_frames.pop(camera, None)
        if record.frame is not None:
            self.frame_times_s[camera].append(record.unix_s)
        if record.count is not None and (frame := snapshot.cameras[camera].preview_frame):
            self._current_frames[camera] = self.last_counted_frames[camera] = frame
            self._count_flags(record)
            if detector := self._motion_detectors.get(camera):
                detector.add_frame(frame.captured_frame.frame)
        for reading in record.readings:
            place = reading.place
            if place not in self.place_logs:
                self.place_logs[place] = PlaceLog(reading.kind, self._flow_keys.get(place, ()))
            gap_reason = self._get_place_gap_reason(reading, record)
            self.place_logs[place].add_reading(record.unix_s, reading, gap_reason, self._get_place_frames(place))
        for name, changes_s in self._evaluation_changes_s.items():
            was_evaluated = len(changes_s) % 2 == 1
            if snapshot.alarms[name].is_judged != was_evaluated:
                changes_s.append(record.unix_s)
        for event in record.events:
            if event.kind == "alarm":
                self.alarm_events.append(event.to_history_row())
                if event.state == "raised" and len(self.alarm_frames) < _MAX_ILLUSTRATED_ALARMS:
                    self.alarm_frames[str(event.place), event.unix_s] = self._get_place_frames(str(event.place))

    def _count_flags(self, record: Record) -> None:
        camera = record.camera
        self._counted_frame_counts[camera] += 1
        flow_flags = deduplicate_flags(reading.flow_flag for reading in record.readings if reading.flow_flag)
        for flag in (*record.camera_reading.quality_flags, *flow_flags):
            summary = QualityFlagSummary(camera, flag, first_s=record.unix_s)
            self._flag_summaries.setdefault((camera, flag.code), summary).flagged_frame_count += 1

    def _get_place_gap_reason(self, reading: Reading, record: Record) -> str:
        if reading.kind in ("line", "occupancy") and reading.status != "ok":
            return reading.flow_doubt or record.reason or MISSED_CROSSINGS_REASON
        if reading.kind == "occupancy" and reading.uncertainty:
            return "; ".join(reading.doubts) or MISSED_CROSSINGS_REASON
        cameras = self._place_cameras[reading.place]
        if len(cameras) == 1:
            return self._camera_gap_reasons[cameras[0]]
        return ", ".join(f"{camera} has no full count" for camera in cameras if self._camera_gap_reasons[camera])

    def _get_place_frames(self, place: str) -> FramesByCamera:
        frames = self._current_frames
        return {camera: frames[camera] for camera in self._place_cameras[place] if camera in frames}


def _get_row_uncertainty(reading: Reading) -> Uncertainty:
    return get_crossing_uncertainty(reading) if reading.kind == "line" else reading.uncertainty


def _get_camera_gap_reason(record: Record) -> str:
    """Return why the count of `record` is missing or uncertain, or an empty string if it is complete."""
    flag = next((flag for flag in record.camera_reading.quality_flags if get_uncertainty([flag])), None)
    return record.reason or (flag.message if flag else "")

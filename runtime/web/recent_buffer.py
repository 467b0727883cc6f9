"""An in-memory buffer of the site's recent records, events, counts and preview frames."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from runtime.common.quality_flags import Uncertainty
from runtime.config.cameras import CameraConfig
from runtime.config.geometry import Vertices
from runtime.outputs.interval_aggregation import are_crossings_counted, get_crossing_uncertainty
from runtime.pipeline.observation import PreviewFrame
from runtime.state.records import Event, Reading, Record
from runtime.state.snapshot import SiteSnapshot, SnapshotProvider
from runtime.web.static_regions import StaticRegionDetector

BUCKET_DURATION_S = 2
_COUNT_RETENTION_S = 600
_MAX_RECORDS = 1000
_MAX_EVENTS = 1000
_MAX_RAISED_ALARMS = 50


class Crossings(NamedTuple):
    """The crossings of one record or of several rows, at the Unix time `unix_s`."""

    unix_s: float
    inward: int
    outward: int


class TimeSeriesPoint(NamedTuple):
    """The counts and crossings of a place over `duration_s` from `unix_s`. The defaults describe an outage."""

    unix_s: float
    duration_s: float
    uncertainty: int = Uncertainty.MAY_BE_LOW.value
    """The value of the `Uncertainty` of the counts, or for a line of the crossings."""
    count_integral: float = 0
    weight: float = 0
    """The divisor that converts `count_integral` to the mean. It is 0 if there is no count."""
    peak: float = -math.inf
    peak_unix_s: float = 0
    crossings: tuple[Crossings, ...] | None = None
    """None if no crossings could be counted."""

    @classmethod
    def from_reading(cls, reading: Reading, start_s: float, unix_s: float) -> "TimeSeriesPoint":
        """Return the point of one `reading` at `unix_s`, in the bucket that starts at `start_s`."""
        crossings: tuple[Crossings, ...] | None = None
        increment = reading.increment
        if increment and are_crossings_counted(reading):
            crossings = (Crossings(unix_s, increment.inward, increment.outward),) if increment.has_crossings else ()
        if reading.count is None:
            uncertainty = int(get_crossing_uncertainty(reading) if reading.kind == "line" else Uncertainty.MAY_BE_LOW)
            return cls(start_s, BUCKET_DURATION_S, uncertainty, crossings=crossings)
        count = reading.count
        return cls(start_s, BUCKET_DURATION_S, int(reading.uncertainty), count, 1, count, unix_s, crossings)

    def merge_with(self, other: "TimeSeriesPoint") -> "TimeSeriesPoint":
        """Return a point that has this point's start time and aggregates its values with those of `other`."""
        peak_point = other if other.peak > self.peak else self
        return TimeSeriesPoint(
            unix_s=self.unix_s,
            duration_s=max(self.duration_s, other.duration_s),
            uncertainty=self.uncertainty | other.uncertainty,
            count_integral=self.count_integral + other.count_integral,
            weight=self.weight + other.weight,
            peak=peak_point.peak,
            peak_unix_s=peak_point.peak_unix_s,
            crossings=other.crossings if self.crossings is None else self.crossings + (other.crossings or ()),
        )


class RecentBuffer:
    """Holds the site's recent data. The site's thread writes to it, and the server's threads read from it.

    Attributes:
        records: The latest records, each with its sequence number. The first record has the number 1.
        last_sequence_number: The sequence number of the latest record.
        events: The latest events, oldest first.
        last_counted_previews: The latest preview frame that has a count, by camera name.
        raised_alarms: The events of newly raised alarms with their cameras' preview frames, until they are stored.
    """

    def __init__(self, snapshot_provider: SnapshotProvider) -> None:
        self.records: deque[tuple[int, Record]] = deque(maxlen=_MAX_RECORDS)
        self.last_sequence_number = 0
        self.events: deque[Event] = deque(maxlen=_MAX_EVENTS)
        self.last_counted_previews: dict[str, PreviewFrame] = {}
        self.raised_alarms: deque[tuple[Event, dict[str, PreviewFrame | None]]] = deque(maxlen=_MAX_RAISED_ALARMS)
        self._snapshot_provider = snapshot_provider
        self._region_detectors: dict[str, tuple[object, StaticRegionDetector]] = {}
        max_bucket_count = _COUNT_RETENTION_S // BUCKET_DURATION_S + 1
        self._buckets: deque[tuple[float, dict[str, TimeSeriesPoint]]] = deque(maxlen=max_bucket_count)

    def add_record(self, record: Record) -> None:
        snapshot = self._snapshot_provider.snapshot
        self.records.append((self.last_sequence_number + 1, record))
        self.last_sequence_number += 1
        self.events.extend(record.events)
        for event in record.events:
            if event.state == "raised":
                self.raised_alarms.append((event, _get_alarm_previews(event, snapshot)))
        preview = snapshot.cameras[record.camera].preview_frame
        if preview and preview.result:
            # The dictionary is replaced rather than modified, because other threads read it.
            previews = {name: frame for name, frame in self.last_counted_previews.items() if name in snapshot.cameras}
            self.last_counted_previews = previews | {record.camera: preview}
            detector = self._get_region_detector(record.camera, snapshot.site.cameras)
            detector.add_result(preview.result, record.clock_s)
        self._aggregate_counts(record, record.unix_s if record.position_s is None else time.time())

    def get_points(self, place: str) -> list[TimeSeriesPoint]:
        return [points[place] for _, points in self._buckets.copy() if place in points]

    def get_suggested_masks(self, camera_name: str, camera: CameraConfig) -> list[Vertices]:
        view_key, detector = self._region_detectors.get(camera_name, (None, None))
        return detector.get_suggested_masks(camera) if detector and view_key == _get_view_key(camera) else []

    def rename_places(self, new_names: Mapping[str, str]) -> None:
        """Rename the places of the buffered counts. `new_names` maps each old name to its new name."""
        for _, points in self._buckets.copy():
            points.update({new: points.pop(old) for old, new in new_names.items() if old in points})

    def _get_region_detector(self, camera_name: str, cameras: Mapping[str, CameraConfig]) -> StaticRegionDetector:
        """Return the detector of `camera_name`, which is replaced when the camera's source or rotation changes."""
        view_key = _get_view_key(cameras[camera_name])
        if camera_name not in self._region_detectors or self._region_detectors[camera_name][0] != view_key:
            detectors = {name: entry for name, entry in self._region_detectors.items() if name in cameras}
            self._region_detectors = detectors | {camera_name: (view_key, StaticRegionDetector())}
        return self._region_detectors[camera_name][1]

    def _aggregate_counts(self, record: Record, now_s: float) -> None:
        start_s = now_s // BUCKET_DURATION_S * BUCKET_DURATION_S
        if not self._buckets or self._buckets[-1][0] != start_s:
            self._buckets.append((start_s, {}))
        points = self._buckets[-1][1]
        for reading in record.readings:
            point = TimeSeriesPoint.from_reading(reading, start_s, now_s)
            points[reading.place] = points[reading.place].merge_with(point) if reading.place in points else point


def _get_alarm_previews(event: Event, snapshot: SiteSnapshot) -> dict[str, PreviewFrame | None]:
    """Return the preview frames of the cameras that cover the place of `event` and are not stale."""
    camera_names = snapshot.site.get_place_cameras().get(event.place or "", ())
    return {
        name: snapshot.cameras[name].preview_frame for name in camera_names if snapshot.readings[name].status != "stale"
    }


def _get_view_key(camera: CameraConfig) -> object:
    return camera.source, camera.rotate

"""The data that a site publishes: readings of places, events, and one record per frame."""

import json
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from runtime.common.interval import Interval
from runtime.common.quality_flags import (
    QualityFlag,
    Uncertainty,
    get_codes,
    get_messages,
    get_uncertainty,
    serialize_flags,
)
from runtime.config.flow import FLOW_MEASURES, TOTAL_MEASURES
from runtime.pipeline.observation import CameraStatusCode

PlaceKind = Literal["camera", "zone", "group", "line", "occupancy"]
EventKind = Literal["alarm", "camera", "line", "output", "site", "audit"]

_LINE_MEASURES = tuple(key for key, measure in FLOW_MEASURES.items() if measure.scope == "line")


def format_iso_time(unix_s: float) -> str:
    """Return the Unix time `unix_s` as ISO 8601 in UTC, with milliseconds."""
    return datetime.fromtimestamp(unix_s, timezone.utc).isoformat(timespec="milliseconds")


_format_start_time = lru_cache(maxsize=256)(format_iso_time)
"""Formats the start time of totals, which is the same in every record."""


def round_optional(value: float | None) -> float | None:
    """Return `value` rounded to three decimals, or None if it is None or a value that JSON cannot represent."""
    return round(value, 3) if value is not None and math.isfinite(value) else None


class CrossingIncrement(NamedTuple):
    """What one record adds to the totals of a line or an occupancy, regardless of restarts, renames and resets."""

    inward: int = 0
    outward: int = 0
    missed_s: float = 0
    uncertainty: Uncertainty = Uncertainty.NONE
    """The direction of error in `inward` and `outward`."""

    @property
    def has_crossings(self) -> bool:
        return bool(self.inward or self.outward)


@dataclass(frozen=True)
class Reading:
    """The current values of one place: a camera, a zone, a line, a group or an occupancy."""

    place: str
    kind: PlaceKind
    """A group of lines has the kind `line`, because it has the values of one."""
    status: CameraStatusCode
    """The status `incomplete` means that a part of the place is not counted. `uncertainty` gives the effect."""
    count: float | None = None
    smoothed: float | None = None
    area_m2: float | None = None
    quality_flags: tuple[QualityFlag, ...] = ()
    flow: Mapping[str, float | None] = field(default_factory=dict)
    """The flow values, by their keys in `FLOW_MEASURES`."""
    flow_flag: QualityFlag | None = None
    """The reason why tracking is unavailable or unreliable. It does not apply to `count`."""
    since_unix_s: float | None = None
    """The Unix time at which the totals of a line or an occupancy started."""
    interval: Interval | None = None
    """The interval of `count`. Only a camera has one: zones, groups and smoothed counts are not calibrated."""
    increment: CrossingIncrement | None = None
    """What the observation that produced this reading added to a line or an occupancy."""
    total_uncertainty: Uncertainty | None = None
    """The direction of error that a line's totals or an occupancy's count has accumulated."""
    max_missed_entries: float = 0
    """The largest plausible number of people that an occupancy's count lacks because a door was not counted."""

    @classmethod
    def create_unknown(cls, place: str, kind: PlaceKind) -> "Reading":
        """Return a reading of `place` that has no values."""
        return cls(place, kind, "incomplete" if kind in ("group", "occupancy") else "stale")

    @property
    def uncertainty(self) -> Uncertainty:
        """The direction of error in the count, or for a line in its totals."""
        return self.current_uncertainty if self.total_uncertainty is None else self.total_uncertainty

    @property
    def current_uncertainty(self) -> Uncertainty:
        """The direction of error in what is being measured now, such as a rate, regardless of earlier gaps."""
        if self.status in ("stale", "obscured") or (self.count is None and not self.flow):
            return Uncertainty.UNKNOWN
        uncertainty = get_uncertainty(self.quality_flags)
        return uncertainty if self.status == "ok" else uncertainty | Uncertainty.MAY_BE_LOW

    @property
    def has_complete_totals(self) -> bool:
        """Whether a line or an occupancy is being counted and has missed no time."""
        return self.status == "ok" and not self.flow.get("missed_s")

    @property
    def doubts(self) -> tuple[str, ...]:
        """The message of each quality flag."""
        return tuple(get_messages(self.quality_flags))

    @property
    def doubt_codes(self) -> tuple[str, ...]:
        """The stable code of each entry of `doubts`, in the same order."""
        return tuple(get_codes(self.quality_flags))

    @property
    def flow_doubt(self) -> str | None:
        """The message of `flow_flag`, or None if there is no flag."""
        return self.flow_flag.message if self.flow_flag else None

    @property
    def per_m2(self) -> float | None:
        """The smoothed count per square metre, or None if the count or the area is unknown."""
        return self.smoothed / self.area_m2 if self.smoothed is not None and self.area_m2 else None

    def serialize_counts(self) -> dict[str, Any]:
        """Return the JSON fields `count`, `smoothed`, `per_m2` and `uncertainty`."""
        return {
            "count": round_optional(self.count),
            "smoothed": round_optional(self.smoothed),
            "per_m2": round_optional(self.per_m2),
            "uncertainty": self.uncertainty.label,
        }

    def serialize_flow(self) -> dict[str, Any]:
        """Return the flow values as JSON fields.

        A line or an occupancy also has `since`, `uncertainty` and `complete`, which is true if no time was missed.
        """
        if self.kind not in ("line", "occupancy"):
            return {key: round_optional(value) for key, value in self.flow.items()}
        keys = _LINE_MEASURES if self.kind == "line" else TOTAL_MEASURES
        return {key: round_optional(self.flow.get(key)) for key in keys} | {
            "complete": self.has_complete_totals,
            "uncertainty": self.uncertainty.label,
            "since": None if self.since_unix_s is None else _format_start_time(self.since_unix_s),
        }

    def serialize_flow_flag(self) -> dict[str, str | None]:
        """Return the JSON fields `flow_doubt` and `flow_doubt_code`."""
        return {"flow_doubt": self.flow_doubt, "flow_doubt_code": self.flow_flag.code if self.flow_flag else None}

    def format_totals(self) -> str:
        """Return the totals of a line as a label, such as "3 in, 1 out"."""
        if not self.flow:
            return "not counted"
        suffix = "" if self.has_complete_totals else ", with gaps"
        return f"{self.flow['in']} in, {self.flow['out']} out{suffix}"


@dataclass(frozen=True, kw_only=True)
class Event:
    """A state change of an alarm, a camera, a line, an output or the site file, or an entry of the audit trail.

    Every kind of event has every field, so that consumers can use one schema. The field names are JSON keys.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unix_s: float
    device: str
    kind: EventKind
    state: str
    place: str | None = None
    alarm: str | None = None
    measure: str | None = None
    value: float | None = None
    uncertainty: str | None = None
    """The label of the `Uncertainty` of `value`."""
    limit: float | None = None
    reason: str | None = None
    doubts: tuple[str, ...] = ()
    doubt_codes: tuple[str, ...] = ()
    position_s: float | None = None
    message: str = ""
    """One line of plain text that describes the event to a person."""
    origin: str | None = None
    """Where a change or an acknowledgement came from, such as "site file" or "page (192.0.2.5)"."""
    setting: str | None = None
    """The key path of a changed setting, such as "alarms.full.above"."""
    old_value: str | None = None
    new_value: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the event's JSON fields, with `time` in ISO 8601 instead of `unix_s`."""
        fields = {"id": self.id, "time": format_iso_time(self.unix_s)} | vars(self)
        fields |= {"doubts": list(self.doubts), "doubt_codes": list(self.doubt_codes)}
        del fields["unix_s"]
        return fields | {key: round_optional(getattr(self, key)) for key in ("value", "limit", "position_s")}

    def to_history_row(self) -> dict[str, Any]:
        """Return the fields as the history stores them, with each list joined into one string."""
        joined = {"doubts": "; ".join(self.doubts) or None, "doubt_codes": " ".join(self.doubt_codes) or None}
        return self.to_dict() | {"unix_s": self.unix_s} | joined


@dataclass(frozen=True)
class Record:
    """The counts of one frame, or a report that a camera has no frame to count."""

    unix_s: float
    clock_s: float
    """The time for computing durations: the recordings' timeline if `position_s` is set, else the monotonic clock."""
    device: str
    frame: int | None
    latency_ms: float | None
    reason: str | None
    position_s: float | None
    camera_reading: Reading
    zones: dict[str, Reading]
    unzoned: float | None
    groups: list[Reading]
    """The readings of the groups that depend on this camera."""
    alarms: list[str]
    """The names of the raised alarms that monitor a place in this record."""
    events: list[Event]
    """The events emitted since the previous record of any camera."""
    lines: dict[str, Reading] = field(default_factory=dict)
    occupancy: list[Reading] = field(default_factory=list)
    """The readings of the occupancies that use a line of this camera."""

    @property
    def camera(self) -> str:
        return self.camera_reading.place

    @property
    def status(self) -> str:
        return self.camera_reading.status

    @property
    def count(self) -> float | None:
        return self.camera_reading.count

    @property
    def doubts(self) -> list[str]:
        return list(self.camera_reading.doubts)

    @property
    def doubt_codes(self) -> list[str]:
        return list(self.camera_reading.doubt_codes)

    @cached_property
    def readings(self) -> list[Reading]:
        """The readings of all places in this record, starting with the camera's."""
        return [self.camera_reading, *self.zones.values(), *self.groups, *self.lines.values(), *self.occupancy]

    @cached_property
    def time(self) -> str:
        """The value of `unix_s` in ISO 8601."""
        return format_iso_time(self.unix_s)

    @cached_property
    def json_line(self) -> str:
        """The record as one line of JSON, including the trailing newline."""
        fields = {
            "time": self.time,
            "device": self.device,
            "camera": self.camera,
            "frame": self.frame,
            "status": self.status,
            **self.camera_reading.serialize_counts(),
            "interval": self.camera_reading.interval,
            **serialize_flags(self.camera_reading.quality_flags),
            "latency_ms": round_optional(self.latency_ms),
            "zones": {name: round_optional(zone.count) for name, zone in self.zones.items()},
            "zones_smoothed": {name: round_optional(zone.smoothed) for name, zone in self.zones.items()},
            "zones_per_m2": {name: round_optional(zone.per_m2) for name, zone in self.zones.items()},
            "unzoned": round_optional(self.unzoned),
            "groups": {group.place: _serialize_group(group) for group in self.groups},
            "lines": {name: _serialize_totals(line) for name, line in self.lines.items()},
            "occupancy": {
                reading.place: {"count": round_optional(reading.count)} | _serialize_totals(reading)
                for reading in self.occupancy
            },
            "flow": self.camera_reading.serialize_flow(),
            "zones_flow": {name: zone.serialize_flow() for name, zone in self.zones.items() if zone.flow},
            **self.camera_reading.serialize_flow_flag(),
            "alarms": self.alarms,
            "events": [event.to_dict() for event in self.events],
            "reason": self.reason,
            "position_s": round_optional(self.position_s),
        }
        return json.dumps(fields, allow_nan=False) + "\n"


def _serialize_group(group: Reading) -> dict[str, Any]:
    """Return the JSON fields of `group`. A group of lines has null counts, and the fields of a line."""
    fields = _serialize_totals(group) if group.kind == "line" else {"complete": group.status == "ok"}
    return group.serialize_counts() | fields


def _serialize_totals(reading: Reading) -> dict[str, Any]:
    return reading.serialize_flow() | {"status": reading.status} | serialize_flags(reading.quality_flags)

"""The schema of lines and occupancies, and the table of flow measures that alarms and outputs use."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import time
from itertools import pairwise
from math import dist
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator, model_validator

from runtime.common.errors import SettingsError
from runtime.config import geometry
from runtime.config.time_zones import TimeZoneSetting
from runtime.config.values import ConfigSection, NormalizedPoint, NumberToString

MAX_OCCUPANCY_COUNT = 10_000_000

_MIN_SEGMENT_LENGTH = 1e-3  # As a fraction of the frame's size.
_NO_RESET = "never"
_RESET_TIME_REMEDY = "write a time such as 04:00 for a daily reset, or never"


class LineConfig(ConfigSection):
    """A polyline at which crossings are counted."""

    points: Annotated[list[NormalizedPoint], Field(min_length=2, max_length=50)]

    @field_validator("points")
    @classmethod
    def _validate_segment_lengths(cls, points: geometry.Vertices) -> geometry.Vertices:
        for start, end in pairwise(points):
            if dist(start, end) < _MIN_SEGMENT_LENGTH:
                raise SettingsError(f"two consecutive points coincide at {list(start)}", "move or remove one")
        return points


class OccupancyConfig(ConfigSection):
    """A count of the people inside, computed from the crossings of `lines` since the last reset."""

    lines: Annotated[list[Annotated[str, NumberToString]], Field(min_length=1)]
    reset_at: time | None = time(4)
    """The time of the daily reset. `reset_at: never` in the site file is None here."""
    time_zone: TimeZoneSetting | None = None
    """The time zone of `reset_at`, if it is not the site's."""
    initial_count: Annotated[int, Field(ge=0, le=MAX_OCCUPANCY_COUNT)] | None = None
    """The count at the start and after each reset. Changing it restarts the count."""

    @model_validator(mode="before")
    @classmethod
    def _reject_empty_reset_time(cls, values: Any) -> Any:
        """Reject an empty `reset_at`, which could mean either the default time or no reset."""
        if isinstance(values, dict) and values.get("reset_at", "") is None:
            raise SettingsError("it has no value", _RESET_TIME_REMEDY, key_path=("reset_at",))
        return values

    @field_validator("lines")
    @classmethod
    def _validate_unique_lines(cls, lines: list[str]) -> list[str]:
        reject_repeated_lines(lines)
        return lines

    @field_validator("reset_at", mode="before")
    @classmethod
    def _parse_reset_time(cls, value: Any) -> time | None:
        if str(value).strip().lower() == _NO_RESET:
            return None
        if not (match := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(:00)?", str(value).strip())):
            raise SettingsError(f"expected a time of day from 00:00 to 23:59, got {value!r}", _RESET_TIME_REMEDY)
        return time(int(match[1]), int(match[2]))

    @field_serializer("reset_at")
    def _format_reset_time(self, reset_at: time | None) -> str:
        return _NO_RESET if reset_at is None else f"{reset_at:%H:%M}"


def reject_repeated_lines(lines: list[str], key_path: tuple[str, ...] = ()) -> None:
    """Raise `SettingsError` at `key_path` if a line occurs twice in `lines`."""
    if len(set(lines)) < len(lines):
        [(duplicate, _)] = Counter(lines).most_common(1)
        raise SettingsError(
            f"{duplicate!r} is listed twice, so its crossings would count twice", "remove one", key_path=key_path
        )


@dataclass(frozen=True)
class FlowMeasure:
    """The display label, unit, Prometheus metric name and other properties of one flow measure."""

    label: str
    unit: str
    metric: str
    scope: Literal["line", "area"]
    """Whether the measure belongs to a line, or to a camera or zone."""
    aggregation: Literal["last", "mean", "highest"]
    """How the values within a time interval are reduced to one value."""
    needs_ground: bool = False
    can_alarm: bool = True


FLOW_MEASURES = {
    "in": FlowMeasure("in", "people", "people_in_total", "line", "last"),
    "out": FlowMeasure("out", "people", "people_out_total", "line", "last"),
    "in_per_min": FlowMeasure("in a minute", "people/min", "people_in_per_minute", "line", "mean"),
    "out_per_min": FlowMeasure("out a minute", "people/min", "people_out_per_minute", "line", "mean"),
    "missed_s": FlowMeasure("time not counted", "s", "missed_seconds_total", "line", "last"),
    "speed_m_s": FlowMeasure("speed", "m/s", "speed_meters_per_second", "area", "mean", needs_ground=True),
    "speed_widths_s": FlowMeasure("speed in the picture", "widths/s", "speed_widths_per_second", "area", "mean"),
    "direction_deg": FlowMeasure("direction", "°", "direction_degrees", "area", "last", can_alarm=False),
    "wait_s": FlowMeasure("waiting time", "s", "wait_seconds", "area", "mean"),
    "against": FlowMeasure("against the flow", "people", "people_against_flow", "area", "highest"),
    "peak_per_m2": FlowMeasure(
        "highest density", "people/m²", "peak_people_per_square_meter", "area", "highest", needs_ground=True
    ),
    "jammed": FlowMeasure("in a jam", "people", "people_jammed", "area", "highest", needs_ground=True),
    "pressure": FlowMeasure("crowd pressure", "1/s²", "crowd_pressure", "area", "highest", needs_ground=True),
}
"""The flow measures by their field names in records. Append new entries, because the order is also the column order."""

TOTAL_MEASURES = ("in", "out", "missed_s")
"""The cumulative line measures, which an occupancy also has."""

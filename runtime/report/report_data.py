"""The content of a report, independent of whether it comes from recordings or from a history."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from runtime.common.interval import Interval
from runtime.common.quality_flags import QualityFlag, Uncertainty, deduplicate_flags, serialize_flags
from runtime.report.aggregation import DIRECTIONS, Aggregator
from runtime.report.alarms import AlarmLog
from runtime.report.time_format import TimeSpan
from runtime.state.records import format_iso_time, round_optional
from runtime.storage.footfall import FootfallSummary

COUNTED_KINDS = ("group", "camera", "zone")
"""The kinds of place whose count comes from a density map, in order of precedence for the overall peak."""


@dataclass
class QualityFlagSummary:
    """The number of a camera's counted frames that had `flag`, and the Unix time of the first one."""

    camera: str
    flag: QualityFlag
    first_s: float
    flagged_frame_count: int = 0
    total_frame_count: int = 0


@dataclass(frozen=True)
class ReportImage:
    """An annotated frame, encoded as JPEG, with the values for its caption."""

    camera: str
    unix_s: float
    jpeg: bytes
    count: float | None = None
    """The count of the entire frame, even if the image illustrates a zone or a group."""
    interval: Interval | None = None


@dataclass
class ReportData:
    """All values that the HTML page and the JSON summary of a report present."""

    subject: str
    span: TimeSpan
    places: list[Aggregator]
    """The groups, cameras and zones."""
    alarms: list[AlarmLog]
    notes: list[str]
    """Sentences that describe the method and its limitations."""
    flow_places: list[Aggregator] = field(default_factory=list)
    """The lines, the occupancies, and the cameras and zones that have flow measures."""
    flag_summaries: list[QualityFlagSummary] | None = None
    """The quality flags that occurred, or None if the input does not store them."""
    peak_flag_messages: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The quality flag messages of each place's peak."""
    peak_intervals: dict[str, Interval | None] = field(default_factory=dict)
    """The interval of each place's peak."""
    images: dict[tuple[str, float], list[ReportImage]] = field(default_factory=dict)
    """The frames of peaks and alarms, by place and Unix time."""
    line_images: list[ReportImage] = field(default_factory=list)
    recording_starts_s: dict[str, float] = field(default_factory=dict)
    """The Unix time at which each camera's recording starts. It is empty in a report on a history."""
    is_dated: bool = True
    """Whether the start time is known. If not, times are offsets from the start of the recordings."""
    model: str | None = None
    every_s: float | None = None
    """The longest sampling interval of any recording, or None if every frame was counted."""
    is_complete: bool = True
    """Whether every input was read to its end."""
    moving_cameras: list[str] = field(default_factory=list)
    """The cameras whose recordings do not have a fixed view."""
    warnings: list[str] = field(default_factory=list)
    """Sentences about this input that change the meaning of the figures, and are shown before them."""
    device: str | None = None
    """The name of the device that wrote the history."""
    footfall: dict[str, FootfallSummary] = field(default_factory=dict)
    """The local periods of each line and group of lines in a history."""
    expired_until_s: float | None = None
    """The Unix time up to which the count rows and the alarm events in `span` have expired, if any have."""
    alarm_span: TimeSpan | None = None
    """The part of `span` for which a history has alarm events."""

    @property
    def lines(self) -> list[Aggregator]:
        """The lines and the groups of lines."""
        return [aggregator for aggregator in self.flow_places if aggregator.kind == "line"]

    @property
    def line_groups(self) -> list[Aggregator]:
        """The groups among `lines`. They have the same kind as a line, whose name is CAMERA/LINE."""
        prefixes = tuple(f"{aggregator.place}/" for aggregator in self.places if aggregator.kind == "camera") or ("",)
        return [line for line in self.lines if "/" not in line.place or not line.place.startswith(prefixes)]

    @property
    def least_covered_place(self) -> Aggregator:
        """The place with the most untrusted time."""
        return max((*self.places, *self.flow_places), key=lambda aggregator: aggregator.untrusted_s)

    @property
    def coverage(self) -> float:
        """The fraction of the time in which the least covered place had a complete count."""
        return self.least_covered_place.coverage

    @property
    def raised_count(self) -> int:
        """The number of times that any alarm was raised."""
        return sum(len(log.intervals) for log in self.alarms)

    @property
    def peak_place(self) -> Aggregator | None:
        """The place with the highest peak. Ties are resolved in the order of `COUNTED_KINDS`."""
        sort_keys = {
            aggregator: (aggregator.peak.sort_key, -COUNTED_KINDS.index(aggregator.kind))
            for aggregator in self.places
            if aggregator.peak
        }
        return max(sort_keys, key=lambda aggregator: sort_keys[aggregator], default=None)

    def get_peak_interval(self, aggregator: Aggregator) -> Interval | None:
        """Return the interval of the peak of `aggregator`. An uncertain peak has none."""
        peak = aggregator.peak
        return self.peak_intervals.get(aggregator.place) if peak and not peak.uncertainty else None

    def to_json(self) -> str:
        """Return the one-line summary that `--json` prints."""
        return json.dumps(self.serialize(), allow_nan=False)

    def serialize(self) -> dict[str, object]:
        """Return the fields of the JSON summary."""
        peak_place = self.peak_place
        raised_counts: dict[str, int] = {}
        acknowledged_counts: dict[str, int] = {}
        for log in self.alarms:
            raised_counts[log.name] = raised_counts.get(log.name, 0) + len(log.intervals)
            acknowledged_count = sum(interval.acknowledged_s is not None for interval in log.intervals)
            acknowledged_counts[log.name] = acknowledged_counts.get(log.name, 0) + acknowledged_count
        return self._serialize_peak(peak_place) | {
            "place": peak_place.place if peak_place else None,
            "from": format_iso_time(self.span.start_s),
            "to": format_iso_time(self.span.end_s),
            "dated": self.is_dated,
            "model": self.model,
            "every_s": self.every_s,
            "moving_cameras": self.moving_cameras,
            "device": self.device,
            "coverage": self.coverage,
            "alarms": raised_counts,
            "acknowledged": acknowledged_counts,
            "alarms_since": format_iso_time(self.expired_until_s or self.span.start_s),
            "places": {
                aggregator.place: self._serialize_peak(aggregator) | {"mean": round_optional(aggregator.mean)}
                for aggregator in self.places
            },
            "lines": {line.place: _serialize_line(line) for line in self.lines},
            "footfall": self.footfall,
            **self._serialize_flags(),
        }

    def _serialize_flags(self) -> Mapping[str, list[str] | None]:
        if self.flag_summaries is None:
            return {"doubts": None, "doubt_codes": None}
        return serialize_flags(deduplicate_flags(summary.flag for summary in self.flag_summaries))

    def _serialize_peak(self, aggregator: Aggregator | None) -> dict[str, object]:
        peak = aggregator.peak if aggregator else None
        return {
            "peak": round_optional(peak.value) if peak else None,
            "peak_time": format_iso_time(peak.span.start_s) if peak else None,
            "peak_is_lower_bound": peak.is_lower_bound if peak else None,
            "peak_uncertainty": (peak.uncertainty if peak else Uncertainty.UNKNOWN).label,
            "untrusted_s": aggregator.untrusted_s if aggregator else None,
            "peak_interval": self.get_peak_interval(aggregator) if aggregator else None,
        }


def _serialize_line(line: Aggregator) -> dict[str, object]:
    crossings = line.bin_crossings
    totals = {
        direction: round(float(crossings[direction].sum())) if direction in crossings else None
        for direction in DIRECTIONS
    }
    uncertainty = line.crossings_uncertainty
    return totals | {"complete": not uncertainty, "uncertainty": uncertainty.label, "untrusted_s": line.untrusted_s}

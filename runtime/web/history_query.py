"""Queries for time series, events and alarms, which combine the history database with the in-memory buffer."""

import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.config.outputs import HistoryConfig
from runtime.state.records import format_iso_time, round_optional
from runtime.storage.database import open_history
from runtime.storage.durations import GAP_TOLERANCE_S, HOUR_S, QUARTER_HOUR_S
from runtime.storage.footfall import FootfallSummary, summarize_footfall
from runtime.storage.local_periods import MAX_UNIX_S, format_local_time
from runtime.storage.period_reader import PeriodReader, Periods, serialize_periods
from runtime.storage.queries import query_events, query_first_alarm_events
from runtime.storage.rollup_table import has_stored_rollups
from runtime.storage.rollups import CountRollup, PeakRow, iter_peak_rows, query_last_end_s, query_rollups
from runtime.storage.schema import has_table
from runtime.web.recent_buffer import BUCKET_DURATION_S, Crossings, RecentBuffer, TimeSeriesPoint

_Row = TypeVar("_Row")

_TARGET_POINT_COUNT = 300
_MAX_EVENTS_PER_ALARM_ENTRY = 10
_ALARM_STATES = ("raised", "cleared", "removed", "inactive")
_EVENT_FIELDS = (
    "time",
    "device",
    "kind",
    "state",
    "place",
    "alarm",
    "measure",
    "value",
    "uncertainty",
    "limit",
    "reason",
    "position_s",
    "doubts",
    "doubt_codes",
    "message",
    "origin",
    "setting",
    "old_value",
    "new_value",
)
_ALARM_ENTRY_FIELDS = ("alarm", "place", "measure", "value", "uncertainty", "limit", "doubts", "doubt_codes")


class _StoredSeries(NamedTuple):
    points: list[TimeSeriesPoint]
    bucket_s: int
    end_s: float  # The end of the last stored row, which may be later than the range.


class HistoryQuery:
    """Answers the API's queries for a time range from `since_s` up to `until_s`, both in Unix seconds.

    The methods access the disk, so call them through `asyncio.to_thread`.
    """

    def __init__(self, recent_buffer: RecentBuffer, base_directory: Path, history: HistoryConfig | None) -> None:
        self.error_message: str | None = None
        """Why the history could not be read, in which case an answer contains only the data in memory."""
        self._recent_buffer = recent_buffer
        database_path = base_directory / history.path if history else None
        self._database_path = database_path if database_path and database_path.exists() else None
        self._has_history_output = history is not None
        self._row_interval_s = history.interval_s if history else BUCKET_DURATION_S

    def get_time_series(self, place: str, since_s: float, until_s: float) -> dict[str, Any]:
        """Return the counts and crossings of `place`, aggregated into about `_TARGET_POINT_COUNT` buckets.

        Buckets start at multiples of their duration, so a point has the same time in successive requests.
        """
        bucket_s = _select_bucket_duration_s(until_s - since_s)
        recent_points = self._recent_buffer.get_points(place)
        stored_until_s = min(until_s, recent_points[0].unix_s) if recent_points else until_s
        stored_series = []
        if since_s < stored_until_s:
            stored_series = self._read_rows(
                lambda database: [self._query_stored_series(database, place, since_s, stored_until_s, bucket_s)]
            )
        points, bucket_s, stored_end_s = stored_series[0] if stored_series else ([], bucket_s, -math.inf)
        points += [
            _convert_recent_point(point, next_point, stored_end_s)
            for point, next_point in zip_longest(recent_points, recent_points[1:])
            if since_s <= point.unix_s < until_s
        ]
        buckets: dict[float, TimeSeriesPoint] = {}
        for point in points:
            start_s = point.unix_s // bucket_s * bucket_s
            end_s = (point.unix_s + point.duration_s + GAP_TOLERANCE_S) // bucket_s * bucket_s
            aligned_point = point._replace(unix_s=start_s, duration_s=max(bucket_s, end_s - start_s))
            buckets[start_s] = buckets[start_s].merge_with(aligned_point) if start_s in buckets else aligned_point
        return {
            "place": place,
            "since": format_iso_time(since_s),
            "until": format_iso_time(until_s),
            "points": [
                _serialize_point(point)
                for _, point in sorted(buckets.items())
                if point.weight or point.crossings is not None
            ],
            "history_error": self.error_message,
        }

    def get_periods(
        self, place: str, since_s: float, until_s: float, by: str, time_zone: tzinfo, site_places: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the counts and crossings of `place` by local hour, day or week, or raise `UserError`.

        `site_places` are the names that are valid even if the history has no data for them yet.
        """
        with self._open_period_reader(site_places) as reader:
            periods = reader.query_periods(place, since_s, until_s, by, time_zone)
        return {
            "place": place,
            "by": by,
            "time_zone": str(time_zone),
            "since": format_local_time(since_s, time_zone),
            "until": format_local_time(until_s, time_zone),
            "periods": serialize_periods(periods, place, time_zone),
            "history_error": None,
        }

    def get_footfall(
        self,
        place: str,
        since_s: float,
        until_s: float,
        by: str,
        time_zone: tzinfo,
        compare: str = "previous",
        site_places: Iterable[str] = (),
    ) -> FootfallSummary:
        """Return the result of `summarize_footfall`, or raise `UserError`. `site_places` is as in `get_periods`."""
        with self._open_period_reader(site_places) as reader:
            return summarize_footfall(reader, place, since_s, until_s, time_zone, by, compare)

    def get_events(
        self, since_s: float, until_s: float, limit: int, states: Sequence[str] = (), kinds: Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """Return at most `limit` events, newest first. `states` and `kinds` filter them, unless they are empty."""
        events = self._query_events(since_s, until_s, limit, states, kinds)
        return [{field: event[field] for field in _EVENT_FIELDS} for event in events]

    def get_alarm_log(self, since_s: float, until_s: float, limit: int) -> list[dict[str, Any]]:
        """Return at most `limit` raised alarms, newest first, each with its peak, its acknowledgement and its end."""
        max_event_count = _MAX_EVENTS_PER_ALARM_ENTRY * limit
        # An alarm that was raised within the range may have ended after `until_s`. Its earliest such event is kept.
        next_events = self._query_next_alarm_events(until_s, max_event_count, _ALARM_STATES)
        acknowledgements = self._query_next_alarm_events(until_s, max_event_count, ("raised", "acknowledged"))
        periods = []
        for event in self._query_events(
            since_s, until_s, max_event_count, (*_ALARM_STATES, "acknowledged"), ("alarm",)
        ):
            alarm = event["alarm"]
            if event["state"] == "acknowledged":
                acknowledgements[alarm] = event
                continue
            if event["state"] == "raised":
                periods.append((event, next_events.get(alarm, {}), acknowledgements.pop(alarm, {})))
            next_events[alarm] = event
        periods = periods[:limit]
        spans = [(event["place"], event["unix_s"], end.get("unix_s", math.inf)) for event, end, _ in periods]
        stored_peaks = self._read_rows(lambda database: _query_peak_rows(database, spans))
        entries = []
        for (event, next_event, acknowledgement), span, peak_rows in zip_longest(periods, spans, stored_peaks):
            end_event = {} if next_event.get("state") == "raised" else next_event
            period = {"raised": event["time"], "ended": end_event.get("time"), "ended_as": end_event.get("state")}
            acknowledgement = {} if acknowledgement.get("state") == "raised" else acknowledgement
            period |= {"acknowledged": acknowledgement.get("time"), "acknowledged_by": acknowledgement.get("origin")}
            peak_fields = self._serialize_alarm_peak(event, peak_rows or [], end_s=span[2])
            entries.append({field: event[field] for field in _ALARM_ENTRY_FIELDS} | period | peak_fields)
        return entries

    @contextmanager
    def _open_period_reader(self, site_places: Iterable[str]) -> Iterator[PeriodReader]:
        if not self._has_history_output:
            raise UserError("this site has no history", "add outputs.history to the site file")
        if not self._database_path:
            raise UserError("the history file has not been created yet", "check the site's problems, or try again")
        with open_history(self._database_path) as database:
            yield PeriodReader(database, site_places)

    def _query_stored_series(
        self, database: sqlite3.Connection, place: str, since_s: float, until_s: float, bucket_s: int
    ) -> _StoredSeries:
        """Return the stored points. Their duration exceeds `bucket_s` if only quarter-hour rollups remain."""
        end_s = query_last_end_s(database, place, until_s) or -math.inf
        if bucket_s % QUARTER_HOUR_S:
            rollups = query_rollups(database, place, since_s, until_s, bucket_s)
            first_row_s = rollups[0].start_s if rollups else until_s
            if not has_stored_rollups(database, place, since_s, first_row_s):
                return _StoredSeries([self._convert_rollup(rollup, bucket_s) for rollup in rollups], bucket_s, end_s)
            bucket_s = QUARTER_HOUR_S * math.ceil(bucket_s / QUARTER_HOUR_S)
        inner_bounds_s = np.arange(since_s // bucket_s + 1, math.ceil(until_s / bucket_s)) * bucket_s
        bounds_s = np.array([since_s, *inner_bounds_s, until_s], float)
        periods = PeriodReader(database, [place]).query_intervals(place, bounds_s, since_s, until_s)
        return _StoredSeries(_convert_periods(periods), bucket_s, end_s)

    def _query_next_alarm_events(self, since_s: float, limit: int, states: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Return each alarm's first event at or after `since_s` whose state is in `states`, by the alarm's name."""
        later_events = self._query_events(since_s, math.inf, limit, states, ("alarm",))
        first_rows = self._read_rows(lambda database: query_first_alarm_events(database, since_s, states))
        return {event["alarm"]: event for event in (*later_events, *map(_convert_event_row, first_rows))}

    def _read_rows(self, query: Callable[[sqlite3.Connection], list[_Row]]) -> list[_Row]:
        """Return the result of `query`. If the history is unreadable, set `error_message` and return no rows."""
        if self._database_path:
            try:
                with open_history(self._database_path) as database:
                    return query(database) if has_table(database, "counts") else []
            except UserError as error:
                self.error_message = str(error)
        return []

    def _query_events(
        self, since_s: float, until_s: float, limit: int, states: Sequence[str], kinds: Sequence[str]
    ) -> list[dict[str, Any]]:
        """Return the stored events, preceded by those in memory that are newer because they are not written yet."""
        rows = self._read_rows(lambda database: query_events(database, since_s, until_s, limit, states, kinds))
        stored_keys = {(row["unix_s"], row["kind"], row["state"]) for row in rows}
        recent_events = [
            event.to_dict() | {"unix_s": event.unix_s}
            for event in reversed(self._recent_buffer.events.copy())
            if since_s <= event.unix_s < until_s
            and (not states or event.state in states)
            and (not kinds or event.kind in kinds)
        ]
        unstored_events = takewhile(
            lambda event: (event["unix_s"], event["kind"], event["state"]) not in stored_keys, recent_events
        )
        return [*unstored_events, *map(_convert_event_row, rows)][:limit]

    def _serialize_alarm_peak(self, event: dict[str, Any], rows: list[PeakRow], end_s: float) -> dict[str, Any]:
        """Return the fields of the highest count between the raising `event` and `end_s`, given the stored `rows`."""
        start_s = event["unix_s"]
        candidates = rows + [
            PeakRow(point.peak, point.peak_unix_s, point.uncertainty)
            for point in self._recent_buffer.get_points(event["place"])
            if point.weight and point.unix_s + point.duration_s > start_s and point.unix_s <= end_s
        ]
        own_candidates = [row for row in candidates if start_s <= row.unix_s <= end_s]
        if not own_candidates:
            return {"peak": None, "peak_time": None, "peak_uncertainty": None}
        peak = max(own_candidates, key=lambda row: (round(row.peak, 3), -row.unix_s))
        uncertainty = Uncertainty(peak.uncertainty)
        if any(round(row.peak, 3) > round(peak.peak, 3) for row in candidates):
            uncertainty |= Uncertainty.MAY_BE_LOW  # A higher peak just outside the span hides the rest of its row.
        return {
            "peak": round_optional(peak.peak),
            "peak_time": format_iso_time(peak.unix_s),
            "peak_uncertainty": uncertainty.label,
        }

    def _convert_rollup(self, rollup: CountRollup, bucket_s: int) -> TimeSeriesPoint:
        # The rows of formats 1 to 4 have no end, and last slightly longer than the interval.
        estimated_s = self._row_interval_s + bucket_s if self._row_interval_s >= bucket_s else 0
        has_counts = rollup.counted and rollup.peak is not None
        crossings = Crossings(rollup.start_s, rollup.crossed_in or 0, rollup.crossed_out or 0)
        return TimeSeriesPoint(
            unix_s=rollup.start_s,
            duration_s=estimated_s if rollup.end_s is None else rollup.end_s - rollup.start_s,
            uncertainty=rollup.uncertainty if has_counts or rollup.crossed_in is None else rollup.crossed_uncertainty,
            count_integral=rollup.total * self._row_interval_s,
            weight=rollup.counted * self._row_interval_s,
            peak=-math.inf if rollup.peak is None else rollup.peak,
            peak_unix_s=rollup.peak_s,
            crossings=None if rollup.crossed_in is None else (crossings,),
        )


def _query_peak_rows(database: sqlite3.Connection, spans: Sequence[tuple[str, float, float]]) -> list[list[PeakRow]]:
    """Return candidates for the peak of each place, start and end in `spans`.

    They include the highest row whose peak lies in the span, and the higher rows that only overlap the span.
    """
    reader, rows_by_span = PeriodReader(database, [place for place, _, _ in spans]), []
    for place, start_s, end_s in spans:
        rows = []
        for since_s, until_s in _list_peak_ranges_s(reader, place, start_s, end_s):
            for row in iter_peak_rows(database, place, since_s, until_s):
                rows.append(row)
                if start_s <= row.unix_s <= end_s:
                    break
        rows_by_span.append(rows)
    return rows_by_span


def _list_peak_ranges_s(reader: PeriodReader, place: str, start_s: float, end_s: float) -> list[tuple[float, float]]:
    """Return the parts of the span that can contain its peak: both ends, and the peak of the rollups in between."""
    if end_s - start_s <= HOUR_S:
        return [(start_s, end_s)]
    first_s = math.ceil(start_s / QUARTER_HOUR_S) * QUARTER_HOUR_S
    last_s = min(end_s, MAX_UNIX_S) // QUARTER_HOUR_S * QUARTER_HOUR_S
    [peak_s] = reader.query_intervals(place, np.array([first_s, last_s], float), first_s, last_s).peak_s.tolist()
    return [(start_s, first_s), (last_s, end_s)] + ([] if math.isnan(peak_s) else [(peak_s, peak_s)])


def _convert_periods(periods: Periods) -> list[TimeSeriesPoint]:
    points = []
    for index in np.flatnonzero(periods.recorded_s).tolist():
        start_s, inward, outward = (
            float(column[index]) for column in (periods.start_s, periods.inward, periods.outward)
        )
        point = TimeSeriesPoint(
            unix_s=start_s,
            duration_s=0,
            uncertainty=Uncertainty.MAY_BE_LOW.value,
            crossings=None if math.isnan(inward) else (Crossings(start_s, int(inward), int(outward)),),
        )
        if not math.isnan(mean := float(periods.mean[index])):
            weight, peak_s = float(periods.counted_s[index]), float(np.nan_to_num(periods.peak_s[index], nan=start_s))
            peak = float(periods.peak[index])
            point = point._replace(count_integral=mean * weight, weight=weight, peak=peak, peak_unix_s=peak_s)
        if point.weight or point.crossings:
            point = point._replace(uncertainty=int(periods.uncertainty[index]))
        points.append(point)
    return points


def _convert_recent_point(
    point: TimeSeriesPoint, next_point: TimeSeriesPoint | None, stored_end_s: float
) -> TimeSeriesPoint:
    """Return `point` weighted by its duration, without the crossings of the stored rows that end at `stored_end_s`."""
    weight = BUCKET_DURATION_S if point.weight else 0
    return point._replace(
        # An outage has its own points, so an empty bucket only means that the camera is slow.
        duration_s=max(point.duration_s, next_point.unix_s - point.unix_s if next_point else 0),
        count_integral=point.count_integral / (point.weight or 1) * weight,
        weight=weight,
        crossings=point.crossings and tuple(item for item in point.crossings if item.unix_s >= stored_end_s - 1e-5),
    )


def _select_bucket_duration_s(range_s: float) -> int:
    bucket_s = BUCKET_DURATION_S * max(1, round(range_s / _TARGET_POINT_COUNT / BUCKET_DURATION_S))
    # Multiples of a quarter hour are read from the database's rollups.
    if bucket_s > HOUR_S / 2:
        return HOUR_S * math.ceil(bucket_s / HOUR_S)
    if bucket_s > QUARTER_HOUR_S * 2 / 3:
        return QUARTER_HOUR_S * round(bucket_s / QUARTER_HOUR_S)
    return bucket_s


def _serialize_point(point: TimeSeriesPoint) -> dict[str, Any]:
    crossings = point.crossings
    return {
        "time": format_iso_time(point.unix_s),
        "duration_s": point.duration_s,
        "mean": round_optional(point.count_integral / point.weight) if point.weight else None,
        "peak": round_optional(point.peak) if point.weight else None,
        "peak_time": format_iso_time(point.peak_unix_s) if point.weight else None,
        "in": None if crossings is None else sum(item.inward for item in crossings),
        "out": None if crossings is None else sum(item.outward for item in crossings),
        "complete": not point.uncertainty,
        "uncertainty": Uncertainty(point.uncertainty).label,
    }


def _convert_event_row(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a `row` of the events table to the fields of `Event.to_dict`."""
    return row | {
        "time": format_iso_time(row["unix_s"]),
        "doubts": [row["doubts"]] if row["doubts"] else [],
        "doubt_codes": (row["doubt_codes"] or "").split(),
    }

"""Report data from a site's history, which is read from one snapshot while the site may be writing to it.

A short range is read from the count rows. A range whose rows are too many or have expired is read from the rollups.
"""

import heapq
import math
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timezone, tzinfo
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.report.aggregation import AGGREGATED_MEASURES, Aggregator
from runtime.report.alarms import attach_settings_changes, build_alarm_logs
from runtime.report.history_rows import convert_count_rows, convert_rollups
from runtime.report.report_data import COUNTED_KINDS, ReportData
from runtime.report.time_format import TimeFormatter, TimeSpan, format_duration
from runtime.storage.database import open_history
from runtime.storage.durations import DAY_S, GAP_TOLERANCE_S, QUARTER_HOUR_S
from runtime.storage.footfall import MAX_RANGE_DAYS, FootfallSummary, summarize_footfall
from runtime.storage.history_reader import HistoryReader
from runtime.storage.local_periods import format_local_time, validate_time_range
from runtime.storage.period_reader import PeriodReader
from runtime.storage.queries import query_events
from runtime.storage.row_columns import CROSSING_COLUMNS, iter_column_batches

DEFAULT_MAX_ROW_COUNT = 200_000

_MAX_DAYS_WITH_HOURLY_BARS = 14.1  # Two weeks may contain a repeated hour.
_MAX_DAYS_WITH_DAILY_BARS = 125
_MAX_FUTURE_FOOTFALL_DAYS = 366

_METHOD_NOTES = (
    "The numbers are those that the site counted as it ran. A peak is the highest count of any one frame, and the "
    "history knows its time to within one of its intervals.",
    "The history keeps no images. It marks a count that had a quality flag, but gives the reason only with an alarm.",
)
_ROLLUPS_NOTE = (
    "This range was read from quarter-hour rollups, so the start and the end of a gap are accurate to 15 min, and "
    "speeds, waiting times and the exact causes of gaps are omitted. {remedy}"
)
_LEGACY_FORMAT_NOTE = "Some rows were written by an earlier release, which stored a flagged count like any other."
_FORMAT_1_NOTE = (
    "Some rows are in the history's first format, which calls an interval good if any frame in it was counted. "
    "The time without a trustworthy count may therefore be longer than stated."
)
_MAY_BE_HIGH_WARNING = (
    "The crossings of {places} may be too high. Either rows overlap in time, as when a recording is counted twice "
    "or the clock is set back, or a camera had a fault."
)
_ENDS_EARLY_WARNING = "The history ends {duration} before the time given with --to, so the report ends there too."
_FOOTFALL_LIMIT_WARNING = (
    f"The bars, days, heat maps and changes cover only the last {MAX_RANGE_DAYS:,} days. The totals cover all the time."
)


@dataclass(frozen=True)
class HistoryOptions:
    """The options of a report on a history, apart from its time range."""

    time_zone: tzinfo = timezone.utc
    """The zone whose hours and days divide the footfall."""
    compare: str = "previous"
    """The earlier range beside which the footfall is shown, as `summarize_footfall` takes it."""
    max_row_count: int | None = DEFAULT_MAX_ROW_COUNT
    """The number of count rows above which the rollups are read instead, or None for no limit."""
    min_end_s: float = -math.inf
    """A Unix time up to which the report extends even if the history ends earlier, as missed time."""


def query_history_span(path: Path) -> TimeSpan:
    """Return the time span of all data in the history at `path`, or raise `UserError` if it has none."""
    with open_history(path) as database:
        return _query_data_span(HistoryReader(database), PeriodReader(database), path)


def build_history_report(
    path: Path, since_s: float | None = None, until_s: float | None = None, options: HistoryOptions | None = None
) -> ReportData:
    """Return a report on the rows of the history at `path` that start in [`since_s`, `until_s`).

    The bounds are Unix times, and default to the start and the end of the history. The span ends at the last row at
    the latest, because nothing is known about the time after it. A later `until_s` makes crossings lower bounds.
    """
    options = options or HistoryOptions()
    with open_history(path) as database:
        row_reader, period_reader = HistoryReader(database), PeriodReader(database)
        data_span = _query_data_span(row_reader, period_reader, path)
        end_s = max(data_span.end_s, options.min_end_s)
        until_s = end_s if until_s is None else until_s
        span = TimeSpan(data_span.start_s if since_s is None else since_s, min(until_s, end_s))
        report = ReportData(path.name, span, [], [], list(_METHOD_NOTES), device=_query_device(row_reader))
        expiry_s = period_reader.query_expiry_time_s()
        if expiry_s is not None and expiry_s > span.start_s:
            report.expired_until_s = min(expiry_s, span.end_s)
        aggregators = []
        if span.length_s > 0:
            validate_time_range(span.start_s, until_s, options.time_zone)
            aggregators = _aggregate_places(report, row_reader, period_reader, options.max_row_count)
        if not aggregators:
            first, last = (
                format_local_time(time_s, options.time_zone) for time_s in (data_span.start_s, data_span.end_s)
            )
            raise UserError(
                f"the history file {path} has no rows between --from and --to",
                f"choose a range within {first} and {last}",
            )
        report.places = [aggregator for aggregator in aggregators if aggregator.kind in COUNTED_KINDS]
        report.flow_places = [
            aggregator for aggregator in aggregators if aggregator.kind not in COUNTED_KINDS or aggregator.measures
        ]
        report.footfall = _summarize_lines(report, period_reader, until_s, options)
        alarm_span = TimeSpan(report.expired_until_s or span.start_s, min(span.end_s, data_span.end_s))
        report.alarm_span = alarm_span
        report.alarms = build_alarm_logs(_iter_alarm_events(database, row_reader, span), alarm_span, rules={})
        attach_settings_changes(report.alarms, row_reader.iter_audit_events(span.start_s, span.end_s), span)
    if until_s > end_s + GAP_TOLERANCE_S:
        report.warnings.append(_ENDS_EARLY_WARNING.format(duration=format_duration(until_s - end_s)))
        for aggregator in aggregators:
            aggregator.is_span_truncated = True
    _add_warnings(report, data_span, TimeFormatter(options.time_zone))
    return report


def _query_data_span(row_reader: HistoryReader, period_reader: PeriodReader, path: Path) -> TimeSpan:
    """Return the span of the history's data, which is exact at each end that has count rows."""
    time_range_s = period_reader.query_time_range()
    if not time_range_s:
        raise UserError(f"the history file {path} has no rows yet", "run the site first, or specify another file")
    first_s, last_s = time_range_s
    first_row_s = min((row_reader.query_first_time_s(place) for place in row_reader.places), default=math.inf)
    last_row_s = max((_query_end_time_s(row_reader, place) for place in row_reader.places), default=-math.inf)
    expiry_s = period_reader.query_expiry_time_s()
    return TimeSpan(
        first_row_s if expiry_s is None and first_row_s < first_s + QUARTER_HOUR_S else first_s,
        last_row_s if last_row_s >= last_s - QUARTER_HOUR_S else last_s,
    )


def _query_end_time_s(reader: HistoryReader, place: str) -> float:
    """Return the Unix time at which the last row of `place` ends."""
    last_start_s = reader.query_last_time_s(place)
    batches = iter_column_batches(reader, place, last_start_s, last_start_s)
    return max(float(columns["end_s"][-1]) for columns in batches)


def _query_device(reader: HistoryReader) -> str | None:
    """Return the `device` of the latest count row, or None if there is no row."""
    if not reader.places:
        return None
    last_s, place = max((reader.query_last_time_s(place), place) for place in reader.places)
    device: str | None = reader.query_count_rows(place, last_s, last_s, ["device"], (0, 0)).fetchone()[0]
    return device


def _iter_alarm_events(database: sqlite3.Connection, reader: HistoryReader, span: TimeSpan) -> Iterator[dict[str, Any]]:
    """Yield the alarms' state changes and their acknowledgements up to the end of `span`, in chronological order."""
    acknowledgements = query_events(database, -math.inf, span.end_s, limit=-1, states=["acknowledged"])
    get_time_s = itemgetter("unix_s")
    return heapq.merge(reader.iter_alarm_events(), sorted(acknowledgements, key=get_time_s), key=get_time_s)


def _aggregate_places(
    report: ReportData, row_reader: HistoryReader, period_reader: PeriodReader, max_row_count: int | None
) -> list[Aggregator]:
    """Return an aggregator for each place that has data in the span of `report`, and add notes to `report`."""
    span = report.span
    if report.expired_until_s is not None:
        remedy = "They remain only for the last keep_days."
    elif max_row_count and period_reader.count_raw_rows(span.start_s, span.end_s, max_row_count + 1) > max_row_count:
        remedy = "A shorter range shows them, as does --all-rows."
    else:
        return [
            _aggregate_count_rows(row_reader, place, kind, span, report.notes)
            for place in row_reader.places
            if (kind := row_reader.query_place_kind(place, span.start_s, span.end_s))
        ]
    report.notes.append(_ROLLUPS_NOTE.format(remedy=remedy))
    aggregators = []
    for place, kind in period_reader.places.items():
        rollups = period_reader.read_rollups(place, span.start_s, span.end_s)
        if len(rollups):
            aggregators.append(aggregator := Aggregator(place, kind, span))
            aggregator.add_rows(convert_rollups(rollups, kind, span))
            aggregator.finalize_gaps()
    return aggregators


def _aggregate_count_rows(reader: HistoryReader, place: str, kind: str, span: TimeSpan, notes: list[str]) -> Aggregator:
    """Aggregate the rows of `place` in `span`, and append any limitation of those rows to `notes`."""
    aggregator = Aggregator(place, kind, span)
    measures = reader.query_populated_columns(place, span.start_s, span.end_s, AGGREGATED_MEASURES)
    extra_columns = [*measures, *(CROSSING_COLUMNS if kind == "line" else ())]
    for columns in iter_column_batches(reader, place, span.start_s, span.end_s, extra_columns):
        in_span = (columns["unix_s"] >= span.start_s) & (columns["unix_s"] < span.end_s)
        for column, note in (("coverage", _FORMAT_1_NOTE), ("duration_s", _LEGACY_FORMAT_NOTE)):
            if np.isnan(columns[column][in_span]).any() and note not in notes:
                notes.append(note)
        aggregator.add_rows(convert_count_rows(columns, kind, measures))
    aggregator.finalize_gaps()
    return aggregator


def _summarize_lines(
    report: ReportData, reader: PeriodReader, until_s: float, options: HistoryOptions
) -> dict[str, FootfallSummary]:
    """Return the footfall of each line and group of lines of `report`.

    The range extends to the requested `until_s`, so that a week that is still running is compared with a whole week.
    """
    span, max_range_s = report.span, MAX_RANGE_DAYS * DAY_S
    since_s = max(span.start_s, span.end_s - max_range_s)
    if until_s > min(since_s + max_range_s, span.end_s + _MAX_FUTURE_FOOTFALL_DAYS * DAY_S):
        until_s = span.end_s
    if report.lines and since_s > span.start_s:
        report.warnings.append(_FOOTFALL_LIMIT_WARNING)
    day_count = (until_s - since_s) / DAY_S
    by = (
        "hour"
        if day_count <= _MAX_DAYS_WITH_HOURLY_BARS
        else "day"
        if day_count <= _MAX_DAYS_WITH_DAILY_BARS
        else "week"
    )
    return {
        line.place: summarize_footfall(reader, line.place, since_s, until_s, options.time_zone, by, options.compare)
        for line in report.lines
    }


def _add_warnings(report: ReportData, data_span: TimeSpan, formatter: TimeFormatter) -> None:
    """Add warnings about a history that covers only part of the span, and about crossings that may be too high."""
    if data_span.start_s > report.span.start_s + QUARTER_HOUR_S:
        report.warnings.append(f"The history begins only at {formatter.format_time(data_span.start_s)}.")
    if data_span.end_s < report.span.end_s - QUARTER_HOUR_S:
        report.warnings.append(f"The history ends at {formatter.format_time(data_span.end_s)}.")
    overcounted_places = [
        line.place
        for line in report.lines
        if line.bin_crossings and line.crossings_uncertainty & Uncertainty.MAY_BE_HIGH
    ]
    if overcounted_places:
        report.warnings.append(_MAY_BE_HIGH_WARNING.format(places=", ".join(overcounted_places)))

"""The bars, the table of days and the heat map of one line or group of lines, as values for the templates."""

import math
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

import numpy as np

from runtime.common.quality_flags import Uncertainty
from runtime.report.aggregation import Aggregator
from runtime.report.chart import BarValues, CrossingBars
from runtime.report.footfall_totals import FootfallTotal
from runtime.report.number_format import format_count, format_coverage, parse_uncertainty
from runtime.report.time_format import format_duration
from runtime.storage.durations import HOUR_S
from runtime.storage.footfall import (
    MIN_RELIABLE_COVERAGE,
    BusiestHour,
    Crossings,
    DayRow,
    FootfallSummary,
    PreviousRange,
)
from runtime.storage.period_reader import PeriodRow

_HEAT_LEVEL_COUNT = 5
_MIN_SPAN_WITH_HOURLY_BARS_S = 3 * HOUR_S
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


class CrossingsRow(NamedTuple):
    """The text of a table row for one day or range."""

    label: str
    inward: str
    outward: str
    coverage: str
    is_incomplete: bool
    busiest_hour: str = ""
    busiest_count: str = ""


class HeatMap(NamedTuple):
    """For each weekday, the text and the CSS class of 24 cells. `legend` has the labels by CSS class."""

    rows: dict[str, list[tuple[str, str]]]
    legend: dict[str, str]


class FootfallView:
    """Formats the crossings of `line`. `summary` is None for a recording, which has bars only."""

    def __init__(self, line: Aggregator, summary: FootfallSummary | None, is_group: bool) -> None:
        self.line = line
        self.summary = summary
        self.is_group = is_group
        self.total = FootfallTotal.from_lines([line], {line.place: summary} if summary else {})

    @property
    def kind(self) -> str:
        return "group of lines" if self.is_group else "line"

    def build_bars(self) -> CrossingBars:
        """Return bars by local hour, day or week, or shorter ones if the span is short and its rows allow them."""
        line, summary = self.line, self.summary
        is_short = line.span.length_s < _MIN_SPAN_WITH_HOURLY_BARS_S and line.max_row_duration_s <= line.bar_duration_s
        if not summary or (is_short and not summary["previous"]["total"]["coverage"]):
            is_incomplete = line.bar_trusted_s < MIN_RELIABLE_COVERAGE * np.diff(line.bar_edges_s)
            values = BarValues(line.bar_crossings["in"], line.bar_crossings["out"], is_incomplete)
            return CrossingBars(format_duration(line.bar_duration_s), line.bar_edges_s, values)
        periods = summary["periods"]
        starts_s = [datetime.fromisoformat(period["time"]).timestamp() for period in periods]
        edges_s = np.array([*starts_s, starts_s[-1] + periods[-1]["duration_s"]])
        previous = _convert_periods(summary["previous"]["periods"])
        has_previous = np.isfinite(previous.inward).any()
        return CrossingBars(summary["by"], edges_s, _convert_periods(periods), previous if has_previous else None)

    def build_range_rows(self) -> tuple[CrossingsRow, CrossingsRow]:
        """Return the totals of the current range and of the earlier one."""
        assert self.summary
        current, previous = self.summary, self.summary["previous"]
        return (
            _create_crossings_row(format_date_range(current), current["total"]),
            _create_crossings_row(format_date_range(previous), previous["total"]),
        )

    def build_day_rows(self) -> list[CrossingsRow]:
        days = self.summary["days"] if self.summary else []
        return [_create_day_row(day) for day in days]

    def build_busiest_row(self) -> CrossingsRow | None:
        """Return the row of the day that has the busiest hour of the range, or None if nobody was counted."""
        days = self.summary["days"] if self.summary else []
        day = max(days, key=lambda day: _sum_directions(day["busiest_hour"]), default=None)
        return _create_day_row(day) if day and day["busiest_hour"] else None

    def build_heat_map(self) -> HeatMap | None:
        """Return the heat map of the weekdays in the range, or None if no hour was counted reliably."""
        if not self.summary or not any(map(any, self.summary["heat_map"])):
            return None
        weekdays = sorted({date.fromisoformat(day["date"]).weekday() for day in self.summary["days"]})
        values = {
            _WEEKDAYS[weekday]: [
                cell["in"] + cell["out"] if cell else None for cell in self.summary["heat_map"][weekday]
            ]
            for weekday in weekdays
        }
        level_width = math.ceil(max(1, *(value or 0 for row in values.values() for value in row)) / _HEAT_LEVEL_COUNT)
        rows = {weekday: [_format_heat_cell(value, level_width) for value in row] for weekday, row in values.items()}
        legend = {"h0": "0"} | {
            f"h{level}": f"up to {level * level_width:,}" for level in range(1, _HEAT_LEVEL_COUNT + 1)
        }
        if any(None in row for row in values.values()):
            legend["hatched"] = "never counted in full"
        return HeatMap(rows, legend)


def format_date_range(time_range: FootfallSummary | PreviousRange) -> str:
    """Return the first and the last local day of `time_range`."""
    first_date = datetime.fromisoformat(time_range["since"]).date()
    last_date = max(first_date, (datetime.fromisoformat(time_range["until"]) - timedelta(seconds=1)).date())
    return " to ".join(map(_format_date, dict.fromkeys((first_date, last_date))))


def _format_date(day: date) -> str:
    return f"{_WEEKDAYS[day.weekday()]} {day}"


def _is_incomplete(row: Crossings | PeriodRow) -> bool:
    may_be_high = parse_uncertainty(row["uncertainty"]) in (Uncertainty.MAY_BE_HIGH, Uncertainty.UNKNOWN)
    return row["coverage"] < MIN_RELIABLE_COVERAGE or may_be_high


def _convert_periods(periods: Sequence[PeriodRow | None]) -> BarValues:
    return BarValues(
        inward=np.array([period["in"] if period else None for period in periods], float),
        outward=np.array([period["out"] if period else None for period in periods], float),
        is_incomplete=np.array([not period or _is_incomplete(period) for period in periods]),
    )


def _sum_directions(hour: BusiestHour | None) -> int:
    return (hour["in"] or 0) + (hour["out"] or 0) if hour else 0


def _create_crossings_row(label: str, crossings: Crossings) -> CrossingsRow:
    uncertainty = parse_uncertainty(crossings["uncertainty"])
    inward, outward = format_count(crossings["in"], uncertainty), format_count(crossings["out"], uncertainty)
    return CrossingsRow(label, inward, outward, format_coverage(crossings["coverage"]), _is_incomplete(crossings))


def _create_day_row(day: DayRow) -> CrossingsRow:
    row = _create_crossings_row(_format_date(date.fromisoformat(day["date"])), day)
    if not (hour := day["busiest_hour"]):
        return row
    count = format_count(_sum_directions(hour), parse_uncertainty(hour["uncertainty"]))
    return row._replace(busiest_hour=f"{datetime.fromisoformat(hour['time']):%H:%M}", busiest_count=count)


def _format_heat_cell(value: float | None, level_width: int) -> tuple[str, str]:
    if value is None:
        return "?", "hatched"
    text = f"{value / 1000:.0f}k" if value >= 9999.5 else f"{value:.1f}" if 0 < value < 0.95 else f"{value:.0f}"
    return text, f"h{math.ceil(value / level_width)}"

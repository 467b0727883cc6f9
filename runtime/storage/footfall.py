"""Summaries of a place's crossings for the page and the report: days, a heat map, and a comparison of two ranges."""

import math
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.storage.durations import DAY_S, HOUR_S
from runtime.storage.local_periods import compute_period_bounds, format_local_time, validate_time_range
from runtime.storage.period_reader import (
    PeriodReader,
    PeriodRow,
    Periods,
    aggregate_rollups,
    convert_to_optional,
    get_uncertainty_labels,
    round_coverage,
    serialize_periods,
)
from runtime.storage.rollup_arrays import Rollups, find_group_starts
from runtime.storage.row_columns import Column

MAX_RANGE_DAYS = 1100
MIN_RELIABLE_COVERAGE = 0.99
"""The coverage that an hour needs to be part of the heat map or of a comparison."""

_FIXED_SHIFTS_DAYS = {"week": 7, "year": 364}
COMPARE_CHOICES = ("previous", *_FIXED_SHIFTS_DAYS)
_HOURS_PER_WEEK = 7 * 24
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday.

Crossings = TypedDict("Crossings", {"in": int | None, "out": int | None, "coverage": float, "uncertainty": str})
HeatMapCell = TypedDict("HeatMapCell", {"in": float, "out": float, "hour_count": int})


class BusiestHour(Crossings):
    """The hour of a day in which most people crossed, in both directions together."""

    time: str


class DayRow(Crossings):
    """The crossings of one local day. `busiest_hour` is None if nobody was counted."""

    date: str
    busiest_hour: BusiestHour | None


class PreviousRange(TypedDict):
    """The range that is `shift_days` local days earlier. `periods` is parallel to those of the current range."""

    since: str
    until: str
    shift_days: int
    periods: list[PeriodRow | None]
    total: Crossings


class DirectionComparison(TypedDict):
    """The crossings in one direction. `change` is relative to `previous`, and None if that is 0."""

    current: int
    previous: int
    change: float | None


Comparison = TypedDict(
    "Comparison", {"hour_count": int, "coverage": float, "in": DirectionComparison, "out": DirectionComparison}
)
"""The sums over the local hours that are reliable in both ranges. `coverage` is their fraction of the current range."""


class FootfallSummary(TypedDict):
    """The JSON object that `summarize_footfall` returns."""

    place: str
    time_zone: str
    by: str
    since: str
    until: str
    periods: list[PeriodRow]
    total: Crossings
    days: list[DayRow]
    heat_map: list[list[HeatMapCell | None]]
    """The mean crossings in a reliable hour, by weekday from Monday and by local hour."""
    previous: PreviousRange
    comparison: Comparison | None


class _LocalHours(NamedTuple):
    periods: Periods
    numbers: NDArray[np.int64]  # Hours since 1970 on the local clock. A repeated hour has its number twice.
    is_repeated: NDArray[np.bool_]
    is_reliable: NDArray[np.bool_]


def summarize_footfall(
    reader: PeriodReader,
    place: str,
    since_s: float,
    until_s: float,
    time_zone: tzinfo,
    by: str = "hour",
    compare: str = "previous",
) -> FootfallSummary:
    """Return the crossings of `place` in [`since_s`, `until_s`), beside those of an earlier range.

    `by` is the unit of `periods`. `compare` selects the earlier range: "previous" shifts the range by the number of
    local days that it touches, "week" by 7 days, and "year" by 364 days, which preserves the weekdays.
    """
    validate_time_range(since_s, until_s, time_zone)
    if (range_days := (until_s - since_s) / DAY_S) > MAX_RANGE_DAYS:
        raise UserError(
            f"the range has {math.ceil(range_days):,} days, and the limit for footfall is {MAX_RANGE_DAYS:,}",
            "give a shorter range",
        )
    if compare not in COMPARE_CHOICES:
        raise UserError(f"compare is {compare!r}", "give previous, week or year")
    bounds_s = compute_period_bounds(since_s, until_s, by, time_zone)
    day_bounds_s = compute_period_bounds(since_s, until_s, "day", time_zone)
    shift_days = _FIXED_SHIFTS_DAYS.get(compare, len(day_bounds_s) - 1)
    previous_range_s = (_shift_time_s(since_s, shift_days, time_zone), _shift_time_s(until_s, shift_days, time_zone))
    if previous_range_s[0] >= previous_range_s[1]:  # The clock skipped or repeated this time on the earlier day.
        previous_range_s = (previous_range_s[0], previous_range_s[0] + 1)

    rollups, previous_rollups = (
        reader.read_rollups(place, *range_s) for range_s in ((since_s, until_s), previous_range_s)
    )
    hours = _aggregate_hours(rollups, since_s, until_s, time_zone)
    previous_hours = _aggregate_hours(previous_rollups, *previous_range_s, time_zone)
    previous_indices = _match_hours(hours, previous_hours, shift_days)
    previous_rows: list[PeriodRow | None]
    if by == "hour":
        hour_rows = serialize_periods(previous_hours.periods, place, time_zone)
        previous_rows = [hour_rows[index] if index >= 0 else None for index in previous_indices.tolist()]
    else:
        previous_bounds_s = np.array([_shift_time_s(bound_s, shift_days, time_zone) for bound_s in bounds_s.tolist()])
        previous_rows = [*serialize_periods(aggregate_rollups(previous_rollups, previous_bounds_s), place, time_zone)]
    return {
        "place": place,
        "time_zone": str(time_zone),
        "by": by,
        "since": format_local_time(since_s, time_zone),
        "until": format_local_time(until_s, time_zone),
        "periods": serialize_periods(aggregate_rollups(rollups, bounds_s), place, time_zone),
        "total": _compute_total(rollups, since_s, until_s),
        "days": _create_day_rows(aggregate_rollups(rollups, day_bounds_s), hours.periods, time_zone),
        "heat_map": _compute_heat_map(hours),
        "previous": {
            "since": format_local_time(previous_range_s[0], time_zone),
            "until": format_local_time(previous_range_s[1], time_zone),
            "shift_days": shift_days,
            "periods": previous_rows,
            "total": _compute_total(previous_rollups, *previous_range_s),
        },
        "comparison": _compare_hours(hours, previous_hours, previous_indices, until_s - since_s),
    }


def _shift_time_s(unix_s: float, day_count: int, time_zone: tzinfo) -> float:
    """Return the Unix time that has the local time of day of `unix_s`, `day_count` days earlier."""
    local_time = datetime.fromtimestamp(unix_s, time_zone)
    day_start_s = local_time.replace(hour=0, minute=0, second=0, microsecond=0, fold=0).timestamp()
    if unix_s == day_start_s:  # A day starts at 01:00 where daylight saving time skips midnight.
        local_time = local_time.replace(hour=0, minute=0)
    return (local_time - timedelta(days=day_count)).timestamp()


def _aggregate_hours(rollups: Rollups, since_s: float, until_s: float, time_zone: tzinfo) -> _LocalHours:
    periods = aggregate_rollups(rollups, compute_period_bounds(since_s, until_s, "hour", time_zone))
    may_be_high = periods.crossed_uncertainty & Uncertainty.MAY_BE_HIGH.value > 0
    is_reliable = (periods.crossing_coverage >= MIN_RELIABLE_COVERAGE) & ~may_be_high
    return _LocalHours(periods, *_number_local_hours(since_s, until_s, time_zone), is_reliable)


@lru_cache(maxsize=2)
def _number_local_hours(since_s: float, until_s: float, time_zone: tzinfo) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the fields `numbers` and `is_repeated` of `_LocalHours`, which are the same for every place."""
    starts_s = compute_period_bounds(since_s, until_s, "hour", time_zone)[:-1]
    local_times = [datetime.fromtimestamp(start_s, time_zone) for start_s in starts_s.tolist()]
    offsets_s = np.array([(time.utcoffset() or timedelta()).total_seconds() for time in local_times])
    return ((starts_s + offsets_s) // HOUR_S).astype(np.int64), np.array([time.fold for time in local_times], bool)


def _match_hours(hours: _LocalHours, previous_hours: _LocalHours, shift_days: int) -> NDArray[np.intp]:
    """Return for each of `hours` the index of the same local hour in `previous_hours`, or -1 if there is none."""
    _, indices, previous_indices = np.intersect1d(
        2 * (hours.numbers - 24 * shift_days) + hours.is_repeated,
        2 * previous_hours.numbers + previous_hours.is_repeated,
        return_indices=True,
    )
    matches = np.full(len(hours.numbers), -1)
    matches[indices] = previous_indices
    return matches


def _compare_hours(
    hours: _LocalHours, previous_hours: _LocalHours, previous_indices: NDArray[np.intp], range_s: float
) -> Comparison | None:
    current, previous = hours.periods, previous_hours.periods
    durations_s = current.end_s - current.start_s
    is_compared = hours.is_reliable & (previous_indices >= 0) & previous_hours.is_reliable[previous_indices]
    is_compared &= durations_s == (previous.end_s - previous.start_s)[previous_indices]
    if not is_compared.any():
        return None

    def compare_direction(current_values: Column, previous_values: Column) -> DirectionComparison:
        current_sum = int(current_values[is_compared].sum())
        previous_sum = int(previous_values[previous_indices[is_compared]].sum())
        change = round(current_sum / previous_sum - 1, 4) if previous_sum else None
        return {"current": current_sum, "previous": previous_sum, "change": change}

    return {
        "hour_count": int(is_compared.sum()),
        "coverage": round_coverage(np.array([min(1, durations_s[is_compared].sum() / range_s)], float))[0],
        "in": compare_direction(current.inward, previous.inward),
        "out": compare_direction(current.outward, previous.outward),
    }


def _compute_total(rollups: Rollups, since_s: float, until_s: float) -> Crossings:
    return _serialize_crossings(aggregate_rollups(rollups, np.array([since_s, until_s], float)))[0]


def _serialize_crossings(periods: Periods, indices: NDArray[np.intp] | slice = slice(None)) -> list[Crossings]:
    columns = zip(
        convert_to_optional(periods.inward[indices], int),
        convert_to_optional(periods.outward[indices], int),
        round_coverage(periods.crossing_coverage[indices]),
        get_uncertainty_labels(periods.crossed_uncertainty[indices]),
        strict=True,
    )
    return [
        {"in": inward, "out": outward, "coverage": coverage, "uncertainty": uncertainty}
        for inward, outward, coverage, uncertainty in columns
    ]


def _create_day_rows(days: Periods, hours: Periods, time_zone: tzinfo) -> list[DayRow]:
    day_indices = np.searchsorted(days.end_s, hours.start_s, "right")
    people_counts = np.nan_to_num(hours.inward + hours.outward)
    busiest_indices = np.lexsort((-people_counts, day_indices))[find_group_starts(day_indices)]
    rows: list[DayRow] = []
    for start_s, day, index, hour in zip(
        days.start_s.tolist(),
        _serialize_crossings(days),
        busiest_indices.tolist(),
        _serialize_crossings(hours, busiest_indices),
        strict=True,
    ):
        busiest_hour: BusiestHour = {"time": format_local_time(hours.start_s[index], time_zone), **hour}
        date = datetime.fromtimestamp(start_s, time_zone).date().isoformat()
        rows.append({"date": date, **day, "busiest_hour": busiest_hour if people_counts[index] else None})
    return rows


def _compute_heat_map(hours: _LocalHours) -> list[list[HeatMapCell | None]]:
    periods, is_reliable = hours.periods, hours.is_reliable
    cell_indices = (hours.numbers[is_reliable] + 24 * _EPOCH_WEEKDAY) % _HOURS_PER_WEEK
    inward, outward, durations_h, hour_counts = (
        np.bincount(cell_indices, values[is_reliable], _HOURS_PER_WEEK).tolist()
        for values in (periods.inward, periods.outward, (periods.end_s - periods.start_s) / HOUR_S, is_reliable)
    )
    cells: list[HeatMapCell | None] = [
        {"in": round(in_sum / duration_h, 3), "out": round(out_sum / duration_h, 3), "hour_count": int(hour_count)}
        if hour_count
        else None
        for in_sum, out_sum, duration_h, hour_count in zip(inward, outward, durations_h, hour_counts, strict=True)
    ]
    return [cells[start : start + 24] for start in range(0, _HOURS_PER_WEEK, 24)]

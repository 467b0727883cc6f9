"""The query of a place's counts and crossings by local hour, day or week, for the command, the API and the report."""

import math
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import tzinfo
from difflib import get_close_matches
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.storage.durations import GAP_TOLERANCE_S, QUARTER_HOUR_S
from runtime.storage.history_reader import HistoryReader
from runtime.storage.local_periods import compute_period_bounds, format_local_time
from runtime.storage.place_names import PlaceNames, iter_place_ids
from runtime.storage.rollup_arrays import ROLLUP_DTYPE, Rollups, find_group_starts, iter_row_rollups, reduce_rollups
from runtime.storage.rollup_table import query_stored_kind, query_stored_times_s, read_rollups
from runtime.storage.row_columns import Column
from runtime.storage.schema import has_table

PeriodRow = TypedDict(
    "PeriodRow",
    {
        "time": str,
        "place": str,
        "mean": float | None,
        "peak": float | None,
        "in": int | None,
        "out": int | None,
        "coverage": float,
        "uncertainty": str,
        "duration_s": int,
    },
)
"""One period in JSON or CSV. The keys are in the order of the CSV columns."""

_MAX_LISTED_PLACES = 5
_UNCERTAINTY_LABELS = np.array([Uncertainty(value).label for value in range(Uncertainty.UNKNOWN + 1)], object)


@dataclass(frozen=True)
class Periods:
    """Consecutive periods of one place, as columns of equal length. A value that was not measured is NaN."""

    start_s: Column
    end_s: Column
    mean: Column
    peak: Column
    peak_s: Column
    peak_per_m2: Column
    inward: Column
    outward: Column
    coverage: Column
    """The fraction of the whole period that has a complete count, or for a line complete crossings."""
    crossing_coverage: Column
    """The fraction of the whole period in which all crossings were counted."""
    counted_s: Column
    """The time that `mean` is computed over."""
    recorded_s: Column
    """The time in which the site was running and had this place."""
    uncertainty: NDArray[np.uint8]
    """The `Uncertainty` value of the counts, or for a line of the crossings."""
    crossed_uncertainty: NDArray[np.uint8]


class PeriodReader:
    """Aggregates a history of any format into periods, through a connection from `open_history`.

    All times are Unix times in seconds. A range includes `since_s` and excludes `until_s`.

    Attributes:
        places: The kind of each place in the history, by its name, including those whose count rows have expired.
    """

    def __init__(self, database: sqlite3.Connection, site_places: Iterable[str] = ()) -> None:
        """`site_places` are names that are valid in queries even if the history has no data for them yet."""
        self._database = database
        self._row_reader = HistoryReader(database)
        self._place_names = PlaceNames(database)
        kinds = {
            place: self._row_reader.query_place_kind(place, -math.inf, math.inf) for place in self._row_reader.places
        }
        for place_id in iter_place_ids(database, "rollups") if has_table(database, "rollups") else ():
            kinds.setdefault(self._place_names.get_name(place_id), query_stored_kind(database, place_id))
        self.places = {place: kinds[place] or "" for place in sorted(kinds)}
        self._valid_places = {*self.places, *site_places}

    def validate_places(self, places: Iterable[str]) -> None:
        """Raise `UserError`, which lists the most similar names, if one of `places` is unknown."""
        for place in places:
            if place not in self._valid_places:
                names = ", ".join(map(repr, get_close_matches(place, self._valid_places, _MAX_LISTED_PLACES, 0)))
                remedy = f"give one of its places, such as {names}" if names else "run the site first"
                raise UserError(f"the history has no place called {place!r}", remedy)

    def query_time_range(self) -> tuple[float, float] | None:
        """Return the start and the end of all data, extended to whole quarter hours, or None if there is none."""
        starts_s = self._list_outer_rollup_starts_s()
        for place in self._row_reader.places:
            starts_s.append(self._row_reader.query_first_time_s(place) // QUARTER_HOUR_S * QUARTER_HOUR_S)
            for rollups in iter_row_rollups(
                self._row_reader, place, self._row_reader.query_last_time_s(place), math.inf
            ):
                starts_s += rollups["unix_s"].tolist()
        return (min(starts_s), max(starts_s) + QUARTER_HOUR_S) if starts_s else None

    def query_expiry_time_s(self) -> float | None:
        """Return the time before which count rows and alarm events may have expired, or None if none has."""
        if not self._row_reader.places:
            time_range_s = self.query_time_range()
            return time_range_s[1] if time_range_s else None
        rowid, oldest_s = self._database.execute("SELECT rowid, unix_s FROM counts ORDER BY rowid LIMIT 1").fetchone()
        first_row_s = min(map(self._row_reader.query_first_time_s, self._row_reader.places))
        # The rowids start again at 1 once all rows have expired.
        has_older_rollups = any(
            start_s + QUARTER_HOUR_S <= first_row_s for start_s in self._list_outer_rollup_starts_s()
        )
        return oldest_s if rowid > 1 or has_older_rollups else None

    def count_raw_rows(self, since_s: float, until_s: float, limit: int, places: Iterable[str] | None = None) -> int:
        """Return the number of count rows that `places`, or all places, have in the range, up to `limit`."""
        row_count = 0
        for place in {*self._row_reader.places}.intersection(self.places if places is None else places):
            row_count += self._row_reader.count_rows(place, since_s, until_s, limit - row_count)
        return row_count

    def read_rollups(self, place: str, since_s: float, until_s: float) -> Rollups:
        """Return the quarter-hour rollups of `place` in the range, for `aggregate_rollups`."""
        self.validate_places([place])
        return read_rollups(self._database, self._row_reader, place, since_s, until_s)

    def query_periods(self, place: str, since_s: float, until_s: float, by: str, time_zone: tzinfo) -> Periods:
        """Return each local period of the unit `by` that overlaps the range, with the data that lies in the range."""
        return self.query_intervals(place, compute_period_bounds(since_s, until_s, by, time_zone), since_s, until_s)

    def query_intervals(self, place: str, bounds_s: Column, since_s: float, until_s: float) -> Periods:
        """Return the periods between consecutive `bounds_s`, with the data that lies in the range.

        All of `bounds_s` except the first and the last must be multiples of `QUARTER_HOUR_S`.
        """
        rollups = self.read_rollups(place, max(since_s, float(bounds_s[0])), min(until_s, float(bounds_s[-1])))
        return aggregate_rollups(rollups, bounds_s)

    def _list_outer_rollup_starts_s(self) -> list[float]:
        place_ids = map(self._place_names.find_id, self.places)
        return [start_s for place_id in place_ids for start_s in query_stored_times_s(self._database, place_id)]


def aggregate_rollups(rollups: Rollups, bounds_s: Column) -> Periods:
    """Return the periods between consecutive `bounds_s`, which must enclose the data in `rollups`."""
    indices = np.searchsorted(bounds_s[1:], rollups["unix_s"], "right")
    starts = find_group_starts(indices)
    sums = np.zeros(len(bounds_s) - 1, ROLLUP_DTYPE)
    sums["peak"] = sums["peak_s"] = sums["peak_per_m2"] = np.nan
    sums.put(indices[starts], reduce_rollups(rollups, starts))

    durations_s = np.diff(bounds_s)
    coverage = _compute_coverage(sums["complete_s"], durations_s)
    crossing_coverage = _compute_coverage(sums["crossing_complete_s"], durations_s)
    has_count, has_crossings = sums["counted_s"] > 1e-6, sums["has_crossings"]
    low, high, unknown = Uncertainty.MAY_BE_LOW.value, Uncertainty.MAY_BE_HIGH.value, Uncertainty.UNKNOWN.value
    may_lack_crossings = (crossing_coverage < 1) | sums["continues_previous"]
    crossed_uncertainty = sums["crossed_uncertainty"] | low * may_lack_crossings | high * sums["continues_into_next"]
    crossed_uncertainty = np.where(has_crossings, crossed_uncertainty, unknown).astype(np.uint8)
    count_uncertainty = sums["uncertainty"] | low * (sums["counted_s"] < durations_s - GAP_TOLERANCE_S)
    mean = sums["count_integral"] / np.where(has_count, sums["counted_s"], np.nan)
    return Periods(
        start_s=bounds_s[:-1],
        end_s=bounds_s[1:],
        mean=mean,
        # The peak of a row that spans two periods is in only one of them.
        peak=np.fmax(sums["peak"].astype(float).round(3), mean),
        peak_s=sums["peak_s"],
        peak_per_m2=sums["peak_per_m2"].astype(float),
        inward=np.where(has_crossings, sums["inward"], np.nan),
        outward=np.where(has_crossings, sums["outward"], np.nan),
        coverage=coverage * (has_count | has_crossings),
        crossing_coverage=crossing_coverage * has_crossings,
        counted_s=sums["counted_s"],
        recorded_s=sums["recorded_s"],
        uncertainty=np.where(has_count, count_uncertainty, crossed_uncertainty).astype(np.uint8),
        crossed_uncertainty=crossed_uncertainty,
    )


def serialize_periods(periods: Periods, place: str, time_zone: tzinfo) -> list[PeriodRow]:
    """Return a row for each of `periods`. The `uncertainty` of an occupancy applies to its counts and its crossings."""
    uncertainty = periods.uncertainty | periods.crossed_uncertainty * np.isfinite(periods.inward)
    columns = zip(
        periods.start_s.tolist(),
        convert_to_optional(periods.mean.round(3), float),
        convert_to_optional(periods.peak.round(3), float),
        convert_to_optional(periods.inward, int),
        convert_to_optional(periods.outward, int),
        round_coverage(periods.coverage),
        get_uncertainty_labels(uncertainty),
        (periods.end_s - periods.start_s).astype(int).tolist(),
        strict=True,
    )
    return [
        {
            "time": format_local_time(start_s, time_zone),
            "place": place,
            "mean": mean,
            "peak": peak,
            "in": inward,
            "out": outward,
            "coverage": coverage,
            "uncertainty": label,
            "duration_s": duration_s,
        }
        for start_s, mean, peak, inward, outward, coverage, label, duration_s in columns
    ]


def convert_to_optional(values: Column, value_type: type) -> list[Any]:
    """Return `values` as a list of `value_type`, with None for NaN."""
    objects = np.nan_to_num(values).astype(value_type).astype(object)
    objects[np.isnan(values)] = None
    return list(objects)


def round_coverage(coverage: Column) -> list[float]:
    """Return `coverage` with three decimals. A partial coverage is never rounded to 0 or 1."""
    is_partial = (coverage > 0) & (coverage < 1)
    return list(np.where(is_partial, coverage.round(3).clip(0.001, 0.999), coverage).tolist())


def get_uncertainty_labels(values: NDArray[np.uint8]) -> list[str]:
    """Return the label of each of the `Uncertainty` `values`."""
    return list(_UNCERTAINTY_LABELS[values])


def _compute_coverage(complete_s: Column, durations_s: Column) -> Column:
    return np.where(complete_s >= durations_s - GAP_TOLERANCE_S, 1, complete_s.round(4).clip(min=0) / durations_s)

"""Aggregation of a place's count rows into time buckets of equal length. A row belongs to the bucket of its start.

These queries read `counts`, for ranges of a few days. `runtime.storage.period_reader` serves longer ones.
"""

import math
import sqlite3
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from runtime.common.quality_flags import Uncertainty
from runtime.storage.durations import GAP_TOLERANCE_S
from runtime.storage.place_names import PlaceNames
from runtime.storage.schema import get_column_expressions

_BITWISE_OR = "(total({0} & 1) > 0) | 2 * (total({0} & 2) > 0)"
# Rows of formats 1 to 4 have no duration_s. A bucket with such a row has no end_s, and is not checked for gaps.
_AGGREGATE_TEMPLATE = """
    SELECT start_s, end_s,
           coalesce((SELECT {peak_unix_s} FROM counts WHERE place = :place AND unix_s BETWEEN start_s AND last_s
                     AND peak = highest ORDER BY unix_s LIMIT 1), start_s),
           highest, mean_total, counted, inward, outward, count_flags, crossing_flags, end_s - start_s - covered_s
    FROM (
        SELECT min(unix_s) AS start_s, max(unix_s) AS last_s, max(peak) AS highest, total(mean) AS mean_total,
               CASE WHEN count({duration_s}) = count(*) THEN max(unix_s + {duration_s}) END AS end_s,
               total({duration_s}) AS covered_s, count(mean) AS counted,
               sum({crossed_in}) AS inward, sum({crossed_out}) AS outward,
               {count_flags} AS count_flags, {crossing_flags} AS crossing_flags
        FROM counts WHERE place = :place AND unix_s >= :since_s AND unix_s < :until_s
        GROUP BY CAST(unix_s / :step_s AS INTEGER)
    )"""


class CountRollup(NamedTuple):
    """The aggregate of the count rows in one time bucket."""

    start_s: float  # The start of the first row.
    end_s: float | None  # The end of the last row, or None if the rows have no durations.
    peak_s: float  # The time of the peak, or start_s if there is no peak.
    peak: float | None
    total: float  # The sum of the rows' means.
    counted: int  # The number of rows that have a mean.
    crossed_in: int | None
    crossed_out: int | None
    uncertainty: int  # The `Uncertainty` of the counts.
    crossed_uncertainty: int


class PeakRow(NamedTuple):
    """The highest count of a row, with its time and the value of its `Uncertainty`."""

    peak: float
    unix_s: float
    uncertainty: int


def query_rollups(
    database: sqlite3.Connection, place: str, since_s: float, until_s: float, step_s: int
) -> list[CountRollup]:
    """Return a rollup of `place` for each non-empty bucket in [`since_s`, `until_s`), in chronological order.

    Buckets last `step_s` seconds, and start at the Unix times that are multiples of `step_s`. A bucket may be low if
    its rows do not cover its part of the range.
    """
    place_id, expressions = PlaceNames(database).find_id(place), get_column_expressions(database, "counts")
    parameters = {"place": place_id, "since_s": since_s, "until_s": until_s, "step_s": step_s}
    previous_end_s = query_last_end_s(database, place, since_s)
    rollups = []
    for *values, gap_s in database.execute(_build_aggregate_query(expressions), parameters).fetchall():
        # A negative gap is an overlap of rows, which may hide a real gap.
        rollup = _flag_gap(CountRollup(*values), abs(gap_s or 0))
        index = rollup.start_s // step_s
        if (end_s := rollup.end_s) is not None:
            if previous_end_s is not None:
                rollup = _flag_gap(rollup, rollup.start_s - max(previous_end_s, index * step_s, since_s))
            rollup = _flag_gap(rollup, min((index + 1) * step_s, until_s) - end_s)
        rollups.append(rollup)
        previous_end_s = rollup.end_s
    return rollups


def query_last_end_s(database: sqlite3.Connection, place: str, until_s: float) -> float | None:
    """Return the end of the last row of `place` that starts before `until_s`.

    The result is minus infinity if there is no such row, and None if the row has no duration.
    """
    query = f"""SELECT unix_s + {get_column_expressions(database, "counts")["duration_s"]} FROM counts
                WHERE place = ? AND unix_s < ? ORDER BY unix_s DESC LIMIT 1"""
    [end_s] = database.execute(query, (PlaceNames(database).find_id(place), until_s)).fetchone() or [-math.inf]
    return end_s


def iter_peak_rows(database: sqlite3.Connection, place: str, since_s: float, until_s: float) -> Iterator[PeakRow]:
    """Yield the peaks of the rows of `place` that overlap [`since_s`, `until_s`], highest first."""
    expressions = get_column_expressions(database, "counts")
    query = f"""SELECT peak, {expressions["peak_unix_s"]}, {expressions["uncertainty"]} FROM counts
                WHERE place = :place AND unix_s <= :until_s AND peak IS NOT NULL AND unix_s >= coalesce(
                    (SELECT max(unix_s) FROM counts WHERE place = :place AND unix_s <= :since_s), :since_s)
                ORDER BY peak DESC, unix_s"""
    parameters = {"place": PlaceNames(database).find_id(place), "since_s": since_s, "until_s": until_s}
    for row in database.execute(query, parameters):
        yield PeakRow(*row)


def _build_aggregate_query(expressions: Mapping[str, str]) -> str:
    # A row without a count makes the counts of its bucket a lower bound.
    count_flags = _BITWISE_OR.format(f"CASE WHEN mean IS NULL THEN 1 ELSE {expressions['uncertainty']} END")
    crossing_flags = _BITWISE_OR.format(expressions["crossed_uncertainty"])
    return _AGGREGATE_TEMPLATE.format(**expressions, count_flags=count_flags, crossing_flags=crossing_flags)


def _flag_gap(rollup: CountRollup, gap_s: float) -> CountRollup:
    """Return `rollup` as a lower bound if `gap_s`, the time without a row, exceeds the tolerance."""
    if gap_s <= GAP_TOLERANCE_S:
        return rollup
    return rollup._replace(
        uncertainty=rollup.uncertainty | Uncertainty.MAY_BE_LOW.value,
        crossed_uncertainty=rollup.crossed_uncertainty | Uncertainty.MAY_BE_LOW.value,
    )

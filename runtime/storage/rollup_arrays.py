"""Quarter-hour rollups of count rows, as NumPy record arrays.

The UTC offset of every time zone is a multiple of 15 minutes, so each local hour, day or week is a sum of rollups.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.common.quality_flags import Uncertainty
from runtime.storage import row_columns
from runtime.storage.durations import MAX_ROW_OVERHANG_S, QUARTER_HOUR_S
from runtime.storage.history_reader import HistoryReader
from runtime.storage.row_columns import Column

Rollups = NDArray[np.void]
"""An array of `ROLLUP_DTYPE`. A quarter hour with no count row has no element."""

# The history stores arrays of this type, so a change needs a migration.
ROLLUP_DTYPE = np.dtype(
    [
        ("unix_s", "<f8"),  # The start of the quarter hour.
        ("recorded_s", "<f8"),  # The time that has a row.
        ("counted_s", "<f8"),  # The time that has a count, including lower bounds.
        ("complete_s", "<f8"),  # The time that has a complete count, or for a line complete crossings.
        ("crossing_complete_s", "<f8"),
        ("count_integral", "<f8"),  # The mean multiplied by counted_s.
        ("peak_s", "<f8"),
        ("peak", "<f4"),  # NaN if there is none, as in the next field.
        ("peak_per_m2", "<f4"),
        ("inward", "<i4"),
        ("outward", "<i4"),
        ("has_crossings", "?"),  # Whether crossings were counted, even if nobody crossed.
        ("continues_previous", "?"),  # Whether some of its crossings may be attributed to an earlier rollup.
        ("continues_into_next", "?"),  # Whether some of its crossings may belong to a later rollup.
        ("uncertainty", "u1"),
        ("crossed_uncertainty", "u1"),
    ]
)

_SUMMED_FIELDS = ("recorded_s", "counted_s", "complete_s", "crossing_complete_s", "count_integral", "inward", "outward")
_FLAG_FIELDS = ("has_crossings", "uncertainty", "crossed_uncertainty")
_EXTRA_COLUMNS = (*row_columns.CROSSING_COLUMNS, "peak_unix_s")
_MAX_ROW_OVERLAP_S = 1


def iter_row_rollups(
    reader: HistoryReader, place: str, since_s: float, until_s: float, rowid_limit: int | None = None
) -> Iterator[Rollups]:
    """Yield rollups of the count rows of `place` for the time in [`since_s`, `until_s`), one array per batch of rows.

    `rowid_limit` excludes the rows from that rowid on.
    """
    for columns in row_columns.iter_column_batches(reader, place, since_s, until_s, _EXTRA_COLUMNS, rowid_limit):
        yield merge_rollups([_split_rows(columns, since_s, until_s)])


def negate_rollups(rollups: Rollups) -> Rollups:
    """Return rollups that cancel the sums of `rollups` in `merge_rollups`. Peaks and flags are unaffected."""
    negated = rollups.copy()
    for field in _SUMMED_FIELDS:
        negated[field] *= -1
    return negated


def merge_rollups(arrays: Sequence[Rollups]) -> Rollups:
    """Return one rollup for each quarter hour in `arrays`, in chronological order."""
    # np.concatenate copies records field by field, which is much slower.
    rollups = np.frombuffer(b"".join(array.view(np.uint8).data for array in arrays), ROLLUP_DTYPE)
    if (np.diff(rollups["unix_s"]) > 0).all():
        return rollups
    rollups = rollups.take(np.argsort(rollups["unix_s"], kind="stable"))
    starts = find_group_starts(rollups["unix_s"])
    merged = reduce_rollups(rollups, starts)
    for field in ("continues_previous", "continues_into_next"):
        merged[field] = np.logical_or.reduceat(rollups[field], starts)
    return merged


def find_group_starts(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index at which each run of equal `keys` starts."""
    return np.flatnonzero(np.diff(keys, prepend=-np.inf))


def reduce_rollups(rollups: Rollups, starts: NDArray[np.intp]) -> Rollups:
    """Return one rollup for each group of consecutive `rollups`. The groups begin at the indices `starts`."""
    reduced = rollups.take(starts)
    if not len(starts):
        return reduced
    for fields, ufunc in ((_SUMMED_FIELDS, np.add), (_FLAG_FIELDS, np.bitwise_or), (("peak", "peak_per_m2"), np.fmax)):
        for field in fields:
            reduced[field] = ufunc.reduceat(rollups[field], starts)
    sizes = np.diff(starts, append=len(rollups))
    is_peak = rollups["peak"] == np.repeat(reduced["peak"], sizes)
    reduced["peak_s"] = np.fmin.reduceat(np.where(is_peak, rollups["peak_s"], np.nan), starts)
    reduced["continues_into_next"] = rollups["continues_into_next"][starts + sizes - 1]
    return reduced


def _split_rows(columns: dict[str, Column], since_s: float, until_s: float) -> Rollups:
    """Return one rollup for each segment of a row that lies within one quarter hour and in [`since_s`, `until_s`)."""
    first_quarters = np.maximum(columns["unix_s"], since_s) // QUARTER_HOUR_S
    end_quarters = np.maximum(first_quarters + 1, np.ceil(np.minimum(columns["end_s"], until_s) / QUARTER_HOUR_S))
    is_in_range = (columns["unix_s"] < until_s) & ((columns["unix_s"] >= since_s) | (columns["end_s"] > since_s))
    segment_counts = ((end_quarters - first_quarters) * is_in_range).astype(int)
    row_indices = np.repeat(np.arange(len(segment_counts)), segment_counts)
    segment_numbers = np.arange(len(row_indices)) - (np.cumsum(segment_counts) - segment_counts)[row_indices]
    rows = {name: column[row_indices] for name, column in columns.items()}

    segments = np.zeros(len(row_indices), ROLLUP_DTYPE)
    segments["unix_s"] = (first_quarters[row_indices] + segment_numbers) * QUARTER_HOUR_S
    starts_s = np.maximum(segments["unix_s"], rows["unix_s"]).clip(min=since_s)
    ends_s = np.minimum(segments["unix_s"] + QUARTER_HOUR_S, rows["end_s"]).clip(max=until_s)
    segments["recorded_s"] = ends_s - starts_s
    _set_count_fields(segments, rows, starts_s, ends_s)
    if np.isfinite(rows["crossed_uncertainty"]).any():
        _set_crossing_fields(segments, rows, starts_s, ends_s)
    return segments


def _set_count_fields(segments: Rollups, rows: dict[str, Column], starts_s: Column, ends_s: Column) -> None:
    has_count = np.isfinite(rows["mean"])
    segments["counted_s"] = segments["recorded_s"] * has_count
    segments["complete_s"] = segments["counted_s"] * row_columns.compute_coverage(rows)
    segments["count_integral"] = segments["recorded_s"] * np.where(has_count, rows["mean"], 0)
    segments["uncertainty"] = np.where(has_count, rows["uncertainty"], Uncertainty.MAY_BE_LOW.value)
    # Live rows overlap if the clock was set back, and then mix the counts of two different times.
    overlaps_s = rows["unix_s"] + rows["duration_s"] - rows["end_s"]
    segments["uncertainty"][(overlaps_s > _MAX_ROW_OVERLAP_S) & np.isnan(rows["position_s"])] = (
        Uncertainty.UNKNOWN.value
    )
    peaks_s = rows["peak_unix_s"].clip(rows["unix_s"], rows["end_s"])
    has_peak = (starts_s <= peaks_s) & ((peaks_s < ends_s) | (ends_s == rows["end_s"]))
    segments["peak_s"] = peaks_s
    segments["peak"] = np.where(has_peak, rows["peak"], np.nan)
    segments["peak_per_m2"] = np.where(has_peak, row_columns.compute_peak_per_m2(rows), np.nan)


def _set_crossing_fields(segments: Rollups, rows: dict[str, Column], starts_s: Column, ends_s: Column) -> None:
    is_counted, is_row_start = np.isfinite(rows["crossed_in"]), starts_s == rows["unix_s"]
    uncertainty = row_columns.compute_crossing_uncertainty(rows)
    # An occupancy's count stays incomplete after a gap, whereas its crossings are complete again.
    coverage = np.where(uncertainty, row_columns.compute_crossing_coverage(rows), 1) * is_counted
    segments["crossing_complete_s"] = segments["recorded_s"] * coverage
    segments["complete_s"] += segments["crossing_complete_s"] * np.isnan(rows["mean"])
    segments["crossed_uncertainty"] = uncertainty
    segments["inward"] = np.where(is_counted & is_row_start, rows["crossed_in"], 0)
    segments["outward"] = np.where(is_counted & is_row_start, rows["crossed_out"], 0)
    segments["has_crossings"] = is_counted & (is_row_start | (segments["recorded_s"] > MAX_ROW_OVERHANG_S))
    has_people = rows["crossed_in"] + rows["crossed_out"] > 0
    segments["continues_previous"] = has_people & ~is_row_start & (rows["end_s"] - starts_s > MAX_ROW_OVERHANG_S)
    segments["continues_into_next"] = has_people & (rows["end_s"] - ends_s > MAX_ROW_OVERHANG_S)

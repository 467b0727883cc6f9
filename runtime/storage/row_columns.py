"""The count rows of a place as NumPy columns, with the end and the coverage of each row in any history format."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runtime.common.quality_flags import Uncertainty
from runtime.storage.durations import GAP_TOLERANCE_S
from runtime.storage.history_reader import STATUSES, HistoryReader

Column = NDArray[np.float64]

BATCH_ROW_COUNT = 50_000
MAX_ROW_DURATION_S = 3600.0
CROSSING_COLUMNS = ("crossed_in", "crossed_out", "crossed_uncertainty", "uncounted_s")
"""The `extra_columns` that `compute_crossing_coverage` and `compute_crossing_uncertainty` need."""

_NEIGHBOR_COUNT = 3  # The number of rows on each side of a row from which its typical duration is estimated.
_GAP_FACTOR = 1.5  # A gap begins if the next row is later than this many typical durations, plus the tolerance.
_GAP_TOLERANCE_S = 1.0
_DEFAULT_ROW_DURATION_S = 1.0
_MAX_INCOMPLETE_COVERAGE = 0.9995  # Coverage is stored rounded, so that of an incomplete row may be 1.
_OK_INDEX = STATUSES.index("ok")
_TIME_COLUMNS = ("unix_s", "duration_s", "run_s", "position_s")
_BASE_COLUMNS = (*_TIME_COLUMNS, "status", "mean", "peak", "per_m2", "coverage", "uncertainty")


def iter_column_batches(
    reader: HistoryReader,
    place: str,
    since_s: float,
    until_s: float,
    extra_columns: Sequence[str] = (),
    rowid_limit: int | None = None,
) -> Iterator[dict[str, Column]]:
    """Yield the rows of `place` from `since_s` to `until_s`, and a few around them, as arrays by column name.

    The added column `end_s` is a row's end, and `is_out_of_order` marks a row that was written before its predecessor.
    The end of a row depends on its neighbors, so the last rows of each fetch are buffered until the next fetch.
    If `rowid_limit` is given, the rows are read as they were before the row with that rowid was inserted.
    """
    names = (*_BASE_COLUMNS, *extra_columns)
    margin_rows = (2 * _NEIGHBOR_COUNT, _NEIGHBOR_COUNT)
    cursor = reader.query_count_rows(place, since_s, until_s, names, margin_rows, rowid_limit)
    context_count = _NEIGHBOR_COUNT + 1
    buffer = np.empty((0, len(names)))
    yielded_count = 0  # The number of rows at the start of the buffer that remain only as context.
    while True:
        fetched_rows = cursor.fetchmany(BATCH_ROW_COUNT)
        buffer = np.concatenate([buffer, np.array(fetched_rows, float).reshape(-1, len(names))])
        ready_count = len(buffer) - context_count if fetched_rows else len(buffer)
        if ready_count > yielded_count:
            columns: dict[str, Column] = dict(zip(names, buffer.T, strict=True))
            columns["end_s"] = _compute_row_ends_s(columns)
            columns["is_out_of_order"] = (np.diff(columns["run_s"], prepend=-np.inf) < 0).astype(float)
            yield {name: column[yielded_count:ready_count] for name, column in columns.items()}
            buffer = buffer[max(0, ready_count - context_count) :]
            yielded_count = min(ready_count, context_count)
        if not fetched_rows:
            return


def compute_coverage(columns: dict[str, Column]) -> Column:
    """Return the fraction of each row's duration that has a complete count."""
    partial_coverage = np.nan_to_num(columns["coverage"]).clip(0, _MAX_INCOMPLETE_COVERAGE)
    return np.where(columns["status"] == _OK_INDEX, 1, partial_coverage)


def compute_crossing_coverage(columns: dict[str, Column]) -> Column:
    """Return the fraction of each row's duration in which all crossings were counted."""
    durations_s = np.maximum(columns["end_s"] - columns["unix_s"], 1e-3)
    uncounted_fraction = np.nan_to_num(columns["uncounted_s"]) / durations_s
    coverage = np.minimum(compute_coverage(columns), 1 - uncounted_fraction.clip(0, 1))
    may_be_low = np.nan_to_num(columns["crossed_uncertainty"]).astype(int) & Uncertainty.MAY_BE_LOW.value > 0
    # In formats 2 to 4, a row whose preceding totals are unknown may lack any of its crossings.
    return np.where(np.isnan(columns["duration_s"]) & (coverage == 1) & may_be_low, 0, coverage)


def compute_crossing_uncertainty(columns: dict[str, Column]) -> NDArray[np.int64]:
    """Return the `Uncertainty` value of each row's crossings. Formats 2 to 4 do not store that rows overlap."""
    uncertainty = np.nan_to_num(columns["crossed_uncertainty"]).astype(np.int64)
    is_overlapping = np.isnan(columns["duration_s"]) & (columns["is_out_of_order"] > 0)
    uncertainty[is_overlapping] |= Uncertainty.MAY_BE_HIGH.value
    uncertainty[is_overlapping & np.isnan(columns["position_s"])] = Uncertainty.UNKNOWN.value
    return uncertainty


def compute_peak_per_m2(columns: dict[str, Column]) -> Column:
    """Return each row's peak per square metre, or NaN if its area is unknown."""
    return columns["peak"] * columns["per_m2"] / np.where(columns["mean"] > 0, columns["mean"], np.nan)


def _compute_row_ends_s(columns: dict[str, Column]) -> Column:
    """Return the Unix time at which each row ends, which is at most the start of the next row."""
    starts_s = columns["unix_s"]
    next_starts_s = np.append(starts_s[1:], np.inf)
    ends_s = starts_s + columns["duration_s"]
    ends_s = np.where(ends_s > next_starts_s - GAP_TOLERANCE_S, next_starts_s, ends_s)
    if np.isfinite(ends_s).all():
        return ends_s
    is_live = bool(np.isnan(columns["position_s"]).all())
    estimates_s = np.minimum(_estimate_row_ends_s(starts_s, columns["run_s"], is_live), next_starts_s)
    return np.where(np.isnan(ends_s), estimates_s, ends_s)


def _estimate_row_ends_s(starts_s: Column, run_s: Column, is_live: bool) -> Column:
    """Return the Unix time at which each row ends, which formats 1 to 4 do not store.

    A row lasts until the next one, unless that starts later than is typical or the site stopped in between. A stop is
    detected from `run_s`, which is recorded when a row ends and advances like `starts_s`, except for recordings.
    """
    # A recording that is counted twice repeats its start times.
    unique_starts_s, unique_index = np.unique(starts_s, return_inverse=True)
    typical_s = _compute_rolling_median(np.append(np.diff(unique_starts_s), np.nan))[unique_index]
    typical_s = typical_s.clip(max=MAX_ROW_DURATION_S)
    if len(unique_starts_s) <= _NEIGHBOR_COUNT and is_live and (np.diff(run_s, prepend=0) > 0).all():
        # There are too few rows for a median, so the running time is used instead.
        typical_s = np.diff(run_s, prepend=0).clip(max=typical_s if len(unique_starts_s) > 1 else MAX_ROW_DURATION_S)
    until_next_s = np.diff(starts_s, append=np.inf)
    durations_s = np.where(until_next_s <= _GAP_FACTOR * typical_s + _GAP_TOLERANCE_S, until_next_s, typical_s)
    run_steps_s = np.diff(run_s, prepend=np.nan)
    is_real_time = np.abs(_compute_rolling_median(run_steps_s) - typical_s) < typical_s / 4
    has_stopped = is_real_time & (run_steps_s > 0) & (run_steps_s < durations_s - _GAP_TOLERANCE_S)
    return starts_s + np.where(has_stopped, run_steps_s, durations_s)


def _compute_rolling_median(steps_s: Column) -> Column:
    """Return the lower median of each of `steps_s` and its `_NEIGHBOR_COUNT` neighbors on each side, ignoring NaN."""
    padded = np.pad(steps_s, _NEIGHBOR_COUNT, constant_values=np.nan)
    windows = np.sort(sliding_window_view(padded, 2 * _NEIGHBOR_COUNT + 1))
    finite_counts = np.isfinite(windows).sum(axis=1)
    medians = windows[np.arange(len(windows)), (finite_counts - 1) // 2]
    return np.where(finite_counts, medians, _DEFAULT_ROW_DURATION_S)

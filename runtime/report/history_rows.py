"""Conversion of a history's count rows, or of its quarter-hour rollups, into the batches that `Aggregator` takes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runtime.common.quality_flags import Uncertainty
from runtime.report.aggregation import DIRECTIONS, MISSED_CROSSINGS_REASON, NO_ROWS_REASON, Column, RowBatch
from runtime.report.time_format import TimeSpan
from runtime.storage import row_columns
from runtime.storage.durations import GAP_TOLERANCE_S, QUARTER_HOUR_S
from runtime.storage.history_reader import STATUSES
from runtime.storage.rollup_arrays import Rollups

_INCOMPLETE_INDEX = STATUSES.index("incomplete")
_GAP_REASONS_BY_STATUS = {
    "ok": "",
    "incomplete": "the count was missing at times, or had a quality flag",
    "stale": "the camera sent no frames",
    "obscured": "the view was obscured",
}


def convert_count_rows(columns: dict[str, Column], kind: str, measures: Sequence[str]) -> RowBatch:
    """Return the batch for the `columns` that `iter_column_batches` yields for a place of `kind`."""
    rows = RowBatch(
        start_s=columns["unix_s"],
        end_s=columns["end_s"],
        mean=columns["mean"],
        peak=columns["peak"],
        peak_per_m2=row_columns.compute_peak_per_m2(columns),
        coverage=row_columns.compute_coverage(columns),
        uncertainty=columns["uncertainty"],
        reason_index=np.nan_to_num(columns["status"], nan=_INCOMPLETE_INDEX),
        reasons=[_GAP_REASONS_BY_STATUS[status] for status in STATUSES],
        measures={key: columns[key] for key in measures},
    )
    if kind != "line":
        return rows
    return replace(
        rows,
        coverage=row_columns.compute_crossing_coverage(columns),
        uncertainty=row_columns.compute_crossing_uncertainty(columns),
        reason_index=np.where(rows.reason_index > _INCOMPLETE_INDEX, rows.reason_index, len(rows.reasons)),
        reasons=[*rows.reasons, MISSED_CROSSINGS_REASON],
        crossings={direction: columns[f"crossed_{direction}"] for direction in DIRECTIONS},
    )


def convert_rollups(rollups: Rollups, kind: str, span: TimeSpan) -> RowBatch:
    """Return a batch with one row for each of the `rollups` that a place of `kind` has in `span`."""
    start_s = np.maximum(rollups["unix_s"], span.start_s)
    end_s = np.minimum(rollups["unix_s"] + QUARTER_HOUR_S, span.end_s)
    durations_s, counted_s = end_s - start_s, rollups["counted_s"]
    complete_s = rollups["crossing_complete_s" if kind == "line" else "complete_s"]
    is_recorded = rollups["recorded_s"] >= durations_s - GAP_TOLERANCE_S
    rows = RowBatch(
        start_s=start_s,
        end_s=end_s,
        mean=rollups["count_integral"] / np.where(counted_s > GAP_TOLERANCE_S, counted_s, np.nan),
        peak=rollups["peak"].astype(float),
        peak_s=rollups["peak_s"],
        peak_per_m2=rollups["peak_per_m2"].astype(float),
        coverage=np.where(complete_s >= durations_s - GAP_TOLERANCE_S, 1, complete_s.clip(min=0) / durations_s),
        uncertainty=rollups["uncertainty"] | np.where(is_recorded, 0, Uncertainty.MAY_BE_LOW.value),
        reason_index=is_recorded.astype(int),
        reasons=[NO_ROWS_REASON, MISSED_CROSSINGS_REASON if kind == "line" else _GAP_REASONS_BY_STATUS["incomplete"]],
    )
    if kind != "line":
        return rows
    crossings = (np.where(rollups["has_crossings"], rollups[field], np.nan) for field in ("inward", "outward"))
    return replace(
        rows, uncertainty=rollups["crossed_uncertainty"], crossings=dict(zip(DIRECTIONS, crossings, strict=True))
    )

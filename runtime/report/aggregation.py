"""Streaming aggregation of one place's rows over a time span, in memory that does not grow with the row count."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from runtime.common.quality_flags import Uncertainty
from runtime.config.flow import FLOW_MEASURES
from runtime.report.time_format import TimeSpan

Column: TypeAlias = "np.ndarray[Any, Any]"

BIN_COUNT = 360
MISSED_CROSSINGS_REASON = "people may have crossed unseen"
NO_ROWS_REASON = "nothing was recorded"
DIRECTIONS = ("in", "out")
AGGREGATED_MEASURES = tuple(key for key, measure in FLOW_MEASURES.items() if measure.aggregation != "last")
"""The flow measures that are aggregated as a mean or a maximum."""

_BAR_DURATIONS_S = (1, 2, 5, 10, 30, 60, 300, 900, 3600)
_MAX_BAR_COUNT = 60
_MAX_RETAINED_GAPS = 8
_NO_GAP_INDEX = -1
_TIME_TOLERANCE_S = 1e-4


@dataclass(frozen=True)
class RowBatch:
    """Consecutive, non-overlapping time intervals of one place, as parallel arrays. A missing value is NaN."""

    start_s: Column
    end_s: Column
    mean: Column
    peak: Column
    peak_per_m2: Column
    coverage: Column
    """The fraction of each row that had a complete count. Below 1, the row has an `uncertainty`."""
    uncertainty: Column
    """The value of each row's `Uncertainty`, which for a line applies to its crossings."""
    reason_index: Column
    """For each row whose coverage is less than 1, the index of the cause in `reasons`."""
    reasons: Sequence[str]
    crossings: Mapping[str, Column] = field(default_factory=dict)
    """The number of crossings during each row, for each of `DIRECTIONS`."""
    measures: Mapping[str, Column] = field(default_factory=dict)
    peak_s: "Column | None" = None
    """The Unix time of each row's peak. If it is None, a peak's time is the span of its row."""


@dataclass(frozen=True)
class Peak:
    """The maximum of a count or a flow measure, and a time span that contains it."""

    value: float
    span: TimeSpan
    uncertainty: Uncertainty
    per_m2: float | None = None

    @property
    def is_lower_bound(self) -> bool:
        return self.uncertainty == Uncertainty.MAY_BE_LOW

    @property
    def sort_key(self) -> tuple[float, bool]:
        """A key that orders peaks by value, and ranks a complete count above an equal uncertain one."""
        return self.value, not self.uncertainty


@dataclass(frozen=True)
class CoverageGap:
    """A time span in which a place had no complete count for `untrusted_s` seconds, which may be part of the span."""

    span: TimeSpan
    untrusted_s: float
    reason: str


@dataclass
class MeasureStats:
    """The peak of one flow measure, and its time integral over the `duration_s` seconds in which it was known."""

    peak: Peak | None = None
    integral: float = 0.0
    duration_s: float = 0.0


class Aggregator:
    """Computes the peak, means, crossings and coverage gaps of `place` over `span`, in `BIN_COUNT` equal time bins.

    Call `add_rows` with batches in chronological order, and then `finalize_gaps`.
    """

    def __init__(self, place: str, kind: str, span: TimeSpan) -> None:
        self.place = place
        self.kind = kind
        self.span = span
        self.peak: Peak | None = None
        self.bin_edges_s = np.linspace(span.start_s, span.end_s, BIN_COUNT + 1)
        self.bin_peaks = np.full(BIN_COUNT, np.nan)
        self.bin_trusted_s = np.zeros(BIN_COUNT)
        self.bin_crossings: dict[str, Column] = {}
        self.bar_duration_s, self.bar_edges_s = _compute_bar_edges_s(span)
        """The bars of a crossings chart. They are wider than the bins, and start at round times."""
        self.bar_trusted_s = np.zeros(len(self.bar_edges_s) - 1)
        self.bar_crossings: dict[str, Column] = {}
        self.max_row_duration_s = 0.0
        self.measures: dict[str, MeasureStats] = {}
        self.gaps: list[CoverageGap] = []
        """The longest of the `gap_count` coverage gaps, in chronological order."""
        self.gap_count = 0
        self.is_span_truncated = False
        """Whether a longer span was requested, whose remaining time was not counted."""
        # In both arrays, row 0 is for complete counts and row 1 is for lower bounds.
        self._count_integrals = np.zeros((2, BIN_COUNT))
        self._counted_s = np.zeros((2, BIN_COUNT))
        self._last_row_end_s = span.start_s
        self._row_uncertainty = Uncertainty.NONE

    @property
    def crossings_uncertainty(self) -> Uncertainty:
        """The direction of error in the sums of a line's `bin_crossings`."""
        if not self.bin_crossings:
            return Uncertainty.UNKNOWN
        has_uncounted_time = self.untrusted_s or self.is_span_truncated
        return self._row_uncertainty | (Uncertainty.MAY_BE_LOW if has_uncounted_time else Uncertainty.NONE)

    @property
    def untrusted_s(self) -> float:
        """The number of seconds of the span without a complete count."""
        return max(0.0, round(self.span.length_s - float(self.bin_trusted_s.sum()), 3))

    @property
    def coverage(self) -> float:
        """The fraction of the span with a complete count."""
        return 1 - self.untrusted_s / self.span.length_s if self.untrusted_s else 1.0

    @property
    def mean(self) -> float | None:
        """The time-weighted mean of the complete counts, or None if there are none."""
        return float(self._count_integrals[0].sum() / self._counted_s[0].sum()) if self._counted_s[0].any() else None

    def compute_bin_means(self) -> tuple[Column, Column]:
        """Return each bin's mean of its complete counts and, where that is NaN, the mean of its lower bounds."""
        durations_s = np.where(self._counted_s > _TIME_TOLERANCE_S, self._counted_s, np.nan)
        means, lower_bound_means = self._count_integrals / durations_s
        return means, np.where(np.isnan(means), lower_bound_means, np.nan)

    def add_rows(self, rows: RowBatch) -> None:
        """Add `rows`. The peak, crossings and measures of a row are included only if it starts within the span."""
        if not len(rows.start_s):
            return
        start_s = rows.start_s.clip(self.span.start_s, self.span.end_s)
        end_s = rows.end_s.clip(self.span.start_s, self.span.end_s)
        in_span = (rows.start_s >= self.span.start_s) & (rows.start_s < self.span.end_s)
        self.max_row_duration_s = max(self.max_row_duration_s, float((end_s - start_s).max()))
        self.bin_trusted_s += _integrate_per_bin(self.bin_edges_s, start_s, end_s, rows.coverage)
        for index, mask in enumerate((rows.coverage == 1, rows.coverage < 1)):
            has_count = mask & np.isfinite(rows.mean)
            if has_count.any():
                counts = np.where(has_count, rows.mean, 0)
                self._count_integrals[index] += _integrate_per_bin(self.bin_edges_s, start_s, end_s, counts)
                self._counted_s[index] += _integrate_per_bin(self.bin_edges_s, start_s, end_s, has_count)
        peaks = np.where(in_span, rows.peak, np.nan)
        self.peak = _select_higher_peak(self.peak, rows, peaks, rows.peak_per_m2)
        self._update_bin_peaks(start_s, end_s, peaks)
        self._add_gaps(start_s, end_s, rows)
        self._row_uncertainty |= Uncertainty(int(np.bitwise_or.reduce(rows.uncertainty[in_span].astype(int))))
        if rows.crossings:
            self.bar_trusted_s += _integrate_per_bin(self.bar_edges_s, start_s, end_s, rows.coverage)
        for direction, crossings in rows.crossings.items():
            if (is_valid := in_span & np.isfinite(crossings)).any():
                for totals, edges_s in ((self.bin_crossings, self.bin_edges_s), (self.bar_crossings, self.bar_edges_s)):
                    indices = _find_bin_indices(edges_s, start_s[is_valid])
                    sums = np.bincount(indices, crossings[is_valid], len(edges_s) - 1)
                    totals[direction] = totals.get(direction, 0) + sums
        for key, values in rows.measures.items():
            if (is_valid := in_span & np.isfinite(values)).any():
                stats = self.measures.setdefault(key, MeasureStats())
                durations_s = (end_s - start_s)[is_valid]
                stats.peak = _select_higher_peak(stats.peak, rows, np.where(is_valid, values, np.nan))
                stats.integral += float((values[is_valid] * durations_s).sum())
                stats.duration_s += float(durations_s.sum())

    def finalize_gaps(self, trailing_gap_reason: str = NO_ROWS_REASON) -> None:
        """Add any time after the last row as a gap with `trailing_gap_reason`, and retain only the longest gaps."""
        trailing_span = TimeSpan(self._last_row_end_s, self.span.end_s)
        if trailing_span.length_s > _TIME_TOLERANCE_S:
            self._append_gap(CoverageGap(trailing_span, trailing_span.length_s, trailing_gap_reason))
        self.gaps = _select_longest_gaps(self.gaps)

    def _update_bin_peaks(self, start_s: Column, end_s: Column, peaks: Column) -> None:
        """Update each bin's maximum from the rows that start in it, and from the row that overlaps its start."""
        np.fmax.at(self.bin_peaks, _find_bin_indices(self.bin_edges_s, start_s), peaks)
        bin_starts_s = self.bin_edges_s[:-1]
        row_indices = np.searchsorted(start_s, bin_starts_s, "right") - 1
        overlaps_bin = (row_indices >= 0) & (end_s[row_indices] > bin_starts_s + _TIME_TOLERANCE_S)
        self.bin_peaks = np.fmax(self.bin_peaks, np.where(overlaps_bin, peaks[row_indices], np.nan))

    def _add_gaps(self, start_s: Column, end_s: Column, rows: RowBatch) -> None:
        """Add a gap for each run of incomplete rows with one reason, and for each interval between two rows."""
        # The segments alternate between the time before a row and the row itself.
        reasons = [*rows.reasons, NO_ROWS_REASON]
        segment_starts_s = _interleave_arrays(np.concatenate([[self._last_row_end_s], end_s[:-1]]), start_s)
        segment_ends_s = _interleave_arrays(start_s, end_s)
        row_reason_indices = np.where(rows.coverage < 1, rows.reason_index, _NO_GAP_INDEX)
        reason_indices = _interleave_arrays(len(rows.reasons), row_reason_indices).astype(int)
        untrusted_s = (segment_ends_s - segment_starts_s) * _interleave_arrays(1.0, 1 - rows.coverage)
        self._last_row_end_s = float(end_s[-1])

        is_nonempty = segment_ends_s - segment_starts_s > _TIME_TOLERANCE_S
        if not is_nonempty.any():
            return
        reason_indices = reason_indices[is_nonempty]
        run_firsts = np.flatnonzero(np.diff(reason_indices, prepend=reason_indices[0] - 1))
        run_lasts = np.append(run_firsts[1:], len(reason_indices)) - 1
        runs_untrusted_s = np.add.reduceat(untrusted_s[is_nonempty], run_firsts)
        gap_runs = np.flatnonzero(reason_indices[run_firsts] != _NO_GAP_INDEX)
        # The first and the last gap may merge with those of other batches. Short gaps between them are only counted.
        inner_runs = gap_runs[1:-1]
        dropped_runs = inner_runs[np.argsort(-runs_untrusted_s[inner_runs], kind="stable")[_MAX_RETAINED_GAPS:]]
        self.gap_count += len(dropped_runs)
        segment_starts_s, segment_ends_s = segment_starts_s[is_nonempty], segment_ends_s[is_nonempty]
        for run in np.setdiff1d(gap_runs, dropped_runs):
            span = TimeSpan(float(segment_starts_s[run_firsts[run]]), float(segment_ends_s[run_lasts[run]]))
            self._append_gap(CoverageGap(span, float(runs_untrusted_s[run]), reasons[reason_indices[run_firsts[run]]]))
        # The last gap is always retained, because the next batch may extend it.
        self.gaps = _select_longest_gaps(self.gaps[:-1]) + self.gaps[-1:]

    def _append_gap(self, gap: CoverageGap) -> None:
        """Append `gap`, or merge it into the previous gap if the two are adjacent and have the same reason."""
        previous = self.gaps[-1] if self.gaps else None
        if previous and previous.reason == gap.reason and gap.span.start_s - previous.span.end_s <= _TIME_TOLERANCE_S:
            span = TimeSpan(previous.span.start_s, gap.span.end_s)
            self.gaps[-1] = replace(previous, span=span, untrusted_s=previous.untrusted_s + gap.untrusted_s)
        else:
            self.gaps.append(gap)
            self.gap_count += 1


def _compute_bar_edges_s(span: TimeSpan) -> tuple[int, Column]:
    """Return the shortest round duration that divides `span` into about `_MAX_BAR_COUNT` bars, and their edges."""
    min_duration_s, longest_s = span.length_s / _MAX_BAR_COUNT, _BAR_DURATIONS_S[-1]
    round_durations_s = (*_BAR_DURATIONS_S, longest_s * math.ceil(min_duration_s / longest_s))
    duration_s = next(duration_s for duration_s in round_durations_s if duration_s >= min_duration_s)
    inner_edges_s = np.arange(span.start_s // duration_s + 1, math.ceil(span.end_s / duration_s)) * duration_s
    return duration_s, np.concatenate([[span.start_s], inner_edges_s, [span.end_s]])


def _find_bin_indices(edges_s: Column, times_s: Column) -> Column:
    return (np.searchsorted(edges_s, times_s, "right") - 1).clip(0, len(edges_s) - 2)


def _integrate_per_bin(edges_s: Column, start_s: Column, end_s: Column, values: Column) -> Column:
    """Return the integral, between consecutive `edges_s`, of the step function that is `values` in each row."""
    cumulative = np.concatenate([[0], np.cumsum(values * (end_s - start_s))])
    knots_s, knot_values = _interleave_arrays(start_s, end_s), _interleave_arrays(cumulative[:-1], cumulative[1:])
    return np.diff(np.interp(edges_s, knots_s, knot_values))


def _select_higher_peak(
    current: Peak | None, rows: RowBatch, values: Column, per_m2: "Column | None" = None
) -> Peak | None:
    """Return the higher of `current` and the maximum of `values`. A tie prefers a complete count, then the earlier."""
    if np.isnan(values).all():
        return current
    max_indices = np.flatnonzero(values == np.nanmax(values))
    index = max_indices[np.argmax(rows.uncertainty[max_indices] == 0)]
    start_s, end_s = (rows.start_s, rows.end_s) if rows.peak_s is None else (rows.peak_s, rows.peak_s)
    candidate = Peak(
        value=float(values[index]),
        span=TimeSpan(float(start_s[index]), float(end_s[index])),
        uncertainty=Uncertainty(int(rows.uncertainty[index])),
        per_m2=float(per_m2[index]) if per_m2 is not None and np.isfinite(per_m2[index]) else None,
    )
    return candidate if not current or candidate.sort_key > current.sort_key else current


def _select_longest_gaps(gaps: list[CoverageGap]) -> list[CoverageGap]:
    longest = heapq.nlargest(_MAX_RETAINED_GAPS, gaps, key=lambda gap: gap.untrusted_s)
    return sorted(longest, key=lambda gap: gap.span.start_s)


def _interleave_arrays(first: "Column | float", second: Column) -> Column:
    """Return `[first[0], second[0], first[1], second[1], ...]`, broadcasting `first` if it is a scalar."""
    return np.stack(np.broadcast_arrays(first, second), axis=1).ravel()

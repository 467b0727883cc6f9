"""Aggregation of records into one history row per place and interval."""

import math
from collections.abc import Mapping
from typing import Any

from runtime.common.quality_flags import Uncertainty
from runtime.config.flow import FLOW_MEASURES
from runtime.flow.meter import MAX_FRAME_INTERVAL_S
from runtime.pipeline.observation import Timestamp
from runtime.state.records import Reading, Record, round_optional
from runtime.state.renames import rename_keys
from runtime.storage.durations import MAX_ROW_OVERHANG_S, QUARTER_HOUR_S

_TIME_TOLERANCE_S = 1e-4
# A record's wall-clock time follows its monotonic time by the latency. A larger difference is a step of the clock.
_MAX_LATENCY_CHANGE_S = 5.0
# A place whose readings are further apart than the interval continues its previous row for up to this time.
_MAX_COUNT_INTERVAL_S = 60.0
_MAY_BE_LOW = Uncertainty.MAY_BE_LOW.value


class _ReadingAccumulator:
    """Accumulates the readings of one place from `start`, each weighted by the time until the next reading."""

    def __init__(self, reading: Reading, record: Record, start: Timestamp) -> None:
        self._start = start
        # Each recording has its own positions, and `start` may come from the record of another camera.
        offset_s = record.clock_s - start.clock_s
        self._position_s = None if record.position_s is None else max(0.0, record.position_s - offset_s)
        self._reading = reading
        self._reading_start_s = record.clock_s
        self._reading_unix_s = record.unix_s
        self._last_duration_s = 1.0
        self._total_s = 0.0
        self._complete_s = 0.0  # The time with a value that has no uncertainty.
        self._counted_s = 0.0  # The time with any count, including lower bounds.
        self._count_integral = 0.0
        self._peak: float | None = None
        self._peak_unix_s: float | None = None
        self._area_m2: float | None = None
        self._flow_values: dict[str, float] = {}
        self._flow_durations_s: dict[str, float] = {}
        self._count_uncertainty = 0  # Integers are used because `|` on an enum is slow.
        self._crossed_uncertainty = 0
        self._are_crossings_counted = False
        self._crossed_in = 0
        self._crossed_out = 0
        self._uncounted_s = 0.0
        self._add_increment(reading, offset_s)

    def add_reading(self, reading: Reading, record: Record) -> None:
        elapsed_s = record.clock_s - self._reading_start_s
        self._accumulate_reading(elapsed_s)
        self._add_increment(reading, elapsed_s)
        self._reading = reading
        self._reading_start_s = max(record.clock_s, self._reading_start_s)
        self._reading_unix_s = record.unix_s

    def lasts_until(self, end: Timestamp) -> bool:
        """Return whether the last reading is still valid at `end`. Crossings are missed soon after a line's frame."""
        return not _has_crossings(self._reading) or end.clock_s - self._reading_start_s <= MAX_FRAME_INTERVAL_S

    def finish_row(self, end: Timestamp | None) -> dict[str, Any]:
        """Return the row's values. If `end` is None, the last reading lasts as long as the preceding one."""
        end_clock_s = end.clock_s if end else self._reading_start_s + self._estimate_last_duration_s()
        is_after_reading = end_clock_s > self._reading_start_s
        self._accumulate_reading(end_clock_s - self._reading_start_s if is_after_reading else self._last_duration_s)
        duration_s = end_clock_s - self._start.clock_s
        if end and abs(end.unix_s - self._start.unix_s - duration_s) <= _MAX_LATENCY_CHANGE_S:
            duration_s = end.unix_s - self._start.unix_s  # The row then ends exactly where the next one starts.
        mean = self._count_integral / self._counted_s if self._counted_s else None
        count_uncertainty = Uncertainty.UNKNOWN.value if mean is None else self._count_uncertainty
        return {
            "unix_s": self._start.unix_s,
            "position_s": round_optional(self._position_s),
            "duration_s": round(max(0.0, duration_s), 6),
            "kind": self._reading.kind,
            "status": self._get_status(),
            "mean": round_optional(mean),
            "peak": round_optional(self._peak),
            "peak_unix_s": self._peak_unix_s,
            "per_m2": round_optional(mean / self._area_m2) if mean is not None and self._area_m2 else None,
            "coverage": round_optional(self._complete_s / self._total_s),
            "uncertainty": self._crossed_uncertainty if self._reading.kind == "line" else count_uncertainty,
            "crossed_in": self._crossed_in if self._are_crossings_counted else None,
            "crossed_out": self._crossed_out if self._are_crossings_counted else None,
            "crossed_uncertainty": self._crossed_uncertainty if _has_crossings(self._reading) else None,
            "uncounted_s": round_optional(self._uncounted_s) if self._are_crossings_counted else None,
        } | {key: round_optional(self._flow_values.get(key)) for key in FLOW_MEASURES}

    def _estimate_last_duration_s(self) -> float:
        return min(self._last_duration_s, MAX_FRAME_INTERVAL_S if _has_crossings(self._reading) else math.inf)

    def _get_status(self) -> str:
        if not self._counted_s and not self._complete_s and self._reading.status != "ok":
            return self._reading.status
        return "ok" if self._complete_s == self._total_s else "incomplete"

    def _add_increment(self, reading: Reading, elapsed_s: float) -> None:
        """Add the crossings of `reading`, whose missed time lies within the row for at most `elapsed_s` seconds."""
        if increment := reading.increment:
            self._are_crossings_counted |= are_crossings_counted(reading)
            self._crossed_in += increment.inward
            self._crossed_out += increment.outward
            self._uncounted_s += min(increment.missed_s, max(0.0, elapsed_s))
        if _has_crossings(reading):
            self._crossed_uncertainty |= int(get_crossing_uncertainty(reading))

    def _accumulate_reading(self, duration_s: float) -> None:
        """Add the current reading with a weight of `duration_s` seconds."""
        if duration_s <= 0:
            return
        reading = self._reading
        self._last_duration_s = duration_s
        self._total_s += duration_s
        uncertainty = int(get_crossing_uncertainty(reading) if reading.kind == "line" else reading.uncertainty)
        if not uncertainty:
            self._complete_s += duration_s
        if reading.count is None:
            self._count_uncertainty |= _MAY_BE_LOW
        else:
            self._count_uncertainty |= uncertainty
            self._counted_s += duration_s
            self._count_integral += reading.count * duration_s
            self._area_m2 = reading.area_m2
            if self._peak is None or reading.count > self._peak:
                self._peak, self._peak_unix_s = reading.count, self._reading_unix_s
        for key, value in reading.flow.items():
            if value is None:
                continue
            previous = self._flow_values.get(key, value)
            aggregation = FLOW_MEASURES[key].aggregation
            if aggregation == "mean":
                self._flow_durations_s[key] = total_s = self._flow_durations_s.get(key, 0) + duration_s
                self._flow_values[key] = previous + (value - previous) * duration_s / total_s
            else:
                self._flow_values[key] = value if aggregation == "last" else max(previous, value)


class IntervalAggregator:
    """Aggregates records into intervals of `interval_s` seconds. All records must use the same clock.

    While a place has readings, each of its rows starts where the previous one ends. Time between rows is a gap.
    A long interval also ends at each quarter hour, so that its crossings belong to one local hour in any time zone.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._first_record: Record | None = None
        self._accumulators: dict[str, _ReadingAccumulator] = {}
        self._row_ends: dict[str, Timestamp] = {}

    def add_record(self, record: Record) -> list[dict[str, Any]]:
        """Add `record`. If it starts a new interval, return the rows of the previous one, and otherwise no rows."""
        rows = []
        if self._first_record and self._is_after_interval(record, self._first_record):
            rows = self.finish_interval(_get_timestamp(record))
        self._first_record = self._first_record or record
        for reading in record.readings:
            if reading.place in self._accumulators:
                self._accumulators[reading.place].add_reading(reading, record)
            else:
                start = self._select_row_start(reading, record)
                self._accumulators[reading.place] = _ReadingAccumulator(reading, record, start)
        return rows

    def rename_places(self, new_names: Mapping[str, str]) -> None:
        """Continue the current rows under `new_names`, which maps each old name to the new one."""
        self._accumulators = rename_keys(self._accumulators, new_names)
        self._row_ends = rename_keys(self._row_ends, new_names)

    def finish_interval(self, end: Timestamp | None = None) -> list[dict[str, Any]]:
        """End the current interval at `end`, or after its last record, and return one row per place."""
        first_record, accumulators = self._first_record, self._accumulators
        self._first_record, self._accumulators = None, {}
        if not first_record:
            return []
        min_clock_s = first_record.clock_s - _MAX_COUNT_INTERVAL_S
        self._row_ends = {place: time for place, time in self._row_ends.items() if time.clock_s >= min_clock_s}
        rows = []
        for place, accumulator in accumulators.items():
            row_end = end if end and accumulator.lasts_until(end) else None
            if row_end:
                self._row_ends[place] = row_end
            rows.append({"device": first_record.device, "place": place} | accumulator.finish_row(row_end))
        return rows

    def _is_after_interval(self, record: Record, first_record: Record) -> bool:
        if record.clock_s - first_record.clock_s >= self._interval_s - _TIME_TOLERANCE_S:
            return True
        is_next_quarter_hour = record.unix_s // QUARTER_HOUR_S > first_record.unix_s // QUARTER_HOUR_S
        return is_next_quarter_hour and self._interval_s > MAX_ROW_OVERHANG_S

    def _select_row_start(self, reading: Reading, record: Record) -> Timestamp:
        """Return the end of the place's previous row if `reading` follows it closely, else the time of `record`."""
        previous_end = self._row_ends.pop(reading.place, None)
        max_interval_s = MAX_FRAME_INTERVAL_S if _has_crossings(reading) else _MAX_COUNT_INTERVAL_S
        if previous_end and record.clock_s - previous_end.clock_s <= max_interval_s:
            return previous_end
        return _get_timestamp(record)


def are_crossings_counted(reading: Reading) -> bool:
    """Return whether `reading` measured crossings. A line retains its totals while its camera is down."""
    return bool(reading.increment and reading.flow) and reading.status in ("ok", "incomplete")


def get_crossing_uncertainty(reading: Reading) -> Uncertainty:
    """Return the direction of error in the crossings that `reading` adds, regardless of earlier gaps in its totals."""
    return reading.increment.uncertainty if reading.increment else Uncertainty.MAY_BE_LOW


def _has_crossings(reading: Reading) -> bool:
    return reading.kind in ("line", "occupancy")


def _get_timestamp(record: Record) -> Timestamp:
    return Timestamp(record.clock_s, record.unix_s)

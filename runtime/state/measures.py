"""The quantities that an alarm can monitor.

To add one, subclass `AlarmMeasure`, register it in `ALARM_MEASURES`, and allow its name in `runtime.config.site`.
"""

import math
from abc import ABC, abstractmethod
from collections import deque

from runtime.common.quality_flags import Uncertainty, get_uncertainty
from runtime.config.flow import FLOW_MEASURES, TOTAL_MEASURES
from runtime.config.site import AlarmConfig
from runtime.state.records import Reading

_SAMPLES_PER_WINDOW = 100
_MIN_OCCUPIED_COUNT = 0.5


class AlarmMeasure(ABC):
    """Derives the value that an alarm compares with its threshold from the readings of a place."""

    unit: str

    def __init__(self, rule: AlarmConfig) -> None:
        self.rule = rule

    @abstractmethod
    def compute_value(self, reading: Reading, clock_s: float) -> float | None:
        """Return the value for `reading` at time `clock_s`, or None if it is unknown."""

    def is_complete(self, reading: Reading) -> bool:
        """Return whether `reading` covers the entire place."""
        return reading.status == "ok"

    def get_uncertainty(self, reading: Reading) -> Uncertainty:
        """Return the direction of error in the value for `reading`."""
        return reading.current_uncertainty

    def compute_max_shortfall(self, reading: Reading) -> float:
        """Return how far the true value may lie above the value for `reading`, which is infinite if it has no limit."""
        return math.inf if Uncertainty.MAY_BE_LOW in reading.current_uncertainty else 0


class CountMeasure(AlarmMeasure):
    """Measures the smoothed count of a place."""

    unit = "people"

    def compute_value(self, reading: Reading, clock_s: float) -> float | None:
        return reading.smoothed

    def get_uncertainty(self, reading: Reading) -> Uncertainty:
        return reading.uncertainty

    def compute_max_shortfall(self, reading: Reading) -> float:
        return super().compute_max_shortfall(reading) + reading.max_missed_entries


class DensityMeasure(AlarmMeasure):
    """Measures the smoothed count of a place per square metre."""

    unit = "people/m²"

    def compute_value(self, reading: Reading, clock_s: float) -> float | None:
        return reading.per_m2


class RiseMeasure(AlarmMeasure):
    """Measures the change in the smoothed count per minute, over the last `rule.window_s` seconds."""

    unit = "people/min"

    def __init__(self, rule: AlarmConfig) -> None:
        super().__init__(rule)
        self._samples: deque[tuple[float, float]] = deque()  # (clock_s, smoothed count)

    def compute_value(self, reading: Reading, clock_s: float) -> float | None:
        if reading.status != "ok" or reading.smoothed is None:
            return None
        samples, window_s = self._samples, self.rule.window_s
        if not samples or clock_s - samples[-1][0] >= window_s / _SAMPLES_PER_WINDOW:
            samples.append((clock_s, reading.smoothed))
        while len(samples) > 1 and clock_s - samples[1][0] >= window_s:
            samples.popleft()
        oldest_s, oldest_count = samples[0]
        elapsed_s = clock_s - oldest_s
        return 60 * (reading.smoothed - oldest_count) / elapsed_s if elapsed_s >= window_s else None


class DowntimeMeasure(AlarmMeasure):
    """Measures 1 while the status of a place is not `ok`, and 0 otherwise."""

    unit = ""

    def compute_value(self, reading: Reading, clock_s: float) -> float:
        return float(reading.status != "ok")

    def is_complete(self, reading: Reading) -> bool:
        return True

    def get_uncertainty(self, reading: Reading) -> Uncertainty:
        return Uncertainty.NONE

    def compute_max_shortfall(self, reading: Reading) -> float:
        return 0


class FlowAlarmMeasure(AlarmMeasure):
    """Measures the entry of `Reading.flow` that `rule.measure` names."""

    def compute_value(self, reading: Reading, clock_s: float) -> float | None:
        value = reading.flow.get(self.rule.measure)
        is_empty = reading.count is not None and reading.count < _MIN_OCCUPIED_COUNT and not reading.flow_flag
        # An empty place measures 0. Otherwise a speed alarm would stay raised after the last person has left.
        return 0.0 if value is None and is_empty else value

    def is_complete(self, reading: Reading) -> bool:
        return reading.status == "ok" and not (reading.flow_flag and reading.flow.get(self.rule.measure) is None)

    def get_uncertainty(self, reading: Reading) -> Uncertainty:
        if self.rule.measure not in TOTAL_MEASURES or not reading.flow:
            return reading.current_uncertainty
        is_short = reading.status != "ok" or reading.flow.get("missed_s")
        return get_uncertainty(reading.quality_flags) | (Uncertainty.MAY_BE_LOW if is_short else Uncertainty.NONE)


ALARM_MEASURES: dict[str, type[AlarmMeasure]] = {
    "count": CountMeasure,
    "density": DensityMeasure,
    "rise": RiseMeasure,
    "down": DowntimeMeasure,
    **dict.fromkeys(FLOW_MEASURES, FlowAlarmMeasure),
}


def get_measure_unit(measure: str) -> str:
    """Return the display unit of the alarm measure named `measure`."""
    return FLOW_MEASURES[measure].unit if measure in FLOW_MEASURES else ALARM_MEASURES[measure].unit

"""The running totals of one line."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from runtime.common.quality_flags import Uncertainty, get_uncertainty
from runtime.flow.meter import MAX_FRAME_INTERVAL_S
from runtime.flow.sliding_window import SlidingWindow
from runtime.pipeline.observation import Observation, Timestamp
from runtime.state.records import CrossingIncrement, Reading

_RATE_WINDOW_S = 60
_MIN_RATE_WINDOW_S = 10
_MIN_GAP_S = 0.001

# The limits apply when the state file is read. They reject NaN and times that a datetime cannot represent.
UnixTime = Annotated[float, Field(ge=0, le=1e11)]
_Amount = Annotated[float, Field(ge=0, le=1e15)]


@dataclass(frozen=True)
class CrossingTotals:
    """The totals of a line, a group of lines or an occupancy. The field names are keys of the alarm state file."""

    since_unix_s: UnixTime
    until_unix_s: UnixTime
    inward: _Amount = 0
    outward: _Amount = 0
    missed_s: _Amount = 0
    """The time during which crossings could not be counted."""
    uncertainty: Uncertainty = Uncertainty.NONE
    """The accumulated direction of error in a line's totals, or in an occupancy's count."""
    peak_in_per_min: _Amount = 0
    """The highest inward rate of a line."""
    inside: _Amount = 0
    """The current count of an occupancy."""
    from_reset: bool = False
    """Whether the starting count of an occupancy is known, from a reset or from `initial_count`."""
    initial_count: _Amount | None = None
    """The `initial_count` setting with which an occupancy started."""
    max_missed_entries: _Amount = 0
    """The largest plausible number of people who entered an occupancy during `missed_s`."""
    previous_period: "CrossingTotals | None" = None
    """An occupancy's totals before its last reset, which are restored if the clock returns to that period."""

    def get_flow_values(self) -> dict[str, float]:
        """Return the totals as they are published, by their keys in `TOTAL_MEASURES`."""
        return {"in": round(self.inward), "out": round(self.outward), "missed_s": self.missed_s}


class LineAccumulator:
    """Accumulates the crossings and the uncounted time of one line, and computes its rates per minute.

    Args:
        totals: The totals to continue from, or None to start at the first counted frame. The time from their
            `until_unix_s` to the next observation counts as missed.
    """

    def __init__(self, totals: CrossingTotals | None) -> None:
        if totals and totals.missed_s:  # The state files of release 0.1 have no `uncertainty`.
            totals = replace(totals, uncertainty=totals.uncertainty | Uncertainty.MAY_BE_LOW)
        self.totals = totals
        self._until_clock_s: float | None = None
        self._is_interrupted = totals is not None
        self._is_waiting = False
        self._rate_window = SlidingWindow(_RATE_WINDOW_S, value_count=2)

    def start_totals(self, since_unix_s: float, timestamp: Timestamp) -> None:
        """Start the totals of a line that has never been counted at `since_unix_s`, so that its downtime is missed."""
        self.totals = CrossingTotals(since_unix_s, since_unix_s)
        self._until_clock_s = timestamp.clock_s - (timestamp.unix_s - since_unix_s)
        self._is_waiting = True

    def add_observation(self, observation: Observation, place: str, line_name: str) -> Reading:
        """Add the crossings of `line_name` in `observation`, and return the new reading of `place`."""
        timestamp, flow = observation.timestamp, observation.flow
        if not flow or flow.is_frame_rate_too_low:
            return self._add_uncounted_observation(observation, place)
        has_gap = self.totals is not None and (flow.is_incomplete or self._has_gap(timestamp, self._is_waiting))
        self._is_interrupted = self._is_waiting = False
        inward, outward = flow.crossings.get(line_name, (0, 0))
        if has_gap and not flow.duration_s:
            self._rate_window = SlidingWindow(_RATE_WINDOW_S, value_count=2)
        else:
            self._rate_window.add_sample(flow.duration_s, inward, outward)
        rates = self._compute_rates()
        flags = (flow.quality_flag, *observation.quality_flags) if flow.quality_flag else observation.quality_flags
        missed_s = self._compute_gap_s(timestamp) if has_gap else 0
        increment = self._add_amounts(
            timestamp, inward, outward, missed_s, get_uncertainty(flags), rates.get("in_per_min", 0)
        )
        assert self.totals
        return Reading(
            place,
            "line",
            "incomplete" if has_gap else "ok",
            flow=self.totals.get_flow_values() | rates,
            since_unix_s=self.totals.since_unix_s,
            total_uncertainty=self.totals.uncertainty,
            quality_flags=flags,
            flow_flag=flow.quality_flag,
            increment=increment,
        )

    def _add_uncounted_observation(self, observation: Observation, place: str) -> Reading:
        timestamp = observation.timestamp
        increment = CrossingIncrement(uncertainty=Uncertainty.MAY_BE_LOW)
        if self.totals and self._has_gap(timestamp, is_idle=True):
            self._is_interrupted = True
            increment = self._add_amounts(timestamp, missed_s=self._compute_gap_s(timestamp))
        if observation.flow and (flag := observation.flow.quality_flag):
            return Reading(place, "line", "incomplete", quality_flags=(flag,), flow_flag=flag, increment=increment)
        if not self.totals:
            return Reading(place, "line", observation.status, increment=increment)
        return Reading(
            place,
            "line",
            observation.status,
            flow=self.totals.get_flow_values(),
            since_unix_s=self.totals.since_unix_s,
            total_uncertainty=self.totals.uncertainty | increment.uncertainty,
            increment=increment,
        )

    def _add_amounts(
        self,
        timestamp: Timestamp,
        inward: float = 0,
        outward: float = 0,
        missed_s: float = 0,
        uncertainty: Uncertainty = Uncertainty.NONE,
        in_per_min: float = 0,
    ) -> CrossingIncrement:
        """Advance the totals to `timestamp`, and return the change in their published values, which are integers."""
        previous = self.totals or CrossingTotals(timestamp.unix_s, timestamp.unix_s)
        if missed_s:
            uncertainty |= Uncertainty.MAY_BE_LOW
        self._until_clock_s = timestamp.clock_s
        self.totals = CrossingTotals(
            since_unix_s=previous.since_unix_s,
            until_unix_s=timestamp.unix_s,
            inward=previous.inward + inward,
            outward=previous.outward + outward,
            missed_s=previous.missed_s + missed_s,
            uncertainty=previous.uncertainty | uncertainty if uncertainty else previous.uncertainty,
            peak_in_per_min=max(previous.peak_in_per_min, in_per_min),
        )
        return CrossingIncrement(
            round(self.totals.inward) - round(previous.inward),
            round(self.totals.outward) - round(previous.outward),
            missed_s,
            uncertainty,
        )

    def _has_gap(self, timestamp: Timestamp, is_idle: bool) -> bool:
        """Return whether counting was interrupted, or `is_idle` and the totals are older than tracking can bridge."""
        return self._is_interrupted or (is_idle and self._compute_gap_s(timestamp) > MAX_FRAME_INTERVAL_S)

    def _compute_gap_s(self, timestamp: Timestamp) -> float:
        """Return the seconds from the end of the totals to `timestamp`."""
        assert self.totals
        if self._until_clock_s is None:  # The totals precede a restart.
            return max(timestamp.unix_s - self.totals.until_unix_s, _MIN_GAP_S)
        return max(timestamp.clock_s - self._until_clock_s, _MIN_GAP_S)

    def _compute_rates(self) -> dict[str, float]:
        if self._rate_window.duration_s < _MIN_RATE_WINDOW_S:
            return {}
        inward, outward = self._rate_window.sums.tolist()
        duration_s = self._rate_window.duration_s
        return {"in_per_min": max(0.0, 60 * inward / duration_s), "out_per_min": max(0.0, 60 * outward / duration_s)}

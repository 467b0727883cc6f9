"""The totals and rates of a group of lines."""

from runtime.common.quality_flags import Uncertainty
from runtime.pipeline.observation import Timestamp
from runtime.state.doors import DoorSet
from runtime.state.line_totals import CrossingTotals
from runtime.state.records import CrossingIncrement, Reading


class LineGroupAccumulator:
    """Accumulates the crossings of a group's lines, continuing from `totals` unless that is None.

    It sums the lines' increments and not their totals, so adding, removing or restarting a line causes no step.
    """

    def __init__(self, totals: CrossingTotals | None) -> None:
        self.totals = totals
        self.doors = DoorSet()

    def add_crossings(self, place: str, timestamp: Timestamp) -> Reading:
        """Add the increments of `doors`, and return the new reading, which is `stale` while no door is counted."""
        is_counted, is_complete, flags = self.doors.is_counted, self.doors.is_complete, self.doors.quality_flags
        if not self.totals and not is_counted:
            increment = CrossingIncrement(uncertainty=Uncertainty.MAY_BE_LOW)
            return Reading(place, "line", "stale", quality_flags=flags, increment=increment)

        previous = self.totals or CrossingTotals(timestamp.unix_s, timestamp.unix_s)
        increment, door_errors = self.doors.merge_increments(previous, timestamp)
        uncertainty = previous.uncertainty
        for error in door_errors:
            uncertainty |= error.uncertainty
        self.totals = CrossingTotals(
            since_unix_s=previous.since_unix_s,
            until_unix_s=timestamp.unix_s,
            inward=previous.inward + increment.inward,
            outward=previous.outward + increment.outward,
            missed_s=previous.missed_s + increment.missed_s,
            uncertainty=uncertainty,
        )
        return Reading(
            place,
            "line",
            "ok" if is_complete else "incomplete" if is_counted else "stale",
            flow=self.totals.get_flow_values() | self.doors.sum_rates(),
            since_unix_s=previous.since_unix_s,
            total_uncertainty=uncertainty if is_complete else uncertainty | Uncertainty.MAY_BE_LOW,
            quality_flags=flags,
            increment=increment,
        )

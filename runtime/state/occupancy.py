"""The count of an occupancy, its direction of error and its daily reset."""

from dataclasses import replace
from datetime import datetime, timedelta, tzinfo

from runtime.common.quality_flags import QualityFlag, Uncertainty, deduplicate_flags
from runtime.config.flow import OccupancyConfig
from runtime.flow.meter import MAX_FRAME_INTERVAL_S
from runtime.pipeline.observation import Timestamp
from runtime.state.doors import DOOR_CAPACITY_PER_MIN, DoorSet
from runtime.state.line_totals import CrossingTotals
from runtime.state.records import CrossingIncrement, Reading

STARTED_AFTER_RESET = QualityFlag(
    "started_after_reset", "counting began after the last reset, so whoever was inside by then is missing"
)
DOOR_NOT_COUNTED = QualityFlag("door_not_counted", "a door was not counted for a time since the last reset")


class OccupancyAccumulator:
    """Accumulates the crossings of an occupancy's doors, continuing from `totals` unless that is None."""

    def __init__(self, totals: CrossingTotals | None) -> None:
        if totals and totals.missed_s and not totals.uncertainty:  # The state files of release 0.1 have neither field.
            max_missed_entries = totals.missed_s / 60 * DOOR_CAPACITY_PER_MIN
            totals = replace(totals, uncertainty=Uncertainty.UNKNOWN, max_missed_entries=max_missed_entries)
        self.totals = totals
        self.doors = DoorSet()

    def set_count(self, count: int, settings: OccupancyConfig, unix_s: float) -> None:
        """Start new totals at `unix_s` with `count` people inside, which discards every earlier error."""
        self.totals = replace(_create_period(settings, unix_s, from_reset=True), inside=count)

    def add_crossings(self, place: str, settings: OccupancyConfig, time_zone: tzinfo, timestamp: Timestamp) -> Reading:
        """Add the increments of `doors`, and return the new reading. It has no count while no door is counted.

        `time_zone` is that of `settings.reset_at`.
        """
        doors = self.doors
        increment = CrossingIncrement(uncertainty=Uncertainty.MAY_BE_LOW)
        if self.totals or doors.is_counted:
            increment = self._add_increments(settings, time_zone, timestamp)
        if not self.totals or not doors.is_counted:
            reading = Reading.create_unknown(place, "occupancy")
            return replace(reading, quality_flags=doors.quality_flags, increment=increment)

        totals, flags = self.totals, []
        uncertainty = totals.uncertainty
        if not totals.from_reset:
            flags.append(STARTED_AFTER_RESET)
            uncertainty |= Uncertainty.MAY_BE_LOW
        if not doors.is_complete:
            uncertainty |= doors.get_failure_uncertainty()
        if totals.missed_s or not doors.is_complete:
            flags.append(DOOR_NOT_COUNTED)
        return Reading(
            place,
            "occupancy",
            "ok" if doors.is_complete else "incomplete",
            flow=totals.get_flow_values(),
            since_unix_s=totals.since_unix_s,
            count=totals.inside,
            smoothed=totals.inside,
            quality_flags=deduplicate_flags([*flags, *doors.quality_flags]),
            total_uncertainty=uncertainty,
            max_missed_entries=totals.max_missed_entries,
            increment=increment,
        )

    def _add_increments(self, settings: OccupancyConfig, time_zone: tzinfo, timestamp: Timestamp) -> CrossingIncrement:
        """Advance `totals` to `timestamp`, and return the sum of the increments of `doors`."""
        unix_s = timestamp.unix_s
        previous = _select_period(self.totals, settings, time_zone, unix_s)
        increment, door_errors = self.doors.merge_increments(previous, timestamp)
        count_uncertainty, max_missed_entries = previous.uncertainty, previous.max_missed_entries
        for door, crossing_uncertainty, missed_s in door_errors:
            max_missed_entries += door.compute_max_entries(missed_s)
            count_uncertainty |= door.convert_uncertainty(crossing_uncertainty)
        self.totals = CrossingTotals(  # This runs for every frame, and `replace` takes twice as long.
            since_unix_s=previous.since_unix_s,
            until_unix_s=unix_s,
            inward=previous.inward + increment.inward,
            outward=previous.outward + increment.outward,
            missed_s=previous.missed_s + increment.missed_s,
            uncertainty=count_uncertainty,
            max_missed_entries=max_missed_entries,
            inside=max(0, previous.inside + increment.inward - increment.outward),
            from_reset=previous.from_reset,
            initial_count=previous.initial_count,
            previous_period=previous.previous_period,
        )
        return increment


def _select_period(
    totals: CrossingTotals | None, settings: OccupancyConfig, time_zone: tzinfo, unix_s: float
) -> CrossingTotals:
    """Return the totals that apply at `unix_s`: `totals`, new ones after a reset, or those before a false reset."""
    initial_count = settings.initial_count
    if not totals or totals.initial_count != initial_count:
        return _create_period(settings, unix_s, from_reset=initial_count is not None)
    if totals.previous_period and totals.previous_period.since_unix_s <= unix_s < totals.since_unix_s:
        totals = _merge_periods(totals.previous_period, totals)
    if unix_s // 60 == totals.until_unix_s // 60:  # A reset can be due only at the start of a minute.
        return totals
    reset_s = _find_last_reset_s(settings, time_zone, unix_s)
    # A reset is due if `reset_at` has passed since both the period's start and its last update, so changing `reset_at`
    # or the time zone causes none. A time that is in the future, because the clock was set back, does not apply.
    past_times_s = [time_s for time_s in (totals.since_unix_s, totals.until_unix_s) if time_s <= unix_s]
    if reset_s is None or reset_s <= max(past_times_s, default=unix_s):
        return totals
    period = _create_period(settings, reset_s, from_reset=unix_s - reset_s <= MAX_FRAME_INTERVAL_S)
    return replace(period, previous_period=replace(totals, previous_period=None))


def _create_period(settings: OccupancyConfig, since_unix_s: float, from_reset: bool) -> CrossingTotals:
    count = settings.initial_count
    return CrossingTotals(since_unix_s, since_unix_s, inside=count or 0, from_reset=from_reset, initial_count=count)


def _merge_periods(earlier: CrossingTotals, later: CrossingTotals) -> CrossingTotals:
    """Return the totals that would exist without the reset between `earlier` and `later`."""
    return replace(
        earlier,
        inward=earlier.inward + later.inward,
        outward=earlier.outward + later.outward,
        missed_s=earlier.missed_s + later.missed_s,
        uncertainty=earlier.uncertainty | later.uncertainty,
        max_missed_entries=earlier.max_missed_entries + later.max_missed_entries,
        inside=max(0, earlier.inside + later.inward - later.outward),
    )


def _find_last_reset_s(settings: OccupancyConfig, time_zone: tzinfo, unix_s: float) -> float | None:
    """Return the Unix time of the last `settings.reset_at` up to `unix_s`, or None if there is no daily reset."""
    if settings.reset_at is None:
        return None
    today = datetime.fromtimestamp(unix_s, time_zone).date()
    reset_times_s = (
        datetime.combine(day, settings.reset_at, time_zone).timestamp() for day in (today, today - timedelta(days=1))
    )
    return next(reset_s for reset_s in reset_times_s if reset_s <= unix_s)

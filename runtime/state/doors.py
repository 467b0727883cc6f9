"""The lines that an occupancy or a group combines, and the sum of their crossings."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

from runtime.common.quality_flags import QualityFlag, Uncertainty, deduplicate_flags
from runtime.pipeline.observation import Timestamp
from runtime.state.line_totals import CrossingTotals
from runtime.state.records import CrossingIncrement, Reading

_RATE_MEASURES = ("in_per_min", "out_per_min")
_MIN_ONE_WAY_CROSSINGS = 10
_MIN_ONE_WAY_FRACTION = 0.95
# An uncounted door is assumed to admit at most this rate, or its highest measured rate if that is higher.
DOOR_CAPACITY_PER_MIN = 120


class Door(NamedTuple):
    """The latest reading and the totals of one line of an occupancy or a group."""

    reading: Reading
    totals: CrossingTotals | None

    @property
    def is_counted(self) -> bool:
        return bool(self.reading.flow) and self.reading.status in ("ok", "incomplete")

    def convert_uncertainty(self, crossing_uncertainty: Uncertainty) -> Uncertainty:
        """Return the error in the count inside that an error in this door's crossings causes.

        Missed entries make the count low, and missed exits make it high. A door has both unless its totals show that
        it is one-way.
        """
        if not crossing_uncertainty:
            return Uncertainty.NONE
        inward, outward = (self.totals.inward, self.totals.outward) if self.totals else (0, 0)
        if max(inward, outward) < max(_MIN_ONE_WAY_CROSSINGS, _MIN_ONE_WAY_FRACTION * (inward + outward)):
            return Uncertainty.UNKNOWN
        return crossing_uncertainty if inward > outward else crossing_uncertainty.negate()

    def compute_max_entries(self, duration_s: float) -> float:
        """Return the largest plausible number of people who enter through this door in `duration_s` seconds."""
        if Uncertainty.MAY_BE_LOW not in self.convert_uncertainty(Uncertainty.MAY_BE_LOW):
            return 0
        return duration_s / 60 * max(DOOR_CAPACITY_PER_MIN, self.totals.peak_in_per_min if self.totals else 0)


class DoorError(NamedTuple):
    """A lasting error that one observation of `door` adds to the combined totals."""

    door: Door
    uncertainty: Uncertainty
    """The direction of error in the door's crossings."""
    missed_s: float


class DoorSet:
    """The combined state of the doors of one group or occupancy.

    An update costs the same for any number of other doors, so that one place can combine a large site's lines.
    """

    def __init__(self) -> None:
        self._missed_until_clock_s = -math.inf
        self.replace_doors({})

    def replace_doors(self, doors: Mapping[str, Door]) -> None:
        """Make `doors`, by place, the members. Their increments are not added."""
        self.quality_flags: tuple[QualityFlag, ...] = ()
        self._door_flags: dict[str, tuple[QualityFlag, ...]] = dict.fromkeys(doors, ())
        self._counted_places: set[str] = set()
        self._failure_uncertainties: dict[str, Uncertainty] = {}
        self._rates: dict[str, dict[str, float]] = {key: {} for key in _RATE_MEASURES}
        self.update_doors(doors)
        self._updated_doors: list[Door] = []

    @property
    def is_counted(self) -> bool:
        """Whether any door is counted."""
        return bool(self._counted_places)

    @property
    def is_complete(self) -> bool:
        """Whether every door has the status `ok`."""
        return not self._failure_uncertainties

    def update_doors(self, doors: Mapping[str, Door]) -> None:
        """Store those of `doors` that are members, whose increments the next `merge_increments` adds."""
        self._updated_doors = []
        have_flags_changed = False
        for place, door in doors.items():
            if place in self._door_flags:
                have_flags_changed |= door.reading.quality_flags != self._door_flags[place]
                self._store_door(place, door)
                self._updated_doors.append(door)
        if have_flags_changed:
            self.quality_flags = deduplicate_flags(chain.from_iterable(self._door_flags.values()))

    def get_failure_uncertainty(self) -> Uncertainty:
        """Return the error in the count inside that the doors cause whose status is not `ok`."""
        return reduce(or_, set(self._failure_uncertainties.values()), Uncertainty.NONE)

    def sum_rates(self) -> dict[str, float]:
        """Return the summed rates, if any. Only an incomplete set, whose rates are lower bounds, may omit a door."""
        min_door_count = len(self._door_flags) if self.is_complete else 1
        return {key: sum(rates.values()) for key, rates in self._rates.items() if len(rates) >= min_door_count}

    def merge_increments(
        self, totals: CrossingTotals, timestamp: Timestamp
    ) -> tuple[CrossingIncrement, list[DoorError]]:
        """Return what the updated doors add to the combined `totals`, and the errors in that.

        Time that several doors miss simultaneously is added once.
        """
        doors, self._updated_doors = self._updated_doors, []
        period_s = abs(timestamp.unix_s - totals.since_unix_s)
        inward = outward = 0
        missed_s = 0.0
        # At the instant at which the totals start, a door that awaits its first frame has not missed anything yet.
        uncertainty = Uncertainty.NONE if self.is_complete or not period_s else Uncertainty.MAY_BE_LOW
        errors = []
        for door in doors:
            if not (increment := door.reading.increment):
                continue
            inward += increment.inward
            outward += increment.outward
            if not increment.uncertainty:  # Missed time always has an uncertainty.
                continue
            uncertainty |= increment.uncertainty
            door_missed_s = min(increment.missed_s, period_s)
            missed_s = max(missed_s, door_missed_s)
            if door_missed_s or door.is_counted:
                errors.append(DoorError(door, increment.uncertainty, door_missed_s))
        if missed_s:
            if totals.missed_s:
                missed_s = min(missed_s, max(0.0, timestamp.clock_s - self._missed_until_clock_s))
            self._missed_until_clock_s = timestamp.clock_s
        return CrossingIncrement(inward, outward, missed_s, uncertainty), errors

    def _store_door(self, place: str, door: Door) -> None:
        reading = door.reading
        self._door_flags[place] = reading.quality_flags
        if door.is_counted:
            self._counted_places.add(place)
        else:
            self._counted_places.discard(place)
        if reading.status == "ok":
            self._failure_uncertainties.pop(place, None)
        else:
            self._failure_uncertainties[place] = door.convert_uncertainty(Uncertainty.MAY_BE_LOW)
        for key, rates in self._rates.items():
            if (rate := reading.flow.get(key)) is None:
                rates.pop(place, None)
            else:
                rates[place] = rate

"""The totals of all of a site's lines, groups of lines and occupancies."""

from collections.abc import Iterable, Mapping

from runtime.common.errors import UserError
from runtime.config.site import SiteConfig
from runtime.pipeline.observation import Observation, Timestamp
from runtime.state.camera_places import CameraPlaces
from runtime.state.doors import Door
from runtime.state.line_groups import LineGroupAccumulator
from runtime.state.line_totals import CrossingTotals, LineAccumulator
from runtime.state.occupancy import OccupancyAccumulator
from runtime.state.records import Reading
from runtime.state.renames import rename_keys


class TotalsTracker:
    """Maintains the totals of every line, group of lines and occupancy of a site, starting from `persisted_totals`."""

    def __init__(self, site: SiteConfig, persisted_totals: Mapping[str, CrossingTotals]) -> None:
        self.revision = 0
        """The number of times that a crossing or `set_occupancy_count` has changed the persistent totals."""
        self._line_readings: dict[str, Reading] = {}
        self._lines = {place: LineAccumulator(persisted_totals.get(place)) for place in site.get_line_cameras()}
        self._groups = {name: LineGroupAccumulator(persisted_totals.get(name)) for name in site.get_line_groups()}
        self._occupancies = {name: OccupancyAccumulator(persisted_totals.get(name)) for name in site.occupancy}
        self._recorded_places: set[str] = set()
        self.apply_settings(site, {})

    def apply_settings(self, site: SiteConfig, new_names: Mapping[str, str]) -> None:
        """Switch to `site`. A place retains its totals if it is moved, or renamed as in `new_names`."""
        self._site = site
        self._time_zone = site.get_time_zone()
        line_groups = site.get_line_groups()
        self._member_lines = line_groups | {name: occupancy.lines for name, occupancy in site.occupancy.items()}
        # Tracking restarts for a renamed line, and a new accumulator counts that gap as missed.
        renamed_lines = {place: LineAccumulator(self._lines[place].totals) for place in self._lines.keys() & new_names}
        lines = rename_keys(self._lines | renamed_lines, new_names)
        groups = rename_keys(self._groups, new_names)
        occupancies = rename_keys(self._occupancies, new_names)
        self._lines = {place: lines.get(place) or LineAccumulator(None) for place in site.get_line_cameras()}
        self._groups = {name: groups.get(name) or LineGroupAccumulator(None) for name in line_groups}
        self._occupancies = {name: occupancies.get(name) or OccupancyAccumulator(None) for name in site.occupancy}
        retained_lines = self._lines.keys() - new_names.keys() - set(new_names.values())
        self._line_readings = {place: self._line_readings[place] for place in retained_lines & set(self._line_readings)}
        self._recorded_places = {new_names.get(place, place) for place in self._recorded_places}
        self._persistent_totals: dict[str, CrossingTotals] = {}
        self._store_totals([*self._lines, *self._member_lines])
        self._prepared_places: set[str] = set()

    def get_persistent_totals(self) -> dict[str, CrossingTotals]:
        """Return the totals to restore after a restart. Those of recordings are omitted: they start at 0 every run."""
        return self._persistent_totals.copy()

    def update_totals(self, observation: Observation, places: CameraPlaces) -> dict[str, Reading]:
        """Add the crossings in `observation`, whose camera has `places`, and return the new readings by place."""
        timestamp = observation.timestamp
        combined_places = [*places.line_groups, *places.occupancies]
        is_recording = timestamp.position_s is not None
        if is_recording:
            self._reset_recorded_places({*places.lines.values(), *combined_places} - self._recorded_places)
        for place in combined_places:
            self._prepare_doors(place, timestamp)
        line_readings = {
            place: self._lines[place].add_observation(observation, place, name) for name, place in places.lines.items()
        }
        self._line_readings |= line_readings
        if not is_recording and any(line.increment and line.increment.has_crossings for line in line_readings.values()):
            self.revision += 1
        doors = {place: self._get_door(place) for place in line_readings} if combined_places else {}
        readings = line_readings | {place: self._add_crossings(place, doors, timestamp) for place in combined_places}
        self._store_totals(readings)
        return readings

    def set_occupancy_count(self, place: str, count: int, timestamp: Timestamp) -> Reading:
        """Restart the occupancy `place` with `count` people inside, and return its new reading."""
        if place in self._recorded_places:
            raise UserError(f"{place!r} is counted from recordings", "set its initial_count, and run the site again")
        self._occupancies[place].set_count(count, self._site.occupancy[place], timestamp.unix_s)
        self._prepare_doors(place, timestamp)
        reading = self._add_crossings(place, {}, timestamp)
        self._store_totals([place])
        self.revision += 1
        return reading

    def _add_crossings(self, place: str, updated_doors: Mapping[str, Door], timestamp: Timestamp) -> Reading:
        """Add the increments of those `updated_doors` that belong to the group or occupancy `place`."""
        self._get_combined(place).doors.update_doors(updated_doors)
        if place in self._groups:
            return self._groups[place].add_crossings(place, timestamp)
        settings = self._site.occupancy[place]
        time_zone = settings.time_zone or self._time_zone
        return self._occupancies[place].add_crossings(place, settings, time_zone, timestamp)

    def _get_combined(self, place: str) -> LineGroupAccumulator | OccupancyAccumulator:
        return self._groups.get(place) or self._occupancies[place]

    def _store_totals(self, places: Iterable[str]) -> None:
        """Update the persistent totals of `places`."""
        for place in places:
            totals = (self._lines.get(place) or self._get_combined(place)).totals
            if totals and place not in self._recorded_places:
                self._persistent_totals[place] = totals
            else:
                self._persistent_totals.pop(place, None)

    def _get_door(self, line: str) -> Door:
        reading = self._line_readings.get(line) or Reading.create_unknown(line, "line")
        return Door(reading, self._lines[line].totals)

    def _prepare_doors(self, place: str, timestamp: Timestamp) -> None:
        """Give the group or occupancy `place` its current doors, unless that is done since the settings changed.

        Once `place` has totals, each line that has never been counted gets its own, so that its downtime is missed.
        """
        if place in self._prepared_places:
            return
        accumulator, lines = self._get_combined(place), self._member_lines[place]
        if accumulator.totals:
            for line in lines:
                if not self._lines[line].totals:
                    self._lines[line].start_totals(accumulator.totals.until_unix_s, timestamp)
            self._store_totals(lines)
            self._prepared_places.add(place)
        accumulator.doors.replace_doors({line: self._get_door(line) for line in lines})

    def _reset_recorded_places(self, places: set[str]) -> None:
        """Mark `places` and their lines as belonging to recordings, and discard any totals restored for them."""
        if not places:
            return
        self._prepared_places.clear()
        member_lines = {line for place in places for line in self._member_lines.get(place, ())}
        places = places | (member_lines - self._recorded_places)
        self._recorded_places |= places
        self._lines |= {place: LineAccumulator(None) for place in places if place in self._lines}
        self._groups |= {place: LineGroupAccumulator(None) for place in places if place in self._groups}
        self._occupancies |= {place: OccupancyAccumulator(None) for place in places if place in self._occupancies}
        self._store_totals(places)

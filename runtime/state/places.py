"""The latest reading of every place: cameras, zones, groups, lines and occupancies."""

import math
from collections.abc import Iterable, Mapping

from runtime.common.quality_flags import QualityFlag, deduplicate_flags
from runtime.config.flow import FLOW_MEASURES
from runtime.config.site import SiteConfig, format_place
from runtime.pipeline.observation import Observation, Timestamp
from runtime.state.camera_places import index_camera_places
from runtime.state.line_totals import CrossingTotals
from runtime.state.records import PlaceKind, Reading
from runtime.state.totals import TotalsTracker

# Changing one of these camera settings does not reset all of the camera's places.
_GEOMETRY_KEYS = {"zones", "area_m2", "ground", "lines", "flow", "usual_direction_deg"}
_COUNT_INDEPENDENT_KEYS = {"second_opinion", "skip_unchanged", "max_fps", "stale_after_s", "frozen_after_s"}


class PlaceReadings:
    """Smooths the counts of cameras and zones, sums groups, and stores the latest `Reading` of each place."""

    def __init__(self, site: SiteConfig, persisted_totals: Mapping[str, CrossingTotals]) -> None:
        self.totals = TotalsTracker(site, persisted_totals)
        self.readings: dict[str, Reading] = {}
        self._definitions: dict[str, object] = {}
        self._last_observation_s: dict[str, float] = {}
        self.apply_settings(site, {})

    def apply_settings(self, site: SiteConfig, new_names: Mapping[str, str]) -> set[str]:
        """Switch to `site`, and return the places that were reset because their name or definition changed."""
        definitions = _build_place_definitions(site)
        changed = {place for place, definition in definitions.items() if self._definitions.get(place) != definition}
        changed |= definitions.keys() & new_names.values()
        self._site = site
        self._definitions = definitions
        self._areas_m2 = site.compute_areas_m2()
        self._flow_measures = site.get_flow_measures()
        self.place_cameras = site.get_place_cameras()
        self.camera_places = index_camera_places(site)
        self._kinds = map_place_kinds(site)
        self.totals.apply_settings(site, new_names)
        self._last_observation_s = {
            camera: clock_s for camera, clock_s in self._last_observation_s.items() if camera in site.cameras
        }
        self.readings = {
            place: self.readings.get(place) or self._create_unknown_reading(place) for place in definitions
        }
        self._reset_places(changed)
        return changed

    def reset_camera(self, camera: str) -> set[str]:
        """Reset the places that depend on `camera`, and return their names."""
        places = {place for place, cameras in self.place_cameras.items() if camera in cameras}
        self._reset_places(places)
        return places

    def update_readings(self, observation: Observation) -> None:
        """Update the reading of every place that depends on the camera of `observation`."""
        camera, result = observation.camera, observation.result
        clock_s, smoothing_s = observation.timestamp.clock_s, self._site.smoothing_s
        elapsed_s = max(0.0, clock_s - self._last_observation_s.get(camera, clock_s))
        decay = math.exp(-elapsed_s / smoothing_s) if smoothing_s else 0
        self._last_observation_s[camera] = clock_s

        places = self.camera_places[camera]
        counts = {camera: result.count if result else None}
        for zone, place in places.zones.items():
            counts[place] = observation.zone_counts.get(zone)
        for place, count in counts.items():
            self.readings[place] = self._create_reading(self.readings[place], observation, count, decay)
        if places.lines:
            self.readings |= self.totals.update_totals(observation, places)
        for group in places.count_groups:
            self.readings[group] = self._sum_group(group)

    def set_occupancy_count(self, place: str, count: int, timestamp: Timestamp) -> None:
        """Restart the occupancy `place` with `count` people inside."""
        self.readings[place] = self.totals.set_occupancy_count(place, count, timestamp)

    def _create_reading(
        self, previous: Reading, observation: Observation, count: float | None, decay: float
    ) -> Reading:
        """Return the reading that follows `previous`, whose weight in the exponential smoothing is `decay`."""
        place, result, flow = previous.place, observation.result, observation.flow
        smoothed = count
        if count is not None and previous.smoothed is not None and previous.status == observation.status:
            smoothed = count + decay * (previous.smoothed - count)
        return Reading(
            place,
            previous.kind,
            observation.status,
            count=count,
            smoothed=smoothed,
            area_m2=self._areas_m2[place],
            quality_flags=observation.quality_flags,
            flow=self._compute_flow_values(previous, observation, decay),
            flow_flag=flow.quality_flag if flow else None,
            interval=result.interval if result and place == observation.camera else None,
        )

    def _compute_flow_values(
        self, previous: Reading, observation: Observation, decay: float
    ) -> dict[str, float | None]:
        """Return the flow values of the place of `previous`, by measure.

        Safety measures are smoothed like the count, so that a dip in one frame does not reset an alarm's hold timer.
        """
        zone_flow = observation.flow.zones.get(previous.place) if observation.flow else None
        values = {}
        for key in self._flow_measures.get(previous.place, ()):
            value = getattr(zone_flow, key) if zone_flow else None
            previous_value = previous.flow.get(key)
            if FLOW_MEASURES[key].aggregation == "highest" and value is not None and previous_value is not None:
                value += decay * (previous_value - value)
            values[key] = value
        return values

    def _reset_places(self, places: set[str]) -> None:
        self.readings |= {place: self._create_unknown_reading(place) for place in places}
        self.readings |= {group: self._sum_group(group) for group, kind in self._kinds.items() if kind == "group"}

    def _create_unknown_reading(self, place: str) -> Reading:
        return Reading.create_unknown(place, self._kinds[place])

    def _sum_group(self, group: str) -> Reading:
        counts, smoothed, is_complete = [], 0.0, True
        flags: list[QualityFlag] = []
        for place in self._site.groups[group]:  # This runs for every frame, so it makes only one pass.
            member = self.readings[place]
            is_complete &= member.status == "ok"
            if member.count is not None:
                counts.append(member.count)
                smoothed += member.smoothed or 0
                flags += member.quality_flags
        if not counts:
            return self._create_unknown_reading(group)
        return Reading(
            group,
            "group",
            "ok" if is_complete else "incomplete",
            count=sum(counts),
            smoothed=smoothed,
            area_m2=self._areas_m2[group],
            quality_flags=deduplicate_flags(flags),
        )


def get_place_kind(site: SiteConfig, place: str) -> PlaceKind:
    """Return the kind of the readings of `place`."""
    return map_place_kinds(site)[place]


def map_place_kinds(site: SiteConfig) -> dict[str, PlaceKind]:
    """Return the kind of the readings of each place of `site`."""
    line_groups = site.get_line_groups()
    places_by_kind: dict[PlaceKind, Iterable[str]] = {
        "camera": site.cameras,
        "zone": [format_place(camera, zone) for camera, settings in site.cameras.items() for zone in settings.zones],
        "group": site.groups.keys() - line_groups.keys(),
        "line": [*site.get_line_cameras(), *line_groups],
        "occupancy": site.occupancy,
    }
    return {place: kind for kind, places in places_by_kind.items() for place in places}


def _build_place_definitions(site: SiteConfig) -> dict[str, object]:
    """Return, for each place, a comparable value that contains every setting on which its readings depend."""
    definitions: dict[str, object] = {}
    areas_m2 = site.compute_areas_m2()
    ignored_keys = _GEOMETRY_KEYS | _COUNT_INDEPENDENT_KEYS
    for place, camera, zone in site.iter_regions():
        camera_settings = {key: value for key, value in site.cameras[camera] if key not in ignored_keys}
        definitions[place] = (camera_settings, zone.polygon, areas_m2[place], site.model, site.precision, site.max_side)
    lines = {
        format_place(camera, name): line
        for camera, settings in site.cameras.items()
        for name, line in settings.lines.items()
    }
    member_definitions = definitions | lines
    groups = {group: [member_definitions[member] for member in members] for group, members in site.groups.items()}
    return definitions | groups | lines | site.occupancy

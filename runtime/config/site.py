"""The schema of the site file's top level, groups and alarms, and the validation that spans its sections.

A place is a camera, zone, group, line or occupancy, identified by a name that is unique within the site.
"""

import difflib
import socket
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from runtime.common.errors import SettingsError, UserError
from runtime.common.precisions import PrecisionChoice
from runtime.config import geometry
from runtime.config.cameras import CameraConfig, ZoneConfig
from runtime.config.flow import FLOW_MEASURES, TOTAL_MEASURES, OccupancyConfig, reject_repeated_lines
from runtime.config.outputs import OutputsConfig
from runtime.config.schedule import Schedule, parse_schedule
from runtime.config.time_zones import TimeZoneSetting, get_machine_time_zone
from runtime.config.values import CaseInsensitive, ConfigSection, EntryName, NumberToString, UserPath
from runtime.sources.address import redact_source

FORMAT_VERSION = 1
_DOWN_ALARM_THRESHOLD = 0.5
_MAX_GROUP_OVERLAP_FRACTION = 0.02
_ALARM_MEASURE_NAMES = (
    "count",
    "density",
    "rise",
    "down",
    *(name for name, measure in FLOW_MEASURES.items() if measure.can_alarm),
)


class AlarmConfig(ConfigSection):
    """An alarm that is raised when the `measure` of the place `watch` exceeds `above` for `hold_s` seconds."""

    watch: Annotated[str, NumberToString]
    measure: Annotated[str, CaseInsensitive] = "count"
    above: PositiveFloat
    clear_below: PositiveFloat | None = None
    hold_s: NonNegativeFloat = 5
    window_s: Annotated[float, Field(ge=1, le=3600)] = 30
    active: Schedule | None = None
    """The days and hours in which the alarm is evaluated, in the site's time zone, or None for always."""

    @model_validator(mode="before")
    @classmethod
    def _set_down_threshold(cls, values: Any) -> Any:
        """Set the fixed threshold of a `down` alarm, whose measure is either 0 or 1."""
        if not isinstance(values, dict) or str(values.get("measure")).lower() != "down":
            return values
        if values.get("above") or values.get("clear_below"):
            raise SettingsError("a 'down' alarm has no threshold", "remove above and clear_below, and set hold_s")
        return values | {"above": _DOWN_ALARM_THRESHOLD}

    @field_validator("measure")
    @classmethod
    def _validate_measure(cls, measure: str) -> str:
        if measure not in _ALARM_MEASURE_NAMES:
            raise SettingsError(
                f"unknown measure {redact_source(measure)!r}",
                f"use one of {', '.join(map(repr, _ALARM_MEASURE_NAMES))}",
            )
        return measure

    @field_validator("active", mode="before")
    @classmethod
    def _parse_active_hours(cls, value: Any) -> Schedule:
        return parse_schedule(value)

    @field_serializer("active")
    def _format_active_hours(self, active: Schedule | None) -> str | None:
        return active.text if active else None

    @field_validator("clear_below")
    @classmethod
    def _validate_clear_threshold(cls, clear_below: float, info: ValidationInfo) -> float:
        above = info.data.get("above", clear_below)
        if clear_below > above:
            raise SettingsError(f"expected at most the value of 'above' ({above:g}), got {clear_below:g}")
        return clear_below


class SiteConfig(ConfigSection):
    """The validated content of a site file."""

    cameras: Annotated[dict[EntryName, CameraConfig], Field(min_length=1)]
    version: PositiveInt = FORMAT_VERSION
    device: EntryName = Field(default_factory=socket.gethostname)
    time_zone: TimeZoneSetting | None = None
    model: UserPath | None = None
    precision: Annotated[PrecisionChoice, CaseInsensitive] = "auto"
    max_side: PositiveInt | None = None
    smoothing_s: NonNegativeFloat = 2
    state_dir: UserPath | None = None
    groups: dict[EntryName, Annotated[list[Annotated[str, NumberToString]], Field(min_length=1)]] = Field({})
    occupancy: dict[EntryName, OccupancyConfig] = Field({})
    alarms: dict[EntryName, AlarmConfig] = Field({})
    outputs: OutputsConfig = Field(default_factory=OutputsConfig)
    _variables: tuple[tuple[str, tuple[str, ...]], ...] = PrivateAttr(())

    @model_validator(mode="before")
    @classmethod
    def _validate_version(cls, values: Any) -> Any:
        """Reject a newer format first, because its new keys would otherwise be reported as unknown."""
        version = values.get("version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise SettingsError(
                f"this release reads version {FORMAT_VERSION}, not {version}", "upgrade l2hcount", key_path=("version",)
            )
        return values

    @model_validator(mode="after")
    def _validate_references(self) -> "SiteConfig":
        regions = [place for place, _, _ in self.iter_regions()]
        places = [*regions, *self.groups, *self.get_line_cameras(), *self.occupancy]
        if len(set(places)) < len(places):
            duplicate = max(places, key=places.count)
            raise SettingsError(f"{duplicate!r} names two cameras, zones, groups, lines or occupancies", "rename one")
        for name in self.groups:
            self._validate_group(name, regions)
        self._validate_occupancy_lines()
        self._validate_alarms(places)
        self.outputs.validate_notified_alarms(self.alarms)
        return self

    def set_variables(self, variables: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        """Store the name and the key path of each variable that was expanded when the site file was loaded."""
        self._variables = tuple(sorted(variables))  # It takes part in comparisons, which ignore the order of keys.

    def get_variable_names(self) -> dict[tuple[str, ...], list[str]]:
        """Return the names of the variables that were expanded at or below each key path."""
        names: dict[tuple[str, ...], list[str]] = {}
        for name, key_path in self._variables:
            for length in range(1, len(key_path) + 1):
                names.setdefault(key_path[:length], []).append(name)
        return names

    def get_time_zone(self) -> tzinfo:
        """Return `time_zone`, or else the one that every occupancy names, or else the machine's."""
        occupancy_time_zones = {occupancy.time_zone for occupancy in self.occupancy.values()}
        common_time_zone = occupancy_time_zones.pop() if len(occupancy_time_zones) == 1 else None
        return self.time_zone or common_time_zone or get_machine_time_zone()

    def get_model_path(self, base_directory: Path, camera: str | None = None) -> Path:
        """Return the model file of `camera`, or the site's default model file, relative to `base_directory`."""
        from runtime.backends.model_file import resolve_model_path

        camera_model = self.cameras[camera].model if camera else None
        return resolve_model_path(camera_model or self.model, base_directory)

    def require_camera(self, name: str) -> None:
        """Raise `UserError` unless the site has a camera called `name`."""
        if name not in self.cameras:
            raise UserError(f"there is no camera {name!r}", f"use one of {', '.join(self.cameras)}")

    def iter_regions(self) -> Iterator[tuple[str, str, ZoneConfig]]:
        """Yield the place name, camera name and polygon settings of each camera's full frame and of each zone."""
        for camera_name, camera in self.cameras.items():
            full_frame = ZoneConfig(polygon=list(geometry.FULL_FRAME_POLYGON), area_m2=camera.area_m2)
            yield camera_name, camera_name, full_frame
            for zone_name, zone in camera.zones.items():
                yield format_place(camera_name, zone_name), camera_name, zone

    def get_line_cameras(self) -> dict[str, str]:
        """Return the camera name of each line, by the line's place name."""
        return {
            format_place(camera_name, line_name): camera_name
            for camera_name, camera in self.cameras.items()
            for line_name in camera.lines
        }

    def get_line_groups(self) -> dict[str, list[str]]:
        """Return the members of each group that sums lines. The other groups sum the counts of cameras and zones."""
        lines = self.get_line_cameras()
        return {name: members for name, members in self.groups.items() if members[0] in lines}

    def get_flow_measures(self) -> dict[str, list[str]]:
        """Return the available keys of `FLOW_MEASURES` by place name, omitting the places that have none."""
        line_measures = [key for key, measure in FLOW_MEASURES.items() if measure.scope == "line"]
        measures = dict.fromkeys([*self.get_line_cameras(), *self.get_line_groups()], line_measures)
        measures |= {name: list(TOTAL_MEASURES) for name in self.occupancy}
        for place, camera_name, _ in self.iter_regions():
            camera = self.cameras[camera_name]
            if camera.flow:
                measures[place] = [
                    key
                    for key, measure in FLOW_MEASURES.items()
                    if measure.scope == "area" and (camera.ground or not measure.needs_ground)
                ]
        return measures

    def get_place_cameras(self) -> dict[str, list[str]]:
        """Return the names of the cameras that contribute to each place, by place name."""
        camera_by_place = {place: camera for place, camera, _ in self.iter_regions()} | self.get_line_cameras()
        cameras_by_place = {place: [camera] for place, camera in camera_by_place.items()}
        members_by_place = self.groups | {name: occupancy.lines for name, occupancy in self.occupancy.items()}
        for place, members in members_by_place.items():
            cameras_by_place[place] = list(dict.fromkeys(camera_by_place[member] for member in members))
        return cameras_by_place

    def compute_areas_m2(self) -> dict[str, float | None]:
        """Return the floor area of each camera, zone and group by place name, with None where it is unknown."""
        areas_m2 = {
            place: self.cameras[camera].compute_floor_area_m2(zone) for place, camera, zone in self.iter_regions()
        }
        areas_m2 |= {name: None for name in self.cameras if not self._has_frame_area(name)}
        for name, members in self.groups.items():
            known_areas_m2 = [area_m2 for member in members if (area_m2 := areas_m2.get(member))]
            areas_m2[name] = sum(known_areas_m2) if len(known_areas_m2) == len(members) else None
        return areas_m2

    def _has_frame_area(self, camera_name: str) -> bool:
        """Return whether the full frame of a camera has a floor area, which walls and buildings do not inflate."""
        camera = self.cameras[camera_name]
        if camera.area_m2 or not camera.ground:
            return bool(camera.area_m2)
        # A site file that predates camera_height_m may have a density alarm that depends on this area.
        has_existing_alarm = camera.ground.camera_height_m is None and any(
            alarm.measure == "density" and camera_name in self.groups.get(alarm.watch, [alarm.watch])
            for alarm in self.alarms.values()
        )
        return has_existing_alarm or camera.ground.covers_frame(camera.mask_polygons)

    def _validate_group(self, group: str, regions: list[str]) -> None:
        members, lines, key_path = self.groups[group], self.get_line_cameras(), ("groups", group)
        for member in members:
            _require_known_place(key_path, member, [*regions, *lines])
        line = next((member for member in members if member in lines), None)
        region = next((member for member in members if member not in lines), None)
        if line and region:
            raise SettingsError(
                f"{line!r} is a line and {region!r} is not, and crossings cannot be added to a count",
                "put the lines in a group of their own",
                key_path=key_path,
            )
        if line:
            reject_repeated_lines(members, key_path)
        else:
            self._validate_group_overlap(group)

    def _validate_group_overlap(self, group: str) -> None:
        regions = {place: (camera, zone.polygon) for place, camera, zone in self.iter_regions()}
        for first, second in combinations(self.groups[group], 2):
            (first_camera, first_polygon), (second_camera, second_polygon) = regions[first], regions[second]
            if first_camera == second_camera and _is_overlapping(first_polygon, second_polygon):
                raise SettingsError(
                    f"{first!r} and {second!r} overlap, so people would count twice",
                    "redraw or remove one",
                    key_path=("groups", group),
                )

    def _validate_occupancy_lines(self) -> None:
        known_lines = self.get_line_cameras()
        for name, occupancy in self.occupancy.items():
            if not known_lines:
                raise SettingsError("no camera has lines", "draw one across each door", key_path=("occupancy", name))
            for line in occupancy.lines:
                _require_known_place(("occupancy", name, "lines"), line, known_lines)

    def _validate_alarms(self, places: list[str]) -> None:
        areas_m2 = self.compute_areas_m2()
        for name, alarm in self.alarms.items():
            output_places = self.outputs.get_places() if alarm.measure == "down" else []
            _require_known_place(("alarms", name, "watch"), alarm.watch, [*places, *output_places])
            self._validate_alarm_measure(name, alarm)
            if alarm.measure == "density" and not areas_m2[alarm.watch]:
                raise SettingsError(
                    f"density needs the area of all of {alarm.watch!r}",
                    "give area_m2, or watch a zone of a camera with ground points",
                    key_path=("alarms", name, "measure"),
                    page_remedy="give its area, or watch a zone of a camera with floor points",
                )

    def _validate_alarm_measure(self, name: str, alarm: AlarmConfig) -> None:
        """Raise `SettingsError` if the place that `alarm` watches does not provide the alarm's measure."""
        place = alarm.watch
        if alarm.measure == "down" or alarm.measure in self.get_flow_measures().get(place, ()):
            return
        flow_measure = FLOW_MEASURES.get(alarm.measure)
        page_remedy = None
        if flow_measure and flow_measure.scope == "area":
            remedy = "watch a camera or zone, and give the camera flow: true"
            page_remedy = "watch a camera or zone, and have its camera measure movement"
            if flow_measure.needs_ground:
                remedy += " and its ground points"
                page_remedy += " and its floor points"
        elif flow_measure:
            remedy = "watch a line or a group of lines"
        elif place in self.get_line_cameras() or place in self.get_line_groups():
            remedy = "set measure to in_per_min or out_per_min, or watch an occupancy"
        elif place in self.occupancy and alarm.measure == "density":
            remedy = "set measure to count"
        else:
            return
        raise SettingsError(
            f"{place!r} has no measure {alarm.measure!r}",
            remedy,
            key_path=("alarms", name, "measure"),
            page_remedy=page_remedy,
        )


def format_place(camera: str, name: str) -> str:
    """Return the place name of the zone or line `name` of `camera`."""
    return f"{camera}/{name}"


def _is_overlapping(first_polygon: geometry.Vertices, second_polygon: geometry.Vertices) -> bool:
    """Return whether the polygons share more than `_MAX_GROUP_OVERLAP_FRACTION` of the smaller one's area."""
    first_mask = geometry.rasterize_polygon(first_polygon, geometry.SAMPLE_GRID, geometry.SAMPLE_GRID)
    second_mask = geometry.rasterize_polygon(second_polygon, geometry.SAMPLE_GRID, geometry.SAMPLE_GRID)
    smaller_area = min(first_mask.sum(), second_mask.sum())
    return bool((first_mask & second_mask).sum() > _MAX_GROUP_OVERLAP_FRACTION * smaller_area)


def _require_known_place(key_path: tuple[str, ...], place: str, known_places: Iterable[str]) -> None:
    """Raise `SettingsError` at `key_path`, suggesting the closest name, unless `place` is in `known_places`."""
    if place in known_places:
        return
    names_by_lowercase = {name.lower(): name for name in known_places}
    suffix_matches = [name for name in names_by_lowercase if name.endswith(f"/{place.lower()}")]
    matches = suffix_matches or difflib.get_close_matches(place.lower(), names_by_lowercase, n=1, cutoff=0)
    raise SettingsError(
        f"there is no {redact_source(place)!r}", f"did you mean {names_by_lowercase[matches[0]]!r}?", key_path=key_path
    )

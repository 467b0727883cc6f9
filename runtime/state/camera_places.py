"""An index of what depends on each camera, so that the work for a frame does not grow with the other cameras."""

from dataclasses import dataclass, field

from runtime.config.site import SiteConfig, format_place


@dataclass(frozen=True)
class CameraPlaces:
    """The places and alarms that an observation of one camera updates, in the order of the site file."""

    zones: dict[str, str]
    """The place of each zone, by its name within the camera."""
    lines: dict[str, str]
    """The place of each line, by its name within the camera."""
    count_groups: list[str] = field(default_factory=list)
    line_groups: list[str] = field(default_factory=list)
    occupancies: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)


def index_camera_places(site: SiteConfig) -> dict[str, CameraPlaces]:
    """Return the `CameraPlaces` of each camera of `site`, by camera name."""
    index = {
        camera: CameraPlaces(
            zones={name: format_place(camera, name) for name in settings.zones},
            lines={name: format_place(camera, name) for name in settings.lines},
        )
        for camera, settings in site.cameras.items()
    }
    place_cameras, line_groups = site.get_place_cameras(), site.get_line_groups()
    for group in site.groups:
        for camera in place_cameras[group]:
            (index[camera].line_groups if group in line_groups else index[camera].count_groups).append(group)
    for occupancy in site.occupancy:
        for camera in place_cameras[occupancy]:
            index[camera].occupancies.append(occupancy)
    for name, rule in site.alarms.items():
        for camera in place_cameras.get(rule.watch, ()):
            index[camera].alarms.append(name)
    return index

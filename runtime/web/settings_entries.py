"""The settings that the API exposes, represented as named entries such as cameras, zones and alarms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from runtime.config.cameras import CameraConfig, MaskConfig, ZoneConfig
from runtime.config.flow import FLOW_MEASURES, LineConfig
from runtime.config.site import AlarmConfig, SiteConfig
from runtime.sources.address import redact_source
from runtime.state.measures import get_measure_unit
from runtime.web.camera_identity import compute_source_id

MEASURE_LABELS = {
    "count": "people",
    "density": "people per m²",
    "rise": "rise in people a minute",
    "down": "no full count",
    **{name: measure.label for name, measure in FLOW_MEASURES.items() if measure.can_alarm},
}


class GroupEntry(BaseModel):
    """The API's representation of a group, which the site file stores as a plain list."""

    members: list[str]


@dataclass(frozen=True)
class EntryKind:
    """Describes one kind of settings entry.

    Attributes:
        section_key: The key under which the site file stores entries of this kind.
        schema: The model that validates an entry.
        fields: The fields that the API exposes.
        is_in_camera: Whether the section is nested in a camera.
        is_place: Whether groups, occupancies or alarms can refer to an entry.
    """

    section_key: str
    schema: type[BaseModel]
    fields: tuple[str, ...]
    is_in_camera: bool = False
    is_place: bool = False


ENTRY_KINDS = {
    "camera": EntryKind(
        "cameras", CameraConfig, ("source", "rotate", "max_fps", "area_m2", "ground", "flow"), is_place=True
    ),
    "zone": EntryKind("zones", ZoneConfig, ("polygon", "area_m2"), is_in_camera=True, is_place=True),
    "mask": EntryKind("ignore", MaskConfig, ("polygon",), is_in_camera=True),
    "line": EntryKind("lines", LineConfig, ("points",), is_in_camera=True, is_place=True),
    "group": EntryKind("groups", GroupEntry, ("members",), is_place=True),
    "alarm": EntryKind(
        "alarms", AlarmConfig, ("watch", "measure", "above", "clear_below", "hold_s", "window_s", "active")
    ),
}


def get_entries(site: SiteConfig, kind: EntryKind, camera: str | None = None) -> dict[str, dict[str, Any]]:
    """Return the values of each entry of `kind` by name, with secrets redacted. A nested kind requires `camera`."""
    section = getattr(site.cameras[camera] if camera else site, kind.section_key)
    return {name: _serialize_entry(entry, kind) for name, entry in section.items()}


def serialize_settings(site: SiteConfig) -> dict[str, Any]:
    """Return the body of /api/settings."""
    entries = [
        {"kind": kind_name, "camera": camera, "name": name, "values": values}
        | {"source_id": compute_source_id(site.cameras[name]) if kind_name == "camera" else None}
        for kind_name, kind in ENTRY_KINDS.items()
        for camera in (site.cameras if kind.is_in_camera else [None])
        for name, values in get_entries(site, kind, camera).items()
    ]
    measures = [
        {"name": name, "label": label, "unit": get_measure_unit(name)} for name, label in MEASURE_LABELS.items()
    ]
    return {
        "entries": entries,
        "measures": measures,
        "other_places": [*site.occupancy, *site.outputs.get_places()],
        "time_zone": str(site.get_time_zone()),
        "notify": [
            {"name": name, "alarms": target.alarms, "events": list(target.events)}
            for name, target in site.outputs.notify.items()
        ],
    }


def rotate_camera_geometry(camera: CameraConfig, rotation_deg: int) -> dict[tuple[str, ...], Any]:
    """Return the geometry of `camera` by key path, transformed for a new `rotate` setting of `rotation_deg`.

    Points are fractions of the rotated frame, so they must rotate with it to cover the same floor area.
    """
    delta_deg = rotation_deg - camera.rotate
    values: dict[tuple[str, ...], Any] = {}
    for name, zone in camera.zones.items():
        values["zones", name, "polygon"] = rotate_points(zone.polygon, delta_deg)
    for name, mask in camera.ignore.items():
        values["ignore", name, "polygon"] = rotate_points(mask.polygon, delta_deg)
    for name, line in camera.lines.items():
        values["lines", name, "points"] = rotate_points(line.points, delta_deg)
    if camera.usual_direction_deg is not None:
        values[("usual_direction_deg",)] = (camera.usual_direction_deg + delta_deg) % 360
    if camera.ground:
        values["ground", "picture"] = rotate_points(camera.ground.picture, delta_deg)
    return values


def rotate_points(points: Sequence[tuple[float, float]], clockwise_deg: int) -> list[list[float]]:
    """Return the normalized `points` in a frame that is rotated by `clockwise_deg`, a multiple of 90."""
    for _ in range(clockwise_deg // 90 % 4):
        points = [(1 - y, x) for x, y in points]
    return [[round(x, 6), round(y, 6)] for x, y in points]


def _serialize_entry(entry: BaseModel | list[str], kind: EntryKind) -> dict[str, Any]:
    if isinstance(entry, list):
        entry = GroupEntry(members=entry)
    values = entry.model_dump(mode="json", include=set(kind.fields))
    if isinstance(entry, CameraConfig):
        values["source"] = redact_source(entry.source.get_secret_value())
    if isinstance(entry, AlarmConfig) and entry.measure == "down":
        values["above"] = None
    return values

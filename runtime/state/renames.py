"""Detection of renamed places and alarms, so that their state and history follow them."""

import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from runtime.config.editing import RenameKey, SiteChanges
from runtime.config.site import SiteConfig, format_place

ValueT = TypeVar("ValueT")


@dataclass(frozen=True)
class Renames:
    """The new names of places and of alarms, by their old names. All are applied simultaneously."""

    places: Mapping[str, str] = field(default_factory=dict)
    alarms: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Lets the history ignore renames that are repeated after a restart."""

    def __bool__(self) -> bool:
        return bool(self.places or self.alarms)

    def merge(self, other: "Renames") -> "Renames":
        """Return these renames, and those of `other` that involve none of their names."""
        return Renames(_merge_names(self.places, other.places), _merge_names(self.alarms, other.alarms))


@dataclass(frozen=True)
class Fingerprints:
    """A digest of what each place and alarm measures, by name. No digest depends on a name or a password."""

    places: Mapping[str, str] = field(default_factory=dict)
    alarms: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_site(cls, site: SiteConfig) -> "Fingerprints":
        places = {}
        for name, camera in site.cameras.items():
            source = re.sub(r"://.*@", "://", camera.source.get_secret_value())
            places[name] = _compute_digest("camera", source)
            for zone_name, zone in camera.zones.items():
                places[format_place(name, zone_name)] = _compute_digest("zone", source, zone.polygon)
            for line_name, line in camera.lines.items():
                places[format_place(name, line_name)] = _compute_digest("line", source, line.points)
        for name, members in site.groups.items():
            places[name] = _compute_digest("group", sorted(places[member] for member in members))
        for name, occupancy in site.occupancy.items():
            places[name] = _compute_digest("occupancy", sorted(places[line] for line in occupancy.lines))
        alarms = {
            name: _compute_digest(places.get(rule.watch, rule.watch), rule.measure, rule.above)
            for name, rule in site.alarms.items()
        }
        return cls(places, alarms)

    def detect_renames(self, new: "Fingerprints") -> Renames:
        """Return the entries whose name is absent from `new`, and whose digest belongs to exactly one added name."""
        return Renames(_match_names(self.places, new.places), _match_names(self.alarms, new.alarms))


def extract_renames(site: SiteConfig, changes: SiteChanges) -> Renames:
    """Return the renames that `changes` make in `site`. Renaming a camera renames its zones and lines."""
    places: dict[str, str] = {}
    alarms: dict[str, str] = {}
    for (*section, key), new_name in changes.items():
        if not isinstance(key, RenameKey) or new_name is None:
            continue
        match section:
            case ["alarms"]:
                alarms[key.name] = new_name
            case ["groups" | "occupancy"]:
                places[key.name] = new_name
            case ["cameras"]:
                places[key.name] = new_name
                for name in (*site.cameras[key.name].zones, *site.cameras[key.name].lines):
                    places[format_place(key.name, name)] = format_place(new_name, name)
            case ["cameras", camera, "zones" | "lines"]:
                places[format_place(camera, key.name)] = format_place(camera, new_name)
    return Renames(places, alarms)


def rename_keys(values: Mapping[str, ValueT], new_names: Mapping[str, str]) -> dict[str, ValueT]:
    """Return `values` with the keys renamed as in `new_names`. A renamed entry replaces one that had its new name."""
    unchanged = {name: value for name, value in values.items() if name not in new_names}
    return unchanged | {new_names[name]: value for name, value in values.items() if name in new_names}


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _merge_names(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    used_names = {*first, *first.values()}
    return {old: new for old, new in second.items() if used_names.isdisjoint((old, new))} | dict(first)


def _match_names(old_digests: Mapping[str, str], new_digests: Mapping[str, str]) -> dict[str, str]:
    removed = {name: digest for name, digest in old_digests.items() if name not in new_digests}
    added = {name: digest for name, digest in new_digests.items() if name not in old_digests}
    removed_counts, added_counts = Counter(removed.values()), Counter(added.values())
    added_names = {digest: name for name, digest in added.items()}
    return {
        name: added_names[digest]
        for name, digest in removed.items()
        if removed_counts[digest] == added_counts[digest] == 1
    }

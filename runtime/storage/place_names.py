"""The mapping between the names of places and the IDs to which the rows of the history refer.

An ID is the name under which a place was first stored, with a suffix if another place had that ID already. The table
`place_names` lists the places whose name differs from their ID, so a rename changes no count row.
"""

import sqlite3
from collections.abc import Container, Iterator, Mapping
from itertools import count

from runtime.storage.schema import has_table


class PlaceNames:
    """Translates between names and IDs within one transaction of `database`, which may have any format."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        has_names = has_table(database, "place_names")
        self._names = dict(database.execute("SELECT place, name FROM place_names")) if has_names else {}
        self._ids = {name: place_id for place_id, name in self._names.items()}

    def get_name(self, place_id: str) -> str:
        """Return the current name of the place with `place_id`."""
        return self._names.get(place_id, place_id)

    def find_id(self, name: str) -> str | None:
        """Return the ID of the place called `name`, or None if only a renamed place had that name."""
        return self._ids.get(name, None if name in self._names else name)

    def ensure_id(self, name: str) -> str:
        """Return the ID of the place called `name`, and assign one if it has none."""
        if place_id := self.find_id(name):
            return place_id
        place_id = _create_unique_name(name, "#{}", {*self._ids, *self._list_stored_ids()})
        self._store_names({place_id: name})
        return place_id

    def rename_places(self, new_names: Mapping[str, str]) -> None:
        """Rename places simultaneously. `new_names` maps each old name to the new one.

        If a removed place has one of the new names, it becomes "NAME (removed)", so that their rows are not mixed.
        An old name that the history does not contain is ignored.
        """
        event_ids = self._database.execute("SELECT DISTINCT place FROM events WHERE place IS NOT NULL")
        stored_ids = {*self._list_stored_ids(), *(row[0] for row in event_ids)}
        ids_by_name = {self.get_name(place_id): place_id for place_id in stored_ids}
        changes = {ids_by_name[old]: new for old, new in new_names.items() if old in ids_by_name}
        for name in list(changes.values()):
            if name in ids_by_name and ids_by_name[name] not in changes:
                used_names = {*ids_by_name, *changes.values()}
                changes[ids_by_name[name]] = _create_unique_name(f"{name} (removed)", " {}", used_names)
        self._store_names(changes)

    def _list_stored_ids(self) -> list[str]:
        return [*self._names, *iter_place_ids(self._database), *iter_place_ids(self._database, "rollups")]

    def _store_names(self, names_by_id: Mapping[str, str]) -> None:
        self._database.executemany("DELETE FROM place_names WHERE place = ?", [(key,) for key in names_by_id])
        self._database.executemany("INSERT INTO place_names VALUES (?, ?)", names_by_id.items())
        self._names |= names_by_id
        self._ids = {name: place_id for place_id, name in self._names.items()}


def iter_place_ids(database: sqlite3.Connection, table: str = "counts") -> Iterator[str]:
    """Yield the IDs in `table` in sorted order, using index lookups because DISTINCT scans the entire index."""
    place_id = ""
    while place_id := database.execute(f"SELECT min(place) FROM {table} WHERE place > ?", (place_id,)).fetchone()[0]:
        yield place_id


def _create_unique_name(name: str, suffix_format: str, used_names: Container[str]) -> str:
    candidates = (name + suffix_format.format(number) if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)

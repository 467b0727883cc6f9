"""Statements that insert, rename and read rows of the history."""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runtime.common.quality_flags import Uncertainty
from runtime.storage.place_names import PlaceNames, iter_place_ids
from runtime.storage.schema import COLUMNS, get_column_expressions

# An overlap of up to 1 s is tolerated, because the start times of consecutive recordings are usually rounded.
_FLAG_OVERLAPPING_ROWS = """
    UPDATE counts SET crossed_uncertainty = crossed_uncertainty | :overlap_uncertainty
    WHERE place = :place AND unix_s < :unix_s + :duration_s
      AND unix_s >= coalesce((SELECT max(unix_s) FROM counts WHERE place = :place AND unix_s < :unix_s), :unix_s)
      AND crossed_in IS NOT NULL
      AND min(unix_s + coalesce(duration_s, 1), :unix_s + :duration_s) - max(unix_s, :unix_s)
          > max(0.01, min(1, :duration_s / 2, coalesce(duration_s, 1) / 2))"""


def insert_row(database: sqlite3.Connection, place_names: PlaceNames, table: str, values: Mapping[str, Any]) -> None:
    """Insert one row into `table`. `values` must contain `unix_s`, `run_s` and each of `COLUMNS[table]`.

    `values["place"]` is a name, which is stored as its ID.
    """
    names = ("unix_s", *COLUMNS[table], "run_s")
    columns = ", ".join(f'"{name}"' for name in names)
    placeholders = ", ".join(f":{name}" for name in names)
    values = {**values, "place": values["place"] and place_names.ensure_id(values["place"])}
    if values.get("crossed_in") is not None:
        # A recording that is counted twice adds crossings. A live row overlaps if the clock was set back, and may
        # then also cover a time whose own rows are missing.
        uncertainty = Uncertainty.UNKNOWN if values["position_s"] is None else Uncertainty.MAY_BE_HIGH
        if database.execute(_FLAG_OVERLAPPING_ROWS, {**values, "overlap_uncertainty": uncertainty.value}).rowcount:
            values["crossed_uncertainty"] |= uncertainty.value
    database.execute(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", values)


def query_last_run_s(database: sqlite3.Connection) -> float:
    """Return the site's cumulative running time at the newest count row, or 0 if there is no row."""
    row = database.execute("SELECT coalesce(run_s, 0) FROM counts ORDER BY rowid DESC LIMIT 1").fetchone()
    return float(row[0]) if row else 0.0


def register_rename(database: sqlite3.Connection, rename_id: str) -> bool:
    """Record that the rename with `rename_id` is being applied, and return False if it was applied before."""
    return bool(database.execute("INSERT OR IGNORE INTO applied_renames VALUES (?)", (rename_id,)).rowcount)


def rename_alarms(database: sqlite3.Connection, new_names: Mapping[str, str]) -> None:
    """Rename the alarms of all events simultaneously. `new_names` maps each old name to the new one."""
    statement = """UPDATE events SET alarm = (SELECT value FROM json_each(:names) WHERE key = alarm)
                   WHERE alarm IN (SELECT key FROM json_each(:names))"""
    if new_names:
        database.execute(statement, {"names": json.dumps(dict(new_names), ensure_ascii=False)})


def iter_events(
    database: sqlite3.Connection, clauses: str, parameters: Sequence[object] = ()
) -> Iterator[dict[str, Any]]:
    """Yield the events that the SQL `clauses` select, as dictionaries with `unix_s` and `COLUMNS["events"]`."""
    place_names = PlaceNames(database)
    column_list = ", ".join(get_column_expressions(database, "events").values())
    for row in database.execute(f"SELECT unix_s, {column_list} FROM events {clauses}", parameters):
        event = dict(zip(("unix_s", *COLUMNS["events"]), row, strict=True))
        yield event | {"place": place_names.get_name(event["place"])}


def query_events(
    database: sqlite3.Connection,
    since_s: float,
    until_s: float,
    limit: int,
    states: Sequence[str] = (),
    kinds: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Return up to `limit` events in [`since_s`, `until_s`), newest first, filtered by any `states` and `kinds`."""
    conditions = ["unix_s >= ? AND unix_s < ?"]
    for expression, values in (("state", states), (get_column_expressions(database, "events")["kind"], kinds)):
        if values:
            conditions.append(f"{expression} IN ({', '.join('?' * len(values))})")
    clauses = f"WHERE {' AND '.join(conditions)} ORDER BY rowid DESC LIMIT ?"
    return list(iter_events(database, clauses, (since_s, until_s, *states, *kinds, limit)))


def query_first_alarm_events(
    database: sqlite3.Connection, since_s: float, states: Sequence[str]
) -> list[dict[str, Any]]:
    """Return each alarm's first event at or after `since_s` whose state is in `states`."""
    kind = get_column_expressions(database, "events")["kind"]
    condition = f"{kind} = 'alarm' AND unix_s >= ? AND state IN ({', '.join('?' * len(states))})"
    clauses = f"WHERE rowid IN (SELECT min(rowid) FROM events WHERE {condition} GROUP BY alarm)"
    return list(iter_events(database, clauses, (since_s, *states)))


def find_rowid_range(
    database: sqlite3.Connection, since_s: float, until_s: float, table: str = "counts"
) -> tuple[int, int]:
    """Return rowids that enclose those of `table` in [`since_s`, `until_s`). The first is higher if there are none.

    For `counts`, only the index is read, so the cost depends on the time range and not on the size of the history.
    """
    if table != "counts" or (since_s, until_s) == (-math.inf, math.inf):
        query = f"SELECT coalesce((SELECT min(rowid) FROM {table}), 1), coalesce((SELECT max(rowid) FROM {table}), 0)"
        first_rowid, last_rowid = database.execute(query).fetchone()
        return first_rowid, last_rowid
    query = "SELECT min(rowid), max(rowid) FROM counts WHERE place = ? AND unix_s >= ? AND unix_s < ?"
    ranges = [database.execute(query, (place_id, since_s, until_s)).fetchone() for place_id in iter_place_ids(database)]
    rowids = [rowid for bounds in ranges for rowid in bounds if rowid is not None]
    return min(rowids, default=1), max(rowids, default=0)

"""The table `rollups`, which stores each place's quarter-hour rollups as one array per UTC day.

A trigger lists inserted count rows in `pending_rollups`. They are added to the stored rollups once they span a quarter
hour, or before they expire, and until then each query adds them. Nothing is subtracted when count rows are deleted,
so the rollups outlive them.
"""

import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runtime.storage.durations import DAY_S, GAP_TOLERANCE_S, QUARTER_HOUR_S
from runtime.storage.history_reader import HistoryReader
from runtime.storage.place_names import PlaceNames
from runtime.storage.queries import query_last_run_s
from runtime.storage.rollup_arrays import (
    ROLLUP_DTYPE,
    Rollups,
    find_group_starts,
    iter_row_rollups,
    merge_rollups,
    negate_rollups,
)
from runtime.storage.row_columns import MAX_ROW_DURATION_S
from runtime.storage.schema import has_table


class _PendingRows(NamedTuple):
    """The count rows of one place that its rollups do not include yet. The fields are columns of `pending_rollups`."""

    first_rowid: int
    since_s: float
    until_s: float


def update_rollups(database: sqlite3.Connection, min_span_s: float = QUARTER_HOUR_S) -> None:
    """Add each place's pending count rows to its stored rollups if they span `min_span_s`. This needs write access."""
    query = "SELECT place, first_rowid, since_s, until_s FROM pending_rollups WHERE until_s - since_s >= ?"
    pending_places = database.execute(query, (min_span_s,)).fetchall()
    if not pending_places:
        return
    reader, place_names, run_s = HistoryReader(database), PlaceNames(database), query_last_run_s(database)
    for place_id, *pending_values in pending_places:
        place = place_names.get_name(place_id)
        if place in reader.places:  # Another program may have deleted the rows.
            changes = merge_rollups(list(_iter_changes(reader, place, _PendingRows(*pending_values))))
            kind = reader.query_place_kind(place, -math.inf, math.inf)
            add_to_stored_rollups(database, place_id, kind, changes, run_s)
        database.execute("DELETE FROM pending_rollups WHERE place = ?", (place_id,))


def add_to_stored_rollups(
    database: sqlite3.Connection, place_id: str, kind: str | None, changes: Rollups, run_s: float
) -> None:
    """Merge `changes`, in chronological order, into the place's stored rollups at the running time `run_s`."""
    for day_changes in np.split(changes, find_group_starts(changes["unix_s"] // DAY_S))[1:]:
        day_s = int(day_changes["unix_s"][0]) // DAY_S * DAY_S
        merged = merge_rollups([_read_stored_days(database, place_id, day_s, day_s + DAY_S), day_changes])
        # REPLACE assigns a new rowid, which keeps the table in the order of run_s.
        database.execute(
            "REPLACE INTO rollups VALUES (?, ?, ?, ?, ?)", (place_id, day_s, kind, run_s, merged.tobytes())
        )


def read_rollups(
    database: sqlite3.Connection, reader: HistoryReader, place: str, since_s: float, until_s: float
) -> Rollups:
    """Return the rollups of `place` for the time in [`since_s`, `until_s`), from a history of any format.

    A quarter hour that the range cuts is computed from the count rows, and is omitted if those have expired.
    """
    first_s, end_s = math.ceil(since_s / QUARTER_HOUR_S) * QUARTER_HOUR_S, until_s // QUARTER_HOUR_S * QUARTER_HOUR_S
    arrays, row_ranges_s, pending_values = [], [(since_s, until_s)], None
    if has_table(database, "rollups") and first_s < end_s:
        place_id = PlaceNames(database).find_id(place)
        stored = _read_stored_days(database, place_id, first_s // DAY_S * DAY_S, end_s)
        arrays.append(stored[slice(*np.searchsorted(stored["unix_s"], (first_s, end_s)))])
        row_ranges_s = [(since_s, first_s), (end_s, until_s)]
        query = "SELECT first_rowid, since_s, until_s FROM pending_rollups WHERE place = ?"
        pending_values = database.execute(query, (place_id,)).fetchone()
    if place in reader.places:
        for row_since_s, row_until_s in row_ranges_s:
            if row_since_s < row_until_s:
                arrays += iter_row_rollups(reader, place, row_since_s, row_until_s)
        if pending_values:
            arrays += _iter_changes(reader, place, _PendingRows(*pending_values), first_s, end_s)
    return merge_rollups(arrays)


def has_stored_rollups(database: sqlite3.Connection, place: str, since_s: float, until_s: float) -> bool:
    """Return whether `place` has a stored rollup whose quarter hour lies entirely in [`since_s`, `until_s`)."""
    if not has_table(database, "rollups"):
        return False
    starts_s = _read_stored_days(database, PlaceNames(database).find_id(place), since_s - DAY_S, until_s)["unix_s"]
    return bool(((starts_s >= since_s) & (starts_s + QUARTER_HOUR_S <= until_s)).any())


def query_stored_kind(database: sqlite3.Connection, place_id: str | None) -> str | None:
    """Return the kind that the place had in its latest stored rollup."""
    query = "SELECT kind FROM rollups WHERE place = ? ORDER BY unix_s DESC LIMIT 1"
    return next((kind for (kind,) in database.execute(query, (place_id,))), None)


def query_stored_times_s(database: sqlite3.Connection, place_id: str | None) -> list[float]:
    """Return the start times of the place's stored rollups on its first and its last day."""
    if not has_table(database, "rollups"):
        return []
    query = "SELECT quarter_hours FROM rollups WHERE place = ? ORDER BY unix_s {} LIMIT 1"
    blobs = [blob for order in ("ASC", "DESC") for (blob,) in database.execute(query.format(order), (place_id,))]
    return list(np.frombuffer(b"".join(blobs), ROLLUP_DTYPE)["unix_s"].tolist())


def _iter_changes(
    reader: HistoryReader, place: str, pending: _PendingRows, min_s: float = -math.inf, max_s: float = math.inf
) -> Iterator[Rollups]:
    """Yield what the `pending` rows change in [`min_s`, `max_s`): the rollups with those rows, minus those without.

    Time that an older row covers already, as when a recording is counted twice, therefore adds no coverage.
    """
    # A new row also changes its neighbors: a row is extended across a gap within the tolerance, and cut at an overlap.
    since_s, until_s = max(min_s, pending.since_s - GAP_TOLERANCE_S), min(max_s, pending.until_s + MAX_ROW_DURATION_S)
    if since_s < until_s:
        yield from iter_row_rollups(reader, place, since_s, until_s)
        yield from map(negate_rollups, iter_row_rollups(reader, place, since_s, until_s, pending.first_rowid))


def _read_stored_days(database: sqlite3.Connection, place_id: str | None, since_s: float, until_s: float) -> Rollups:
    query = "SELECT quarter_hours FROM rollups WHERE place = ? AND unix_s >= ? AND unix_s < ? ORDER BY unix_s"
    blobs = [blob for (blob,) in database.execute(query, (place_id, since_s, until_s))]
    return np.frombuffer(b"".join(blobs), ROLLUP_DTYPE)

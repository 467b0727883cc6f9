"""Bulk reading of the history, place by place, from one consistent database snapshot."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from runtime.storage.place_names import PlaceNames, iter_place_ids
from runtime.storage.queries import iter_events
from runtime.storage.schema import get_column_expressions, has_table

STATUSES = ("ok", "incomplete", "stale", "obscured")
"""The values of the column `status`. `HistoryReader.query_count_rows` returns indices into this tuple."""

_STATUS_CASES = " ".join(f"WHEN '{status}' THEN {index}" for index, status in enumerate(STATUSES))


class HistoryReader:
    """Reads a history of any format through a connection from `open_history`.

    All times are Unix times in seconds. A range includes `since_s` and excludes `until_s`.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        place_names = PlaceNames(database)
        place_ids = iter_place_ids(database) if has_table(database, "counts") else ()
        self._ids = {place_names.get_name(place_id): place_id for place_id in place_ids}
        self.places = sorted(self._ids)
        self._expressions = get_column_expressions(database, "counts") | {
            "unix_s": "unix_s",
            "run_s": "run_s",
            "status": f"CASE status {_STATUS_CASES} END",
        }

    def query_first_time_s(self, place: str) -> float:
        """Return the start time of the earliest count row of `place`."""
        return self._query_scalar("SELECT min(unix_s) FROM counts WHERE place = ?", self._ids[place])

    def query_last_time_s(self, place: str) -> float:
        """Return the start time of the latest count row of `place`."""
        return self._query_scalar("SELECT max(unix_s) FROM counts WHERE place = ?", self._ids[place])

    def query_place_kind(self, place: str, since_s: float, until_s: float) -> str | None:
        """Return the `kind` of the latest row of `place` in the range, or None if it has no row there."""
        query = "SELECT kind FROM counts WHERE place = ? AND unix_s >= ? AND unix_s < ? ORDER BY unix_s DESC LIMIT 1"
        return self._query_scalar(query, self._ids[place], since_s, until_s)

    def query_populated_columns(self, place: str, since_s: float, until_s: float, columns: Sequence[str]) -> list[str]:
        """Return those of `columns` for which `place` has at least one non-null value in the range."""
        aggregates = ", ".join(f"count({self._expressions[column]})" for column in columns)
        query = f"SELECT {aggregates} FROM counts WHERE place = ? AND unix_s >= ? AND unix_s < ?"
        value_counts = self._database.execute(query, (self._ids[place], since_s, until_s)).fetchone()
        return [column for column, value_count in zip(columns, value_counts, strict=True) if value_count]

    def query_count_rows(
        self,
        place: str,
        since_s: float,
        until_s: float,
        columns: Sequence[str],
        margin_rows: tuple[int, int],
        rowid_limit: int | None = None,
    ) -> sqlite3.Cursor:
        """Return a cursor over `columns` of the rows of `place` from `since_s` to `until_s`, in chronological order.

        This range includes both bounds, and is extended by `margin_rows` rows before and after it. `rowid_limit`
        excludes the rows from that rowid on.
        """
        preceding_count, following_count = margin_rows
        rows = "counts WHERE place = ?" + ("" if rowid_limit is None else f" AND +rowid < {rowid_limit:d}")
        margin_query = f"SELECT unix_s FROM {rows} AND unix_s {{}} ? ORDER BY unix_s {{}} LIMIT ?"
        execute, place_id = self._database.execute, self._ids[place]
        preceding = execute(margin_query.format("<", "DESC"), (place_id, since_s, preceding_count)).fetchall()
        following = execute(margin_query.format(">", "ASC"), (place_id, until_s, following_count)).fetchall()
        first_s = preceding[-1][0] if preceding else since_s
        last_s = following[-1][0] if following else until_s
        column_list = ", ".join(self._expressions[column] for column in columns)
        query = f"SELECT {column_list} FROM {rows} AND unix_s BETWEEN ? AND ? ORDER BY unix_s, rowid"
        return execute(query, (place_id, first_s, last_s))

    def count_rows(self, place: str, since_s: float, until_s: float, limit: int) -> int:
        """Return the number of count rows of `place` in the range, or `limit` if there are more."""
        query = "SELECT count(*) FROM (SELECT 1 FROM counts WHERE place = ? AND unix_s >= ? AND unix_s < ? LIMIT ?)"
        return self._query_scalar(query, self._ids[place], since_s, until_s, limit)

    def iter_alarm_events(self) -> Iterator[dict[str, Any]]:
        """Yield the alarms' state changes, oldest first, each with the keys `unix_s` and `COLUMNS["events"]`."""
        kind = get_column_expressions(self._database, "events")["kind"]
        condition = f"{kind} = 'alarm' AND alarm IS NOT NULL AND state != 'acknowledged'"
        return iter_events(self._database, f"WHERE {condition} ORDER BY unix_s, rowid")

    def iter_audit_events(self, since_s: float, until_s: float) -> Iterator[dict[str, Any]]:
        """Yield the events of the kind `audit` in the range, in the order and format of `iter_alarm_events`."""
        kind = get_column_expressions(self._database, "events")["kind"]
        clauses = f"WHERE {kind} = 'audit' AND unix_s >= ? AND unix_s < ? ORDER BY unix_s, rowid"
        return iter_events(self._database, clauses, (since_s, until_s))

    def _query_scalar(self, query: str, *parameters: object) -> Any:
        row = self._database.execute(query, parameters).fetchone()
        return row[0] if row else None

"""The export of a history database as CSV."""

import math
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone, tzinfo
from pathlib import Path
from typing import Any, TextIO

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.storage.csv_format import LINE_END, format_cell, format_column, format_csv, format_times, join_parts
from runtime.storage.database import open_history
from runtime.storage.local_periods import compute_period_bounds, format_local_time
from runtime.storage.period_reader import PeriodReader, PeriodRow, serialize_periods
from runtime.storage.place_names import PlaceNames
from runtime.storage.queries import find_rowid_range
from runtime.storage.schema import EXPORTED_COLUMNS, get_column_expressions, has_table
from runtime.storage.table_scan import ColumnBatch, RowSelection, iter_batches

_UNCERTAINTY_COLUMNS = ("uncertainty", "crossed_uncertainty")


def export_csv(
    database_path: Path,
    target: TextIO,
    since: datetime | None = None,
    until: datetime | None = None,
    events: bool = False,
    time_zone: tzinfo = timezone.utc,
    places: Sequence[str] = (),
) -> None:
    """Write the rows of a history to `target` as CSV, in insertion order.

    Args:
        database_path: The history file.
        target: The text stream to write to.
        since: The inclusive start of the time range, or None for no limit.
        until: The exclusive end of the time range, or None for no limit.
        events: Whether to export the table `events` instead of `counts`.
        time_zone: The time zone of the column `time`.
        places: The names of the places to export. If it is empty, all rows are exported.
    """
    table = "events" if events else "counts"
    time_range_s = (since.timestamp() if since else -math.inf, until.timestamp() if until else math.inf)
    if time_range_s[0] >= time_range_s[1]:
        raise UserError(f"since ({since}) is not earlier than until ({until})", "give an earlier since")
    names = EXPORTED_COLUMNS[table]
    with open_history(database_path) as database:
        place_ids = _find_place_ids(database, places)
        target.write(format_csv([("time", *names)]))
        if not has_table(database, table):
            return
        condition = "unix_s >= ? AND unix_s < ?" + (f" AND place IN ({', '.join('?' * len(places))})" if places else "")
        rowid_range = find_rowid_range(database, *time_range_s, table)
        selection = RowSelection(table, *rowid_range, condition, (*time_range_s, *place_ids))
        expressions = get_column_expressions(database, table)
        converters: dict[str, Callable[[Any], object]] = {"place": PlaceNames(database).get_name}
        if not events:
            converters |= dict.fromkeys(_UNCERTAINTY_COLUMNS, _get_uncertainty_label)
        for batch in iter_batches(database, selection, {name: expressions[name] for name in names}):
            target.write(_format_batch(batch, names, converters, time_zone))


def export_periods_csv(
    database_path: Path,
    target: TextIO,
    by: str,
    since: datetime | None = None,
    until: datetime | None = None,
    places: Sequence[str] = (),
    time_zone: tzinfo = timezone.utc,
) -> None:
    """Write a row for each place and local period to `target` as CSV, ordered by place and then by time.

    Args:
        database_path: The history file.
        target: The text stream to write to. Invalid arguments raise `UserError` before anything is written.
        by: The unit of the periods, which is one of `PERIOD_UNITS`.
        since: The inclusive start of the time range, or None for the start of the data.
        until: The exclusive end of the time range, or None for the end of the data.
        places: The names of the places to export. If it is empty, all are exported.
        time_zone: The time zone of the periods.
    """
    with open_history(database_path) as database:
        reader = PeriodReader(database)
        reader.validate_places(places)
        since_s, until_s = _resolve_time_range(reader, since, until, time_zone)
        bounds_s = compute_period_bounds(since_s, until_s, by, time_zone)
        target.write(format_csv([tuple(PeriodRow.__annotations__)]))
        for place in dict.fromkeys(places or reader.places):
            rows = serialize_periods(reader.query_intervals(place, bounds_s, since_s, until_s), place, time_zone)
            target.write(format_csv(tuple(row.values()) for row in rows))


def _find_place_ids(database: sqlite3.Connection, places: Sequence[str]) -> list[str | None]:
    """Return the ID of each of `places`, or raise `UserError` if one is unknown."""
    if places:
        PeriodReader(database).validate_places(places)
    return list(map(PlaceNames(database).find_id, places))


def _resolve_time_range(
    reader: PeriodReader, since: datetime | None, until: datetime | None, time_zone: tzinfo
) -> tuple[float, float]:
    """Return the range in Unix seconds. A bound that is None is that of the history's data."""
    if since and until:
        return since.timestamp(), until.timestamp()
    if not (data_range_s := reader.query_time_range()):
        raise UserError("the history has no rows yet", "run the site first, or specify another file")
    since_s, until_s = since.timestamp() if since else data_range_s[0], until.timestamp() if until else data_range_s[1]
    if since_s >= until_s:
        first, last = (format_local_time(unix_s, time_zone) for unix_s in data_range_s)
        raise UserError(
            f"the history has no data {'after since' if since else 'before until'}",
            f"give a time between {first} and {last}",
        )
    return since_s, until_s


def _format_batch(
    batch: ColumnBatch, names: Sequence[str], converters: Mapping[str, Callable[[Any], object]], time_zone: tzinfo
) -> str:
    """Return the CSV lines of `batch`. `converters` translate the stored values of some of the columns `names`."""
    parts = format_times(batch.columns["unix_s"], time_zone)
    for name in names:
        convert = converters.get(name)
        if name in batch.constants:
            parts += [",", format_cell(convert(batch.constants[name]) if convert else batch.constants[name])]
        else:
            parts += [",", *format_column(batch.columns[name], convert)]
    return join_parts([*parts, LINE_END], len(batch.columns["unix_s"]))


def _get_uncertainty_label(value: int | None) -> str | None:
    return None if value is None else Uncertainty(value).label

"""The site's time zone as the history stores it, which is the default for local periods and reports."""

import sqlite3
from argparse import ArgumentTypeError
from datetime import tzinfo
from pathlib import Path

from runtime.common.errors import UserError
from runtime.storage.database import open_history
from runtime.storage.local_periods import parse_time_zone
from runtime.storage.schema import has_table


class UnknownTimeZoneError(UserError):
    """Raised when this machine's time zone database lacks the zone that a history names."""


def store_time_zone(database: sqlite3.Connection, name: str | None) -> None:
    """Store the IANA `name` of the site's time zone, or None if it has no name. The table is optional in any format."""
    database.execute("CREATE TABLE IF NOT EXISTS properties (name TEXT PRIMARY KEY, value TEXT)")
    if _query_time_zone_name(database) != name:
        database.execute("REPLACE INTO properties VALUES ('time_zone', ?)", (name,))


def read_time_zone(path: Path) -> tzinfo | None:
    """Return the time zone of the site that last wrote the history at `path`, or None if it stored none."""
    with open_history(path) as database:
        name = _query_time_zone_name(database) if has_table(database, "properties") else None
    try:
        return parse_time_zone(name) if name else None
    except ArgumentTypeError:
        raise UnknownTimeZoneError(
            f"the history file {path} has the time zone {name!r}, which is unknown on this machine",
            "update tzdata, or give --time-zone",
        ) from None


def _query_time_zone_name(database: sqlite3.Connection) -> str | None:
    return next((name for (name,) in database.execute("SELECT value FROM properties WHERE name = 'time_zone'")), None)

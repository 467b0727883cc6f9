"""Rows and histories in current and earlier formats, and parsers for their CSV exports."""

import csv
import io
import sqlite3
from contextlib import closing

from runtime.storage.csv_export import export_csv, export_periods_csv
from runtime.storage.database import open_for_writing
from runtime.storage.durations import DAY_S
from runtime.storage.retention import delete_expired_rows
from runtime.storage.schema import MIGRATIONS


def insert_rows(database, table, rows):
    """Insert `rows`, which are dictionaries of column values, into `table`."""
    for row in rows:
        columns = ", ".join(f'"{name}"' for name in row)
        database.execute(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})", list(row.values()))


def write_legacy_history(path, count_rows, version=4):
    """Create a history of format `version` at `path`, with those values of `count_rows` that it has columns for."""
    with closing(sqlite3.connect(path)) as database, database:
        for statements in MIGRATIONS[:version]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {version}")
        columns = {row[1] for row in database.execute("PRAGMA table_info(counts)")}
        insert_rows(database, "counts", ({key: row[key] for key in columns & row.keys()} for row in count_rows))
    return path


def read_exported_rows(path, **options):
    """Return the rows that `export_csv` writes for the history at `path`, as dictionaries."""
    export_csv(path, target := io.StringIO(), **options)
    return list(csv.DictReader(io.StringIO(target.getvalue())))


def read_period_rows(path, by, **options):
    """Return the rows that `export_periods_csv` writes for the history at `path`, as dictionaries."""
    export_periods_csv(path, target := io.StringIO(), by, **options)
    return list(csv.DictReader(io.StringIO(target.getvalue())))


def make_line_row(unix_s, inward, outward=0, duration_s=10, **values):
    """Return a complete row of the line `door`."""
    row = {"unix_s": unix_s, "run_s": 0, "place": "door", "kind": "line", "status": "ok", "coverage": 1}
    crossings = {"crossed_in": inward, "crossed_out": outward, "crossed_uncertainty": 0, "uncertainty": 0}
    return row | crossings | {"duration_s": duration_s} | values


def make_camera_row(unix_s, mean, duration_s=10, **values):
    """Return a complete row of the camera `hall`, whose peak is one more than its mean."""
    row = {"unix_s": unix_s, "run_s": 0, "place": "hall", "kind": "camera", "status": "ok", "coverage": 1}
    return row | {"mean": mean, "peak": mean + 1, "uncertainty": 0, "duration_s": duration_s} | values


def append_rows(path, count_rows, event_rows=()):
    """Insert the rows into the history at `path` in one transaction, and return `path`."""
    with open_for_writing(path) as database:
        insert_rows(database, "counts", count_rows)
        insert_rows(database, "events", event_rows)
    return path


def expire_rows(path, run_days=31, keep_days=30):
    """Delete the rows of the history at `path` that have expired after `run_days` of running time."""
    with open_for_writing(path) as database:
        delete_expired_rows(database, run_days * DAY_S, keep_days)

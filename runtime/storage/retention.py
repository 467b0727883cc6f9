"""Deletion of expired rows from the history. Ages are in the site's running time, so a wrong clock deletes nothing."""

import sqlite3

from runtime.storage.durations import DAY_S
from runtime.storage.rollup_table import update_rollups
from runtime.storage.schema import AUDIT_EVENT_CONDITION

ARCHIVE_DAYS = 5 * 366
"""The minimum retention of rollups and of the audit trail."""

_MAX_ROWS_PER_TRANSACTION = 5_000


def delete_expired_rows(database: sqlite3.Connection, run_s: float, keep_days: float) -> None:
    """Delete a bounded number of the rows that have expired at the running time `run_s`.

    Count rows and events expire after `keep_days`. Rollups and the audit trail stay for at least `ARCHIVE_DAYS`.
    """
    min_run_s, min_archive_run_s = run_s - keep_days * DAY_S, run_s - max(keep_days, ARCHIVE_DAYS) * DAY_S
    query = """SELECT run_s < ? FROM counts WHERE rowid >= (SELECT min(first_rowid) FROM pending_rollups)
               ORDER BY rowid LIMIT 1"""
    if any(is_expired for (is_expired,) in database.execute(query, (min_run_s,))):
        update_rollups(database, min_span_s=0)
    # Rows are inserted in order of run_s, so only the lowest rowids need to be examined.
    for table, condition, limit_s in (
        ("counts", "1", min_run_s),
        ("events", f"NOT {AUDIT_EVENT_CONDITION}", min_run_s),
        ("events", "1", min_archive_run_s),
        ("rollups", "1", min_archive_run_s),
    ):
        oldest_rows = f"FROM {table} WHERE {condition} ORDER BY rowid LIMIT"
        if database.execute(f"SELECT 1 FROM (SELECT run_s {oldest_rows} 1) WHERE run_s < ?", (limit_s,)).fetchall():
            rowids = f"SELECT rowid {oldest_rows} {_MAX_ROWS_PER_TRANSACTION}"
            database.execute(f"DELETE FROM {table} WHERE rowid IN ({rowids}) AND run_s < ?", (limit_s,))

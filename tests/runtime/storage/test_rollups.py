"""Tests of the history's time buckets and index lookups."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from runtime.storage import database
from runtime.storage.durations import HOUR_S
from runtime.storage.queries import find_rowid_range
from runtime.storage.rollups import query_rollups
from tests.runtime.storage.support import write_legacy_history

START_S = 1_800_000_000
SPAN_S = 40 * HOUR_S
INSERT_COUNT_ROW = "INSERT INTO counts (unix_s, place, status, mean, peak) VALUES (?, ?, ?, ?, ?)"


def generate_random_rows(rng, row_count):
    for unix_s in START_S + rng.uniform(0, SPAN_S, row_count):
        place, mean = str(rng.choice(["hall", "door"])), rng.uniform(0, 50)
        yield (unix_s, place, "stale", None, None) if rng.random() < 0.1 else (unix_s, place, "ok", mean, mean + 1)


def compute_expected_rollups(history, since_s, until_s, step_s):
    """Yield the rollup of each bucket that has a count, computed in Python from the rows of `counts`."""
    buckets = {}
    query = "SELECT unix_s, status, mean, peak FROM counts WHERE place = 'hall' ORDER BY unix_s"
    for row in history.execute(query):
        if since_s <= row[0] < until_s:
            buckets.setdefault(row[0] // step_s, []).append(row)
    for rows in buckets.values():
        if counted_rows := [row for row in rows if row[2] is not None]:
            peak_row = max(counted_rows, key=lambda row: row[3])
            yield (
                peak_row[0],
                peak_row[3],
                sum(row[2] for row in counted_rows),
                len(counted_rows),
                len(counted_rows) == len(rows),
            )


@pytest.mark.parametrize("seed", range(5))
def test_rollups_match_rows_after_migration_and_modification(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "history.db"

    def assert_rollups_match_rows():
        for step_s in (600, HOUR_S, 3 * HOUR_S):
            since_s, until_s = START_S + rng.uniform(0, 0.4) * SPAN_S, START_S + rng.uniform(0.6, 1) * SPAN_S
            with database.open_history(path) as history:
                actual = [
                    (rollup.peak_s, rollup.peak, rollup.total, rollup.counted, not rollup.uncertainty)
                    for rollup in query_rollups(history, "hall", since_s, until_s, step_s)
                    if rollup.counted
                ]
                np.testing.assert_allclose(
                    actual, list(compute_expected_rollups(history, since_s, until_s, step_s)), rtol=1e-12
                )

    write_legacy_history(path, [], version=2)
    with closing(sqlite3.connect(path)) as format_2_database, format_2_database:
        format_2_database.executemany(INSERT_COUNT_ROW, generate_random_rows(rng, 200))
    assert_rollups_match_rows()
    with database.open_for_writing(path) as history:
        history.executemany(INSERT_COUNT_ROW, generate_random_rows(rng, 60))
    assert_rollups_match_rows()
    for statement in ("DELETE FROM counts WHERE rowid < 50", "UPDATE counts SET place = 'hall' WHERE rowid % 3 = 0"):
        with database.open_for_writing(path) as history:
            history.execute(statement)
        assert_rollups_match_rows()
    with closing(sqlite3.connect(path)) as external_connection, external_connection:
        external_connection.execute("DELETE FROM counts WHERE rowid % 4 = 0")
    assert_rollups_match_rows()


def test_rowid_range_covers_all_places(tmp_path):
    with database.open_for_writing(tmp_path / "history.db") as history:
        history.executemany(
            INSERT_COUNT_ROW, [(offset_s, place, "ok", 1, 1) for offset_s in range(10) for place in ("hall", "door")]
        )
        assert find_rowid_range(history, 3, 5) == (7, 10)
        first_rowid, last_rowid = find_rowid_range(history, 20, 30)
        assert first_rowid > last_rowid

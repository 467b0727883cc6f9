"""Tests that every earlier history format gives the same numbers before and after its migration."""

import shutil
import sqlite3
import struct

import numpy as np
import pytest

from runtime.report.history import build_history_report
from runtime.storage.database import open_for_writing, open_history
from runtime.storage.rollup_arrays import ROLLUP_DTYPE
from runtime.storage.schema import FORMAT_VERSION, read_format_version
from tests.runtime.report.support import make_count_row, parse_summary
from tests.runtime.storage.support import read_exported_rows, read_period_rows, write_legacy_history
from tests.support.commands import REPOSITORY_ROOT


def make_totals_row(time_s, inward, **values):
    totals = {"place": "hall/door", "kind": "line", "in": inward, "out": 0, "missed_s": 0}
    return make_count_row(time_s, None, **totals | values)


def make_recording_rows(start_s, totals):
    return [make_totals_row(start_s + 10 * index, total, position_s=10 * index) for index, total in enumerate(totals)]


def migrate_and_compare(path):
    """Migrate the history at `path`, assert that its exports and report are unchanged, and return the summary."""

    def read_results():
        exports = [read_exported_rows(path, events=events) for events in (False, True)]
        exports.append(read_period_rows(path, "hour"))
        return exports, parse_summary(build_history_report(path))

    original_bytes, expected = path.read_bytes(), read_results()
    assert path.read_bytes() == original_bytes
    with open_for_writing(path) as database:
        assert read_format_version(database) == FORMAT_VERSION
    assert read_results() == expected
    return expected[1]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_each_format_is_migrated(tmp_path, version):
    rows = [make_count_row(time_s, 7) for time_s in range(0, 50, 10)]
    rows += [make_totals_row(time_s, time_s) for time_s in range(0, 50, 10) if version > 1]
    rows[5:] = [
        row | {"crossed_in": min(10, row["in"]), "crossed_out": 0, "crossed_uncertainty": 0} for row in rows[5:]
    ]
    summary = migrate_and_compare(write_legacy_history(tmp_path / "history.db", rows, version))
    assert summary["peak"] == 7
    assert [(line["in"], line["complete"]) for line in summary["lines"].values()] == [(40, True)] * (version > 1)


@pytest.mark.parametrize("directory", ["stored", "stored_site"])
def test_released_history_is_migrated(tmp_path, directory):
    path = shutil.copyfile(REPOSITORY_ROOT / "tests/released" / directory / "history.db", tmp_path / "history.db")
    assert migrate_and_compare(path)["peak"] > 0


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param(
            [make_totals_row(10 * index, total) for index, total in enumerate([0, 60, 121, 120, 120])],
            (121, "may_be_low"),
            id="totals restored from an older state file",
        ),
        pytest.param(
            [make_totals_row(10 * index, total) for index, total in enumerate([0, 8, None, 2, 5])],
            (11, "may_be_low"),
            id="totals lost",
        ),
        pytest.param(
            [make_totals_row(10 * index, 900 + 3 * index) for index in range(5)],
            (12, "may_be_low"),
            id="totals older than the history",
        ),
        pytest.param(
            [make_totals_row(10 * index, index, missed_s=4 * (index > 2)) for index in range(5)],
            (4, "may_be_low"),
            id="missed time",
        ),
        pytest.param(
            make_recording_rows(0, [1, 2, 3]) + make_recording_rows(30, [4, 4, 5]),
            (8, "none"),
            id="consecutive recordings",
        ),
        pytest.param(
            [row | {"run_s": index} for index, row in enumerate(make_recording_rows(0, [1, 2, 3, 3]) * 2)],
            (6, "may_be_high"),
            id="one recording counted twice",
        ),
    ],
)
def test_crossings_are_derived_from_running_totals(tmp_path, rows, expected):
    line = migrate_and_compare(write_legacy_history(tmp_path / "history.db", rows))["lines"]["hall/door"]
    assert (line["in"], line["uncertainty"]) == expected


def test_interrupted_migration_leaves_old_format(tmp_path):
    path = write_legacy_history(tmp_path / "history.db", [make_totals_row(0, 0), make_totals_row(10, 4)])
    with pytest.raises(sqlite3.OperationalError), open_for_writing(path):
        raise sqlite3.OperationalError("disk I/O error")
    with open_history(path) as database:
        assert read_format_version(database) == 4
    assert migrate_and_compare(path)["lines"]["hall/door"]["in"] == 4


def test_stored_rollups_keep_byte_layout_of_format_6():
    durations_s = {"unix_s": 900.0, "recorded_s": 1.0, "counted_s": 2.0, "complete_s": 3.0, "crossing_complete_s": 4.0}
    counts = {"count_integral": 5.0, "peak_s": 6.0, "peak": 7.0, "peak_per_m2": 8.0, "inward": 9, "outward": 10}
    flags = {"has_crossings": True, "continues_previous": False, "continues_into_next": True}
    expected = durations_s | counts | flags | {"uncertainty": 1, "crossed_uncertainty": 2}
    [rollup] = np.frombuffer(struct.pack("<7d2f2i3?2B", *expected.values()), ROLLUP_DTYPE)
    assert dict(zip(ROLLUP_DTYPE.names, rollup.tolist(), strict=True)) == expected

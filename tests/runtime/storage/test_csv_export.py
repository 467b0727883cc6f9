"""Tests of the column-wise CSV export against Python's own formatting, and of the command `runtime.history`."""

import csv
import io
import random
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from runtime import history
from runtime.common.errors import UserError
from runtime.config.outputs import HistoryConfig
from runtime.outputs.history_writer import HistoryWriter
from runtime.state.records import Event
from runtime.storage import table_scan
from runtime.storage.csv_export import export_csv
from runtime.storage.csv_format import format_csv
from runtime.storage.schema import EXPORTED_COLUMNS
from tests.runtime.storage.support import append_rows, make_camera_row, make_line_row

START_S = 1_806_796_800  # 2027-04-04T00:00:00Z, nine hours after the clocks of Lord Howe Island go back.
FLOATS = (None, 0.0, 1.0, 0.001, 0.1, 1e-5, -2.5, 9999.0, 9999.999, 12345.678, 10.003421, 1e16, float("inf"))
TEXTS = (None, "", "board", 'a,"b"', "two\nlines", "=1+1", " -x", "gâre")


@pytest.fixture
def run_history(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command on `history.db`, and returns the rows that it prints."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["history", str(tmp_path / "history.db"), *map(str, arguments)])
        history.main()
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    append_rows(
        tmp_path / "history.db", [make_line_row(START_S, 3, 1, 900, place="=door"), make_camera_row(START_S, 2)]
    )
    return run_command


@pytest.mark.parametrize("zone_name", ["UTC", "Australia/Lord_Howe", "America/St_Johns"])
def test_export_equals_row_by_row_formatting(tmp_path, monkeypatch, zone_name):
    monkeypatch.setattr(table_scan, "BATCH_ROW_COUNT", 16)
    rng, zone, rows, row = random.Random(zone_name), ZoneInfo(zone_name), [], {"place": "hall", "uncertainty": 0}
    choices = {"device": TEXTS, "mean": FLOATS, "speed_m_s": FLOATS, "in": (None, 0, 7, 10**12)}
    for _ in range(300):
        unix_s = START_S - rng.randrange(40_000) + rng.choice([0, 0.9999996, 0.0009996, rng.random()])
        row = row | {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.1}
        rows.append(row | {"unix_s": unix_s, "peak": round(rng.uniform(0, 500), 3)})
    export_csv(append_rows(tmp_path / "history.db", rows), target := io.StringIO(), time_zone=zone)
    expected_rows = [
        [
            datetime.fromtimestamp(row["unix_s"], zone).isoformat(timespec="milliseconds"),
            *map((row | {"uncertainty": "none"}).get, EXPORTED_COLUMNS["counts"]),
        ]
        for row in rows
    ]
    assert target.getvalue() == format_csv([("time", *EXPORTED_COLUMNS["counts"]), *expected_rows])


def test_command_exports_periods_and_rows_of_one_place_in_local_time(run_history):
    options = ("--place", "=door", "--time-zone", "Asia/Kathmandu", "--since", "2027-04-04")
    [day] = run_history(*options, "--by", "day")
    assert list(day)[:7] == ["time", "place", "mean", "peak", "in", "out", "coverage"]
    assert list(day.values()) == [
        "2027-04-04T00:00:00+05:45",
        "'=door",
        "",
        "",
        "3",
        "1",
        "0.01",
        "may_be_low",
        "86400",
    ]
    assert [(row["time"], row["place"]) for row in run_history(*options)] == [
        ("2027-04-04T05:45:00.000+05:45", "'=door")
    ]
    assert len(run_history("--by", "hour", "--time-zone", "Asia/Kathmandu", "--since", "2027-04-04T00:00Z")) == 2


def test_audit_event_is_stored_whole_and_exported(tmp_path, run_history):
    fields = {
        "kind": "audit",
        "state": "changed",
        "alarm": "full",
        "setting": "alarms.full.above",
        "origin": "site file",
    }
    fields |= {"old_value": "012", "new_value": "9999", "message": 'The limit, "above",\nchanged.'}
    writer = HistoryWriter(tmp_path / "history.db", HistoryConfig(path="history.db"))
    writer.enqueue_event(Event(unix_s=START_S, device="board", **fields))
    writer.write_pending()
    [row] = run_history("--events")
    assert {name: row[name] for name in fields} == fields


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--time-zone", "Paris"], "expected a time zone such as Europe/Paris, got 'Paris'"),
        (["--by", "month"], "invalid choice: 'month'"),
        (["--by", "day", "--events"], "not allowed with argument --by"),
        (["--since", "yesterday"], "argument --since: expected a time such as"),
    ],
)
def test_invalid_option_gets_one_line(run_history, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run_history(*arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("arguments", [["--place", "gate"], ["--since", "2027-02-01", "--until", "2027-01-01"]])
def test_invalid_query_leaves_no_file(tmp_path, run_history, arguments):
    with pytest.raises(UserError, match=r"no place called 'gate'|not earlier than until"):
        run_history(*arguments, "-o", tmp_path / "rows.csv")
    assert not (tmp_path / "rows.csv").exists()

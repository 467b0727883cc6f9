"""Tests of the query by local hour, day and week, and of the rollups behind it."""

import random
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.config.outputs import HistoryConfig
from runtime.counting.predictor import Result
from runtime.flow.meter import FlowUpdate
from runtime.outputs.history_writer import HistoryWriter
from runtime.pipeline.observation import Observation, Timestamp
from runtime.storage.database import open_for_writing, open_history
from runtime.storage.durations import DAY_S, HOUR_S
from runtime.storage.period_reader import PeriodReader
from runtime.storage.place_names import PlaceNames
from runtime.storage.retention import ARCHIVE_DAYS, delete_expired_rows
from tests.runtime.storage.support import (
    append_rows,
    expire_rows,
    insert_rows,
    make_camera_row,
    make_line_row,
    read_exported_rows,
    read_period_rows,
    write_legacy_history,
)
from tests.support.sites import SiteStateDriver

START_S = 1_798_761_600  # 2027-01-01T00:00:00Z
LINE = {"points": [[0.5, 0], [0.5, 1]]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


def read_hours(path, columns=("in", "coverage", "uncertainty"), since_s=None, until_s=None, **options):
    """Return `columns` of each UTC hour as strings. The bounds are offsets from `START_S`."""
    since, until = (
        None if offset_s is None else datetime.fromtimestamp(START_S + offset_s, timezone.utc)
        for offset_s in (since_s, until_s)
    )
    rows = read_period_rows(path, "hour", since=since, until=until, **options)
    return [tuple(row[column] for column in columns) for row in rows]


def make_line_rows(since_s, until_s, duration_s=60):
    """Return rows with one inward crossing each. The bounds are offsets from `START_S`."""
    return [make_line_row(START_S + time_s, 1, 0, duration_s) for time_s in range(since_s, until_s, duration_s)]


@pytest.mark.parametrize(
    ("zone_name", "date", "day_hours", "first_hours"),
    [
        ("Europe/Paris", "2027-03-28", 23, ["00:00:00+01:00", "01:00:00+01:00", "03:00:00+02:00"]),
        ("Europe/Paris", "2027-10-31", 25, ["00:00:00+02:00", "01:00:00+02:00", "02:00:00+02:00", "02:00:00+01:00"]),
        ("Australia/Lord_Howe", "2027-10-03", 23.5, ["00:00:00+10:30", "01:00:00+10:30", "02:30:00+11:00"]),
        ("Australia/Lord_Howe", "2027-04-04", 24.5, ["00:00:00+11:00", "01:00:00+11:00", "01:30:00+10:30"]),
        ("America/Havana", "2024-03-10", 23, ["01:00:00-04:00", "02:00:00-04:00"]),
        ("America/Havana", "2024-11-03", 25, ["00:00:00-04:00", "00:00:00-05:00", "01:00:00-05:00"]),
        ("America/Santiago", "2024-04-06", 25, ["00:00:00-03:00"]),
        ("Pacific/Chatham", "2024-09-29", 23, ["00:00:00+12:45", "01:00:00+12:45", "02:00:00+12:45", "03:45:00+13:45"]),
        ("Asia/Kolkata", "2027-01-03", 24, ["00:00:00+05:30"]),
        ("Asia/Kathmandu", "2027-01-03", 24, ["00:00:00+05:45"]),
    ],
)
def test_periods_are_local_before_and_after_rows_expire(path, zone_name, date, day_hours, first_hours):
    zone, rng = ZoneInfo(zone_name), random.Random(0)
    midnight = datetime.fromisoformat(date).replace(tzinfo=zone)
    start_s = int(midnight.timestamp())
    crossings = {unix_s: rng.randrange(9) for unix_s in range(start_s - DAY_S, start_s + 2 * DAY_S, 900)}
    append_rows(path, [make_line_row(unix_s, inward, 0, 900) for unix_s, inward in crossings.items()])
    period_keys = {
        "hour": lambda time: (time.date(), time.hour, time.utcoffset()),
        "day": lambda time: time.date(),
        "week": lambda time: time.isocalendar()[:2],
    }
    rows_by_unit = {by: read_period_rows(path, by, time_zone=zone) for by in period_keys}
    for by, get_key in period_keys.items():
        expected = Counter()
        for unix_s, inward in crossings.items():
            expected[get_key(datetime.fromtimestamp(unix_s, zone))] += inward
        actual = [(get_key(datetime.fromisoformat(row["time"])), int(row["in"])) for row in rows_by_unit[by]]
        assert actual == list(expected.items())
    assert {datetime.fromisoformat(row["time"]).weekday() for row in rows_by_unit["week"]} == {0}
    one_day = {"since": midnight, "until": midnight + timedelta(days=1), "time_zone": zone}
    [day], hours = read_period_rows(path, "day", **one_day), read_period_rows(path, "hour", **one_day)
    assert (int(day["duration_s"]), day["coverage"], day["uncertainty"]) == (day_hours * HOUR_S, "1.0", "none")
    assert [row["time"] for row in hours[: len(first_hours)]] == [f"{date}T{time}" for time in first_hours]
    assert {row["coverage"] for row in hours} == {"1.0"}

    expire_rows(path)
    assert not read_exported_rows(path)
    assert {by: read_period_rows(path, by, time_zone=zone) for by in period_keys} == rows_by_unit


def test_quiet_missed_and_partly_missed_hours_differ(path):
    stale = {"status": "stale", "coverage": 0, "crossed_uncertainty": 1, "uncertainty": 1}
    rows = [make_line_row(START_S, 0, 0, HOUR_S), make_line_row(START_S + 2 * HOUR_S, None, None, HOUR_S, **stale)]
    rows += make_line_rows(3 * HOUR_S, 3 * HOUR_S + 900)
    rows += [make_line_row(START_S + 4 * HOUR_S, 5, 0, HOUR_S - 1)]
    assert read_hours(append_rows(path, rows)) == [
        ("0", "1.0", "none"),
        ("", "0.0", "unknown"),
        ("", "0.0", "unknown"),
        ("15", "0.25", "may_be_low"),
        ("5", "0.999", "may_be_low"),
    ]


def test_period_that_the_range_cuts_is_incomplete(path):
    append_rows(path, make_line_rows(0, 3 * HOUR_S))
    time_range = {"since_s": 1200, "until_s": 2 * HOUR_S + 360}
    complete_hour = ("60", "1.0", "none")
    assert read_hours(path, **time_range) == [("40", "0.667", "may_be_low"), complete_hour, ("6", "0.1", "may_be_low")]
    expire_rows(path)
    assert read_hours(path, **time_range) == [("30", "0.5", "may_be_low"), complete_hour, ("", "0.0", "unknown")]


def test_mean_is_weighted_by_time_and_flagged_counts_reduce_coverage(path):
    rows = [
        make_camera_row(START_S, 10, 2700),
        make_camera_row(START_S + 2700, 50, 900),
        make_camera_row(START_S + HOUR_S, 4, HOUR_S, status="incomplete", coverage=0.5, uncertainty=2),
    ]
    assert read_hours(append_rows(path, rows), ("mean", "peak", "in", "coverage", "uncertainty")) == [
        ("20.0", "51.0", "", "1.0", "none"),
        ("4.0", "5.0", "", "0.5", "may_be_high"),
    ]


def test_stored_row_that_spans_two_hours_flags_both(path):
    rows = [make_line_row(START_S + time_s, 9, 0, duration_s) for time_s, duration_s in ((0, 3000), (3000, 4200))]
    assert read_hours(append_rows(path, rows)) == [("18", "1.0", "may_be_high"), ("0", "1.0", "may_be_low")]


@pytest.mark.parametrize("seed", range(3))
def test_rollups_do_not_depend_on_the_format_or_the_batches_of_writing(tmp_path, seed):
    rng, rows, unix_s = random.Random(seed), [], START_S
    for _ in range(40):
        duration_s = rng.uniform(1, 500)
        rows += [
            make_line_row(unix_s, rng.randrange(9), 1, duration_s),
            make_camera_row(unix_s, rng.randrange(99), duration_s),
        ]
        unix_s += duration_s + rng.choice([0, 0, 0, 0, 0, 0.04, 700, -duration_s, -1000])
    old_path = write_legacy_history(tmp_path / "old.db", rows, version=5)
    expected = read_period_rows(old_path, "hour")
    assert sum(int(row["in"] or 0) for row in expected) == sum(row.get("crossed_in", 0) for row in rows)
    for start in range(0, 70, 7):
        append_rows(tmp_path / "new.db", rows[start : start + 7])
    with closing(sqlite3.connect(tmp_path / "new.db")) as other_program, other_program:
        insert_rows(other_program, "counts", rows[70:])
    for path in (tmp_path / "new.db", append_rows(old_path, [])):
        assert read_period_rows(path, "hour") == expected


@pytest.mark.parametrize(("position_s", "uncertainty"), [(0, "may_be_low"), (None, "unknown")], ids=["video", "live"])
def test_time_that_is_recorded_twice_adds_no_coverage(path, position_s, uncertainty):
    rows = [make_camera_row(START_S + time_s, 3, 60, position_s=position_s) for time_s in range(0, 1800, 60)]
    append_rows(append_rows(path, rows), rows)
    assert read_hours(path, ("mean", "coverage", "uncertainty")) == [("3.0", "0.5", uncertainty)]


@pytest.mark.parametrize("version", range(1, 5))
def test_rows_without_durations_give_periods_before_and_after_migration(path, version):
    rows = [make_camera_row(START_S + time_s, 7, run_s=time_s + 60) for time_s in range(0, 5400, 60)]
    rows += [
        make_line_row(START_S + time_s, None, run_s=time_s + 60, **{"in": time_s // 30, "out": 0, "missed_s": 0})
        for time_s in range(0, 5400, 60)
        if version > 1
    ]
    expected = [("", "118", "1.0"), ("", "60", "0.5")] * (version > 1) + [("7.0", "", "1.0"), ("7.0", "", "0.5")]
    assert read_hours(write_legacy_history(path, rows, version), ("mean", "in", "coverage")) == expected
    expire_rows(path)
    assert read_hours(path, ("mean", "in", "coverage")) == expected


def test_site_with_long_intervals_sums_a_group_of_doors_by_hour(path):
    cameras = {name: {"source": str(index), "lines": {"door": LINE}} for index, name in enumerate(["east", "west"])}
    state = SiteStateDriver(cameras=cameras, groups={"doors": ["east/door", "west/door"]}).state
    writer = HistoryWriter(path, HistoryConfig(path=path, interval_s=3600))
    for time_s in range(HOUR_S - 20, HOUR_S + 16):
        for name, inward in (("east", 1), ("west", 2)):
            timestamp, flow = Timestamp(time_s, START_S + time_s), FlowUpdate({"door": (inward, 0)}, duration_s=1)
            observation = Observation(name, timestamp, result=Result(1, np.ones((1, 1)), (1, 1)), flow=flow)
            writer.enqueue_record(state.process_observation(observation))
    writer.request_stop()
    writer.write_pending()
    hours = read_hours(path, ("place", "in"), places=["doors", "east/door"])
    assert hours == [("doors", "60"), ("doors", "48"), ("east/door", "20"), ("east/door", "16")]


def test_renames_apply_to_places_that_have_only_rollups(path):
    expire_rows(append_rows(path, [make_line_row(START_S, 3), make_line_row(START_S, 4, place="gate")]))
    with open_for_writing(path) as database:
        PlaceNames(database).rename_places({"door": "gate"})
    assert read_hours(path, ("place", "in")) == [("gate", "3"), ("gate (removed)", "4")]


@pytest.mark.parametrize("keep_days", [30, 2 * ARCHIVE_DAYS])
def test_rollups_and_audit_trail_outlive_other_rows(path, keep_days):
    kinds_and_states = [("audit", "changed"), ("alarm", "raised"), ("alarm", "acknowledged"), ("camera", "stale")]
    events = [{"unix_s": START_S, "run_s": 0, "kind": kind, "state": state} for kind, state in kinds_and_states]
    append_rows(path, [make_line_row(START_S, 3)], events)

    def read_contents():
        with open_history(path) as database:
            reader = PeriodReader(database)
            states = [row["state"] for row in read_exported_rows(path, events=True)]
            return reader.places, reader.query_expiry_time_s(), states

    expire_rows(path, keep_days - 1, keep_days)
    assert read_contents() == ({"door": "line"}, None, [state for _, state in kinds_and_states])
    if keep_days < ARCHIVE_DAYS:
        expire_rows(path, ARCHIVE_DAYS - 1, keep_days)
        assert read_contents() == ({"door": "line"}, START_S + 900, ["changed", "acknowledged"])
    expire_rows(path, max(keep_days, ARCHIVE_DAYS) + 1, keep_days)
    assert read_contents() == ({}, None, [])


def test_row_that_expires_in_its_own_transaction_reaches_the_rollups(path):
    with open_for_writing(path) as database:
        insert_rows(database, "counts", [make_line_row(START_S, 3)])
        delete_expired_rows(database, run_s=DAY_S, keep_days=0.001)
    assert read_hours(append_rows(path, [make_line_row(START_S + 10, 4)]), ("in",)) == [("7",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"places": ["dor"]}, "no place called 'dor'; give one of its places, such as 'door'"),
        ({"since_s": 60, "until_s": 0}, "is not earlier than until"),
        ({"since_s": DAY_S}, "no data after since; give a time between 2027-01-01T00:00:00"),
        ({"since_s": 0, "until_s": 10**11}, "hours, and the limit is 50,000"),
        ({"since_s": -6 * 10**10}, "outside the years 1900 to 9998"),
    ],
)
def test_invalid_query_is_refused(path, options, message):
    with pytest.raises(UserError, match=message):
        read_hours(append_rows(path, [make_line_row(START_S, 3)]), **options)

"""Tests of the day table, the heat map and the comparison with an earlier range."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from runtime.common.errors import UserError
from runtime.storage.database import open_history
from runtime.storage.durations import HOUR_S
from runtime.storage.footfall import summarize_footfall
from runtime.storage.period_reader import PeriodReader
from tests.runtime.storage.support import append_rows, make_camera_row, make_line_row

PARIS = ZoneInfo("Europe/Paris")


def parse_unix_s(text, time_zone=PARIS):
    return int(datetime.fromisoformat(text).replace(tzinfo=time_zone).timestamp())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Return a history of two weeks, the second of which ends with a 25-hour day.

    An hour has 10 inward crossings in the first week and 15 in the second, and four times as many at 08:00. The line
    misses all of the second Tuesday, and half of the first Wednesday's rush hour.
    """
    rows = [make_camera_row(parse_unix_s("2027-10-25"), 3)]
    for unix_s in range(parse_unix_s("2027-10-18"), parse_unix_s("2027-11-01"), HOUR_S):
        time = datetime.fromtimestamp(unix_s, PARIS)
        inward = (10 if time.day < 25 else 15) * (4 if time.hour == 8 else 1)
        if (time.day, time.hour) == (20, 8):
            rows.append(make_line_row(unix_s, inward // 2, 0, HOUR_S / 2))
        elif time.day != 26:
            rows.append(make_line_row(unix_s, inward, 0, HOUR_S))
    return append_rows(tmp_path_factory.mktemp("footfall") / "history.db", rows)


def summarize(path, since, until, place="door", time_zone=PARIS, **options):
    with open_history(path) as database:
        range_s = (parse_unix_s(since, time_zone), parse_unix_s(until, time_zone))
        summary = summarize_footfall(PeriodReader(database), place, *range_s, time_zone, **options)
    return json.loads(json.dumps(summary, allow_nan=False))


def test_comparison_uses_only_hours_that_both_ranges_cover(path):
    summary = summarize(path, "2027-10-25", "2027-11-01")
    assert summary["total"] == {"in": 6 * 405 + 15, "out": 0, "coverage": 0.858, "uncertainty": "may_be_low"}
    assert summary["previous"]["total"]["in"] == 7 * 270 - 20
    assert summary["comparison"] == {
        "hour_count": 6 * 24 - 1,
        "coverage": 0.846,
        "in": {"current": 6 * 405 - 60, "previous": 6 * 270 - 40, "change": 0.5},
        "out": {"current": 0, "previous": 0, "change": None},
    }


def test_running_day_is_compared_with_the_same_hours(path):
    summary = summarize(path, "2027-10-25", "2027-10-25T09:30", compare="week")
    assert summary["previous"]["until"] == "2027-10-18T09:30:00+02:00"
    assert (summary["comparison"]["hour_count"], summary["comparison"]["in"]["change"]) == (9, 0.5)


def test_days_name_their_busiest_hour_and_a_missed_day_is_empty(path):
    monday, tuesday, *_, sunday = summarize(path, "2027-10-25", "2027-11-01")["days"]
    complete = {"out": 0, "coverage": 1, "uncertainty": "none"}
    busiest_hour = {"time": "2027-10-25T08:00:00+02:00", "in": 60} | complete
    assert monday == {"date": "2027-10-25", "in": 405, "busiest_hour": busiest_hour} | complete
    assert tuesday == dict.fromkeys(["in", "out", "busiest_hour"]) | {
        "date": "2027-10-26",
        "coverage": 0,
        "uncertainty": "unknown",
    }
    assert (sunday["in"], sunday["busiest_hour"]["time"]) == (420, "2027-10-31T08:00:00+01:00")


def test_heat_map_averages_only_covered_hours(path):
    monday, tuesday, wednesday, *_, sunday = summarize(path, "2027-10-18", "2027-11-01")["heat_map"]
    cells = [(cell["in"], cell["hour_count"]) for cell in (monday[8], tuesday[8], wednesday[8], sunday[2])]
    assert cells == [(50, 2), (40, 1), (60, 1), (13.333, 3)]
    assert summarize(path, "2027-10-25", "2027-11-01")["heat_map"][1] == [None] * 24


def test_previous_periods_are_aligned_by_local_time(path):
    summary = summarize(path, "2027-10-31", "2027-10-31T04:00")
    pairs = zip(summary["periods"], summary["previous"]["periods"], strict=True)
    assert [(row["time"][11:], previous and previous["time"][8:16]) for row, previous in pairs] == [
        ("00:00:00+02:00", "30T00:00"),
        ("01:00:00+02:00", "30T01:00"),
        ("02:00:00+02:00", "30T02:00"),
        ("02:00:00+01:00", None),
        ("03:00:00+01:00", "30T03:00"),
    ]
    days = summarize(path, "2027-10-25", "2027-11-01", by="day")["previous"]["periods"]
    assert [row["in"] for row in days] == [270, 270, 250, 270, 270, 270, 270]
    next_year = summarize(path, "2028-10-16", "2028-10-23", by="week", compare="year")
    assert [(row["time"][:10], row["in"]) for row in next_year["previous"]["periods"]] == [("2027-10-18", 1870)]
    assert next_year["comparison"] is None


@pytest.mark.parametrize(
    ("zone_name", "since", "until", "previous_since"),
    [
        ("America/Havana", "2024-03-10", "2024-03-11", "2024-03-09T00:00:00-05:00"),
        ("America/Havana", "2024-03-11", "2024-03-12", "2024-03-10T01:00:00-04:00"),
        ("Europe/Paris", "2027-03-29T02:00", "2027-03-29T03:00", "2027-03-28T03:00:00+02:00"),
    ],
)
def test_range_is_shifted_across_a_skipped_hour(path, zone_name, since, until, previous_since):
    for by in ("hour", "day", "week"):
        summary = summarize(path, since, until, time_zone=ZoneInfo(zone_name), by=by)
        assert summary["previous"]["since"] == previous_since
        assert len(summary["previous"]["periods"]) == len(summary["periods"])


def test_place_without_crossings_has_no_footfall(path):
    summary = summarize(path, "2027-10-25", "2027-10-26", "hall")
    assert (summary["total"]["in"], summary["days"][0]["in"], summary["comparison"]) == (None, None, None)


@pytest.mark.parametrize(
    ("until", "options", "message"),
    [
        ("9000-01-01", {}, "the limit for footfall is 1,100"),
        ("2027-11-01", {"by": "month"}, "by is 'month'; give hour, day or week"),
        ("2027-11-01", {"compare": "last"}, "compare is 'last'; give previous, week or year"),
    ],
)
def test_invalid_query_is_refused(path, until, options, message):
    with pytest.raises(UserError, match=message):
        summarize(path, "2027-10-25", until, **options)

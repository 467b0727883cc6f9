"""Tests of the bars, days, heat map and comparison in a report on a history, and of reports from rollups."""

import random
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from runtime.report.history import HistoryOptions, build_history_report
from runtime.report.number_format import format_change, format_coverage
from runtime.report.page import PageViewModel
from runtime.storage.database import open_for_writing
from runtime.storage.durations import DAY_S, HOUR_S
from runtime.storage.retention import delete_expired_rows
from tests.runtime.report.support import (
    START_UNIX_S,
    ParsedReportPage,
    make_event_row,
    make_quarter_hour_rows,
    parse_summary,
    write_history,
)

PARIS = ZoneInfo("Europe/Paris")


def build_report(path, since_h=None, until_h=None, **options):
    """Return the report in Paris time. `since_h` and `until_h` are hours after `START_UNIX_S`."""
    bounds_s = (None if time_h is None else START_UNIX_S + time_h * HOUR_S for time_h in (since_h, until_h))
    return build_history_report(path, *bounds_s, HistoryOptions(PARIS, **options))


def build_first_bars(report):
    return PageViewModel(report, PARIS).lines[0].build_bars()


@pytest.fixture(scope="module")
def two_day_history(tmp_path_factory):
    """Return a history of two local days. The second is 20% busier, quiet at 01:00 and not counted at 02:00."""
    rows = [
        *make_quarter_hour_rows(-1, 23),
        *make_quarter_hour_rows(23, 24, inward=12),
        *(row | {"crossed_in": 0, "crossed_out": 0} for row in make_quarter_hour_rows(24, 25)),
        *make_quarter_hour_rows(26, 31, inward=12),
        *make_quarter_hour_rows(31, 32, inward=24),
        *make_quarter_hour_rows(32, 47, inward=12),
    ]
    return write_history(tmp_path_factory.mktemp("history") / "history.db", rows)


def test_missed_hour_is_hatched_and_quiet_hour_is_not(two_day_history):
    report = build_report(two_day_history, 23, 47)
    bars = build_first_bars(report)
    np.testing.assert_array_equal(bars.current.inward[:4], [48, 0, np.nan, 48])
    assert (bars.unit, np.flatnonzero(bars.current.is_incomplete).tolist()) == ("hour", [2])
    assert bars.previous.inward.tolist() == [40] * 24
    page = ParsedReportPage(report, PARIS)
    assert [(rect["x"], rect["width"]) for rect in page.find_elements("rect") if "x" in rect] == [("8.33%", "4.17%")]
    heat_classes = [cell["class"] for cell in page.find_elements("td") if "class" in cell]
    assert heat_classes[:4] == ["h3", "h0", "hatched", "h3"]


def test_day_table_and_change_allow_for_missed_time(two_day_history):
    report = build_report(two_day_history, 23, 47)
    text, footfall = ParsedReportPage(report, PARIS).text, parse_summary(report)["footfall"]["hall/door"]
    assert "Sat 2027-01-02 at least 1,104 at least 88 08:00 (100) 95.8%" in text
    assert "Period before Fri 2027-01-01 960 96 100%" in text
    assert "both counted +20.0% \N{MINUS SIGN}4.3% 95.8%" in text
    assert footfall["comparison"]["in"] == {"current": 1104, "previous": 920, "change": 0.2}
    assert footfall["days"][0]["busiest_hour"]["time"] == "2027-01-02T08:00:00+01:00"


def test_range_that_is_still_running_is_compared_with_a_whole_one(two_day_history):
    footfall = build_report(two_day_history, 23, 23 + 7 * 24).footfall["hall/door"]
    assert (footfall["previous"]["shift_days"], footfall["total"]["uncertainty"]) == (7, "may_be_low")
    assert build_report(two_day_history, 23, compare="year").footfall["hall/door"]["previous"]["shift_days"] == 364


@pytest.mark.parametrize(
    ("since_h", "unit"),
    [(46, "hour"), (-24 * 12, "hour"), (-24 * 30, "day"), (-24 * 300, "week"), (-24 * 9000, "week")],
)
def test_bar_unit_depends_on_length_of_range(two_day_history, since_h, unit):
    report = build_report(two_day_history, since_h)
    assert build_first_bars(report).unit == unit
    assert ("only the last 1,100 days" in ParsedReportPage(report).text) == (since_h < -24 * 1100)


@pytest.mark.parametrize("seed", range(5))
def test_rollups_give_the_same_summary_as_count_rows(tmp_path, seed):
    rng = random.Random(seed)
    rows = [
        row
        for quarter in range(40)
        if rng.random() > 0.1 * seed
        for row in make_quarter_hour_rows(quarter / 4, quarter / 4 + 0.25, rng.randrange(9), peak=rng.randrange(5, 99))
    ]
    path = write_history(tmp_path / "history.db", rows)
    from_rollups = build_report(path, 1, 9, max_row_count=1)
    assert parse_summary(from_rollups) == parse_summary(build_report(path, 1, 9))
    assert "A shorter range shows them, as does --all-rows" in ParsedReportPage(from_rollups).text


def test_expired_range_is_read_from_rollups_and_its_alarms_are_unknown(tmp_path):
    rows = [*make_quarter_hour_rows(0, 1), *make_quarter_hour_rows(1, 1.25, peak=70), *make_quarter_hour_rows(1.25, 72)]
    states = {1: "raised", 2: "cleared", 47: "raised", 50: "cleared"}
    events = [make_event_row(time_h * HOUR_S, state, run_s=time_h * HOUR_S) for time_h, state in states.items()]
    with open_for_writing(path := write_history(tmp_path / "history.db", rows, events)) as database:
        delete_expired_rows(database, run_s=3 * DAY_S, keep_days=1)

    expired = build_report(path, until_h=24)
    summary, text = parse_summary(expired), ParsedReportPage(expired).text
    assert (summary["peak"], summary["lines"]["hall/door"]["in"], summary["coverage"]) == (70, 960, 1)
    assert (summary["alarms"], summary["alarms_since"]) == ({}, summary["to"])
    assert "none known The alarms of this time have expired" in text
    assert "in hall at 2027-01-01 01:00:00" in text

    text = ParsedReportPage(build_report(path)).text
    assert "at least 1 full. Alarms before 2027-01-03 00:00:00 have expired" in text
    assert "Raised once, for 2 h of this span" in text


def test_coverage_is_never_rounded_to_complete_and_change_from_zero_has_no_percentage():
    assert [format_coverage(value) for value in (1, 0.99999, 0.57, 1e-5, 0)] == [
        "100%",
        "99.9%",
        "57%",
        "under 0.1%",
        "0%",
    ]
    assert [format_change(*values) for values in ((0, 0), (3, 0), (3, 2))] == ["0.0%", "up from 0", "+50.0%"]

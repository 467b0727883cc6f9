"""Tests of the comparison of several sites' histories."""

import json
from pathlib import Path

import pytest

from runtime.common.errors import UserError
from runtime.report.history import HistoryOptions
from runtime.report.sites import assign_site_names, compare_sites
from runtime.report.sites_page import render_comparison_html
from tests.runtime.report.support import (
    START_UNIX_S,
    ParsedReportPage,
    make_event_row,
    make_quarter_hour_rows,
    write_history,
)

TWO_DOORS = ("hall/east", "hall/west")


def compare_rows(directory, rows_by_site, since_s=None):
    """Return the comparison of new histories, which have the same file name."""
    paths = {name: write_history(directory / name / "history.db", rows) for name, rows in rows_by_site.items()}
    return compare_sites(paths, since_s, None, HistoryOptions())


def get_page_text(comparison):
    return ParsedReportPage(comparison, render=render_comparison_html).text


@pytest.mark.parametrize(
    ("paths", "expected_names"),
    [
        ("north.db south.db", ["north", "south"]),
        ("a/north/data/history.db a/south/data/history.db", ["north", "south"]),
        ("east/1.db east/2.db west/1.db", ["east/1", "east/2", "west/1"]),
        ("history.db old/history.db", ["history", "old/history"]),
    ],
)
def test_site_name_is_the_part_of_the_path_that_differs(paths, expected_names):
    assert list(assign_site_names([(None, Path(path)) for path in paths.split()])) == expected_names


def test_link_to_another_input_is_rejected(tmp_path):
    (tmp_path / "b.db").hardlink_to(write_history(tmp_path / "a.db", []))
    with pytest.raises(UserError, match="are the same file"):
        assign_site_names([(None, tmp_path / "a.db"), ("other", tmp_path / "b.db")])


def test_site_whose_history_ends_early_has_lower_bounds_and_no_false_fall(tmp_path):
    previous_day = make_quarter_hour_rows(0, 24)
    rows = {
        "north": [*previous_day, *make_quarter_hour_rows(24, 48, inward=11, peak=30)],
        "south": [*previous_day, *make_quarter_hour_rows(24, 42, peak=40)],
        "west": [*previous_day, *make_quarter_hour_rows(24, 26)],
    }
    comparison = compare_rows(tmp_path, rows, since_s=START_UNIX_S + 86400)
    text = get_page_text(comparison)
    assert "north 1,056 hall/door 96 +10.0% 30 hall 0 100%" in text
    assert "south at least 720 hall/door at least 72 0.0% in 75% of hours at least 40 hall none known 75%" in text
    assert "west at least 80 hall/door at least 8 too few hours" in text
    assert "The history ends at 2027-01-02 18:00:00" in text
    south = json.loads(comparison.to_json())["sites"][1]
    assert (south["to"], south["coverage"]) == ("2027-01-03T00:00:00.000+00:00", 0.75)
    assert (south["totals"][0]["in"], south["totals"][0]["uncertainty"]) == (720, "may_be_low")


def test_footfall_is_each_group_or_else_the_sum_of_the_lines(tmp_path):
    doors = make_quarter_hour_rows(0, 1, lines=TWO_DOORS)
    groups = [row for row in make_quarter_hour_rows(0, 1, 20, ("doors", "in/out")) if row["kind"] == "line"]
    uncounted = {"status": "stale", "crossed_in": None, "crossed_out": None, "crossed_uncertainty": 1, "coverage": 0}
    rows = {
        "grouped": doors + groups,
        "plain": doors,
        "faulty": [row | uncounted if row["place"] == "hall/west" else row for row in doors],
        "no lines": make_quarter_hour_rows(0, 1, lines=()),
    }
    sites = json.loads(compare_rows(tmp_path, rows).to_json())["sites"]
    assert [[(total["places"], total["in"], total["uncertainty"]) for total in site["totals"]] for site in sites] == [
        [(["doors"], 80, "none"), (["in/out"], 80, "none")],
        [([*TWO_DOORS], 80, "none")],
        [([*TWO_DOORS], 40, "may_be_low")],
        [],
    ]


def test_unreadable_histories_are_listed_and_give_exit_status_1(tmp_path, run_report, capsys):
    path = write_history(tmp_path / "good.db", make_quarter_hour_rows(0, 2), [make_event_row(4000, "raised")])
    write_history(tmp_path / "early.db", make_quarter_hour_rows(0, 1))
    (tmp_path / "corrupt.db").write_bytes(path.read_bytes()[:8192])
    inputs = ("North=good.db", "corrupt.db", "missing.db", "early.db")
    assert run_report(*inputs, "--from", "2027-01-01T01:00", "--json") == 1
    good, *others = json.loads(capsys.readouterr().out)["sites"]
    assert (good["name"], good["error"], good["alarms"], good["device"]) == ("North", None, {"full": 1}, "board")
    for site, cause in zip(others, ("is corrupt", "does not exist", "has no rows between"), strict=True):
        assert cause in site["error"]
        assert cause in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("day_count", "has_day_table"), [(7, True), (60, False)])
def test_table_of_days_is_omitted_for_a_long_range(tmp_path, day_count, has_day_table):
    rows = dict.fromkeys(("north", "south"), make_quarter_hour_rows(0, 2))
    text = get_page_text(compare_rows(tmp_path, rows, since_s=START_UNIX_S - day_count * 86400))
    assert "By weekday and hour" in text
    assert ("By day" in text) == has_day_table

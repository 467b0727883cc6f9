"""Tests of lines, occupancies and zone flow measures in a report."""

import pytest

from runtime.flow.meter import FRAME_RATE_TOO_LOW
from runtime.report.history import build_history_report
from runtime.report.plan import ReportOptions, create_plan
from runtime.report.recordings import build_recordings_report
from runtime.site.settings import load_site
from runtime.state.records import format_iso_time
from tests.runtime.flow.test_site_integration import GROUND, RedMarkerCounter, write_crossing_clip
from tests.runtime.report.support import (
    START_UNIX_S,
    ParsedReportPage,
    make_count_row,
    parse_summary,
    report_on_videos,
    write_history,
)
from tests.support.sites import RunningSite, write_site

COMPLETE_TOTALS = {"complete": True, "uncertainty": "none", "untrusted_s": 0}


def make_line_row(time_s, inward, outward=0, **values):
    crossings = {"crossed_in": inward, "crossed_out": outward, "crossed_uncertainty": 0, "duration_s": 10}
    return make_count_row(time_s, None, place="hall/door", kind="line", **crossings | values)


def report_line_totals(directory, rows, since_s=None):
    """Return the JSON summary of the line and the page's text, for a history that contains `rows`."""
    report = build_history_report(write_history(directory / "history.db", rows), since_s and START_UNIX_S + since_s)
    return parse_summary(report)["lines"]["hall/door"], ParsedReportPage(report).text


def test_flow_pass_uses_edge_model_and_ignores_sampling_interval(tmp_path):
    camera = write_crossing_clip(tmp_path, fps=14) | {"flow": True, "ground": GROUND}
    alarms = {"second": {"watch": "hall/door", "measure": "in", "above": 1.5, "hold_s": 0}}
    path = write_site(tmp_path, cameras={"hall": camera}, occupancy={"inside": {"lines": ["hall/door"]}}, alarms=alarms)
    model_names, plan = [], create_plan([], load_site(path), path, ReportOptions(every_s=2))

    def create_counter(key):
        model_names.append(key.model.stem)
        return RedMarkerCounter()

    report = build_recordings_report(plan, create_counter=create_counter)
    summary, text = parse_summary(report), ParsedReportPage(report).text
    assert model_names == ["large", "edge"]
    assert summary["lines"] == {"hall/door": {"in": 2, "out": 1} | COMPLETE_TOTALS}
    assert (summary["alarms"], summary["place"]) == ({"second": 1}, "hall")
    speed = report.flow_places[0].measures["speed_m_s"]
    assert speed.integral / speed.duration_s == pytest.approx(1.5, abs=0.2)
    assert all(phrase in text for phrase in ("2 in and 1 out.", "on 21 frames", "Peak: at least 1", "speed m/s"))


def test_low_frame_rate_recording_has_no_totals(tmp_path):
    path = write_site(tmp_path, cameras={"hall": write_crossing_clip(tmp_path, fps=1)})
    report = report_on_videos([], path, RedMarkerCounter())
    assert parse_summary(report)["lines"]["hall/door"] == {
        "in": None,
        "out": None,
        "complete": False,
        "uncertainty": "unknown",
        "untrusted_s": 3,
    }
    assert FRAME_RATE_TOO_LOW.message in ParsedReportPage(report).text


def test_history_written_by_site_gives_expected_totals(tmp_path):
    outputs = {"history": {"path": "history.db", "interval_s": 1}}
    path = write_site(tmp_path, cameras={"hall": write_crossing_clip(tmp_path)}, outputs=outputs)
    RunningSite(path, RedMarkerCounter()).run_to_completion()
    summary = parse_summary(build_history_report(tmp_path / "history.db"))
    assert summary["lines"] == {"hall/door": {"in": 2, "out": 1} | COMPLETE_TOTALS}


@pytest.mark.parametrize(("second_start_s", "uncertainty"), [(3, "none"), (60, "may_be_low"), (0, "may_be_high")])
def test_two_recordings_in_one_history_are_summed(tmp_path, second_start_s, uncertainty):
    camera, outputs = write_crossing_clip(tmp_path), {"history": {"path": "history.db", "interval_s": 60}}
    for start_s in (0, second_start_s):
        cameras = {"hall": camera | {"started": format_iso_time(START_UNIX_S + start_s)}}
        RunningSite(write_site(tmp_path, cameras=cameras, outputs=outputs), RedMarkerCounter()).run_to_completion()
    report = build_history_report(tmp_path / "history.db")
    line = parse_summary(report)["lines"]["hall/door"]
    assert (line["in"], line["out"], line["uncertainty"]) == (4, 2, uncertainty)
    assert ("At most 4 in and 2 out." in ParsedReportPage(report).text) == (uncertainty == "may_be_high")


def test_totals_include_only_crossings_in_time_range(tmp_path):
    summary, _ = report_line_totals(tmp_path, [make_line_row(10 * index, 3, 1) for index in range(20)], since_s=100)
    assert summary == {"in": 30, "out": 10} | COMPLETE_TOTALS


def test_totals_with_missed_time_are_lower_bounds(tmp_path):
    rows = [make_line_row(0, 8), make_line_row(10, 4, uncounted_s=4, crossed_uncertainty=1), make_line_row(25, 2)]
    summary, text = report_line_totals(tmp_path, rows)
    assert summary == {"in": 14, "out": 0, "complete": False, "uncertainty": "may_be_low", "untrusted_s": 9}
    assert "At least 14 in and 0 out." in text


def test_maximum_of_interval_means_is_labelled_as_mean(tmp_path):
    rows = [make_count_row(10 * index, wait_s=30 * index, peak_per_m2=index) for index in range(5)]
    text = ParsedReportPage(build_history_report(write_history(tmp_path / "history.db", rows))).text
    assert "waiting time s 60 120 an interval's mean 2027-01-01 00:00:40" in text
    assert "highest density people/m²  4  2027-01-01 00:00:40" in text


@pytest.mark.parametrize(("until_s", "uncertainty"), [(20, "none"), (3600, "may_be_low")])
def test_totals_are_lower_bounds_if_requested_span_ends_after_last_row(tmp_path, until_s, uncertainty):
    path = write_history(tmp_path / "history.db", [make_line_row(0, 3), make_line_row(10, 2)])
    report = build_history_report(path, until_s=START_UNIX_S + until_s)
    totals = parse_summary(report)["lines"]["hall/door"]
    assert (totals["in"], totals["complete"], totals["uncertainty"]) == (5, uncertainty == "none", uncertainty)
    assert ("At least 5 in" in ParsedReportPage(report).text) == (uncertainty == "may_be_low")


@pytest.mark.parametrize("cameras", [("east",), ("east", "west")])
def test_recordings_have_bars_and_sum_a_group_of_lines(tmp_path, cameras):
    camera, groups = write_crossing_clip(tmp_path), {"doors": [f"{name}/door" for name in cameras]}
    alarms = {"any": {"watch": "doors", "measure": "in", "above": 0.5, "hold_s": 0, "active": "Mon 07:00-08:00"}}
    path = write_site(tmp_path, cameras=dict.fromkeys(cameras, camera), groups=groups, alarms=alarms)
    report = report_on_videos([], path, RedMarkerCounter(), image_mode="none")
    summary, page = parse_summary(report), ParsedReportPage(report)
    assert summary["lines"]["doors"] == {"in": 2 * len(cameras), "out": len(cameras)} | COMPLETE_TOTALS
    assert summary["alarms"] == {"any": 1}
    assert "any counted as always active" in page.text
    assert "in per 1 s" in page.text
    assert [path.get("class") for path in page.find_elements("path")].count("bar-in") == len(cameras) + 1

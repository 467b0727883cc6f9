"""Tests of reports on a history."""

import shutil
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.common.errors import UserError
from runtime.common.quality_flags import QualityFlag
from runtime.config.outputs import HistoryConfig
from runtime.outputs.history_writer import HistoryWriter
from runtime.report.history import build_history_report
from runtime.report.time_format import TimeFormatter, TimeSpan, format_duration
from runtime.storage import row_columns
from tests.runtime.report.support import (
    START_UNIX_S,
    ParsedReportPage,
    make_count_row,
    make_event_row,
    parse_summary,
    write_count_video,
    write_history,
)
from tests.runtime.storage.support import read_exported_rows
from tests.support.commands import REPOSITORY_ROOT
from tests.support.sites import RunningSite, SiteStateDriver, write_site

STALE_VALUES = {"status": "stale", "mean": None, "peak": None, "coverage": 0}


def report_on_rows(directory, rows, events=(), since_s=None, until_s=None):
    """Return the report on a new history. `since_s` and `until_s` are relative to `START_UNIX_S`."""
    bounds = (None if time_s is None else START_UNIX_S + time_s for time_s in (since_s, until_s))
    return build_history_report(write_history(directory / "history.db", rows, events), *bounds)


def get_relative_gaps(aggregator):
    """Return (start, end, untrusted seconds) of each gap, with times relative to `START_UNIX_S`."""
    return [
        (gap.span.start_s - START_UNIX_S, gap.span.end_s - START_UNIX_S, gap.untrusted_s) for gap in aggregator.gaps
    ]


def test_brief_peak_in_long_range_appears_in_summary_and_chart(tmp_path):
    report = report_on_rows(
        tmp_path, [make_count_row(time_s, 6, peak=31 if time_s == 43210 else 7) for time_s in range(0, 86400, 10)]
    )
    assert parse_summary(report)["peak"] == 31
    assert parse_summary(report)["peak_time"] == "2027-01-01T12:00:10.000+00:00"
    assert np.nanmax(report.places[0].bin_peaks) == 31
    assert report.places[0].untrusted_s == 0
    assert "in the 10 s from 2027-01-01 13:00:10 CET" in ParsedReportPage(report, ZoneInfo("Europe/Paris")).text


def test_lower_bound_is_labelled_and_excluded_from_mean(tmp_path):
    report = report_on_rows(
        tmp_path,
        [
            make_count_row(0),
            make_count_row(10, 40, status="incomplete", coverage=0.4),
            make_count_row(20),
            make_count_row(30),
        ],
    )
    assert parse_summary(report)["peak_is_lower_bound"] is True
    assert parse_summary(report)["places"]["hall"]["mean"] == 5
    assert parse_summary(report)["untrusted_s"] == 6
    assert "at least 40" in ParsedReportPage(report).text


def test_downtime_and_stale_rows_are_coverage_gaps(tmp_path):
    rows = [
        make_count_row(time_s, **STALE_VALUES if 100 <= time_s < 130 else {})
        for time_s in (*range(0, 200, 10), *range(500, 600, 10))
    ]
    [hall] = report_on_rows(tmp_path, rows, since_s=-120).places
    assert get_relative_gaps(hall) == [(-120, 0, 120), (100, 130, 30), (200, 500, 300)]
    assert hall.untrusted_s == 450
    assert np.isnan(hall.compute_bin_means()[0]).sum() == 450 / 2


def test_restart_within_long_interval_is_coverage_gap(tmp_path):
    times = [(0, 600), (600, 1200), (1200, 1800), (1800, 1900), (2500, 2500), (3100, 3100), (3700, 3700)]
    [hall] = report_on_rows(tmp_path, [make_count_row(start_s, run_s=run_s) for start_s, run_s in times]).places
    assert get_relative_gaps(hall) == [(1900, 2500, 600)]


def test_interval_change_and_duplicate_rows_cause_no_gap(tmp_path):
    times_s = [*range(0, 100, 10), *range(100, 700, 60)]
    [hall] = report_on_rows(tmp_path, [make_count_row(time_s, run_s=0) for time_s in times_s * 2]).places
    assert (hall.span.length_s, hall.untrusted_s) == (700, 0)


def test_peak_excludes_rows_outside_time_range(tmp_path):
    report = report_on_rows(
        tmp_path, [make_count_row(time_s, 50 if time_s in (20, 60) else 5) for time_s in range(0, 100, 10)], (), 25, 60
    )
    assert (parse_summary(report)["peak"], parse_summary(report)["untrusted_s"]) == (5, 0)
    with pytest.raises(UserError, match=r"no rows between --from and --to; choose a range within 2027-01-01T00:00:00"):
        build_history_report(tmp_path / "history.db", START_UNIX_S + 500)


@given(st.lists(st.tuples(st.sampled_from([10, 10, 10, 11, 90]), st.none() | st.integers(0, 9)), min_size=1), st.data())
def test_report_is_independent_of_batch_size(tmp_path_factory, steps, data):
    times_s = np.cumsum([step_s for step_s, _ in steps]).tolist()
    rows = [
        make_count_row(time_s, **STALE_VALUES) if count is None else make_count_row(time_s, count)
        for time_s, (_, count) in zip(times_s, steps, strict=True)
    ]
    path = write_history(tmp_path_factory.mktemp("history") / "history.db", rows)
    unbatched = build_history_report(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_columns, "BATCH_ROW_COUNT", data.draw(st.integers(1, 9)))
        batched = build_history_report(path)
    assert parse_summary(batched) == parse_summary(unbatched)
    assert parse_summary(unbatched)["peak"] == max((count for _, count in steps if count is not None), default=None)
    assert get_relative_gaps(batched.places[0]) == get_relative_gaps(unbatched.places[0])
    assert batched.places[0].gap_count == unbatched.places[0].gap_count


def test_alarm_intervals_overlapping_time_range_are_listed(tmp_path):
    states = {5: "raised", 8: "cleared", 10: "raised", 25: "unknown", 30: "cleared", 50: "raised", 90: "cleared"}
    events = [*(make_event_row(*entry) for entry in states.items()), make_event_row(40, "cleared", alarm="old")]
    report = report_on_rows(tmp_path, [make_count_row(time_s) for time_s in range(0, 100, 10)], events, 20, 70)
    assert parse_summary(report)["alarms"] == {"full": 2, "old": 1}
    text = ParsedReportPage(report).text
    assert "Raised 2 times, for 30 s of this span" in text
    assert "2027-01-01 00:00:50 not by the end 20 s" in text
    assert "before the history begins 2027-01-01 00:00:40" in text


def test_format_1_history_is_read_without_migration(tmp_path):
    released_path = REPOSITORY_ROOT / "tests/released/stored/history.db"
    report = build_history_report(path := shutil.copyfile(released_path, tmp_path / "history.db"))
    assert (parse_summary(report)["peak"], parse_summary(report)["alarms"]) == (5.187, {"Busy": 1})
    assert parse_summary(report)["untrusted_s"] == 0
    assert "first format" in ParsedReportPage(report).text
    assert path.read_bytes() == released_path.read_bytes()


def test_history_written_by_site_gives_peak_and_untrusted_time(tmp_path):
    video = write_count_video(tmp_path / "hall.avi", [3] * 9 + [12] + [3] * 4 + [None] * 4 + [3] * 6)
    outputs = {"history": {"path": "history.db", "interval_s": 2}}
    cameras = {"hall": {"source": video, "started": "2027-01-01"}}
    RunningSite(write_site(tmp_path, cameras=cameras, outputs=outputs)).run_to_completion()
    summary = parse_summary(build_history_report(tmp_path / "history.db"))
    assert (summary["peak"], summary["peak_time"], summary["untrusted_s"]) == (12, "2027-01-01T00:00:04.000+00:00", 2)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.01, "under 0.1 s"), (59.96, "1 min"), (90, "1 min 30 s"), (3599.8, "1 h"), (86400 * 365 + 7200, "365 d 2 h")],
)
def test_format_duration_uses_two_largest_units(seconds, expected):
    assert format_duration(seconds) == expected


@given(st.floats(-1, 9), st.sampled_from([None, "UTC", "America/St_Johns"]))
def test_axis_ticks_are_limited_and_within_span(exponent, time_zone):
    span = TimeSpan(START_UNIX_S + 1234.5, START_UNIX_S + 1234.5 + 10**exponent)
    ticks = TimeFormatter(time_zone and ZoneInfo(time_zone)).compute_ticks(span)
    assert (2 if span.length_s > 3 else 0) <= len(ticks) <= 9
    assert all(span.start_s <= time_s <= span.end_s for time_s, _ in ticks)


def test_unevaluated_alarm_time_is_reported(tmp_path):
    events = [make_event_row(10, "unknown"), make_event_row(30, "known"), make_event_row(90, "unknown")]
    report = report_on_rows(tmp_path, [make_count_row(time_s) for time_s in range(0, 100, 10)], events, since_s=20)
    assert "Not raised. It could not be evaluated for 20 s." in ParsedReportPage(report).text
    assert "evaluated for 20 s. None" not in ParsedReportPage(report).text


def test_time_between_two_short_runs_is_coverage_gap(tmp_path):
    [hall] = report_on_rows(tmp_path, [make_count_row(0, run_s=4), make_count_row(3000, run_s=10)]).places
    assert get_relative_gaps(hall) == [(4, 3000, 2996)]
    assert hall.span.length_s == 3006


def test_span_and_raised_time_end_at_last_row(tmp_path):
    rows = [make_count_row(time_s, duration_s=10) for time_s in range(0, 420, 10)]
    report = report_on_rows(tmp_path, rows, [make_event_row(120, "raised")], until_s=420 + 7200)
    assert (report.span.length_s, report.places[0].untrusted_s) == (420, 0)
    assert "Raised once, for 5 min of this span" in ParsedReportPage(report).text
    assert "The history ends 2 h before" in ParsedReportPage(report).text


@pytest.mark.parametrize(
    ("code", "uncertainty", "text"),
    [("too_dark", "may_be_low", "at least 9"), ("cross_check_lower", "may_be_high", "at most 9")],
)
def test_flagged_count_is_stored_with_its_direction_of_error(tmp_path, code, uncertainty, text):
    writer = HistoryWriter(path := tmp_path / "history.db", HistoryConfig(path=path))
    writer.enqueue_record(SiteStateDriver().submit_count("hall", 9, 0, [QualityFlag(code, "flagged")]))
    writer.request_stop()
    writer.write_pending()
    [row] = read_exported_rows(path)
    assert (row["status"], row["coverage"], row["uncertainty"]) == ("incomplete", "0.0", uncertainty)
    report = build_history_report(path)
    assert parse_summary(report)["peak_uncertainty"] == uncertainty
    assert text in ParsedReportPage(report).text


def test_acknowledgement_and_settings_changes_explain_alarm(tmp_path):
    def make_change_row(time_s, setting, alarm=None):
        change = {"setting": setting, "old_value": "12", "new_value": "9999", "origin": "API (192.0.2.7)"}
        return make_event_row(time_s, "changed", kind="audit", alarm=alarm, place=None, measure=None, **change)

    events = [
        make_change_row(10, "cameras.hall.max_fps"),
        make_change_row(900, "cameras.hall.area_m2"),
        make_event_row(1000, "raised", limit=12),
        make_event_row(1090, "acknowledged", origin="page (192.0.2.5)"),
        make_change_row(1100, "outputs.mqtt.port"),
        make_change_row(1200, "alarms.full.above", "full"),
        make_event_row(1210, "cleared"),
        make_change_row(1300, "alarms.silent.above", "silent"),
    ]
    report = report_on_rows(tmp_path, [make_count_row(0, duration_s=3600)], events)
    summary, text = parse_summary(report), ParsedReportPage(report).text
    assert (summary["alarms"], summary["acknowledged"]) == ({"full": 1, "silent": 0}, {"full": 1, "silent": 0})
    assert "after a change of settings 3 min 30 s 30.0 people (limit 12) after 1 min 30 s page (192.0.2.5)" in text
    assert "alarms.full.above was changed from 12 to 9999 API (192.0.2.7)" in text
    assert all(setting in text for setting in ("cameras.hall.area_m2", "alarms.silent.above"))
    assert not any(setting in text for setting in ("cameras.hall.max_fps", "outputs.mqtt.port"))


def test_end_of_active_hours_ends_raised_and_unknown_intervals(tmp_path):
    states = {10: "unknown", 20: "inactive", 40: "raised", 70: "inactive"}
    events = [make_event_row(*entry) for entry in states.items()]
    text = ParsedReportPage(report_on_rows(tmp_path, [make_count_row(0, duration_s=100)], events)).text
    assert "Raised once, for 30 s of this span. It could not be evaluated for 10 s." in text
    assert "when its active hours ended" in text


def test_only_longest_of_many_gaps_are_listed(tmp_path):
    rows = [make_count_row(100 * index, duration_s=99 - index) for index in range(20)]
    [hall] = report_on_rows(tmp_path, rows).places
    assert (hall.gap_count, [gap.untrusted_s for gap in hall.gaps]) == (19, list(range(12, 20)))

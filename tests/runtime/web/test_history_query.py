"""Tests of the time series, events and alarm log that combine the history with the in-memory buffer."""

from datetime import timezone
from types import SimpleNamespace

import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.config.outputs import HistoryConfig
from runtime.counting.predictor import Result
from runtime.flow.meter import FlowUpdate
from runtime.outputs.history_writer import HistoryWriter
from runtime.pipeline.observation import Observation, Timestamp
from runtime.state.records import format_iso_time
from runtime.web.history_query import HistoryQuery
from runtime.web.recent_buffer import RecentBuffer
from tests.runtime.report.support import START_UNIX_S, make_event_row, write_history
from tests.runtime.storage.support import append_rows, expire_rows, make_camera_row
from tests.support.sites import SiteStateDriver

START_S = 1_800_000_000


class RecordedSite:
    """Feeds one record a second to a history and a buffer. One person crosses `hall/door` in each counted frame."""

    def __init__(self, directory):
        self.directory = directory
        self.settings = HistoryConfig(path="history.db")
        self.writer = HistoryWriter(directory / "history.db", self.settings)
        self.time_s = 0
        self._driver = SiteStateDriver(
            cameras={"hall": {"source": "0", "lines": {"door": {"points": [[0.5, 0], [0.5, 1]]}}}},
            alarms={"full": {"watch": "hall", "above": 10, "hold_s": 0}},
        )
        self.clear_buffer()

    def clear_buffer(self):
        self._buffer = RecentBuffer(SimpleNamespace(snapshot=self._driver.state.create_snapshot()))

    def submit_counts(self, counts):
        """Submit each of `counts`, of which None reports a stale camera."""
        for count in counts:
            timestamp = Timestamp(self.time_s, START_S + self.time_s)
            observation = Observation("hall", timestamp, reason="no frames")
            if count is not None:
                result, flow = Result(count, np.ones((1, 1)), (1, 1)), FlowUpdate({"door": (1, 0)}, duration_s=1)
                observation = Observation("hall", timestamp, result=result, flow=flow)
            record = self._driver.state.process_observation(observation)
            self._buffer.add_record(record)
            self.writer.enqueue_record(record)
            for event in record.events:
                self.writer.enqueue_event(event)
            self.time_s += 1

    def create_query(self):
        return HistoryQuery(self._buffer, self.directory, self.settings)


@pytest.fixture
def recorded_site(tmp_path):
    return RecordedSite(tmp_path)


@pytest.mark.parametrize("range_s", [600, 3600, 30 * 86400])
def test_line_points_count_each_crossing_once_across_history_and_buffer(recorded_site, range_s):
    recorded_site.submit_counts([3] * 25)
    recorded_site.clear_buffer()
    recorded_site.submit_counts([3] * 20)
    recorded_site.writer.write_pending()
    points = recorded_site.create_query().get_time_series("hall/door", START_S, START_S + range_s)["points"]
    assert sum(point["in"] for point in points) == 45
    assert {(point["mean"], point["out"], point["uncertainty"]) for point in points} == {(None, 0, "none")}


@pytest.mark.parametrize("place", ["hall", "hall/door"])
@pytest.mark.parametrize("is_buffered", [True, False])
def test_outage_has_no_points_and_marks_the_point_that_it_touches(recorded_site, place, is_buffered):
    recorded_site.submit_counts([3] * 15 + [None] * 25 + [3] * 21)
    recorded_site.writer.write_pending()
    if not is_buffered:
        recorded_site.clear_buffer()
    points = recorded_site.create_query().get_time_series(place, START_S, START_S + 600)["points"]
    before, after = (
        [point for point in points if (point["time"] < format_iso_time(START_S + 20)) == is_early]
        for is_early in (True, False)
    )
    assert [point["uncertainty"] for point in before[-2:]] == ["none", "may_be_low"]
    assert before[-1]["duration_s"] <= 10
    assert after[0]["time"] == format_iso_time(START_S + 40)


def test_each_alarm_has_its_own_peak_and_limit_also_after_a_restart(recorded_site):
    def read_entries():
        entries = recorded_site.create_query().get_alarm_log(0, START_S + 600, 10)
        return [(entry["peak"], entry["peak_time"], entry["peak_uncertainty"], entry["limit"]) for entry in entries]

    recorded_site.submit_counts([3, 12, 14, 13] + [3] * 30 + [20, 25, 40, 22] + [3] * 20)
    recorded_site.writer.write_pending()
    expected = [(40, format_iso_time(START_S + 36), "none", 10), (14, format_iso_time(START_S + 2), "none", 10)]
    assert read_entries() == expected
    recorded_site.clear_buffer()
    assert read_entries() == expected


def test_unwritten_and_unreadable_history_are_answered_from_memory(recorded_site):
    def read_states(query):
        return [event["state"] for event in query.get_events(0, START_S + 600, 10)]

    recorded_site.submit_counts([12] * 12)
    recorded_site.writer.write_pending()
    recorded_site.submit_counts([3] * 4)
    query = recorded_site.create_query()
    assert read_states(query) == ["cleared", "raised"]
    assert query.error_message is None
    (recorded_site.directory / "history.db").write_bytes(b"x" * 4096)
    query = recorded_site.create_query()
    assert read_states(query) == ["cleared", "raised"]
    time_series = query.get_time_series("hall", START_S - 60, START_S + 540)
    assert len(time_series["points"]) == 8
    assert "is corrupt" in time_series["history_error"]


def test_alarm_log_of_past_range_is_not_hidden_by_later_events(tmp_path):
    events = [make_event_row(time_s, "cleared" if time_s % 20 else "raised") for time_s in range(0, 400, 10)]
    path = write_history(tmp_path / "history.db", [], events)
    query = HistoryQuery(RecentBuffer(None), tmp_path, HistoryConfig(path=path))
    [entry] = query.get_alarm_log(START_UNIX_S, START_UNIX_S + 5, limit=2)
    assert (entry["raised"], entry["ended"]) == (format_iso_time(START_UNIX_S), format_iso_time(START_UNIX_S + 10))


@pytest.mark.parametrize("until_s", [15, 100])
def test_alarm_log_has_acknowledgements_and_ignores_audit_events(tmp_path, until_s):
    events = [
        make_event_row(0, "raised"),
        make_event_row(5, "inactive"),
        make_event_row(10, "raised"),
        make_event_row(20, "acknowledged", origin="page (192.0.2.5)"),
        make_event_row(30, "removed", kind="audit", setting="alarms.full.active"),
        make_event_row(40, "cleared"),
    ]
    query = HistoryQuery(RecentBuffer(None), tmp_path, HistoryConfig(path=write_history(tmp_path / "a.db", [], events)))
    entries = query.get_alarm_log(START_UNIX_S, START_UNIX_S + until_s, limit=10)
    assert [(entry["ended_as"], entry["acknowledged"], entry["acknowledged_by"]) for entry in entries] == [
        ("cleared", format_iso_time(START_UNIX_S + 20), "page (192.0.2.5)"),
        ("inactive", None, None),
    ]
    [audit_event] = query.get_events(0, START_UNIX_S + 100, 10, kinds=["audit"])
    assert audit_event["setting"] == "alarms.full.active"


@pytest.mark.parametrize(("range_s", "duration_s"), [(86400, 900), (30 * 86400, 3 * 3600)])
def test_time_series_outlives_the_count_rows(tmp_path, range_s, duration_s):
    rows = [make_camera_row(START_S + time_s, 4, 300) for time_s in range(0, 4 * 3600, 300)]
    expire_rows(path := append_rows(tmp_path / "history.db", rows))
    query = HistoryQuery(RecentBuffer(None), tmp_path, HistoryConfig(path=path))
    points = query.get_time_series("hall", START_S, START_S + range_s)["points"]
    assert {(point["duration_s"], point["mean"], point["peak"], point["complete"]) for point in points} == {
        (duration_s, 4, 5, True)
    }
    assert points[-1]["time"] == format_iso_time(START_S + 4 * 3600 - duration_s)


def test_periods_need_a_history_and_a_known_place(recorded_site):
    arguments = (START_S, START_S + 3600, "hour", timezone.utc)
    with pytest.raises(UserError, match="this site has no history"):
        HistoryQuery(RecentBuffer(None), recorded_site.directory, None).get_periods("hall", *arguments)
    recorded_site.submit_counts([3] * 11)
    recorded_site.writer.write_pending()
    query = recorded_site.create_query()
    assert query.get_footfall("hall/door", *arguments)["total"]["in"] == 10
    with pytest.raises(UserError, match="no place called 'gate'"):
        query.get_periods("gate", *arguments)
    [period] = query.get_periods("gate", *arguments, site_places=["gate"])["periods"]
    assert (period["in"], period["coverage"]) == (None, 0)


@pytest.mark.parametrize("peak_s", [120, 5400, 10920])
@pytest.mark.parametrize("has_ended", [True, False])
def test_peak_of_long_alarm_is_found_at_its_ends_and_in_between(tmp_path, peak_s, has_ended):
    means = {0: 90, peak_s: 50}
    rows = [make_camera_row(START_UNIX_S + time_s, means.get(time_s, 20), 60) for time_s in range(0, 11040, 60)]
    events = [make_event_row(100, "raised"), make_event_row(11000, "cleared")][: 1 + has_ended]
    settings = HistoryConfig(path=append_rows(tmp_path / "history.db", rows, events))
    [entry] = HistoryQuery(RecentBuffer(None), tmp_path, settings).get_alarm_log(0, START_UNIX_S + 200, 10)
    assert (entry["peak"], entry["peak_time"]) == (51, format_iso_time(START_UNIX_S + peak_s))

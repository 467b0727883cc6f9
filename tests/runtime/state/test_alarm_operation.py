"""Tests of what an operator reads and does: messages, acknowledgement, active hours and setting a count."""

import pytest

from runtime.common.errors import UserError
from runtime.common.quality_flags import QualityFlag, Uncertainty
from runtime.config.flow import FLOW_MEASURES
from runtime.config.site import AlarmConfig
from runtime.site.alarm_state_file import parse_saved_state
from runtime.state.alarms import AlarmStatus
from runtime.state.messages import describe_alarm
from runtime.state.site_state import SiteState
from tests.runtime.state.support import DoorSiteDriver

PAGE_ORIGIN = "page (192.0.2.5)"
FULL_ALARM = {"watch": "hall", "above": 20, "hold_s": 0}


def create_raised_site(**alarm_settings):
    """Return a site whose alarm `full` was raised by 25 people at 13:00:01 in Paris."""
    driver = DoorSiteDriver()
    driver.update_settings(time_zone="Europe/Paris", alarms={"full": FULL_ALARM | alarm_settings})
    driver.advance(exit=(25, 0))
    assert driver.get_alarm().is_raised
    return driver


def list_alarm_states(driver):
    return [event.state for event in driver.events if event.kind == "alarm"]


def test_alarm_message_has_site_place_value_limit_and_local_time():
    driver = create_raised_site()
    driver.advance(exit=(0, 15))
    assert [event.message for event in driver.events] == [
        "board: alarm full is raised. hall has 25 people (limit 20). Sun 31 Jan 2027 13:00:01 CET.",
        "board: alarm full has cleared. hall has 10 people (limit 20). Sun 31 Jan 2027 13:00:02 CET.",
    ]


def test_message_names_the_cause_of_a_lower_bound_and_of_an_outage():
    driver = DoorSiteDriver(cameras=["entrance"])
    driver.submit_crossings("entrance", (25, 0), (QualityFlag("too_dark", "the frame is too dark"),))
    driver.advance(4, entrance=None)
    raised, down, unknown = (event.message for event in driver.events)
    assert "hall has at least 25 people (limit 20). Cause: the frame is too dark. " in raised
    assert down.startswith("board: camera entrance has no complete count: no frames. ")
    assert "hall has no current value (limit 20). Cause: entrance is stale. The alarm is still raised. " in unknown


@pytest.mark.parametrize(
    ("measure", "value", "uncertainty", "expected_text"),
    [
        ("count", 1234.4, Uncertainty.MAY_BE_HIGH, "hall has at most 1,234 people (limit 12)"),
        ("count", 12.04, Uncertainty.NONE, "hall has 12.04 people (limit 12)"),
        ("count", 15, Uncertainty.UNKNOWN, "hall has possibly 15 people (limit 12)"),
        ("rise", -0.2, Uncertainty.NONE, "the count of hall is changing by 0 people/min (limit 12)"),
        ("speed_m_s", 0.25, Uncertainty.NONE, "the speed at hall is 0.250 m/s (limit 12)"),
    ],
)
def test_value_is_qualified_and_never_rounded_across_its_limit(measure, value, uncertainty, expected_text):
    rule = AlarmConfig(watch="hall", measure=measure, above=12)
    assert describe_alarm(AlarmStatus(rule, value=value, uncertainty=uncertainty)) == expected_text


def test_every_measure_has_a_description_in_which_names_stay_text():
    for measure in ("count", "density", "rise", *(key for key, flow in FLOW_MEASURES.items() if flow.can_alarm)):
        text = describe_alarm(AlarmStatus(AlarmConfig(watch="{0}%s", measure=measure, above=2), value=3))
        assert "{0}%s" in text
        assert "3" in text


def test_acknowledgement_survives_a_rename_and_a_restart_and_ends_with_the_alarm():
    driver = create_raised_site()
    raised_unix_s = driver.events[0].unix_s
    for _ in range(2):
        driver.state.acknowledge_alarm("full", PAGE_ORIGIN)
    assert driver.events[-1].origin == PAGE_ORIGIN
    assert driver.state.create_snapshot().copy_as_expired().alarms["full"].is_acknowledged
    driver.values["alarms"] = {"crowded": FULL_ALARM}
    driver.restart()
    alarm = driver.get_alarm("crowded")
    assert (alarm.episode.raised_unix_s, alarm.episode.acknowledged_by) == (raised_unix_s, PAGE_ORIGIN)

    driver.advance()
    driver.advance(exit=(0, 25))
    driver.advance(exit=(25, 0))
    assert list_alarm_states(driver) == ["raised", "acknowledged", "cleared", "raised"]
    assert not driver.get_alarm("crowded").is_acknowledged


def test_alarm_that_an_earlier_release_raised_can_be_acknowledged():
    driver = DoorSiteDriver()
    driver.state = SiteState(driver.state.site, parse_saved_state(b'{"raised": ["full"]}'), driver.events.append)
    driver.state.acknowledge_alarm("full", PAGE_ORIGIN)
    assert driver.get_alarm().is_acknowledged
    assert driver.get_alarm().episode.raised_unix_s is None


@pytest.mark.parametrize(("name", "expected_message"), [("full", "is not raised"), ("other", "there is no alarm")])
def test_only_a_raised_alarm_can_be_acknowledged(name, expected_message):
    driver = DoorSiteDriver()
    with pytest.raises(UserError, match=expected_message):
        driver.state.acknowledge_alarm(name, PAGE_ORIGIN)
    assert not driver.events


def test_raised_alarm_becomes_inactive_without_clearing_and_is_raised_anew_in_the_next_window():
    driver = create_raised_site(active="13:00-13:01, 13:02-13:03")
    driver.state.acknowledge_alarm("full", PAGE_ORIGIN)
    driver.advance(70)
    alarm = driver.get_alarm()
    assert (alarm.is_raised, alarm.is_active, alarm.is_evaluated, alarm.is_judged) == (False, False, False, True)
    assert "its active hours have ended. hall has 25 people (limit 20). " in driver.events[-1].message
    assert driver.state.create_snapshot().persisted_state.raised == ()
    driver.advance(50)
    assert list_alarm_states(driver) == ["raised", "acknowledged", "inactive", "raised"]
    assert not driver.get_alarm().is_acknowledged


def test_outage_outside_the_active_hours_is_no_alarm_fault():
    driver = create_raised_site(active="13:00-13:01, 13:02-13:03")
    driver.advance(115, entrance=None, exit=None)
    assert list_alarm_states(driver) == ["raised", "unknown", "inactive"]
    assert driver.get_alarm().is_judged
    driver.advance(20, entrance=None, exit=None)
    assert list_alarm_states(driver)[3:] == ["unknown"]


def test_window_that_ends_while_the_site_is_stopped_ends_the_alarm_at_the_next_start():
    driver = create_raised_site(active="Sun 13:00-14:00")
    driver.restart(downtime_s=7200)
    driver.advance()
    assert list_alarm_states(driver) == ["raised", "inactive"]


def test_hold_time_starts_with_the_window():
    driver = DoorSiteDriver()
    driver.update_settings(alarms={"full": FULL_ALARM | {"hold_s": 5, "active": "12:01-12:02"}})
    driver.advance(entrance=(25, 0))
    driver.advance(63)
    assert not driver.events
    driver.advance()
    assert list_alarm_states(driver) == ["raised"]


def test_site_time_zone_moves_the_next_reset_without_causing_one():
    driver = DoorSiteDriver(time_zone=None, reset_at="13:02")
    driver.update_settings(time_zone="UTC")
    driver.advance(entrance=(5, 0))
    driver.restart(downtime_s=300)
    driver.advance()
    driver.update_settings(time_zone="Europe/Paris")  # There, 13:02 was three minutes ago.
    assert driver.advance(70)["count"] == 5
    driver.restart(downtime_s=86400 - 300)
    assert driver.advance()["count"] == 5
    occupancy = driver.advance(60)
    assert (occupancy["count"], occupancy["since"]) == (0, "2027-02-01T12:02:00.000+00:00")


def test_setting_the_count_clears_an_alarm_that_missed_time_holds_and_is_audited():
    driver = DoorSiteDriver(reset_at="never")
    driver.advance(entrance=(25, 0))
    driver.advance(60, entrance=None)
    assert driver.advance(exit=(0, 22))["uncertainty"] != "none"
    assert driver.get_alarm().is_raised
    revision = driver.state.create_snapshot().totals_revision
    driver.state.set_occupancy_count("hall", 7, PAGE_ORIGIN)
    event, snapshot = driver.events[-1], driver.state.create_snapshot()
    assert (event.kind, event.state, event.old_value, event.new_value) == ("audit", "count set", "3", "7")
    assert (snapshot.readings["hall"].count, snapshot.totals_revision) == (7, revision + 1)

    occupancy = driver.advance(entrance=(1, 0))
    assert (occupancy["count"], occupancy["uncertainty"], occupancy["doubts"]) == (8, "none", [])
    assert not driver.get_alarm().is_raised
    driver.restart()
    assert driver.advance()["count"] == 8


@pytest.mark.parametrize(
    ("place", "count"), [("hall", -1), ("hall", 1.5), ("hall", True), ("hall", 10**8), ("exit", 1)]
)
def test_invalid_count_changes_nothing(place, count):
    driver = create_raised_site()
    with pytest.raises(UserError):
        driver.state.set_occupancy_count(place, count, PAGE_ORIGIN)
    assert driver.advance()["count"] == 25

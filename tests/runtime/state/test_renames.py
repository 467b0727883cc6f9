"""Tests that alarms and totals follow a renamed entry."""

import pytest

from runtime.config.editing import RenameKey
from runtime.state.renames import extract_renames
from tests.runtime.state.support import DoorSiteDriver

ALARM_RULE = {"watch": "hall", "above": 20, "hold_s": 0}


@pytest.fixture
def driver():
    driver = DoorSiteDriver()
    driver.advance(entrance=(30, 0), exit=(0, 2))
    return driver


@pytest.mark.parametrize("is_stopped", [False, True])
def test_renamed_alarm_stays_raised(driver, is_stopped):
    if is_stopped:
        driver.values["alarms"] = {"crowded": ALARM_RULE}
        driver.restart()
    else:
        driver.update_settings(alarms={"crowded": ALARM_RULE})
    driver.advance()
    assert driver.get_alarm("crowded").is_raised
    assert [event.state for event in driver.events] == ["raised"]
    assert [renames.alarms for renames in driver.state.pending_renames] == [{"full": "crowded"}]


def test_replacement_by_a_different_alarm_is_no_rename(driver):
    driver.update_settings(alarms={"very full": ALARM_RULE | {"above": 500}})
    assert not driver.get_alarm("very full").is_raised
    assert [event.state for event in driver.events] == ["raised", "removed"]


def test_editor_can_swap_cameras_and_rename_an_alarm_that_it_also_changes(driver):
    changes = {
        ("cameras", RenameKey("entrance")): "exit",
        ("cameras", RenameKey("exit")): "entrance",
        ("alarms", RenameKey("full")): "crowded",
    }
    site = driver.state.site
    new_site = site.model_copy(update={"alarms": {"crowded": site.alarms["full"].model_copy(update={"above": 25})}})
    driver.state.apply_settings(new_site, extract_renames(site, changes))
    driver.advance()
    readings = driver.state.create_snapshot().readings
    assert (readings["exit/door"].flow["in"], readings["entrance/door"].flow["out"]) == (30, 2)
    assert [event.state for event in driver.events] == ["raised"]

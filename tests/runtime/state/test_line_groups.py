"""Tests of groups that sum lines."""

import json
import random

import pytest

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.pipeline.observation import Observation, Timestamp
from tests.runtime.state.support import DOOR_CAMERAS, NOON_UNIX_S, DoorSiteDriver

TWO_DOORS = ["entrance/door", "exit/door"]


def create_group_site(**values):
    driver = DoorSiteDriver(cameras=DOOR_CAMERAS, above=10**6)
    driver.update_settings(groups={"doors": TWO_DOORS}, **values)
    return driver


def get_group(driver, name="doors"):
    return driver.state.create_snapshot().readings[name]


def test_record_has_the_summed_totals_and_rates_of_the_members():
    driver = create_group_site()
    driver.advance(20, entrance=(2, 0), exit=(1, 1), side=(5, 5))
    group = json.loads(driver.submit_crossings("exit", (1, 1)).json_line)["groups"]["doors"]
    expected = {"in": 61, "out": 21, "in_per_min": 180, "out_per_min": 60, "complete": True, "uncertainty": "none"}
    assert (expected | {"count": None}).items() <= group.items()
    assert not driver.submit_crossings("side", (1, 0)).groups


def test_doors_that_start_together_add_no_uncertainty_to_the_history():
    driver = create_group_site()
    records = [driver.submit_crossings(camera, (1, 0)) for camera in ("entrance", "exit")]
    assert [record.groups[0].increment for record in records] == [(1, 0, 0, Uncertainty.NONE)] * 2


def test_uncounted_door_makes_the_group_a_lower_bound_that_can_raise_but_not_clear_an_alarm():
    driver = create_group_site(alarms={"rush": {"watch": "doors", "measure": "in_per_min", "above": 90, "hold_s": 0}})
    driver.advance(12, entrance=(1, 0))
    assert not driver.get_alarm("rush").is_raised
    driver.advance(30, entrance=(3, 0), exit=None)
    assert driver.get_alarm("rush").is_raised
    assert driver.get_alarm("rush").is_lower_bound
    driver.advance(70, exit=None)
    group = get_group(driver)
    assert (group.status, group.uncertainty, group.increment.uncertainty) == (
        "incomplete",
        *[Uncertainty.MAY_BE_LOW] * 2,
    )
    assert driver.get_alarm("rush").is_raised
    driver.advance(2)
    assert not driver.get_alarm("rush").is_raised
    group = get_group(driver)
    assert (group.status, group.uncertainty, group.increment.uncertainty) == ("ok", Uncertainty.MAY_BE_LOW, 0)
    assert group.flow["missed_s"] == pytest.approx(101)


def test_door_that_starts_late_is_missed_time_and_a_complete_group_has_no_partial_rate():
    driver = create_group_site()
    driver.advance(12, entrance=(1, 0), exit=None)
    assert get_group(driver).flow["in_per_min"] == 60
    driver.advance(3)
    group = get_group(driver)
    assert (group.status, group.flow["missed_s"], group.has_complete_totals) == ("ok", 12, False)
    assert "in_per_min" not in group.flow


def test_doors_that_are_down_together_miss_their_time_once():
    driver = create_group_site()
    driver.advance(entrance=(4, 0))
    driver.advance(30, entrance=None, exit=None)
    assert (get_group(driver).status, get_group(driver).flow["in"]) == ("stale", 4)
    driver.advance()
    assert get_group(driver).flow["missed_s"] == pytest.approx(31)


def test_renamed_group_retains_its_totals():
    driver = create_group_site()
    driver.advance(entrance=(4, 0))
    driver.update_settings(groups={"gates": TWO_DOORS})
    driver.advance(exit=(1, 0))
    assert get_group(driver, "gates").flow["in"] == 5


def test_recording_discards_restored_totals_and_rejects_a_new_count():
    driver = create_group_site()
    driver.advance(entrance=(4, 0))
    driver.restart()
    driver.state.process_observation(Observation("exit", Timestamp(0, NOON_UNIX_S, position_s=0), reason="no frames"))
    assert not get_group(driver).flow
    assert not driver.state.create_snapshot().persisted_state.totals
    with pytest.raises(UserError, match="'hall' is counted from recordings"):
        driver.state.set_occupancy_count("hall", 3, "program")


@pytest.mark.parametrize("seed", range(5))
def test_totals_equal_the_members_crossings_through_outages_restarts_and_edits(seed):
    generator, driver = random.Random(seed), create_group_site()
    members, expected_count, increment_sum = TWO_DOORS, 0, 0
    for _ in range(120):
        action = generator.random()
        if action < 0.05:
            driver.restart(downtime_s=generator.choice([0, 100]))
        elif action < 0.1:
            members = [f"{camera}/door" for camera in generator.sample(DOOR_CAMERAS, generator.randint(1, 3))]
            driver.update_settings(groups={"doors": members})
        elif action < 0.15:
            driver.state.reset_camera(generator.choice(DOOR_CAMERAS))
        driver.clock_s += 1
        camera, count = generator.choice(DOOR_CAMERAS), generator.choice([None, 0, 1, 3])
        record = driver.submit_crossings(camera, None if count is None else (count, 0))
        assert bool(record.groups) == (f"{camera}/door" in members)
        for group in record.groups:
            expected_count += count or 0
            increment_sum += group.increment.inward
            assert group.flow.get("in", 0) == increment_sum == expected_count
    assert expected_count


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"groups": {"doors": ["exit", "entrance/door"]}}, "groups.doors: 'entrance/door' is a line and 'exit' is not"),
        ({"groups": {"doors": ["exit/door", "exit/door"]}}, "groups.doors: 'exit/door' is listed twice"),
        ({"groups": {"doors": ["exit/dor"]}}, "did you mean 'exit/door'"),
        ({"alarms": {"full": {"watch": "doors", "above": 1}}}, "'doors' has no measure 'count'; set measure to in_per"),
    ],
)
def test_invalid_group_is_rejected(values, expected_message):
    with pytest.raises(UserError, match=expected_message):
        create_group_site().update_settings(**values)

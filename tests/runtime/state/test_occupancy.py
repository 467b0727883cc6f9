"""Tests of the totals of lines and occupancies through outages, restarts, renames and clock jumps."""

import random

import pytest

from runtime.common.errors import UserError
from runtime.common.quality_flags import Uncertainty
from runtime.counting.quality import TOO_DARK
from runtime.flow.meter import FRAME_RATE_TOO_LOW
from runtime.site.settings import load_site
from tests.runtime.state.support import DOOR_CAMERAS, DOOR_LINE, DoorSiteDriver
from tests.support.sites import write_site

YEAR_S = 365 * 86400
SECONDS_TO_RESET = 16 * 3600


def select_fields(fields, *keys):
    return tuple(fields[key] for key in keys)


def create_site_with_one_way_doors(**settings):
    """Return a site with 10 people inside, whose doors have each had crossings in only one direction."""
    driver = DoorSiteDriver(**settings)
    assert driver.advance(10, entrance=(2, 0), exit=(0, 1))["uncertainty"] == "none"
    return driver


def advance_to_reset(driver, seconds_after=0):
    """Move the wall clock to one second before the next 04:00, and run until `seconds_after` that time."""
    driver.wall_offset_s = SECONDS_TO_RESET - 2 - driver.clock_s
    return driver.advance(2 + seconds_after)


def test_empty_reset_time_is_refused_and_names_never(tmp_path):
    cameras = {"a": {"source": "0", "lines": {"door": DOOR_LINE}}}
    path = write_site(tmp_path, cameras=cameras, occupancy={"hall": {"lines": ["a/door"], "reset_at": None}})
    with pytest.raises(UserError, match=r"occupancy\.hall\.reset_at: it has no value; .* or never"):
        load_site(path)


@pytest.mark.parametrize(("reset_at", "expected_count"), [("never", 8), ("04:00", 5)])
def test_count_starts_at_initial_count_and_resets_unless_never(reset_at, expected_count):
    driver = DoorSiteDriver(reset_at=reset_at, initial_count=5)
    assert select_fields(driver.advance(3, entrance=(1, 0)), "count", "doubts") == (8, [])
    assert select_fields(advance_to_reset(driver), "count", "uncertainty") == (expected_count, "none")


def test_changed_initial_count_restarts_the_count():
    driver = DoorSiteDriver(reset_at="never")
    driver.advance(5, entrance=(1, 0), exit=None)
    driver.advance(2)
    driver.occupancy_settings["initial_count"] = 40
    driver.update_settings(**driver.build_door_settings())
    assert select_fields(driver.advance(), "count", "complete", "uncertainty") == (40, True, "none")


def test_count_without_initial_count_may_be_low_but_can_clear_an_alarm():
    driver = DoorSiteDriver(initial_count=None)
    assert driver.advance(entrance=(30, 0))["uncertainty"] == "may_be_low"
    driver.advance(exit=(0, 25))
    assert [event.state for event in driver.events] == ["raised", "cleared"]


def test_door_that_was_down_since_the_first_start_leaves_the_count_incomplete():
    driver = DoorSiteDriver()
    driver.advance(30, entrance=(1, 0), exit=None)
    hall = driver.advance(3)
    assert select_fields(hall, "status", "complete", "doubt_codes") == ("ok", False, ["door_not_counted"])
    assert select_fields(hall, "uncertainty", "missed_s") == ("unknown", pytest.approx(30, abs=1))


@pytest.mark.parametrize("is_redrawn", [False, True])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_door_that_is_renamed_while_down_leaves_the_count_incomplete(is_redrawn, is_stopped, monkeypatch):
    driver = create_site_with_one_way_doors()
    driver.line_names["exit"] = "gate"
    if is_redrawn:
        monkeypatch.setitem(DOOR_LINE, "points", [[0.4, 0], [0.4, 1]])
    if is_stopped:
        driver.restart(downtime_s=20)
    else:
        driver.update_settings(**driver.build_door_settings())
        driver.advance(20, exit=None)
    assert select_fields(driver.advance(3), "count", "complete") == (10, False)
    assert driver.state.create_snapshot().readings["exit/gate"].flow["out"] == (0 if is_redrawn else 10)


def test_missed_exits_raise_the_alarm_as_an_upper_bound_which_can_clear_it():
    driver = create_site_with_one_way_doors()
    assert driver.advance(12, entrance=(1, 0), exit=None)["uncertainty"] == "may_be_high"
    [raised] = [event for event in driver.events if event.state == "raised"]
    assert (raised.uncertainty, driver.get_alarm().is_lower_bound) == ("may_be_high", False)
    driver.advance(10, exit=(0, 1))
    assert not driver.get_alarm().is_raised


def test_missed_entries_keep_the_alarm_raised_until_they_cannot_matter():
    driver = create_site_with_one_way_doors(above=100)
    driver.advance(50, entrance=(2, 0))
    driver.advance(9, entrance=None)
    assert select_fields(driver.advance(25, exit=(0, 1)), "count", "uncertainty") == (85, "may_be_low")
    assert (driver.get_alarm().is_raised, driver.get_alarm().is_lower_bound) == (True, True)
    driver.advance(16, exit=(0, 1))  # At most 20 people entered in the 10 s that were missed.
    assert not driver.get_alarm().is_raised


def test_dark_exit_makes_the_count_an_upper_bound_until_the_reset():
    driver = create_site_with_one_way_doors()
    driver.submit_crossings("exit", (0, 0), quality_flags=(TOO_DARK,))
    assert driver.advance(5)["uncertainty"] == "may_be_high"
    assert advance_to_reset(driver)["uncertainty"] == "none"


@pytest.mark.parametrize("jump_s", [YEAR_S, -YEAR_S])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_clock_jump_loses_nobody_and_the_next_reset_happens(jump_s, is_restarted):
    driver = create_site_with_one_way_doors()
    driver.wall_offset_s = jump_s
    hall = driver.advance(2, entrance=(1, 0))
    assert hall["count"] == 12 or hall["uncertainty"] == "may_be_low"
    driver.wall_offset_s = 0
    if is_restarted:
        driver.restart()
    assert driver.advance()["count"] == 12
    assert advance_to_reset(driver)["count"] == 0


def test_count_that_started_in_the_future_resets_at_the_next_reset_time():
    driver = DoorSiteDriver()
    driver.wall_offset_s = YEAR_S
    driver.advance(3, entrance=(1, 0))
    driver.wall_offset_s = 0
    assert driver.advance()["count"] == 3
    assert advance_to_reset(driver)["count"] == 0


def test_line_that_counts_nothing_is_reported_until_it_recovers():
    driver = DoorSiteDriver(cameras=["side"])
    for _ in range(12):
        driver.clock_s += 1
        driver.submit_crossings("side", (0, 0), quality_flag=FRAME_RATE_TOO_LOW)
    assert driver.state.create_snapshot().get_line_errors() == {"side/door": FRAME_RATE_TOO_LOW.message}
    driver.advance(4)
    assert driver.state.create_snapshot().get_line_errors() == {}
    assert [(event.state, event.place, event.reason) for event in driver.events if event.kind == "line"] == [
        ("down", "side/door", FRAME_RATE_TOO_LOW.message),
        ("up", "side/door", None),
    ]


def assert_consistent(value, true_value, uncertainty):
    assert value >= true_value or Uncertainty.MAY_BE_LOW in uncertainty
    assert value <= true_value or Uncertainty.MAY_BE_HIGH in uncertainty


@pytest.mark.parametrize("seed", range(12))
def test_every_number_is_right_or_has_the_right_direction_of_error(seed):
    rng = random.Random(seed)
    driver = DoorSiteDriver(cameras=DOOR_CAMERAS[: 2 + seed % 2])
    true_count = 0
    true_totals, published_totals, increment_sums = (dict.fromkeys(driver.line_names, 0) for _ in range(3))
    down_until_s = dict.fromkeys(driver.line_names, 0)

    def move_people(camera):
        nonlocal true_count
        inward = 0 if camera == "exit" else rng.randrange(3)
        outward = 0 if camera == "entrance" else min(true_count, rng.randrange(2))
        true_count += inward - outward
        true_totals[camera] += inward + outward
        return inward, outward

    driver.advance()
    for step in range(150):
        driver.clock_s += 1
        fault = rng.choice(["kill", "rename", "jump", "down", "down"]) if rng.random() < 0.04 else None
        driver.wall_offset_s = rng.choice([YEAR_S, -YEAR_S]) if fault == "jump" else 0
        target = rng.choice(list(driver.line_names))
        if fault == "down":
            down_until_s[target] = driver.clock_s + rng.randrange(2, 15)
        elif fault == "rename":
            driver.line_names[target] = f"door {step}"
            driver.update_settings(**driver.build_door_settings())
        elif fault == "kill":
            driver.restart(downtime_s=5)
            for camera in driver.line_names:
                move_people(camera)
        for camera, line_name in driver.line_names.items():
            crossings = move_people(camera)
            record = driver.submit_crossings(camera, None if driver.clock_s < down_until_s[camera] else crossings)
            line, [hall] = record.lines[line_name], record.occupancy
            total = line.flow["in"] + line.flow["out"]
            increment_sums[camera] += line.increment.inward + line.increment.outward
            assert published_totals[camera] <= total == increment_sums[camera]
            published_totals[camera] = total
            assert_consistent(total, true_totals[camera], line.uncertainty)
            if hall.count is not None:
                assert_consistent(hall.count, true_count, hall.uncertainty)

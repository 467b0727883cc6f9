"""Tests of alarm evaluation and of group readings."""

import json
import time

import numpy as np
import pytest

from runtime.common.quality_flags import QualityFlag
from runtime.counting import quality
from tests.support.cameras import render_block_scene, write_video
from tests.support.sites import LEFT_ZONE, RunningSite, SiteStateDriver, write_site

TOP_HALF = {"polygon": [[0, 0], [1, 0], [1, 0.5], [0, 0.5]]}


def create_single_camera_site(**rule):
    """Return a site with one camera, and an alarm on it whose settings `rule` overrides."""
    return SiteStateDriver(alarms={"full": {"watch": "hall", "above": 100} | rule})


def collect_transitions(driver, counts, start_s=0, camera="hall"):
    """Submit one of `counts` per second, None meaning stale, and return (second, state) of each alarm transition."""
    transitions = []
    for second, count in enumerate(counts, start_s):
        record = driver.submit_count(camera, count, second)
        transitions += [(second, event.state) for event in record.events if event.state in ("raised", "cleared")]
    return transitions


def create_group_site(**rule):
    """Return a site with a group of a zone and a camera, and an alarm on it whose settings `rule` overrides."""
    cameras = {"east": {"source": "0", "zones": {"edge": LEFT_ZONE}}, "west": {"source": "0"}}
    alarms = {"full": {"watch": "platform", "above": 100, "hold_s": 0} | rule}
    return SiteStateDriver(cameras=cameras, groups={"platform": ["east/edge", "west"]}, alarms=alarms)


@pytest.mark.parametrize("rule", [{}, {"hold_s": 0}])
def test_hysteresis_prevents_flapping_near_threshold(rule):
    noisy_counts = 101 + np.random.default_rng(0).uniform(-6, 6, 600)
    assert [
        state for _, state in collect_transitions(create_single_camera_site(**rule), [*noisy_counts, *[50] * 10])
    ] == ["raised", "cleared"]


def test_raising_and_clearing_wait_for_hold_time():
    counts = [150] * 3 + [0] + [150] * 5 + [70] * 3 + [85] + [70] * 5
    assert collect_transitions(create_single_camera_site(hold_s=3, clear_below=80), counts) == [
        (7, "raised"),
        (16, "cleared"),
    ]


def test_stale_camera_does_not_clear_alarm_or_advance_hold_timer():
    counts = [150] * 3 + [0] + [None] * 60 + [0] * 3
    assert collect_transitions(create_single_camera_site(hold_s=2), counts) == [(2, "raised"), (66, "cleared")]


def test_density_alarm_uses_count_per_area():
    alarms = {"crush": {"watch": "hall", "measure": "density", "above": 4, "hold_s": 0}}
    driver = SiteStateDriver(cameras={"hall": {"source": "0", "area_m2": 10}}, alarms=alarms)
    assert collect_transitions(driver, [39, 41, 37, 35]) == [(1, "raised"), (3, "cleared")]


def test_rise_alarm_uses_people_per_minute_and_ignores_initial_count():
    counts = [500] * 20 + [500 + 2 * second for second in range(20)] + [540] * 20
    assert collect_transitions(create_single_camera_site(measure="rise", above=90, window_s=10, hold_s=0), counts) == [
        (28, "raised"),
        (44, "cleared"),
    ]


def test_group_sums_members_and_is_incomplete_while_one_is_stale():
    driver = create_group_site()

    def get_group_fields(record):
        values = json.loads(record.json_line)["groups"]["platform"]
        return values["count"], values["complete"]

    assert get_group_fields(driver.submit_count("east", 40, 0)) == (20, False)
    assert get_group_fields(driver.submit_count("west", 30, 0)) == (50, True)
    assert get_group_fields(driver.submit_count("east", None, 0)) == (30, False)
    assert get_group_fields(driver.submit_count("west", None, 0)) == (None, False)


def test_incomplete_group_raises_alarm_but_does_not_clear_it():
    driver = create_group_site()
    assert collect_transitions(driver, [150, 10, 10], camera="west") == [(0, "raised")]
    assert collect_transitions(driver, [10], 3, "east") == [(3, "cleared")]


def test_camera_recovery_does_not_raise_rise_alarm():
    driver = create_group_site(measure="rise", above=10, window_s=3)
    for second in range(30):
        assert not collect_transitions(driver, [50], second, "west") + collect_transitions(
            driver, [None if 5 < second < 20 else 400], second, "east"
        )


@pytest.mark.parametrize("jump_s", [-1e9, 1e9])
def test_wall_clock_jump_does_not_affect_hold_timer(monkeypatch, jump_s):
    driver = create_single_camera_site(hold_s=5)
    assert not collect_transitions(driver, [150] * 2)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + jump_s)
    assert collect_transitions(driver, [150] * 5, 2) == [(5, "raised")]


def test_intermittent_camera_raises_alarm():
    assert collect_transitions(create_single_camera_site(hold_s=5), ([150] * 4 + [None] * 3) * 4)[0] == (7, "raised")
    assert collect_transitions(create_single_camera_site(hold_s=5), [150, None, None, None] * 4)[0] == (8, "raised")


def test_single_outage_does_not_complete_hold_time():
    assert collect_transitions(create_single_camera_site(hold_s=5), [150, *[None] * 600, 150, 50]) == []


def test_intermittent_group_member_does_not_prevent_alarm():
    driver = create_group_site(hold_s=5)
    for second in range(12):
        driver.submit_count("west", 60, second)
        driver.submit_count("east", 120 if second % 4 < 2 else None, second)
    assert driver.state.create_snapshot().alarms["full"].is_raised


def test_delayed_group_member_does_not_advance_hold_timer():
    driver = create_group_site(hold_s=5)
    driver.submit_count("west", 150, 100, lag_s=15)
    assert not driver.submit_count("east", 0, 100).alarms


def test_outage_emits_unknown_and_known_events():
    driver = create_single_camera_site(hold_s=0)
    collect_transitions(driver, [150, *[None] * 9, *[150] * 9])
    assert [(event.kind, event.state, event.reason) for event in driver.events] == [
        ("alarm", "raised", None),
        ("camera", "down", "dark"),
        ("alarm", "unknown", "hall is stale"),
        ("camera", "up", None),
        ("alarm", "known", None),
    ]


def test_brief_outage_and_slow_start_emit_no_events():
    driver = create_single_camera_site()
    collect_transitions(driver, [None] * 6 + [5, 5, None, 5, 5, None, None, 5])
    assert driver.events == []


def test_lower_bound_is_evaluated_only_above_threshold():
    driver = create_group_site()
    for count, is_evaluated in ((20, False), (120, True)):
        driver.submit_count("west", count, 0)
        alarm = driver.state.create_snapshot().alarms["full"]
        assert (alarm.value, alarm.is_lower_bound, alarm.is_evaluated) == (count, True, is_evaluated)


def test_down_alarm_follows_camera_status():
    driver = SiteStateDriver(alarms={"blind": {"watch": "hall", "measure": "down", "hold_s": 3}})
    assert collect_transitions(driver, [5, None, 5, *[None] * 5, *[5] * 5]) == [(6, "raised"), (11, "cleared")]


@pytest.mark.parametrize(
    ("flags", "expected_alarms"),
    [
        ([quality.TOO_DARK], ["full"]),
        ([quality.HEADS_TOO_SMALL], ["full"]),
        ([QualityFlag("not_upright", "any message")], ["full"]),
        ([QualityFlag("aspect_squeezed", quality.TOO_DARK.message)], []),
        (quality.check_model_agreement(10, 50), ["full"]),
        (quality.check_model_agreement(10, 1), []),
    ],
)
def test_undercount_flag_prevents_clearing_and_keeps_status_ok(flags, expected_alarms):
    driver = create_group_site()
    driver.submit_count("east", 0, 0)
    driver.submit_count("west", 150, 0)
    last_record = [driver.submit_count("west", 10, second, flags) for second in range(1, 9)][-1]
    assert (last_record.status, last_record.alarms) == ("ok", expected_alarms)
    assert driver.submit_count("west", 10, 9).alarms == []
    expected_states = ["raised", "unknown", "cleared"] if expected_alarms else ["raised", "cleared"]
    assert [event.state for event in driver.events] == expected_states


def test_quality_flags_propagate_to_zones_groups_and_events():
    driver = create_group_site()
    record = driver.submit_count(
        "east",
        400,
        0,
        quality_flags=[QualityFlag("too_dark", "it is too dark"), QualityFlag("too_dark", "duplicate code")],
    )
    assert {reading.doubts for reading in record.readings} == {("it is too dark",)}
    fields = json.loads(record.json_line)
    assert fields["doubts"] == fields["events"][0]["doubts"] == ["it is too dark"]
    assert fields["doubt_codes"] == fields["events"][0]["doubt_codes"] == ["too_dark"]


@pytest.mark.parametrize(
    ("east", "members"),
    [
        ({"zones": {"edge": {"polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}}}, ["east/edge"]),
        ({"zones": {"edge": LEFT_ZONE}}, ["east/edge"]),
        ({"zones": {"edge": LEFT_ZONE}, "ignore": {"poster": TOP_HALF}}, ["east"]),
    ],
    ids=["zone changed", "mask removed", "group members changed"],
)
def test_changed_place_resets_smoothing_and_alarm(east, members):
    driver = SiteStateDriver(
        smoothing_s=2,
        cameras={"east": {"source": "0", "zones": {"edge": LEFT_ZONE}, "ignore": {"poster": TOP_HALF}}},
        groups={"platform": ["east/edge"]},
        alarms={"fast": {"watch": "platform", "measure": "rise", "above": 10, "window_s": 5, "hold_s": 0}},
    )
    before = [driver.submit_count("east", 400, second) for second in range(10)][-1].groups[0]
    driver.update_settings(cameras={"east": {"source": "0"} | east}, groups={"platform": members})
    after, *_ = [driver.submit_count("east", 400, second).groups[0] for second in range(10, 30)]
    assert driver.events == [] and after.smoothed == after.count > before.count


def test_changed_alarm_stays_raised_and_deleted_alarm_emits_removed():
    driver = create_single_camera_site(hold_s=0)
    driver.submit_count("hall", 150, 0)
    driver.update_settings(alarms={"full": {"watch": "hall", "above": 120}})
    assert driver.submit_count("hall", None, 1).alarms == ["full"]
    driver.update_settings(alarms={})
    assert [event.state for event in driver.events] == ["raised", "removed"]


def test_recording_alarm_uses_video_time(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(9, seed) for seed in range(8)], fps=1)
    alarms = {"full": {"watch": "a", "above": 5, "hold_s": 4.5}}
    path = write_site(tmp_path, cameras={"a": {"source": "clip.avi"}}, alarms=alarms)
    for _ in range(2):
        assert [record["frame"] for record in RunningSite(path).run_to_completion() if record["events"]] == [5]

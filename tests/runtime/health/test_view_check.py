"""Tests of the view checker, on the demo clip with simulated camera faults."""

import itertools
import json

import cv2
import numpy as np
import pytest

from benchmarks import view_faults
from benchmarks.view_faults import (
    BENIGN_CHANGES,
    BLINDING_FAULTS,
    NIGHT_CHANGES,
    VIEW_CHANGES,
    add_noise,
    occlude_frame,
    paste_pedestrians,
    warp_frame,
)
from runtime.common.errors import UserError
from runtime.health.view_check import ViewChecker
from runtime.health.view_descriptor import ViewDescriptor
from runtime.sources import read_frames


@pytest.fixture(scope="module")
def street_frames():
    """Return the frames of the demo clip at 2 fps."""
    frames = itertools.islice(read_frames("demo"), 0, None, 5)
    return [cv2.resize(frame, (320, 240), interpolation=cv2.INTER_AREA) for frame in frames]


class ViewCheckerDriver:
    """Passes frames to a `ViewChecker` at intervals of `step_s`, starting with `frames`, which must be trusted."""

    def __init__(self, frames=(), step_s=0.5, **options):
        self.checker, self.times_s = ViewChecker(**options), itertools.count(0, step_s)
        assert all(result.is_trusted for result in self.check_frames(frames))

    def check_frames(self, frames, transform=lambda frame, index: frame):
        return [
            self.checker.check_frame(transform(frame, index), next(self.times_s)) for index, frame in enumerate(frames)
        ]

    def trusts_all_frames(self, frames, transform=lambda frame, index: frame):
        return all([result.is_trusted for result in self.check_frames(frames, transform)])  # noqa: C419


@pytest.mark.parametrize("step_s", [0.04, 0.5, 10])
@pytest.mark.parametrize("fault", BLINDING_FAULTS)
def test_blinding_fault_is_obscured_until_it_clears(street_frames, fault, step_s):
    driver = ViewCheckerDriver(street_frames, step_s)
    results = driver.check_frames(street_frames[:6], BLINDING_FAULTS[fault])
    assert not any(result.is_trusted for result in results)
    if step_s < 10 or "snow" not in fault:
        assert all("; " in result.obscured_reason for result in results[1:])
    assert driver.trusts_all_frames(street_frames[:3])


@pytest.mark.parametrize("kind", ["camera", "recording", "pictures"])
@pytest.mark.parametrize("fault", BLINDING_FAULTS)
def test_blinding_fault_from_first_frame_is_never_trusted_or_learned(street_frames, fault, kind):
    driver = ViewCheckerDriver(kind=kind)
    results = driver.check_frames(street_frames, BLINDING_FAULTS[fault])
    assert not any(result.is_trusted for result in results)
    assert results[-1].obscured_reason or kind == "pictures"
    assert driver.checker.export_state() is None
    assert driver.trusts_all_frames(street_frames)


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("80% covered", "most of the reference view is hidden"),
        ("50% covered", "part of the reference view is hidden"),
        ("out of focus", "blurred"),
        ("turned by 10%", "turned by 10%"),
        ("turned by 30%", "turned by 30%"),
        ("rolled by 15 degrees", "not recognised"),
        ("zoomed 1.5 times", "not recognised"),
    ],
)
def test_changed_view_is_reported_across_restart_until_accepted(street_frames, fault, expected_text):
    previous_driver = ViewCheckerDriver(street_frames, step_s=30)
    results = previous_driver.check_frames(street_frames * 7, VIEW_CHANGES[fault])
    driver = ViewCheckerDriver(saved_state=previous_driver.checker.export_state())
    for result in results + driver.check_frames(street_frames[:4], VIEW_CHANGES[fault]):
        assert expected_text in (result.obscured_reason or result.quality_flags[0].message)
        assert result.can_accept_view and bool(result.obscured_reason) == (fault == "80% covered")
    driver.checker.accept_view()
    assert driver.trusts_all_frames(street_frames, VIEW_CHANGES[fault])
    assert driver.checker.needs_saving
    assert ViewCheckerDriver(saved_state=driver.checker.export_state()).trusts_all_frames(
        street_frames[:4], VIEW_CHANGES[fault]
    )


def test_blank_view_cannot_be_accepted(street_frames):
    driver = ViewCheckerDriver(street_frames)
    driver.checker.accept_view()
    assert all(result.obscured_reason for result in driver.check_frames(street_frames[:4], BLINDING_FAULTS["black"]))
    assert not driver.trusts_all_frames(street_frames[:4], VIEW_CHANGES["50% covered"])
    assert driver.trusts_all_frames(street_frames)


@pytest.mark.parametrize("transform", BENIGN_CHANGES)
def test_lighting_and_weather_changes_are_trusted_in_either_order(street_frames, transform):
    assert ViewCheckerDriver(street_frames).trusts_all_frames(street_frames, BENIGN_CHANGES[transform])
    driver = ViewCheckerDriver()
    assert driver.trusts_all_frames(street_frames, BENIGN_CHANGES[transform])
    assert driver.trusts_all_frames(street_frames)


def test_gradual_occlusion_and_gradual_shift_are_not_learned(street_frames):
    frames = street_frames * 10
    occlusion_results = ViewCheckerDriver(street_frames, step_s=30).check_frames(
        frames, lambda frame, index: occlude_frame(frame, index / 240)
    )
    assert not any(result.is_trusted for result in occlusion_results[110:]) and occlusion_results[-1].obscured_reason
    shift_results = ViewCheckerDriver(street_frames, step_s=30).check_frames(
        frames, lambda frame, index: warp_frame(frame, down=index / 2000)
    )
    assert all("turned" in result.quality_flags[0].message for result in shift_results[110:])


def test_gradually_growing_static_crowd_is_trusted(street_frames):
    driver = ViewCheckerDriver(street_frames, step_s=5)
    assert driver.trusts_all_frames(
        street_frames * 4,
        lambda frame, index: add_noise(paste_pedestrians(frame, street_frames[0], min(index, 50) * 16), 2, index),
    )
    assert driver.trusts_all_frames(street_frames[:3])


def test_sudden_full_frame_crowd_is_flagged_but_not_obscured(street_frames):
    driver = ViewCheckerDriver(street_frames)
    results = driver.check_frames(
        street_frames, lambda frame, index: paste_pedestrians(frame, street_frames[0], 1000, seed=index // 10)
    )
    assert all(not result.obscured_reason and "crowd" in result.quality_flags[0].message for result in results)
    assert driver.trusts_all_frames(street_frames[:3])


def test_departure_of_initial_static_crowd_is_not_obscured(street_frames):
    driver = ViewCheckerDriver(step_s=5)
    assert driver.trusts_all_frames(street_frames, lambda frame, index: paste_pedestrians(frame, street_frames[0], 800))
    departure_results = driver.check_frames(
        street_frames * 4, lambda frame, index: paste_pedestrians(frame, street_frames[0], max(0, 800 - 12 * index))
    )
    assert not any(result.obscured_reason for result in departure_results)
    assert departure_results[-1].is_trusted


@pytest.mark.parametrize("kind", ["camera", "recording"])
def test_handheld_camera_is_trusted_and_occlusion_is_still_detected(street_frames, kind):
    driver = ViewCheckerDriver(kind=kind)
    assert driver.trusts_all_frames(
        street_frames,
        lambda frame, index: warp_frame(frame, 0.02 * index, 0.02 * np.sin(index), degrees=3 * np.cos(index)),
    )
    assert driver.checker.export_state() is None
    assert all(result.obscured_reason for result in driver.check_frames(street_frames[:3], BLINDING_FAULTS["smear"]))


def test_unrelated_images_are_trusted_after_similar_images(street_frames):
    unrelated_images = [
        street_frames[0][::-1],
        paste_pedestrians(street_frames[0], street_frames[0], 1000),
        street_frames[0][:90, 100:].copy(),
        street_frames[0][:, ::-1],
    ]
    assert ViewCheckerDriver(street_frames, kind="pictures").trusts_all_frames(unrelated_images)


def test_recording_does_not_offer_view_acceptance(street_frames):
    [result] = ViewCheckerDriver(street_frames, kind="recording").check_frames(
        street_frames[:1], VIEW_CHANGES["turned by 10%"]
    )
    assert not result.can_accept_view and "accept" not in result.quality_flags[0].message


def test_occlusion_inside_ignored_polygon_is_trusted(street_frames):
    driver = ViewCheckerDriver(street_frames, ignored_polygons=[[(0, 0), (0.5, 0), (0.5, 1), (0, 1)]])
    assert driver.trusts_all_frames(street_frames, VIEW_CHANGES["50% covered"])


def test_frame_size_change_is_trusted(street_frames):
    sizes_wh = [(768, 576), (200, 150), (1920, 1080), (320, 240)]
    assert ViewCheckerDriver(street_frames).trusts_all_frames(
        street_frames[:4], lambda frame, index: view_faults.draw_clock(cv2.resize(frame, sizes_wh[index]), index)
    )


def test_saved_state_is_small_and_exported_infrequently(street_frames):
    driver, saved_states = ViewCheckerDriver(step_s=10), []
    for frame in street_frames * 18:
        driver.check_frames([frame])
        if driver.checker.needs_saving:
            saved_states.append(driver.checker.export_state())
    assert 5 <= len(saved_states) <= 12
    assert len(saved_states[-1]) < 50_000


def test_corrupt_or_newer_saved_state_is_rejected(street_frames):
    state = ViewCheckerDriver(street_frames).checker.export_state()
    for text in (state[:999], "\0" * 9, "[]", json.dumps(json.loads(state) | {"first": "AAAA"})):
        with pytest.raises(UserError, match="corrupt"):
            ViewChecker(text)
    with pytest.raises(UserError, match="upgrade"):
        ViewChecker(json.dumps(json.loads(state) | {"version": 2}))


@pytest.fixture(scope="module")
def floor_frames():
    """Return a low-contrast crop of the demo clip at 2 fps. It shows plain pavement, and people in the first half."""
    crops = (frame[290:410, 540:740] for frame in itertools.islice(read_frames("demo"), 0, None, 5))
    return [cv2.resize(cv2.convertScaleAbs(crop, alpha=0.4, beta=64), (320, 192)) for crop in crops]


def test_plain_floor_is_trusted_once_people_have_crossed_it(floor_frames):
    driver = ViewCheckerDriver()
    assert not any(result.is_trusted for result in driver.check_frames(floor_frames[-4:] * 4))
    driver.check_frames(floor_frames[:10])
    assert driver.trusts_all_frames(floor_frames)
    restarted_driver = ViewCheckerDriver(floor_frames[-4:], saved_state=driver.checker.export_state())
    for fault in (BLINDING_FAULTS | VIEW_CHANGES).values():
        assert not any(result.is_trusted for result in restarted_driver.check_frames(floor_frames[-3:], fault))


def test_accepted_plain_floor_is_trusted(floor_frames):
    driver = ViewCheckerDriver()
    driver.checker.accept_view()
    assert driver.trusts_all_frames(floor_frames * 2)


@pytest.mark.parametrize("covered_fraction", [0.4, 0.6, 0.8])
def test_partly_covered_plain_floor_is_not_learned_from_people_beside_the_cover(floor_frames, covered_fraction):
    driver = ViewCheckerDriver()
    driver.check_frames(
        floor_frames * 2, lambda frame, index: add_noise(occlude_frame(frame, covered_fraction, 110), 2, index)
    )
    assert driver.checker.export_state() is None


def test_night_view_is_learned_and_both_views_survive_restart(street_frames):
    night_change = NIGHT_CHANGES["reversed contrast"]
    driver = ViewCheckerDriver(street_frames, step_s=2)
    driver.checker.export_state()
    assert not driver.check_frames(street_frames[:7], night_change)[0].is_trusted
    assert driver.checker.needs_saving
    for day_and_night_driver in (driver, ViewCheckerDriver(saved_state=driver.checker.export_state())):
        for _ in range(2):
            assert day_and_night_driver.trusts_all_frames(street_frames[7:10], night_change)
            assert day_and_night_driver.trusts_all_frames(street_frames[7:10])


def apply_patterned_cover(frame, _):
    frame = frame.copy()
    frame[:, :160] = frame[::-1, ::-1][:, :160]
    return frame


@pytest.mark.parametrize("fault", [*VIEW_CHANGES.values(), apply_patterned_cover], ids=[*VIEW_CHANGES, "patterned"])
def test_fault_that_coincides_with_nightfall_is_not_learned(street_frames, fault):
    driver = ViewCheckerDriver(street_frames[:5], step_s=5)
    night_frames = [NIGHT_CHANGES["reversed contrast"](frame, 0) for frame in street_frames[:12]]
    assert not any(result.is_trusted for result in driver.check_frames(night_frames, fault))


def test_accepted_night_view_with_no_common_edges_retains_day_view(street_frames):
    night_frames = [BENIGN_CHANGES["infrared"](frame[::-1], index) for index, frame in enumerate(street_frames[:8])]
    driver = ViewCheckerDriver(street_frames[:5], step_s=5)
    assert not any(result.is_trusted for result in driver.check_frames(night_frames))
    driver.checker.accept_view()
    assert driver.trusts_all_frames(night_frames + street_frames[:3] + night_frames)


@pytest.mark.parametrize("fault", ["turned by 10%", "zoomed 1.5 times"])
def test_accepting_moved_camera_discards_previous_views(street_frames, fault):
    driver = ViewCheckerDriver(street_frames[:5], step_s=5)
    driver.check_frames(street_frames[:3], VIEW_CHANGES[fault])
    driver.checker.accept_view()
    assert driver.trusts_all_frames(street_frames[:3], VIEW_CHANGES[fault])
    assert not any(result.is_trusted for result in driver.check_frames(street_frames[:8]))


def test_cover_by_day_does_not_match_night_view_that_is_dark_in_the_same_region(street_frames):
    def apply_half_lit_night(frame, index):
        return occlude_frame(BENIGN_CHANGES["infrared"](frame, index), 0.5)

    driver = ViewCheckerDriver(street_frames, step_s=5)
    driver.check_frames(street_frames[:3], apply_half_lit_night)
    driver.checker.accept_view()
    assert driver.trusts_all_frames(street_frames, apply_half_lit_night)
    assert driver.trusts_all_frames(street_frames[:3])
    assert not any(result.is_trusted for result in driver.check_frames(street_frames, VIEW_CHANGES["50% covered"]))


def test_shortcut_omits_most_full_checks_of_normal_video(street_frames, monkeypatch):
    driver = ViewCheckerDriver(street_frames)
    checked_frames = []
    from_frame = ViewDescriptor.from_frame
    monkeypatch.setattr(ViewDescriptor, "from_frame", lambda frame: checked_frames.append(frame) or from_frame(frame))
    frames = [cv2.resize(frame, (320, 240)) for frame in itertools.islice(read_frames("demo"), 20)]
    assert all(driver.checker.check_frame(frame, 100 + index / 10).is_trusted for index, frame in enumerate(frames))
    assert 4 <= len(checked_frames) <= 10


def test_shortcut_does_not_delay_any_fault(street_frames):
    state = ViewCheckerDriver(street_frames).checker.export_state()
    frame = street_frames[-1]
    for name, change in (VIEW_CHANGES | BLINDING_FAULTS).items():
        results = [
            ViewCheckerDriver([frame], step_s, saved_state=state).check_frames([frame], change) for step_s in (0.1, 1)
        ]
        assert results[0] == results[1], name

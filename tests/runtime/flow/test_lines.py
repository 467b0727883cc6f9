"""Tests of line crossing counts on synthetic scenes."""

from functools import cache

import cv2
import numpy as np
import pytest

from runtime.flow.crossings import CrossingCounter
from runtime.flow.frame_features import FrameFeatures, FrameMotion
from runtime.flow.meter import FRAME_RATE_TOO_LOW, MOTION_TOO_FAST, FlowMeter
from runtime.flow.points import compute_norm, find_pairs_within_radius, match_greedily
from runtime.flow.tracking import TrackMotion
from tests.support.synthetic_scenes import EXTENT_WH, DenseCrowdScene, render_density, render_pedestrians

VERTICAL_LINE = [(0.5, 0), (0.5, 1)]
OCCLUDED_XY = (np.nan, np.nan)


def measure_updates(render_scene, times_s, path=VERTICAL_LINE):
    meter = FlowMeter({"door": path})
    updates = [meter.process_frame(*render_scene(time_s), EXTENT_WH, time_s) for time_s in times_s]
    return [*updates, meter.reset_tracking()]


def sum_crossings(updates):
    return np.sum([update.crossings.get("door", (0, 0)) for update in updates], axis=0).round().tolist()


def count_crossings(render_scene, duration_s, path=VERTICAL_LINE, fps=7):
    return sum_crossings(measure_updates(render_scene, np.arange(0, duration_s, 1 / fps), path))


@pytest.mark.parametrize("fps", [2, 7, 25])
def test_pedestrians_are_counted_in_each_direction(fps):
    def render_scene(time_s):
        return render_pedestrians([(60 + 35 * time_s, 30), (20 + 40 * time_s, 70), (200 - 35 * time_s, 115)])

    assert count_crossings(render_scene, 4, fps=fps) == [2, 1]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (VERTICAL_LINE[::-1], [0, 1]),
        ([(0.3, 0), (0.7, 1)], [1, 0]),
        ([(0.5, 0), (0.5, 0.47)], [0, 0]),  # The line ends five pixels short of the head.
        ([(0.5, 0), (0.5, 0.53)], [1, 0]),
        ([(0.4, 0), (0.5, 0.5), (0.4, 1)], [1, 0]),  # The head passes through a vertex.
        ([(0.3, 0), (0.3, 0.8), (0.7, 0.8), (0.7, 0)], [1, 1]),
        ([(0.01, 0), (0.01, 1)], [1, 0]),
        ([(0.99, 0), (0.99, 1)], [1, 0]),
    ],
)
def test_crossings_depend_on_line_geometry(path, expected):
    assert count_crossings(lambda time_s: render_pedestrians([(-30 + 50 * time_s, 80)]), 6.5, path, fps=4) == expected


def test_person_occluded_at_line_is_counted_once():
    assert count_crossings(
        lambda time_s: render_pedestrians([OCCLUDED_XY if 1.6 < time_s < 2.5 else (50 + 40 * time_s, 80)]), 4
    ) == [1, 0]


def test_person_waiting_on_line_is_counted_once():
    def render_scene(time_s):
        return render_pedestrians(
            [(np.interp(time_s, [0, 2, 8, 10], [50, 128, 128, 210]) + 6 * np.sin(3 * time_s), 80)]
        )

    assert count_crossings(render_scene, 10, fps=4) == [1, 0]


def test_slow_pedestrian_is_counted():
    assert count_crossings(lambda time_s: render_pedestrians([(120 + 3 * time_s, 80)]), 11, fps=3) == [1, 0]


def test_pending_crossing_is_counted_when_tracking_resets():
    updates = measure_updates(lambda time_s: render_pedestrians([(55 + 40 * time_s, 80)]), np.arange(15) / 7)
    assert (sum_crossings(updates[:-1]), sum_crossings(updates)) == ([0, 0], [1, 0])


@pytest.mark.parametrize("fps", [2.5, 7])
def test_dense_crowd_is_counted_by_density_flux(fps):
    crowd = DenseCrowdScene()
    inward, outward = count_crossings(lambda time_s: crowd.render_shifted(round(time_s * 32)), 8.1, fps=fps)
    assert (inward, outward) == (pytest.approx(crowd.people, rel=0.06), 0)


def test_opposing_crowds_are_counted_separately():
    crowd = DenseCrowdScene()
    assert count_crossings(lambda time_s: crowd.render_counterflow(round(time_s * 32)), 8.1, fps=4) == pytest.approx(
        [150, 150], rel=0.15
    )


def test_swaying_on_line_produces_no_crossings():
    assert count_crossings(
        lambda time_s: render_pedestrians(
            [(128 + 10 * np.sin(2 * time_s + index), 20 + 40 * index) for index in range(3)]
        ),
        10,
    ) == [0, 0]


def test_camera_shake_produces_no_crossings_in_dense_crowd():
    crowd, rng = DenseCrowdScene(), np.random.default_rng(0)
    assert count_crossings(lambda time_s: crowd.render_shifted(*rng.integers(-4, 5, 2)), 8) == [0, 0]


def test_optical_flow_drift_does_not_confirm_crossing_of_stationary_track():
    counter, start_xy, end_xy = CrossingCounter(VERTICAL_LINE), np.array([[126.0, 80]]), np.array([[130.0, 80]])
    crossings = []
    for index in range(30):
        motion = TrackMotion(
            duration_s=0.2,
            size_wh=(256, 160),
            ids=np.array([0]),
            origin_xy=start_xy,
            start_xy=end_xy if index else start_xy,
            end_xy=end_xy,
            displacement=np.array([[2.0, 0]]),
            velocity=np.array([[10.0, 0]]),
            weights=np.ones(1),
            is_confirmed=np.ones(1, bool),
            is_observed=np.ones(1, bool),
            head_count=1,
            unmatched_head_count=0,
        )
        crossings.append(counter.count_crossings(motion))
    assert np.sum(crossings) == 0


@pytest.mark.parametrize("head_xy", [(12, 12), (128, 80), (236, 135)])
def test_optical_flow_recovers_shift_of_single_head_anywhere_in_frame(head_xy):
    crowd, shift_xy = DenseCrowdScene(), (9, -4)
    previous, current = (FrameFeatures(*crowd.render_shifted(*xy), EXTENT_WH, 8) for xy in ((0, 0), shift_xy))
    unknown_step = np.full((1, 2), np.nan)
    _, observed = FrameMotion(previous, current).estimate_displacements(
        np.array([head_xy], float), unknown_step, np.zeros((1, 1))
    )
    assert observed[0] == pytest.approx(shift_xy, abs=0.3)


def test_empty_scene_has_no_crossings_or_quality_flags():
    updates = measure_updates(lambda time_s: render_pedestrians([]), np.arange(10) / 5)
    assert sum_crossings(updates) == [0, 0]
    assert not any(update.quality_flag or update.is_incomplete for update in updates[:-1])


def test_frame_gap_marks_flow_incomplete_and_resets_tracking():
    updates = measure_updates(
        lambda time_s: render_pedestrians([(100 + 10 * time_s, 80)]), [0, 0.2, 0.4, 0.6, 5, 5.2, 5.4]
    )
    assert [update.is_incomplete for update in updates[:-1]] == [False] * 4 + [True, False, False]
    assert sum_crossings(updates) == [0, 0]


def test_low_frame_rate_is_flagged_until_rate_recovers():
    updates = measure_updates(
        lambda time_s: render_pedestrians([(40 * time_s % 256, 80)]), [*range(6), *np.arange(6, 12, 0.25)]
    )
    assert [update.quality_flag for update in updates[1:6]] == [FRAME_RATE_TOO_LOW] * 5
    first_valid_update = next(update for update in updates[1:] if not update.is_frame_rate_too_low)
    assert first_valid_update.is_incomplete
    assert (sum_crossings(updates[:6]), sum_crossings(updates), updates[-2].quality_flag) == ([0, 0], [1, 0], None)


def test_untrackable_motion_sets_quality_flag():
    rng = np.random.default_rng(0)
    update = measure_updates(
        lambda time_s: render_pedestrians(rng.uniform(10, 150, (3, 2)) * (1.6, 1)), np.arange(30) / 3
    )[-2]
    assert (update.quality_flag, update.is_incomplete) == (MOTION_TOO_FAST, True)


def test_tracking_continues_across_frame_size_and_resolution_changes():
    meter, updates = FlowMeter({"door": VERTICAL_LINE}), []
    for index in range(28):
        head, scale = np.array([50 + 6 * index, 80]), 1 if index < 12 else 1.5
        frame = cv2.resize(render_pedestrians([head])[0], None, fx=1 + index % 3, fy=1 + index % 3)
        density = render_density(head * scale, (int(256 * scale), int(160 * scale)))
        updates.append(meter.process_frame(frame, density, (32 * scale, 20 * scale), index / 7))
    assert sum_crossings(updates) == [1, 0]


@pytest.mark.parametrize("size_wh", [(1, 1), (9, 300), (300, 9), (2000, 20), (70, 70)])
def test_process_frame_accepts_any_frame_shape(size_wh):
    meter, (width, height) = FlowMeter({"door": VERTICAL_LINE}), size_wh
    frame, density = np.zeros((height, width, 3), np.uint8), np.full((-(-height // 8), -(-width // 8)), 0.7)
    updates = [meter.process_frame(frame, density, (width / 8, height / 8), index / 5) for index in range(3)]
    assert sum_crossings(updates) == [0, 0]


def test_find_pairs_within_radius_matches_brute_force():
    rng = np.random.default_rng(0)
    centres = rng.uniform(-50, 200, (80, 2))
    points = rng.uniform(0, 150, (90, 2))
    radii = rng.uniform(1, 40, 80)
    distances = compute_norm(centres[:, None] - points)
    pairs = np.nonzero(distances < radii[:, None])
    expected = sorted(zip(*pairs, distances[pairs], strict=True))
    assert sorted(zip(*find_pairs_within_radius(centres, radii, points), strict=True)) == expected


@pytest.mark.parametrize("pair_count", [0, 1, 30, 400])
def test_match_greedily_matches_sequential_selection(pair_count):
    rng = np.random.default_rng(pair_count)
    (left_ids, right_ids), costs = rng.integers(40, size=(2, pair_count)), rng.random(pair_count)
    expected = []
    for pair in np.argsort(costs):
        if left_ids[pair] not in left_ids[expected] and right_ids[pair] not in right_ids[expected]:
            expected.append(pair)
    assert match_greedily(left_ids, right_ids, costs).tolist() == sorted(expected)


@pytest.mark.parametrize("duration_s", [2.4, 5])
@pytest.mark.parametrize("fps", [3, 10])
def test_person_who_stops_behind_obstacle_before_line_is_not_counted(fps, duration_s):
    def render_scene(time_s):
        return render_pedestrians([(40 + 45 * time_s, 80) if time_s < 1.5 else OCCLUDED_XY])

    assert count_crossings(render_scene, duration_s, fps=fps) == [0, 0]


def repeat_frames(render_scene, distinct_fps, contrast=1.0):
    """Return `render_scene` held at `distinct_fps`, with new encoder noise and a new clock overlay in every frame."""
    rng = np.random.default_rng(0)

    def render_repeated(time_s):
        frame, density = render_scene(np.floor(time_s * distinct_fps + 1e-6) / distinct_fps)
        frame = (contrast * (frame + rng.normal(0, 3, frame.shape))).clip(0, 255).astype(np.uint8)
        frame[-6:, -40:] = rng.integers(255)
        return frame, density

    return render_repeated


@pytest.mark.parametrize("contrast", [1, 0.15])
@pytest.mark.parametrize("fps", [4, 10, 25])
def test_repeated_frames_do_not_change_crossings(fps, contrast):
    def render_scene(time_s):
        return render_pedestrians([(20 + 55 * time_s, 30), (-20 + 60 * time_s, 70), (240 - 55 * time_s, 110)])

    updates = measure_updates(repeat_frames(render_scene, 2.5, contrast), np.arange(0, 3.7, 1 / fps))
    assert sum_crossings(updates) == [2, 1]
    assert sum(update.duration_s > 0 for update in updates) <= 9
    assert not any(update.is_incomplete for update in updates[:-1])


def test_repeated_frames_of_dense_crowd_do_not_change_crossings():
    crowd = DenseCrowdScene()
    render_scene = cache(lambda time_s: crowd.render_shifted(round(time_s * 32)))
    expected = count_crossings(render_scene, 4.1, fps=2.5)
    assert count_crossings(repeat_frames(render_scene, 2.5), 4.1, fps=10) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("distinct_fps", [0.5, 1])
def test_low_frame_rate_is_flagged_despite_repeated_frames(distinct_fps):
    render_scene = repeat_frames(lambda time_s: render_pedestrians([(20 + 25 * time_s, 80)]), distinct_fps)
    updates = measure_updates(render_scene, np.arange(0, 8, 0.2))
    assert all(update.is_frame_rate_too_low for update in updates[-10:-1])


def test_frozen_frames_among_walking_people_mark_flow_incomplete():
    updates = measure_updates(
        lambda time_s: render_pedestrians([(40 + 40 * (1 if 1 < time_s < 3 else time_s), 80)]), np.arange(20) / 5
    )
    assert [index for index, update in enumerate(updates[:-1]) if update.is_incomplete] == [15]


def test_person_who_stands_still_and_then_walks_is_counted_without_flags():
    render_scene = repeat_frames(lambda time_s: render_pedestrians([(90 + 40 * max(0, time_s - 6), 80)]), 2)
    updates = measure_updates(render_scene, np.arange(0, 9, 0.5))
    assert sum_crossings(updates) == [1, 0]
    assert not any(update.is_incomplete for update in updates[:-1])
    assert sum(update.duration_s for update in updates) == pytest.approx(8.5)

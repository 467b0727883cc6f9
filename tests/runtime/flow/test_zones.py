"""Tests of zone speed, waiting time and crowd safety measures on synthetic scenes."""

import numpy as np
import pytest

from runtime.flow.ground import GroundPlane
from runtime.flow.meter import FlowMeter
from runtime.flow.zones import ZoneDefinition, ZoneFlow
from tests.support.synthetic_scenes import EXTENT_WH, DenseCrowdScene, render_density, render_pedestrians

FULL_FRAME = [(0, 0), (1, 0), (1, 1), (0, 1)]
FULL_FRAME_WEIGHTS = np.ones((20, 32))


def create_ground_plane(px_per_m):
    return GroundPlane(FULL_FRAME, np.multiply(FULL_FRAME, (256 / px_per_m, 160 / px_per_m)))


def measure_zone_flows(
    render_scene,
    duration_s,
    ground=None,
    fps=5,
    polygon=FULL_FRAME,
    zone_weights=FULL_FRAME_WEIGHTS,
    usual_direction_deg=None,
):
    meter = FlowMeter({}, {"zone": ZoneDefinition(polygon, ground, usual_direction_deg)})
    times_s = np.arange(0, duration_s, 1 / fps)
    return [
        meter.process_frame(*render_scene(time_s), EXTENT_WH, time_s, {"zone": zone_weights}).zones["zone"]
        for time_s in times_s
    ]


@pytest.mark.parametrize(("velocity", "expected_direction_deg"), [((30, 0), 90), ((0, 30), 180), ((-21.2, -21.2), 315)])
def test_speed_and_direction_match_pedestrian_velocity(velocity, expected_direction_deg):
    first_flow, *_, last_flow = measure_zone_flows(
        lambda time_s: render_pedestrians([np.add((120, 70), np.multiply(velocity, time_s))]),
        2,
        create_ground_plane(20),
    )
    assert first_flow.speed_m_s is None
    assert (last_flow.speed_m_s, last_flow.speed_widths_s) == pytest.approx((1.5, 30 / 256), rel=0.05)
    assert last_flow.direction_deg == pytest.approx(expected_direction_deg, abs=4)


def test_bidirectional_movement_has_speed_but_no_direction():
    last_flow = measure_zone_flows(
        lambda time_s: render_pedestrians([(50 + 30 * time_s, 40), (200 - 30 * time_s, 100)]), 2
    )[-1]
    assert last_flow == ZoneFlow(speed_widths_s=pytest.approx(30 / 256, rel=0.05))


def test_speed_accounts_for_perspective_and_zone_membership():
    ground = GroundPlane([(0, 1), (1, 1), (0.75, 0.25), (0.25, 0.25)], [(0, 0), (10, 0), (10, 20), (0, 20)])
    upper_half_weights = FULL_FRAME_WEIGHTS * (np.arange(20) < 10)[:, None]
    last_flow = measure_zone_flows(
        lambda time_s: render_pedestrians([(100 + 16 * time_s, 40), (30 + 50 * time_s, 120)]),
        2,
        ground,
        zone_weights=upper_half_weights,
    )[-1]
    assert last_flow.speed_m_s == pytest.approx(16 / 12.8, rel=0.07)


def test_empty_zone_has_no_speed_and_zero_wait_and_safety_measures():
    last_flow = measure_zone_flows(lambda time_s: render_pedestrians([]), 31, create_ground_plane(20), fps=2)[-1]
    assert last_flow == ZoneFlow(wait_s=0, peak_per_m2=0, jammed=0, pressure=0)


@pytest.mark.parametrize("polygon", [FULL_FRAME, FULL_FRAME[::-1]])
def test_wait_time_equals_transit_time(polygon):
    crowd = DenseCrowdScene()
    last_flow = measure_zone_flows(lambda time_s: crowd.render_shifted(round(32 * time_s)), 9, fps=3, polygon=polygon)[
        -1
    ]
    assert last_flow.wait_s == pytest.approx(8, 0.2)


def test_wait_time_grows_without_outflow():
    standing = render_pedestrians([(100, 80), (140, 80)])
    wait_times_s = [zone.wait_s for zone in measure_zone_flows(lambda time_s: standing, 41, fps=2)]
    assert (wait_times_s[20], wait_times_s[62], wait_times_s[80]) == (
        None,
        pytest.approx(62, 0.05),
        pytest.approx(80, 0.05),
    )


def test_peak_density_detects_local_crowding_at_boundary_at_low_frame_rate():
    head_xy = np.mgrid[5:60:10, 5:160:10].reshape(2, -1).T  # 4 people per square metre on a quarter of the floor.
    frame_and_density = render_pedestrians([])[0], render_density(head_xy)
    last_flow = measure_zone_flows(lambda time_s: frame_and_density, 10, create_ground_plane(20), fps=0.2)[-1]
    assert last_flow == ZoneFlow(peak_per_m2=pytest.approx(4, rel=0.1))


def test_jam_requires_high_density_and_low_speed():
    crowd = DenseCrowdScene()
    standing, walking = (
        measure_zone_flows(
            lambda time_s, speed_px_s=speed_px_s: crowd.render_shifted(round(speed_px_s * time_s)),
            2,
            create_ground_plane(25),
        )[-1]
        for speed_px_s in (0, 25)
    )
    sparse = measure_zone_flows(lambda time_s: crowd.render_shifted(0), 2, create_ground_plane(8))[-1]
    assert (standing.jammed, walking.jammed, sparse.jammed) == (pytest.approx(crowd.people, rel=0.1), 0, 0)


def test_pressure_equals_density_times_velocity_variance():
    crowd = DenseCrowdScene()  # 4.6 people per square metre.
    uniform = measure_zone_flows(lambda time_s: crowd.render_shifted(round(25 * time_s)), 2, create_ground_plane(25))[
        -1
    ]
    shearing = measure_zone_flows(
        lambda time_s: crowd.render_counterflow(round(25 * time_s)), 2, create_ground_plane(25)
    )[-1]
    assert uniform.pressure < 0.02
    assert shearing.pressure == pytest.approx(4.6 * 1**2, rel=0.4)


@pytest.mark.parametrize(("usual_direction_deg", "expected_count"), [(90, 1), (270, 2), (0, 0), (None, None)])
def test_counterflow_is_counted_against_configured_direction(usual_direction_deg, expected_count):
    def render_scene(time_s):
        return render_pedestrians([(40 + 30 * time_s, 20), (60 + 30 * time_s, 60), (200 - 30 * time_s, 110), (220, 20)])

    assert [
        measure_zone_flows(render_scene, 2, ground, usual_direction_deg=usual_direction_deg)[-1].against
        for ground in (create_ground_plane(20), None)
    ] == [expected_count] * 2


def test_usual_direction_is_learned_from_movement():
    crowd = DenseCrowdScene()
    flows = measure_zone_flows(
        lambda time_s: crowd.render_shifted(round(25 * (6 - abs(time_s - 6)))), 8, create_ground_plane(25), fps=4
    )
    assert (flows[20].against, flows[-1].against) == (0, pytest.approx(crowd.people, rel=0.15))


def test_heads_above_horizon_are_excluded_from_ground_measures():
    ground = GroundPlane([(0, 1), (1, 1), (0.6, 0.5), (0.4, 0.5)], [(0, 0), (8, 0), (8, 30), (0, 30)])
    last_flow = measure_zone_flows(
        lambda time_s: render_pedestrians([(50 + 30 * time_s, 20), (100 + 30 * time_s, 130)]), 2, ground
    )[-1]
    assert last_flow.speed_m_s == pytest.approx(1.35, rel=0.1)
    assert 0 < last_flow.peak_per_m2 < 1

"""Tests of zone counts, masks, floor areas and smoothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.config.cameras import CameraConfig
from runtime.config.geometry import FULL_FRAME_POLYGON
from runtime.pipeline.zones import ZoneWeights
from tests.support.sites import LEFT_ZONE, RIGHT_ZONE, SiteStateDriver

FRACTIONS = st.floats(0.05, 0.95) | st.sampled_from([0.125, 0.5, 0.53125])
TRAPEZOID = [[0.1, 0.9], [0.9, 0.9], [0.6, 0.3], [0.4, 0.3]]
GROUND = {"picture": TRAPEZOID, "metres": [[0, 0], [4, 0], [4, 10], [0, 10]]}


@settings(max_examples=50)
@given(FRACTIONS, FRACTIONS, st.integers(9, 300), st.integers(9, 300))
def test_counts_of_zones_that_tile_the_frame_sum_to_frame_count(x, y, width, height):
    vertices = [*FULL_FRAME_POLYGON, FULL_FRAME_POLYGON[0]]
    zones = {str(side): {"polygon": [vertices[side], vertices[side + 1], (x, y)]} for side in range(4)}
    density = np.random.default_rng(0).random((-(-height // 8), -(-width // 8)), np.float32)
    weights = ZoneWeights(CameraConfig(source="demo", zones=zones), density.shape, (width / 8, height / 8))
    frame_count, unzoned_count, *zone_counts = weights.compute_counts(density)
    assert (frame_count, sum(zone_counts), unzoned_count) == pytest.approx((density.sum(), density.sum(), 0), rel=1e-5)


@pytest.mark.parametrize("cells_wh", [(20, 10), (128, 72), (37, 61)])
def test_zone_count_is_proportional_to_area_at_any_resolution(cells_wh):
    camera = CameraConfig(source="demo", zones={"corner": {"polygon": [[0, 0], [0.7, 0], [0, 0.6]]}})
    density = np.full(cells_wh[::-1], 100 / np.prod(cells_wh), np.float32)
    assert ZoneWeights(camera, density.shape, cells_wh).compute_counts(density) == pytest.approx([100, 79, 21], abs=0.2)


def test_masked_area_is_excluded_from_all_counts():
    top_mask = {"polygon": [[0, 0], [1, 0], [1, 0.25], [0, 0.25]]}
    driver = SiteStateDriver(
        cameras={"hall": {"source": "0", "zones": {"left": LEFT_ZONE}, "ignore": {"poster": top_mask}}}
    )
    record = driver.submit_count("hall", 80, 0)
    assert (record.count, record.zones["left"].count, record.unzoned) == (60, 30, 30)
    assert driver.state.create_snapshot().cameras["hall"].preview_frame.result.density.sum() == 60


def test_ground_points_determine_zone_floor_area():
    near_zone = {
        "polygon": [[0.1, 0.9], [0.9, 0.9], [0.66, 0.42], [0.34, 0.42]]
    }  # The diagonals intersect at y = 0.42.
    camera = CameraConfig(source="demo", ground=GROUND, zones={"all": {"polygon": TRAPEZOID}, "near": near_zone})
    assert [camera.compute_floor_area_m2(zone) for zone in camera.zones.values()] == pytest.approx([40, 20], rel=1e-3)
    masked_camera = CameraConfig(
        source="demo", ground=GROUND, zones={"all": {"polygon": TRAPEZOID}}, ignore={"near": near_zone}
    )
    assert masked_camera.compute_floor_area_m2(masked_camera.zones["all"]) == pytest.approx(20, rel=0.02)


def test_density_equals_count_divided_by_area():
    camera = {"source": "0", "area_m2": 50, "zones": {"left": LEFT_ZONE | {"area_m2": 4}, "right": RIGHT_ZONE}}
    record = SiteStateDriver(cameras={"hall": camera}).submit_count("hall", 20, 0)
    assert [reading.per_m2 for reading in record.readings] == [0.4, 2.5, None]


@pytest.mark.parametrize("fps", [1, 25])
def test_smoothing_is_independent_of_frame_rate_and_preserves_raw_count(fps):
    driver = SiteStateDriver(smoothing_s=2)
    driver.submit_count("hall", 0, 0)
    record = [driver.submit_count("hall", 100, (step + 1) / fps) for step in range(2 * fps)][-1]
    assert (record.count, record.camera_reading.smoothed) == pytest.approx((100, 100 * (1 - np.exp(-1))))

"""Tests of densities and speeds in metres, against simulated pinhole cameras."""

from dataclasses import dataclass

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from runtime.common.errors import UserError
from runtime.config.cameras import CameraConfig
from runtime.config.geometry import FULL_FRAME_POLYGON
from runtime.config.site import SiteConfig
from runtime.flow.safety import FloorGrid
from runtime.pipeline.zones import ZoneWeights
from tests.support.sites import run_stream, write_site

FRAME_WH = (1024, 768)
EXTENT_WH = (128, 96)
PEOPLE_PER_M2 = 4
UNIT_SQUARE_SAMPLES = np.arange(60_000)[:, None] * (0.7548776662, 0.5698402910) % 1
"""The R2 low-discrepancy sequence, which has neither the noise of random points nor the aliasing of a grid."""


@dataclass(frozen=True)
class PinholeCamera:
    """A camera above the origin that looks along the y axis, `tilt_deg` below the horizontal."""

    height_m: float
    tilt_deg: float
    roll_deg: float = 0
    focal_length_px: float = 800

    def project_points(self, positions_m, z_m):
        """Return the normalized image positions of `positions_m` at a height of `z_m`."""
        tilt = cv2.Rodrigues(np.radians([90.0 + self.tilt_deg, 0, 0]))[0]
        roll = cv2.Rodrigues(np.radians([0.0, 0, self.roll_deg]))[0]
        rays = np.column_stack([positions_m, np.full(len(positions_m), z_m - self.height_m)]) @ (roll @ tilt).T
        return self.focal_length_px * rays[:, :2] / rays[:, 2:] / FRAME_WH + 0.5

    def create_square_m(self, z_m, side_m):
        """Return the corners of a square that is in the centre of the frame at a height of `z_m`."""
        distance_m = (self.height_m - z_m) / np.tan(np.radians(self.tilt_deg))
        return (np.array(FULL_FRAME_POLYGON) - 0.5) * side_m + (0, distance_m)

    def create_ground(self):
        """Return the `ground` settings that result from marking a square on the floor."""
        corners_m = self.create_square_m(0, self.height_m / 2)
        picture = self.project_points(corners_m, 0).tolist()
        return {"picture": picture, "metres": corners_m.tolist(), "camera_height_m": self.height_m}

    def render_crowd(self, head_height_m, side_m):
        """Return the density map of a uniform crowd on a square in the centre of the frame."""
        samples_m = self.create_square_m(head_height_m, side_m)[0] + side_m * UNIT_SQUARE_SAMPLES
        x, y = self.project_points(samples_m, head_height_m).T
        counts = np.histogram2d(y, x, EXTENT_WH[::-1], [[0, 1], [0, 1]])[0]
        return counts * PEOPLE_PER_M2 * side_m**2 / len(samples_m)


CAMERAS = [
    *(PinholeCamera(height_m, tilt_deg) for height_m in (3, 4, 6, 10, 20) for tilt_deg in (20, 45, 90)),
    PinholeCamera(4, 30, roll_deg=15, focal_length_px=500),
    PinholeCamera(6, 12, focal_length_px=2000),
]


def create_site(ground, alarms=None, **camera):
    return SiteConfig(cameras={"hall": {"source": "0", "ground": ground, **camera}}, alarms=alarms or {})


@pytest.mark.parametrize("head_height_m", [1.6, 1.7])
@pytest.mark.parametrize("camera", CAMERAS, ids=str)
def test_density_and_distance_are_within_ten_percent(camera, head_height_m):
    side_m = (camera.height_m - head_height_m) / 2
    corners = camera.project_points(camera.create_square_m(head_height_m, side_m), head_height_m)
    settings = CameraConfig(source="0", ground=camera.create_ground(), zones={"crowd": {"polygon": corners.tolist()}})
    density = camera.render_crowd(head_height_m, 2 * side_m)
    weights = ZoneWeights(settings, density.shape, EXTENT_WH)
    per_m2 = weights.compute_counts(density)[-1] / settings.compute_floor_area_m2(settings.zones["crowd"])
    assert per_m2 == pytest.approx(PEOPLE_PER_M2, rel=0.1)

    plane = settings.ground.create_plane()
    grid = FloorGrid(plane, weights.region_weights[1], EXTENT_WH)
    assert grid.get_peak_density(grid.compute_local_density(density)) == pytest.approx(PEOPLE_PER_M2, rel=0.1)
    assert np.linalg.norm(np.subtract(*plane.project_to_ground(corners[:2]))) == pytest.approx(side_m, rel=0.05)


@pytest.mark.parametrize("tilt_deg", [15, 20, 25, 26, 30])
def test_peak_density_of_full_frame_is_not_diluted_by_horizon(tilt_deg):
    camera = PinholeCamera(6, tilt_deg)
    plane = CameraConfig(source="0", ground=camera.create_ground()).ground.create_plane()
    grid = FloorGrid(plane, np.ones(EXTENT_WH[::-1]), EXTENT_WH)
    local_density = grid.compute_local_density(camera.render_crowd(1.65, 4))
    assert grid.get_peak_density(local_density) == pytest.approx(PEOPLE_PER_M2, rel=0.1)


def test_points_without_camera_height_are_at_head_height():
    ground = PinholeCamera(6, 45).create_ground() | {"camera_height_m": None}
    areas_m2 = create_site(ground, zones={"square": {"polygon": ground["picture"]}}).compute_areas_m2()
    assert areas_m2["hall/square"] == pytest.approx(9, rel=1e-3)


@pytest.mark.parametrize("height_m", [-4, 0, 1.65, 2.4, 600, float("nan")])
def test_implausible_camera_height_is_refused(height_m):
    with pytest.raises((UserError, ValidationError), match=r"camera height of 2\.5 to 200 m|finite"):
        create_site(PinholeCamera(6, 45).create_ground() | {"camera_height_m": height_m})


def test_full_frame_has_area_only_if_it_is_known_to_be_floor():
    ground = PinholeCamera(6, 30).create_ground()
    assert create_site(ground).compute_areas_m2() == {"hall": None}
    assert create_site(ground, area_m2=50).compute_areas_m2() == {"hall": 50}
    overhead = {"picture": FULL_FRAME_POLYGON, "metres": [[0, 0], [8, 0], [8, 5], [0, 5]], "camera_height_m": 3.3}
    assert create_site(overhead).compute_areas_m2() == {"hall": pytest.approx(10)}


def test_density_alarm_on_full_frame_is_accepted_only_without_camera_height():
    ground = PinholeCamera(6, 60).create_ground()
    alarms = {"dense": {"watch": "hall", "measure": "density", "above": 3}}
    assert create_site(ground | {"camera_height_m": None}, alarms).compute_areas_m2()["hall"] > 9
    with pytest.raises((UserError, ValidationError), match="density needs the area"):
        create_site(ground, alarms)


@pytest.mark.parametrize(("height_m", "warning_count"), [(None, 1), (4, 0)])
def test_check_warns_of_ground_without_camera_height(tmp_path, height_m, warning_count):
    points = [[0, 1], [1, 1], [1, 0], [0, 0]]
    ground = {"picture": points, "metres": points, "camera_height_m": height_m}
    process = run_stream(
        "--config", write_site(tmp_path, cameras={"hall": {"source": "0", "ground": ground}}), "--check"
    )
    assert process.returncode == 0
    assert process.stderr.count("cameras.hall.ground has no camera_height_m") == warning_count

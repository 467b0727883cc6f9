"""The homography from the image position of a head to a position on the floor."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from runtime.common.types import Array
from runtime.flow.points import NormalizedPoints

HEAD_HEIGHT_M = 1.65
"""The height of a standing adult's head, between the mean heights of its centre and its top."""

_MIN_HOMOGENEOUS_W = 1e-3  # Points with a smaller w are treated as being at or above the horizon.


@dataclass(frozen=True)
class GroundPlane:
    """A flat floor, defined by four normalized image points and their ground positions in metres.

    With `camera_height_m`, `image_points` lie on the floor. Without it, they are already at head height.

    The ray through a head meets the floor `camera_height_m / (camera_height_m - HEAD_HEIGHT_M)` times as far from the
    point below the camera as the person stands, for any tilt and focal length. Scaling about another point only
    translates all positions, which changes no distance, area or velocity, so that point need not be known.
    """

    image_points: NormalizedPoints
    ground_points_m: NormalizedPoints
    camera_height_m: float | None = None

    @cached_property
    def _homography(self) -> Array:
        scale = 1 - HEAD_HEIGHT_M / self.camera_height_m if self.camera_height_m else 1
        # Positions are relative to the first point, because float32 is too coarse for survey coordinates.
        positions_m = scale * np.subtract(self.ground_points_m, self.ground_points_m[0])
        homography = cv2.getPerspectiveTransform(np.array(self.image_points, np.float32), positions_m.astype("f4"))
        # This normalization makes the homogeneous coordinate w positive on the floor.
        return homography / (homography[2] @ (*self.image_points[0], 1))

    def project_to_ground(self, points: Array) -> Array:
        """Return the positions in metres of heads at the normalized `points`, or NaN at or above the horizon."""
        homogeneous_xy = np.stack([self._apply_row(0, points), self._apply_row(1, points)], axis=-1)
        return homogeneous_xy / self._compute_w(points)[..., None]

    def compute_area_scale(self, points: Array) -> Array:
        """Return the square metres of ground per unit of normalized image area at each of the normalized `points`."""
        return abs(np.linalg.det(self._homography)) / self._compute_w(points) ** 3

    def _compute_w(self, points: Array) -> Array:
        w = self._apply_row(2, points)
        return np.where(w < _MIN_HOMOGENEOUS_W, np.nan, w)

    def _apply_row(self, row_index: int, points: Array) -> Array:
        x_factor, y_factor, offset = self._homography[row_index]
        return x_factor * points[..., 0] + y_factor * points[..., 1] + offset

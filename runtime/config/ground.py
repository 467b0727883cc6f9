"""The schema of a camera's `ground` calibration, and the floor areas that follow from it."""

import logging
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, field_validator

from runtime.common.errors import SettingsError
from runtime.config import geometry
from runtime.config.values import ConfigSection, NormalizedPoint
from runtime.flow.ground import GroundPlane

logger = logging.getLogger(__name__)

MIN_CAMERA_HEIGHT_M = 2.5
"""Below this height, a few centimetres of difference in people's heights change an area by over 10%."""
MAX_CAMERA_HEIGHT_M = 200

_MIN_MARKED_FLOOR_FRACTION = 0.9


class GroundConfig(ConfigSection):
    """Four normalized image points (`picture`) and their positions on the ground (`metres`).

    With `camera_height_m`, the image points lie on the floor. Without it, they are marked at head height.
    """

    picture: Annotated[list[NormalizedPoint], Field(min_length=4, max_length=4)]
    metres: Annotated[list[tuple[float, float]], Field(min_length=4, max_length=4)]
    camera_height_m: float | None = None

    @field_validator("picture", "metres")
    @classmethod
    def _validate_convexity(cls, points: geometry.Vertices) -> geometry.Vertices:
        if not geometry.is_convex(points):
            raise SettingsError(
                f"expected a convex quadrilateral, got {[list(point) for point in points]}",
                "list four points in order around its perimeter, with no three on one line",
            )
        return points

    @field_validator("camera_height_m")
    @classmethod
    def _validate_camera_height(cls, height_m: float | None) -> float | None:
        if height_m is not None and not MIN_CAMERA_HEIGHT_M <= height_m <= MAX_CAMERA_HEIGHT_M:
            raise SettingsError(
                f"expected a camera height of {MIN_CAMERA_HEIGHT_M} to {MAX_CAMERA_HEIGHT_M} m, got {height_m:g}",
                "give the lens's height above the floor in metres; for a lower camera, set each zone's area instead",
            )
        return height_m

    def warn_if_height_missing(self, camera_name: str) -> None:
        """Log a warning if `camera_height_m` is unset, because the points may have been marked on the floor."""
        if self.camera_height_m is None:
            logger.warning(
                "cameras.%s.ground has no camera_height_m, so its points are assumed to be at head height. If they "
                "were marked on the floor, densities are up to three times too low at a camera height of 4 m, and "
                "speeds are too high; add camera_height_m, the height of the lens above the floor in metres",
                camera_name,
            )

    def create_plane(self) -> GroundPlane:
        """Return the mapping from the image position of a head to its position in metres."""
        return GroundPlane(self.picture, self.metres, self.camera_height_m)

    def compute_area_m2(self, polygon: geometry.Vertices, masks: Sequence[geometry.Vertices]) -> float | None:
        """Return the floor area under the heads inside `polygon` and outside `masks`, or None if it is unbounded."""
        return geometry.compute_ground_area_m2(polygon, masks, self.create_plane())

    def covers_frame(self, masks: Sequence[geometry.Vertices]) -> bool:
        """Return whether the four points enclose nearly all of the frame's area outside `masks`.

        Only then is the frame known to show floor, and no walls or buildings that would dilute its density.
        """
        frame_area_m2 = self.compute_area_m2(geometry.FULL_FRAME_POLYGON, masks)
        marked_area_m2 = self.compute_area_m2(self.picture, masks)
        return bool(frame_area_m2 and marked_area_m2 and marked_area_m2 >= _MIN_MARKED_FLOOR_FRACTION * frame_area_m2)

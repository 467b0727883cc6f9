"""Division of a density map among a camera's zones and masks."""

from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from runtime.common.types import Array
from runtime.config.cameras import CameraConfig
from runtime.config.geometry import rasterize_complement, rasterize_polygon

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

_SAMPLES_PER_CELL_SIDE = 4  # Supersampling gives a fractional weight to each cell that a polygon's edge crosses.


class ZoneWeights:
    """The unmasked fraction of each density map cell that lies in the frame, in no zone, and in each zone.

    Args:
        camera: The settings that define the zones and masks.
        shape_hw: The density map's shape.
        extent_wh: The frame's size in cells, which is fractional if the frame covers the last cells only partly.
    """

    def __init__(self, camera: CameraConfig, shape_hw: tuple[int, ...], extent_wh: tuple[float, float]) -> None:
        self.map_geometry = (shape_hw, extent_wh)
        xs = _compute_sample_positions(shape_hw[1], extent_wh[0])
        ys = _compute_sample_positions(shape_hw[0], extent_wh[1])
        polygons = [zone.polygon for zone in camera.zones.values()]
        is_unmasked = rasterize_complement(camera.mask_polygons, xs, ys)
        regions = [is_unmasked, is_unmasked & rasterize_complement(polygons, xs, ys)]
        regions += [is_unmasked & rasterize_polygon(polygon, xs, ys) for polygon in polygons]
        self._weights = np.stack([_average_samples_per_cell(region) for region in regions])
        self.region_weights = [self._weights[0], *self._weights[2:]]
        """The weights of the full frame, followed by those of each zone."""

    @property
    def unmasked_weights(self) -> Array:
        """The fraction of each cell that lies outside all masks."""
        return self._weights[0]

    def apply_masks(self, result: "Result") -> "Result":
        """Remove the masked areas from both models' maps, so that the interval belongs to the masked count."""
        other_density = result.other_density
        if other_density is not None:
            other_density = other_density * cv2.resize(self.unmasked_weights, other_density.shape[::-1])
        density = result.density * self.unmasked_weights
        return replace(result, count=float(density.sum()), density=density, other_density=other_density)

    def compute_counts(self, density: Array) -> list[float]:
        """Return the counts of `density` in the full frame, in no zone, and then in each zone."""
        return np.einsum("zhw,hw->z", self._weights, density).tolist()  # Avoids BLAS, whose threads busy-wait.


def _compute_sample_positions(cell_count: int, extent: float) -> Array:
    """Return the normalized sample coordinates along an axis of `cell_count` cells, of which `extent` are in the frame.

    The samples of a partly covered last cell lie within the frame, because all of that cell's density does.
    """
    edges = np.minimum(np.arange(cell_count + 1), extent) / extent
    offsets = np.diff(edges)[:, None] * (np.arange(_SAMPLES_PER_CELL_SIDE) + 0.5) / _SAMPLES_PER_CELL_SIDE
    return np.minimum((edges[:-1, None] + offsets).ravel(), 1 - 1e-9)


def _average_samples_per_cell(samples: Array) -> Array:
    scale = 1 / _SAMPLES_PER_CELL_SIDE
    return cv2.resize(samples.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

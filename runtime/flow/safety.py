"""Local density, jams and crowd pressure, following Helbing, Johansson and Al-Abideen (2007).

Each measure is a Gaussian-weighted mean around a ground position, with the weight exp(-d^2 / R^2). Density is
normalized by the weighted area of the zone's own floor, so the empty side of a barrier does not lower the density of
a crowd that stands against it.
"""

import cv2
import numpy as np

from runtime.common.types import Array
from runtime.flow.ground import GroundPlane
from runtime.flow.points import compute_norm

KERNEL_RADIUS_M = 1.0
MIN_JAM_DENSITY_PER_M2 = 2.0
MAX_JAM_SPEED_M_S = 0.3

_MIN_BIN_SIZE_M = 0.4
_MAX_BINS_PER_SIDE = 512
# Toward the horizon a cell covers too much floor to show a dense crowd. Including such cells would stretch the grid
# over kilometres, and its bins would then average every crowd with the empty floor around it.
_MAX_CELL_AREA_M2 = 4.0


class FloorGrid:
    """A zone's floor as a grid of square bins, for one shape of density map.

    Args:
        ground: The camera's ground plane.
        zone_weights: The fraction of each density map cell that lies in the zone.
        extent_wh: The frame's size in density map cells.
    """

    def __init__(self, ground: GroundPlane, zone_weights: Array, extent_wh: tuple[float, float]) -> None:
        rows, columns = np.nonzero(zone_weights)
        cell_centres = (np.column_stack([columns, rows]) + 0.5) / extent_wh
        cell_areas_m2 = np.nan_to_num(ground.compute_area_scale(cell_centres), nan=np.inf, posinf=np.inf) / np.prod(
            extent_wh
        )
        # A zone that is distant throughout retains its nearest cells.
        max_cell_area_m2 = max(_MAX_CELL_AREA_M2, 4 * cell_areas_m2.min(initial=np.inf))
        is_on_floor = cell_areas_m2 < max_cell_area_m2
        positions_m = ground.project_to_ground(cell_centres[is_on_floor])
        self._cells = rows[is_on_floor], columns[is_on_floor]
        self._cell_weights = zone_weights[self._cells]

        covered_m = positions_m if len(positions_m) else np.zeros((1, 2))
        self._origin_m = covered_m.min(axis=0)
        size_m = covered_m.max(axis=0) - self._origin_m
        self._bin_size_m = max(_MIN_BIN_SIZE_M, size_m.max() / _MAX_BINS_PER_SIDE)
        self._last_bin = (size_m // self._bin_size_m).astype(np.intp)
        self._cell_bins = self._get_bin_indices(positions_m)

        zone_areas_m2 = self._cell_weights * cell_areas_m2[is_on_floor]
        self._local_area_m2 = self._compute_gaussian_sum(self._cell_bins, zone_areas_m2)

    def compute_local_density(self, density: Array) -> Array:
        """Return the people per square metre around each bin, given the frame's `density` map."""
        local_count = self._compute_gaussian_sum(self._cell_bins, self._cell_weights * density[self._cells])
        return local_count / self._local_area_m2.clip(1e-9)

    def get_peak_density(self, local_density: Array) -> float:
        """Return the maximum of `local_density` over the bins that belong to the zone."""
        return float(local_density[self._cell_bins].max(initial=0))

    def compute_jam_and_pressure(
        self, local_density: Array, positions_m: Array, velocities_m_s: Array, track_weights: Array
    ) -> tuple[float, float]:
        """Return the number of people in dense and slow areas, and the highest pressure in dense areas in 1/s^2.

        `positions_m`, `velocities_m_s` and `track_weights` (in people) have one entry for each track.
        """
        bins = self._get_bin_indices(positions_m)
        local_weights = self._compute_gaussian_sum(bins, track_weights)[bins].clip(1e-9)

        def compute_weighted_mean(values: Array) -> Array:
            return self._compute_gaussian_sum(bins, track_weights * values)[bins] / local_weights

        speeds_m_s = compute_norm(velocities_m_s)
        velocity_variance = (
            compute_weighted_mean(speeds_m_s**2)
            - compute_weighted_mean(velocities_m_s[:, 0]) ** 2
            - compute_weighted_mean(velocities_m_s[:, 1]) ** 2
        )
        density_per_m2 = local_density[bins]
        is_dense = density_per_m2 >= MIN_JAM_DENSITY_PER_M2
        is_slow = compute_weighted_mean(speeds_m_s) < MAX_JAM_SPEED_M_S
        jammed_count = track_weights[is_dense & is_slow].sum()
        pressure = (density_per_m2 * velocity_variance)[is_dense].max(initial=0)
        return float(jammed_count), float(pressure)

    def _get_bin_indices(self, positions_m: Array) -> tuple[Array, Array]:
        x, y = ((positions_m - self._origin_m) // self._bin_size_m).clip(0, self._last_bin).astype(np.intp).T
        return x, y

    def _compute_gaussian_sum(self, bins: tuple[Array, Array], values: Array) -> Array:
        """Accumulate `values` into their `bins`, and return the grid blurred with the Gaussian kernel."""
        shape = tuple(self._last_bin + 1)
        grid = np.bincount(np.ravel_multi_index(bins, shape), values, np.prod(shape)).reshape(shape).astype(float)
        sigma_bins = KERNEL_RADIUS_M / 2**0.5 / self._bin_size_m
        return cv2.GaussianBlur(grid, (0, 0), sigma_bins, borderType=cv2.BORDER_CONSTANT)

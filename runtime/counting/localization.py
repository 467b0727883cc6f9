"""Head localization from a density map.

1. The map is segmented into basins, one for each local maximum.
2. The integer head count is apportioned to the basins by their mass.
3. A basin with several heads is bisected recursively into regions of equal mass.

The number of positions therefore equals the count, even where adjacent heads form a single peak.
"""

from typing import NamedTuple

import cv2
import numpy as np

from runtime.common.types import Array

_SMOOTHING_SIGMA_CELLS = 0.5
_MIN_CELL_MASS = 1e-9  # in people: lets an all-zero map yield any requested number of heads
_NEIGHBOUR_OFFSETS_YX = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]


class HeadPositions(NamedTuple):
    """Heads in order of decreasing likelihood.

    Attributes:
        xy: The (N, 2) positions, in cells from the map's top left corner.
        mass: The (N,) density mass assigned to each head, in people. It is typically near 1.
    """

    xy: Array
    mass: Array


def find_heads(
    density: Array, extent_wh: tuple[float, float], image_wh: tuple[int, int], head_count: int | None = None
) -> Array:
    """Return the (N, 2) x and y of the most likely heads, in image pixels.

    Args:
        density: People per cell.
        extent_wh: The image's size in cells, as in `Result`.
        image_wh: The image's size in pixels.
        head_count: N. The default is the rounded sum of `density`.
    """
    if head_count is None:
        head_count = round(float(density.sum()))
    cells_xy = PeakBasins(density).locate_heads(head_count).xy
    return (cells_xy * np.divide(image_wh, extent_wh)).clip(0, np.subtract(image_wh, 1))


class PeakBasins:
    """Groups a density map's cells by the local maximum that steepest ascent reaches from each.

    Attributes:
        mass: The total density of each basin, in people.
    """

    def __init__(self, density: Array) -> None:
        smoothed = cv2.GaussianBlur(density.astype(np.float32), (0, 0), _SMOOTHING_SIGMA_CELLS)
        self._basin_by_cell = _label_basins(smoothed)
        self._cell_mass = np.maximum(density.ravel(), _MIN_CELL_MASS, dtype=np.float64)
        self._column_count = density.shape[1]
        self.mass = np.bincount(self._basin_by_cell, self._cell_mass)

    def locate_heads(self, head_count: int) -> HeadPositions:
        """Return the `head_count` most likely heads."""
        if head_count <= 0:
            return HeadPositions(np.zeros((0, 2)), np.zeros(0))
        basin_by_head = _apportion_heads(self.mass, head_count)
        head_count_by_basin = np.bincount(basin_by_head, minlength=len(self.mass))
        first_head_by_basin = np.cumsum(head_count_by_basin) - head_count_by_basin
        cell_indices = np.flatnonzero((head_count_by_basin > 0)[self._basin_by_cell])
        rows = cell_indices // self._column_count
        fragments = _CellFragments(
            x=cell_indices - rows * self._column_count + 0.5,
            y=rows + 0.5,
            mass=self._cell_mass[cell_indices],
            region=first_head_by_basin[self._basin_by_cell[cell_indices]],
        )
        head_count_by_region = np.zeros(head_count, np.intp)
        has_heads = head_count_by_basin > 0
        head_count_by_region[first_head_by_basin[has_heads]] = head_count_by_basin[has_heads]
        x, y, mass, head = _divide_regions(fragments, head_count_by_region)
        # Squaring the weights keeps the background density from shifting a centroid.
        centroids = np.column_stack(_compute_centroids(_CellFragments(x, y, mass**2, head)))
        likelihood_order = np.argsort(np.argsort(basin_by_head, kind="stable"))
        return HeadPositions(centroids.take(likelihood_order, axis=0), np.bincount(head, mass)[likelihood_order])


class _CellFragments(NamedTuple):
    """Parallel arrays of cells or fractions of cells, each of which belongs to one region of a basin.

    Attributes:
        x: The horizontal position of the cell's centre, in cells.
        y: Its vertical position.
        mass: The fragment's density, in people.
        region: The region's identifier, which is the index of the first of its consecutive heads.
    """

    x: Array
    y: Array
    mass: Array
    region: Array

    def select_rows(self, indices: Array) -> "_CellFragments":
        return _CellFragments(*(column[indices] for column in self))


def _label_basins(density: Array) -> Array:
    """Return for each cell, in flat order, the index of the local maximum that steepest ascent reaches from it."""
    row_count, column_count = density.shape
    padded = cv2.copyMakeBorder(density, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=(-np.inf,))
    neighbourhood_max = cv2.dilate(density, np.ones((3, 3), np.uint8))
    steepest_neighbour = np.zeros(density.shape, np.uint8)
    for index, (dy, dx) in enumerate(_NEIGHBOUR_OFFSETS_YX):
        is_maximum = padded[1 + dy : 1 + dy + row_count, 1 + dx : 1 + dx + column_count] == neighbourhood_max
        # The last of equal neighbours is selected, so that a plateau has one peak.
        steepest_neighbour = np.maximum(steepest_neighbour, is_maximum.view(np.uint8) * index)
    step_offsets = np.dot(_NEIGHBOUR_OFFSETS_YX, (column_count, 1)).take(steepest_neighbour.ravel())
    cell_indices = np.arange(density.size)
    targets = cell_indices + step_offsets
    while not np.array_equal(next_targets := targets[targets], targets):  # pointer jumping
        targets = next_targets
    peak_indices = np.flatnonzero(targets == cell_indices)
    basin_by_peak = np.zeros(density.size, np.intp)
    basin_by_peak[peak_indices] = np.arange(len(peak_indices))
    return basin_by_peak[targets]


def _apportion_heads(basin_mass: Array, head_count: int) -> Array:
    """Return the basin index of each head.

    Each head is assigned to the basin with the largest remaining mass, and reduces that mass by 1.
    """
    if np.ceil(basin_mass).sum() < head_count:
        basin_mass = basin_mass * head_count / basin_mass.sum()
    capacities = np.ceil(basin_mass).astype(np.intp)
    basin_by_slot = np.repeat(np.arange(len(basin_mass)), capacities)
    rank_in_basin = np.arange(len(basin_by_slot)) - (np.cumsum(capacities) - capacities)[basin_by_slot]
    return basin_by_slot[np.argsort(rank_in_basin - basin_mass[basin_by_slot], kind="stable")[:head_count]]


def _divide_regions(fragments: _CellFragments, head_count_by_region: Array) -> _CellFragments:
    """Bisect the regions of `fragments` until each has one head."""
    finished = []
    while head_count_by_region.max() > 1:
        has_one_head = head_count_by_region[fragments.region] == 1
        finished.append(fragments.select_rows(np.flatnonzero(has_one_head)))
        unfinished = fragments.select_rows(np.flatnonzero(~has_one_head))
        fragments, head_count_by_region = _bisect_regions(unfinished, head_count_by_region)
    return _concatenate_fragments(*finished, fragments)


def _bisect_regions(fragments: _CellFragments, head_count_by_region: Array) -> tuple[_CellFragments, Array]:
    """Split each region across its principal axis, dividing its mass in proportion to its heads.

    Returns:
        The fragments of the halves, and the new `head_count_by_region`.
    """
    x, y, mass, region = _sort_along_principal_axes(fragments)
    split_regions = np.flatnonzero(head_count_by_region > 1)
    head_counts = head_count_by_region[split_regions]
    lower_head_counts = head_counts // 2
    upper_regions = split_regions + lower_head_counts

    # Each region's mass is scaled to 1, so that the cut of region i is at a cumulative sum between i and i + 1.
    region_mass = np.bincount(region, mass)
    cumulative_fraction = np.cumsum(mass / region_mass[region])
    cuts = np.arange(len(split_regions)) + lower_head_counts / head_counts
    cut_rows = np.searchsorted(cumulative_fraction, cuts)
    upper_mass = np.minimum((cumulative_fraction[cut_rows] - cuts) * region_mass[split_regions], mass[cut_rows])
    mass[cut_rows] -= upper_mass
    upper_parts = _CellFragments(x[cut_rows], y[cut_rows], upper_mass, upper_regions)

    # The rows after each cut move to the upper region.
    cut_row_by_region, upper_offset_by_region = np.zeros_like(head_count_by_region), head_count_by_region // 2
    cut_row_by_region[split_regions] = cut_rows
    region = region + upper_offset_by_region[region] * (np.arange(len(region)) > cut_row_by_region[region])

    head_count_by_region = head_count_by_region.copy()
    head_count_by_region[split_regions] = lower_head_counts
    head_count_by_region[upper_regions] = head_counts - lower_head_counts
    return _concatenate_fragments(_CellFragments(x, y, mass, region), upper_parts), head_count_by_region


def _sort_along_principal_axes(fragments: _CellFragments) -> _CellFragments:
    """Sort `fragments` by region, and within each region by their projection onto its principal axis."""
    _, _, mass, region = fragments
    centroid_x, centroid_y = _compute_centroids(fragments)
    x, y = fragments.x - centroid_x[region], fragments.y - centroid_y[region]
    angle = np.arctan2(2 * np.bincount(region, mass * x * y), np.bincount(region, mass * (x * x - y * y))) / 2
    projection = x * np.cos(angle)[region] + y * np.sin(angle)[region]
    # One combined key sorts several times faster than np.lexsort.
    return fragments.select_rows(np.argsort(region * (np.ptp(projection) + 1) + projection))


def _compute_centroids(fragments: _CellFragments) -> tuple[Array, Array]:
    """Return the x and the y of each region's centre of mass."""
    x, y, mass, region = fragments
    region_mass = np.maximum(np.bincount(region, mass), np.finfo(float).tiny)
    return np.bincount(region, mass * x) / region_mass, np.bincount(region, mass * y) / region_mass


def _concatenate_fragments(*parts: _CellFragments) -> _CellFragments:
    return _CellFragments(*map(np.concatenate, zip(*parts, strict=True)))

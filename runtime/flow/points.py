"""Operations on sets of 2D points, which are stored as (N, 2) arrays of x and y."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from runtime.common.types import Array

NormalizedPoints: TypeAlias = Sequence[tuple[float, float]]
"""Points whose x and y are fractions of the frame's width and height."""

CELL_SIZE_PX = 8
"""The side of the grid cells on which flow is measured, in pixels at the inference resolution."""

_SEARCH_CELL_SIZE_PX = 12


def compute_norm(vectors: Array) -> Array:
    """Return the Euclidean length of each 2D vector along the last axis of `vectors`."""
    x, y = vectors[..., 0], vectors[..., 1]
    return np.sqrt(x * x + y * y)


def get_cell_indices(xy: Array, shape_hw: tuple[int, ...], cell_size_px: float = CELL_SIZE_PX) -> tuple[Array, Array]:
    """Return the row and column indices of the cell nearest to each point of `xy`, in a map of shape `shape_hw`."""
    columns, rows = np.maximum(xy / cell_size_px, 0).astype(np.intp).T
    return np.minimum(rows, shape_hw[0] - 1), np.minimum(columns, shape_hw[1] - 1)


def find_pairs_within_radius(centres: Array, radii: Array, points: Array) -> tuple[Array, Array, Array]:
    """Return the indices into `centres` and `points`, and the distance, of each pair closer than the centre's radius.

    The points are sorted by their cell in a grid, row by row. The candidates in each row that a circle touches are
    then one contiguous range, so not all pairs are compared.
    """
    if not len(centres) or not len(points):
        return np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0)
    row_count, column_count = (int(points[:, axis].max(initial=0) / _SEARCH_CELL_SIZE_PX) + 1 for axis in (1, 0))
    get_cells = partial(get_cell_indices, shape_hw=(row_count, column_count), cell_size_px=_SEARCH_CELL_SIZE_PX)
    rows, columns = get_cells(points)
    cells = rows * column_count + columns
    order = np.argsort(cells, kind="stable")
    start_by_cell = np.cumsum(np.bincount(cells + 1, minlength=row_count * column_count + 1))

    first_rows, first_columns = get_cells(centres - radii[:, None])
    last_rows, last_columns = get_cells(centres + radii[:, None])
    query_centres, query_rows = _expand_ranges(first_rows, last_rows + 1)
    starts = start_by_cell[query_rows * column_count + first_columns[query_centres]]
    stops = start_by_cell[query_rows * column_count + last_columns[query_centres] + 1]
    query_indices, sorted_indices = _expand_ranges(starts, stops)

    centre_indices, point_indices = query_centres[query_indices], order[sorted_indices]
    distances = compute_norm(centres.take(centre_indices, axis=0) - points.take(point_indices, axis=0))
    within = np.flatnonzero(distances < radii[centre_indices])
    return centre_indices[within], point_indices[within], distances[within]


def match_greedily(left_ids: Array, right_ids: Array, costs: Array) -> Array:
    """Return the indices of the candidate pairs selected in order of increasing cost, using each id at most once.

    Each iteration selects all the pairs that are the cheapest for both of their ids, which gives the same result as
    selecting one pair at a time.
    """
    is_selected = np.zeros(len(costs), bool)
    remaining = np.argsort(costs)
    while len(remaining):
        left, right = left_ids[remaining], right_ids[remaining]
        first_left, first_right = find_first_occurrences(left), find_first_occurrences(right)
        is_cheapest = np.minimum(first_left, first_right) == np.arange(len(remaining))
        is_selected[remaining[is_cheapest]] = True
        remaining = remaining[~(is_cheapest[first_left] | is_cheapest[first_right])]
    return np.flatnonzero(is_selected)


def find_first_occurrences(ids: Array) -> Array:
    """Return for each element of the non-negative `ids` the lowest index that has the same id."""
    first_index_by_id = np.empty(ids.max() + 1, np.intp)
    np.put(first_index_by_id, ids[::-1], np.arange(len(ids))[::-1])  # The last write to a repeated index is retained.
    return first_index_by_id[ids]


def _expand_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return the range index and the value of every integer in the half-open ranges from `starts` to `stops`."""
    sizes = stops - starts
    range_indices = np.repeat(np.arange(len(sizes)), sizes)
    offsets = starts - np.cumsum(sizes) + sizes
    return range_indices, offsets[range_indices] + np.arange(len(range_indices))

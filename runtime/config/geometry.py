"""Rasterization, validation and ground area of polygons whose vertices are fractions of the frame's size."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from runtime.common.types import Array
from runtime.flow.ground import GroundPlane

Vertices: TypeAlias = Sequence[tuple[float, float]]

FULL_FRAME_POLYGON = ((0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0))
SAMPLE_GRID = (np.arange(200) + 0.5) / 200
"""The normalized coordinates along each axis at which polygons are sampled to compare their areas."""

_COLLINEARITY_TOLERANCE = 1e-9


def rasterize_polygon(polygon: Vertices, xs: Array, ys: Array) -> Array:
    """Return a boolean mask of the points of the grid `ys` by `xs` that lie inside `polygon`.

    A point on an edge that two polygons share belongs to exactly one of them.
    """
    mask = np.zeros((len(ys), len(xs)), bool)
    for edge in _list_edges(polygon):
        (x0, y0), (x1, y1) = sorted(edge, key=lambda vertex: vertex[1])
        rows = slice(*np.searchsorted(ys, (y0, y1)))
        if y1 > y0:
            mask[rows] ^= xs < (x0 + (ys[rows, None] - y0) * (x1 - x0) / (y1 - y0))
    return mask


def rasterize_complement(polygons: Iterable[Vertices], xs: Array, ys: Array) -> Array:
    """Return a boolean mask of the points of the grid `ys` by `xs` that lie outside all `polygons`."""
    mask = np.ones((len(ys), len(xs)), bool)
    for polygon in polygons:
        mask &= ~rasterize_polygon(polygon, xs, ys)
    return mask


def compute_polygon_area(polygon: Vertices) -> float:
    """Return the area of `polygon` by the shoelace formula."""
    return abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in _list_edges(polygon))) / 2


def is_self_intersecting(polygon: Vertices) -> bool:
    return any(
        _is_straddling(first_edge, second_edge) and _is_straddling(second_edge, first_edge)
        for first_edge, second_edge in combinations(_list_edges(polygon), 2)
    )


def is_convex(polygon: Vertices) -> bool:
    """Return whether `polygon` turns in the same direction at every vertex, with no three vertices collinear."""
    consecutive_edges = _list_edges(_list_edges(polygon))
    cross_products = [_compute_cross_product(a, b, c) for (a, b), (_, c) in consecutive_edges]
    return min(cross_products) > _COLLINEARITY_TOLERANCE or max(cross_products) < -_COLLINEARITY_TOLERANCE


def compute_ground_area_m2(polygon: Vertices, masks: Iterable[Vertices], ground: GroundPlane) -> float | None:
    """Return the ground area of the part of `polygon` outside `masks`, or None if `polygon` reaches the horizon."""
    vertices_m = ground.project_to_ground(np.array(polygon))
    if np.isnan(vertices_m).any():
        return None
    is_inside = rasterize_polygon(polygon, SAMPLE_GRID, SAMPLE_GRID)
    sample_points = np.stack(np.meshgrid(SAMPLE_GRID, SAMPLE_GRID), axis=-1)[is_inside]
    sample_areas = ground.compute_area_scale(sample_points)
    is_unmasked = rasterize_complement(masks, SAMPLE_GRID, SAMPLE_GRID)[is_inside]
    unmasked_fraction = sample_areas[is_unmasked].sum() / sample_areas.sum() if sample_areas.size else 1
    return float(compute_polygon_area(vertices_m.tolist()) * unmasked_fraction)


def _list_edges(vertices: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return each pair of consecutive `vertices`, including the pair from the last vertex to the first."""
    return list(zip(vertices, [*vertices[1:], vertices[0]], strict=True))


def _is_straddling(edge: Vertices, line: Vertices) -> bool:
    """Return whether the two ends of `edge` lie strictly on opposite sides of the line through the points `line`."""
    start_side, end_side = (_compute_cross_product(line[0], line[1], point) for point in edge)
    return start_side * end_side < 0


def _compute_cross_product(origin: tuple[float, float], a: tuple[float, float], b: tuple[float, float]) -> float:
    """Return the cross product of the vectors from `origin` to `a` and from `origin` to `b`."""
    return (a[0] - origin[0]) * (b[1] - origin[1]) - (a[1] - origin[1]) * (b[0] - origin[0])

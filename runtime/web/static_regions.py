"""Detection of small regions, such as posters, that are counted as heads continuously for hours.

People also sit still, so these regions are only suggested as masks and are never applied automatically.
"""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from runtime.common.types import Array
from runtime.config import geometry
from runtime.config.cameras import CameraConfig

if TYPE_CHECKING:
    from runtime.counting.counter import Result

SAMPLE_INTERVAL_S = 60
WINDOW_SAMPLE_COUNT = 180
_GRID_WH = (96, 72)
_HEAD_SIZE_CELLS = 3
_MIN_HEAD_MASS = 0.4
_MIN_OCCUPIED_FRACTION = 0.95  # Pedestrians occasionally occlude a poster.
_MAX_REGION_AREA_FRACTION = 0.03  # A larger region is assumed to be a stationary crowd.
_MAX_REGION_COUNT = 10


class StaticRegionDetector:
    """Finds the regions of one camera view that contain a head in nearly all of the recent samples."""

    def __init__(self) -> None:
        self._samples: deque[Array] = deque(maxlen=WINDOW_SAMPLE_COUNT)
        self._occupied_counts = np.zeros(_GRID_WH[::-1], np.int32)
        self._next_sample_s = float("-inf")
        self._regions: list[geometry.Vertices] = []

    def add_result(self, result: "Result", clock_s: float) -> None:
        """Sample `result` if `clock_s` is at least `SAMPLE_INTERVAL_S` after the previous sample."""
        if clock_s < self._next_sample_s:
            return
        self._next_sample_s = clock_s + SAMPLE_INTERVAL_S
        if len(self._samples) == WINDOW_SAMPLE_COUNT:
            self._occupied_counts -= self._samples[0]
        self._samples.append(_compute_occupancy_grid(result))
        self._occupied_counts += self._samples[-1]
        if len(self._samples) == WINDOW_SAMPLE_COUNT:
            self._regions = _find_bounding_boxes(self._occupied_counts >= _MIN_OCCUPIED_FRACTION * WINDOW_SAMPLE_COUNT)

    def get_suggested_masks(self, camera: CameraConfig) -> list[geometry.Vertices]:
        """Return the static regions whose center is not already inside a mask of `camera`."""
        masks = [mask.polygon for mask in camera.ignore.values()]
        return [region for region in self._regions if _is_center_unmasked(region, masks)]


def _is_center_unmasked(region: geometry.Vertices, masks: Sequence[geometry.Vertices]) -> bool:
    x, y = np.mean(region, axis=0)
    return bool(geometry.rasterize_complement(masks, np.array([x]), np.array([y]))[0, 0])


def _compute_occupancy_grid(result: "Result") -> Array:
    """Return where `result` has a head, as a boolean grid whose size is independent of the inference resolution."""
    kernel_size = (_HEAD_SIZE_CELLS, _HEAD_SIZE_CELLS)
    local_mass = cv2.boxFilter(result.density, -1, kernel_size, normalize=False, borderType=cv2.BORDER_CONSTANT)
    has_head = local_mass >= _MIN_HEAD_MASS
    grid_width, grid_height = _GRID_WH
    map_width, map_height = result.extent_wh
    # Cells are mapped in both directions, so none is missed whether the map is finer or coarser than the grid.
    map_rows = _rescale_indices(np.arange(grid_height), grid_height, map_height)
    map_columns = _rescale_indices(np.arange(grid_width), grid_width, map_width)
    grid = has_head[np.ix_(map_rows, map_columns)]
    head_rows, head_columns = np.nonzero(has_head)
    grid_rows = _rescale_indices(head_rows, map_height, grid_height)
    grid_columns = _rescale_indices(head_columns, map_width, grid_width)
    grid[grid_rows, grid_columns] = True
    return grid


def _rescale_indices(indices: Array, source_size: float, target_size: float) -> Array:
    """Map the centers of the cells `indices` on an axis of `source_size` cells to an axis of `target_size` cells."""
    return np.minimum((indices + 0.5) * target_size / source_size, np.ceil(target_size) - 1).astype(int)


def _find_bounding_boxes(is_static: Array) -> list[geometry.Vertices]:
    """Return a rectangle, in fractions of the frame, around each small connected region of the grid `is_static`."""
    dilated = cv2.dilate(is_static.astype(np.uint8), np.ones((3, 3), np.uint8))
    component_stats = cv2.connectedComponentsWithStats(dilated)[2]
    boxes: list[geometry.Vertices] = []
    for left, top, width, height, _ in component_stats[1:]:  # Component 0 is the background.
        if width * height <= _MAX_REGION_AREA_FRACTION * is_static.size:
            (x0, y0), (x1, y1) = (np.array([(left, top), (left + width, top + height)]) / _GRID_WH).round(3).tolist()
            boxes.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    return boxes[:_MAX_REGION_COUNT]

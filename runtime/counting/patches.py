"""Conversion of a change mask into the rectangular patches on which the network must run again."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from runtime.common.types import Frame, Size
from runtime.counting.change_detection import SAMPLE_PX

HALO_PX = 48
"""The density map is updated within this distance of a change."""
CONTEXT_PX = 32
"""The minimum input margin around the updated region. The receptive field is wider, but has little weight there."""
_MAX_PATCH_AREA_FRACTION = 0.85  # of the frame's area
_MAX_CHANGED_REGION_COUNT = 24


class PixelBox(NamedTuple):
    """An axis-aligned rectangle in pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def area(self) -> int:
        return (self.right - self.left) * (self.bottom - self.top)

    def compute_union(self, other: "PixelBox") -> "PixelBox":
        """Return the smallest box that contains this box and `other`."""
        return PixelBox(
            left=min(self.left, other.left),
            top=min(self.top, other.top),
            right=max(self.right, other.right),
            bottom=max(self.bottom, other.bottom),
        )

    def expand_to_grid(self, margin_px: int, grid_px: int, size_wh: Size) -> "PixelBox":
        """Add `margin_px` on each side, round outward to multiples of `grid_px`, and clip to a frame of `size_wh`."""
        return PixelBox(
            left=max(0, (self.left - margin_px) // grid_px * grid_px),
            top=max(0, (self.top - margin_px) // grid_px * grid_px),
            right=min(size_wh[0], _divide_ceil(self.right + margin_px, grid_px) * grid_px),
            bottom=min(size_wh[1], _divide_ceil(self.bottom + margin_px, grid_px) * grid_px),
        )

    def to_slices(self, stride: int, within: "PixelBox | None" = None) -> tuple[slice, slice]:
        """Return the row and column slices in a map with cells of `stride` pixels, of the frame or of `within`."""
        origin_x, origin_y = (within.left, within.top) if within else (0, 0)
        rows = slice((self.top - origin_y) // stride, _divide_ceil(self.bottom - origin_y, stride))
        columns = slice((self.left - origin_x) // stride, _divide_ceil(self.right - origin_x, stride))
        return rows, columns


class RecountPatch(NamedTuple):
    """Three nested boxes around a change.

    Attributes:
        changed_box: The bounding box of the changed pixels.
        updated_box: The region in which the density map is replaced.
        input_box: The network's input. It starts on the network's grid, so its cells align with the full frame's.
    """

    changed_box: PixelBox
    updated_box: PixelBox
    input_box: PixelBox


def plan_patches(change_mask: Frame, size_wh: Size, stride: int, grid_px: int) -> list[RecountPatch] | None:
    """Return patches that cover `change_mask`, or None if inference on the full frame is about as fast.

    Args:
        change_mask: The result of `compute_change_mask`.
        size_wh: The frame's size in pixels.
        stride: The side of a density cell in pixels.
        grid_px: Each network input starts at a multiple of this.
    """

    def create_patch(changed_box: PixelBox) -> RecountPatch:
        updated_box = changed_box.expand_to_grid(HALO_PX, stride, size_wh)
        return RecountPatch(changed_box, updated_box, updated_box.expand_to_grid(CONTEXT_PX, grid_px, size_wh))

    patches = [create_patch(box) for box in _find_changed_boxes(change_mask)]
    if len(patches) > _MAX_CHANGED_REGION_COUNT:
        return None
    while len(patches) > 1:
        best_pair = max(combinations(patches, 2), key=_compute_merge_saving)
        if _compute_merge_saving(best_pair) < 0:
            break
        merged = create_patch(best_pair[0].changed_box.compute_union(best_pair[1].changed_box))
        patches = [patch for patch in patches if patch not in best_pair] + [merged]
    input_area = sum(patch.input_box.area for patch in patches)
    return patches if input_area < _MAX_PATCH_AREA_FRACTION * size_wh[0] * size_wh[1] else None


def _compute_merge_saving(pair: tuple[RecountPatch, RecountPatch]) -> int:
    """Return the number of input pixels that merging `pair` saves, which can be negative."""
    first, second = pair[0].input_box, pair[1].input_box
    return first.area + second.area - first.compute_union(second).area


def _find_changed_boxes(change_mask: Frame) -> Iterable[PixelBox]:
    """Yield the bounding box of each cluster of changed samples that are within `HALO_PX` of one another."""
    kernel_side = HALO_PX // SAMPLE_PX
    dilated = cv2.dilate(change_mask, np.ones((kernel_side, kernel_side), np.uint8))
    for contour in cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        x, y, width, height = cv2.boundingRect(contour)
        dx, dy, width, height = cv2.boundingRect(change_mask[y : y + height, x : x + width])
        left, top = x + dx, y + dy
        yield PixelBox(*(SAMPLE_PX * edge for edge in (left, top, left + width, top + height)))


def _divide_ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

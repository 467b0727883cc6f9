"""Learns a camera's normal view, and compares frames with it."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from runtime.common.errors import UserError
from runtime.health.view_descriptor import (
    CELL_GRID_WH,
    DESCRIPTOR_SIZE_WH,
    MIN_CELL_DETAIL,
    GridArray,
    ViewDescriptor,
    average_per_cell,
    correlate_cells,
    estimate_shift,
    measure_edge_alignment,
    undo_shift,
)

FORMAT_VERSION = 1
MIN_MATCHED_FRACTION = 0.35
"""A view is recognized if this fraction of its landmarks match."""
# Two views show the same scene if they reach both of these thresholds.
_MIN_ALIGNED_REGION_FRACTION = 0.8
_MIN_SAME_SCENE_SHARPNESS = 0.85
_MIN_DETAILED_FRACTION = 0.25
"""If a smaller fraction of the cells have static detail, the cells with faint static texture are landmarks too."""
# The initial view averages at least this duration and this many frames, so that passers-by fade from it.
_INITIAL_DURATION_S = 30
_INITIAL_FRAME_COUNT = 10
_RECENT_TIME_CONSTANT_S = 30
_MIN_STATIC_ENERGY = 0.25
"""A cell is static if its time-averaged pattern has a larger mean square. A constant pattern has about 1."""
_MIN_MATCH_CORRELATION = 0.5
# These two thresholds are fractions of a cell's initial detail.
_LOST_DETAIL_FRACTION = 0.35
_RETAINED_DETAIL_FRACTION = 0.5
_ALIGNED_LANDMARK_FRACTION = 0.7
"""If this fraction of the landmarks match at the current shift, no other shift is tried."""
_QUANTIZATION_SCALES = {"first": 16, "recent": 16, "detail": 250, "sharpness": 100, "floor": 1}
"""The factor by which each array is multiplied before it is saved as int8, by its JSON key."""


@dataclass(frozen=True)
class ViewComparison:
    """Measures how one frame differs from a `ReferenceView`."""

    shift_xy: tuple[int, int]
    """The translation of the view, in descriptor pixels."""
    matched_fraction: float
    """The fraction of the landmarks that match the initial or the recent view."""
    lost_fraction: float
    """The fraction of the landmarks that lost their detail. The other unmatched ones show something, such as people."""
    relative_sharpness: float
    """The median ratio of current to initial sharpness over `initial_match_cells`."""
    initial_match_cells: GridArray
    lost_cells: GridArray
    landmark_cells: GridArray

    @property
    def is_stationary(self) -> bool:
        return max(map(abs, self.shift_xy)) <= 1


class ReferenceView:
    """Holds a camera's initial and recent views. Its landmarks are the cells with static detail in the initial view.

    The initial view is never updated once it is complete, so a slowly advancing cover or a sagging mount is not
    learned. The recent view follows lighting, furniture and stationary crowds. Only `monitored_cells` can be landmarks.
    """

    def __init__(self, descriptor: ViewDescriptor, monitored_cells: GridArray) -> None:
        self._monitored_cells = monitored_cells
        self._initial_pattern = descriptor.pattern.copy()
        self._recent_pattern = descriptor.pattern.copy()
        self._initial_detail = descriptor.detail.copy()
        self._initial_sharpness = descriptor.sharpness.copy()
        self._changed_cells = np.zeros_like(monitored_cells)
        self._floor_cells = np.zeros_like(monitored_cells)
        self._shift_xy = (0, 0)
        self.frame_count = 1
        self.age_s = 0.0

    @property
    def is_initializing(self) -> bool:
        """Whether frames are still being averaged into the initial view."""
        return self.age_s < _INITIAL_DURATION_S or self.frame_count < _INITIAL_FRAME_COUNT

    def compare_descriptor(self, descriptor: ViewDescriptor) -> ViewComparison:
        """Align `descriptor` with the reference, and measure which landmarks match or are lost."""
        landmarks = self._find_landmarks()
        shift_xy, initial_matches, matches = self._align_descriptor(descriptor, landmarks)
        lost_detail_threshold = np.minimum(_LOST_DETAIL_FRACTION * self._initial_detail, 1.5 * MIN_CELL_DETAIL)
        lost_cells = landmarks & ~matches & (descriptor.detail < lost_detail_threshold)
        landmarks &= initial_matches | ~self._floor_cells
        landmark_count = max(1, int(landmarks.sum()))
        sharpness_ratios = (descriptor.sharpness / np.maximum(self._initial_sharpness, 0.01))[initial_matches]
        has_enough_matches = sharpness_ratios.size > landmark_count / 5
        return ViewComparison(
            shift_xy,
            matched_fraction=(matches & landmarks).sum() / landmark_count,
            lost_fraction=(lost_cells & landmarks).sum() / landmark_count,
            relative_sharpness=float(np.median(sharpness_ratios)) if has_enough_matches else 1.0,
            initial_match_cells=initial_matches,
            lost_cells=lost_cells,
            landmark_cells=landmarks,
        )

    def update_reference(self, descriptor: ViewDescriptor, comparison: ViewComparison, elapsed_s: float) -> None:
        """Blend in the `descriptor` of a frame with no fault, captured `elapsed_s` seconds after the previous frame."""
        self._shift_xy = comparison.shift_xy
        pattern = undo_shift(descriptor.pattern, comparison.shift_xy)
        was_initializing = self.is_initializing
        self.frame_count += 1
        self.age_s += elapsed_s
        self._update_floor_cells(descriptor, comparison)
        cell_mask = (self._floor_cells | ~comparison.lost_cells).astype(np.float32)
        cell_height, cell_width = DESCRIPTOR_SIZE_WH[1] // CELL_GRID_WH[1], DESCRIPTOR_SIZE_WH[0] // CELL_GRID_WH[0]
        pixel_mask = cell_mask.repeat(cell_height, 0).repeat(cell_width, 1)
        weight = max(1 / self.frame_count, min(elapsed_s / _RECENT_TIME_CONSTANT_S, 0.5))
        self._recent_pattern += pixel_mask * weight * (pattern - self._recent_pattern)
        if was_initializing:
            self._initial_pattern += (pattern - self._initial_pattern) / self.frame_count
            self._initial_detail += (descriptor.detail - self._initial_detail) / self.frame_count
            self._initial_sharpness += (descriptor.sharpness - self._initial_sharpness) / self.frame_count

    def find_static_cells(self) -> GridArray:
        """Return a mask of the monitored cells that have a constant pattern, however faint."""
        energy = average_per_cell(self._initial_pattern * self._initial_pattern)
        return self._monitored_cells & (energy > _MIN_STATIC_ENERGY)

    def has_same_scene(self, other: "ReferenceView") -> bool:
        """Return whether `other` has this view's edges at the same positions across the frame, and is as sharp."""
        landmarks = self._find_landmarks()
        if (
            measure_edge_alignment(self._initial_pattern, other._initial_pattern, landmarks)
            < _MIN_ALIGNED_REGION_FRACTION
        ):
            return False
        sharpness_ratios = other._initial_sharpness / np.maximum(self._initial_sharpness, 0.01)
        return bool(np.median(sharpness_ratios[landmarks]) >= _MIN_SAME_SCENE_SHARPNESS)

    def is_closer_match(self, descriptor: ViewDescriptor, other: "ReferenceView") -> bool:
        """Return whether `descriptor` resembles this view more than `other`, at most of this view's landmarks."""
        landmarks = self._find_landmarks()
        own_correlations, other_correlations = (
            correlate_cells(undo_shift(descriptor.pattern, view._shift_xy), view._initial_pattern)
            for view in (self, other)
        )
        return bool(2 * np.count_nonzero(landmarks & (own_correlations > other_correlations)) > landmarks.sum())

    def to_document(self) -> dict[str, Any]:
        arrays = {
            "first": self._initial_pattern,
            "recent": self._recent_pattern,
            "detail": self._initial_detail,
            "sharpness": self._initial_sharpness,
            "floor": self._floor_cells,
        }
        encoded_arrays = {key: _encode_array(array * _QUANTIZATION_SCALES[key]) for key, array in arrays.items()}
        header = {"version": FORMAT_VERSION, "frames": self.frame_count, "age_s": self.age_s}
        return header | encoded_arrays

    @classmethod
    def from_document(cls, document: dict[str, Any], monitored_cells: GridArray) -> "ReferenceView":
        """Restore the output of `to_document`."""

        def read_array(key: str, size_wh: tuple[int, int]) -> GridArray:
            return _decode_array(document[key], size_wh) / _QUANTIZATION_SCALES[key]

        descriptor = ViewDescriptor(
            pattern=read_array("first", DESCRIPTOR_SIZE_WH),
            detail=read_array("detail", CELL_GRID_WH),
            sharpness=read_array("sharpness", CELL_GRID_WH),
            layout_contrast=1,
        )
        reference = cls(descriptor, monitored_cells)
        reference._recent_pattern = read_array("recent", DESCRIPTOR_SIZE_WH)
        reference._floor_cells = read_array("floor", CELL_GRID_WH) > 0
        reference.frame_count = int(document["frames"])
        reference.age_s = float(document["age_s"])
        return reference

    def _update_floor_cells(self, descriptor: ViewDescriptor, comparison: ViewComparison) -> None:
        """Mark the landmarks that were stationary people on plain floor, so that their departure is not a fault.

        Such a cell changes its pattern before it loses its detail. A change next to a lost cell is ignored, because it
        may be the edge of a cover.
        """
        near_lost_cells = cv2.dilate(comparison.lost_cells.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        self._changed_cells |= (descriptor.detail > _RETAINED_DETAIL_FRACTION * self._initial_detail) & ~near_lost_cells
        self._changed_cells &= ~comparison.initial_match_cells
        self._floor_cells |= self._changed_cells & comparison.lost_cells
        self._floor_cells &= ~comparison.initial_match_cells

    def _find_landmarks(self) -> GridArray:
        static_cells = self.find_static_cells()
        detailed_cells = static_cells & (self._initial_detail > MIN_CELL_DETAIL)
        is_plain = np.count_nonzero(detailed_cells) < _MIN_DETAILED_FRACTION * np.count_nonzero(self._monitored_cells)
        return static_cells if is_plain else detailed_cells

    def _align_descriptor(
        self, descriptor: ViewDescriptor, landmarks: GridArray
    ) -> tuple[tuple[int, int], GridArray, GridArray]:
        """Return the shift at which the most `landmarks` match, followed by the result of `_match_landmarks` there."""
        initial_matches, matches = self._match_landmarks(descriptor, self._shift_xy, landmarks)
        if initial_matches.sum() < _ALIGNED_LANDMARK_FRACTION * landmarks.sum():
            new_shift_xy = estimate_shift(self._initial_pattern + self._recent_pattern / 2, descriptor.pattern)
            if new_shift_xy != self._shift_xy:
                new_initial_matches, new_matches = self._match_landmarks(descriptor, new_shift_xy, landmarks)
                if new_initial_matches.sum() + new_matches.sum() > initial_matches.sum() + matches.sum():
                    return new_shift_xy, new_initial_matches, new_matches
        return self._shift_xy, initial_matches, matches

    def _match_landmarks(
        self, descriptor: ViewDescriptor, shift_xy: tuple[int, int], landmarks: GridArray
    ) -> tuple[GridArray, GridArray]:
        """Return the `landmarks` that match the initial view, and those that match the initial or the recent view."""
        pattern = undo_shift(descriptor.pattern, shift_xy)
        initial_matches = landmarks & (correlate_cells(pattern, self._initial_pattern) > _MIN_MATCH_CORRELATION)
        recent_matches = landmarks & (correlate_cells(pattern, self._recent_pattern) > _MIN_MATCH_CORRELATION)
        return initial_matches, initial_matches | recent_matches


def serialize_views(views: Sequence[ReferenceView]) -> str:
    """Return the JSON document of the first of `views`, with the others under its key `alternatives`."""
    first_document, *other_documents = (view.to_document() for view in views)
    return json.dumps(first_document | {"alternatives": other_documents})


def parse_views(text: str, monitored_cells: GridArray) -> list[ReferenceView]:
    """Restore the output of `serialize_views`. Raise `UserError` if `text` is corrupt or has another format version."""
    try:
        first_document = json.loads(text)
        if (version := first_document["version"]) != FORMAT_VERSION:
            raise UserError(
                f"the camera's saved view has format version {version}, expected {FORMAT_VERSION}",
                "upgrade l2hcount, or delete the saved view",
            )
        documents = [first_document, *first_document.get("alternatives", ())]
        return [ReferenceView.from_document(document, monitored_cells) for document in documents]
    except (ValueError, TypeError, KeyError, zlib.error):
        raise UserError("the camera's saved view is corrupt", "check that its current view is correct") from None


def _encode_array(array: GridArray) -> str:
    return base64.b64encode(zlib.compress(array.round().clip(-127, 127).astype(np.int8).tobytes())).decode()


def _decode_array(text: str, size_wh: tuple[int, int]) -> GridArray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.int8).reshape(size_wh[::-1]).astype(np.float32)

"""Detection of a recording whose camera pans, zooms or is carried, from the frames that a report samples."""

from runtime.common.types import Frame
from runtime.health.view_descriptor import (
    DESCRIPTOR_SIZE_WH,
    GridArray,
    ViewDescriptor,
    correlate_cells,
    estimate_shift,
    undo_shift,
)

_MIN_CELL_CORRELATION = 0.5
_MIN_MATCHED_FRACTION = 0.1
"""This is low, because a moving crowd may cover most of a fixed camera's view."""
_MAX_SHAKE_FRACTION = 0.04
_MIN_VIEW_CHANGE_COUNT = 2


class CameraMotionDetector:
    """Counts how often a frame no longer matches the first frame of the current view."""

    def __init__(self) -> None:
        self._reference_pattern: GridArray | None = None
        self._comparison_count = 0
        self._view_change_count = 0

    @property
    def is_moving(self) -> bool:
        """Whether the view changed repeatedly, or between the only two frames."""
        return self._view_change_count >= max(1, min(_MIN_VIEW_CHANGE_COUNT, self._comparison_count))

    def add_frame(self, frame: Frame) -> None:
        pattern = ViewDescriptor.from_frame(frame).pattern
        if self._reference_pattern is not None:
            self._comparison_count += 1
            if _is_same_view(self._reference_pattern, pattern):
                return
            self._view_change_count += 1
        self._reference_pattern = pattern


def _is_same_view(reference: GridArray, pattern: GridArray) -> bool:
    """Return whether enough cells match, either in place or after a shift of at most `_MAX_SHAKE_FRACTION`."""
    shift_xy = estimate_shift(reference, pattern)
    is_shake = all(
        abs(shift) <= _MAX_SHAKE_FRACTION * side for shift, side in zip(shift_xy, DESCRIPTOR_SIZE_WH, strict=True)
    )
    correlations = correlate_cells(reference, undo_shift(pattern, shift_xy) if is_shake else pattern)
    return bool((correlations > _MIN_CELL_CORRELATION).mean() >= _MIN_MATCHED_FRACTION)

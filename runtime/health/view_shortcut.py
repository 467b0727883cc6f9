"""Recognizes the frames that differ too little from the last trusted frame to have a fault."""

import cv2
import numpy as np

from runtime.common.types import Frame
from runtime.health.view_descriptor import DESCRIPTOR_SIZE_WH, GridArray, average_per_cell

MAX_SHORTCUT_AGE_S = 0.5
"""A frame is checked in full at least at this interval, which bounds the delay in detecting a gradual fault."""
_MAX_CHANGE_FRACTION = 0.25
"""A cell has changed if its mean absolute difference exceeds this fraction of the amplitude of its fine texture."""


def sample_gray(frame: Frame) -> Frame:
    """Return gray samples of the BGR `frame`. They are not averaged, so that even a slight blur changes them."""
    return cv2.cvtColor(cv2.resize(frame, DESCRIPTOR_SIZE_WH, interpolation=cv2.INTER_NEAREST), cv2.COLOR_BGR2GRAY)


class TrustedFrame:
    """A frame that passed the full view check, with the number of landmarks that could be lost before it would fail.

    Args:
        samples: The result of `sample_gray` for the frame.
        time_s: The frame's capture time.
        landmark_cells: A mask of the reference view's landmarks.
        spare_landmark_count: The number of landmarks that may change in any way without causing a fault.
    """

    def __init__(self, samples: Frame, time_s: float, landmark_cells: GridArray, spare_landmark_count: int) -> None:
        self._samples = samples
        self._time_s = time_s
        self._spare_landmark_count = spare_landmark_count
        texture = _measure_cell_differences(samples, cv2.blur(samples, (5, 5)))
        self._change_limits = np.where(landmark_cells, _MAX_CHANGE_FRACTION * texture, np.inf)

    def covers_frame(self, samples: Frame, time_s: float) -> bool:
        """Return whether the frame with `samples`, captured at `time_s`, is recent and similar enough to be trusted."""
        if not 0 <= time_s - self._time_s < MAX_SHORTCUT_AGE_S:
            return False
        changed_cells = _measure_cell_differences(samples, self._samples) > self._change_limits
        return int(np.count_nonzero(changed_cells)) <= self._spare_landmark_count


def _measure_cell_differences(samples: Frame, other_samples: Frame) -> GridArray:
    return average_per_cell(cv2.absdiff(samples, other_samples).astype(np.float32))

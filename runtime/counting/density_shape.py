"""Statistics of a density map's peaks, which predict how wrong its count is.

A clearly visible head is a peak of about one person. An uncertain detection is a fainter peak, and heads
that are too close to resolve form a peak of several people.
"""

import cv2
import numpy as np

from runtime.common.interval import DensityShape
from runtime.common.types import Density

_PEAK_WINDOW_CELLS_WH = (3, 3)
_PEAK_KERNEL = np.ones(_PEAK_WINDOW_CELLS_WH, np.uint8)
_MAX_FAINT_PEAK_PEOPLE = 0.5
_MIN_MERGED_PEAK_PEOPLE = 1.1


def measure_density_shape(density: Density, crowding: float) -> DensityShape:
    """Return the shape of `density`, whose `DensityStats.crowding` is `crowding`."""
    window_people = cv2.boxFilter(density, -1, _PEAK_WINDOW_CELLS_WH, normalize=False)
    peak_people = cv2.dilate(window_people, _PEAK_KERNEL)
    return DensityShape(
        crowding=crowding,
        faint_count=float((density * (peak_people < _MAX_FAINT_PEAK_PEOPLE)).sum()),
        merged_count=float((density * (peak_people > _MIN_MERGED_PEAK_PEOPLE)).sum()),
    )

"""Per-frame checks that return quality flags: reasons why a count may be unreliable."""

from collections.abc import Callable

import cv2
import numpy as np

from runtime.common.interval import DensityShape
from runtime.common.quality_flags import QualityFlag
from runtime.common.resize import downscale_frame, fit_inside
from runtime.common.types import Frame
from runtime.counting.scene_model import SceneEstimate
from runtime.counting.size_selector import BELOW_BASE_SIDE_PX, DensityStats

TOO_DARK = QualityFlag(
    "too_dark", "the image is too dark to see everybody; add light, or turn on the camera's night mode"
)
HEADS_TOO_SMALL = QualityFlag(
    "heads_too_small", "heads are too small to tell apart, so there may be more; zoom in, or use more pixels"
)
AERIAL_VIEW = QualityFlag(
    "aerial_view", "this looks like a view from high above, in which most people are missed; zoom in, or move closer"
)
CROWD_MISSED = QualityFlag(
    "crowd_missed", "this looks like a much larger crowd than was counted; check this view by eye"
)
CROSS_CHECK_HIGHER = QualityFlag(
    "cross_check_higher", "the two models disagree: the other counts more; check this view by eye"
)
CROSS_CHECK_LOWER = QualityFlag(
    "cross_check_lower", "the two models disagree: the other counts fewer; check this view by eye"
)

_MIN_BRIGHT_GRAY_LEVEL = 48
_MIN_BRIGHT_PIXEL_FRACTION = 0.02
_MAX_RESOLVABLE_CROWDING = 0.9  # in people per 8x8 pixels
# These two tolerances are set so that well under a tenth of the accurate counts of unseen views are flagged.
_COUNT_TOLERANCE_FRACTION = 0.25
_COUNT_TOLERANCE_PEOPLE = 3
_MIN_AERIAL_SCORE = 0.55
_MIN_AERIAL_FAINT_FRACTION = 0.3
_MIN_MISSED_CROWD_PEOPLE = 100
_MIN_MISSED_CROWD_RATIO = 3
_ROTATION_GAIN_FACTOR = 1.5
_ROTATION_GAIN_PEOPLE = 2
_ROTATE_CODES_BY_DEGREES = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


def check_brightness(frame: Frame) -> list[QualityFlag]:
    """Flag `frame` if fewer than `_MIN_BRIGHT_PIXEL_FRACTION` of its pixels reach `_MIN_BRIGHT_GRAY_LEVEL`."""
    step_px = max(1, max(frame.shape) // 64)
    gray = cv2.cvtColor(frame[::step_px, ::step_px], cv2.COLOR_BGR2GRAY)
    bright_fraction = np.count_nonzero(gray >= _MIN_BRIGHT_GRAY_LEVEL) / gray.size
    return [TOO_DARK] if bright_fraction < _MIN_BRIGHT_PIXEL_FRACTION else []


def check_crowding(crowding: float) -> list[QualityFlag]:
    """Flag a crowd whose `DensityStats.crowding` is too high for the network to resolve individual heads."""
    return [HEADS_TOO_SMALL] if crowding > _MAX_RESOLVABLE_CROWDING else []


def check_scene(scene: SceneEstimate, count: float, get_shape: Callable[[], DensityShape]) -> list[QualityFlag]:
    """Flag `count` if, according to the scene model, it probably omits most of the people.

    A steep, close camera can have a high `aerial_score`, but its density map consists of distinct peaks. `get_shape`
    measures that map, and is called only for such a score.
    """
    if scene.aerial_score > _MIN_AERIAL_SCORE and get_shape().faint_count >= _MIN_AERIAL_FAINT_FRACTION * count:
        return [AERIAL_VIEW]
    is_crowd_missed = scene.people_count > max(_MIN_MISSED_CROWD_PEOPLE, _MIN_MISSED_CROWD_RATIO * count)
    return [CROWD_MISSED] if is_crowd_missed else []


def check_model_agreement(count: float, other_count: float) -> list[QualityFlag]:
    """Flag a disagreement between two models' counts of one frame."""
    tolerance_people = max(_COUNT_TOLERANCE_FRACTION * max(count, other_count), _COUNT_TOLERANCE_PEOPLE)
    if abs(count - other_count) <= tolerance_people:
        return []
    return [CROSS_CHECK_HIGHER if other_count > count else CROSS_CHECK_LOWER]


def check_orientation(frame: Frame, count: float, compute_stats: Callable[[Frame], DensityStats]) -> list[QualityFlag]:
    """Flag `frame` if a rotation by a multiple of 90 degrees yields far more heads than `count`.

    Args:
        frame: The unrotated frame.
        count: The network's count for `frame`.
        compute_stats: Runs the same network on a rotated frame.
    """
    size_wh = fit_inside((frame.shape[1], frame.shape[0]), (BELOW_BASE_SIDE_PX, BELOW_BASE_SIDE_PX))
    downscaled = downscale_frame(frame, size_wh)
    best_head_count, best_degrees = max(
        (compute_stats(cv2.rotate(downscaled, rotate_code)).head_count, degrees)
        for degrees, rotate_code in _ROTATE_CODES_BY_DEGREES.items()
    )
    if best_head_count < _ROTATION_GAIN_FACTOR * count + _ROTATION_GAIN_PEOPLE:
        return []
    return [QualityFlag("not_upright", f"people are not upright; rotate the image {best_degrees} degrees clockwise")]

"""Drawing of counting lines on a frame."""

from collections.abc import Iterable

import cv2
import numpy as np

from runtime.common.types import Frame
from runtime.counting.visualization import compute_text_scale, draw_label
from runtime.pipeline.observation import LineOverlay

_LINE_BGR = (80, 255, 255)
_BORDER_BGR = (0, 0, 0)
_ARROW_LENGTH_PX = 36


def draw_lines(frame: Frame, lines: Iterable[LineOverlay]) -> None:
    """Draw `lines` on `frame` in place, each with its totals and an arrow that points in the `in` direction."""
    scale = compute_text_scale(frame)
    thickness = max(1, round(2 * scale))
    for line in lines:
        points = np.multiply(line.points, frame.shape[1::-1])
        middle_index = (len(points) - 1) // 2
        segment_start, segment_end = points[middle_index], points[middle_index + 1]
        direction = (segment_end - segment_start) / np.hypot(*(segment_end - segment_start))
        arrow_tail = (segment_start + segment_end) / 2
        arrow_tip = arrow_tail + _ARROW_LENGTH_PX * scale * np.array([direction[1], -direction[0]])
        for color, width in ((_BORDER_BGR, thickness + 2), (_LINE_BGR, thickness)):
            cv2.polylines(frame, [points.round().astype(np.int32)], False, color, width, cv2.LINE_AA)
            cv2.arrowedLine(
                frame, _round_point(arrow_tail), _round_point(arrow_tip), color, width, cv2.LINE_AA, tipLength=0.35
            )
        draw_label(frame, f"{line.name}: {line.totals_label}", _round_point(points[-1]), 0.7 * scale)


def _round_point(point: np.ndarray) -> tuple[int, int]:
    return round(point[0]), round(point[1])

"""Rendering of counted frames as small, annotated JPEG images, optionally blurred so that nobody is recognizable."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from runtime.common.types import Frame
from runtime.config.geometry import Vertices
from runtime.outputs.frame_rendering import create_canvas, encode_jpeg
from runtime.outputs.line_drawing import draw_lines
from runtime.pipeline.observation import PreviewFrame

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

ImageMode = Literal["blurred", "sharp", "none"]

_HEAD_BGR = (0, 230, 255)
_ZONE_BGR = (255, 220, 80)
_BORDER_BGR = (20, 20, 20)


def render_heads_jpeg(frame: Frame, result: "Result", zone_polygons: Iterable[Vertices], is_blurred: bool) -> bytes:
    """Return the frame as JPEG, with a dot on each head and the outlines of the normalized `zone_polygons`."""
    canvas = create_canvas(frame, is_blurred)
    size_wh = np.array(canvas.shape[1::-1])
    polygons_px = [(np.array(polygon) * (size_wh - 1)).round().astype(np.int32) for polygon in zone_polygons]
    heads_px = np.reshape(result.heads, (-1, 2)) / (result.image_wh or result.size_wh) * size_wh
    radius_px = 6 if len(heads_px) < 50 else 4 if len(heads_px) < 300 else 2
    for color, thickness in ((_BORDER_BGR, 5), (_ZONE_BGR, 3)):
        cv2.polylines(canvas, polygons_px, True, color, thickness, cv2.LINE_AA)
    for x, y in heads_px.round().astype(int).tolist():
        cv2.circle(canvas, (x, y), radius_px + 1, _BORDER_BGR, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, (x, y), radius_px, _HEAD_BGR, cv2.FILLED, cv2.LINE_AA)
    return encode_jpeg(canvas)


def render_lines_jpeg(preview_frame: PreviewFrame, is_blurred: bool) -> bytes:
    """Return the frame as JPEG, with its counting lines and their totals."""
    canvas = create_canvas(preview_frame.captured_frame.frame, is_blurred)
    draw_lines(canvas, preview_frame.lines)
    return encode_jpeg(canvas)

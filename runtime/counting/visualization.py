"""Heat maps and text labels for displaying a result on its frame."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from runtime.common.interval import format_interval
from runtime.common.resize import fit_inside
from runtime.common.rounding import format_rounded_count
from runtime.common.types import Density, Frame

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

SINGLE_HEAD_PEAK_DENSITY = 0.15  # in people per cell
_MIN_TEXT_SCALE = 0.4
_INTERVAL_TEXT_RATIO = 0.7  # of the count's text scale
_FLAG_TEXT_RATIO = 0.55  # of the count's text scale
_MAX_CHARACTER_WIDTH_PX = 19  # of a sentence's average character, at a text scale of 1
_OUTLINE_BGR = (255, 220, 80)
_SAMPLES_PER_CELL = 4  # along each side
_STRIP_HEIGHT_PX = 32
_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1)
_OPACITY_BY_LEVEL = (_LEVELS / 255 - 0.12).clip(0, 0.6)
_TRANSPARENCY_BY_LEVEL = (255 * (1 - _OPACITY_BY_LEVEL)).round().astype(np.uint8)
_BGR_BY_LEVEL = cv2.applyColorMap(_LEVELS, cv2.COLORMAP_TURBO)
_PREMULTIPLIED_BGR_BY_LEVEL = (_BGR_BY_LEVEL * _OPACITY_BY_LEVEL[..., None]).round().astype(np.uint8)


def draw_heat_map(frame: Frame, result: Result) -> Frame:
    """Return a copy of `frame` with the density map overlaid, and the count and interval in the top left corner."""
    image = _overlay_density(frame, result)

    count_text = "1 person" if round(result.count) == 1 else f"{result.count:,.0f} people"
    count_scale = compute_text_scale(image)
    bottom_y = draw_label(image, count_text, (0, 0), count_scale)
    if result.interval:
        interval_scale = max(_MIN_TEXT_SCALE, _INTERVAL_TEXT_RATIO * count_scale)
        draw_label(image, format_interval(result.interval), (0, bottom_y), interval_scale)
    return image


def annotate_photo(frame: Frame, result: Result, outlines: Iterable[Sequence[tuple[float, float]]] = ()) -> Frame:
    """Return a copy of `frame` for publication, with the density map, the rounded count and the quality flags.

    `outlines` are polygons to draw, in fractions of the frame's width and height.
    """
    image = _overlay_density(frame, result)
    count_scale = compute_text_scale(image)
    polygons_px = [np.multiply(polygon, image.shape[1::-1]).round().astype(np.int32) for polygon in outlines]
    cv2.polylines(image, polygons_px, True, _OUTLINE_BGR, max(1, round(2 * count_scale)), cv2.LINE_AA)
    flag_scale = max(_MIN_TEXT_SCALE, _FLAG_TEXT_RATIO * count_scale)
    paragraphs = [(format_rounded_count(result.count, result.interval), count_scale)]
    paragraphs += [(f"In doubt: {message}", flag_scale) for message in result.doubts]
    bottom_y = 0
    for text, scale in paragraphs:
        for line in textwrap.wrap(text, max(1, int(image.shape[1] / (_MAX_CHARACTER_WIDTH_PX * scale)) - 1)):
            bottom_y = draw_label(image, line, (0, bottom_y), scale)
    return image


def compute_heat_levels(density: Density, min_full_scale: float, full_scale_percentile: float) -> Frame:
    """Return `density` as gray levels from 0 to 255, on a square root scale.

    Level 255 is the `full_scale_percentile` of `density`, or `min_full_scale` people per cell if that is higher.
    """
    rank = round(full_scale_percentile / 100 * (density.size - 1))
    full_scale = max(min_full_scale, float(np.partition(density, rank, axis=None)[rank]))
    return (255 * np.sqrt((density / full_scale).clip(0, 1))).astype(np.uint8)


def _overlay_density(frame: Frame, result: Result) -> Frame:
    """Return `frame` blended with the heat map of `result`.

    The heat map is smooth, so it is colored at a low resolution, and its premultiplied colors are then upscaled.
    """
    height, width = frame.shape[:2]
    levels = compute_heat_levels(result.density, SINGLE_HEAD_PEAK_DENSITY, 99.5)
    row_count, column_count = levels.shape
    padded_wh = round(width * column_count / result.extent_wh[0]), round(height * row_count / result.extent_wh[1])
    sampled_wh = fit_inside(padded_wh, (_SAMPLES_PER_CELL * column_count, _SAMPLES_PER_CELL * row_count))
    levels = cv2.resize(levels, sampled_wh, interpolation=cv2.INTER_CUBIC)
    transparency = cv2.resize(cv2.LUT(levels, _TRANSPARENCY_BY_LEVEL), padded_wh)[:height, :width]
    image = cv2.resize(cv2.applyColorMap(levels, _PREMULTIPLIED_BGR_BY_LEVEL), padded_wh)[:height, :width]
    for top in range(0, height, _STRIP_HEIGHT_PX):  # A full-size temporary costs more in page faults than the blend.
        rows = slice(top, top + _STRIP_HEIGHT_PX)
        weights = cv2.cvtColor(transparency[rows], cv2.COLOR_GRAY2BGR)
        cv2.add(image[rows], cv2.multiply(frame[rows], weights, scale=1 / 255), dst=image[rows])
    return np.ascontiguousarray(image)


def compute_text_scale(image: Frame) -> float:
    """Return an OpenCV font scale that is proportional to the longer side of `image`."""
    return max(_MIN_TEXT_SCALE, max(image.shape[:2]) / 900)


def draw_label(image: Frame, text: str, top_left_xy: tuple[int, int], scale: float) -> int:
    """Draw white `text` on a darkened box, and return the y of the box's bottom edge in pixels.

    The box is shifted from `top_left_xy` as far as is needed to fit inside `image`.
    """
    thickness = max(1, round(1.6 * scale))
    margin = round(10 * scale)
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, thickness)
    left = max(0, min(top_left_xy[0], image.shape[1] - width - 2 * margin))
    top = max(0, min(top_left_xy[1], image.shape[0] - height - 2 * margin))
    image[top : top + height + 2 * margin, left : left + width + 2 * margin] //= 4
    origin_xy = left + margin, top + margin + height
    cv2.putText(image, text, origin_xy, cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), thickness, cv2.LINE_AA)
    return top + height + 2 * margin

"""Tests of the heat map overlay."""

import cv2
import numpy as np
import pytest

from runtime.counting.predictor import Result
from runtime.counting.visualization import SINGLE_HEAD_PEAK_DENSITY, compute_heat_levels, draw_heat_map

LABEL_HEIGHT_PX = 40


@pytest.mark.parametrize("cell_px", [2, 8, 15])
def test_overlay_matches_blending_at_full_resolution(cell_px):
    random = np.random.default_rng(0)
    density = cv2.GaussianBlur((random.random((40, 50)) > 0.98).astype(np.float32), None, 1)
    height, width = 40 * cell_px - 1, 49 * cell_px + 1  # The frame ends inside the last row and column of cells.
    frame = random.integers(0, 256, (height, width, 3), np.uint8)
    original_frame = frame.copy()
    levels = compute_heat_levels(density, SINGLE_HEAD_PEAK_DENSITY, 99.5)
    levels = cv2.resize(levels, None, fx=cell_px, fy=cell_px, interpolation=cv2.INTER_CUBIC)[:height, :width]
    opacity = (levels[..., None] / 255 - 0.12).clip(0, 0.6)
    expected = opacity * cv2.applyColorMap(levels, cv2.COLORMAP_TURBO) + (1 - opacity) * frame
    image = draw_heat_map(frame, Result(1, density, (width / cell_px, height / cell_px)))
    errors = np.abs(image - expected)[LABEL_HEIGHT_PX:]
    assert errors.mean() < 0.6 and errors.max() < 12
    assert np.array_equal(frame, original_frame)


def test_empty_density_leaves_the_frame_unchanged_below_the_label():
    frame = np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)
    image = draw_heat_map(frame, Result(0, np.zeros((12, 20), np.float32), (20, 12)))
    assert np.array_equal(image[LABEL_HEIGHT_PX:], frame[LABEL_HEIGHT_PX:])

"""Tests of head localization on synthetic density maps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from runtime.counting.localization import PeakBasins, find_heads

EXTENT_WH = (20, 12)
IMAGE_WH = (160, 96)


def render_density(points_xy, masses=None, sigma_cells=0.75):
    """Return a map with stride 8 that has a Gaussian at each of `points_xy`, which are in pixels."""
    ys, xs = np.indices(EXTENT_WH[::-1]) + 0.5
    blobs = [np.exp(-((xs - x / 8) ** 2 + (ys - y / 8) ** 2) / (2 * sigma_cells**2)) for x, y in points_xy]
    masses = masses or [1] * len(points_xy)
    return sum(mass * blob / blob.sum() for mass, blob in zip(masses, blobs, strict=True)).astype(np.float32)


def sort_by_x(points_xy):
    return points_xy[np.argsort(points_xy[:, 0])]


def test_find_heads_returns_subcell_positions_in_image_pixels():
    points_xy = np.array([[20, 30], [51, 32], [100, 70], [146, 13]])
    heads_xy = find_heads(render_density(points_xy), EXTENT_WH, (320, 192))
    assert sort_by_x(heads_xy) == pytest.approx(2 * points_xy, abs=2)


def test_find_heads_separates_merged_peaks():
    points_xy = np.array([[70, 48], [80, 48], [90, 48]])
    assert sort_by_x(find_heads(render_density(points_xy), EXTENT_WH, IMAGE_WH)) == pytest.approx(points_xy, abs=4)


def test_find_heads_returns_one_position_for_wide_peak():
    heads_xy = find_heads(render_density([[80, 48]], sigma_cells=3), EXTENT_WH, IMAGE_WH)
    assert heads_xy == pytest.approx(np.array([[80, 48]]), abs=1)


def test_explicit_head_count_adds_weak_peaks_in_mass_order():
    density = render_density([[130, 70], [20, 30], [70, 20]], [0.8, 0.1, 1.0])
    assert len(find_heads(density, EXTENT_WH, IMAGE_WH)) == 2
    expected_xy = np.array([[70, 20], [130, 70], [20, 30]])
    assert find_heads(density, EXTENT_WH, IMAGE_WH, head_count=3) == pytest.approx(expected_xy, abs=2)


def test_heads_are_distributed_by_mass_in_map_without_peaks():
    density = np.zeros((40, 60), np.float32)
    density[:, :20] = 1.5
    density[:, 40:] = 0.25
    heads = PeakBasins(density).locate_heads(1400)
    assert np.histogram(heads.xy[:, 0], [0, 10, 20, 40, 60])[0] == pytest.approx([600, 600, 0, 200], abs=12)
    assert heads.mass == pytest.approx(1, abs=0.01)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    arrays(np.float32, st.tuples(st.integers(1, 9), st.integers(1, 9)), elements=st.floats(0, 4, width=32)),
    st.none() | st.integers(0, 200),
)
def test_find_heads_returns_requested_count_within_image_bounds(density, head_count):
    row_count, column_count = density.shape
    heads_xy = find_heads(density, (column_count - 0.5, row_count), (100, 50), head_count)
    expected_count = round(float(density.sum())) if head_count is None else head_count
    assert heads_xy.shape == (expected_count, 2)
    assert ((heads_xy >= 0) & (heads_xy < (100, 50))).all()

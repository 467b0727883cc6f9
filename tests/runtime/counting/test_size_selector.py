"""Tests of frame resizing and of inference resolution selection."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Counter
from runtime.common.resize import downscale_frame, fit_inside
from runtime.counting.size_selector import CHECK_INTERVAL_FRAMES, MAX_CROWDING, DensityStats, InputSizeSelector

SIZE_STRATEGY = st.tuples(st.integers(1, 600), st.integers(1, 600))
UHD_WH = (3840, 2160)


def create_stats_provider(base_crowding):
    """Return a provider whose crowding is `base_crowding` at a width of 1024 px, and inversely proportional to area."""
    return lambda size_wh: DensityStats(base_crowding * (1024 / size_wh[0]) ** 2, head_count=100)


@given(SIZE_STRATEGY, SIZE_STRATEGY)
def test_fit_inside_preserves_aspect_ratio_without_upscaling(frame_wh, box_wh):
    width, height = fit_inside(frame_wh, box_wh)
    assert 1 <= width <= min(frame_wh[0], box_wh[0])
    assert 1 <= height <= min(frame_wh[1], box_wh[1])
    assert abs(width * frame_wh[1] - height * frame_wh[0]) <= max(frame_wh)
    assert downscale_frame(np.zeros((*frame_wh[::-1], 3), np.uint8), (width, height)).shape == (height, width, 3)


def test_downscale_frame_avoids_aliasing():
    stripes = np.zeros((400, 800, 3), np.uint8)
    stripes[:, ::2] = 200
    assert np.abs(downscale_frame(stripes, (170, 85)).astype(int) - 100).max() <= 1


@pytest.mark.parametrize("stride", [1, 4, 8])
def test_crowding_is_independent_of_stride(stride):
    density = np.full((256 // stride, 256 // stride), 0.3 * (stride / 8) ** 2, np.float32)
    assert DensityStats.from_density(density, stride).crowding == pytest.approx(0.3, 1e-3)


@pytest.mark.parametrize(
    ("base_crowding", "expected_width"), [(0, 1024), (0.28, 1024), (0.5, 1440), (1, 2048), (30, 3840)]
)
def test_resolution_increases_with_crowding(base_crowding, expected_width):
    assert InputSizeSelector(3840).select_size_wh(UHD_WH, create_stats_provider(base_crowding))[0] == expected_width


@pytest.mark.parametrize(
    ("frame_wh", "expected_width"), [((320, 240), 451), ((640, 480), 640), ((1920, 1080), 1920), (UHD_WH, 2880)]
)
def test_added_heads_increase_resolution_except_when_upscaling_beyond_400_px(frame_wh, expected_width):
    def compute_stats(size_wh):
        return DensityStats(crowding=0.1, head_count=min(size_wh[0], 2048) / 10)

    selector = InputSizeSelector(3840, allow_upscale=True)
    assert selector.select_size_wh(frame_wh, compute_stats)[0] == expected_width


@pytest.mark.parametrize(("base_crowding", "expected_sizes"), [(0.1, [(640, 480)]), (0.2, [(640, 480), (902, 677)])])
def test_vga_frame_needs_second_inference_only_if_crowded(base_crowding, expected_sizes):
    evaluated_sizes = []

    def record_size(size_wh):
        evaluated_sizes.append(size_wh)
        return create_stats_provider(base_crowding)(size_wh)

    selected_wh = InputSizeSelector(3840, allow_upscale=True).select_size_wh((640, 480), record_size)
    assert sorted({*evaluated_sizes, selected_wh}) == expected_sizes


@given(SIZE_STRATEGY, st.integers(1, 1500))
def test_evaluated_sizes_are_within_reported_range(base_wh, max_side):
    frame_wh = 3 * base_wh[0], 3 * base_wh[1]
    evaluated_sizes = []

    def record_size(size_wh):
        evaluated_sizes.append(size_wh)
        return DensityStats(9, 9)

    selector = InputSizeSelector(max_side, allow_upscale=True)
    selected_wh = selector.select_size_wh(frame_wh, record_size)
    min_wh, typical_wh, max_wh = selector.get_size_range_wh(frame_wh)
    for size_wh in (*evaluated_sizes, selected_wh, typical_wh):
        assert np.all(np.less_equal(min_wh, size_wh) & np.less_equal(size_wh, max_wh))
    assert max(max_wh) <= max_side
    assert max(max_wh) <= 1024 or max_wh <= frame_wh


def test_decode_size_is_full_resolution_only_when_check_is_due():
    selector = InputSizeSelector(3840)
    decode_sizes = []
    for _ in range(CHECK_INTERVAL_FRAMES + 2):
        decode_sizes.append(selector.get_decode_size_wh(UHD_WH))
        selector.select_size_wh(UHD_WH, create_stats_provider(0), decode_sizes[-1])
    assert set(decode_sizes) == {UHD_WH, (1024, 576)}
    assert decode_sizes.count(UHD_WH) == 2


def test_small_frame_is_upscaled_only_for_small_heads(demo_frame):
    counter = Counter()
    result = counter.count(cv2.resize(demo_frame, (160, 120), interpolation=cv2.INTER_AREA))
    assert result.size_wh[0] > 160
    assert result.count == pytest.approx(7, abs=2.5)
    assert len(result.heads) == round(result.count)
    assert all(0 <= x < 160 and 0 <= y < 120 for x, y in result.heads)
    assert counter.count(demo_frame[100:330, 400:700]).size_wh == (300, 230)


def test_single_candidate_is_selected_without_inference():
    assert InputSizeSelector(3840, allow_upscale=True).select_size_wh((1024, 768), None) == (1024, 768)
    assert InputSizeSelector(3840).select_size_wh((320, 240), None) == (320, 240)
    assert InputSizeSelector(3840, (1280, 1280)).select_size_wh(UHD_WH, None) == (1280, 720)


def test_hysteresis_prevents_oscillation_and_allows_sustained_change():
    selector = InputSizeSelector(3840)
    rng = np.random.default_rng(0)

    def simulate_widths(mean_crowding, check_count):
        return [
            selector.select_size_wh(UHD_WH, create_stats_provider(mean_crowding * rng.uniform(0.85, 1.15)))[0]
            for _ in range(check_count * CHECK_INTERVAL_FRAMES)
        ]

    assert np.count_nonzero(np.diff(simulate_widths(MAX_CROWDING, 200))) <= 1
    assert simulate_widths(0.9, 2)[-1] == 2048
    assert simulate_widths(0.05, 2)[-1] == 1024


def test_count_is_independent_of_source_resolution(demo_frame):
    counter = Counter()
    result = counter.count(cv2.resize(demo_frame, (2560, 1920)))
    assert result.size_wh == (1024, 768)
    assert result.count == pytest.approx(counter.count(demo_frame).count, abs=1.5)


def test_wide_sparse_frame_selects_higher_resolution(demo_frame):
    counter = Counter()
    tile = demo_frame[120:360]
    result = counter.count(np.tile(tile, (1, 4, 1)))
    assert result.size_wh[0] > 1024
    assert result.count == pytest.approx(4 * counter.count(tile).count, rel=0.15)


@pytest.mark.parametrize("previous_wh", [None, UHD_WH, (1920, 1080)])
def test_frame_after_failed_selection_gets_valid_resolution(previous_wh):
    def raise_inference_error(size_wh):
        raise RuntimeError("inference failed")

    selector = InputSizeSelector(2048)
    if previous_wh:
        selector.select_size_wh(previous_wh, create_stats_provider(0))
    with pytest.raises(RuntimeError):
        selector.select_size_wh((2560, 1440), raise_inference_error)
    next_wh = previous_wh or (2560, 1440)
    assert selector.select_size_wh(next_wh, create_stats_provider(0)) == (1024, 576)

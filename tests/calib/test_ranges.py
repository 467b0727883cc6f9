import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.calibration import calibrate_model
from calib.ranges import (
    CALIBRATION_METHODS,
    PERCENTILE,
    ActivationStats,
    compute_entropy_threshold,
    compute_min_max_threshold,
    compute_percentile_threshold,
)
from runtime.backends.model_file import ModelFile


def accumulate_statistics(*batches):
    statistics = ActivationStats()
    for values in batches:
        statistics.add_values(np.asarray(values, np.float32).reshape(1, 1, -1))
    return statistics


@given(st.lists(st.floats(0.01, 1000), min_size=1, max_size=4))
def test_percentile_threshold_is_correct_across_batches_of_different_scales(scales):
    batches = [np.random.default_rng(0).normal(0, scale, 100_000) for scale in scales]
    statistics, magnitudes = accumulate_statistics(*batches), np.abs(np.concatenate(batches))
    assert statistics.histogram.sum() == len(magnitudes)
    assert compute_min_max_threshold(statistics) == pytest.approx(magnitudes.max())
    bounds = np.percentile(magnitudes, [PERCENTILE - 0.001, 100])
    assert 0.99 * bounds[0] <= compute_percentile_threshold(statistics) <= 1.01 * bounds[1]


def test_entropy_threshold_clips_single_outlier():
    activations = np.random.default_rng(0).normal(size=500_000).clip(0)
    assert 3 < compute_entropy_threshold(accumulate_statistics(activations, [30])) < 8


def test_calibration_on_empty_scene_never_narrows_ranges(tmp_path, small_stress_frames):
    calibrate_model(None, [np.full((96, 128, 3), 90, np.uint8)], tmp_path / "site.onnx")
    shipped_calibration, site_calibration = (
        ModelFile.load(path).info.calibration for path in (None, tmp_path / "site.onnx")
    )
    assert site_calibration.method in CALIBRATION_METHODS
    assert site_calibration.ranges.keys() == shipped_calibration.ranges.keys()
    for tensor, (low, high) in shipped_calibration.ranges.items():
        assert site_calibration.ranges[tensor][0] <= low
        assert site_calibration.ranges[tensor][1] >= high

"""Tests of the coverage of fitted intervals, on seeded synthetic errors."""

from dataclasses import replace

import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.common.interval import EMPTY_SHAPE, IntervalCalibration
from train.evaluation.intervals import InsufficientDataError, IntervalRecord, fit_interval_calibration


def generate_records(rng, image_count, set_name="a", noise=0.1, bias=0.0, has_other_count=False):
    """Return records whose heavy-tailed error grows with crowding and with the disagreement of `other_count`."""
    counts = np.exp(rng.uniform(np.log(50), np.log(3000), image_count))
    crowding, disagreement = rng.uniform(0, 1, image_count), rng.uniform(0, 0.5, image_count)
    scales = noise * np.exp(1.5 * (crowding - 0.5) + 4 * has_other_count * (disagreement - 0.25))
    true_counts = (counts * np.exp(bias + scales * rng.standard_t(4, image_count))).round()
    other_counts = counts * np.exp(disagreement) if has_other_count else [None] * image_count
    shapes = [EMPTY_SHAPE._replace(crowding=value) for value in crowding]
    return [IntervalRecord(set_name, *row) for row in zip(true_counts, counts, shapes, other_counts, strict=True)]


def predict_intervals(calibration, records):
    return np.array(
        [calibration.predict_interval(record.count, record.density_shape, record.other_count) for record in records]
    )


def measure_coverage(calibration, records):
    lows, highs = predict_intervals(calibration, records).T
    true_counts = np.array([record.true_count for record in records])
    return np.mean((lows <= true_counts) & (true_counts <= highs))


@pytest.mark.parametrize("seed", range(4))
def test_overall_coverage_is_near_the_target_for_a_biased_model(seed):
    rng = np.random.default_rng(seed)
    calibration = fit_interval_calibration(generate_records(rng, 1500, bias=0.05))
    assert measure_coverage(calibration, generate_records(rng, 4000, bias=0.05)) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_coverage_is_near_the_target_for_sparse_and_crowded_images(seed):
    rng = np.random.default_rng(seed)
    calibration = fit_interval_calibration(generate_records(rng, 1500))
    records = generate_records(rng, 4000)
    assert measure_coverage(calibration, records) == pytest.approx(0.8, abs=0.03)
    for subset in (
        [record for record in records if record.density_shape.crowding < 0.3],
        [record for record in records if record.density_shape.crowding > 0.7],
    ):
        assert measure_coverage(calibration, subset) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize(("image_count", "trial_count"), [(4, 400), (6, 400), (20, 100), (50, 40)])
def test_mean_coverage_reaches_the_target_with_few_images(image_count, trial_count):
    rng = np.random.default_rng(0)
    coverages = [
        measure_coverage(fit_interval_calibration(generate_records(rng, image_count)), generate_records(rng, 100))
        for _ in range(trial_count)
    ]
    assert 0.78 < np.mean(coverages) < 0.88


@pytest.mark.parametrize(("image_count", "expected_rank"), [(4, 4), (5, 5), (9, 8), (10, 9), (19, 16)])
def test_quantile_has_the_finite_sample_correction(image_count, expected_rank):
    records = [IntervalRecord("a", 100 + error, 100, EMPTY_SHAPE) for error in range(1, image_count + 1)]
    assert fit_interval_calibration(records).predict_interval(100, EMPTY_SHAPE)[1] == 100 + expected_rank


def test_sets_have_equal_weight_regardless_of_size():
    rng = np.random.default_rng(0)
    records = generate_records(rng, 2000, "accurate", noise=0.05) + generate_records(rng, 200, "noisy", noise=0.3)
    calibration = fit_interval_calibration(records)
    coverages = [measure_coverage(calibration, generate_records(rng, 3000, noise=noise)) for noise in (0.05, 0.3)]
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.04)
    assert (calibration.source, calibration.image_count) == ("accurate, noisy", 2200)


def test_coverage_holds_with_and_without_the_other_count():
    rng = np.random.default_rng(0)
    calibration = fit_interval_calibration(generate_records(rng, 1500, has_other_count=True))
    records = generate_records(rng, 4000, has_other_count=True)
    disagreeing = [record for record in records if record.other_count > 1.5 * record.count]
    assert measure_coverage(calibration, disagreeing) == pytest.approx(0.8, abs=0.06)
    assert measure_coverage(calibration, [replace(record, other_count=None) for record in disagreeing]) < 0.7
    for subset in (records, [replace(record, other_count=None) for record in records]):
        assert measure_coverage(calibration, subset) == pytest.approx(0.8, abs=0.03)


def test_only_the_upper_bound_widens_where_faint_peaks_predict_missed_people():
    rng = np.random.default_rng(0)
    shapes = [EMPTY_SHAPE._replace(faint_count=faint_count) for faint_count in (0, 40)]
    records = [
        IntervalRecord("a", round(rng.normal(100, 8) + rng.uniform(0, 2) * shape.faint_count), 100, shape)
        for shape in shapes * 300
    ]
    calibration = fit_interval_calibration(records)
    (clear_low, clear_high), (faint_low, faint_high) = (calibration.predict_interval(100, shape) for shape in shapes)
    assert clear_low == pytest.approx(90, abs=6) and clear_high == pytest.approx(110, abs=4)
    assert faint_low >= clear_low and faint_high == pytest.approx(172, abs=8)


def test_outliers_widen_intervals_by_less_than_15_percent():
    records = generate_records(np.random.default_rng(0), 500)
    outliers = [IntervalRecord("a", 750, 0.1, EMPTY_SHAPE)] * 3
    before, after = (
        np.diff(predict_intervals(fit_interval_calibration(subset), records)).mean()
        for subset in (records, records + outliers)
    )
    assert after < 1.15 * before


def test_calibration_from_identical_records_round_trips_through_json():
    calibration = fit_interval_calibration([IntervalRecord("a", 3, 3, EMPTY_SHAPE, 3)] * 60)
    assert calibration.predict_interval(3, EMPTY_SHAPE, 3) == [3, 3]
    assert IntervalCalibration.model_validate_json(calibration.model_dump_json()) == calibration


@pytest.mark.parametrize(
    ("records", "expected_message"),
    [
        ([], "at least 4 held-out labelled images, got 0"),
        ([IntervalRecord("a", 5, 4, EMPTY_SHAPE)] * 3, "got 3"),
        ([IntervalRecord("a", 0, 0.1, EMPTY_SHAPE)] * 20, "none of the 20"),
        (
            [IntervalRecord("a", 5, 4, EMPTY_SHAPE)] * 20 + [IntervalRecord("b", 5, 4, EMPTY_SHAPE)],
            r"set b has too few images \(1\)",
        ),
    ],
)
def test_insufficient_records_are_rejected(records, expected_message):
    with pytest.raises(InsufficientDataError, match=expected_message):
        fit_interval_calibration(records)


@pytest.mark.parametrize("count", [-1, np.nan, np.inf])
def test_invalid_record_is_rejected(count):
    with pytest.raises(UserError, match="negative or non-finite"):
        IntervalRecord("a", 5, count, EMPTY_SHAPE)

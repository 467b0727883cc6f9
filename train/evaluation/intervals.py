"""Conformal prediction that fits an `IntervalCalibration` to held-out images, without torch or I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from runtime.common.errors import UserError
from runtime.common.interval import (
    TARGET_COVERAGE,
    DensityShape,
    ErrorModel,
    IntervalCalibration,
    ScaleModel,
    ScaleTerm,
    compute_features,
    compute_residual,
)
from runtime.common.types import Array

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

MIN_IMAGES = round(TARGET_COVERAGE / (1 - TARGET_COVERAGE))  # with fewer, the corrected quantile level exceeds 1
MIN_IMAGES_FOR_SCALE_MODEL = 50
_BOUND_LEVEL = (1 + TARGET_COVERAGE) / 2  # the probability that one bound holds
_FOLD_COUNT = 10
_REGRESSION_ITERATIONS = 60
_RIDGE_PENALTY = 3.0  # on standardised features, against a loss that is summed over the images
_MIN_RESIDUAL = 0.05  # keeps the logarithm finite, and a bound from collapsing where few errors have its sign
_MIN_REGRESSION_ERROR = 1e-3  # bounds an image's weight in the reweighted least squares
_TOLERANCE = 1e-9


class InsufficientDataError(UserError):
    """An error for valid records that are too few, or have too few people, to calibrate an interval."""


@dataclass(frozen=True)
class IntervalRecord:
    """The prediction for one labelled image that the model did not train on. The fields match those of `Result`."""

    set_name: str
    true_count: float
    count: float
    density_shape: DensityShape
    other_count: float | None = None

    def __post_init__(self) -> None:
        values = (self.true_count, self.count, *self.density_shape, self.other_count or 0)
        if not all(0 <= value < np.inf for value in values):
            raise UserError(f"{self} has a negative or non-finite value", "correct the label or the prediction")

    @classmethod
    def from_result(cls, set_name: str, true_count: float, result: "Result") -> "IntervalRecord":
        return cls(set_name, true_count, result.count, result.density_shape, result.other_count)


def fit_interval_calibration(records: Sequence[IntervalRecord]) -> IntervalCalibration:
    """Fit intervals that hold the true count with probability `TARGET_COVERAGE`, with every set weighted equally.

    The records that have an `other_count` also get a separate error model, which uses the disagreement.
    Raises `InsufficientDataError` if there are too few records, or if none has any people.
    """
    paired_records = [record for record in records if record.other_count is not None]
    without_other_count = _fit_error_model([replace(record, other_count=None) for record in records])
    return IntervalCalibration(
        source=", ".join(dict.fromkeys(record.set_name for record in records)),
        image_count=len(records),
        without_other_count=without_other_count,
        with_other_count=_fit_error_model(paired_records) if paired_records else None,
    )


def _fit_error_model(records: Sequence[IntervalRecord]) -> ErrorModel:
    if len(records) < MIN_IMAGES:
        raise InsufficientDataError(
            f"an interval needs at least {MIN_IMAGES} held-out labelled images, got {len(records)}", "label more images"
        )
    if not any(record.true_count for record in records):
        raise InsufficientDataError(
            f"none of the {len(records)} held-out labelled images has any people", "add images with people"
        )
    residuals = np.array([compute_residual(record.true_count, record.count) for record in records])
    if len(records) < MIN_IMAGES_FOR_SCALE_MODEL:  # one parameter: a constant scale and symmetric bounds
        quantile = _compute_conformal_quantile(records, np.abs(residuals), TARGET_COVERAGE)
        return ErrorModel(lower_quantile=-quantile, upper_quantile=quantile)
    lower_scale, lower_quantile = _fit_bound(records, -residuals)
    upper_scale, upper_quantile = _fit_bound(records, residuals)
    return ErrorModel(
        scale=lower_scale, upper_scale=upper_scale, lower_quantile=-lower_quantile, upper_quantile=upper_quantile
    )


def _fit_bound(records: Sequence[IntervalRecord], residuals: Array) -> tuple[ScaleModel, float]:
    """Return the scale model and the conformal quantile of an upper bound for `residuals`.

    Each record's score uses a scale model that was fitted without it, so that the scores are not optimistic.
    """
    folds = np.arange(len(records)) % _FOLD_COUNT
    scale_models = [
        _fit_scale_model(list(compress(records, folds != fold)), residuals[folds != fold])
        for fold in range(_FOLD_COUNT)
    ]
    scales = [
        scale_models[fold].predict_scale(_extract_features(record)) for fold, record in zip(folds, records, strict=True)
    ]
    return _fit_scale_model(records, residuals), _compute_conformal_quantile(records, residuals / scales, _BOUND_LEVEL)


def _compute_weights(records: Sequence[IntervalRecord]) -> Array:
    """Return a weight for each record. They sum to 1, and every set has the same total."""
    set_sizes = Counter(record.set_name for record in records)
    return np.array([1 / (len(set_sizes) * set_sizes[record.set_name]) for record in records])


def _compute_conformal_quantile(records: Sequence[IntervalRecord], scores: Array, level: float) -> float:
    """Return the weighted quantile of `scores`, with the finite-sample correction.

    The future image counts as one more score, at infinity and with the largest weight. For one set of n images, the
    result is therefore the score of rank ceil((n + 1) * level).
    """
    weights, order = _compute_weights(records), np.argsort(scores)
    index = np.searchsorted(weights[order].cumsum(), level * (1 + weights.max()) - _TOLERANCE)
    if index == len(scores):
        set_name, size = Counter(record.set_name for record in records).most_common()[-1]
        raise InsufficientDataError(
            f"the set {set_name} has too few images ({size}) to get the same weight as the others",
            "add images to it, or merge it with another set",
        )
    return float(scores[order[index]])


def _extract_features(record: IntervalRecord) -> dict[str, float]:
    return compute_features(record.count, record.density_shape, record.other_count)


def _fit_scale_model(records: Sequence[IntervalRecord], residuals: Array) -> ScaleModel:
    """Regress log `residuals` on the features at the quantile `_BOUND_LEVEL`, which outliers cannot dominate."""
    rows = [_extract_features(record) for record in records]
    features = np.array([list(row.values()) for row in rows])
    targets = np.log(residuals.clip(_MIN_RESIDUAL))
    intercept, coefficients = _fit_quantile_regression(features, targets, _compute_weights(records) * len(records))
    terms = {
        name: ScaleTerm(weight=coefficient, minimum=column.min(), maximum=column.max())
        for name, coefficient, column in zip(rows[0], coefficients, features.T, strict=True)
    }
    return ScaleModel(intercept=intercept, terms=terms)


def _fit_quantile_regression(features: Array, targets: Array, weights: Array) -> tuple[float, Array]:
    """Return the intercept and coefficients that minimise the pinball loss, by iteratively reweighted least squares."""
    means, deviations = features.mean(0), features.std(0)
    deviations[deviations < _TOLERANCE] = np.inf  # a constant feature gets a coefficient of 0
    design = np.column_stack([np.ones(len(targets)), (features - means) / deviations])
    penalty = np.diag([0] + [_RIDGE_PENALTY] * features.shape[1])
    row_weights = weights
    for _ in range(_REGRESSION_ITERATIONS):
        weighted = design.T * row_weights
        solution = np.linalg.solve(weighted @ design + penalty, weighted @ targets)
        errors = targets - design @ solution
        slopes = np.where(errors > 0, _BOUND_LEVEL, 1 - _BOUND_LEVEL)
        row_weights = weights * slopes / np.abs(errors).clip(_MIN_REGRESSION_ERROR)
    coefficients = solution[1:] / deviations
    return float(solution[0] - coefficients @ means), coefficients

"""The prediction interval of a count. `train.evaluation.intervals` fits the parameters of the formula.

    residual = log1p(true count) - log1p(count)
    scale    = exp(intercept + sum of weight * feature), with each feature clipped to its calibrated range

Each bound has its own scale, and is the count whose residual / scale equals a calibrated quantile.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, model_validator

Interval: TypeAlias = list[int]
"""[low, high] in people, both inclusive."""

TARGET_COVERAGE = 0.8
_ERROR_CORRELATION = 0.5
"""The assumed correlation between the errors of two images of one event, which share their scene and lighting."""
_CROWDING_OFFSET = 1e-3  # in people per cell: keeps the logarithm finite for an empty image
_FAINT_COUNT_OFFSET = 0.3  # in people: keeps the logarithm finite for an image without faint peaks
_MAX_EXPONENT = 20.0  # prevents an overflow in exp, whatever parameters a model file holds
_ROUNDING_TOLERANCE = 1e-6  # in people: floating-point error must not exclude a bound that is an integer


class DensityShape(NamedTuple):
    """The statistics of a density map from which its error is predicted.

    Attributes:
        crowding: The mean local density around a person, in people per 8x8 pixels.
        faint_count: The people in peaks of much less than one person.
        merged_count: The people in peaks of more than one person.
    """

    crowding: float
    faint_count: float
    merged_count: float


EMPTY_SHAPE = DensityShape(crowding=0, faint_count=0, merged_count=0)


def compute_features(count: float, shape: DensityShape, other_count: float | None) -> dict[str, float]:
    """Return the predictors of the error's scale by name. `disagreement` is absent if `other_count` is None."""
    log_count = math.log1p(count)
    features = {
        "log_count": log_count,
        "log_count_squared": log_count**2,
        "crowding": shape.crowding,
        "log_crowding": math.log(max(shape.crowding, 0) + _CROWDING_OFFSET),
        "log_faint_fraction": math.log(max(shape.faint_count, 0) + _FAINT_COUNT_OFFSET) - log_count,
        "merged_fraction": shape.merged_count / (count + 1),
    }
    if other_count is not None:
        features["disagreement"] = abs(log_count - math.log1p(other_count))
    return features


def compute_residual(true_count: float, count: float) -> float:
    return math.log1p(true_count) - math.log1p(count)


def _apply_residual(count: float, residual: float) -> float:
    """Return the true count that has this `residual`: the inverse of `compute_residual`."""
    return math.expm1(min(math.log1p(count) + residual, _MAX_EXPONENT))


class ScaleTerm(BaseModel, frozen=True):
    """Stores one feature's weight, and the range that the feature had in the calibration images."""

    weight: FiniteFloat
    minimum: FiniteFloat
    maximum: FiniteFloat


class ScaleModel(BaseModel, frozen=True):
    """Predicts the magnitude of the residual. With its defaults, the scale is 1 for every image."""

    intercept: FiniteFloat = 0.0
    terms: dict[str, ScaleTerm] = {}

    def predict_scale(self, features: Mapping[str, float]) -> float:
        exponent = self.intercept + sum(
            term.weight * min(max(features[name], term.minimum), term.maximum) for name, term in self.terms.items()
        )
        return math.exp(min(exponent, _MAX_EXPONENT))


class ErrorModel(BaseModel, frozen=True):
    """The scale model of each bound, with the conformal quantiles of residual / scale."""

    scale: ScaleModel = ScaleModel()
    upper_scale: ScaleModel | None = Field(default=None, description="Replaces `scale` for the upper bound.")
    lower_quantile: FiniteFloat
    upper_quantile: FiniteFloat

    @property
    def feature_names(self) -> set[str]:
        return {*self.scale.terms, *(self.upper_scale or self.scale).terms}

    def predict_residuals(self, features: Mapping[str, float]) -> tuple[float, float]:
        """Return the residuals of the lower and the upper bound."""
        return (
            self.lower_quantile * self.scale.predict_scale(features),
            self.upper_quantile * (self.upper_scale or self.scale).predict_scale(features),
        )


class IntervalCalibration(BaseModel, frozen=True):
    """The interval's parameters. They are valid only for the weights that they were fitted to."""

    source: str = Field(description="The names of the calibration sets.")
    image_count: PositiveInt
    without_other_count: ErrorModel
    with_other_count: ErrorModel | None = Field(None, description="Replaces it where a second model has counted too.")

    @model_validator(mode="after")
    def _check_feature_names(self) -> "IntervalCalibration":
        for error_model, other_count in ((self.without_other_count, None), (self.with_other_count, 0)):
            known_names = compute_features(0, EMPTY_SHAPE, other_count).keys()
            if error_model and (unknown := error_model.feature_names - known_names):
                raise ValueError(f"the interval calibration has unknown features: {', '.join(sorted(unknown))}")
        return self

    def predict_interval(self, count: float, shape: DensityShape, other_count: float | None = None) -> Interval:
        """Return integer bounds with 0 <= low <= count <= high."""
        error_model = self.without_other_count
        if other_count is not None and self.with_other_count:
            error_model = self.with_other_count
        lower_residual, upper_residual = error_model.predict_residuals(compute_features(count, shape, other_count))
        # True counts are integers, so rounding inward loses no coverage.
        low = math.ceil(_apply_residual(count, lower_residual) - _ROUNDING_TOLERANCE)
        high = math.floor(_apply_residual(count, upper_residual) + _ROUNDING_TOLERANCE)
        return [max(0, min(low, math.floor(count))), max(high, math.ceil(count))]


def combine_intervals(intervals: Sequence[Interval], total_count: float) -> Interval:
    """Return the interval of `total_count`, which is the sum of the counts that have these `intervals`.

    Adding the bounds would assume that all errors are equal, and adding the variances that they are independent.
    Instead, each true count + 1 is the log-normal variable whose quantiles are its bounds, each pair has the
    correlation `_ERROR_CORRELATION`, and the sum is the log-normal variable with the resulting mean and variance
    (the Fenton-Wilkinson approximation).
    """
    z_score = NormalDist().inv_cdf((1 + TARGET_COVERAGE) / 2)
    total_mean, deviations = 1.0, []
    for low, high in intervals:
        log_variance = (compute_residual(high, low) / (2 * z_score)) ** 2
        mean = math.sqrt((low + 1) * (high + 1)) * math.exp(log_variance / 2)
        total_mean += mean - 1
        deviations.append(mean * math.sqrt(math.expm1(log_variance)))
    variance = _ERROR_CORRELATION * sum(deviations) ** 2 + (1 - _ERROR_CORRELATION) * math.hypot(*deviations) ** 2
    log_variance = math.log1p(variance / total_mean**2)
    median, factor = total_mean * math.exp(-log_variance / 2), math.exp(z_score * math.sqrt(log_variance))
    low, high = round(median / factor) - 1, round(median * factor) - 1
    return [max(0, min(low, math.floor(total_count))), max(high, math.ceil(total_count))]


def format_interval(interval: Interval) -> str:
    low, high = interval
    return f"likely {low:,}" if low == high else f"likely {low:,} to {high:,}"


def format_interval_suffix(interval: Interval | None) -> str:
    """Return the text to append to a count, such as " (likely 20 to 27)". It is empty if `interval` is None."""
    return f" ({format_interval(interval)})" if interval else ""

"""Interval calibrations with bounds that tests can compute exactly."""

import math

from runtime.common.interval import ErrorModel, IntervalCalibration

FACTOR_OF_TWO = ErrorModel(lower_quantile=-math.log(2), upper_quantile=math.log(2))
"""The bounds are half and twice `count + 1`, minus 1, so a count of 12 has the interval [6, 25]."""


def create_calibration(without_other_count=FACTOR_OF_TWO, with_other_count=None):
    return IntervalCalibration(
        source="test", image_count=100, without_other_count=without_other_count, with_other_count=with_other_count
    )

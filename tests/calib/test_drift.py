import numpy as np
import pytest

from calib.drift import CountDrift


def create_drift(**pairs_by_kind):
    """Return the drift for one (counts, reference counts) pair per kind of frame."""
    counts = {kind: np.array(values, float) for kind, (values, _) in pairs_by_kind.items()}
    reference = {kind: np.array(values, float) for kind, (_, values) in pairs_by_kind.items()}
    return CountDrift(counts, reference)


def test_relative_error_is_mean_absolute_error_over_mean_count():
    assert create_drift(dense=([101, 297], [100, 300])).relative_error == pytest.approx(4 / 400)


@pytest.mark.parametrize(
    ("pairs_by_kind", "expected_message"),
    [
        ({"sparse": ([2.4], [2])}, None),
        ({"sparse": ([2.6], [2])}, "sparse frames drift by 30.0%"),
        ({"dense": ([1019], [1000])}, None),
        ({"dense": ([1000] * 9, [1000] * 9), "dark": ([45], [50])}, "dark frames drift by 10.0%"),
        ({"dense": ([110, 90], [100, 100])}, "all frames drift by 10.0%"),
        ({"saturated": ([np.nan], [10])}, "saturated frames are not finite"),
    ],
)
def test_budget_applies_per_kind_with_absolute_tolerance(pairs_by_kind, expected_message):
    violation = create_drift(**pairs_by_kind).describe_violation(0.02)
    if expected_message is None:
        assert violation is None
    else:
        assert expected_message in violation

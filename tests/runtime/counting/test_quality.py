"""Tests of the per-frame quality checks, and of blending with the probe model."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from runtime import Counter
from runtime.counting import quality
from runtime.counting.incremental import NetworkHandle
from runtime.counting.predictor import Predictor
from runtime.counting.size_selector import InputSizeSelector

GRAY_FRAME = np.full((64, 64, 3), 120, np.uint8)


def create_constant_predictor(count, probe_count=None):
    """Return a predictor whose uniform map sums to `count`, with a probe that returns `probe_count` if it is given."""
    network = NetworkHandle(lambda frame: lambda: np.full((8, 8), count / 64, np.float32), 8)
    return Predictor(network, None if probe_count is None else create_constant_predictor(probe_count))


def predict_result(predictor, frame=GRAY_FRAME):
    return predictor.submit_frame(frame, InputSizeSelector(64)).result()


@pytest.mark.parametrize(
    ("count", "probe_count", "expected_flags"),
    [
        (40, 31, []),
        (6, 3.5, []),
        (40, 29, [quality.CROSS_CHECK_LOWER]),
        (40, 0.2, [quality.CROSS_CHECK_LOWER]),
        (0.1, 4, [quality.CROSS_CHECK_HIGHER]),
    ],
)
def test_count_disagreement_is_flagged_with_its_direction(count, probe_count, expected_flags):
    assert predict_result(create_constant_predictor(count, probe_count)).quality_flags == expected_flags


@pytest.mark.parametrize(
    ("count", "probe_count", "expected_count"),
    [
        (100, 64, 80),
        (400, 625, 500),
        (40, 0, 40 / 2**0.5),
        (5, 1000, 5 * 2**0.5),
        (0, 9, 0),
    ],
)
def test_blend_returns_clipped_geometric_mean_and_retains_flags(count, probe_count, expected_count):
    predictor = create_constant_predictor(count, probe_count)
    result = predict_result(replace(predictor, blend=True))
    assert (result.count, result.density.sum()) == pytest.approx((expected_count, expected_count))
    assert result.doubts == predict_result(predictor).doubts != []


def test_excessive_crowding_is_flagged():
    assert predict_result(create_constant_predictor(100)).doubts == [quality.HEADS_TOO_SMALL.message]


def test_dark_frame_is_flagged(demo_frame):
    result = predict_result(create_constant_predictor(3), demo_frame // 8)
    assert (result.doubts, result.doubt_codes) == ([quality.TOO_DARK.message], ["too_dark"])


def test_partly_lit_frame_is_not_flagged(demo_frame):
    frame = demo_frame // 8
    frame[200:400] = demo_frame[200:400]
    assert predict_result(create_constant_predictor(3), frame).doubts == []


def test_large_model_reports_corrective_rotation(demo_frame):
    upright_frame = demo_frame[100:380, 200:770]
    with Counter("large") as counter:
        assert counter.count(upright_frame).doubts == []
        messages = counter.count(cv2.rotate(upright_frame, cv2.ROTATE_90_COUNTERCLOCKWISE)).doubts
    assert any("not upright; rotate the image 90 degrees" in message for message in messages)

"""Tests of the advice that a camera gives when its frame rate is too low for flow."""

import pytest

from runtime.config.cameras import CameraConfig
from runtime.counting.predictor import Result
from runtime.pipeline.camera_flow import CameraFlowMeter
from runtime.pipeline.frame_checker import CheckedFrame
from tests.support.synthetic_scenes import EXTENT_WH, SIZE_WH, render_pedestrians


@pytest.mark.parametrize(
    ("settings", "source_fps", "expected_remedy"),
    [
        ({}, 1, "raise its frame rate"),
        ({}, 25, "this machine cannot keep up"),
        ({"max_fps": 1}, 25, "raise max_fps"),
        ({"every_s": 1}, 1, "lower every_s"),
    ],
)
def test_low_frame_rate_flag_names_what_limits_rate(settings, source_fps, expected_remedy):
    camera = CameraConfig(source="0", lines={"door": {"points": [[0.5, 0], [0.5, 1]]}}, **settings)
    meter = CameraFlowMeter("gate", camera, None)
    frame, density = render_pedestrians([(50, 80)])
    for time_s in range(4):
        checked_frame = CheckedFrame(frame, 0, time_s=time_s, sequence_number=source_fps * time_s)
        update = meter.measure_flow(checked_frame, Result(1, density, EXTENT_WH, SIZE_WH), None)
    assert update.is_frame_rate_too_low
    assert expected_remedy in update.quality_flag.message

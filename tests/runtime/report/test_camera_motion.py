"""Tests of the note on a recording from a moving camera."""

import pytest

from tests.runtime.report.support import ParsedReportPage, parse_summary, report_on_videos
from tests.support.cameras import write_video


@pytest.mark.parametrize(
    ("offsets_px", "is_moving"),
    [([0] * 6, False), ([0, 4, 2, 5, 0, 3], False), (range(0, 120, 10), True), ([0, 200, 400], True)],
    ids=["fixed", "shaking", "slow pan", "fast pan"],
)
def test_report_states_that_moving_camera_peak_is_one_view(tmp_path, demo_frame, offsets_px, is_moving):
    video = write_video(tmp_path / "a.avi", [demo_frame[:240, x : x + 320].copy() for x in offsets_px], fps=1)
    report = report_on_videos([str(video)])
    assert parse_summary(report)["moving_cameras"] == (["a.avi"] if is_moving else [])
    assert ("one frame's view, not the crowd's total" in ParsedReportPage(report).text) == is_moving

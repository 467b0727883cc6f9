"""Tests of reports on recordings, which `BlockCounter` counts."""

import base64
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.config.value_parsers import parse_datetime
from runtime.counting.quality import HEADS_TOO_SMALL
from runtime.report.plan import ReportOptions, create_plan
from runtime.site.settings import load_site
from tests.runtime.report.support import ParsedReportPage, parse_summary, report_on_videos, write_count_video
from tests.support.cameras import FakeHttpCamera
from tests.support.intervals import create_calibration
from tests.support.processes import run_ffmpeg, wait_until
from tests.support.sites import LEFT_ZONE, BlockCounter, RunningSite, write_site

START_TIMES = [parse_datetime("2027-01-31T18:00+01:00")]
LIVE_CAMERA = {"source": "rtsp://user:${NOT_SET}@127.0.0.1:9/a"}


def test_peak_has_count_time_and_image_of_one_frame(tmp_path):
    report = report_on_videos([write_count_video(tmp_path / "a.avi", [3] * 8 + [15] + [3] * 7)], started=START_TIMES)
    summary, page = parse_summary(report), ParsedReportPage(report)
    assert (summary["peak"], summary["peak_time"]) == (15, "2027-01-31T17:00:04.000+00:00")
    assert (summary["peak_is_lower_bound"], summary["untrusted_s"], summary["to"]) == (
        False,
        0,
        "2027-01-31T17:00:08.000+00:00",
    )
    assert "large, the most accurate model: one frame every 1 s, 8 in all" in page.text
    assert "the true peak may be higher" in page.text
    [image] = page.find_elements("img")
    pixels = cv2.imdecode(np.frombuffer(base64.b64decode(image["src"].partition(",")[2]), np.uint8), cv2.IMREAD_COLOR)
    assert pixels[4, 14 * 48 + 24].min() > 230 > pixels[4, 15 * 48 + 24].max()  # Only 15 heads are marked.


def test_camera_peak_has_interval_and_zone_peak_has_none(tmp_path):
    video, counter = write_count_video(tmp_path / "hall.avi", [3, 3, 12, 3]), BlockCounter()
    site_path = write_site(tmp_path, cameras={"hall": {"source": video, "zones": {"left": LEFT_ZONE}}})
    assert "likely" not in ParsedReportPage(report_on_videos([video], site_path, counter)).text
    counter.interval_calibration = create_calibration()
    report = report_on_videos([video], site_path, counter)
    fields, text = parse_summary(report), ParsedReportPage(report).text
    assert (fields["peak_interval"], fields["places"]["hall/left"]["peak_interval"]) == ([6, 25], None)
    assert "Peak: 12 (likely 6 to 25), at" in text and "Peak: 10, at" in text and "80% of the time" in text
    assert text.count("Count for this camera: 12 (likely 6 to 25).") == 2


def test_trimmed_recording_retains_times_and_omits_sampling_note(tmp_path):
    video = write_count_video(tmp_path / "a.avi", [20, 20, 3, 9, 3, 3, 20, 20])
    report = report_on_videos([video], image_mode="none", started=START_TIMES, from_s=1, to_s=3, every_s=0.1)
    summary, page = parse_summary(report), ParsedReportPage(report)
    assert (summary["peak"], summary["peak_time"], summary["every_s"]) == (9, "2027-01-31T17:00:01.500+00:00", None)
    assert report.span.length_s == 2
    assert "may be higher" not in page.text
    assert not page.find_elements("img")


def test_undated_recording_uses_positions(tmp_path):
    report = report_on_videos([write_count_video(tmp_path / "a.avi", [3, 3, 8, 3])])
    assert (parse_summary(report)["dated"], parse_summary(report)["peak_time"]) == (
        False,
        "1970-01-01T00:00:01.000+00:00",
    )
    assert "at 0:00:01" in ParsedReportPage(report).text
    assert "1970" not in ParsedReportPage(report).text


def test_creation_time_is_used_and_noted(tmp_path):
    metadata_options = ("-metadata", "creation_time=2027-03-01T10:00:00Z")
    report = report_on_videos(
        [
            str(
                run_ffmpeg(
                    "-i",
                    write_count_video(tmp_path / "a.avi", [3, 3, 8, 3]),
                    "-c",
                    "copy",
                    *metadata_options,
                    tmp_path / "a.mov",
                )
            )
        ]
    )
    assert parse_summary(report)["peak_time"] == "2027-03-01T10:00:01.000+00:00"
    assert "date stored in each file" in ParsedReportPage(report).text


def test_black_frames_are_gaps_and_have_no_peak(tmp_path):
    report = report_on_videos([write_count_video(tmp_path / "a.avi", [3] * 4 + [None] * 4 + [3] * 4)])
    assert parse_summary(report)["untrusted_s"] == 2
    assert "0:00:02 0:00:04 2 s the frame shows nothing" in ParsedReportPage(report).text
    report = report_on_videos([write_count_video(tmp_path / "b.avi", [None] * 4)])
    assert (parse_summary(report)["peak"], parse_summary(report)["peak_time"]) == (None, None)
    assert "No frame could be counted" in ParsedReportPage(report).text


def test_undercount_flag_makes_peak_lower_bound(tmp_path):
    class FlaggingCounter(BlockCounter):
        def submit(self, *arguments):
            pending = super().submit(*arguments)
            return replace(pending, frame_flags=[HEADS_TOO_SMALL] * (pending.result().count > 10))

    report = report_on_videos([write_count_video(tmp_path / "a.avi", [3, 3, 15, 15, 3, 3])], counter=FlaggingCounter())
    assert (parse_summary(report)["peak_is_lower_bound"], parse_summary(report)["doubts"]) == (
        True,
        [HEADS_TOO_SMALL.message],
    )
    assert parse_summary(report)["doubt_codes"] == ["heads_too_small"]
    assert "at least 15" in ParsedReportPage(report).text
    assert f"{HEADS_TOO_SMALL.message} 1 of 3 0:00:01" in ParsedReportPage(report).text


def test_truncated_video_has_trailing_gap(tmp_path):
    path = Path(write_count_video(tmp_path / "a.avi", [3] * 20))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    report = report_on_videos([str(path)])
    assert not report.is_complete
    assert report.span.length_s == 10
    assert 3 <= parse_summary(report)["untrusted_s"] <= 6


def test_group_peak_sums_simultaneous_counts_only(tmp_path):
    east, west = (
        write_count_video(tmp_path / "e.avi", [2, 2] + [10] * 6),
        write_count_video(tmp_path / "w.avi", [10, 10, 2, 2]),
    )
    path = write_site(
        tmp_path, cameras={"east": {"source": east}, "west": {"source": west}}, groups={"all": ["east", "west"]}
    )
    summary = parse_summary(report := report_on_videos([], path))
    assert (summary["place"], summary["peak"], summary["peak_is_lower_bound"]) == ("all", 12, False)
    assert {name: place["untrusted_s"] for name, place in summary["places"].items()} == {"east": 0, "west": 0, "all": 2}
    assert [image.camera for image in report.images["all", 0]] == ["east", "west"]
    assert report.places[-1].compute_bin_means()[1][-1] == pytest.approx(10)  # East alone is a lower bound.


def test_alarm_uses_recording_time_and_notes_sampling_limits(tmp_path):
    video = write_count_video(tmp_path / "a.avi", [3] * 4 + [15] * 10 + [3] * 10)
    alarms = {"full": {"watch": "hall/left", "above": 8, "hold_s": 2}}
    path = write_site(tmp_path, cameras={"hall": LIVE_CAMERA | {"zones": {"left": LEFT_ZONE}}}, alarms=alarms)
    text = ParsedReportPage(report_on_videos([video], path)).text
    assert "0:00:04 0:00:09 5 s 10.0 people" in text
    assert "an exceedance shorter than 4 s may be missed" in text
    assert "too far apart" not in text
    assert (
        "Not raised. The samples are too far apart" in ParsedReportPage(report_on_videos([video], path, every_s=4)).text
    )


@pytest.mark.parametrize(("minutes", "hold_s", "every_s"), [(5, None, 1), (60, None, 15), (60, 5, 5), (60, 0, 1)])
def test_default_sampling_interval_depends_on_duration_and_hold_time(tmp_path, minutes, hold_s, every_s):
    video = run_ffmpeg("-f", "lavfi", "-i", "color=s=16x16:r=0.1", "-t", 60 * minutes, tmp_path / "a.mp4")
    alarms = {} if hold_s is None else {"full": {"watch": "hall", "above": 8, "hold_s": hold_s}}
    path = write_site(tmp_path, cameras={"hall": LIVE_CAMERA}, alarms=alarms)
    assert (
        create_plan([str(video)], load_site(path), path, ReportOptions()).create_counting_site().cameras["hall"].every_s
        == every_s
    )


def test_ambiguous_video_is_rejected_and_partial_group_is_omitted(tmp_path):
    video, east = write_count_video(tmp_path / "a.avi", [3, 3]), write_count_video(tmp_path / "East.avi", [4, 4])
    values = {"groups": {"all": ["east", "west"]}, "alarms": {"full": {"watch": "all", "above": 8}}}
    path = write_site(tmp_path, cameras={"east": LIVE_CAMERA, "west": LIVE_CAMERA}, **values)
    with pytest.raises(UserError, match=r"matches 2 cameras, expected 1; write CAMERA="):
        report_on_videos([video], path)
    with pytest.raises(UserError, match="both match the camera 'east'"):
        report_on_videos([east, f"east={video}"], path)
    assert parse_summary(report_on_videos([east, f"west={video}"], path))["peak"] == 7
    report = report_on_videos([east], path)
    assert list(parse_summary(report)["places"]) == ["east"]
    assert "the camera west, the group all, the alarm full" in ParsedReportPage(report).text


@pytest.mark.parametrize(
    ("site_model", "option_model", "expected_model"),
    [("edge", None, "large"), ("own.onnx", None, "own"), ("own.onnx", "edge", "edge")],
)
def test_model_defaults_to_large_unless_custom_or_requested(tmp_path, site_model, option_model, expected_model):
    path = write_site(
        tmp_path, cameras={"hall": {"source": write_count_video(tmp_path / "a.avi", [3, 3])}}, model=site_model
    )
    assert (
        create_plan([], load_site(path), path, ReportOptions(model=option_model)).site.get_model_path(tmp_path).stem
        == expected_model
    )


def test_report_does_not_affect_running_site(tmp_path):
    with FakeHttpCamera(people=2, fps=2) as camera:
        outputs, alarms = {"jsonl": "counts.jsonl"}, {"full": {"watch": "hall", "above": 8, "hold_s": 0}}
        cameras = {"hall": {"source": camera.url}}
        path = write_site(tmp_path, cameras=cameras, alarms=alarms, outputs=outputs, state_dir="state")
        with RunningSite(path) as site:
            site.wait_for_record(count=2)
            wait_until((tmp_path / "counts.jsonl").exists)
            assert parse_summary(report_on_videos([write_count_video(tmp_path / "a.avi", [15] * 4)], path))[
                "alarms"
            ] == {"full": 1}
            assert site.wait_for_next_record(count=2)["alarms"] == []
    written_paths = [tmp_path / "counts.jsonl", *(tmp_path / "state").glob("alarms.json")]
    assert not any('["full"]' in file.read_text() or '"alarm": "full"' in file.read_text() for file in written_paths)


def test_rise_alarm_reports_unevaluated_time(tmp_path):
    alarms = {"surge": {"watch": "hall", "measure": "rise", "above": 10, "window_s": 4}}
    path = write_site(
        tmp_path, cameras={"hall": {"source": write_count_video(tmp_path / "a.avi", [3] * 12)}}, alarms=alarms
    )
    assert "Not raised. It could not be evaluated for 4 s." in ParsedReportPage(report_on_videos([], path)).text

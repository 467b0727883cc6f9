"""Tests of the shared timeline of recordings, and of their timestamps in each output."""

import csv
from datetime import datetime

import pytest

from runtime.common.errors import UserError
from tests.runtime.outputs.test_files import read_history_rows
from tests.support.cameras import render_block_scene, write_video
from tests.support.processes import run_ffmpeg
from tests.support.sites import BlockCounter, RunningSite, write_site


def write_recording(directory, name, counts, fps):
    write_video(directory / name, [render_block_scene(count, seed) for seed, count in enumerate(counts)], fps)
    return {"source": name}


def get_group_readings_by_position(records):
    """Return the last reading of the group "all" at each position in `records`."""
    return {record["position_s"]: record["groups"]["all"] for record in records}


def test_group_sums_recordings_with_different_frame_rates_at_equal_timestamps(tmp_path):
    slow_camera, fast_camera = (
        write_recording(tmp_path, "a.avi", range(8), 1),
        write_recording(tmp_path, "b.avi", [index // 2 for index in range(16)], 2),
    )
    path = write_site(tmp_path, cameras={"a": slow_camera, "b": fast_camera}, groups={"all": ["a", "b"]})
    records = RunningSite(path).run_to_completion()
    assert len(records) == 24 and [record["time"] for record in records] == sorted(record["time"] for record in records)
    assert {
        position_s: (group["count"], group["complete"])
        for position_s, group in get_group_readings_by_position(records).items()
    } == {index / 2: (2 * (index // 2), True) for index in range(16)}


def test_recording_contributes_to_group_only_between_its_start_and_end(tmp_path):
    long_camera = write_recording(tmp_path, "a.avi", [1] * 8, 1) | {"started": "2026-05-01T12:00:00+02:00"}
    short_camera = write_recording(tmp_path, "b.avi", [5] * 3, 1) | {"started": "2026-05-01T10:00:02.500"}
    records = RunningSite(
        write_site(tmp_path, cameras={"a": long_camera, "b": short_camera}, groups={"all": ["a", "b"]})
    ).run_to_completion()
    totals = [record["groups"]["all"] for record in records if record["camera"] == "a"]
    assert [(total["count"], total["complete"]) for total in totals] == (
        [(1, False)] * 3 + [(6, True)] * 3 + [(1, False)] * 2
    )


def test_count_expires_during_gap_in_recording(tmp_path):
    write_recording(tmp_path, "complete.avi", [3] * 20, 1)
    filter_arguments = ["-vf", "select='not(between(t,4,15))'", "-fps_mode", "vfr", "-c:v", "mjpeg", "-q:v", 2]
    run_ffmpeg("-i", tmp_path / "complete.avi", *filter_arguments, tmp_path / "cut.mkv")
    cameras = {"cut": {"source": "cut.mkv"}, "complete": {"source": "complete.avi"}}
    records = RunningSite(write_site(tmp_path, cameras=cameras, groups={"all": list(cameras)})).run_to_completion()
    assert [
        position_s for position_s, group in get_group_readings_by_position(records).items() if not group["complete"]
    ] == list(range(6, 16))


def test_records_csv_history_and_events_use_recording_timestamps(tmp_path):
    camera = write_recording(tmp_path, "a.avi", [2] * 3 + [9] * 3, 0.1) | {"started": "2026-05-01T23:59:30Z"}
    path = write_site(
        tmp_path,
        cameras={"a": camera},
        alarms={"full": {"watch": "a", "above": 5}},
        outputs={"csv": "{date}.csv", "history": {"path": "h.db", "interval_s": 20}},
    )
    site = RunningSite(path)
    site.run_to_completion()
    (event,) = site.get_events()
    assert (event["time"], event["position_s"]) == ("2026-05-02T00:00:10.000+00:00", 40)
    with (tmp_path / "2026-05-02.csv").open() as file:
        assert [row["position_s"] for row in csv.DictReader(file)] == ["30.0", "40.0", "50.0"]
    assert [(row["time"][11:19], row["position_s"], row["mean"]) for row in read_history_rows(tmp_path / "h.db")] == [
        ("23:59:30", "0.0", "2.0"),
        ("23:59:50", "20.0", "5.5"),
        ("00:00:10", "40.0", "9.0"),
    ]
    assert [(row["time"], row["position_s"]) for row in read_history_rows(tmp_path / "h.db", events=True)] == [
        (event["time"], "40.0")
    ]


def test_recording_without_start_time_preserves_frame_intervals(tmp_path):
    records = RunningSite(
        write_site(tmp_path, cameras={"a": write_recording(tmp_path, "a.avi", [1, 2], 0.1)})
    ).run_to_completion()
    first, second = (datetime.fromisoformat(record["time"]) for record in records)
    assert (second - first).total_seconds() == 10


def test_group_of_recording_and_live_camera_is_rejected(tmp_path):
    cameras = {"file": write_recording(tmp_path, "a.avi", [1], 1), "live": {"source": "rtsp://127.0.0.1:1/"}}
    with pytest.raises(UserError, match="give it loop: true"):
        RunningSite(write_site(tmp_path, cameras=cameras, groups={"all": ["file", "live"]}))


def test_inference_failure_in_one_recording_does_not_stop_others(tmp_path, caplog):
    class SizeRejectingCounter(BlockCounter):
        def submit(self, frame, *args):
            if frame.shape[0] == 48:
                raise UserError("out of memory")
            return super().submit(frame, *args)

    write_video(tmp_path / "b.avi", [render_block_scene(1, seed, (80, 48)) for seed in range(9)], 1)
    cameras = {"a": write_recording(tmp_path, "a.avi", range(9), 1), "b": {"source": "b.avi"}}
    site = RunningSite(write_site(tmp_path, cameras=cameras), SizeRejectingCounter())
    assert [record["count"] for record in site.run_to_completion() if record["status"] == "ok"] == list(range(9))
    assert site.completed is False and "b was not counted to its end: out of memory" in caplog.text

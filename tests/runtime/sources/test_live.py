"""Tests of live feeds and their faults, with fake MJPEG cameras on the loopback interface."""

import os
import signal
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import chain, repeat

import pytest

from runtime import sources
from runtime.common.errors import UserError
from tests.support.cameras import PASSWORD, FakeHttpCamera, FeedCollector, render_block_scene, write_video
from tests.support.capture_processes import list_capture_pids
from tests.support.processes import find_free_port, wait_until
from tests.support.sites import LEFT_ZONE, BlockCounter, RunningSite, write_site

SHORT_TIMEOUTS = {"stale_after_s": 1, "frozen_after_s": 0.5}


def create_running_site(directory, counter=None, max_frames=None, **cameras):
    return RunningSite(write_site(directory, cameras=cameras), counter, max_frames)


def test_camera_fault_is_reported_with_null_count_instead_of_zero(tmp_path):
    with (
        FakeHttpCamera(mode="dead") as camera,
        create_running_site(tmp_path, a={"source": camera.url, "zones": {"z": LEFT_ZONE}} | SHORT_TIMEOUTS) as site,
    ):
        site.wait_for_record(status="stale")
        for mode, expected_status in (
            ("blank", "obscured"),
            ("frozen", "obscured"),
            ("stalled", "stale"),
            ("dead", "stale"),
        ):
            camera.mode = "live"
            site.wait_for_next_record(status="ok", count=3)
            camera.mode = mode
            record = site.wait_for_next_record(status=expected_status)
            assert (record["count"], record["smoothed"], record["zones"]) == (None, None, {"z": None})
            assert expected_status == "stale" or {"blank": "shows nothing"}.get(mode, mode) in record["reason"]
    assert {record["count"] for record in site.records} == {3, None}


def test_low_rate_limit_neither_delays_faults_nor_makes_camera_stale(tmp_path):
    with FakeHttpCamera() as camera, create_running_site(tmp_path, a={"source": camera.url, "max_fps": 0.001}) as site:
        site.wait_for_record(status="ok")
        start_index = site.get_record_count()
        wait_until(lambda initial_count=camera.frame_count: camera.frame_count > initial_count + 70)
        assert site.records[start_index:] == []
        camera.mode = "blank"
        site.wait_for_next_record(status="obscured")


def test_slow_counter_receives_newest_frame_without_backlog(tmp_path):
    with (
        FakeHttpCamera(fps=50) as camera,
        create_running_site(tmp_path, BlockCounter(delay_s=0.3), a={"source": camera.url}) as site,
    ):
        first_record = site.wait_for_record(frame=4)
        camera.people = 9
        # A queue would contain about 70 older frames by now.
        assert site.wait_for_next_record(count=9)["frame"] - first_record["frame"] < 10


def test_sixteen_cameras_are_scheduled_fairly_despite_unavailable_ones(tmp_path):
    with ExitStack() as stack:
        live_cameras = [stack.enter_context(FakeHttpCamera(people=index, fps=8)) for index in range(14)]
        for index, camera in enumerate(live_cameras):
            camera.size_wh = (64 + 16 * index, 64)
        stalled_camera = stack.enter_context(FakeHttpCamera(mode="stalled"))
        cameras = {str(index): {"source": camera.url, "stale_after_s": 20} for index, camera in enumerate(live_cameras)}
        cameras |= {
            "hung": {"source": stalled_camera.url},
            "absent": {"source": f"rtsp://127.0.0.1:{find_free_port()}/"},
        }
        site = stack.enter_context(create_running_site(tmp_path, BlockCounter(delay_s=0.03), **cameras))
        for name in cameras:
            site.wait_for_record(camera=name, status="ok" if name.isdecimal() else "stale")
        start_index = site.get_record_count()
        wait_until(lambda: site.get_record_count() > start_index + 80)
    ok_records = [record for record in site.records[start_index:] if record["status"] == "ok"]
    frame_counts = Counter(record["camera"] for record in ok_records)
    assert len(frame_counts) == 14 and max(frame_counts.values()) - min(frame_counts.values()) <= 2
    assert all(record["count"] == int(record["camera"]) for record in ok_records)


def test_max_fps_limits_record_rate(tmp_path):
    with (
        FakeHttpCamera(fps=50) as camera,
        create_running_site(tmp_path, a={"source": camera.url, "max_fps": 5}) as site,
    ):
        site.wait_for_record(status="ok")
        start_index, start_s = site.get_record_count(), time.monotonic()
        site.wait_for_record(frame=6)
        assert site.get_record_count() - start_index <= 5 * (time.monotonic() - start_s) + 2


def test_resolution_can_change_within_one_connection(tmp_path):
    with (
        FakeHttpCamera(people=8) as camera,
        create_running_site(tmp_path, a={"source": camera.url, "zones": {"left": LEFT_ZONE}}) as site,
    ):
        site.wait_for_record(count=8, zones={"left": 8})
        camera.size_wh = (64, 128)
        site.wait_for_next_record(count=8, zones={"left": 4})
        camera.size_wh = (320, 240)
        site.wait_for_next_record(count=8, zones={"left": 8})


def test_hung_or_crashed_capture_process_is_replaced_and_reaped(tmp_path):
    initial_pids = set(list_capture_pids(os.getpid()))
    with (
        FakeHttpCamera() as camera,
        create_running_site(tmp_path, a={"source": camera.url, "stale_after_s": 0.5}) as site,
    ):
        site.wait_for_record(status="ok")
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            (capture_pid,) = set(list_capture_pids(os.getpid())) - initial_pids
            os.kill(capture_pid, signal_number)
            wait_until(lambda pid=capture_pid: pid not in list_capture_pids(os.getpid()))
            site.wait_for_next_record(status="ok")
    wait_until(lambda: set(list_capture_pids(os.getpid())) <= initial_pids)


def test_password_with_punctuation_is_accepted_and_wrong_password_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", PASSWORD)
    with FakeHttpCamera(login=f"admin:{PASSWORD}") as camera:
        valid_url, invalid_url = (
            f"http://admin:{password}@{camera.address}/video" for password in ("${SECRET}", "wrong")
        )
        with create_running_site(
            tmp_path, right={"source": valid_url}, wrong={"source": invalid_url} | SHORT_TIMEOUTS
        ) as site:
            site.wait_for_record(camera="right", count=3)
            site.wait_for_record(
                camera="wrong", reason="the camera refused the login; check the user name and password"
            )


def test_snapshot_url_is_polled(tmp_path):
    with (
        FakeHttpCamera() as camera,
        create_running_site(tmp_path, a={"source": f"http://{camera.address}/snapshot.jpg"}) as site,
    ):
        site.wait_for_record(count=3)
        camera.people = 5
        site.wait_for_next_record(count=5)


def test_looped_video_restarts_at_end_of_file(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(people, people) for people in range(5)])
    records = create_running_site(tmp_path, max_frames=12, a={"source": "clip.avi", "loop": True}).run_to_completion()
    assert [record["frame"] for record in records if record["status"] == "ok"] == list(range(12))


def test_finished_recording_becomes_stale_while_live_cameras_continue(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(1)])
    with (
        FakeHttpCamera() as camera,
        create_running_site(tmp_path, file={"source": "clip.avi"}, live={"source": camera.url}) as site,
    ):
        assert site.wait_for_record(camera="file", status="stale")["reason"] == "the recording has ended"


def test_unavailable_camera_does_not_block_max_frames_exit(tmp_path):
    with FakeHttpCamera() as live_camera, FakeHttpCamera(mode="dead") as dead_camera:
        cameras = {"good": {"source": live_camera.url}, "dead": {"source": dead_camera.url} | SHORT_TIMEOUTS}
        records = create_running_site(tmp_path, max_frames=3, **cameras).run_to_completion()
    assert [record["camera"] for record in records if record["status"] == "ok"] == ["good"] * 3


def test_read_frames_yields_live_frames_and_times_out_on_unavailable_camera(monkeypatch):
    with FakeHttpCamera() as camera, closing(sources.read_frames(camera.url)) as frames:
        assert next(frames).shape == (96, 160, 3)
        monkeypatch.setattr(sources, "_FIRST_FRAME_TIMEOUT_S", 0.1)
        camera.mode = "dead"
        with pytest.raises(UserError, match=camera.address):
            list(frames)


def test_delivered_frames_stay_intact_and_shared_memory_shrinks_after_a_large_frame():
    sizes_wh = chain([(160, 96)], repeat((80, 48)))
    with FakeHttpCamera() as camera, FeedCollector(camera.url, lambda _: next(sizes_wh)) as collector:
        first_frame = wait_until(lambda: collector.frames)[0].frame
        expected_frame = first_frame.copy()
        camera.people = 9
        wait_until(lambda: len(collector.frames) > 3)
        assert os.fstat(collector.feed._process._shared_memory.fileno()).st_size == 80 * 48 * 3
    assert (first_frame == expected_frame).all() and collector.frames[-1].frame.shape == (48, 80, 3)

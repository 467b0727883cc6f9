"""Tests of `python -m runtime.stream` with the bundled model."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from runtime import Counter
from runtime.sources import read_frames
from tests.support.cameras import FakeHttpCamera, render_block_scene, write_demo_clip, write_video
from tests.support.capture_processes import list_capture_pids
from tests.support.processes import require_program, wait_until
from tests.support.sites import (
    RunningSite,
    StreamProcess,
    build_command,
    build_environment,
    create_system_venv,
    is_running,
    list_child_pids,
    run_stream,
    write_site,
)

SMALL_DEMO_ARGUMENTS = ["--camera", "demo", "--size", "128x96"]


def test_demo_json_lines_match_python_api_counts():
    process = run_stream("--camera", "demo", "--max-frames", 2, "--json")
    records = [json.loads(line) for line in process.stdout.splitlines()]
    with Counter() as counter:
        assert (process.returncode, process.stderr.splitlines()[0]) == (0, counter.description)
        assert 1 < records[0]["count"] == pytest.approx(counter.count(next(read_frames("demo"))).count, abs=0.01)
    assert [(record["camera"], record["frame"], record["status"], record["zones"]) for record in records] == [
        ("demo", index, "ok", {}) for index in (0, 1)
    ]
    assert datetime.fromisoformat(records[0]["time"]).utcoffset() == timedelta(0)
    assert records[0]["latency_ms"] > 0 and records[0]["device"] == socket.gethostname()


def test_repeated_camera_option_writes_one_complete_video_each(tmp_path):
    clip_path = write_demo_clip(tmp_path / "entrée 1.mp4", seconds=2.5)
    process = run_stream(
        "--camera", clip_path, "--camera", clip_path, "--rotate", 90, "--video", tmp_path / "new" / "heat.mp4"
    )
    assert process.returncode == 0 and process.stdout.splitlines()[-1].count("frame 24") == 2
    for number in (1, 2):
        assert [frame.shape for frame in read_frames(f"{tmp_path}/new/heat-{number}.mp4")] == [(160, 120, 3)] * 25


def test_video_output_continues_after_resolution_change(tmp_path):
    with FakeHttpCamera() as camera:
        site = RunningSite(write_site(tmp_path, cameras={"a": {"source": camera.url}}))
        site.runner.write_video(tmp_path / "heat.avi")
        with site:
            site.wait_for_record(count=3)
            camera.size_wh, camera.people = (64, 128), 5
            site.wait_for_record(frame=site.wait_for_record(count=5)["frame"] + 4)
    frames = list(read_frames(str(tmp_path / "heat.avi")))
    assert frames[0][:, 100:].mean() > 50 and frames[-1][:, 100:].mean() < 5


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "try --camera demo"),
        (["--camera", "63"], "no camera at /dev/video63"),
        (["--camera", "missing.mp4"], "does not exist"),
        (["--camera", "junk.mp4"], "not a video"),
        (["--camera", "rtsp:/admin:hunter2@camera/main"], "does not exist"),
        (["rtsp://admin:hunter2@camera/main"], "goes after --camera"),
        (["--camera", "demo", "--model", "junk.mp4"], "junk.mp4"),
        (["--camera", "demo", "--web", "0.0.0.0:80"], "site file"),
        (["--camera", "demo", "--show"], "use --web"),
        (["--camera", "clip.avi", "--video", "clip.avi"], "would be overwritten"),
        (["--camera", "demo", "--video", "heat.gif"], ".mp4"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--camera", "demo", "--model", "missing.onnx", "--check"], "no model file"),
        (["--camera", "demo", "--loop", "--started", "2026-05-01"], "no timestamps of its own"),
        (["--camera", "demo", "--every", "soon"], "H:MM:SS"),
    ],
)
def test_invalid_input_prints_one_line_error(tmp_path, arguments, expected_message):
    (tmp_path / "junk.mp4").write_bytes(b"junk" * 100)
    write_video(tmp_path / "clip.avi", [render_block_scene(1)])
    process = run_stream(*arguments, cwd=tmp_path, env=build_environment(DISPLAY="", WAYLAND_DISPLAY=""))
    assert process.returncode and not process.stdout
    assert process.stderr.count("\n") == 1 and expected_message in process.stderr and "hunter2" not in process.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_stream_with_hung_camera_and_leaves_no_child_process(tmp_path, signal_number):
    with FakeHttpCamera() as working_camera, FakeHttpCamera(mode="stalled") as hung_camera:
        cameras = {"good": {"source": working_camera.url}, "hung": {"source": hung_camera.url}}
        with StreamProcess("--config", write_site(tmp_path, cameras=cameras, outputs={"jsonl": "a.jsonl"})) as stream:
            stream.wait_for_record(frame=2)
            capture_pids = list_child_pids(stream.process.pid) + list_capture_pids(stream.process.pid)
            exit_code = stream.stop_with_signal(signal_number)
        assert len(capture_pids) == 3  # The first is the fork server.
        wait_until(lambda: not any(map(is_running, capture_pids)))
    if signal_number != signal.SIGKILL:
        assert exit_code == 0 and "Traceback" not in "".join(stream.log)
        assert [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()] == stream.records


def test_closed_stdout_pipe_exits_without_error_message():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        build_command(*SMALL_DEMO_ARGUMENTS, "--loop", "--json"), env=build_environment(), **pipes
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(30) == 141 and b"Error" not in process.stderr.read()


def test_terminal_status_line_is_rewritten_in_place():
    master_fd, terminal_fd = pty.openpty()
    subprocess.run(
        build_command(*SMALL_DEMO_ARGUMENTS, "--max-frames", 5, "--max-fps", 10),
        stdout=terminal_fd,
        env=build_environment(),
        check=True,
    )
    text = os.read(master_fd, 65536).decode()
    assert text.count("\n") == 1 and text.count("\r") > 2
    assert re.search(r"people( \(likely [\d to]+\))?, frame 4", text)


def test_show_option_opens_window_with_gui_opencv(tmp_path):
    python = create_system_venv(tmp_path)
    command = [
        require_program("xvfb-run"),
        "-a",
        *build_command(*SMALL_DEMO_ARGUMENTS, "--max-frames", 5, "--show", python=python),
    ]
    process = subprocess.run(command, env=build_environment(), capture_output=True, text=True, timeout=120)
    assert process.returncode == 0 and "frame 4" in process.stdout


def test_systemd_receives_ready_and_watchdog_while_all_cameras_are_down(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, FakeHttpCamera(mode="dead") as camera:
        notify_socket.bind(f"\0l2hcount-test-{os.getpid()}")
        notify_socket.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@l2hcount-test-{os.getpid()}")
        with RunningSite(write_site(tmp_path, cameras={"a": {"source": camera.url}})):
            for _ in range(2):
                assert re.fullmatch(rb"READY=1\nWATCHDOG=1\nSTATUS=camera \S+ is stale", notify_socket.recv(999))


def test_minimal_stream_imports_no_optional_library():
    script = "import sys; from runtime import stream; stream.main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, *SMALL_DEMO_ARGUMENTS, "--max-frames", "1"]
    modules = subprocess.check_output(command, env=build_environment(), text=True).split()
    assert not {"aiohttp", "paho", "prometheus_client", "urllib3", "sqlite3", "torch"} & set(modules)

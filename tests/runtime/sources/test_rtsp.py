"""Tests of `runtime.stream` against an RTSP server, with FFmpeg and with GStreamer on the system's Python."""

import json
import signal
import socketserver
import sys
import threading
from pathlib import Path
from urllib.parse import quote

import av
import pytest

from runtime.common.errors import UserError
from tests.runtime.sources.support import capture_frames
from tests.support.cameras import PASSWORD, FeedCollector, MediaServer, require_gstreamer, write_demo_clip
from tests.support.capture_processes import list_capture_pids
from tests.support.processes import run_ffmpeg, wait_until
from tests.support.sites import StreamProcess, create_system_venv, is_running, list_child_pids, write_site


@pytest.mark.parametrize("decoder", ["ffmpeg", "gstreamer"])
def test_h264_and_h265_streams_recover_from_late_stalled_and_restarted_server(tmp_path, decoder):
    python = create_system_venv(tmp_path / "venv") if decoder == "gstreamer" else sys.executable
    server = MediaServer(tmp_path)
    clips = {
        "h264": write_demo_clip(tmp_path / "a.mp4"),
        "h265": write_demo_clip(tmp_path / "b.mp4", "192x128", "libx265"),
    }
    settings = {"decoder": decoder, "max_fps": 3, "stale_after_s": 1.5}
    cameras = {name: {"source": server.get_url(name)} | settings for name in clips}
    cameras["wrong"] = {"source": server.get_url("h264", "mis@taken")} | settings

    def wait_for_all_cameras(status):
        start_index = stream.get_record_count()
        for name in clips:
            assert (stream.wait_for_record(start_index, camera=name, status=status)["count"] is None) == (
                status == "stale"
            )

    def publish_clips():
        for name, clip in clips.items():
            server.publish_stream(name, clip)

    with StreamProcess("--config", write_site(tmp_path, cameras=cameras), python=python) as stream:
        stream.wait_for_record(camera="h264", reason="cannot connect; check the address and the port")
        with server:
            publish_clips()
            wait_for_all_cameras("ok")
            stream.wait_for_record(
                camera="wrong", reason="the camera refused the login; check the user name and password"
            )
            server.process.send_signal(signal.SIGSTOP)
            wait_for_all_cameras("stale")
            server.process.send_signal(signal.SIGCONT)
            wait_for_all_cameras("ok")
            server.kill()
            wait_for_all_cameras("stale")
            server.start()
            # Each stream returns with a different codec and size.
            clips["h264"], clips["h265"] = clips["h265"], clips["h264"]
            publish_clips()
            wait_for_all_cameras("ok")
            server.process.send_signal(signal.SIGSTOP)
            capture_pids = list_child_pids(stream.process.pid) + list_capture_pids(stream.process.pid)
            command_lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in capture_pids]
            assert stream.stop_with_signal(signal.SIGINT) == 0
    wait_until(lambda: not any(map(is_running, capture_pids)))
    visible_text = json.dumps(stream.records) + "".join(stream.log + command_lines)
    assert not any(secret in visible_text for secret in (PASSWORD[:4], quote(PASSWORD), "taken"))


@pytest.mark.parametrize("decoder", ["ffmpeg", "gstreamer"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_resolution_can_change_within_one_rtsp_connection(tmp_path, decoder, codec):
    if decoder == "gstreamer":
        require_gstreamer()
    raw_suffix = {"libx264": "h264", "libx265": "hevc"}[codec]
    parts = [
        write_demo_clip(tmp_path / f"{size}.{raw_suffix}", size, codec, seconds=3) for size in ("160x120", "96x160")
    ]
    (tmp_path / f"both.{raw_suffix}").write_bytes(b"".join(part.read_bytes() for part in parts))
    clip = run_ffmpeg("-r", 10, "-i", tmp_path / f"both.{raw_suffix}", "-c", "copy", tmp_path / "both.ts")
    with MediaServer(tmp_path) as server:
        server.publish_stream("public", clip)
        with FeedCollector(f"rtsp://127.0.0.1:{server.port}/public", decoder=decoder) as collector:
            for size_wh in ((160, 120), (96, 160)):
                captured = collector.wait_for_next_frame(
                    lambda captured, expected_wh=size_wh: (
                        captured.frame.shape[1::-1] == captured.source_wh == expected_wh
                    )
                )
                assert captured.decoder_name.lower() == decoder


class DigestChallengeServer(socketserver.ThreadingTCPServer):
    """Rejects every RTSP request with a digest challenge for each of `algorithms`, and records the logins."""

    daemon_threads = True

    def __init__(self, algorithms):
        super().__init__(("127.0.0.1", 0), None)
        challenge = 'WWW-Authenticate: Digest realm="camera", nonce="n0nce", algorithm={}\r\n'
        self.challenges = "".join(map(challenge.format, algorithms))
        self.logins = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        for line in client.makefile():
            if line.startswith("CSeq:"):
                sequence_header = line.strip()
            elif line.startswith("Authorization:"):
                self.logins.append(line)
            elif not line.strip():
                client.sendall(f"RTSP/1.0 401 Unauthorized\r\n{sequence_header}\r\n{self.challenges}\r\n".encode())


@pytest.mark.parametrize("algorithms", [["SHA-256"], ["MD5", "SHA-256"], ["SHA-256", "MD5"]])
def test_password_is_blamed_only_if_digest_challenge_was_answered(algorithms):
    with DigestChallengeServer(algorithms) as server:
        with pytest.raises(UserError) as error_info:
            capture_frames(f"rtsp://viewer:secret@127.0.0.1:{server.server_address[1]}/a")
        server.shutdown()
    assert len(server.logins) <= 1
    assert ("refused the login" if server.logins else "SHA-256 digest login") in str(error_info.value)


def test_old_ffmpeg_names_unsupported_digest_algorithm(monkeypatch):
    monkeypatch.setattr(av, "library_versions", {"libavformat": (62, 12, 101)})
    with DigestChallengeServer(["MD5", "SHA-256"]) as server:
        with pytest.raises(UserError, match=r"SHA-256 digest login.*MD5"):
            capture_frames(f"rtsp://viewer:secret@127.0.0.1:{server.server_address[1]}/a")
        server.shutdown()

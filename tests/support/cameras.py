"""Fake cameras and generated videos whose content and faults a test controls. Servers listen on loopback."""

import base64
import hashlib
import re
import subprocess
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest
import yaml

from runtime.backends.model_file import DEMO_CLIP
from runtime.sources import gstreamer, open_feed
from runtime.sources.address import parse_source
from runtime.sources.feed import FeedOptions
from tests.support.processes import ServerProcess, find_free_port, require_program, run_ffmpeg, wait_until

PASSWORD = "s3cr@t/#?& %41+'\"!\\é"


def render_block_scene(people, seed=0, size_wh=(160, 96)):
    """Render a noisy textured frame with `people` white 8x8 blocks, in row-major order. `seed` selects the noise."""
    width, height = size_wh
    gray = np.linspace(40, 140, width) + np.random.default_rng(seed).normal(0, 4, (height, width))
    gray += cv2.resize(np.random.default_rng(0).uniform(-35, 35, (24, 40)), size_wh, interpolation=cv2.INTER_CUBIC)
    for index in range(people):
        row, column = divmod(index, width // 8)
        gray[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = 255
    return cv2.cvtColor(gray.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)


def write_video(path, frames, fps=10):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def write_demo_clip(path, size="160x120", codec="libx264", fps=10, seconds=10):
    """Transcode the demo clip to `path` at `size` (WxH), with one key frame per second."""
    log_options = ["-x265-params", "log-level=none"] if codec == "libx265" else []
    options = ["-preset", "ultrafast", "-tune", "zerolatency", "-g", fps, "-r", fps, *log_options]
    return run_ffmpeg("-i", DEMO_CLIP, "-t", seconds, "-s", size, "-c:v", codec, *options, path)


class FakeHttpCamera(ThreadingHTTPServer):
    """An HTTP camera that serves `render_block_scene` as MJPEG, or as a single JPEG at /snapshot.jpg.

    Attributes:
        mode: One of "live", "stalled", "dead", "blank" and "frozen".
        login: The required `user:password`, or None to accept anonymous requests.
        digest_algorithm: The algorithm of Digest authentication, or None for Basic authentication.
        routes: Maps a URL path to a function that receives the request handler.
    """

    def __init__(self, people=3, mode="live", login=None, fps=20, tls=None):
        super().__init__(("127.0.0.1", 0), _CameraRequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.people = people
        self.mode = mode
        self.login = login
        self.fps = fps
        self.size_wh = (160, 96)
        self.digest_algorithm = None
        self.routes = {}
        self.frame_count = 0
        self.request_count = 0
        self.failed_login_count = 0
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/video"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def encode_next_frame(self):
        self.frame_count += 1
        frame = render_block_scene(self.people, 0 if self.mode == "frozen" else self.frame_count, self.size_wh)
        return cv2.imencode(".jpg", frame * (self.mode != "blank"))[1].tobytes()

    def handle_error(self, *_):
        """Ignore connection errors, because tests kill clients deliberately."""

    def __exit__(self, *_):
        self.mode = "dead"
        self.shutdown()
        self.server_close()


class _CameraRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        if camera.mode == "dead":
            return
        camera.request_count += 1
        if camera.login and not self._is_authenticated():
            camera.failed_login_count += "Authorization" in self.headers
            challenge = 'Basic realm="camera"'
            if camera.digest_algorithm:
                challenge = f'Digest realm="camera", nonce="n0nce", qop="auth", algorithm={camera.digest_algorithm}'
            return self.send_reply(401, {"WWW-Authenticate": challenge})
        if self.path in camera.routes:
            return camera.routes[self.path](self)
        if self.path == "/snapshot.jpg":
            return self.send_reply(200, {"Content-Type": "image/jpeg"}, camera.encode_next_frame())
        self.send_reply(200, {"Content-Type": "multipart/x-mixed-replace;boundary=frame"})
        while camera.mode != "dead":
            if camera.mode != "stalled":
                jpeg = camera.encode_next_frame()
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg + b"\r\n")
            time.sleep(1 / camera.fps)

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def _is_authenticated(self):
        camera = self.server
        authorization = self.headers.get("Authorization", "")
        if not camera.digest_algorithm:
            return authorization == f"Basic {base64.b64encode(camera.login.encode()).decode()}"

        def compute_hash(*parts):
            return hashlib.new(camera.digest_algorithm.replace("-", ""), ":".join(parts).encode()).hexdigest()

        fields = defaultdict(str, re.findall(r'(\w+)="?([^",]*)', authorization))
        secret_hash = compute_hash(camera.login.replace(":", ":camera:", 1))
        request_hash = compute_hash(self.command, self.path)
        return fields["response"] == compute_hash(
            secret_hash, "n0nce", fields["nc"], fields["cnonce"], "auth", request_hash
        )

    def send_reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | ({"Content-Length": len(body)} if body else {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MediaServer(ServerProcess):
    """A MediaMTX server whose streams the user `viewer` can read with `PASSWORD`.

    `extra_protocols` are enabled in addition to RTSP, and `extra_settings` are added to mediamtx.yml.
    """

    def __init__(self, directory, transport="tcp", extra_protocols=(), **extra_settings):
        port = find_free_port()
        self.transport = transport
        self.ports = {protocol: find_free_port() for protocol in extra_protocols}
        self.rtp_port = find_free_port() // 2 * 2
        digest = "sha256:" + base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        settings = {
            protocol: protocol in extra_protocols for protocol in ("rtmp", "hls", "webrtc", "srt")
        } | extra_settings
        settings |= {f"{protocol}Address": f"127.0.0.1:{port}" for protocol, port in self.ports.items()}
        settings |= {
            "rtspAddress": f"127.0.0.1:{port}",
            "rtspTransports": [transport],
            "rtpAddress": f"127.0.0.1:{self.rtp_port}",
            "rtcpAddress": f"127.0.0.1:{self.rtp_port + 1}",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": digest, "permissions": [{"action": "read"}]},
                {"user": "any", "permissions": [{"action": "read", "path": "public"}]},
            ],
            "paths": {"all_others": {}},
        }
        (directory / "mediamtx.yml").write_text(yaml.safe_dump(settings))
        super().__init__([require_program("mediamtx"), str(directory / "mediamtx.yml")], port)
        self.publishers = {}

    def get_url(self, name, password="${CAMERA_PASSWORD}"):
        return f"rtsp://viewer:{password}@127.0.0.1:{self.port}/{name}"

    def publish_stream(self, name, clip):
        """Publish the video file `clip` in a loop as the stream `name`, replacing any previous publisher."""
        self.unpublish_stream(name)
        command = [require_program("ffmpeg"), "-nostdin", "-v", "quiet"]
        command += ["-re", "-stream_loop", "-1", "-i", clip, "-c", "copy"]
        target = ["-f", "rtsp", "-rtsp_transport", self.transport, f"rtsp://127.0.0.1:{self.port}/{name}"]
        self.publishers[name] = subprocess.Popen(command + target)

    def unpublish_stream(self, name):
        if publisher := self.publishers.pop(name, None):
            publisher.kill()
            publisher.wait()

    def kill(self):
        for name in list(self.publishers):
            self.unpublish_stream(name)
        super().kill()


def require_gstreamer():
    if not gstreamer.is_installed():
        pytest.skip("GStreamer is not installed")


class FeedCollector:
    """Opens a feed on `source`, and collects its frames, frame ages and stale reasons in a background thread."""

    def __init__(self, source, select_size=lambda size_wh: size_wh, **options):
        self.frames = []
        self.ages_s = []
        self.stale_reasons = []
        self._frame_available = threading.Event()
        self._closed = False
        self.feed = open_feed(parse_source(str(source)), FeedOptions(**options), self._frame_available.set)
        self.feed.start(select_size)
        self._thread = threading.Thread(target=self._collect_frames)
        self._thread.start()

    def _collect_frames(self):
        while not (self._closed or self.feed.is_finished):
            self._frame_available.clear()
            if frame := self.feed.poll_frame():
                self.ages_s.append(time.monotonic() - frame.capture_time_s)
                self.frames.append(frame)
                continue
            if reason := self.feed.get_stale_reason():
                self.stale_reasons.append(reason)
            self._frame_available.wait(0.05)

    def wait_for_next_frame(self, predicate=lambda frame: True):
        start_index = len(self.frames)
        return wait_until(lambda: next(filter(predicate, self.frames[start_index:]), None))

    def wait_for_stale_reason(self, substring):
        return wait_until(lambda: substring in (self.feed.get_stale_reason() or ""))

    def run_to_completion(self):
        with self:
            self._thread.join(60)
        assert self.feed.is_finished
        return self.frames

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        self._thread.join()
        self.feed.close()


def write_corrupt_clip(path, clip, key_frames=None):
    """Copy `clip` to `path`, overwriting 60 bytes in each key frame whose index is in `key_frames` (default: all)."""
    content = bytearray(clip.read_bytes())
    rng = np.random.default_rng(0)
    with av.open(str(clip)) as container:
        key_frame_ranges = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.is_keyframe]
    if key_frames is not None:
        key_frame_ranges = [key_frame_ranges[index] for index in key_frames]
    for start, size in key_frame_ranges:
        for offset in rng.integers(start + size // 2, start + size, 60):
            content[offset] = rng.integers(4, 255)
    path.write_bytes(content)
    return path

"""Tests of snapshots, MJPEG and files over HTTP, and of authentication."""

import io
import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

import pytest
from PIL import Image

from runtime.sources import open_feed, read_frames
from runtime.sources.address import parse_source
from runtime.sources.feed import FeedOptions
from runtime.sources.http_camera import SnapshotUpdateTracker
from runtime.sources.login_limiter import LoginRateLimiter
from tests.support.cameras import PASSWORD, FakeHttpCamera, FeedCollector, MediaServer, write_demo_clip
from tests.support.capture_processes import list_capture_pids
from tests.support.certificates import SelfSignedCertificate
from tests.support.processes import find_free_port, wait_until

JPEG_HEADERS = {"Content-Type": "image/jpeg"}


@pytest.mark.parametrize(
    ("digest_algorithm", "path"),
    [("MD5", "snapshot.jpg"), ("SHA-256", "snapshot.jpg"), ("SHA-256", "video"), (None, "snapshot.jpg")],
)
def test_basic_and_digest_authentication_succeed(digest_algorithm, path):
    with FakeHttpCamera(login=f"admin:{PASSWORD}") as server:
        server.digest_algorithm = digest_algorithm
        with FeedCollector(f"http://admin:{quote(PASSWORD, safe='')}@{server.address}/{path}") as collector:
            assert collector.wait_for_next_frame(lambda captured: captured.sequence_number > 1).frame.shape == (
                96,
                160,
                3,
            )
        assert server.failed_login_count == 0


def test_unchanged_snapshot_is_delivered_once_stays_current_and_is_polled_at_max_fps():
    with FakeHttpCamera() as server:
        snapshots = [server.encode_next_frame()]
        server.routes["/still"] = lambda handler: handler.send_reply(200, JPEG_HEADERS, snapshots[-1])
        with FeedCollector(
            f"http://{server.address}/still", max_fps=4, stale_after_s=1.5, frozen_after_s=0.5
        ) as collector:
            wait_until(lambda: collector.frames)
            start_s, request_count, reason_count = time.monotonic(), server.request_count, len(collector.stale_reasons)
            wait_until(lambda: server.request_count > request_count + 10)
            snapshots.append(server.encode_next_frame())
            wait_until(lambda: len(collector.frames) == 2)
            assert server.request_count - request_count <= 4 * (time.monotonic() - start_s) + 2
            assert collector.stale_reasons[reason_count:] == []
            snapshots.append(snapshots[0][:1500])
            collector.wait_for_stale_reason("corrupt")
    assert [captured.obscured_reason for captured in collector.frames] == [None, None]


def test_snapshot_is_stale_after_timeout_or_with_old_last_modified():
    with FakeHttpCamera() as server:
        dated_headers = JPEG_HEADERS | {"Last-Modified": "Mon, 01 Jan 2001 00:00:00 GMT"}
        server.mode, server.routes["/dated"] = (
            "frozen",
            lambda handler: handler.send_reply(200, dated_headers, server.encode_next_frame()),
        )
        with FeedCollector(f"http://{server.address}/dated", max_fps=10, stale_after_s=0.5) as collector:
            collector.wait_for_stale_reason("no longer updated")
            assert collector.frames == []
            server.mode = "live"
            collector.wait_for_next_frame(lambda captured: captured.sequence_number > 4)
            server.mode = "frozen"
            collector.wait_for_stale_reason("no longer updated")


def test_snapshot_timeout_follows_median_interval_and_ignores_one_outlier():
    tracker = SnapshotUpdateTracker(min_timeout_s=3)
    timeouts_s = []
    for update_time_s in (0, 2, 12, 22, 32, 3600, 3610):
        tracker.record_update(update_time_s)
        timeouts_s.append(tracker.timeout_s)
    assert timeouts_s == [90, 90, 30, 30, 30, 30, 30]


def test_wrong_password_is_tried_three_times_across_feeds_and_new_password_immediately():
    with FakeHttpCamera(login="admin:right") as server, ExitStack() as stack:
        urls = [f"http://admin:wrong@{server.address}/channel{index}" for index in range(4)]
        for _ in range(2):
            with ExitStack() as feed_stack:
                for collector in [feed_stack.enter_context(FeedCollector(url, stale_after_s=0.1)) for url in urls]:
                    collector.wait_for_stale_reason("refused the login")
                wait_until(lambda: server.failed_login_count >= 3)
        stack.enter_context(FeedCollector(urls[0].replace("wrong", "right"))).wait_for_next_frame()
        assert server.failed_login_count == 3


@pytest.mark.parametrize("stream_count", [1, 16])
def test_login_limiter_allows_three_failures_per_window_and_keeps_retrying(stream_count):
    failure_times_s, now_s = [], 0
    limiter = LoginRateLimiter(lambda: now_s)
    for now_s in range(3600):
        for stream in [stream for stream in map(str, range(stream_count)) if limiter.try_begin_attempt(stream)]:
            limiter.record_failure(stream)
            limiter.end_attempt()
            failure_times_s.append(now_s)
    assert all(fourth - first > 600 for first, fourth in zip(failure_times_s, failure_times_s[3:], strict=False))
    assert failure_times_s[-1] > 3000


def test_login_limiter_reserves_attempt_for_other_channels():
    now_s = 0
    limiter = LoginRateLimiter(lambda: now_s)
    for now_s in range(3600):
        if limiter.try_begin_attempt("forbidden"):
            limiter.record_failure("forbidden")
            limiter.end_attempt()
        if now_s > 660:
            assert limiter.try_begin_attempt("allowed")
            limiter.end_attempt()


@pytest.mark.parametrize("path", ["video", "snapshot.jpg"])
def test_oversized_frame_is_rejected_before_decoding(path):
    Image.new("RGB", (16, 16)).save(small_jpeg := io.BytesIO(), "JPEG")
    oversized_jpeg = small_jpeg.getvalue().replace(b"\x08\x00\x10\x00\x10", b"\x08" + 2 * (15000).to_bytes(2, "big"), 1)
    initial_pids = set(list_capture_pids(os.getpid()))
    with FakeHttpCamera() as server:
        server.encode_next_frame = lambda: oversized_jpeg[:-2] + bytes(2_600_000) + oversized_jpeg[-2:]
        with FeedCollector(f"http://{server.address}/{path}", stale_after_s=0.1) as collector:
            collector.wait_for_stale_reason("over the limit of 67 megapixels")
            (capture_pid,) = set(list_capture_pids(os.getpid())) - initial_pids
            status = dict(line.split(":", 1) for line in Path(f"/proc/{capture_pid}/status").read_text().splitlines())
            assert int(status["VmHWM"].split()[0]) < 300_000


def test_unterminated_frame_is_rejected_at_byte_limit():
    def serve_unterminated_frame(handler):
        handler.send_reply(200, {"Content-Type": "multipart/x-mixed-replace;boundary=a"})
        handler.wfile.write(b"--a\r\nContent-Type: image/jpeg\r\nContent-Length: 2000000000\r\n\r\n")
        for _ in range(100):
            handler.wfile.write(bytes(2**20))

    with FakeHttpCamera() as server:
        server.routes["/endless"] = serve_unterminated_frame
        with FeedCollector(f"http://{server.address}/endless", stale_after_s=0.1) as collector:
            collector.wait_for_stale_reason("over the limit of 64 MB")


def test_http_file_plays_in_loop_and_html_page_is_rejected(tmp_path):
    clip_path = write_demo_clip(tmp_path / "clip.mkv", seconds=1)
    with FakeHttpCamera() as server:
        server.routes["/clip"] = lambda handler: handler.send_reply(200, {}, clip_path.read_bytes())
        server.routes["/page"] = lambda handler: handler.send_reply(200, {"Content-Type": "text/html"}, b"<p>Hello</p>")
        with FeedCollector(f"http://{server.address}/clip") as collector:
            assert collector.wait_for_next_frame(lambda captured: captured.connection_index == 1).sequence_number > 10
        with FeedCollector(f"http://{server.address}/page", stale_after_s=0.1) as collector:
            collector.wait_for_stale_reason("not video")


def test_certificate_is_verified_and_ssl_cert_file_trusts_self_signed_certificate(tmp_path, monkeypatch):
    certificate = SelfSignedCertificate(tmp_path)
    tls_settings = {
        "rtspEncryption": "optional",
        "rtspServerKey": str(certificate.key_path),
        "rtspServerCert": str(certificate.path),
    }
    with (
        FakeHttpCamera(tls=certificate.context) as http_server,
        MediaServer(tmp_path, rtspsAddress=f"127.0.0.1:{(port := find_free_port())}", **tls_settings) as rtsp_server,
    ):
        rtsp_server.publish_stream("public", write_demo_clip(tmp_path / "clip.mp4", seconds=2))
        for url in (f"https://{http_server.address}/video", f"rtsps://127.0.0.1:{port}/public"):
            monkeypatch.delenv("SSL_CERT_FILE", raising=False)
            with FeedCollector(url, stale_after_s=0.1) as collector:
                collector.wait_for_stale_reason("SSL_CERT_FILE")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
            with closing(read_frames(url)) as frames:
                assert next(frames).ndim == 3


def test_unpolled_frames_are_converted_only_at_refresh_interval():
    conversion_times_s = []
    with FakeHttpCamera(fps=50) as server, closing(open_feed(parse_source(server.url), FeedOptions())) as feed:
        feed.start(lambda size_wh: conversion_times_s.append(time.monotonic()) or size_wh)
        wait_until(lambda: len(conversion_times_s) > 5)
        assert conversion_times_s[5] - conversion_times_s[0] >= 0.99 and wait_until(feed.poll_frame).sequence_number > 5

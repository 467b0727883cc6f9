"""Tests of each streaming protocol and its network faults, with MediaMTX on the loopback interface."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import ExitStack
from itertools import pairwise
from urllib.parse import quote

import av
import cv2
import pytest

from runtime.sources import read_frames
from tests.support.cameras import (
    PASSWORD,
    FakeHttpCamera,
    FeedCollector,
    MediaServer,
    require_gstreamer,
    write_corrupt_clip,
    write_demo_clip,
)
from tests.support.processes import find_free_port, run_ffmpeg, wait_until


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_demo_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", "320x240")


@pytest.fixture(params=["ffmpeg", "gstreamer"])
def decoder(request):
    if request.param == "gstreamer":
        require_gstreamer()
    return request.param


def is_frame_from_clip(clip_path, frame):
    size_wh = frame.shape[1::-1]
    clip_frames = (cv2.resize(clip_frame, size_wh) for clip_frame in read_frames(str(clip_path)))
    return any(cv2.absdiff(frame, clip_frame).mean() < 5 for clip_frame in clip_frames)


@pytest.mark.parametrize("protocol", ["rtmp", "srt"])
def test_rtmp_and_srt_streams_decode_and_reconnect(tmp_path, clip_path, protocol, decoder):
    if protocol == "srt":
        require_gstreamer()
    with MediaServer(tmp_path, extra_protocols=[protocol]) as server:
        server.publish_stream("public", clip_path)
        path = "/public" if protocol == "rtmp" else "?streamid=read:public"
        with FeedCollector(f"{protocol}://127.0.0.1:{server.ports[protocol]}{path}", decoder=decoder) as collector:
            captured = collector.wait_for_next_frame()
            assert is_frame_from_clip(clip_path, captured.frame) and captured.decoder_name.lower() == decoder
            server.kill()
            wait_until(collector.feed.get_stale_reason)
            server.start()
            server.publish_stream("public", clip_path)
            later_frame = collector.wait_for_next_frame(
                lambda later_frame: later_frame.connection_index > captured.connection_index
            )
            assert later_frame.time_s > captured.time_s and later_frame.sequence_number > captured.sequence_number


def test_missing_stream_is_reported_in_stale_reason(tmp_path):
    with (
        MediaServer(tmp_path) as server,
        FeedCollector(server.get_url("x", quote(PASSWORD, safe="")), stale_after_s=0.1) as collector,
    ):
        collector.wait_for_stale_reason("no such stream")


class LossyRtspRelay(socketserver.ThreadingTCPServer):
    """Proxies RTSP and its RTP datagrams to `server`, and drops every `drop_interval`-th datagram if that is set."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream_port = server.port
        self.drop_interval = 0
        self.datagram_count = 0
        self.login_count = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        with (
            socket.create_connection(("127.0.0.1", self.upstream_port)) as upstream,
            socket.socket(type=socket.SOCK_DGRAM) as rtp,
        ):
            rtp.bind(("127.0.0.1", port := find_free_port() // 2 * 2))
            while readable := select.select([client, upstream, rtp], [], [], 10)[0]:
                if not (data := readable[0].recv(65536)):
                    return
                if readable[0] is client:
                    if port_match := re.search(rb"client_port=(\d+)-\d+", data):
                        client_port, data = (
                            int(port_match[1]),
                            data.replace(port_match[0], b"client_port=%d-%d" % (port, port + 1)),
                        )
                    self.login_count += data.count(b"Authorization:")
                    upstream.sendall(data)
                elif readable[0] is upstream:
                    client.sendall(data)
                else:
                    self.datagram_count += 1
                    if not self.drop_interval or self.datagram_count % self.drop_interval:
                        rtp.sendto(data, ("127.0.0.1", client_port))


def test_udp_only_rtsp_drops_frames_affected_by_packet_loss(tmp_path):
    clip_path = write_demo_clip(tmp_path / "clip.mp4", "320x240", "libx265", seconds=2)
    with MediaServer(tmp_path, transport="udp") as server, LossyRtspRelay(server) as relay:
        server.publish_stream("public", clip_path)
        with FeedCollector(f"rtsp://127.0.0.1:{relay.server_address[1]}/public", stale_after_s=1) as collector:
            collector.wait_for_next_frame()
            relay.drop_interval = 3
            collector.wait_for_stale_reason("corrupt")
            relay.drop_interval = 0
            collector.wait_for_next_frame()
        relay.shutdown()
    intact_frames = {frame.tobytes() for frame in read_frames(str(clip_path))}
    assert all(captured.frame.tobytes() in intact_frames for captured in collector.frames)


def test_wrong_rtsp_password_causes_one_failed_login(tmp_path):
    with MediaServer(tmp_path) as server, LossyRtspRelay(server) as relay:
        with FeedCollector(
            f"rtsp://viewer:wrong@127.0.0.1:{relay.server_address[1]}/a", stale_after_s=0.1
        ) as collector:
            collector.wait_for_stale_reason("refused the login")
            poll_count = len(collector.stale_reasons)
            wait_until(lambda: len(collector.stale_reasons) > poll_count + 30)
        relay.shutdown()
    assert relay.login_count == 1


def test_hls_is_paced_and_its_delay_is_included_in_frame_age(tmp_path, clip_path):
    hls_settings = {"hlsVariant": "mpegts", "hlsSegmentDuration": "3s", "hlsAlwaysRemux": True}
    with MediaServer(tmp_path, extra_protocols=["hls"], **hls_settings) as server:
        server.publish_stream("public", clip_path)
        with FeedCollector(f"http://127.0.0.1:{server.ports['hls']}/public/index.m3u8", stale_after_s=2) as collector:
            collector.wait_for_next_frame(lambda _: collector.ages_s[-1] > 2)
            first_frame, reason_count = collector.wait_for_next_frame(), len(collector.stale_reasons)
            last_frame = collector.wait_for_next_frame(lambda captured: captured.time_s > first_frame.time_s + 7)
    assert collector.stale_reasons[reason_count:] == [] and last_frame.connection_index == first_frame.connection_index
    sequence_numbers = [
        captured.sequence_number
        for captured in collector.frames
        if captured.sequence_number >= first_frame.sequence_number
    ]
    assert max(later - earlier for earlier, later in pairwise(sequence_numbers)) < 15  # One segment has 30 frames.
    assert is_frame_from_clip(clip_path, last_frame.frame)


def test_slow_link_never_delivers_frames_older_than_stale_timeout(tmp_path, clip_path, decoder):
    stream_path = run_ffmpeg("-i", clip_path, "-c", "copy", tmp_path / "clip.ts")
    with av.open(str(stream_path)) as container:
        packet_offsets = [packet.pos for packet in container.demux(video=0) if packet.size]
    content = stream_path.read_bytes()

    def serve_at_half_rate(handler):
        handler.send_reply(200, {"Content-Type": "video/mp2t"})
        for start, end in pairwise([0, *packet_offsets[1:]]):
            handler.wfile.write(content[start:end])
            time.sleep(0.2)

    with FakeHttpCamera() as server:
        server.routes["/a.ts"] = serve_at_half_rate
        with FeedCollector(f"http://{server.address}/a.ts", stale_after_s=1, decoder=decoder) as collector:
            collector.wait_for_next_frame(lambda captured: captured.connection_index > 0)
    ages_s = [
        age_s
        for captured, age_s in zip(collector.frames, collector.ages_s, strict=True)
        if captured.connection_index == 0
    ]
    assert len(ages_s) < 20 and 0.5 < max(ages_s) < 1.1
    assert any("too late" in reason for reason in collector.stale_reasons)


def test_corrupt_key_frames_keep_camera_stale_until_intact_key_frame(tmp_path, clip_path, decoder):
    with MediaServer(tmp_path) as server:
        server.publish_stream("public", write_corrupt_clip(tmp_path / "corrupt.mp4", clip_path))
        with FeedCollector(f"rtsp://127.0.0.1:{server.port}/public", decoder=decoder, stale_after_s=2) as collector:
            collector.wait_for_stale_reason("corrupt")
            assert collector.frames == []
            server.publish_stream("public", clip_path)
            assert is_frame_from_clip(clip_path, collector.wait_for_next_frame().frame)


def test_frames_have_square_pixels_and_requested_size(tmp_path, clip_path, decoder):
    anamorphic_path = run_ffmpeg(
        "-i", clip_path, "-t", 3, "-vf", "scale=160:240,setsar=2", "-g", 10, "-bf", 0, tmp_path / "a.mp4"
    )
    requested_sizes_wh = [(101, 75)]
    with MediaServer(tmp_path) as server, ExitStack() as stack:
        server.publish_stream("public", anamorphic_path)
        url = f"rtsp://127.0.0.1:{server.port}/public"
        collector = stack.enter_context(FeedCollector(url, lambda _: requested_sizes_wh[-1], decoder=decoder))
        for size_wh in ((101, 75), (320, 240), (101, 75)):
            requested_sizes_wh.append(size_wh)
            captured = collector.wait_for_next_frame(
                lambda captured: captured.frame.shape[1::-1] == requested_sizes_wh[-1]
            )
            assert captured.source_wh == (320, 240) and captured.connection_index == 0
            thumbnail = cv2.resize(captured.frame, (32, 24), interpolation=cv2.INTER_AREA)
            assert cv2.absdiff(thumbnail, read_thumbnail(clip_path)).mean() < 8


def read_thumbnail(clip_path):
    return cv2.resize(next(read_frames(str(clip_path))), (32, 24), interpolation=cv2.INTER_AREA)

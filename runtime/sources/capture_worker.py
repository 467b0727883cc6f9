"""The capture process, which decodes one live source and writes the requested frames to shared memory.

Running this module starts the fork server, whose imports all capture processes share.

A capture process receives a `CaptureRequest`, captures until the source fails, sends `StreamEnded`, and waits for the
next request. The shared memory holds one frame, which the feed copies before it requests another.
"""

import os
import socket
import time
from contextlib import closing, suppress
from itertools import chain, islice

import av
import cv2
import numpy as np

from runtime.common.allocator import release_free_memory, share_heap_between_threads
from runtime.common.errors import UserError
from runtime.common.fork_server import serve_fork_requests
from runtime.sources import gstreamer, network
from runtime.sources.address import parse_source
from runtime.sources.channel import MessageChannel
from runtime.sources.decoded_frame import DecodedFrame, FrameInspector, compute_upright_size, render_frame
from runtime.sources.decoding import FFmpegDecoder
from runtime.sources.devices import capture_device
from runtime.sources.feed import FeedOptions
from runtime.sources.gstreamer import GStreamerError
from runtime.sources.http_camera import capture_http
from runtime.sources.messages import (
    OPEN_TIMEOUT_S,
    RELEASE_TIMEOUT_S,
    STARTUP_TIMEOUT_S,
    CaptureEvents,
    CaptureRequest,
    FrameAvailable,
    FrameWritten,
    LoginRefusedError,
    SetTimeout,
    StreamEnded,
)
from runtime.sources.playout import play_file
from runtime.sources.video_file import open_video

_WARM_UP_FRAME_COUNT = 12
_WARM_UP_SIZE_WH = (320, 240)
_MAX_CLOCK_JUMP_S = 2.0


def capture_source(request: CaptureRequest) -> CaptureEvents:
    """Connect once to the source of `request`, and yield its events."""
    scheme = request.source.target.partition("://")[0]
    if request.decoder_option.pipeline or scheme == "srt":
        yield SetTimeout(extra_timeout_s=STARTUP_TIMEOUT_S)  # GStreamer scans every plugin on its first start.
        gstreamer.initialize_gstreamer()
    yield SetTimeout(extra_timeout_s=2 * OPEN_TIMEOUT_S)
    if request.source.kind in ("usb", "csi"):
        yield from capture_device(request)
    elif request.source.kind == "file":
        with closing(open_video(request.source)) as demuxer, suppress(av.FFmpegError):  # The file may be truncated.
            yield from play_file(demuxer)
    elif scheme.startswith("http"):
        yield from capture_http(request)
    elif scheme.startswith("rtsp"):
        yield from network.capture_rtsp(request)
    elif scheme == "srt":
        yield from network.capture_srt(request)
    else:
        yield from network.capture_url(request)


class _CaptureWorker:
    """Sends capture events through `channel`, and writes frames to the file descriptor `memory_fd`."""

    def __init__(self, channel: MessageChannel, memory_fd: int) -> None:
        self._channel = channel
        self._memory_fd = memory_fd
        self._inspector: FrameInspector | None = None
        self._frame_bytes = 0
        self._time_s = 0.0
        self._last_arrival_s = 0.0
        self._last_timestamp_s: float | None = None

    def handle_request(self, request: CaptureRequest) -> StreamEnded:
        """Capture from the source of `request` until the connection ends, and return the reason."""
        self._last_timestamp_s = None
        try:
            with closing(capture_source(request)) as events:
                for event in events:
                    if isinstance(event, DecodedFrame):
                        self._publish_frame(event, request)
                    else:
                        self._channel.send_message(event)
        except UserError as error:
            return StreamEnded(
                error.message,
                login_refused=isinstance(error, LoginRefusedError),
                pipeline_failed=isinstance(error, GStreamerError),
            )
        return StreamEnded()

    def _publish_frame(self, decoded: DecodedFrame, request: CaptureRequest) -> None:
        self._inspector = self._inspector or FrameInspector(request.options)
        time_s = self._advance_clock(decoded.time_s)
        inspection = self._inspector.inspect_frame(decoded, time_s)
        source_wh = compute_upright_size(decoded, request.options)
        self._channel.send_message(FrameAvailable(source_wh, time_s, decoded.capture_time_s, inspection))
        if size_wh := self._channel.receive_message():
            frame = np.ascontiguousarray(render_frame(decoded, request.options, size_wh))
            os.pwrite(self._memory_fd, frame.data, 0)
            self._channel.send_message(FrameWritten())
            if frame.nbytes < self._frame_bytes:  # A resolution check needs a large frame only occasionally.
                os.ftruncate(self._memory_fd, frame.nbytes)
                release_free_memory()
            self._frame_bytes = frame.nbytes

    def _advance_clock(self, timestamp_s: float) -> float:
        """Map the source's `timestamp_s` to a time that is continuous across reconnections and jumps of its clock."""
        now_s = time.monotonic()
        elapsed_s = now_s - self._last_arrival_s
        step_s = elapsed_s if self._last_timestamp_s is None else timestamp_s - self._last_timestamp_s
        self._time_s += step_s if 0 < step_s < elapsed_s + _MAX_CLOCK_JUMP_S else elapsed_s
        self._last_timestamp_s, self._last_arrival_s = timestamp_s, now_s
        return self._time_s


def _serve_feed(connection_fd: int, memory_fd: int) -> None:
    """Serve requests from the socket `connection_fd` until the feed disconnects.

    The camera is released before the process exits, because an Argus client that is killed can hang the camera daemon.
    """
    channel = MessageChannel(socket.socket(fileno=connection_fd))
    worker = _CaptureWorker(channel, memory_fd)
    with suppress(EOFError, ConnectionError):
        while True:
            channel.send_message(worker.handle_request(channel.receive_message()))


def _warm_up_libraries() -> None:
    """Process the start of the demo clip, so that workers share the tables and modules that are loaded on first use."""
    options = FeedOptions()
    inspector = FrameInspector(options)
    with closing(open_video(parse_source("demo"))) as demuxer:
        decoder = FFmpegDecoder(demuxer)
        frames = chain.from_iterable(map(decoder.decode_packet, demuxer.read_packets()))
        for index, decoded in enumerate(islice(frames, _WARM_UP_FRAME_COUNT)):
            decoded.is_key_frame = True  # Only key frames are compared for sensor noise.
            inspector.inspect_frame(decoded, index)
            render_frame(decoded, options, _WARM_UP_SIZE_WH if index else decoded.stored_wh)


def main() -> None:
    cv2.setNumThreads(1)
    share_heap_between_threads()
    _warm_up_libraries()
    serve_fork_requests(_serve_feed, RELEASE_TIMEOUT_S)


if __name__ == "__main__":
    main()

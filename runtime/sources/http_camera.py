"""Captures HTTP sources. One request authenticates and shows if the URL is a snapshot, stream, playlist or file."""

import functools
import io
import math
import statistics
import time
from collections import deque
from contextlib import closing
from email.utils import parsedate_to_datetime
from itertools import pairwise

import av
import requests
import urllib3

from runtime.common.errors import ErrorMessage, UserError
from runtime.sources import network
from runtime.sources.decoded_frame import DecodedFrame
from runtime.sources.decoding import CORRUPT_FRAME_MESSAGE, FFmpegDecoder, VideoDemuxer
from runtime.sources.hls import fetch_hls_resource
from runtime.sources.http_client import HttpCameraClient
from runtime.sources.messages import (
    NO_FRAMES_MESSAGE,
    OPEN_TIMEOUT_S,
    CaptureEvents,
    CaptureRequest,
    KeepAlive,
    LoginAccepted,
    SetTimeout,
)

_SNAPSHOT_STALE_MESSAGE = ErrorMessage("the snapshot is no longer updated", "restart the camera or its recorder")
_DEFAULT_SNAPSHOT_FPS = 2.0
_INITIAL_SNAPSHOT_TIMEOUT_S = 90.0
_CHUNK_BYTES = 2**16
_INITIAL_READ_BYTES = 1024
"""FFmpeg must receive the first header of an MJPEG stream in a single read."""
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def capture_http(request: CaptureRequest) -> CaptureEvents:
    """Capture the HTTP source of `request`. Library errors contain the URL, so each is replaced by a `UserError`."""
    try:
        with closing(HttpCameraClient(request)) as client:
            yield from _capture_by_content_type(client, request)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        reason = getattr(error.args[0], "reason", None) if error.args else None
        if isinstance(reason, urllib3.exceptions.NameResolutionError):
            raise UserError(network.UNKNOWN_HOST_MESSAGE) from None
        if isinstance(reason, urllib3.exceptions.ConnectTimeoutError):
            raise UserError(network.CONNECTION_FAILED_MESSAGE) from None
        raise UserError(NO_FRAMES_MESSAGE) from None


def _capture_by_content_type(client: HttpCameraClient, request: CaptureRequest) -> CaptureEvents:
    with client.send_request() as response:
        yield LoginAccepted()
        yield SetTimeout(extra_timeout_s=OPEN_TIMEOUT_S)
        initial_bytes = response.raw.read(_INITIAL_READ_BYTES, decode_content=True)
        content_type = response.headers.get("Content-Type", "").lower()
        is_multipart = content_type.startswith("multipart/") or initial_bytes.lstrip().startswith(b"--")
        is_playlist = b"#EXT" in initial_bytes[:8]
        is_image = content_type.startswith("image/") or initial_bytes.startswith(_IMAGE_SIGNATURES)
        if is_image and not is_multipart and not content_type.startswith("video/"):
            yield from _poll_snapshots(client, request, response, initial_bytes)
            return
        if is_multipart or not (is_playlist or "Content-Length" in response.headers):
            reader = network.ByteStreamReader(
                lambda: response.raw.read1(_CHUNK_BYTES, decode_content=True), initial_bytes
            )
            yield from network.capture_byte_stream(request, reader, "mpjpeg" if is_multipart else None)
            return
    yield SetTimeout(extra_timeout_s=2 * OPEN_TIMEOUT_S)
    if not is_playlist:
        yield from network.capture_url(request)
    elif request.source.target.startswith("https") or response.url.startswith("https") or b"https:" in initial_bytes:
        client.read_timeout_s = network.SEGMENT_TIMEOUT_S
        yield from network.capture_playlist(request, response.url, functools.partial(fetch_hls_resource, client))
    else:
        yield from network.capture_playlist(request, request.source.target)


class SnapshotUpdateTracker:
    """Measures how often a snapshot changes, to derive the timeout after which an unchanged snapshot is stale."""

    def __init__(self, min_timeout_s: float) -> None:
        self._min_timeout_s = min_timeout_s
        self._update_times_s: deque[float] = deque(maxlen=6)

    def record_update(self, now_s: float) -> None:
        self._update_times_s.append(now_s)

    @property
    def timeout_s(self) -> float:
        """Three times the median update interval, and at least `min_timeout_s`."""
        intervals_s = [later - earlier for earlier, later in pairwise(self._update_times_s)]
        if len(intervals_s) < 2:  # The first interval is partial, because polling started in the middle of it.
            longest_interval_s = max(intervals_s, default=0)
            return max(self._min_timeout_s, _INITIAL_SNAPSHOT_TIMEOUT_S, 3 * longest_interval_s)
        return max(self._min_timeout_s, 3 * statistics.median_high(intervals_s[1:]))


def _poll_snapshots(
    client: HttpCameraClient, request: CaptureRequest, response: requests.Response, initial_bytes: bytes
) -> CaptureEvents:
    """Yield each new snapshot once, starting with `response`. An unchanged one stays current until it times out."""
    period_s = 1 / (request.options.max_fps or _DEFAULT_SNAPSHOT_FPS)
    stale_after_s = request.options.stale_after_s
    tracker = SnapshotUpdateTracker(stale_after_s)
    previous_content = b""
    capture_time_s = -math.inf
    is_intact = False
    request_time_s = time.monotonic()
    while True:
        with response:
            content = initial_bytes + response.raw.read(network.MAX_FRAME_BYTES, decode_content=True)
        now_s = time.monotonic()
        frame = None
        if content != previous_content:
            # A changed snapshot is new regardless of its Last-Modified header, which some cameras never update.
            capture_time_s = request_time_s if previous_content else request_time_s - _get_response_age_s(response)
            previous_content = content
            frame = _decode_snapshot(content)
            is_intact = frame is not None
            tracker.record_update(now_s)
        if not is_intact:
            yield SetTimeout(CORRUPT_FRAME_MESSAGE)
        elif request_time_s - capture_time_s > tracker.timeout_s:
            yield KeepAlive(now_s)
            yield SetTimeout(_SNAPSHOT_STALE_MESSAGE)
        else:
            yield KeepAlive(now_s + period_s + stale_after_s)
            if frame:
                frame.time_s, frame.capture_time_s = now_s, capture_time_s
                yield frame
        yield SetTimeout(extra_timeout_s=period_s + OPEN_TIMEOUT_S)
        time.sleep(max(0, request_time_s + period_s - time.monotonic()))
        request_time_s = time.monotonic()
        response, initial_bytes = client.send_request(), b""


def _get_response_age_s(response: requests.Response) -> float:
    """Return the time from Last-Modified to Date, which are both on the server's clock, or 0 if either is missing."""
    try:
        sent_time = parsedate_to_datetime(response.headers["Date"])
        modified_time = parsedate_to_datetime(response.headers["Last-Modified"])
        return max(0, (sent_time - modified_time).total_seconds())
    except (KeyError, TypeError, ValueError):
        return 0


def _decode_snapshot(content: bytes) -> DecodedFrame | None:
    """Decode the image file in `content`, or return None if it is corrupt."""
    try:
        with closing(VideoDemuxer(io.BytesIO(content), network.NO_NESTED_PROTOCOLS_OPTIONS)) as demuxer:
            decoder = FFmpegDecoder(demuxer)
            first_packet = next(demuxer.read_packets(), None)
            frames = decoder.decode_packet(first_packet) + decoder.decode_packet(None)
    except av.FFmpegError:
        return None
    return next((frame for frame in frames if not frame.is_corrupt), None)

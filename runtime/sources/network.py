"""Connects to network streams over RTSP, RTMP, SRT and HTTP."""

import errno
import http.client
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import av
from av.stream import Discard

from runtime.common.errors import ErrorMessage, UserError
from runtime.sources.address import TLS_SCHEMES
from runtime.sources.decoder_options import quote_property
from runtime.sources.decoding import VideoDemuxer
from runtime.sources.gstreamer import GStreamerError, GStreamerPipeline, has_element
from runtime.sources.messages import (
    NO_FRAMES_MESSAGE,
    OPEN_TIMEOUT_S,
    CaptureEvents,
    CaptureRequest,
    LoginAccepted,
    LoginRefusedError,
    SetTimeout,
)
from runtime.sources.playout import play_file, play_stream
from runtime.sources.tls import diagnose_certificate, get_ca_file, open_connection, open_pinned_tunnel

STREAM_NOT_FOUND_MESSAGE = ErrorMessage("the camera has no such stream", "check the path in the URL")
NOT_VIDEO_MESSAGE = ErrorMessage("the received data is not video", "check the URL")
TLS_FAILED_MESSAGE = ErrorMessage("the TLS connection failed", "check the port, and the camera's TLS settings")
CONNECTION_FAILED_MESSAGE = ErrorMessage("cannot connect", "check the address and the port")
UNKNOWN_HOST_MESSAGE = ErrorMessage("the host name is unknown", "check its spelling")
_UNREACHABLE_MESSAGE = ErrorMessage("the host cannot be reached", "check the address and the network")
_MESSAGES_BY_ERRNO = {
    errno.ECONNREFUSED: CONNECTION_FAILED_MESSAGE,
    errno.EHOSTUNREACH: _UNREACHABLE_MESSAGE,
    errno.ENETUNREACH: _UNREACHABLE_MESSAGE,
}
MAX_FRAME_BYTES = 64 * 2**20
SEGMENT_TIMEOUT_S = 60.0
_MAX_STATUS_LINE_BYTES = 1024
_MIN_SHA_DIGEST_LIBAVFORMAT = (63, 0, 0)
_DEFAULT_FFMPEG_OPTIONS = {
    "allowed_media_types": "video",
    # Probing is short because the delay that it causes cannot be measured. The decoder finds the remaining parameters.
    "fpsprobesize": "0",
    "analyzeduration": "300000",
    "live_start_index": "-2",  # HLS starts with one segment to play and one in reserve.
}
NO_NESTED_PROTOCOLS_OPTIONS = {"protocol_whitelist": "none"}
"""These options prevent FFmpeg from opening other files or URLs, whatever format the received bytes declare."""
_UDP_OPTIONS = {"rtsp_transport": "udp", "buffer_size": str(4 * 2**20)}


class ByteStreamReader:
    """A file object for FFmpeg that reads `initial_bytes`, then calls `receive_chunk` until that returns no bytes."""

    def __init__(self, receive_chunk: Callable[[], bytes], initial_bytes: bytes = b"") -> None:
        self._receive_chunk = receive_chunk
        self._buffer = initial_bytes
        self.bytes_since_frame = 0

    def read(self, size: int) -> bytes:
        data = self._buffer or self._receive_chunk()
        self._buffer = data[size:]
        self.bytes_since_frame += min(size, len(data))
        if self.bytes_since_frame > MAX_FRAME_BYTES:  # FFmpeg would otherwise buffer up to 2 GB.
            raise UserError(f"a frame is over the limit of {MAX_FRAME_BYTES >> 20} MB", "check the URL")
        return data[:size]


def capture_rtsp(request: CaptureRequest) -> CaptureEvents:
    """Capture an RTSP stream over TCP, which loses no packets, or over UDP if the camera rejects TCP."""
    with _translate_ffmpeg_errors(request), _open_source_url(request) as url:
        try:
            demuxer = _open_demuxer(url, request.read_timeout_s, {"rtsp_transport": "tcp"})
            is_lossy = False
        except av.error.HTTPUnauthorizedError:
            _check_digest_algorithm(request)
            raise
        except av.FFmpegError as error:
            transport_was_rejected = error.errno == errno.EPROTONOSUPPORT or isinstance(
                error, av.error.HTTPOtherClientError | av.error.HTTPServerError | av.error.InvalidDataError
            )
            if not transport_was_rejected or request.source.target.startswith("rtsps"):
                raise
            yield SetTimeout(extra_timeout_s=2 * OPEN_TIMEOUT_S)
            demuxer = _open_demuxer(url, request.read_timeout_s, _UDP_OPTIONS)
            is_lossy = True
        yield from _play_demuxer(demuxer, request, is_lossy)


def capture_url(request: CaptureRequest) -> CaptureEvents:
    """Capture a URL that FFmpeg fetches itself: RTMP, or a seekable file."""
    # The URL of a pinned source is unencrypted, so FFmpeg must not send it to the proxy that `http_proxy` names.
    options = {"http_proxy": "none"} if request.options.certificate_sha256 else None
    with _translate_ffmpeg_errors(request), _open_source_url(request) as url:
        yield from _play_demuxer(_open_demuxer(url, request.read_timeout_s, options), request)


def capture_playlist(request: CaptureRequest, url: str, io_open: Callable[..., Any] | None = None) -> CaptureEvents:
    """Capture the HLS playlist at `url`. Unless `io_open` fetches its resources, FFmpeg does, without using TLS."""
    options = {"http_persistent": "0", "http_multiple": "0"} if io_open else {"protocol_whitelist": "http,tcp,crypto"}
    with _translate_ffmpeg_errors(request):
        demuxer = _open_demuxer(url, SEGMENT_TIMEOUT_S, options, format="hls", io_open=io_open)
        yield from _play_demuxer(demuxer, request)


def capture_byte_stream(
    request: CaptureRequest, reader: ByteStreamReader, container_format: str | None = None
) -> CaptureEvents:
    """Capture the video that `reader` supplies. FFmpeg detects the format if `container_format` is None."""
    with _translate_ffmpeg_errors(request):
        demuxer = _open_demuxer(reader, request.read_timeout_s, NO_NESTED_PROTOCOLS_OPTIONS, format=container_format)
        with closing(_play_demuxer(demuxer, request)) as events:
            for event in events:
                if event != SetTimeout():  # The event is a frame, or reports a late or corrupt one.
                    reader.bytes_since_frame = 0
                yield event


def capture_srt(request: CaptureRequest) -> CaptureEvents:
    """Capture an SRT stream. GStreamer receives it, because the FFmpeg in PyAV's wheels does not support SRT."""
    if not has_element("srtsrc"):
        raise UserError("SRT needs GStreamer's srtsrc", "sudo apt install gstreamer1.0-plugins-bad")

    def receive_chunk() -> bytes:
        with suppress(GStreamerError):  # A closed connection ends the stream, and is no failure of the decoder.
            if sample := pipeline.pull_sample(request.read_timeout_s):
                with sample.map_buffer() as data:
                    return data.tobytes()
        return b""

    with closing(GStreamerPipeline(f"srtsrc uri={quote_property(request.source.target)}")) as pipeline:
        if not (initial_bytes := receive_chunk()):
            raise UserError("the SRT stream does not start", "check the address, the stream id and the passphrase")
        yield from capture_byte_stream(request, ByteStreamReader(receive_chunk, initial_bytes))


@contextmanager
def _open_source_url(request: CaptureRequest) -> Iterator[str]:
    """Yield the URL for FFmpeg to open, and explain a failure that the source's certificate has caused."""
    url, fingerprint = request.source.target, request.options.certificate_sha256
    try:
        with open_pinned_tunnel(url, fingerprint) as ffmpeg_url:
            yield ffmpeg_url
    except av.FFmpegError:
        if urlsplit(url).scheme in TLS_SCHEMES and (message := diagnose_certificate(url, fingerprint)):
            raise UserError(message) from None
        raise


def _open_demuxer(
    file: Any, read_timeout_s: float, options: dict[str, str] | None = None, **open_arguments: Any
) -> VideoDemuxer:
    tls_options = {"tls_verify": "1", "ca_file": get_ca_file()}
    all_options = _DEFAULT_FFMPEG_OPTIONS | tls_options | (options or {})
    return VideoDemuxer(file, all_options, timeout=(OPEN_TIMEOUT_S, read_timeout_s), **open_arguments)


def _play_demuxer(demuxer: VideoDemuxer, request: CaptureRequest, is_lossy: bool = False) -> CaptureEvents:
    with closing(demuxer):
        yield LoginAccepted()
        for stream in demuxer.container.streams:
            if stream.index != demuxer.stream.index:
                stream.discard = Discard.all  # FFmpeg would otherwise fetch every variant of a playlist.
        # A live FLV stream may report the duration of the file from which it is relayed.
        is_flv = demuxer.container.format.name == "flv"
        is_file = demuxer.container.duration and request.source.target.startswith("http") and not is_flv
        yield from play_file(demuxer) if is_file else play_stream(demuxer, request, is_lossy)


@contextmanager
def _translate_ffmpeg_errors(request: CaptureRequest) -> Iterator[None]:
    """Replace FFmpeg's exceptions, whose messages contain the URL, with a `UserError` that is safe to display."""
    try:
        yield
    except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError):
        raise LoginRefusedError from None
    except av.error.HTTPNotFoundError:
        raise UserError(STREAM_NOT_FOUND_MESSAGE) from None
    except av.error.InvalidDataError:
        raise UserError(NOT_VIDEO_MESSAGE) from None
    except av.FFmpegError as error:
        if error.errno == errno.EIO:
            raise UserError(_diagnose_io_error(request.source.target)) from None
        raise UserError(_MESSAGES_BY_ERRNO.get(error.errno or 0, NO_FRAMES_MESSAGE)) from None


def _check_digest_algorithm(request: CaptureRequest) -> None:
    """Raise `UserError` if the RTSP camera's last digest challenge, which FFmpeg answers, has an unsupported algorithm.

    The request for the challenge contains no credentials, so it is not a failed login.
    """
    url_parts = urlsplit(request.source.target)
    if not url_parts.username:
        return
    url = url_parts._replace(netloc=url_parts.netloc.rpartition("@")[2]).geturl()
    try:
        with open_connection(url, request.options.certificate_sha256) as connection, connection.makefile("rb") as reply:
            connection.sendall(f"DESCRIBE {url} RTSP/1.0\r\nCSeq: 1\r\nAccept: application/sdp\r\n\r\n".encode())
            reply.readline(_MAX_STATUS_LINE_BYTES)
            challenges = http.client.parse_headers(reply).get_all("WWW-Authenticate", [])
    except (OSError, http.client.HTTPException):
        return
    digest_challenges = [challenge for challenge in challenges if challenge.lower().startswith("digest")]
    algorithm = digest_challenges and re.search(r'(?i)algorithm="?(SHA-\d+)', digest_challenges[-1])
    if algorithm and av.library_versions["libavformat"] < _MIN_SHA_DIGEST_LIBAVFORMAT:
        raise UserError(
            f"the camera asks for a {algorithm[1]} digest login, which PyAV {av.__version__} does not support",
            "set the camera's RTSP digest algorithm to MD5 only",
        )


def _diagnose_io_error(url: str) -> ErrorMessage:
    """Explain an EIO from `url`. FFmpeg uses it for an unknown host, a TLS failure and a closed connection."""
    url_parts = urlsplit(url)
    try:
        socket.getaddrinfo(url_parts.hostname, None)
    except (OSError, UnicodeError):
        return UNKNOWN_HOST_MESSAGE
    if url_parts.scheme in TLS_SCHEMES:
        return TLS_FAILED_MESSAGE
    if url_parts.scheme == "rtmp":
        return ErrorMessage("the server closed the connection", "check the stream's name and the credentials")
    return NO_FRAMES_MESSAGE

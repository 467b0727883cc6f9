"""Demuxes and decodes video with FFmpeg through PyAV, tracking timestamps, pixel aspect ratio and corruption."""

import errno
import functools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorRange, VideoReformatter

from runtime.common.errors import ErrorMessage, UserError
from runtime.common.resize import MAX_SIDE_PX, downscale_frame
from runtime.common.types import Frame, Size
from runtime.sources.decoded_frame import DecodedFrame

Packet: TypeAlias = "av.Packet[Any]"

CORRUPT_FRAME_MESSAGE = ErrorMessage(
    "the frame is corrupt", "check the camera's connection, or copy the recording again"
)
MAX_FRAME_PIXELS = MAX_SIDE_PX**2
_DEFAULT_FPS = 25.0
_CLOCK_RESET_THRESHOLD_S = 1.0
_MAX_REORDERED_FRAMES = 64
_PLANAR_FORMATS = {f"yuv{range_marker}{chroma}p" for range_marker in ("", "j") for chroma in (420, 422, 444)}
# These are the weights of red and blue in luma. The keys are FFmpeg's identifiers for BT.709 and BT.2020.
_LUMA_WEIGHTS_BY_COLORSPACE = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_BT601_LUMA_WEIGHTS = (0.299, 0.114)
# Cameras write metadata in any encoding, which PyAV rejects by default before version 19.
_METADATA_ARGUMENTS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class VideoDemuxer:
    """Opens `file`, a URL or a file object, and reads the packets of its largest video stream.

    `options` go to FFmpeg and `open_arguments` to `av.open`. FFmpeg's exceptions propagate. They contain the URL, so
    callers must not display them.
    """

    def __init__(self, file: Any, options: dict[str, str] | None = None, **open_arguments: Any) -> None:
        options = {"max_pixels": str(MAX_FRAME_PIXELS), **(options or {})}
        self.container: InputContainer = av.open(file, "r", options=options, **_METADATA_ARGUMENTS, **open_arguments)
        streams = [
            stream
            for stream in self.container.streams.video
            if stream.codec_context and not stream.disposition & Disposition.attached_pic
        ]
        if not streams or self.container.format.name == "tty":  # FFmpeg would render a text file as video.
            self.close()
            raise av.error.InvalidDataError(errno.EINVAL, "no video")
        self.stream = max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
        codec_context = self.stream.codec_context
        self.codec = codec_context.codec.name
        self.extradata = codec_context.extradata
        self.intra_only = codec_context.codec.intra_only
        self.time_base_s = float(self.stream.time_base or 1)
        self.has_timestamps = not self.has_flag(Flags.no_timestamps)
        """Whether the container has timestamps. Raw H.264 and MJPEG over HTTP have none."""
        is_avi = self.container.format.name == "avi"
        if self.has_timestamps:
            declared_fps = None if is_avi else self.stream.average_rate  # An AVI's rate may include empty frames.
        else:
            declared_fps = codec_context.framerate
        self.fps = float(declared_fps or self.stream.guessed_rate or _DEFAULT_FPS)
        self.has_frame_rate = self.has_timestamps or bool(declared_fps)
        self.in_decoding_order = not self.has_timestamps or is_avi
        """Whether packet timestamps follow decoding order, which differs from presentation order for B-frames."""
        stream_aspect = self.stream.sample_aspect_ratio
        overrides_codec = stream_aspect != codec_context.sample_aspect_ratio
        self._container_aspect = float(stream_aspect) if stream_aspect and overrides_codec else None

    def has_flag(self, flag: Flags) -> bool:
        return bool(self.container.format.flags & cast(int, flag.value))

    def get_pixel_aspect(self, codec_context: VideoCodecContext) -> float:
        """Return the container's pixel aspect ratio, or else that of `codec_context`, which a key frame can change."""
        return self._container_aspect or float(codec_context.sample_aspect_ratio or 1)

    def read_packets(self, demuxed_packets: Iterable[Packet] | None = None) -> Iterator[Packet]:
        """Yield the video packets of `demuxed_packets` (by default, of the container), each with a `pts` and a `dts`.

        If the source's clock is set back, later timestamps are offset so that they keep increasing.
        """
        offset = expected_dts = 0
        last_source_dts: int | None = None
        for packet in self.container.demux(self.stream) if demuxed_packets is None else demuxed_packets:
            if not packet.size or packet.stream_index != self.stream.index:
                continue
            dts = packet.dts if self.has_timestamps else None
            pts = None if self.in_decoding_order else packet.pts
            if dts is not None:
                step_back_s = 0 if last_source_dts is None else (last_source_dts - dts) * self.time_base_s
                if step_back_s > _CLOCK_RESET_THRESHOLD_S:
                    offset = expected_dts - dts
                last_source_dts = dts
            else:
                dts = expected_dts - offset if pts is None else pts
            packet.dts = dts + offset
            packet.pts = (dts if pts is None else pts) + offset
            expected_dts = dts + offset + (packet.duration or round(1 / self.fps / self.time_base_s))
            yield packet

    def get_packet_time_s(self, packet: Packet) -> float:
        return (packet.pts or 0) * self.time_base_s

    def close(self) -> None:
        self.container.close()


class FFmpegDecoder:
    """Decodes the packets of `demuxer` on the CPU.

    After a corrupt frame, every frame is marked corrupt until the next intact key frame, since it depends on that one.
    """

    def __init__(self, demuxer: VideoDemuxer) -> None:
        self._demuxer = demuxer
        self._codec_context = demuxer.stream.codec_context
        self._codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if self._codec_context.name == "mjpeg":  # This decoder has no other way to report corruption.
            self._codec_context.options["err_detect"] = "explode"
        # With several threads, H.264 fails to flag half of its corrupt frames. Each thread adds one frame of delay.
        self._codec_context.thread_count = 1 if demuxer.codec == "h264" or demuxer.intra_only else 2
        self._codec_context.thread_type = "FRAME"
        self._reformatter = VideoReformatter()
        self._pixel_aspect = 1.0
        self._last_time_s = -math.inf
        self._has_key_frame = False
        self._corrupt_range: tuple[int, int] | None = None
        """The timestamps of the first frame that may depend on a corrupt frame, and of the last corrupt frame."""
        self._pending_timestamps: deque[int] = deque(maxlen=_MAX_REORDERED_FRAMES)

    @property
    def is_corrupt(self) -> bool:
        return self._corrupt_range is not None

    def decode_packet(self, packet: "Packet | None") -> list[DecodedFrame]:
        """Return the frames that `packet` completes. None flushes the decoder, which then needs `reset_state`."""
        if packet is not None:
            self._has_key_frame = self._has_key_frame or packet.is_keyframe
            is_hevc_key_frame = self._demuxer.codec == "hevc" and packet.is_keyframe
            if (is_hevc_key_frame and inspect_key_frame(self._demuxer, packet).is_corrupt) or packet.is_corrupt:
                self._mark_corrupt(packet.dts, packet.pts)
            self._pending_timestamps.append(packet.pts or 0)
        try:
            frames = self._codec_context.decode(packet)
        except av.FFmpegError as error:
            _raise_if_oversized(self._codec_context, error)
            if packet is not None:
                self._mark_corrupt(packet.dts, self._pending_timestamps.pop())
            return []
        self._has_key_frame = self._has_key_frame or any(frame.key_frame for frame in frames)
        return [self._wrap_frame(frame) for frame in frames if self._has_key_frame]

    def reset_state(self) -> None:
        """Discard all buffered frames, so that decoding can resume from any key frame."""
        self._codec_context.flush_buffers()
        self._corrupt_range = None
        self._last_time_s = -math.inf
        self._pending_timestamps.clear()

    def _mark_corrupt(self, first_timestamp: int | None, last_timestamp: int | None) -> None:
        if self._has_key_frame:  # A stream that is joined between key frames is not corrupt.
            timestamps = (first_timestamp or 0, last_timestamp or 0, *(self._corrupt_range or ()))
            self._corrupt_range = min(timestamps), max(timestamps)

    def _resolve_pts(self, frame: av.VideoFrame) -> int:
        """Return the presentation timestamp of `frame`.

        If packets are timestamped in decoding order, the nth frame takes the timestamp of the nth packet.
        """
        pts = frame.pts or 0
        if not (self._demuxer.in_decoding_order and self._codec_context.has_b_frames):
            return pts
        while frame.key_frame and self._pending_timestamps and self._pending_timestamps[0] < pts:
            self._pending_timestamps.popleft()  # This packet produced no frame.
        return self._pending_timestamps.popleft() if self._pending_timestamps else pts

    def _wrap_frame(self, frame: av.VideoFrame) -> DecodedFrame:
        pts = self._resolve_pts(frame)
        if frame.is_corrupt:
            self._mark_corrupt(pts, pts)
        elif frame.key_frame and self._corrupt_range and pts > self._corrupt_range[1]:
            self._corrupt_range = None
        time_s = pts * self._demuxer.time_base_s
        self._last_time_s = time_s if time_s > self._last_time_s else self._last_time_s + 1 / self._demuxer.fps
        # If the sizes differ, the codec context already describes a later frame.
        if (frame.width, frame.height) == (self._codec_context.width, self._codec_context.height):
            self._pixel_aspect = self._demuxer.get_pixel_aspect(self._codec_context)
        return _FFmpegFrame(
            stored_wh=(frame.width, frame.height),
            time_s=self._last_time_s,
            is_key_frame=frame.key_frame,
            is_corrupt=self._corrupt_range is not None and pts >= self._corrupt_range[0],
            pixel_aspect=self._pixel_aspect,
            rotation_degrees=round(-frame.rotation / 90) % 4 * 90,
            frame=frame,
            reformatter=self._reformatter,
        )


@dataclass(frozen=True)
class KeyFrameInfo:
    """The properties of one key frame. `stored_wh` is None if the frame could not be decoded on its own."""

    is_corrupt: bool = False
    stored_wh: Size | None = None
    pixel_aspect: float = 1.0


def inspect_key_frame(demuxer: VideoDemuxer, packet: Packet) -> KeyFrameInfo:
    """Decode the H.264 or H.265 key frame in `packet` with a new decoder, to find what the main decoder cannot report.

    FFmpeg's H.265 decoder never flags corruption. However, it usually stops early in a corrupt frame, and a new
    decoder's chroma planes then retain their initial zeros, which are not a valid color.
    """
    codec_context = cast(VideoCodecContext, av.CodecContext.create(demuxer.codec, "r"))
    codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS), "skip_loop_filter": "all"}
    codec_context.extradata = demuxer.extradata
    codec_context.thread_count = 1
    try:
        frames = [*codec_context.decode(packet), *codec_context.decode(None)]
    except av.FFmpegError as error:
        _raise_if_oversized(codec_context, error)
        return KeyFrameInfo()
    if not frames:
        return KeyFrameInfo()
    frame = frames[0]
    is_incomplete = frame.format.name in _PLANAR_FORMATS and not np.all(
        _get_plane_pixels(frame.planes[1])[:, -1] | _get_plane_pixels(frame.planes[2])[:, -1]
    )
    pixel_aspect = demuxer.get_pixel_aspect(codec_context)
    return KeyFrameInfo(frame.is_corrupt or is_incomplete, (frame.width, frame.height), pixel_aspect)


def _raise_if_oversized(codec_context: VideoCodecContext, error: av.FFmpegError) -> None:
    size_was_rejected = error.errno == errno.EINVAL and not codec_context.width
    if size_was_rejected or codec_context.width * codec_context.height > MAX_FRAME_PIXELS:
        cause = f"the frame is over the limit of {MAX_FRAME_PIXELS // 10**6} megapixels"
        raise UserError(cause, "select a lower resolution") from None


@functools.cache
def _compute_bgr_transform(colorspace: int, is_full_range: bool) -> Frame:
    """Return the 3x4 affine matrix that converts Y, Cb and Cr to BGR in FFmpeg's `colorspace`."""
    red_weight, blue_weight = _LUMA_WEIGHTS_BY_COLORSPACE.get(colorspace, _BT601_LUMA_WEIGHTS)
    green_weight = 1 - red_weight - blue_weight
    cb_gain, cr_gain = 2 - 2 * blue_weight, 2 - 2 * red_weight
    matrix = np.array(
        [
            [1, cb_gain, 0],
            [1, -blue_weight * cb_gain / green_weight, -red_weight * cr_gain / green_weight],
            [1, 0, cr_gain],
        ]
    )
    matrix *= 1 if is_full_range else np.array([255 / 219, 255 / 224, 255 / 224])
    return np.column_stack([matrix, -matrix @ [0 if is_full_range else 16, 128, 128]]).astype(np.float32)


def _get_plane_pixels(plane: Any) -> Frame:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]


@dataclass(kw_only=True)
class _FFmpegFrame(DecodedFrame):
    frame: av.VideoFrame
    reformatter: VideoReformatter

    def to_bgr(self, size_wh: Size) -> Frame:
        """Downscale each plane to `size_wh` with the filter used for still images, then convert to BGR.

        The chroma planes get the full `size_wh`. At half of it, as a scaler leaves them, dense crowds count 2% low.
        """
        frame = self.frame
        if size_wh[0] < frame.width and frame.format.name in _PLANAR_FORMATS:
            planes = cv2.merge([downscale_frame(_get_plane_pixels(plane), size_wh) for plane in frame.planes])
            is_full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
            return cv2.transform(planes, _compute_bgr_transform(frame.colorspace, is_full_range))
        converted = self.reformatter.reformat(frame, format="bgr24", threads=1).to_ndarray()
        return np.ascontiguousarray(downscale_frame(converted, size_wh))

    def get_luma(self) -> Frame:
        if self.frame.format.name in _PLANAR_FORMATS:
            return _get_plane_pixels(self.frame.planes[0])
        return cv2.cvtColor(self.frame.to_ndarray(format="bgr24"), cv2.COLOR_BGR2GRAY)

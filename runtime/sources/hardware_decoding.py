"""Decodes and scales frames with GStreamer, which uses dedicated hardware on a Jetson.

Decoded frames stay in the decoder's memory. Only a requested frame passes through a scaler, so the CPU reads it once,
at the inference resolution.
"""

import math
import time
from dataclasses import dataclass

import cv2
from av.bitstream import BitStreamFilterContext

from runtime.common.resize import downscale_frame
from runtime.common.types import Frame, Size
from runtime.sources.decoded_frame import DecodedFrame
from runtime.sources.decoder_options import DecoderOption
from runtime.sources.decoding import KeyFrameInfo, Packet, VideoDemuxer, inspect_key_frame
from runtime.sources.gstreamer import GStreamerError, GStreamerPipeline, GStreamerSample

GSTREAMER_CODECS = {"h264": "h264", "hevc": "h265"}
"""GStreamer's name for each supported codec, by its FFmpeg name."""
_APP_SOURCE = "appsrc name=in is-live=true format=time"
_MAX_CACHED_SCALERS = 4
_SCALE_TIMEOUT_S = 4.0
_OUTPUT_WAIT_S = 0.02
# The decoder has stalled once it exceeds both of these limits without producing a frame.
_STALL_PACKET_COUNT = 20
_STALL_TIMEOUT_S = 5.0
_MAX_PENDING_PACKET_COUNT = 20
"""A decoder holds back at most 16 frames to reorder them, so more than this means that it is too slow."""
_TIMESTAMP_OFFSET_S = 60.0
"""GStreamer's timestamps cannot be negative, and a B-frame may precede the first key frame."""


class ScalerCache:
    """An LRU cache of pipelines that scale with `elements`. Each size has its own, so none is ever reconfigured."""

    def __init__(self, elements: str) -> None:
        self._elements = elements
        self._pipelines: dict[tuple[Size, str], GStreamerPipeline] = {}

    def scale_sample(self, sample: GStreamerSample, size_wh: Size, luma_only: bool) -> Frame:
        """Return `sample` scaled to `size_wh`, as its luma plane if `luma_only`, or else as BGR."""
        width, height = size_wh
        caps = f"video/x-raw,format={'I420' if luma_only else 'BGRx'},width={width},height={height}"
        pipeline = self._get_pipeline(sample.size_wh, caps)
        pipeline.push_sample(sample)
        if not (scaled_sample := pipeline.pull_sample(_SCALE_TIMEOUT_S)):
            raise GStreamerError(
                f"GStreamer's scaler produced no frame in {_SCALE_TIMEOUT_S:g} s", "run python -m runtime.doctor"
            )
        with scaled_sample.map_buffer() as data:
            if luma_only:  # Luma is the first plane, and its rows are padded to a multiple of four bytes.
                row_stride = width + -width % 4
                return data[: row_stride * height].reshape(height, -1)[:, :width].copy()
            rows = data[: len(data) // height * height].reshape(height, -1)
            return cv2.cvtColor(rows[:, : 4 * width].reshape(height, width, 4), cv2.COLOR_BGRA2BGR)

    def close(self) -> None:
        while self._pipelines:
            self._pipelines.popitem()[1].close()

    def _get_pipeline(self, input_wh: Size, output_caps: str) -> GStreamerPipeline:
        key = input_wh, output_caps
        description = f"{_APP_SOURCE} ! {self._elements} ! {output_caps}"
        pipeline = self._pipelines.pop(key, None) or GStreamerPipeline(description)
        self._pipelines[key] = pipeline
        if len(self._pipelines) > _MAX_CACHED_SCALERS:
            self._pipelines.pop(next(iter(self._pipelines))).close()
        return pipeline


@dataclass(kw_only=True)
class GStreamerFrame(DecodedFrame):
    """A frame in GStreamer's memory, which `scalers` converts on demand."""

    sample: GStreamerSample
    scalers: ScalerCache

    def to_bgr(self, size_wh: Size) -> Frame:
        even_wh = size_wh[0] + size_wh[0] % 2, size_wh[1] + size_wh[1] % 2  # NVIDIA's surfaces need even dimensions.
        return downscale_frame(self.scalers.scale_sample(self.sample, even_wh, luma_only=False), size_wh)

    def get_luma(self) -> Frame:
        return self.scalers.scale_sample(self.sample, self.stored_wh, luma_only=True)


class GStreamerDecoder:
    """Decodes the packets of `demuxer` with the GStreamer pipeline of `option`.

    FFmpeg still receives the packets, so authentication, transport and timestamps are the same on every machine. The
    hardware reports neither corruption nor the pixel aspect ratio, so key frames are also decoded on the CPU.
    """

    def __init__(self, demuxer: VideoDemuxer, option: DecoderOption) -> None:
        codec = GSTREAMER_CODECS[demuxer.codec]
        caps = f"video/x-{codec},stream-format=byte-stream,alignment=au"
        self._description = f"{_APP_SOURCE} ! {caps} ! {(option.pipeline or '').format(codec=codec)}"
        self._demuxer = demuxer
        self._scalers = ScalerCache(option.scaler)
        has_b_frames = demuxer.stream.codec_context.has_b_frames
        self._low_latency_property = None if has_b_frames else option.low_latency_property
        """Without this property, NVIDIA's decoder holds back 6 to 10 frames. With it, B-frames are out of order."""
        self._last_packet_time_s = -math.inf
        self._annex_b_filter = BitStreamFilterContext(f"{demuxer.codec}_mp4toannexb", demuxer.stream)
        self._pipeline: GStreamerPipeline | None = None
        self._key_frame_info = KeyFrameInfo()
        self._time_origin_s = 0.0
        self._key_frame_time_s = 0.0
        self._last_output_s = 0.0
        self._packets_since_output = 0
        self._pending_times_s: list[float] = []
        """The times of the pushed packets that are later than the last decoded frame."""
        self._has_backlog = False
        self.is_corrupt = False

    def decode_packet(self, packet: Packet) -> list[DecodedFrame]:
        """Push `packet`, and return the frames that are ready. Corruption or a backlog skips to a key frame."""
        time_s = self._demuxer.get_packet_time_s(packet)
        if self._low_latency_property and time_s < self._last_packet_time_s:  # The headers did not declare B-frames.
            self._low_latency_property = None
            self.close()
        self._last_packet_time_s = time_s
        headers = b""
        if packet.is_keyframe:
            info = inspect_key_frame(self._demuxer, packet)
            self.is_corrupt, self._key_frame_time_s = info.is_corrupt, time_s
            size_changed = info.stored_wh not in (None, self._key_frame_info.stored_wh)
            if not info.is_corrupt and (not self._pipeline or size_changed or self._has_backlog):
                self._restart_pipeline(time_s)
                headers = self._demuxer.extradata or b""
            if info.stored_wh and not info.is_corrupt:
                self._key_frame_info = info
        self.is_corrupt = self.is_corrupt or packet.is_corrupt
        if self.is_corrupt or not self._pipeline:
            return []
        data = b"".join(bytes(part) for part in self._annex_b_filter.filter(packet))
        # MP4 and FLV headers have no start code, and the filter has already inserted them.
        if headers.startswith(b"\0\0"):
            data = headers + data
        self._pipeline.push_bytes(data, time_s - self._time_origin_s)
        self._pending_times_s.append(time_s)
        return self._pull_frames(self._pipeline)

    def close(self) -> None:
        self._scalers.close()
        if self._pipeline:
            self._pipeline.close()
            self._pipeline = None

    def _restart_pipeline(self, time_s: float) -> None:
        self.close()
        self._pipeline = GStreamerPipeline(self._description, decoder_property=self._low_latency_property)
        self._time_origin_s = time_s - _TIMESTAMP_OFFSET_S
        self._last_output_s, self._packets_since_output = time.monotonic(), 0
        self._pending_times_s, self._has_backlog = [], False

    def _pull_frames(self, pipeline: GStreamerPipeline) -> list[DecodedFrame]:
        frames: list[DecodedFrame] = []
        while sample := pipeline.pull_sample(0 if frames else _OUTPUT_WAIT_S):
            time_s = sample.time_s + self._time_origin_s
            frames.append(
                GStreamerFrame(
                    stored_wh=sample.size_wh,
                    time_s=time_s,
                    is_key_frame=abs(time_s - self._key_frame_time_s) < 1e-3,
                    pixel_aspect=self._key_frame_info.pixel_aspect,
                    sample=sample,
                    scalers=self._scalers,
                )
            )
        self._packets_since_output += 1
        now_s = time.monotonic()
        if frames:
            self._last_output_s, self._packets_since_output = now_s, 0
            self._pending_times_s = [pending_s for pending_s in self._pending_times_s if pending_s > frames[-1].time_s]
            self._has_backlog = len(self._pending_times_s) > _MAX_PENDING_PACKET_COUNT
        elif self._packets_since_output > _STALL_PACKET_COUNT and now_s - self._last_output_s > _STALL_TIMEOUT_S:
            raise GStreamerError(
                f"GStreamer's decoder produced no frame in {_STALL_TIMEOUT_S:g} s", "run python -m runtime.doctor"
            )
        return frames

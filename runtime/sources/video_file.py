"""Reads all frames of a video file, a time range of it, or one frame per interval, decoding only what is needed."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import av
from av.format import Flags

from runtime.common.errors import UserError
from runtime.sources.address import Source
from runtime.sources.decoded_frame import DecodedFrame
from runtime.sources.decoding import FFmpegDecoder, Packet, VideoDemuxer
from runtime.sources.feed import FeedOptions

logger = logging.getLogger(__name__)

_MIN_KEY_FRAME_SAMPLING_S = 2.0
"""Sampling prefers key frames from this interval up. Below it, they are too rare to give evenly spaced samples."""
_MIN_SEEK_DISTANCE_S = 5.0
_MAX_DEFERRED_PACKETS = 2000
_DURATION_TOLERANCE_S = 0.25
_ROUNDING_TOLERANCE_S = 1e-4


def open_video(source: Source) -> VideoDemuxer:
    """Open the video file `source`. Raise `UserError` if FFmpeg cannot read it."""
    try:
        return VideoDemuxer(f"file:{source.target}")
    except av.FFmpegError:
        Path(source.target).open("rb").close()  # This raises a more specific error if permission is denied.
        cause = f"{source.label} is not a video, or is corrupt or truncated"
        raise UserError(cause, "copy it again or convert it to MP4") from None


class VideoFileReader:
    """Decodes the frames of the video file `source` that `options` select.

    The constructor raises `UserError` if the file cannot be opened. A later error is passed to `report_error`.
    """

    def __init__(self, source: Source, options: FeedOptions, report_error: Callable[[str], None]) -> None:
        self._label = source.label
        self._report_error = report_error
        self._demuxer = demuxer = open_video(source)
        self._decoder = FFmpegDecoder(demuxer)
        self._from_s = options.from_s
        self._to_s = options.to_s or math.inf
        self._every_s = options.every_s
        self._stream_start_s = (demuxer.stream.start_time or 0) * demuxer.time_base_s
        self._next_position_s = self._from_s
        """Frames before this position are skipped."""
        self._video_end_s = 0.0
        self._all_streams_end_s = 0.0
        self._reported_corruption = False
        self._reached_end_of_file = False
        self._read_bytes = 0
        self._total_bytes = Path(source.target).stat().st_size
        self._is_seekable = demuxer.has_timestamps and not demuxer.has_flag(Flags.ts_discont)
        """In other formats the timestamps may restart, so a position can be found only by reading every packet."""
        self.fps = min(demuxer.fps, 1 / self._every_s) if self._every_s else demuxer.fps
        self.creation_time_unix_s = get_creation_time_unix_s(demuxer)
        self._duration_s = get_duration_s(demuxer) if self._is_seekable else None
        if self._duration_s and self._from_s >= self._duration_s:
            raise self._build_out_of_range_error(self._duration_s)
        if not demuxer.has_frame_rate:
            remedy = "remux it with its rate: ffmpeg -r RATE -i FILE -c copy FILE.mp4"
            logger.warning("%s declares no frame rate, so %g fps is assumed; %s", self._label, demuxer.fps, remedy)

    def compute_progress(self, position_s: float) -> float:
        """Return the fraction of the selected range before `position_s`, or of the bytes read if its end is unknown."""
        end_s = min(self._to_s, self._duration_s or math.inf)
        if end_s == math.inf:
            return self._read_bytes / max(1, self._total_bytes)
        return min(1, (position_s - self._from_s) / (end_s - self._from_s))

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield the selected frames, each with its position in the file as its `time_s`."""
        has_frames = False
        try:
            for frame in self._select_frames():
                if frame.time_s >= self._to_s - _ROUNDING_TOLERANCE_S:
                    break
                has_frames = True
                yield frame
            if self._reached_end_of_file:
                self._check_truncation()
        finally:
            self._demuxer.close()
        if has_frames:
            return
        if self._from_s >= self._video_end_s > 0:
            raise self._build_out_of_range_error(self._video_end_s)
        range_suffix = " in the selected time range" if self._from_s or self._to_s < math.inf else ""
        raise UserError(f"{self._label} contains no decodable frame{range_suffix}", "convert it to H.264 MP4")

    def _select_frames(self) -> Iterator[DecodedFrame]:
        """Yield the frames that are due, deferring each packet until no later key frame can make it unnecessary."""
        key_frame_wait_s = self._every_s if self._every_s and self._every_s >= _MIN_KEY_FRAME_SAMPLING_S else 0.0

        def is_within_key_frame_wait(position_s: float) -> bool:
            return position_s < min(self._next_position_s + key_frame_wait_s, self._to_s)

        deferred: deque[Packet] = deque()
        for packet in self._read_packets():
            position_s = self._get_position_s(packet) + _ROUNDING_TOLERANCE_S
            while deferred and (not is_within_key_frame_wait(position_s) or len(deferred) > _MAX_DEFERRED_PACKETS):
                yield from self._decode_due_frames(deferred.popleft())
            if self._next_position_s >= self._to_s:
                return
            if packet.is_keyframe and is_within_key_frame_wait(position_s):
                deferred.clear()
                self._decoder.reset_state()
                if position_s >= self._next_position_s:
                    yield from self._decode_due_frames(packet)
                    yield from self._decode_due_frames(None)
                    self._decoder.reset_state()
            deferred.append(packet)
        for remaining_packet in (*deferred, None):
            if self._next_position_s + _ROUNDING_TOLERANCE_S < self._video_end_s or not self._every_s:
                yield from self._decode_due_frames(remaining_packet)

    def _decode_due_frames(self, packet: "Packet | None") -> Iterator[DecodedFrame]:
        frames = self._decoder.decode_packet(packet)
        if self._decoder.is_corrupt and not self._reported_corruption:
            self._reported_corruption = True
            position_s = max(0, self._video_end_s if packet is None else self._get_position_s(packet))
            self._report_error(
                f"{self._label} is corrupt at {position_s:.1f} s, and corrupt frames are not counted; copy it again"
            )
        for frame in frames:
            frame.time_s = round(frame.time_s - self._stream_start_s, 6)
            if frame.time_s + _ROUNDING_TOLERANCE_S >= self._next_position_s:
                if self._every_s:
                    interval_count = (frame.time_s + _ROUNDING_TOLERANCE_S - self._from_s) // self._every_s + 1
                    self._next_position_s = self._from_s + interval_count * self._every_s
                yield frame

    def _read_packets(self) -> Iterator[Packet]:
        """Yield the video packets, seeking forward when the next due position is distant.

        A seek starts only from a key frame, so the key frame at which it arrives is never an earlier one.
        """
        demuxer = self._demuxer
        seek_target_s = None
        while True:
            for packet in demuxer.read_packets(self._demux_all_streams()):
                position_s = self._get_position_s(packet)
                duration_s = (packet.duration or 0) * demuxer.time_base_s or 1 / demuxer.fps
                self._video_end_s = max(self._video_end_s, position_s + duration_s)
                yield packet
                is_distant = self._next_position_s - position_s > _MIN_SEEK_DISTANCE_S
                if is_distant and self._next_position_s != seek_target_s and packet.is_keyframe and self._is_seekable:
                    seek_target_s = self._next_position_s
                    with suppress(av.FFmpegError):  # If the file has no index, reading continues sequentially.
                        timestamp = round((seek_target_s + self._stream_start_s) / demuxer.time_base_s)
                        demuxer.container.seek(timestamp, stream=demuxer.stream)
                        break
            else:
                self._reached_end_of_file = self._video_end_s < self._to_s
                return

    def _demux_all_streams(self) -> Iterator[Packet]:
        """Yield the packets of every stream, because the audio may determine the container's duration."""
        try:
            for packet in self._demuxer.container.demux():
                if packet.pts is not None and packet.time_base:
                    end_s = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self._all_streams_end_s = max(self._all_streams_end_s, end_s)
                self._read_bytes = packet.pos or self._read_bytes
                yield packet
        except av.FFmpegError:
            self._report_error(f"{self._label} cannot be read past {self._video_end_s:.1f} s; copy it again")

    def _get_position_s(self, packet: Packet) -> float:
        return self._demuxer.get_packet_time_s(packet) - self._stream_start_s

    def _check_truncation(self) -> None:
        end_s = self._video_end_s if self._demuxer.stream.duration else self._all_streams_end_s
        if self._duration_s and end_s + 2 / self._demuxer.fps + _DURATION_TOLERANCE_S < self._duration_s:
            detail = f"its frames end at {self._video_end_s:.1f} s of {self._duration_s:.1f} s"
            self._report_error(f"{self._label} seems truncated: {detail}; copy it again")

    def _build_out_of_range_error(self, duration_s: float) -> UserError:
        return UserError(f"{self._label} ends at {duration_s:.1f} s", f"start before that, not at {self._from_s:g} s")


def get_duration_s(demuxer: VideoDemuxer) -> float | None:
    """Return the declared duration of the video stream, or else of the longest stream, or None if there is neither."""
    # FFmpeg scales the duration of a truncated AVI to the bytes that are present, so its frame count is used instead.
    duration = demuxer.stream.frames if demuxer.container.format.name == "avi" else demuxer.stream.duration
    if duration:
        return duration * demuxer.time_base_s
    return (demuxer.container.duration or 0) / av.time_base or None


def get_creation_time_unix_s(demuxer: VideoDemuxer) -> float | None:
    """Return the `creation_time` in the container's metadata, or None if it is missing or invalid."""
    try:
        return datetime.fromisoformat(demuxer.container.metadata["creation_time"].replace("Z", "+00:00")).timestamp()
    except (KeyError, ValueError):
        return None

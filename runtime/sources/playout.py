"""Plays streams in real time: it estimates each frame's age, and drops a connection that stays behind."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain

import av

from runtime.common.errors import ErrorMessage, UserError
from runtime.sources.decoding import CORRUPT_FRAME_MESSAGE, FFmpegDecoder, Packet, VideoDemuxer
from runtime.sources.hardware_decoding import GSTREAMER_CODECS, GStreamerDecoder
from runtime.sources.messages import CaptureEvents, CaptureRequest, DecoderSelected, KeepAlive, SetTimeout
from runtime.sources.stream_clock import PacketArrival, StreamClock

_LATE_FRAMES_MESSAGE = ErrorMessage(
    "frames arrive too late",
    "select a stream with a lower bitrate, fix the network, or set timestamps: arrival if the camera's clock is slow",
)
_MAX_QUEUE_DELAY_S = 0.5
_LAG_CHECK_INTERVAL_S = 1.0
_POLL_INTERVAL_S = 0.5
_MAX_PACKET_GAP_S = 2.0
_MAX_QUEUED_PACKETS = 8192


class _PacketReceiver:
    """Reads `packets` in its own thread, so that the arrival times given to `clock` do not depend on the decoder.

    If `drop_backlog` is set, a key frame discards the queued packets when the decoder has fallen behind.
    """

    def __init__(
        self, demuxer: VideoDemuxer, packets: Iterator[Packet], clock: StreamClock, drop_backlog: bool
    ) -> None:
        self._clock = clock
        self._demuxer = demuxer
        self._packets = packets
        self._drop_backlog = drop_backlog
        self._queue: deque[tuple[Packet, float]] = deque()
        self._condition = threading.Condition()
        self._has_ended = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._receive_packets, daemon=True)
        self._thread.start()

    def poll_packets(self) -> Iterator[tuple[Packet, float] | None]:
        """Yield each packet with its arrival time, and None after each `_POLL_INTERVAL_S` without a packet."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue or self._has_ended, _POLL_INTERVAL_S)
                item = self._queue.popleft() if self._queue else None
                if not item and self._has_ended:
                    break
            yield item
        if self._error:
            raise self._error

    def close(self) -> None:
        """Wait for the thread to stop, because the container must not be closed while it is being read."""
        self._has_ended = True
        self._thread.join()

    def _receive_packets(self) -> None:
        demuxer = self._demuxer
        try:
            for packet in self._packets:
                arrival_s = time.monotonic()
                if not demuxer.has_timestamps:
                    packet.pts = packet.dts = round(arrival_s / demuxer.time_base_s)
                pts_s, dts_s = demuxer.get_packet_time_s(packet), (packet.dts or 0) * demuxer.time_base_s
                self._clock.record_arrival(PacketArrival(pts_s, dts_s, arrival_s, packet.size, packet.is_keyframe))
                with self._condition:
                    if self._drop_backlog and packet.is_keyframe and self._has_backlog(arrival_s):
                        self._queue.clear()
                    self._queue.append((packet, arrival_s))
                    self._condition.notify()
                if self._has_ended or len(self._queue) > _MAX_QUEUED_PACKETS:
                    break
        except Exception as error:
            self._error = error
        with self._condition:
            self._has_ended = True
            self._condition.notify()

    def _has_backlog(self, now_s: float) -> bool:
        if not self._queue:
            return False
        _, oldest_arrival_s = self._queue[0]
        return self._demuxer.intra_only or now_s - oldest_arrival_s > _MAX_QUEUE_DELAY_S


def _mark_packet_loss(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Yield `packets`, and set `is_corrupt` on those that may be missing a datagram.

    FFmpeg reports a lost datagram only in a warning. The gap is in the packet that it returns next, or the one after.
    """
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    previous_had_loss = False
    with av.logging.Capture() as warnings:
        for packet in packets:
            has_loss = any("missed" in text for _, _, text in warnings)
            warnings.clear()
            packet.is_corrupt = packet.is_corrupt or has_loss or previous_had_loss
            previous_had_loss = has_loss
            yield packet


class _PacketPacer:
    """Releases packets at the rate of their timestamps. A late packet shifts the schedule of all later ones."""

    def __init__(self, demuxer: VideoDemuxer) -> None:
        self._time_base_s = demuxer.time_base_s
        self._last_dts: int | None = None
        self._due_s = time.monotonic()

    def wait_until_due(self, packet: Packet, arrival_s: float = -math.inf) -> None:
        dts = packet.dts or 0
        step_s = 0 if self._last_dts is None else (dts - self._last_dts) * self._time_base_s
        self._last_dts = dts
        self._due_s = max(arrival_s, self._due_s + min(step_s, _MAX_PACKET_GAP_S))
        time.sleep(max(0, self._due_s - time.monotonic()))


class _LagMonitor:
    """Ends a connection that is late and not recovering, since a new connection starts at the camera's newest frame."""

    def __init__(self) -> None:
        self._check_time_s: float | None = None
        self._checked_lag_s = 0.0

    def check_lag(self, excess_lag_s: float) -> None:
        """Raise `UserError` if `excess_lag_s` stays positive and barely decreases for `_LAG_CHECK_INTERVAL_S`."""
        now_s = time.monotonic()
        if excess_lag_s <= 0:
            self._check_time_s = None
        elif self._check_time_s is None or now_s - self._check_time_s > _LAG_CHECK_INTERVAL_S:
            is_recovering = excess_lag_s <= self._checked_lag_s - 0.1 * _LAG_CHECK_INTERVAL_S
            if self._check_time_s is not None and not is_recovering:
                raise UserError(_LATE_FRAMES_MESSAGE)
            self._check_time_s, self._checked_lag_s = now_s, excess_lag_s


def play_file(demuxer: VideoDemuxer) -> CaptureEvents:
    """Yield the frames of the file in `demuxer` in real time, as a camera would."""
    decoder, pacer = FFmpegDecoder(demuxer), _PacketPacer(demuxer)
    for packet in chain(demuxer.read_packets(), [None]):
        if packet is not None:
            pacer.wait_until_due(packet)
        frames = [frame for frame in decoder.decode_packet(packet) if not frame.is_corrupt]
        for frame in frames:
            frame.capture_time_s = time.monotonic()
        yield from frames
        if not frames:
            yield SetTimeout(CORRUPT_FRAME_MESSAGE if decoder.is_corrupt else None)


def play_stream(demuxer: VideoDemuxer, request: CaptureRequest, is_lossy: bool = False) -> CaptureEvents:
    """Yield the frames of the live stream in `demuxer` that arrive on time. `is_lossy` enables packet loss detection.

    An HLS stream arrives in segments, so it is paced by its timestamps, which adds a delay.
    """
    is_segmented = demuxer.container.format.name == "hls"
    uses_gstreamer = bool(request.decoder_option.pipeline) and demuxer.codec in GSTREAMER_CODECS and not is_lossy
    with ExitStack() as stack:
        yield DecoderSelected(uses_gstreamer)
        decoder: GStreamerDecoder | FFmpegDecoder
        if uses_gstreamer:
            decoder = stack.enter_context(closing(GStreamerDecoder(demuxer, request.decoder_option)))
        else:
            decoder = FFmpegDecoder(demuxer)
        packets = _mark_packet_loss(demuxer.read_packets()) if is_lossy else demuxer.read_packets()
        clock = StreamClock(request.options.timestamps if demuxer.has_timestamps and not is_segmented else "camera")
        receiver = stack.enter_context(closing(_PacketReceiver(demuxer, packets, clock, drop_backlog=not is_segmented)))
        pacer, lag_monitor = _PacketPacer(demuxer), _LagMonitor()
        first_packet_times_s: tuple[float, float] | None = None
        for item in receiver.poll_packets():
            if item is None:
                yield SetTimeout()
                continue
            packet, arrival_s = item
            timestamp_s = demuxer.get_packet_time_s(packet)
            first_packet_times_s = first_packet_times_s or (timestamp_s, arrival_s)
            max_age_s = request.options.stale_after_s
            if is_segmented:  # A segmented stream may also lag by twice its initial delay.
                pacer.wait_until_due(packet, arrival_s)
                first_timestamp_s, first_arrival_s = first_packet_times_s
                max_age_s += 2 * max(0, first_arrival_s - clock.to_monotonic_s(first_timestamp_s))
            lag_monitor.check_lag(time.monotonic() - clock.to_monotonic_s(timestamp_s) - max_age_s)
            frames = [frame for frame in decoder.decode_packet(packet) if not frame.is_corrupt]
            if not frames:
                yield SetTimeout(CORRUPT_FRAME_MESSAGE if decoder.is_corrupt else None)
            for frame in frames:
                now_s = time.monotonic()
                frame.capture_time_s = min(now_s, clock.to_monotonic_s(frame.time_s))
                frame.time_s = clock.rescale_frame_time_s(frame.time_s)
                if now_s > frame.capture_time_s + max_age_s:
                    yield SetTimeout(_LATE_FRAMES_MESSAGE)
                    continue
                if is_segmented:
                    yield KeepAlive(now_s + request.options.stale_after_s)
                yield frame

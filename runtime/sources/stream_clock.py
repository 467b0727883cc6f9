"""Maps a live stream's timestamps to local time, and distinguishes a slow camera clock from a slow link."""

import math
import statistics
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from runtime.sources.feed import TimestampSetting

_MAX_CLOCK_DRIFT = 0.001
"""The drift allowed for, in seconds per second. It is far more than that of any quartz oscillator."""
_MIN_WINDOW_S = 2.0
_MIN_WINDOW_PACKETS = 8
_MAX_WINDOW_PACKETS = 1024
_MIN_AUTOMATIC_RATE = 2 / 3
_RATE_TOLERANCE = 0.03
"""A measured rate that is this close to 1 is attributed to jitter."""
_MIN_PACED_FRACTION = 0.7
_MIN_PACED_GAP_RATIO = 0.4
"""A packet is paced if it follows its predecessor by at least this fraction of the mean gap."""
_MAX_KEY_FRAME_TRANSFER_RATIO = 0.6
_CONFIRMING_WINDOW_COUNT = 3


class PacketArrival(NamedTuple):
    """One packet's timestamps on the stream's clock, its `time.monotonic()` of arrival, and its size."""

    pts_s: float
    dts_s: float
    arrival_s: float
    byte_count: int
    is_key_frame: bool


class StreamClock:
    """Maps a stream's timestamps to `time.monotonic()`, using the packet that arrived with the smallest delay.

    Timestamps fall behind if the link is too slow, but also if a camera sends fewer frames a second than it stamps.
    With `timestamps` set to "auto", that lag is discounted only while the link has spare capacity. With "arrival" it is
    always discounted, and with "camera" never.
    """

    def __init__(self, timestamps: TimestampSetting = "auto") -> None:
        self._timestamps = timestamps
        self._offset_s = math.inf
        self._last_arrival_s = 0.0
        self._window: deque[PacketArrival] = deque(maxlen=_MAX_WINDOW_PACKETS)
        self._idle_window_count = 0
        self._rate = 1.0
        """The stream's seconds per real second."""
        self._window_rates = deque([1.0] * _CONFIRMING_WINDOW_COUNT, _CONFIRMING_WINDOW_COUNT)
        self._last_frame_times_s: tuple[float, float] | None = None

    def record_arrival(self, packet: PacketArrival) -> None:
        max_offset_s = self._offset_s + _MAX_CLOCK_DRIFT * (packet.arrival_s - self._last_arrival_s)
        if self._timestamps == "arrival":
            max_offset_s = math.inf
        self._offset_s = min(max_offset_s, packet.arrival_s - packet.pts_s)
        self._last_arrival_s = packet.arrival_s
        if self._timestamps != "camera":
            self._window.append(packet)
            if self._is_window_complete():
                self._measure_rate(list(self._window))
                self._window = deque([packet], _MAX_WINDOW_PACKETS)

    def to_monotonic_s(self, timestamp_s: float) -> float:
        return timestamp_s + self._offset_s

    def rescale_frame_time_s(self, timestamp_s: float) -> float:
        """Return the next frame's `timestamp_s` on a continuous clock that counts real seconds, as speeds require."""
        last_timestamp_s, last_time_s = self._last_frame_times_s or (timestamp_s, timestamp_s)
        time_s = last_time_s + (timestamp_s - last_timestamp_s) / self._rate
        self._last_frame_times_s = timestamp_s, time_s
        return time_s

    def _is_window_complete(self) -> bool:
        """Return whether the window is long enough, and ends just after a key frame unless none is needed."""
        window = self._window
        if len(window) < _MIN_WINDOW_PACKETS or window[-1].arrival_s - window[0].arrival_s < _MIN_WINDOW_S:
            return False
        return self._timestamps == "arrival" or window[-4].is_key_frame

    def _measure_rate(self, packets: list[PacketArrival]) -> None:
        duration_s = packets[-1].arrival_s - packets[0].arrival_s
        rate = (packets[-1].dts_s - packets[0].dts_s) / duration_s
        if self._timestamps == "auto":
            if rate < _MIN_AUTOMATIC_RATE or not _has_spare_capacity(packets):
                self._idle_window_count = 0
                return
            self._idle_window_count += 1
            # One window excuses only its own lag, because a congested link may be fast for a moment.
            is_confirmed = self._idle_window_count >= _CONFIRMING_WINDOW_COUNT
            max_offset_s = math.inf if is_confirmed else self._offset_s + max(0, 1 - rate) * duration_s
            self._offset_s = min(max_offset_s, *(packet.arrival_s - packet.pts_s for packet in packets[-3:]))
        self._window_rates.append(rate)
        median_rate = statistics.median(self._window_rates)  # One delayed packet makes a single window look slow.
        self._rate = median_rate if 0 < median_rate < 1 - _RATE_TOLERANCE else 1.0


def _has_spare_capacity(packets: list[PacketArrival]) -> bool:
    """Return whether the camera, and not the link, determined when `packets` arrived.

    A saturated link takes a time proportional to each packet's size, or delivers packets in bursts. An idle link
    delivers them evenly, and transfers the large key frames at well over the average throughput.
    """
    gaps_s = [later.arrival_s - earlier.arrival_s for earlier, later in pairwise(packets)]
    min_gap_s = _MIN_PACED_GAP_RATIO * statistics.fmean(gaps_s)
    if statistics.fmean(gap_s >= min_gap_s for gap_s in gaps_s) < _MIN_PACED_FRACTION:
        return False
    seconds_per_byte = sum(gaps_s) / sum(packet.byte_count for packet in packets[1:])
    # A demuxer may return a packet only when the next one starts, so the key frame is timed with its successor.
    return all(
        after.arrival_s - before.arrival_s
        < _MAX_KEY_FRAME_TRANSFER_RATIO * seconds_per_byte * (packet.byte_count + after.byte_count)
        for before, packet, after in zip(packets, packets[1:], packets[2:], strict=False)
        if packet.is_key_frame
    )

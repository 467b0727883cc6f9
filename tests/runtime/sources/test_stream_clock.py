"""Tests of frame ages on simulated links, for a camera that stamps 25 frames a second."""

import math

import numpy as np
import pytest

from runtime.sources.stream_clock import PacketArrival, StreamClock

PACKET_BYTES = 5000
KEY_FRAME_BYTES = 50_000


def simulate_stream(clock, sent_fps=25, get_capacity=lambda time_s: 20, key_frame_interval=50, burst_s=0.0):
    """Send 2 minutes of packets to `clock`, and return their estimated ages, true ages and rescaled times.

    `get_capacity` gives the link's throughput relative to the stream's. The link delivers at multiples of `burst_s`.
    """
    rng = np.random.default_rng(0)
    bytes_per_s = sent_fps * (PACKET_BYTES + (KEY_FRAME_BYTES - PACKET_BYTES) / key_frame_interval)
    link_idle_s, rows = 0.0, []
    for index in range(round(120 * sent_fps)):
        timestamp_s, capture_s, is_key_frame = index / 25, index / sent_fps, index % key_frame_interval == 0
        byte_count = KEY_FRAME_BYTES if is_key_frame else PACKET_BYTES
        start_s = max(link_idle_s, capture_s + rng.uniform(0, 0.02))
        link_idle_s = start_s + byte_count / (bytes_per_s * get_capacity(start_s))
        arrival_s = math.ceil(link_idle_s / burst_s) * burst_s if burst_s else link_idle_s
        clock.record_arrival(PacketArrival(timestamp_s, timestamp_s, arrival_s, byte_count, is_key_frame))
        estimated_age_s = arrival_s - clock.to_monotonic_s(timestamp_s)
        rows.append((estimated_age_s, arrival_s - capture_s, clock.rescale_frame_time_s(timestamp_s)))
    return np.transpose(rows)


@pytest.mark.parametrize("key_frame_interval", [10, 50, 250])
@pytest.mark.parametrize("sent_fps", [18, 21, 24.8, 25])
def test_slow_camera_clock_on_idle_link_is_not_late_and_is_rescaled(sent_fps, key_frame_interval):
    ages_s, _, times_s = simulate_stream(StreamClock(), sent_fps, key_frame_interval=key_frame_interval)
    assert ages_s.max() < 0.3 + max(3, 1.05 * key_frame_interval / sent_fps) * (1 - sent_fps / 25)
    assert np.diff(times_s)[-500:] == pytest.approx(1 / sent_fps, rel=0.03)
    assert np.diff(times_s).min() > 0 and np.diff(times_s).max() < 0.1


@pytest.mark.parametrize("burst_s", [0, 0.1, 0.5])
@pytest.mark.parametrize("capacity", [0.5, 0.84, 0.95])
def test_saturated_link_has_its_true_lag(capacity, burst_s):
    ages_s, true_ages_s, _ = simulate_stream(StreamClock(), get_capacity=lambda _: capacity, burst_s=burst_s)
    assert true_ages_s[-1] > 5 and ages_s[-1] > true_ages_s[-1] - 1.5


def test_link_that_saturates_behind_slow_camera_clock_is_late():
    ages_s, true_ages_s, _ = simulate_stream(StreamClock(), 21, lambda time_s: 20 if time_s < 60 else 0.8)
    assert ages_s[:1200].max() < 1 and ages_s[-1] > true_ages_s[-1] > 10


def test_timestamps_setting_overrides_detection():
    ages_s, _, times_s = simulate_stream(StreamClock("arrival"), 10, key_frame_interval=1)
    assert ages_s.max() < 0.01 and times_s[-1] - times_s[-101] == pytest.approx(10, rel=0.02)
    assert simulate_stream(StreamClock("camera"), 21)[0][-1] > 18


def test_clock_drift_is_not_lag():
    assert simulate_stream(StreamClock("camera"), 25 * 0.9995)[0][-100:].min() < 0.005


@pytest.mark.parametrize("timestamps", ["auto", "arrival"])
@pytest.mark.parametrize("delayed_index", [103, 150, 153])
def test_one_delayed_packet_does_not_rescale_an_accurate_clock(timestamps, delayed_index):
    clock, arrival_s, times_s = StreamClock(timestamps), 0, []
    for index in range(300):
        timestamp_s, is_key_frame = index / 25, index % 50 == 0
        arrival_s = max(arrival_s, timestamp_s + (0.3 if index == delayed_index else 0))
        byte_count = KEY_FRAME_BYTES if is_key_frame else PACKET_BYTES
        clock.record_arrival(PacketArrival(timestamp_s, timestamp_s, arrival_s, byte_count, is_key_frame))
        times_s.append(clock.rescale_frame_time_s(timestamp_s))
    assert np.diff(times_s) == pytest.approx(1 / 25)

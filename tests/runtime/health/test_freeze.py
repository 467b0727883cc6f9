"""Tests of frozen and blank frame detection, on frames that have passed through real encoders."""

import itertools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from benchmarks.view_faults import add_noise, draw_clock
from runtime.health.freeze import (
    FROZEN_MESSAGE,
    MOTION_STOPPED_FLAG,
    NO_SENSOR_NOISE_FLAG,
    FreezeDetector,
    FreezeResult,
    is_blank_frame,
)
from runtime.sources import read_frames

FPS = 10
ENCODER_SETTINGS = {
    "fixed quality": ("libx264", {"qp": "28", "g": "40"}),
    "rate factor": ("libx264", {"crf": "23", "g": "20"}),
    "fixed bit rate": ("libx264", {"b": "150k", "g": "20"}),
    "h265": ("libx265", {"x265-params": "qp=28:keyint=20:log-level=none:pools=none", "preset": "ultrafast"}),
    "mjpeg": ("mjpeg", {"qmin": "4", "qmax": "4"}),
}


@pytest.fixture(scope="module")
def street_frames():
    frames = itertools.islice(read_frames("demo"), 2 * FPS)
    return [cv2.resize(frame, (256, 192), interpolation=cv2.INTER_AREA) for frame in frames]


def encode_and_decode(codec, options, frames):
    """Encode `frames` with a clock overlay, and yield each decoded luma plane with its key frame flag."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.thread_count = 256, 192, 1
    encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    encoder.time_base, encoder.framerate = Fraction(1, FPS), FPS
    encoder.options = ({} if codec == "mjpeg" else {"preset": "veryfast", "tune": "zerolatency"}) | options
    decoder = av.CodecContext.create({"libx264": "h264", "libx265": "hevc"}.get(codec, codec), "r")
    for index, frame in enumerate(frames):
        video_frame = av.VideoFrame.from_ndarray(draw_clock(frame, index / FPS), "bgr24")
        video_frame.pts = index
        for packet in encoder.encode(video_frame):
            yield from ((decoded.to_ndarray()[:192], bool(decoded.key_frame)) for decoded in decoder.decode(packet))


def run_freeze_detector(decoded_frames, fps=FPS, reports_key_frames=True):
    detector = FreezeDetector(frozen_after_s=3)
    return [
        detector.check_frame(luma, index / fps, is_key_frame if reports_key_frames else None)
        for index, (luma, is_key_frame) in enumerate(decoded_frames)
    ]


def generate_static_frames(frame, duration_s, noise_sigma):
    if not noise_sigma:
        return [frame] * duration_s * FPS
    return [add_noise(frame, noise_sigma, seed) for seed in range(duration_s * FPS)]


@pytest.mark.parametrize("codec", ENCODER_SETTINGS)
def test_freeze_under_clock_overlay_is_flagged_then_obscured_until_motion_resumes(street_frames, codec):
    decoded_frames = list(
        encode_and_decode(
            *ENCODER_SETTINGS[codec],
            street_frames + generate_static_frames(street_frames[-1], 16, noise_sigma=0) + street_frames,
        )
    )
    for results in (run_freeze_detector(decoded_frames), run_freeze_detector(decoded_frames, reports_key_frames=False)):
        assert set(results[: 4 * FPS]) | set(results[-FPS:]) == {FreezeResult()}
        assert results[18 * FPS - 1].obscured_reason == FROZEN_MESSAGE
    assert run_freeze_detector(decoded_frames)[5 * FPS + 5] in (
        FreezeResult(FROZEN_MESSAGE),
        FreezeResult(quality_flags=(MOTION_STOPPED_FLAG,)),
    )


@pytest.mark.parametrize("codec", ENCODER_SETTINGS)
def test_stream_frozen_from_first_frame_is_obscured_or_flagged(street_frames, codec):
    last_result = run_freeze_detector(
        encode_and_decode(*ENCODER_SETTINGS[codec], generate_static_frames(street_frames[0], 15, noise_sigma=0))
    )[-1]
    assert last_result.obscured_reason or (last_result.quality_flags and codec not in ("fixed quality", "mjpeg"))


@pytest.mark.parametrize("codec", ENCODER_SETTINGS)
def test_static_scene_with_noise_is_not_obscured_after_abrupt_stop(street_frames, codec):
    decoded_frames = list(
        encode_and_decode(
            *ENCODER_SETTINGS[codec], street_frames + generate_static_frames(street_frames[-1], 14, noise_sigma=1.5)
        )
    )
    for reports_key_frames in (True, False):
        results = run_freeze_detector(decoded_frames, reports_key_frames=reports_key_frames)
        assert not any(result.obscured_reason for result in results)
        assert set(results[9 * FPS :]) == {FreezeResult()}
        assert set(run_freeze_detector(decoded_frames[4 * FPS :], reports_key_frames=reports_key_frames)) == {
            FreezeResult()
        }


def test_static_scene_is_flagged_only_until_long_key_frame_interval_is_measured(street_frames):
    results = run_freeze_detector(
        encode_and_decode(
            "libx264", {"qp": "28", "g": "150"}, generate_static_frames(street_frames[0], 2, noise_sigma=1.5) * 16
        )
    )
    assert set(results[10 * FPS + 1 : 15 * FPS]) == {FreezeResult(quality_flags=(NO_SENSOR_NOISE_FLAG,))}
    assert set(results[: 10 * FPS]) | set(results[15 * FPS :]) == {FreezeResult()}


def test_low_noise_camera_that_duplicates_frames_is_not_frozen(street_frames):
    decoded_frames = [(add_noise(street_frames[0], 0.6, seed), True) for seed in range(50) for _ in range(3)]
    assert set(run_freeze_detector(decoded_frames)) == {FreezeResult()}


def test_infrequent_snapshots_are_frozen_only_if_just_the_clock_changes(street_frames):
    assert set(run_freeze_detector([(add_noise(street_frames[0], 1, index), True) for index in range(6)], fps=0.1)) == {
        FreezeResult()
    }
    frozen_snapshots = [(draw_clock(street_frames[0], 10 * index), True) for index in range(2)]
    assert run_freeze_detector(frozen_snapshots, fps=0.1)[-1].obscured_reason == FROZEN_MESSAGE


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (255, 0, 0)])
def test_uniform_color_is_blank_despite_noise_and_clock_overlay(color):
    frame = add_noise(np.full((720, 1280, 3), color, np.uint8), 4)
    cv2.putText(frame, "2027-01-31 18:00:00", (20, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (250, 250, 0), 2)
    assert is_blank_frame(frame)


def test_dark_and_low_contrast_frames_are_not_blank(street_frames):
    assert not is_blank_frame(add_noise(street_frames[0] * 0.1, 3))
    assert not is_blank_frame(add_noise(street_frames[0] * 0.15 + 180, 1))

"""Tests of the health checks in a running site, on H.264 recordings with white blocks for the fake counter."""

import itertools

import av
import cv2
import pytest

from benchmarks.view_faults import (
    BENIGN_CHANGES,
    BLINDING_FAULTS,
    VIEW_CHANGES,
    add_noise,
    draw_clock,
    paste_pedestrians,
)
from runtime.sources import read_frames
from tests.support.sites import RunningSite, write_site

FPS = 4
SIZE_WH = (256, 192)
HEALTHY_DURATION_S = 4


@pytest.fixture(scope="module")
def street_frames():
    frames = itertools.islice(read_frames("demo"), 0, 2 * FPS * HEALTHY_DURATION_S, 2)
    return [
        cv2.convertScaleAbs(cv2.resize(frame, SIZE_WH, interpolation=cv2.INTER_AREA), alpha=0.75) for frame in frames
    ]


def draw_crowd_blocks(frames):
    frames = [frame.copy() for frame in frames]
    for frame in frames:
        frame[160:176, 32:96] = 255
    return frames


def run_site_after_alarm(directory, healthy_frames, test_frames):
    """Raise an alarm with `healthy_frames`, then play `test_frames` and return their records."""
    with av.open(directory / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", FPS, {"qp": "28", "g": str(4 * FPS), "preset": "veryfast"})
        stream.width, stream.height, stream.thread_count = *SIZE_WH, 1
        for frame in [*draw_crowd_blocks(healthy_frames), *test_frames]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
    alarms = {"full": {"watch": "street", "above": 10, "hold_s": 0.5}}
    records = RunningSite(
        write_site(directory, cameras={"street": {"source": "clip.mp4"}}, alarms=alarms)
    ).run_to_completion()
    assert (records[len(healthy_frames) - 1]["status"], records[len(healthy_frames) - 1]["alarms"]) == ("ok", ["full"])
    return records[len(healthy_frames) : len(healthy_frames) + len(test_frames)]


def transform_frames(frames, transform):
    return [transform(frame, index) for index, frame in enumerate(frames)]


@pytest.mark.parametrize("fault", [*BLINDING_FAULTS, *VIEW_CHANGES])
def test_view_fault_is_never_ok_and_alarm_stays_raised(tmp_path, street_frames, fault):
    records = run_site_after_alarm(
        tmp_path, street_frames, transform_frames(street_frames[:8], (BLINDING_FAULTS | VIEW_CHANGES)[fault])
    )
    assert all(record["status"] != "ok" and record["reason"] and record["alarms"] == ["full"] for record in records)
    if fault in BLINDING_FAULTS or fault == "80% covered":
        assert {(record["status"], record["count"]) for record in records[2:]} == {("obscured", None)}
    else:
        assert all(record["count"] is not None and record["doubts"] for record in records)


@pytest.mark.parametrize("transform", BENIGN_CHANGES)
def test_lighting_change_does_not_interrupt_counting(tmp_path, street_frames, transform):
    records = run_site_after_alarm(
        tmp_path, street_frames, transform_frames(street_frames[:8], BENIGN_CHANGES[transform])
    )
    assert all(record["status"] == "ok" and not record["doubts"] for record in records)
    assert not records[-1]["alarms"] or records[-1]["count"] > 9


def test_static_dense_crowd_is_counted_and_alarm_clears_after_it_leaves(tmp_path, street_frames):
    crowd_frame = draw_crowd_blocks([paste_pedestrians(street_frames[0], street_frames[0], 1000)])[0]
    records = run_site_after_alarm(
        tmp_path, street_frames, [add_noise(crowd_frame, 1.5, seed) for seed in range(14 * FPS)] + street_frames[:6]
    )
    assert all(record["count"] > 10 and record["alarms"] == ["full"] for record in records[: 14 * FPS])
    assert (records[-1]["status"], records[-1]["alarms"]) == ("ok", [])


@pytest.mark.parametrize(("noise_sigma", "expected_status"), [(0, "obscured"), (1.5, "ok")])
def test_frame_under_clock_overlay_is_obscured_only_without_sensor_noise(
    tmp_path, street_frames, noise_sigma, expected_status
):
    last_frame = draw_crowd_blocks(street_frames[-1:])[0]
    records = run_site_after_alarm(
        tmp_path,
        street_frames,
        [draw_clock(add_noise(last_frame, noise_sigma, index), index / FPS) for index in range(14 * FPS)],
    )
    assert {record["status"] for record in records[11 * FPS :]} == {expected_status}
    assert all(record["alarms"] == ["full"] and (record["count"] or not noise_sigma) for record in records)

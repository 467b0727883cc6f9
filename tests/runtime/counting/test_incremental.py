"""Tests of incremental counting: change detection, patches and cache invalidation."""

import cv2
import numpy as np
import pytest

from runtime import Counter, Recount
from runtime.counting.incremental import REFRESH_INTERVAL_FRAMES, NetworkHandle
from runtime.site.runner import Runner
from runtime.sources import read_frames
from tests.support.sites import create_site_config


class FakeNetwork:
    """A network that returns `compute_blurred_map` of its input, and counts the input pixels in `pixel_count`."""

    def __init__(self, patch_grid_px=32):
        self.pixel_count = 0
        self.handle = NetworkHandle(self.submit_frame, 8, patch_grid_px)

    def submit_frame(self, frame):
        self.pixel_count += frame.shape[0] * frame.shape[1]
        density = compute_blurred_map(frame)
        return lambda: density


def compute_blurred_map(frame):
    return cv2.blur(frame[::8, ::8].mean(2, dtype=np.float32), (5, 5), borderType=cv2.BORDER_CONSTANT)


def generate_background(rng, height=480, width=640):
    return cv2.resize(rng.integers(40, 200, (12, 16, 3), np.uint8), (width, height))


def add_noise(frame, rng, sigma_levels):
    return cv2.add(frame, sigma_levels * rng.standard_normal(frame.shape, np.float32), dtype=cv2.CV_8U)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def network():
    return FakeNetwork()


@pytest.fixture
def recount():
    return Recount()


@pytest.mark.parametrize("seed", range(12))
def test_patched_map_matches_full_map_for_random_changes(network, recount, seed):
    rng = np.random.default_rng(seed)
    frame = generate_background(rng, *rng.integers(500, 900, 2))
    for _ in range(8):
        for _ in range(rng.integers(1, 4)):
            y, x = (rng.choice([0, side - 1, rng.integers(side)]) for side in frame.shape[:2])
            region = np.s_[max(0, y - 20) : y + 20, max(0, x - 12) : x + 12]
            frame[region] = 0 if frame[region].mean() > 127 else 255
        assert recount.submit_frame(network.handle, frame)() == pytest.approx(compute_blurred_map(frame), abs=17)
    assert network.pixel_count < 4 * frame[..., 0].size


@pytest.mark.parametrize("patch_grid_px", [32, None])
@pytest.mark.parametrize("sigma_levels", [0, 2, 6])
def test_noise_triggers_no_inference_before_refresh(rng, recount, patch_grid_px, sigma_levels):
    network = FakeNetwork(patch_grid_px)
    frame = generate_background(rng, 240, 320)
    for _ in range(REFRESH_INTERVAL_FRAMES + 2):
        recount.submit_frame(network.handle, add_noise(frame, rng, sigma_levels))()
    assert network.pixel_count == 2 * 240 * 320


@pytest.mark.parametrize("region", [np.s_[:, :], np.s_[200:216, 300:316]])
def test_gradual_change_accumulates_until_detected(rng, network, recount, region):
    frame = generate_background(rng)
    for _ in range(40):
        frame[region] -= 1
        assert recount.submit_frame(network.handle, frame)() == pytest.approx(compute_blurred_map(frame), abs=16)
        reference_sample = recount._cached.reference_samples[51, 77]
        assert np.abs(reference_sample - frame[204:208, 308:312].mean((0, 1))).max() <= 16


def test_low_contrast_motion_is_not_classified_as_noise(rng, network, recount):
    for _ in range(6):
        frame = cv2.resize(rng.integers(10, 24, (60, 80, 3), np.uint8), (640, 480))
        assert np.array_equal(recount.submit_frame(network.handle, frame)(), compute_blurred_map(frame))


def test_network_without_patch_grid_receives_only_full_frames(rng, recount):
    network = FakeNetwork(patch_grid_px=None)
    frame = generate_background(rng)
    for gray_level in (0, 0, 255, 255):
        frame[:8, :8] = gray_level
        recount.submit_frame(network.handle, frame)()
    assert network.pixel_count == 2 * 480 * 640


def test_backoff_ends_when_scene_becomes_static(rng, network, recount):
    for _ in range(40):
        frame = generate_background(rng, 96, 128)
        recount.submit_frame(network.handle, frame)
    network.pixel_count = 0
    for _ in range(40):
        assert np.array_equal(recount.submit_frame(network.handle, frame)(), compute_blurred_map(frame))
    assert network.pixel_count <= 17 * 96 * 128


def test_modifying_returned_map_does_not_affect_cache(rng, network, recount):
    frame = generate_background(rng)
    recount.submit_frame(network.handle, frame)()[:] = -1
    assert recount.submit_frame(network.handle, frame)().min() >= 0


def test_different_network_or_frame_size_invalidates_cache(rng, network, recount):
    frame = generate_background(rng)
    recount.submit_frame(FakeNetwork().handle, frame)()
    recount.submit_frame(network.handle, frame)()
    assert network.pixel_count > 0
    assert recount.submit_frame(network.handle, frame[:-1, :-8])().shape == (60, 79)


def test_failed_inference_invalidates_cache(rng, recount):
    def raise_inference_error():
        raise RuntimeError("inference failed")

    collectors = iter([raise_inference_error, lambda: np.ones((60, 80))])
    handle = NetworkHandle(lambda _: next(collectors), 8, 32)
    frame = generate_background(rng)
    with pytest.raises(RuntimeError, match="inference failed"):
        recount.submit_frame(handle, frame)()
    assert recount.submit_frame(handle, frame)().sum() == 4800


def test_incremental_count_matches_full_count_with_shipped_model(recount):
    frames = list(read_frames("demo"))[:40:5]
    moving_region = np.s_[150:330, 300:540]
    with Counter() as counter:
        sizer = counter.sizer()
        for later_frame in frames:
            frame = frames[0].copy()
            frame[moving_region] = later_frame[moving_region]
            assert counter.count(frame, sizer, recount).count == pytest.approx(counter.count(frame).count, abs=0.5)


@pytest.mark.parametrize(("skip_unchanged", "expected_inference_count"), [(True, 1), (False, 5)])
def test_skip_unchanged_controls_inference_on_static_video(
    tmp_path, demo_frame, monkeypatch, skip_unchanged, expected_inference_count
):
    video_path = str(tmp_path / "static.avi")
    writer = cv2.VideoWriter(video_path, cv2.VideoWriter_fourcc(*"FFV1"), 10, (320, 240))
    for _ in range(5):
        writer.write(demo_frame[100:340, 300:620])
    writer.release()
    submitted_shapes = []
    submit_to_backend = Counter._submit_to_backend

    def record_submission(counter, frame):
        submitted_shapes.append(frame.shape)
        return submit_to_backend(counter, frame)

    monkeypatch.setattr(Counter, "_submit_to_backend", record_submission)
    camera = {"source": video_path, "size": "320x240", "skip_unchanged": skip_unchanged}
    runner = Runner(create_site_config(cameras={"hall": camera}))
    counts = []
    with Counter() as counter:
        runner.run(counter, on_record=lambda record: counts.append(record.camera_reading.count))
    assert len(submitted_shapes) == expected_inference_count
    assert len(counts) == 5
    assert counts[0] > 1
    assert counts[-1] == pytest.approx(counts[0])

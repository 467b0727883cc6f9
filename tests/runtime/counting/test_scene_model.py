"""Tests of the scene model, its cache, and the quality flags that depend on it."""

import gc

import numpy as np
import pytest

from runtime import Counter, read_image
from runtime.backends.model_file import SHIPPED_MODEL, SHIPPED_NAMES, ModelFile
from runtime.common.interval import DensityShape
from runtime.common.quality_flags import Uncertainty, get_codes, get_uncertainty
from runtime.counting import scene_model
from runtime.counting.quality import check_scene
from runtime.counting.scene_model import REFRESH_INTERVAL_FRAMES, SceneEstimate, SceneEstimateCache, estimate_scene

LARGE_CROWD = SceneEstimate(aerial_score=0, people_count=700)


class CameraKey:
    """A key that supports weak references."""


@pytest.fixture
def estimated_frames(monkeypatch):
    """Replace the scene model with one that always reports `LARGE_CROWD`, and return the frames that it receives."""
    frames = []

    def record_frame(frame):
        frames.append(frame)
        return LARGE_CROWD

    monkeypatch.setattr(scene_model, "estimate_scene", record_frame)
    return frames


@pytest.mark.parametrize(
    ("scene", "count", "faint_count", "expected_codes"),
    [
        (SceneEstimate(0.9, 0), 0, 0, ["aerial_view"]),
        (SceneEstimate(0.9, 400), 20, 10, ["aerial_view"]),
        (SceneEstimate(0.9, 0), 20, 2, []),
        (SceneEstimate(0.4, 0), 0.2, 0.2, []),
        (SceneEstimate(0, 700), 0.1, 0.1, ["crowd_missed"]),
        (SceneEstimate(0, 700), 200, 0, ["crowd_missed"]),
        (SceneEstimate(0, 700), 300, 0, []),
        (SceneEstimate(0, 80), 1, 0, []),
    ],
)
def test_scene_estimate_flags_only_probable_undercounts(scene, count, faint_count, expected_codes):
    flags = check_scene(scene, count, lambda: DensityShape(crowding=0, faint_count=faint_count, merged_count=0))
    assert get_codes(flags) == expected_codes
    assert get_uncertainty(flags) == (Uncertainty.MAY_BE_LOW if expected_codes else Uncertainty.NONE)


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_model_flags_missed_crowd(name, demo_frame, estimated_frames):
    with Counter(name, size_wh=(288, 216)) as counter:
        assert "crowd_missed" in counter.count(demo_frame).doubt_codes
    assert len(estimated_frames) == 1


def test_other_weights_do_not_use_scene_model(demo_frame, estimated_frames, tmp_path):
    write_model = pytest.importorskip("calib.model_file").write_model
    info = ModelFile.load().info.model_copy(update={"uses_scene_model": False})
    write_model(tmp_path / "own.onnx", SHIPPED_MODEL.read_bytes(), info)
    with Counter(tmp_path / "own.onnx", size_wh=(288, 216)) as counter:
        assert counter.count(demo_frame).doubts == []
    assert estimated_frames == []


def test_estimate_is_reused_until_refresh_interval(demo_frame, estimated_frames):
    cache, camera_key = SceneEstimateCache(), CameraKey()
    for offset in range(2 * REFRESH_INTERVAL_FRAMES + 1):
        assert cache.get_estimate(camera_key, np.roll(demo_frame, offset % 3, axis=1)) == LARGE_CROWD
    assert len(estimated_frames) == 3


def test_estimate_is_not_reused_for_another_view_or_camera(demo_frame, estimated_frames):
    cache, camera_keys = SceneEstimateCache(), [CameraKey(), CameraKey()]
    cache.get_estimate(camera_keys[0], demo_frame)
    cache.get_estimate(camera_keys[1], demo_frame)
    cache.get_estimate(camera_keys[1], demo_frame[::-1].copy())
    assert len(estimated_frames) == 3
    camera_keys.clear()
    gc.collect()
    assert not cache._entries


def test_demo_view_is_neither_aerial_nor_crowded(demo_frame):
    assert check_scene(estimate_scene(demo_frame), 0, lambda: DensityShape(0, 0, 0)) == []


@pytest.mark.parametrize("shape_hw", [(1, 1), (1, 5000), (5000, 2), (33, 47), (3, 900), (2160, 3840)])
def test_any_frame_size_has_finite_estimate(shape_hw):
    assert np.isfinite(estimate_scene(np.full((*shape_hw, 3), 120, np.uint8))).all()


@pytest.mark.data
def test_dense_crowds_get_high_estimates(data_root):
    paths = sorted((data_root / "ShanghaiTech" / "part_A_final" / "train_data" / "images").iterdir())[:20]
    assert np.median([estimate_scene(read_image(path)).people_count for path in paths]) > 200

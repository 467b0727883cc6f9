import cv2
import numpy as np
import pytest
import torch

from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.errors import UserError
from runtime.counting import scene_model
from tests.train.support import draw_dots, write_dataset
from train.data import scene_examples
from train.data.scene_examples import SceneSource
from train.fit_scene import fit_scene_model
from train.model import scene


def test_ridge_regression_recovers_linear_function():
    features = 5 + 3 * torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    weights, bias = scene.fit_ridge_regression(features, features @ torch.tensor([2.0, -2.0, 0.0]) + 7)
    assert [*weights.tolist(), bias.item()] == pytest.approx([2, -2, 0, 7], abs=0.1)


def test_fitted_model_separates_views_and_ranks_counts(tmp_path, monkeypatch):
    write_dataset(tmp_path / "data" / "ground", counts=(0, 0, 1, 150, 200, 180))
    rng = np.random.default_rng(0)
    for path in write_dataset(tmp_path / "data" / "air", counts=(0, 0, 0, 0)).rglob("*.png"):
        cv2.imwrite(str(path), rng.integers(256, size=(80, 96, 3), dtype=np.uint8))
    sources = {"ground": SceneSource(6, close_up_count=1), "air": SceneSource(4, is_aerial=True)}
    monkeypatch.setattr(scene_examples, "SCENE_SOURCES", sources)
    monkeypatch.setattr(scene, "ENCODER_NAME", "resnet18.a1_in1k")
    fit_scene_model(tmp_path / "data", tmp_path / "scene.onnx")

    monkeypatch.setattr(scene_model, "_open_scene_model", lambda: OnnxRuntimeBackend(tmp_path / "scene.onnx"))
    aerial = scene_model.estimate_scene(rng.integers(256, size=(80, 96, 3), dtype=np.uint8))
    empty, crowd = (scene_model.estimate_scene(draw_dots(rng.uniform(8, 72, (count, 2)))) for count in (0, 170))
    assert aerial.aerial_score > 0.5 > max(empty.aerial_score, crowd.aerial_score)
    assert crowd.people_count > 60 > empty.people_count


def test_missing_data_set_is_named(dot_dataset, tmp_path):
    with pytest.raises(UserError, match="no data set overhead"):
        fit_scene_model(dot_dataset.parent, tmp_path / "scene.onnx")

import numpy as np
import pytest

from runtime import UserError
from tests.support.commands import run_module
from tests.train.support import write_dataset
from train.data.labelled_directory import read_labelled_directory
from train.data.targets import create_density_target
from train.engine.pseudo_labels import MIN_SIDE_PX, create_label, label_directories
from train.recipe import TargetConfig


def test_label_recovers_points_and_large_head_sizes_despite_background_noise():
    heads = np.array([[100, 204, 0], [604, 300, 80]], np.float32)
    density = create_density_target(heads, (MIN_SIDE_PX, 576), 8, TargetConfig()).numpy()
    noise = np.random.default_rng(0).uniform(0, 4 / density.size, density.shape).astype(np.float32)
    label = create_label(density + noise, 8, (MIN_SIDE_PX // 2, 288))
    recovered = np.array(sorted([*point, size] for point, size in zip(label["points"], label["head_px"], strict=True)))
    assert recovered == pytest.approx(heads / 2, abs=3)


def test_command_labels_only_unlabelled_images(tmp_path):
    write_dataset(tmp_path, counts=(3, 0, 0))
    original = (tmp_path / "0.json").read_bytes()
    for name in ("1.json", "2.json"):
        (tmp_path / name).unlink()
    assert "Labelled 2 images" in run_module("train.label", "--model=edge", tmp_path).stderr
    assert (tmp_path / "0.json").read_bytes() == original
    assert [(sample.count, sample.is_model_labelled) for sample in read_labelled_directory(tmp_path)] == [
        (3, False),
        (0, True),
        (0, True),
    ]


def test_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(UserError, match="contains no images"):
        label_directories([tmp_path], "edge")

"""Tests of loading a checkpoint as the manual shows."""

import re
from pathlib import Path

import pytest
import torch

TRAINING_PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def test_documented_module_matches_frame_prediction_and_has_gradients():
    (example,) = re.findall(r"```python\n(.*?)```", TRAINING_PAGE.read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    network = names["network"]
    assert isinstance(network, torch.nn.Module) and not network.training
    assert names["counts"].shape == (2,) and names["counts"].requires_grad
    rgb = torch.randint(256, (1, 3, 64, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    bgr_frame = rgb[0].permute(1, 2, 0).flip(2).numpy()
    assert network(rgb / 255).sum().item() == pytest.approx(network.predict(bgr_frame).sum().item(), rel=1e-3)

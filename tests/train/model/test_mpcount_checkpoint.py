"""Tests of loading MPCount's released checkpoints, using a fake with the same keys and shapes."""

import pytest
import torch
from torch import nn
from torchvision.models import vgg

from runtime.common.errors import UserError
from train.model.mpcount_checkpoint import load_mpcount_checkpoint
from train.objectives.factory import build_objective
from train.recipe import load_recipe


def build_conv_block(in_channels, out_channels, kernel_size=3, has_batch_norm=True):
    layers = {"conv": nn.Conv2d(in_channels, out_channels, kernel_size, bias=False)}
    return nn.ModuleDict(layers | {"bn": nn.BatchNorm2d(out_channels)} if has_batch_norm else layers)


def create_mpcount_state_dict():
    layers = list(vgg.make_layers(vgg.cfgs["D"], batch_norm=True))
    modules_by_name = {
        "enc1": layers[:23],
        "enc2": layers[23:33],
        "enc3": layers[33:43],
        "dec3": [build_conv_block(512, 1024), build_conv_block(1024, 512)],
        "dec2": [build_conv_block(1024, 512), build_conv_block(512, 256)],
        "dec1": [build_conv_block(512, 256), build_conv_block(256, 128)],
        "den_dec": [build_conv_block(896, 256, 1)],
        "den_head": [build_conv_block(256, 1, 1, False)],
        "cls_head": [build_conv_block(512, 256), nn.Identity(), build_conv_block(256, 1, 1, False)],
    }
    weights = nn.ModuleDict({name: nn.ModuleList(modules) for name, modules in modules_by_name.items()}).state_dict()
    return weights | {"mem": torch.randn(1, 256, 1024)}


def test_second_stage_initialises_from_mpcount_checkpoint(tmp_path):
    torch.save(weights := create_mpcount_state_dict(), tmp_path / "stb.pth")
    objective, _ = build_objective(load_recipe("paper", [f"low_density={tmp_path / 'stb.pth'}"]))
    for branch in (objective.low_density, objective.network):
        assert branch.memory[0].equal(weights["mem"][0])
        assert branch.encoder.features_40.weight.equal(weights["enc3.7.weight"])
        assert branch.decode8[1][0].weight.equal(weights["dec2.1.conv.weight"])
    assert not any(weight.requires_grad for weight in objective.low_density.parameters())


class FileCreatingPickle:
    """An object that creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("create_content", "expected_message"),
    [
        (lambda _: {"mem": torch.zeros(1, 256, 1024)}, "Missing key"),
        (lambda _: {"mem": torch.zeros(1), "upsample1.upsample.weight": torch.zeros(1)}, "deterministic version"),
        (lambda _: {"weight": torch.zeros(1)}, "not an MPCount checkpoint"),
        (lambda directory: {"mem": FileCreatingPickle(directory / "ran")}, "objects other than tensors"),
    ],
)
def test_invalid_mpcount_checkpoint_is_rejected(tmp_path, create_content, expected_message):
    torch.save(create_content(tmp_path), tmp_path / "other.pth")
    with pytest.raises(UserError, match=expected_message):
        load_mpcount_checkpoint(tmp_path / "other.pth")
    assert not (tmp_path / "ran").exists()

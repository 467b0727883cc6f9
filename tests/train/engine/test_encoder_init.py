"""Tests of initialising VGG16-BN from timm's pretrained VGG16 weights."""

import pytest
import torch

from runtime.common.errors import UserError
from tests.support.vgg import omit_vgg_classifier
from tests.train.support import TINY_OVERRIDES
from train.checkpoint import load_checkpoint
from train.data.batches import to_rgb
from train.engine.encoder_init import copy_with_identity_batch_norm, load_plain_encoder
from train.fit import fit_model
from train.model.layers import build_encoder
from train.recipe import load_recipe

VGG16 = "vgg16.tv_in1k"
STRIDES = (4, 8, 16)
CONVOLUTION_INDICES = (6, 9, 12)  # of the last convolution at each stride


@pytest.fixture(scope="module")
def vgg16():
    return load_plain_encoder(VGG16).eval()


@pytest.fixture(scope="module")
def encoder():
    with pytest.MonkeyPatch.context() as monkeypatch:
        omit_vgg_classifier(monkeypatch)
        return build_encoder("vgg16_bn", STRIDES, False)[0]


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_features_match_vgg16(vgg16, encoder, demo_frame, training):
    """Evaluation mode must match on unseen crops, and training mode on the crops that gave the statistics."""
    crops = torch.stack([torch.from_numpy(demo_frame[100:196, left : left + 96]) for left in range(0, 400, 100)])
    measured_crops, unseen_crops = (2 * to_rgb(crops) - 1).chunk(2)
    divisors = copy_with_identity_batch_norm(vgg16, encoder, measured_crops)
    inputs = measured_crops if training else unseen_crops
    stages = zip(encoder.train(training)(inputs), vgg16(inputs)[2:5], CONVOLUTION_INDICES, strict=True)
    for actual, expected, index in stages:
        assert (actual * divisors[index] - expected).norm() < 1e-4 * expected.norm()
        assert 0.05 < actual.square().mean().sqrt() < 2


def test_both_stages_use_plain_encoder_weights_and_record_their_source(vgg16, dot_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("train.engine.encoder_init.MIN_CROP_COUNT", 2)
    monkeypatch.setattr("train.engine.encoder_init.load_plain_encoder", {VGG16: vgg16}.__getitem__)
    omit_vgg_classifier(monkeypatch)
    overrides = [*TINY_OVERRIDES, "network.encoder=vgg16_bn", "pretrained=true", f"plain_encoder={VGG16}", "steps=1"]
    path = fit_model("paper", dot_dataset, tmp_path, [*overrides, "run.validations=0", "data.batch=2"])
    for checkpoint in map(load_checkpoint, (path, tmp_path / "mpcount" / path.name)):
        assert checkpoint.provenance.training.count(f"initialised from timm's {VGG16}") == 1
        assert torch.allclose(checkpoint.network.encoder.features_40.weight, vgg16.features_28.weight, atol=1e-3)


def test_mismatched_architecture_is_rejected(vgg16):
    resnet = build_encoder("test_resnet", STRIDES, False)[0]
    with pytest.raises(UserError, match="batch norm after each convolution"):
        copy_with_identity_batch_norm(vgg16, resnet, torch.zeros(1, 3, 32, 32))


def test_unknown_model_name_is_rejected():
    with pytest.raises(UserError, match="plain_encoder=vgg17 could not be loaded"):
        load_plain_encoder("vgg17")


def test_conflict_with_pretrained_is_rejected():
    with pytest.raises(UserError, match="pretrained=False"):
        load_recipe("paper", [f"plain_encoder={VGG16}", "pretrained=false"])

"""Tests of the paper's equations and of each loss term against independent reference implementations."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from tests.train.support import CPU_CONTEXT, load_first_batch, load_tiny_recipe
from train.data.batches import to_rgb
from train.engine.trainer import Trainer
from train.evaluation.metrics import compute_count_metrics
from train.model import build_network
from train.model.ddmem import apply_ddmem
from train.objectives.count import compute_count_losses
from train.objectives.hfem import compute_hfem_loss, pool_channels
from train.objectives.l2hcount import L2HCountObjective, initialise_high_density_branch
from train.objectives.mpcount import MPCountObjective, compute_content_error_mask
from train.recipe import HdsmConfig, HighDensityConfig
from train.simulation import apply_gtgm, apply_hdsm


def create_random_array(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def overlay_shifted_copy(maps, shift, shifted_weight, original_weight):
    """Return the weighted sum of `maps` and a copy that is `shift` columns to the right, column by column."""
    result = np.zeros((*maps.shape[:-1], maps.shape[-1] + shift))
    for column in range(maps.shape[-1]):
        result[..., column + shift] += shifted_weight * maps[..., column]
        result[..., column] += original_weight * maps[..., column]
    return result


def upsample_nearest(maps, factor):
    return maps.repeat(factor, -1).repeat(factor, -2)


def normalise_instances(features):
    variance, mean = torch.var_mean(features, (2, 3), correction=0, keepdim=True)
    return (features - mean) / (variance + 1e-5).sqrt()


def list_batch_norms(network):
    return [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]


@pytest.mark.parametrize(("shift", "blend"), [(16, 0.5), (3, 0.8)])
def test_hdsm_matches_eq1(shift, blend):
    images = create_random_array(2, 3, 5, 20)
    expected = overlay_shifted_copy(images, shift, blend, 1 - blend)
    assert apply_hdsm(torch.tensor(images), shift, blend).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("pooling", [("max",), ("mean",), ("mean", "max"), ()])
@pytest.mark.parametrize(("stride", "shift"), [(16, 16), (16, 24), (4, 16), (8, 5)])
def test_hfem_matches_eq2(stride, shift, pooling):
    """The reference is computed per pixel, as in the paper. The first crop is simulated and the second is not."""
    width = 32 + math.ceil(shift / 16) * 16
    low = create_random_array(2, 5, 32 // stride, width // stride)
    high = create_random_array(2, 5, 32 // stride, 32 // stride, seed=1)
    truth = create_random_array(2, 1, 32, 32, seed=2)

    def pool_and_upsample(features):
        pooled = [getattr(features, name)(axis=1, keepdims=True) for name in pooling]
        return upsample_nearest(np.concatenate(pooled or [features], 1), stride)

    high_pixels, low_pixels = pool_and_upsample(high), pool_and_upsample(low)
    overlaid = np.zeros_like(high_pixels)
    overlaid[0] = overlay_shifted_copy(low_pixels[0], shift, 0.5, 0.5)[..., shift : shift + 32]
    overlaid[1] = low_pixels[1, ..., :32]
    pooled = [pool_channels(torch.tensor(features), pooling) for features in (high, low)]
    is_simulated = torch.tensor([True, False])
    loss = compute_hfem_loss(*pooled, torch.tensor(truth), is_simulated, HdsmConfig(share=0.5, shift_px=shift))
    assert loss.item() == pytest.approx(np.mean((high_pixels * truth - overlaid * truth) ** 2), rel=1e-5)


def test_ddmem_matches_eq3_and_eq4():
    features = 4 * create_random_array(1, 6, 2, 3)
    memories = 4 * create_random_array(2, 6, 7, seed=1)
    attentions = [special.softmax(features.reshape(6, 6).T @ memory / math.sqrt(6), axis=1) for memory in memories]
    expected = np.concatenate([memory @ attention.T for memory, attention in zip(memories, attentions, strict=True)])
    fused, actual_attentions = apply_ddmem(torch.tensor(features), torch.tensor(memories))
    assert torch.stack(actual_attentions).reshape(2, 6, 7).numpy() == pytest.approx(np.stack(attentions), abs=1e-5)
    assert fused.reshape(12, 6).numpy() == pytest.approx(expected, rel=1e-5)


def test_gtgm_matches_eq5_and_doubles_count():
    truth = create_random_array(2, 1, 5, 20)
    simulated = apply_gtgm(torch.tensor(truth), 16).numpy()
    assert simulated == pytest.approx(overlay_shifted_copy(truth, 16, 1, 1))
    assert simulated.sum() == pytest.approx(2 * truth.sum())


def test_total_loss_matches_eq6(dot_dataset):
    recipe = load_tiny_recipe("paper")
    network, low_density = build_network(recipe.network), build_network(recipe.to_first_stage().network)
    objective = L2HCountObjective(network, low_density, recipe.hdsm, recipe.hfem, recipe.high_density)
    metrics = Trainer(objective, recipe, 1, CPU_CONTEXT).train_step(load_first_batch(dot_dataset, recipe))
    terms = {name: value.item() for name, value in metrics.items()}
    assert min(terms[name] for name in ("den", "enh", "cls", "con")) > 0
    assert terms["loss"] == pytest.approx(terms["den"] + terms["enh"] + 10 * terms["cls"] + 10 * terms["con"])


def test_metrics_match_eq7_and_eq8():
    metrics = compute_count_metrics([13, 6, 10], [10, 10, 10])
    assert (metrics.mae, metrics.rmse, metrics.bias) == pytest.approx((7 / 3, math.sqrt(25 / 3), -1 / 3))


def test_content_error_mask_ignores_gain_and_offset_but_not_content():
    clean = torch.tensor(create_random_array(1, 2, 12, 12))
    augmented = 3 * clean + 5
    augmented[0, 1, 4, 4] += 1.5
    assert (~compute_content_error_mask(clean, augmented)).nonzero().tolist() == [[0, 1, 4, 4]]


@torch.no_grad()
def test_mpcount_loss_terms_match_reference():
    """The batch has six crops, so that the objective processes it in two chunks of different sizes."""
    torch.manual_seed(0)
    network = build_network(load_tiny_recipe("paper").network)
    network.head.weight.abs_()
    # With the statistics of a real batch, the patch classifier's outputs differ between the views.
    for batch_norm in list_batch_norms(network):
        batch_norm.momentum = 1
    clean, augmented = torch.randint(256, (2, 6, 32, 32, 3), dtype=torch.uint8)
    network(to_rgb(clean))
    truth = (torch.rand(6, 1, 32, 32) > 0.998) * 0.01
    terms, _ = MPCountObjective(network, HdsmConfig()).eval()({"clean": clean, "augmented": augmented, "target": truth})

    stages_by_view = [network.encode(to_rgb(view)) for view in (clean, augmented)]
    features_by_view = [network.decode(stages) for stages in stages_by_view]
    content_mask = torch.sub(*map(normalise_instances, features_by_view)).abs() < 0.5
    head_outputs = [network.apply_head(features * content_mask) for features in features_by_view]
    densities, attentions_by_view = zip(*head_outputs, strict=True)
    probabilities = [network.gate(stages[-1]).sigmoid().numpy() for stages in stages_by_view]
    is_occupied = truth.reshape(6, 1, 2, 16, 2, 16).sum((3, 5)).numpy() > 0
    views_disagree = (probabilities[0] > 0.5) != (probabilities[1] > 0.5)
    patch_mask = torch.tensor(upsample_nearest(is_occupied | views_disagree, 4))
    assert 0 < is_occupied.mean() < patch_mask.float().mean() < 1
    upsampled = [torch.nn.functional.interpolate(density * patch_mask, 32, mode="bilinear") for density in densities]
    expected_den = sum(((density - 1000 * truth) ** 2).mean().item() for density in upsampled)
    expected_cls = -sum(stats.bernoulli.logpmf(is_occupied, probability).mean() for probability in probabilities)
    expected_con = sum(((first - second) ** 2).mean().item() for first, second in zip(*attentions_by_view, strict=True))
    assert terms["den"].item() == pytest.approx(expected_den, rel=1e-4)
    assert terms["cls"].item() == pytest.approx(expected_cls, rel=1e-4)
    assert terms["con"].item() == pytest.approx(expected_con, rel=1e-3)


def test_count_loss_terms_match_reference():
    predicted = create_random_array(2, 1, 20, 20) + 0.01
    target = create_random_array(2, 1, 20, 20, seed=1)
    target[1] = 0
    weights = (target.sum((1, 2, 3)) + 10) ** -0.5
    deviance = np.zeros(2)
    for size in (1, 4, 16):
        for row, column in np.ndindex(math.ceil(20 / size), math.ceil(20 / size)):
            block = np.s_[:, 0, row * size : (row + 1) * size, column * size : (column + 1) * size]
            deviance += special.kl_div(target[block].sum((1, 2)), predicted[block].sum((1, 2)))
    count_errors = abs((predicted - target).sum((1, 2, 3)))
    terms = compute_count_losses(torch.tensor(predicted), torch.tensor(target))
    assert terms["poisson"].item() == pytest.approx((weights * deviance).mean(), rel=1e-4)
    assert terms["count"].item() == pytest.approx((weights * count_errors).mean(), rel=1e-4)
    assert terms["phantom"].item() == pytest.approx(predicted[1].sum() / 2, rel=1e-4)


@pytest.mark.parametrize(("fusion", "tolerance"), [("concat", 1e-5), ("add", 1e-5), ("adaptive", 0.02)])
@torch.no_grad()
def test_high_density_branch_initially_matches_low_density_output_with_distinct_hdcm(fusion, tolerance):
    torch.manual_seed(0)
    recipe = load_tiny_recipe("paper", f"network.fusion={fusion}")
    low_density = build_network(recipe.to_first_stage().network).eval()
    high_density = build_network(recipe.network).eval()
    low_density.head.weight.abs_()
    low_density.memory.abs_()
    initialise_high_density_branch(high_density, low_density, HighDensityConfig())
    rgb = torch.rand(1, 3, 32, 32)
    expected, actual = (
        network.apply_head(network.decode(network.encode(rgb)))[0].numpy() for network in (low_density, high_density)
    )
    assert expected.min() > 0
    assert actual == pytest.approx(expected, rel=tolerance)
    ldcm, hdcm = high_density.memory
    assert ldcm.equal(low_density.memory[0]) and (hdcm - ldcm).abs().mean() > 0.5


def test_views_have_separate_batch_norm_passes_and_no_hdsm_padding(dot_dataset):
    recipe = load_tiny_recipe("paper", "camera={}", "data.crop_px=64", "data.zoom=[2, 2]")
    network = build_network(recipe.network)
    objective = MPCountObjective(network, recipe.hdsm)
    batch = load_first_batch(dot_dataset, recipe)
    (clean, _), truth = objective.create_inputs(batch)
    assert clean.shape[2:] == truth.shape[2:] == (64, 64)
    column_medians = clean.median(2).values
    assert column_medians.min() * 255 == pytest.approx(40, abs=1)
    objective(batch)
    assert {batch_norm.num_batches_tracked.item() for batch_norm in list_batch_norms(network)} == {2}


@torch.no_grad()
def test_chunked_density_equals_unchunked_density():
    network, features = build_network(load_tiny_recipe("paper").network), torch.randn(1, 8, 70, 5)
    expected, _ = network.apply_head(features)
    assert network.compute_density(features).numpy() == pytest.approx(expected.numpy(), abs=1e-6)

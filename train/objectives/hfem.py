"""HFEM, the Head Feature Enhancement Module (Eq. 2 of the paper)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from train.recipe import HdsmConfig
from train.simulation import apply_hdsm, crop_overlap, select_simulated_crops


def pool_channels(features: Tensor, pooling: tuple[str, ...]) -> Tensor:
    """Reduce the channels of `features` to one for each of `pooling` (Table V). An empty `pooling` keeps them all."""
    pooled = [features.amax(1, keepdim=True) if name == "max" else features.mean(1, keepdim=True) for name in pooling]
    return (torch.cat(pooled, 1) if pooled else features).float()


def compute_hfem_loss(
    high_features: Tensor, low_features: Tensor, ground_truth: Tensor, is_simulated: Tensor, hdsm_config: HdsmConfig
) -> Tensor:
    """Return HFEM's loss (Eq. 2): L_enh = MSE(F'_HE * GT_sim, F''_LE * GT_sim).

    The paper upsamples both feature maps to pixels by nearest neighbour, and then shifts and overlays the low-density
    one. Both maps are then constant over blocks of gcd(stride, S) pixels, so this function computes the same mean from
    one value per block.

    Args:
        high_features: F_HE, the high-density branch's encoder features after `pool_channels`.
        low_features: F_LE, the low-density branch's pooled encoder features of the original, wider crop.
        ground_truth: GT_sim, with one value per pixel.
        is_simulated: Whether HDSM was applied to each crop.
        hdsm_config: The shift S and the blend ratio lambda of Eq. 1.
    """
    stride = ground_truth.shape[-2] // high_features.shape[-2]
    block_px = math.gcd(stride, hdsm_config.shift_px)
    high_features = functional.interpolate(high_features, scale_factor=stride // block_px)
    low_features = functional.interpolate(low_features, scale_factor=stride // block_px)
    if hdsm_config.share:
        shift = hdsm_config.shift_px // block_px
        overlaid = crop_overlap(apply_hdsm(low_features, shift, hdsm_config.blend), shift)
        low_features = select_simulated_crops(is_simulated, overlaid, low_features)
    difference = high_features - low_features
    return (difference.square() * functional.avg_pool2d(ground_truth.square(), block_px)).mean()

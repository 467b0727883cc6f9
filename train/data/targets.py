"""Conversion of head points to ground-truth density maps."""

import numpy as np
import torch
from torch import Tensor

from train.data.sample import Array
from train.recipe import TargetConfig


def create_density_target(heads: Array, size_wh: tuple[int, int], stride: int, config: TargetConfig) -> Tensor:
    """Return the density map of `heads` in people per cell, with one cell per `stride` pixels of a `size_wh` image.

    Each head contributes a truncated Gaussian that is normalised to sum to 1 within the map, even at the border.
    """
    sigmas_px = np.maximum(config.sigma_px, heads[:, 2:] * config.sigma_per_head_px)
    column_weights = _compute_gaussians_1d(heads[:, 0], sigmas_px, size_wh[0], stride, config.cut_sigmas)
    row_weights = _compute_gaussians_1d(heads[:, 1], sigmas_px, size_wh[1], stride, config.cut_sigmas)
    return row_weights.T @ column_weights


def _compute_gaussians_1d(centres_px: Array, sigmas_px: Array, side_px: int, stride: int, cut_sigmas: float) -> Tensor:
    """Return each head's normalised Gaussian along one axis, as (heads, cells). The 2D Gaussian is separable."""
    cell_centres_px = np.arange(stride / 2, side_px + stride / 2, stride)
    distances_px = np.abs(cell_centres_px - centres_px.clip(0, side_px)[:, None])
    radii_px = np.maximum(cut_sigmas * sigmas_px, stride / 2)
    weights = np.exp(-0.5 * (np.minimum(distances_px, radii_px) / sigmas_px) ** 2) * (distances_px <= radii_px)
    return torch.from_numpy((weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))

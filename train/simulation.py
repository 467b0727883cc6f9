"""HDSM (Eq. 1 of the paper) and GTGM (Eq. 5), which simulate a dense crowd and its ground truth.

Both overlay a tensor on a horizontally shifted copy of itself. The last axis of every tensor is the width.
"""

import torch
from torch import Tensor
from torch.nn import functional


def pad_left(maps: Tensor, shift: int) -> Tensor:
    """Prepend `shift` columns of zeros to `maps`, which is P_L in Eq. 1 and Eq. 5."""
    return functional.pad(maps, (shift, 0))


def pad_right(maps: Tensor, shift: int) -> Tensor:
    """Append `shift` columns of zeros to `maps`, which is P_R in Eq. 1 and Eq. 5."""
    return functional.pad(maps, (0, shift))


def apply_hdsm(images: Tensor, shift: int, blend: float) -> Tensor:
    """Apply HDSM, the High-Density Simulation Module (Eq. 1).

    I_sim = lambda P_L(I, S) + (1 - lambda) P_R(I, S), where I is `images`, S is `shift` and lambda is `blend`.
    """
    return blend * pad_left(images, shift) + (1 - blend) * pad_right(images, shift)


def apply_gtgm(ground_truth: Tensor, shift: int) -> Tensor:
    """Apply GTGM, the Ground-Truth Generation Module (Eq. 5).

    GT_sim = P_L(GT, S) + P_R(GT, S), where GT is `ground_truth` and S is `shift`.
    """
    return pad_left(ground_truth, shift) + pad_right(ground_truth, shift)


def crop_overlap(simulated: Tensor, shift: int) -> Tensor:
    """Return the leftmost square of `simulated` that both copies cover, like a crop from a full simulated image."""
    return simulated[..., shift : shift + simulated.shape[-2]]


def select_simulated_crops(is_simulated: Tensor, simulated: Tensor, original: Tensor) -> Tensor:
    """Return each crop from `simulated` if its `is_simulated` is true, and else from `original` at the same width."""
    return torch.where(is_simulated.view(-1, 1, 1, 1), simulated, original[..., : simulated.shape[-1]])

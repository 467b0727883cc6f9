"""DDMEM, the Dual-Density Memory Encoding Module (Eq. 3 and Eq. 4 of the paper).

A memory V is a (c2, l) matrix of l vectors with c2 channels each. The two memories are the Low-Density Crowd Memory
(LDCM) and the High-Density Crowd Memory (HDCM).
"""

import math

import torch
from torch import Tensor


def compute_attention(features: Tensor, memory: Tensor) -> Tensor:
    """Return A = softmax(F^T V / sqrt(c2)) of Eq. 3, as (n, h, w, l), for `features` F of shape (n, c2, h, w)."""
    return (features.permute(0, 2, 3, 1) @ memory / math.sqrt(len(memory))).softmax(-1)


def reconstruct_features(attention: Tensor, memory: Tensor) -> Tensor:
    """Return V A^T of Eq. 4, the attention-weighted sum of the memory vectors at each position, as (n, c2, h, w)."""
    return (attention @ memory.T).permute(0, 3, 1, 2)


def apply_ddmem(features: Tensor, memories: Tensor, fuse_by_addition: bool = False) -> tuple[Tensor, list[Tensor]]:
    """Apply DDMEM (Eq. 3 and Eq. 4), and return the fused features and each memory's attention.

    Args:
        features: The decoder's output, (n, c2, h, w).
        memories: One or two stacked memories, (memories, c2, l).
        fuse_by_addition: Whether to add the reconstructed features, as in Table VII, instead of concatenating them.
    """
    attentions = [compute_attention(features, memory) for memory in memories]
    reconstructions = [
        reconstruct_features(attention, memory) for attention, memory in zip(attentions, memories, strict=True)
    ]
    fused = sum(reconstructions[1:], reconstructions[0]) if fuse_by_addition else torch.cat(reconstructions, 1)
    return fused, attentions

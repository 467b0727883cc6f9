"""The objective of MPCount (Peng and Chan, CVPR 2024), which trains the paper's low-density branch.

It provides the terms L_den, L_cls and L_con of the paper's Eq. 6.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train.data.batches import Batch, to_rgb
from train.model import PaperNetwork
from train.model.paper import PATCH_PX, TARGET_SCALE, upsample_bilinear
from train.objectives.base import Objective
from train.recipe import HdsmConfig
from train.simulation import apply_gtgm, apply_hdsm, crop_overlap, select_simulated_crops

CONTENT_ERROR_THRESHOLD = 0.5
CHANNEL_DROPOUT_PROBABILITY = 0.5
_CROPS_PER_CHUNK = 4


def compute_content_error_mask(clean: Tensor, augmented: Tensor) -> Tensor:
    """Return where the instance-normalised features of the two views agree. The other elements are domain-specific."""
    clean, augmented = (functional.instance_norm(view.detach().float()) for view in (clean, augmented))
    return (clean - augmented).abs() < CONTENT_ERROR_THRESHOLD


def compute_consistency_loss(attentions: list[Tensor]) -> Tensor:
    """Return L_con, the mean squared difference between the two views' attention, summed over the memories.

    Each tensor in `attentions` contains the clean views followed by the augmented views.
    """
    view_pairs = (attention.float().chunk(2) for attention in attentions)
    return torch.stack([functional.mse_loss(clean, augmented) for clean, augmented in view_pairs]).sum()


class MPCountObjective(Objective):
    """MPCount's loss on two views of each crop. With `hdsm_config.share` above 0, it is MPCount-dagger of Table III."""

    network: PaperNetwork

    def __init__(self, network: PaperNetwork, hdsm_config: HdsmConfig) -> None:
        super().__init__(network)
        self.hdsm_config = hdsm_config

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        views, ground_truth = self.create_inputs(batch)
        return self.compute_losses([self.network.encode(view) for view in views], ground_truth)

    def create_inputs(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """Return the clean and augmented views as square RGB crops, and the ground truth in people per pixel.

        If HDSM is enabled, the crops in `batch` are wider than they are high, and this method applies HDSM (Eq. 1) and
        GTGM (Eq. 5) to those that are marked `is_simulated`.
        """
        views = [to_rgb(batch["clean"]), to_rgb(batch["augmented"])]
        ground_truth = batch["target"]
        if self.hdsm_config.share:
            shift, blend, is_simulated = self.hdsm_config.shift_px, self.hdsm_config.blend, batch["is_simulated"]
            views = [
                select_simulated_crops(is_simulated, crop_overlap(apply_hdsm(view, shift, blend), shift), view)
                for view in views
            ]
            simulated_truth = crop_overlap(apply_gtgm(ground_truth, shift), shift)
            ground_truth = select_simulated_crops(is_simulated, simulated_truth, ground_truth)
        return [view.contiguous(memory_format=torch.channels_last) for view in views], ground_truth

    def compute_losses(
        self, stages_by_view: list[list[Tensor]], ground_truth: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the terms `den`, `cls` and `con`, and the predicted people per cell of the clean views.

        The views are decoded separately, so that each has its own batch-norm statistics. L_den and L_cls are each the
        sum of the two views' means.
        """
        network = self.network
        density, consistency_loss = self._apply_head_in_chunks(*(network.decode(stages) for stages in stages_by_view))
        patch_logits = torch.cat([network.gate(stages[-1]) for stages in stages_by_view]).float()
        is_occupied = functional.max_pool2d(ground_truth, PATCH_PX) > 0
        views_disagree = torch.ne(*(patch_logits > 0).chunk(2))
        density = network.apply_patch_mask(density, _repeat_for_views(is_occupied | views_disagree))
        density_target = _repeat_for_views(ground_truth) * TARGET_SCALE
        patch_target = _repeat_for_views(is_occupied).float()
        terms = {
            "den": 2 * functional.mse_loss(upsample_bilinear(density, network.stride), density_target),
            "cls": 2 * functional.binary_cross_entropy_with_logits(patch_logits, patch_target),
            "con": consistency_loss,
        }
        return terms, density[: len(ground_truth)] * network.people_per_unit

    def _apply_head_in_chunks(self, clean: Tensor, augmented: Tensor) -> tuple[Tensor, Tensor]:
        """Return the concatenated density maps of both views' decoder features, and L_con.

        The attention of a whole batch takes gigabytes, so it is computed in chunks with activation checkpointing.
        """
        mask = compute_content_error_mask(clean, augmented)
        clean_chunks, augmented_chunks = (
            functional.dropout2d(view * mask, CHANNEL_DROPOUT_PROBABILITY, self.training).split(_CROPS_PER_CHUNK)
            for view in (clean, augmented)
        )
        outputs = [
            checkpoint(self._apply_head_to_views, *chunks, use_reentrant=False, preserve_rng_state=False)
            for chunks in zip(clean_chunks, augmented_chunks, strict=True)
        ]
        clean_densities, augmented_densities, consistency_sums = zip(*outputs, strict=True)
        return torch.cat(clean_densities + augmented_densities), torch.stack(consistency_sums).sum() / len(clean)

    def _apply_head_to_views(self, clean: Tensor, augmented: Tensor) -> tuple[Tensor, ...]:
        """Return the density maps of each view, and L_con summed over the crops."""
        density, attentions = self.network.apply_head(torch.cat([clean, augmented]))
        return *density.chunk(2), compute_consistency_loss(attentions) * len(clean)


def _repeat_for_views(maps: Tensor) -> Tensor:
    return torch.cat([maps, maps])

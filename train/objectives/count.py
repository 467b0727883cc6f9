"""The objective of method `count`: a multi-scale Poisson loss and a count loss, with optional distillation."""

import torch
from torch import Tensor
from torch.nn import functional

from train.data.batches import Batch, to_rgb
from train.data.feature_cache import dequantise_features
from train.model import Network
from train.model.lora import merge_adapters
from train.objectives.base import Objective

BLOCK_SIZES_CELLS = (1, 4, 16)


def sum_blocks(density: Tensor, block_size_cells: int) -> Tensor:
    """Sum `density` over square blocks of `block_size_cells`, including the partial blocks at the border."""
    if block_size_cells <= 1:
        return density
    return functional.avg_pool2d(density, block_size_cells, ceil_mode=True, divisor_override=1)


def compute_poisson_deviance(predicted: Tensor, target: Tensor) -> Tensor:
    """Return half the Poisson deviance of each crop. Unlike squared error, its minimum is at the true total count."""
    return (predicted - target + torch.xlogy(target, target) - target * (predicted + 1e-9).log()).sum((1, 2, 3))


def compute_count_losses(predicted: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the loss terms for the density maps `predicted` and `target`, both (n, 1, h, w) in people per cell.

    `poisson` is the deviance summed over `BLOCK_SIZES_CELLS`, and `count` is the absolute count error. Both weight each
    crop by (true count + 10) ** -0.5, so that dense crops do not dominate. `phantom` is the predicted count in empty
    crops.
    """
    true_counts, predicted_counts = target.sum((1, 2, 3)), predicted.sum((1, 2, 3))
    crop_weights = (true_counts + 10).rsqrt()
    deviances = [
        compute_poisson_deviance(sum_blocks(predicted, size), sum_blocks(target, size)) for size in BLOCK_SIZES_CELLS
    ]
    return {
        "poisson": (crop_weights * torch.stack(deviances).sum(0)).mean(),
        "count": (crop_weights * (predicted_counts - true_counts).abs()).mean(),
        "phantom": (predicted_counts * (true_counts == 0)).mean(),
    }


class CountObjective(Objective):
    """The objective of the `edge` and `large` presets. An optional frozen `teacher` contributes to the target."""

    def __init__(self, network: Network, teacher: Network | None = None) -> None:
        super().__init__(network)
        self.teacher = teacher.requires_grad_(False) if teacher else None
        if teacher:
            merge_adapters(teacher)

    def prepare_batch(self, batch: Batch) -> Batch:
        """Interpolate each crop's target toward the teacher's density map by the crop's `teacher_weight`."""
        device = self.network.mean.device
        target = batch["target"].to(device, non_blocking=True)
        if self.teacher and len(indices := batch["teacher_weight"].nonzero()[:, 0]):
            if "teacher_density" in batch:
                teacher_density = batch["teacher_density"][indices].to(device)
            else:
                teacher_density = self.teacher(to_rgb(batch["clean"][indices].to(device)))
            teacher_density = sum_blocks(teacher_density, self.network.stride // self.teacher.stride)
            weights = batch["teacher_weight"][indices].to(device).view(-1, 1, 1, 1)
            indices = indices.to(device)
            target = target.index_copy(0, indices, target[indices].lerp(teacher_density, weights))
        student_inputs = {key: tensor for key, tensor in batch.items() if key not in ("clean", "teacher_density")}
        return student_inputs | {"target": target}

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        stages = self.network.encode(to_rgb(batch["augmented"])) if "augmented" in batch else dequantise_features(batch)
        features = self.network.decode(stages)
        # The head runs in FP32, because rounding a logit to bfloat16 changes its density by up to 2%.
        with torch.autocast(features.device.type, enabled=False):
            predicted, _ = self.network.apply_head(features.float())
            return compute_count_losses(predicted, batch["target"]), predicted

"""The paper's second stage, in which the frozen low-density branch guides the high-density branch through HFEM."""

import torch
from torch import Tensor
from torch.nn import functional

from train.data.batches import Batch, to_rgb
from train.model import PaperNetwork
from train.model.paper import TARGET_SCALE
from train.objectives.hfem import compute_hfem_loss, pool_channels
from train.objectives.mpcount import MPCountObjective
from train.recipe import HdsmConfig, HfemConfig, HighDensityConfig

_INITIAL_SELECTOR_BIAS = 5.0  # gives LDCM a weight of 0.993 under adaptive fusion


class L2HCountObjective(MPCountObjective):
    """The loss of Eq. 6: MPCount's L_den, L_cls and L_con, plus HFEM's L_enh (Eq. 2)."""

    def __init__(
        self,
        network: PaperNetwork,
        low_density: PaperNetwork,
        hdsm_config: HdsmConfig,
        hfem_config: HfemConfig,
        high_density_config: HighDensityConfig,
    ) -> None:
        super().__init__(network, hdsm_config)
        self.low_density = low_density.requires_grad_(False)
        self.hfem_config = hfem_config
        has_ldcm = network.config.memories[0] == "ldcm"
        if high_density_config.ldcm == "frozen" and has_ldcm and network.memory.requires_grad:
            network.memory.register_hook(_zero_ldcm_gradient)

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        config = self.hfem_config
        views, ground_truth = self.create_inputs(batch)
        with torch.no_grad():
            low_stages = self.low_density.encode(to_rgb(batch["clean"])) if config.scales else []
        stages_by_view = [self.network.encode(view) for view in views]
        terms, predicted = self.compute_losses(stages_by_view, ground_truth)
        hfem_truth = self._convert_truth_for_hfem(ground_truth)
        for scale in config.scales:
            low_features = pool_channels(low_stages[scale - 1], config.pooling)
            for stages in stages_by_view:  # L_enh is summed over the two views, like L_den
                features = pool_channels(stages[scale - 1], config.pooling)
                loss = compute_hfem_loss(features, low_features, hfem_truth, batch["is_simulated"], self.hdsm_config)
                terms["enh"] = terms.get("enh", 0) + loss
        return terms, predicted

    def _convert_truth_for_hfem(self, ground_truth: Tensor) -> Tensor:
        """Convert `ground_truth` from people per pixel to the form of GT_sim that `hfem.truth` selects."""
        if self.hfem_config.truth == "scaled":
            return ground_truth * TARGET_SCALE
        if self.hfem_config.truth == "mask":
            return (ground_truth > 0).float()
        return ground_truth


def initialise_high_density_branch(network: PaperNetwork, low_density: PaperNetwork, config: HighDensityConfig) -> None:
    """Initialise `network` in place from the `low_density` branch.

    LDCM is a copy of the low-density branch's memory. HDCM keeps its random initialisation, because two identical
    memories would always receive identical gradients. If `config.start` is `first_stage`, all other weights are copied
    too, so a network with LDCM initially predicts the same counts as `low_density`.
    """
    weights, low_density_weights = network.state_dict(), low_density.state_dict()
    memory = weights["memory"].clone()
    if network.config.memories[0] == "ldcm":
        memory[0] = low_density_weights["memory"][0]
    if config.start == "first_stage":
        weights |= low_density_weights
        if len(network.config.memories) == 2:
            _zero_hdcm_contribution(weights, memory[1], network.config.fusion)
    network.load_state_dict(weights | {"memory": memory})


def _zero_hdcm_contribution(weights: dict[str, Tensor], hdcm: Tensor, fusion: str) -> None:
    """Modify `weights` and `hdcm` in place so that HDCM does not affect the initial output but can still train."""
    head_weight = weights["head.weight"]
    if fusion == "concat":
        weights["head.weight"] = torch.cat([head_weight, torch.zeros_like(head_weight)], 1)
    elif fusion == "add":  # the memories share the head, so HDCM's vectors are made orthogonal to it
        head_direction = functional.normalize(head_weight.flatten(), dim=0)
        hdcm -= torch.outer(head_direction, head_direction @ hdcm)
    else:  # a zero head followed by its own ReLU would get no gradient, so the selector is biased toward LDCM
        weights["head.weight"] = head_weight.repeat(2, 1, 1, 1)
        weights["selector.weight"] = torch.zeros_like(weights["selector.weight"])
        weights["selector.bias"] = torch.full_like(weights["selector.bias"], _INITIAL_SELECTOR_BIAS)


def _zero_ldcm_gradient(memory_gradient: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(memory_gradient[:1]), memory_gradient[1:]])

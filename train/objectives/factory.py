"""Construction of a recipe's objective and initialisation of its network."""

from dataclasses import dataclass
from pathlib import Path

import torch

from runtime.backends.model_file import combine_licences, resolve_checkpoint_path
from runtime.common.cli import format_error
from runtime.common.errors import UserError
from train.checkpoint import Checkpoint
from train.model import Network, NetworkConfig, PaperNetwork, build_network
from train.model.mpcount_checkpoint import load_any_checkpoint
from train.objectives.base import Objective
from train.objectives.count import CountObjective
from train.objectives.l2hcount import L2HCountObjective, initialise_high_density_branch
from train.objectives.mpcount import MPCountObjective
from train.recipe import Recipe


@dataclass
class InheritedProvenance:
    """The provenance that a network inherits from its initial, teacher and low-density checkpoints."""

    descriptions: list[str]  # one sentence for each source of weights
    licence: str | None


def build_objective(recipe: Recipe) -> tuple[Objective, InheritedProvenance]:
    """Return the objective of `recipe`, with its network initialised, and the provenance that the network inherits."""
    torch.manual_seed(recipe.seed)
    names = {"Started from": recipe.init, "Taught by": recipe.teacher, "Low-density branch": recipe.low_density}
    checkpoints = {role: load_any_checkpoint(resolve_checkpoint_path(name)) for role, name in names.items() if name}
    initial, teacher, low_density = (checkpoints.get(role) for role in names)
    if teacher and recipe.data.crop_px % teacher.network.multiple:
        raise UserError(
            f"data.crop_px is {recipe.data.crop_px}, "
            f"but teacher={recipe.teacher} needs a multiple of {teacher.network.multiple}",
            "change data.crop_px",
        )
    provenance = InheritedProvenance(
        [f"{role}: [{checkpoint.provenance.training}]" for role, checkpoint in checkpoints.items()],
        combine_licences(checkpoint.provenance for checkpoint in checkpoints.values()),
    )
    if low_density:
        network = _build_high_density_branch(recipe, low_density)
    elif initial:
        network = _build_from_checkpoint(recipe, initial)
    else:
        network = _build_new_network(recipe)
    freeze_modules(network, recipe.freeze)
    if recipe.cached_crops and not recipe.teacher and network.config.tuned_blocks:
        freeze_modules(network, ("tokens",))  # the transformer's output is cached, so its adapters cannot train
    if not isinstance(network, PaperNetwork):
        return CountObjective(network, teacher.network if teacher else None), provenance
    if low_density is None:
        return MPCountObjective(network, recipe.hdsm), provenance
    assert isinstance(low_density.network, PaperNetwork)
    return L2HCountObjective(network, low_density.network, recipe.hdsm, recipe.hfem, recipe.high_density), provenance


def freeze_modules(network: Network, module_names: tuple[str, ...]) -> None:
    """Disable the gradients of the modules or parameters of `network` with the dotted `module_names`."""
    parameters = dict(network.named_parameters())
    for module_name in module_names:
        matches = [parameter for name, parameter in parameters.items() if f"{name}.".startswith(f"{module_name}.")]
        if not matches:
            depth = module_name.count(".") + 1
            valid_names = dict.fromkeys(".".join(name.split(".")[:depth]) for name in parameters)
            raise UserError(f"freeze: the network has no {module_name}", f"use one of {', '.join(valid_names)}")
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError(f"freeze=[{', '.join(module_names)}] leaves no trainable parameters", "remove a module from it")


def _build_new_network(recipe: Recipe) -> Network:
    if isinstance(recipe.pretrained, Path) and not recipe.pretrained.is_file():
        raise UserError(f"pretrained={recipe.pretrained} is not a file", "give the path of the encoder's weights")
    try:
        return build_network(recipe.network, False if recipe.plain_encoder else recipe.pretrained)
    except UserError:
        raise
    except Exception as error:  # timm, the hub client and the file formats each raise their own types
        if not recipe.pretrained:
            raise
        raise UserError(
            f"the pretrained weights of {recipe.network.encoder} could not be loaded ({format_error(error)[:120]})",
            "give a weights file as pretrained=FILE, or choose another network.encoder, such as resnet50; "
            "vgg16_bn can also start from plain_encoder=vgg16.tv_in1k",
        ) from None


def _build_from_checkpoint(recipe: Recipe, checkpoint: Checkpoint) -> Network:
    """Return the network of `checkpoint`, with more LoRA adapters if `recipe` tunes more transformer blocks.

    If `recipe` has a `network` section, it must otherwise match the checkpoint.
    """
    stored_config = checkpoint.network.config
    rank_source = stored_config if stored_config.tuned_blocks else recipe.network  # trained adapters keep their rank
    adapter_settings = {
        "tuned_blocks": max(recipe.network.tuned_blocks, stored_config.tuned_blocks),
        "adapter_rank": rank_source.adapter_rank,
    }
    config = stored_config.model_copy(update=adapter_settings)
    if stored_config.preset != recipe.network.preset or "network" in recipe.model_fields_set:
        _check_same_architecture(recipe.network.model_copy(update=adapter_settings), config, str(recipe.init))
    if config == stored_config:
        return checkpoint.network
    network = build_network(config)
    network.load_state_dict(checkpoint.network.state_dict(), strict=False)  # a new adapter's update is initially zero
    return network


def _build_high_density_branch(recipe: Recipe, low_density: Checkpoint) -> Network:
    _check_same_architecture(recipe.to_first_stage().network, low_density.network.config, str(recipe.low_density))
    network = _build_new_network(recipe) if recipe.high_density.start == "fresh" else build_network(recipe.network)
    assert isinstance(network, PaperNetwork) and isinstance(low_density.network, PaperNetwork)
    initialise_high_density_branch(network, low_density.network, recipe.high_density)
    return network


def _check_same_architecture(expected: NetworkConfig, actual: NetworkConfig, checkpoint_name: str) -> None:
    for key, value in actual:
        if value != getattr(expected, key):
            raise UserError(
                f"{checkpoint_name} has network.{key}={value}, but the recipe needs {getattr(expected, key)}",
                "change that key, or use another checkpoint",
            )

"""Initialisation of a batch-normalised encoder, such as VGG16-BN, from its architecture without batch norm."""

import math

import timm
import torch
from torch import Tensor, nn

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from train.data.batches import BatchDataset, to_rgb
from train.data.mixture import DatasetMixture
from train.model import Network
from train.recipe import Recipe

MIN_CROP_COUNT = 20  # for the batch-norm statistics; rounded up to whole batches


def initialise_from_plain_encoder(
    network: Network, recipe: Recipe, mixture: DatasetMixture, device: torch.device
) -> list[str]:
    """Apply `recipe.plain_encoder` to `network.encoder`, and return the sentences for the checkpoint's provenance.

    The function does nothing if the key is unset, or if this stage's encoder was loaded from a checkpoint.
    """
    is_new_encoder = recipe.high_density.start == "fresh" if recipe.method == "l2hcount" else not recipe.init
    if not (recipe.plain_encoder and is_new_encoder):
        return []
    plain_encoder = load_plain_encoder(recipe.plain_encoder)
    dataset = BatchDataset(mixture, recipe)
    batch_count = math.ceil(MIN_CROP_COUNT / recipe.data.batch)
    crops = torch.cat([dataset[step]["augmented"] for step in range(batch_count)])
    network.to(device)
    inputs = (to_rgb(crops.to(device)) - network.mean) / network.deviation
    copy_with_identity_batch_norm(plain_encoder, network.encoder, inputs)
    return [
        f"Encoder: {network.config.encoder} initialised from timm's {recipe.plain_encoder}, with identity batch norms "
        f"whose statistics were measured on {len(crops)} training crops"
    ]


def load_plain_encoder(timm_name: str) -> nn.Module:
    """Load the feature layers of `timm_name` with their pretrained weights, through the Hugging Face cache."""
    try:
        return timm.create_model(timm_name, pretrained=True, features_only=True)
    except Exception as error:  # timm, the hub client and the file formats each raise their own types
        raise UserError(
            f"plain_encoder={timm_name} could not be loaded ({format_error(error)[:120]})",
            "give a timm model name with pretrained weights, such as vgg16.tv_in1k",
        ) from None


@torch.no_grad()
def copy_with_identity_batch_norm(plain_encoder: nn.Module, encoder: nn.Module, inputs: Tensor) -> list[float]:
    """Set `encoder`'s weights so that each layer's output is `plain_encoder`'s divided by a constant.

    Each batch norm's running statistics are those of `inputs`, and its weight and bias undo the normalisation, so
    training and evaluation mode agree. The constant gives each batch norm's output a root mean square of 1; ReLU and
    max pooling commute with it. Return the constant of each convolution.
    """
    plain_convolutions = iter(_match_convolutions(plain_encoder, encoder))
    features, divisor, divisors = inputs, 1.0, []
    for layer in encoder.children():
        if isinstance(layer, nn.Conv2d):
            source = next(plain_convolutions)
            assert source.bias is not None
            layer.load_state_dict({"weight": source.weight, "bias": source.bias / divisor})
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(features, (0, 2, 3), correction=0)
            root_mean_square = float((variance + mean.square()).mean().sqrt())
            statistics = {"running_mean": mean, "running_var": variance}
            affine = {"weight": (variance + layer.eps).sqrt() / root_mean_square, "bias": mean / root_mean_square}
            layer.load_state_dict(layer.state_dict() | statistics | affine)
            features = features / root_mean_square
            divisor *= root_mean_square
            divisors.append(divisor)
        else:
            features = layer(features)
    return divisors


def _match_convolutions(plain_encoder: nn.Module, encoder: nn.Module) -> list[nn.Conv2d]:
    """Return `plain_encoder`'s convolutions, after checking that the encoders differ only in their batch norms."""
    layers = [layer for layer in encoder.children() if not isinstance(layer, nn.BatchNorm2d)]
    plain_layers = list(plain_encoder.children())[: len(layers)]
    convolutions = [layer for layer in plain_layers if isinstance(layer, nn.Conv2d)]
    batch_norm_count = len(list(encoder.children())) - len(layers)
    if list(map(repr, layers)) != list(map(repr, plain_layers)) or batch_norm_count != len(convolutions):
        raise UserError(
            "network.encoder is not plain_encoder with a batch norm after each convolution",
            "use a matching pair, such as network.encoder=vgg16_bn and plain_encoder=vgg16.tv_in1k",
        )
    return convolutions

"""Construction of the convolutional encoder that every preset uses."""

from pathlib import Path

import timm
from torch import nn

from runtime.common.errors import UserError


def build_encoder(name: str, strides: tuple[int, ...], pretrained: bool | Path) -> tuple[nn.Module, list[int]]:
    """Return the timm model `name` as a feature extractor for `strides`, and its channel count at each stride."""
    if not timm.is_model(name):
        raise UserError(f"timm has no encoder named {name!r}", "try resnet18, resnet50 or vgg16_bn")
    available_strides = timm.create_model(name, features_only=True).feature_info.reduction()  # type: ignore[union-attr,operator]
    if not set(strides) <= set(available_strides):
        raise UserError(
            f"encoder {name} has features at strides {available_strides}, not {strides}", "use a convolutional encoder"
        )
    encoder = timm.create_model(
        name,
        pretrained=bool(pretrained),
        pretrained_cfg_overlay={"file": str(pretrained)} if isinstance(pretrained, Path) else None,
        features_only=True,
        out_indices=[available_strides.index(stride) for stride in strides],
    )
    return encoder, encoder.feature_info.channels()  # type: ignore[union-attr,operator]

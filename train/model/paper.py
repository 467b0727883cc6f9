"""The `paper` preset, which is one branch of L2HCount (Section IV-A of the paper)."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Conv2dNormActivation

from train.model.config import NetworkConfig
from train.model.layers import build_encoder
from train.model.network import Network

TARGET_SCALE = 1000  # the head predicts people per pixel multiplied by this factor
PATCH_PX = 16  # the side of a patch that the patch classifier marks as occupied or empty


def upsample_bilinear(features: Tensor, factor: int) -> Tensor:
    return functional.interpolate(features, scale_factor=factor, mode="bilinear")


class PaperNetwork(Network):
    """L2HCount's high-density branch or, with LDCM as its only memory, its low-density branch, which is MPCount.

    The submodule `gate` is MPCount's patch classifier.
    """

    stride = 4
    multiple = 16
    max_side = 2048  # larger frames need gigabytes of memory
    mean_rgb = (0.5, 0.5, 0.5)
    deviation_rgb = (0.5, 0.5, 0.5)
    people_per_unit = stride**2 / TARGET_SCALE  # converts the head's output to people per cell

    def __init__(self, config: NetworkConfig, pretrained: bool | Path = False) -> None:
        super().__init__(config, head_bias=False)
        self.encoder, channels = build_encoder(config.encoder, (4, 8, 16), pretrained)
        stride4_channels, stride8_channels, stride16_channels = channels
        width = config.width
        self.decode16 = _build_decoder_stage(stride16_channels, 4 * width)
        self.decode8 = _build_decoder_stage(4 * width + stride8_channels, 2 * width)
        self.decode4 = _build_decoder_stage(2 * width + stride4_channels, width)
        self.fuse = Conv2dNormActivation(7 * width, config.memory_channels, kernel_size=1)
        self.gate = nn.Sequential(
            Conv2dNormActivation(stride16_channels, 2 * width),
            nn.Dropout2d(0.3),
            nn.Conv2d(2 * width, 1, 1, bias=False),
        )

    def forward(self, rgb: Tensor) -> Tensor:
        stages = self.encode(rgb)
        density = self.compute_density(self.decode(stages))
        is_occupied = self.gate(stages[-1]) > 0  # a logit of 0 is a probability of 0.5
        return self.apply_patch_mask(density, is_occupied) * self.people_per_unit

    def decode_scales(self, stages: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the decoder's feature maps at strides 4, 8 and 16."""
        stride16 = self.decode16(stages[2])
        stride8 = self.decode8(torch.cat([upsample_bilinear(stride16, 2), stages[1]], 1))
        stride4 = self.decode4(torch.cat([upsample_bilinear(stride8, 2), stages[0]], 1))
        return stride4, stride8, stride16

    def decode(self, stages: list[Tensor]) -> Tensor:
        stride4, stride8, stride16 = self.decode_scales(stages)
        return self.fuse(torch.cat([stride4, upsample_bilinear(stride8, 2), upsample_bilinear(stride16, 4)], 1))

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.relu()

    def apply_patch_mask(self, density: Tensor, patch_mask: Tensor) -> Tensor:
        """Return `density` with zeros in the patches where `patch_mask` is false."""
        return density * functional.interpolate(patch_mask.float(), scale_factor=PATCH_PX // self.stride)


def _build_decoder_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        Conv2dNormActivation(in_channels, 2 * out_channels), Conv2dNormActivation(2 * out_channels, out_channels)
    )

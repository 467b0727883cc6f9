"""The `large` preset, which combines DINOv2 tokens with a convolutional stem."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from train.model.config import NetworkConfig
from train.model.dinov2 import WINDOW_PX, WindowedTransformer
from train.model.edge import Stride8Network
from train.model.layers import build_encoder

_REFINE_CHANNELS = 128


class LargeNetwork(Stride8Network):
    """A network that upsamples DINOv2 tokens from stride 12, and adds them to convolutional features at stride 8."""

    multiple = WINDOW_PX
    max_side = 2880
    takes_int8 = False
    token_mean: Tensor
    token_deviation: Tensor

    def __init__(self, config: NetworkConfig, pretrained: bool | Path = False) -> None:
        super().__init__(config)
        self.encoder, (stride8_channels,) = build_encoder(config.encoder, (8,), pretrained)
        self.tokens = WindowedTransformer(config)
        channels = self.tokens.channels
        self.register_buffer("token_mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("token_deviation", torch.ones(1, channels, 1, 1))
        self.dropout = nn.Dropout2d(0.1)
        self.project = nn.Conv2d(channels, config.width, 1)
        self.refine = nn.Sequential(
            nn.Conv2d(channels, _REFINE_CHANNELS, 1), nn.GELU(), nn.Conv2d(_REFINE_CHANNELS, config.width, 3, padding=1)
        )
        self._add_last_stage(stride8_channels)

    def compile_encoders(self) -> None:
        """Also compile the transformer. Its blocks are compiled separately, so that they share one compiled graph."""
        super().compile_encoders()
        for block in self.tokens.transformer.blocks:
            block.compile(dynamic=False)

    def encode_normalised(self, images: Tensor) -> list[Tensor]:
        return [self.encoder(images)[0], (self.tokens(images) - self.token_mean) / self.token_deviation]

    def decode(self, stages: list[Tensor]) -> Tensor:
        stride8, tokens = stages[0], self.dropout(stages[1])
        stride12 = self.project(tokens) + self.refine(tokens)
        return self.mix8(self.lateral8(stride8) + functional.interpolate(stride12, scale_factor=1.5, mode="bilinear"))

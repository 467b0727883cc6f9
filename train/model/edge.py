"""The `edge` preset, which has a small top-down decoder with an output stride of 8."""

from pathlib import Path

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Conv2dNormActivation

from train.model.config import NetworkConfig
from train.model.layers import build_encoder
from train.model.network import Network

_INITIAL_HEAD_BIAS = -4.0  # gives a realistic initial density; a bias of 0 would give 0.7 people per cell


class Stride8Network(Network):
    """The base class of the `edge` and `large` presets, with their last decoder stage and softplus activation."""

    stride = 8
    mean_rgb = IMAGENET_DEFAULT_MEAN
    deviation_rgb = IMAGENET_DEFAULT_STD

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, head_bias=True)
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias, _INITIAL_HEAD_BIAS)

    def _add_last_stage(self, stride8_channels: int) -> None:
        width = self.config.width
        self.lateral8 = Conv2dNormActivation(stride8_channels, width, kernel_size=1)
        self.mix8 = nn.Sequential(
            Conv2dNormActivation(width, width // 2), Conv2dNormActivation(width // 2, self.config.memory_channels)
        )

    def apply_activation(self, logits: Tensor) -> Tensor:
        return functional.softplus(logits)


class EdgeNetwork(Stride8Network):
    """A convolutional encoder with a feature pyramid decoder over strides 32, 16 and 8."""

    def __init__(self, config: NetworkConfig, pretrained: bool | Path = False) -> None:
        super().__init__(config)
        self.encoder, (stride8_channels, stride16_channels) = build_encoder(config.encoder, (8, 16), pretrained)
        width = config.width
        self.context = nn.Sequential(
            Conv2dNormActivation(stride16_channels, width, stride=2),
            Conv2dNormActivation(width, width),
            Conv2dNormActivation(width, width),
        )
        self.lateral16 = Conv2dNormActivation(stride16_channels, width, kernel_size=1)
        self.mix16 = Conv2dNormActivation(width, width)
        self._add_last_stage(stride8_channels)

    def decode(self, stages: list[Tensor]) -> Tensor:
        stride8, stride16 = stages
        merged = self.mix16(self.lateral16(stride16) + functional.interpolate(self.context(stride16), scale_factor=2))
        return self.mix8(self.lateral8(stride8) + functional.interpolate(merged, scale_factor=2))

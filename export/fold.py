"""Exact algebraic rewrites that convert a trained network to its cheaper inference form."""

import copy
import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from train.model import Network, PaperNetwork
from train.model.lora import merge_adapters
from train.model.paper import upsample_bilinear


class FoldedMemory(nn.Module):
    """One DDMEM memory V, combined with its slice w of the head's weights.

    For a feature vector f with c channels, w . V softmax(V'f / sqrt(c)) = u . softmax(K f). Both u = V'w and
    K = V' / sqrt(c) are constants, so the reconstructed features of Eq. 4 are never computed.
    """

    def __init__(self, memory: Tensor, head_weights: Tensor) -> None:
        super().__init__()
        self.keys = nn.Parameter(memory / math.sqrt(len(memory)))
        self.values = nn.Parameter(memory.T @ head_weights[:, None])

    def forward(self, features_nhwc: Tensor) -> Tensor:
        return (features_nhwc @ self.keys).softmax(-1) @ self.values


class PerScaleFusion(nn.Module):
    """The paper network's 1x1 fusion convolution, applied to each scale before upsampling instead of after it.

    The result is the same because the convolution and bilinear upsampling are both linear.
    """

    def __init__(self, network: PaperNetwork) -> None:
        super().__init__()
        fused = fuse_conv_bn_eval(cast(nn.Conv2d, network.fuse[0]), cast(nn.BatchNorm2d, network.fuse[1]))
        channel_counts = [network.config.width * factor for factor in (1, 2, 4)]
        self.parts = nn.ModuleList()
        for index, weight in enumerate(fused.weight.split(channel_counts, 1)):
            convolution = nn.Conv2d(weight.shape[1], weight.shape[0], 1)
            convolution.weight = nn.Parameter(weight.clone())
            convolution.bias = fused.bias if index == 0 else None
            self.parts.append(convolution)

    def forward(self, scales: tuple[Tensor, ...]) -> Tensor:
        stride4, stride8, stride16 = (part(scale) for part, scale in zip(self.parts, scales, strict=True))
        return (stride4 + upsample_bilinear(stride8, 2) + upsample_bilinear(stride16, 4)).relu()


class FoldedNetwork(nn.Module):
    """The inference form of `network`, which maps padded BGR pixels in 0..255 to people per density cell.

    Batch normalizations remain in this module, and the ONNX exporter merges each into its convolution.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network = copy.deepcopy(network).eval().requires_grad_(False)
        merge_adapters(network)
        self.stride = network.stride
        self.mean = nn.Parameter(255 * network.mean.flip(1))
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
                # Fold the channel order and the input scale into the stem's weights.
                layer.weight.copy_((layer.weight / (255 * network.deviation)).flip(1))
        head_weights = network.head.weight.view(-1, network.config.memory_channels).expand(len(network.memory), -1)
        self.fuse = None
        if isinstance(network, PaperNetwork):
            head_weights = head_weights * network.people_per_unit  # A positive factor commutes with the head's ReLU.
            self.fuse = PerScaleFusion(network)
        self.attention = nn.ModuleList(FoldedMemory(*pair) for pair in zip(network.memory, head_weights, strict=True))

    def forward(self, bgr: Tensor) -> Tensor:
        network = self.network
        stages = network.encode_normalised(bgr - self.mean)
        if isinstance(network, PaperNetwork) and self.fuse:
            density = self._apply_head(self.fuse(network.decode_scales(stages)))
            return network.apply_patch_mask(density, network.gate(stages[-1]) > 0)
        return self._apply_head(network.decode(stages))

    def _apply_head(self, features: Tensor) -> Tensor:
        network = self.network
        features_nhwc = features.permute(0, 2, 3, 1)
        memory_scores = [memory(features_nhwc) for memory in self.attention]
        scores = torch.cat(memory_scores, 3) if network.selector else sum(memory_scores[1:], memory_scores[0])
        if network.head.bias is not None:
            scores = scores + network.head.bias
        return network.fuse_density_maps(network.apply_activation(scores.permute(0, 3, 1, 2)), features)


class UnfoldedNetwork(nn.Module):
    """The training form of `network` with a BGR input, which is the baseline for measuring the effect of folding.

    For the `paper` preset, the exported graph also upsamples the density map to the input resolution.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).eval()
        merge_adapters(self.network)
        self.stride = 1 if isinstance(network, PaperNetwork) else network.stride

    def forward(self, bgr: Tensor) -> Tensor:
        return self.network(bgr[:, [2, 1, 0]] / 255)

"""The base class of all presets, with preprocessing, DDMEM and the density head."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime.backends.model_file import PAD_GREY
from runtime.common.types import Frame
from train.model.config import NetworkConfig
from train.model.ddmem import apply_ddmem

_CHUNK_ROWS = 32


class Network(nn.Module):
    """A density estimation network. A subclass sets `encoder`, and implements `decode` and `apply_activation`."""

    stride: int  # pixels per density cell
    multiple = 32  # frames are padded to a multiple of this many pixels
    max_side = 3840  # frames with a longer side, in pixels, are downscaled
    takes_int8 = True  # whether counts remain accurate with INT8 activations
    mean_rgb: tuple[float, float, float]
    deviation_rgb: tuple[float, float, float]
    encoder: nn.Module
    mean: Tensor
    deviation: Tensor

    def __init__(self, config: NetworkConfig, head_bias: bool) -> None:
        super().__init__()
        self.config = config
        channels, memory_count = config.memory_channels, len(config.memories)
        self.memory = nn.Parameter(torch.randn(memory_count, channels, config.memory_slots))
        fused_channels = channels if config.fusion == "add" else channels * memory_count
        map_count = 2 if config.fusion == "adaptive" else 1
        self.head = nn.Conv2d(fused_channels, map_count, 1, groups=map_count, bias=head_bias)
        self.selector = nn.Conv2d(channels, 1, 1) if config.fusion == "adaptive" else None
        self.register_buffer("mean", torch.tensor(self.mean_rgb).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(self.deviation_rgb).view(1, 3, 1, 1), persistent=False)

    def forward(self, rgb: Tensor) -> Tensor:
        """Return people per cell, (n, 1, h / stride, w / stride). Each side of `rgb` is a multiple of `multiple`."""
        return self.compute_density(self.decode(self.encode(rgb)))

    @torch.no_grad()
    def predict(self, frame: Frame) -> Tensor:
        """Return people per cell for one BGR `frame` of any size. An exported model must reproduce this result."""
        return self.crop_padding(self(self.preprocess_frame(frame)), frame)

    def encode(self, rgb: Tensor) -> list[Tensor]:
        """Return the encoder's feature maps, finest first, for `rgb` images of shape (n, 3, h, w) in 0..1."""
        return self.encode_normalised((rgb - self.mean) / self.deviation)

    def encode_normalised(self, images: Tensor) -> list[Tensor]:
        """Return the encoder's feature maps for `images` that are already normalised by `mean` and `deviation`."""
        return self.encoder(images)

    def decode(self, stages: list[Tensor]) -> Tensor:
        """Return DDMEM's input, (n, c2, h / stride, w / stride), from the encoder's feature maps `stages`."""
        raise NotImplementedError

    def apply_activation(self, logits: Tensor) -> Tensor:
        """Convert the head's `logits` to non-negative densities."""
        raise NotImplementedError

    def apply_head(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Apply DDMEM and the head, and return the density map in the preset's training unit and the attentions."""
        fused, attentions = apply_ddmem(features, self.memory, fuse_by_addition=self.config.fusion == "add")
        return self.fuse_density_maps(self.apply_activation(self.head(fused).float()), features), attentions

    def compute_density(self, features: Tensor) -> Tensor:
        """Return the density map of `apply_head`, in chunks of rows because the attention can take gigabytes."""
        chunks = [features] if torch.jit.is_tracing() else features.split(_CHUNK_ROWS, 2)
        densities = [self.apply_head(chunk)[0] for chunk in chunks]
        return densities[0] if len(densities) == 1 else torch.cat(densities, 2)

    def fuse_density_maps(self, densities: Tensor, features: Tensor) -> Tensor:
        """Blend the two memories' `densities` per cell under adaptive fusion. Other fusions have only one map."""
        if self.selector is None:
            return densities
        ldcm_weight = self.selector(features).sigmoid()
        return ldcm_weight * densities[:, :1] + (1 - ldcm_weight) * densities[:, 1:]

    def preprocess_frame(self, frame: Frame) -> Tensor:
        """Convert one BGR `frame` to a padded RGB batch in 0..1 on the network's device."""
        height, width = frame.shape[:2]
        rgb = torch.from_numpy(np.ascontiguousarray(frame[..., ::-1])).to(self.mean.device).permute(2, 0, 1)[None]
        return functional.pad(rgb, (0, -width % self.multiple, 0, -height % self.multiple), value=PAD_GREY) / 255

    def crop_padding(self, density: Tensor, frame: Frame) -> Tensor:
        """Return the 2D map of the cells in `density` that overlap the unpadded `frame`."""
        height, width = frame.shape[:2]
        return density[0, 0, : math.ceil(height / self.stride), : math.ceil(width / self.stride)]

    def compile_encoders(self) -> None:
        """Apply `torch.compile` in place to the pretrained modules, which take most of a training step."""
        self.encoder.compile(dynamic=False)

"""Low-rank adaptation (LoRA, Hu et al. 2021) of frozen linear layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class LoraAdapter(nn.Module):
    """A frozen linear layer plus the trainable update `up @ down` of rank `rank`. Checkpoints store only the update.

    Unless the adapter is being trained, it uses the merged weight rounded to INT8, as an exported model does.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, base_layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.register_buffer("weight", base_layer.weight.detach(), persistent=False)
        self.register_buffer("bias", base_layer.bias.detach(), persistent=False)
        self.down = nn.Parameter(torch.randn(rank, base_layer.in_features) / base_layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base_layer.out_features, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        if not (self.training and self.up.requires_grad):
            return functional.linear(tokens, self._compute_merged_weight(), self.bias)
        update = functional.linear(functional.linear(tokens, self.down), self.up)
        return functional.linear(tokens, self.weight, self.bias) + update

    def to_linear(self) -> nn.Linear:
        """Return a frozen linear layer that is equivalent to this adapter in evaluation mode."""
        layer = nn.Linear(self.down.shape[1], len(self.up), device="meta")
        layer.weight = nn.Parameter(self._compute_merged_weight(), requires_grad=False)
        layer.bias = nn.Parameter(self.bias, requires_grad=False)
        return layer

    def _compute_merged_weight(self) -> Tensor:
        with torch.autocast(self.weight.device.type, enabled=False):
            return fake_quantise_int8(self.weight + self.up @ self.down)


def fake_quantise_int8(weight: Tensor) -> Tensor:
    """Round `weight` to symmetric INT8 with one scale per row, and return the dequantised values."""
    scale = weight.abs().amax(1, keepdim=True).clamp(1e-12) / 127
    return (weight / scale).round() * scale


def merge_adapters(network: nn.Module) -> None:
    """Replace every `LoraAdapter` in `network` with the equivalent frozen linear layer."""
    for name, module in list(network.named_modules()):
        if isinstance(module, LoraAdapter):
            network.set_submodule(name, module.to_linear())

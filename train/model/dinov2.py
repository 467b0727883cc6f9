"""The DINOv2 transformer of the `large` preset."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from train.model.config import NetworkConfig
from train.model.lora import LoraAdapter, fake_quantise_int8

WINDOW_PX = 288
UPSCALED_WINDOW_PX = 336  # the transformer's input size
TOKENS_PER_SIDE = 24  # of one window
OUTPUT_BLOCK_COUNT = 3  # the outputs of the last block of each third of the transformer are concatenated


class WindowedTransformer(nn.Module):
    """DINOv2 applied to non-overlapping windows, so that inference time is linear in the image area.

    The pretrained weights are frozen, rounded to INT8 as in an exported model, and omitted from checkpoints. The last
    `config.tuned_blocks` blocks have trainable LoRA adapters.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        try:
            self.transformer: Any = timm.create_model(config.transformer, pretrained=True, img_size=UPSCALED_WINDOW_PX)
        except Exception as error:  # timm, the hub client and the file formats each raise their own types
            raise UserError(
                f"timm's {config.transformer} could not be loaded ({format_error(error)[:120]})",
                "connect to huggingface.co once, or copy the Hugging Face cache from another machine",
            ) from None
        blocks = list(self.transformer.get_submodule("blocks").children())
        interval = len(blocks) // OUTPUT_BLOCK_COUNT
        self.output_block_indices = list(range(interval - 1, len(blocks), interval))
        self.channels = self.transformer.get_parameter("cls_token").shape[-1] * OUTPUT_BLOCK_COUNT
        for block in blocks[len(blocks) - config.tuned_blocks :]:
            for name, layer in list(block.named_modules()):
                if isinstance(layer, nn.Linear):
                    block.set_submodule(name, LoraAdapter(layer, config.adapter_rank))
        for module in list(self.transformer.modules()):
            if not isinstance(module, LoraAdapter):
                _convert_parameters_to_buffers(module)

    def forward(self, images: Tensor) -> Tensor:
        """Return tokens, (n, channels, h / 12, w / 12), for normalised `images` that consist of whole windows."""
        batch_size, _, height, width = images.shape
        rows, columns = height // WINDOW_PX, width // WINDOW_PX
        windows = images.reshape(batch_size, 3, rows, WINDOW_PX, columns, WINDOW_PX).permute(0, 2, 4, 1, 3, 5)
        tokens = self.encode_windows(windows.reshape(-1, 3, WINDOW_PX, WINDOW_PX))
        tokens = tokens.reshape(batch_size, rows, columns, TOKENS_PER_SIDE, TOKENS_PER_SIDE, self.channels)
        tokens = tokens.permute(0, 1, 3, 2, 4, 5)
        tokens = tokens.reshape(batch_size, rows * TOKENS_PER_SIDE, columns * TOKENS_PER_SIDE, self.channels)
        return tokens.permute(0, 3, 1, 2)

    def encode_windows(self, windows: Tensor) -> Tensor:
        """Return the layer-normalised, concatenated tokens of the output blocks, as (windows, tokens, channels)."""
        upscaled = functional.interpolate(windows, (UPSCALED_WINDOW_PX, UPSCALED_WINDOW_PX), mode="bilinear")
        block_outputs = self.transformer.forward_intermediates(
            upscaled, indices=self.output_block_indices, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat([functional.layer_norm(tokens, (self.transformer.embed_dim,)) for tokens in block_outputs], 2)


def _convert_parameters_to_buffers(module: nn.Module) -> None:
    """Replace the direct parameters of `module` with non-persistent buffers, rounding a linear layer's weight."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        is_linear_weight = isinstance(module, nn.Linear) and name == "weight"
        value = fake_quantise_int8(parameter) if is_linear_weight else parameter
        module.register_buffer(name, value.detach(), persistent=False)

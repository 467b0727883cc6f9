"""Loading of the checkpoints that MPCount's authors released."""

import pickle
import re
from pathlib import Path

import torch

from runtime.backends.model_file import Provenance
from runtime.common.errors import UserError
from train.checkpoint import Checkpoint, load_checkpoint, summarise_state_dict_error
from train.model import NetworkConfig, build_network

_MPCOUNT_SUFFIXES = (".pth", ".pt")
_FIRST_VGG_LAYER_INDICES = {"1": 0, "2": 23, "3": 33}  # by MPCount's encoder stage
_KEY_PREFIXES = {  # from MPCount's state dict to `PaperNetwork`'s
    "dec3.": "decode16.",
    "dec2.": "decode8.",
    "dec1.": "decode4.",
    "den_dec.0.": "fuse.",
    "den_head.0.conv.": "head.",
    "cls_head.0.": "gate.0.",
    "cls_head.2.conv.": "gate.2.",
}


def load_any_checkpoint(path: Path) -> Checkpoint:
    """Load `path` as an MPCount checkpoint if its suffix is .pth or .pt, and otherwise as an l2hcount checkpoint."""
    return load_mpcount_checkpoint(path) if path.suffix.lower() in _MPCOUNT_SUFFIXES else load_checkpoint(path)


def load_mpcount_checkpoint(path: Path) -> Checkpoint:
    """Load MPCount's weights strictly into a `PaperNetwork`. Only tensors are unpickled, so no code can execute."""
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
        raise UserError(
            f"{path} is corrupt, or contains objects other than tensors", "download MPCount's checkpoint again"
        ) from None
    if not isinstance(weights, dict) or "mem" not in weights:
        raise UserError(f"{path} is not an MPCount checkpoint", "use the authors' release, or one that train.fit wrote")
    if any(key.startswith("upsample") for key in weights):
        raise UserError(
            f"{path} is MPCount's deterministic version, whose learned upsampling is not supported",
            "use the weights that its README lists under 'Original Paper'",
        )
    network = build_network(NetworkConfig(preset="paper", memories=("ldcm",)))
    try:
        network.load_state_dict({_convert_key(key): value for key, value in weights.items()})
    except RuntimeError as error:
        raise UserError(
            f"{path} does not match MPCount's architecture ({summarise_state_dict_error(error)})",
            "use the authors' release",
        ) from None
    return Checkpoint(network.eval(), provenance=Provenance(training=f"MPCount's released weights ({path.name})"))


def _convert_key(key: str) -> str:
    """Convert a `key` of MPCount's state dict to the corresponding key of `PaperNetwork`."""
    if match := re.fullmatch(r"enc([123])\.(\d+)\.(.+)", key):
        stage, layer_index, tensor_name = match.groups()
        return f"encoder.features_{_FIRST_VGG_LAYER_INDICES[stage] + int(layer_index)}.{tensor_name}"
    for mpcount_prefix, prefix in _KEY_PREFIXES.items():
        if key.startswith(mpcount_prefix):
            return (prefix + key.removeprefix(mpcount_prefix)).replace(".conv.", ".0.").replace(".bn.", ".1.")
    return "memory" if key == "mem" else key

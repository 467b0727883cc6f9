"""The checkpoint format: a safetensors file whose metadata has the format version, configuration and provenance."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from runtime.backends.model_file import VERSION_KEY, Provenance, resolve_checkpoint_path
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.schema import validate_settings
from train.model import Network, NetworkConfig, build_network

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    """A network with its training metadata."""

    network: Network
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved recipe and the step. Only the key `network`, which saving adds, is needed to load the weights."""
    provenance: Provenance = field(default_factory=Provenance)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    config = checkpoint.config | {"network": checkpoint.network.config.model_dump(mode="json")}
    metadata = {
        VERSION_KEY: str(FORMAT_VERSION),
        "config": json.dumps(config),
        "provenance": checkpoint.provenance.model_dump_json(),
    }
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.network.state_dict().items()}
    write_atomically(path, safetensors.torch.save(weights, metadata))


def load_checkpoint(path: Path | str | None = None) -> Checkpoint:
    """Load a checkpoint strictly, in evaluation mode. `path` is a file or a shipped name, and defaults to `edge`."""
    path = resolve_checkpoint_path(path)
    if not path.is_file():
        raise UserError(f"there is no checkpoint file at {path}", "train.fit writes one as DIR/model.safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        weights = safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        raise UserError(
            f"{path} is corrupt or not a safetensors file", "use a checkpoint that train.fit wrote"
        ) from None
    if VERSION_KEY not in metadata:
        raise UserError(f"{path} is not an l2hcount checkpoint", "use one that train.fit wrote")
    if metadata[VERSION_KEY] != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has checkpoint format {metadata[VERSION_KEY]} and this release reads {FORMAT_VERSION}",
            "upgrade l2hcount",
        )
    config = json.loads(metadata["config"])
    network = build_network(validate_settings(NetworkConfig, config["network"], path))
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"the weights in {path} do not match its network config ({summarise_state_dict_error(error)})",
            "save it again",
        ) from None
    return Checkpoint(network.eval(), config, Provenance.model_validate_json(metadata["provenance"]))


def summarise_state_dict_error(error: RuntimeError) -> str:
    """Return the first mismatch in an `error` from `load_state_dict`, truncated to 200 characters."""
    return str(error).splitlines()[1].strip()[:200]

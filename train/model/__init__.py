"""The counting network in three presets. Each consists of an encoder, a decoder, DDMEM and a density head."""

from pathlib import Path

from train.model.config import NetworkConfig
from train.model.edge import EdgeNetwork
from train.model.large import LargeNetwork
from train.model.network import Network
from train.model.paper import PaperNetwork

__all__ = ["EdgeNetwork", "LargeNetwork", "Network", "NetworkConfig", "PaperNetwork", "build_network"]

_NETWORK_CLASSES: dict[str, type[EdgeNetwork | LargeNetwork | PaperNetwork]] = {
    "edge": EdgeNetwork,
    "large": LargeNetwork,
    "paper": PaperNetwork,
}


def build_network(config: NetworkConfig, pretrained: bool | Path = False) -> Network:
    """Build the network for `config`. `pretrained` is True for timm's ImageNet encoder weights, or a weights file."""
    return _NETWORK_CLASSES[config.preset](config, pretrained)

"""The interface between the trainer and a training method."""

from torch import Tensor, nn

from train.data.batches import Batch
from train.model import Network


class Objective(nn.Module):
    """The base class of training objectives, which wrap the network that is being trained.

    `forward` may be captured in a CUDA graph, so it must use static shapes and must not copy values to the host.
    Operations that need either belong in `prepare_batch`.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def prepare_batch(self, batch: Batch) -> Batch:
        """Return the input of `forward`. This method runs without gradients, while `batch` is still on the CPU."""
        return batch

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the loss terms, keyed by their `LossWeights` field, and the predicted people per cell."""
        raise NotImplementedError

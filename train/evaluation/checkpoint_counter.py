"""Counting with a torch checkpoint, using the runtime's selection of the inference resolution."""

from collections.abc import Callable
from pathlib import Path

import torch

from runtime.common.types import Density, Frame, Size
from runtime.counting.counter import open_probe_counter
from runtime.counting.incremental import NetworkHandle
from runtime.counting.predictor import Predictor, Result
from runtime.counting.size_selector import InputSizeSelector
from train.device import select_device
from train.model import Network
from train.model.mpcount_checkpoint import load_any_checkpoint


class CheckpointCounter:
    """An implementation, for a torch `network`, of the part of the `runtime.Counter` interface that evaluation uses."""

    def __init__(
        self, network: Network, max_side: int | None = None, size_wh: Size | None = None, allow_upscale: bool = False
    ) -> None:
        self.network = network
        self.max_side: int = max_side or network.max_side
        self.description = f"PyTorch on {network.mean.device} in FP32"
        self._size_wh = size_wh
        self._allow_upscale = allow_upscale
        self._probe = open_probe_counter(network.config.preset, self.max_side, wait_for_engine=False, on_cpu=True)
        self._predictor = Predictor(
            NetworkHandle(self._submit_frame, network.stride), self._probe.predictor if self._probe else None
        )

    @classmethod
    def from_file(cls, path: Path, max_side: int | None, size_wh: Size | None) -> "CheckpointCounter":
        checkpoint = load_any_checkpoint(path)
        return cls(checkpoint.network.to(select_device()), max_side, size_wh, checkpoint.provenance.any_scale)

    def count(self, frame: Frame) -> Result:
        size_selector = InputSizeSelector(self.max_side, self._size_wh, self._allow_upscale)
        return self._predictor.submit_frame(frame, size_selector).result()

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def _submit_frame(self, resized_frame: Frame) -> Callable[[], Density]:
        # By default, cuDNN would autotune for each new frame size and round to TF32.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            return self.network.predict(resized_frame).cpu().numpy

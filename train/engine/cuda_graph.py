"""Capture of the forward and backward pass in a CUDA graph, which removes a small network's kernel launch overhead."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from train.data.batches import Batch

_WARM_UP_ITERATIONS = 3


class CudaGraphStep:
    """A wrapper that captures `compute_gradients` on the first call, and replays it for batches of the same shape.

    `compute_gradients` must set the gradients of `module` to None before it computes them. The gradient tensors from
    the capture stay attached to the parameters and each replay overwrites them, so no other code may reset them. The
    optimiser step runs outside the graph.
    """

    def __init__(self, compute_gradients: Callable[[Batch], dict[str, Tensor]], module: nn.Module) -> None:
        self._compute_gradients = compute_gradients
        self._module = module
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: Batch = {}
        self._static_outputs: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        if self._graph is None:
            self._static_inputs = {key: tensor.clone() for key, tensor in batch.items()}
            self._run_warm_up()
            self._graph = torch.cuda.CUDAGraph()
            # The data loader's thread pins memory during the capture, which the default mode treats as an error.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._static_outputs = self._compute_gradients(self._static_inputs)
        for key, tensor in batch.items():
            self._static_inputs[key].copy_(tensor)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._static_outputs.items()}

    def _run_warm_up(self) -> None:
        """Run cuDNN's autotuning on a side stream, as capture requires, and then restore the batch-norm statistics."""
        saved_buffers = [buffer.clone() for buffer in self._module.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_ITERATIONS):
                self._compute_gradients(self._static_inputs)
        torch.cuda.current_stream().wait_stream(stream)
        for buffer, saved_buffer in zip(self._module.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)
        self._module.zero_grad()
        torch.cuda.empty_cache()  # the graph has a private memory pool, so it cannot reuse the warm-up's allocations

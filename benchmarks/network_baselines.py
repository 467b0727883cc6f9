"""The measurements of `benchmarks.networks` that need torch: the CPU comparison, and PyTorch on a GPU."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnxruntime
import torch

from benchmarks.network_export import load_paper_network
from benchmarks.network_files import PAPER_GRAPHS
from export.fold import UnfoldedNetwork
from runtime import Counter
from runtime.backends.model_file import INPUT_NAME
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.benchmark.table import TableRow
from runtime.benchmark.timing import measure_median_ms
from runtime.common.errors import UserError
from runtime.common.types import Frame
from train.checkpoint import load_checkpoint
from train.model.lora import merge_adapters
from train.model.paper import upsample_bilinear


def time_pytorch(checkpoint: Path | None, frame: Frame, device: str, seconds: float) -> TableRow:
    """Time the unfolded `paper` network with PyTorch's default settings. The input is already on `device`."""
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} cannot use a GPU", "check nvidia-smi, or install a CUDA build")
    module = UnfoldedNetwork(load_paper_network(checkpoint)).to(device)
    pixels = torch.from_numpy(frame[: len(frame) // 16 * 16]).permute(2, 0, 1)[None].float().contiguous().to(device)
    with torch.inference_mode():
        latency_ms = measure_median_ms(lambda: float(upsample_bilinear(module(pixels), 4).sum()), seconds)
    return {"graph": "paper literal, PyTorch FP32", "ms": latency_ms}


def time_cpu_graphs(
    models: dict[str, Path], checkpoint: Path | None, frame: Frame, seconds: float
) -> Iterator[TableRow]:
    """Yield the CPU latency of the `paper` and `edge` graphs on `frame`. The first row is the PyTorch baseline."""
    yield time_pytorch(checkpoint, frame, "cpu", seconds)
    for name in PAPER_GRAPHS:
        with OnnxRuntimeBackend(models[name]) as backend:
            yield {
                "graph": f"{name}, ONNX Runtime FP32",
                "ms": measure_median_ms(lambda: backend.predict_density(frame), seconds),
            }
    default_session = onnxruntime.InferenceSession(models["edge literal"])
    yield {
        "graph": "edge literal, plain ONNX Runtime FP32",
        "ms": measure_median_ms(lambda: default_session.run(None, {INPUT_NAME: frame}), seconds),
    }
    for precision in ("fp32", "int8"):
        with Counter(precision=precision, size_wh=(frame.shape[1], frame.shape[0]), on_cpu=True) as counter:
            yield {
                "graph": f"edge, Counter {precision.upper()}",
                "ms": measure_median_ms(lambda: counter.count(frame), seconds),
            }


def time_large_model(frame: Frame, seconds: float) -> Iterator[TableRow]:
    """Yield the CPU latency of `large` on `frame`, without its probe model. The first row is the PyTorch baseline."""
    network = load_checkpoint("large").network
    merge_adapters(network)
    yield {"graph": "large, PyTorch FP32", "ms": measure_median_ms(lambda: network.predict(frame), seconds)}
    for precision in ("fp32", "auto"):
        with Counter("large", precision, on_cpu=True) as counter:
            submit_frame = partial(counter.predictor.submit_resized, frame)
            yield {"graph": f"large alone, {precision}", "ms": measure_median_ms(submit_frame, seconds)}

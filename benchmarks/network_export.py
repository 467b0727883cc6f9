"""Export the model files that `benchmarks.networks` times. This module needs torch, but no GPU."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks.network_files import get_model_paths
from calib.calibration import calibrate_min_max, select_calibration
from calib.model_file import write_model
from calib.stress_frames import CALIBRATION_FRAME_INDICES, generate_stress_frames
from export.to_onnx import export_model
from runtime.backends.model_file import ModelFile
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from train.model import Network, NetworkConfig, build_network

RANDOM_CALIBRATION_WH = (192, 128)


def load_paper_network(checkpoint: Path | None) -> Network:
    """Load `checkpoint`, or build the `paper` network with seeded random weights if it is None.

    A random convolution weight takes one of two values, so the model files compress well. The magnitude is He
    initialisation's, which keeps the activations in FP16's range.
    """
    if checkpoint:
        return load_checkpoint(checkpoint).network
    torch.manual_seed(0)
    network = build_network(NetworkConfig.model_validate({"preset": "paper"})).eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            magnitude = (2 / layer.weight[0].numel()) ** 0.5
            layer.weight.copy_(torch.where(layer.weight > 0, magnitude, -magnitude))
    return network


def export_missing_models(directory: Path, paper_checkpoint: Path | None) -> None:
    """Write each model file that `directory` lacks. The folded `paper` model includes its INT8 ranges."""
    paths = get_model_paths(directory, paper_checkpoint)
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint = paper_checkpoint or Path(temporary_directory, "random.safetensors")
        if paper_checkpoint is None:
            save_checkpoint(checkpoint, Checkpoint(load_paper_network(None)))
        for name, source in (("paper literal", checkpoint), ("edge literal", None)):
            if not paths[name].exists():
                export_model(source, paths[name], literal=True)
        if not paths["paper folded"].exists():
            export_model(checkpoint, uncalibrated_path := Path(temporary_directory, "folded.onnx"))
            _write_calibrated_model(ModelFile.load(uncalibrated_path), paths["paper folded"], paper_checkpoint is None)


def _write_calibrated_model(model: ModelFile, path: Path, has_random_weights: bool) -> None:
    """Write `model` with INT8 ranges. Random weights use min-max ranges, because their drift is meaningless."""
    if has_random_weights:
        frames_by_kind = generate_stress_frames(
            CALIBRATION_FRAME_INDICES, frames_per_kind=1, size_wh=RANDOM_CALIBRATION_WH
        )
        frames = frames_by_kind["dense"]
        calibration = calibrate_min_max(model, frames, "one stress frame from the demo clip")
    else:
        calibration = select_calibration(model, [], "")
    write_model(path, model.path.read_bytes(), model.info.model_copy(update={"calibration": calibration}))

import pytest
import torch

from runtime.common.errors import UserError
from tests.train.support import TINY_OVERRIDES
from train.average import average_checkpoints
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from train.fit import fit_model
from train.model import build_network


def test_average_has_mean_weights_and_combined_provenance(dot_checkpoint, dot_dataset, tmp_path):
    tuned = fit_model("edge", dot_dataset, tmp_path / "run", [*TINY_OVERRIDES, f"init={dot_checkpoint}"])
    average_checkpoints([dot_checkpoint, tuned], tmp_path / "mean.safetensors")
    first, second, mean = (load_checkpoint(path) for path in (dot_checkpoint, tuned, tmp_path / "mean.safetensors"))
    assert not torch.equal(first.network.memory, second.network.memory)
    assert torch.allclose(mean.network.memory, (first.network.memory + second.network.memory) / 2)
    assert second.provenance.training in mean.provenance.training
    assert mean.provenance.scores == {}


def test_invalid_inputs_and_existing_output_are_rejected(dot_checkpoint, tmp_path):
    unrelated, output = tmp_path / "unrelated.safetensors", tmp_path / "mean.safetensors"
    torch.manual_seed(99)
    save_checkpoint(unrelated, Checkpoint(build_network(load_checkpoint(dot_checkpoint).network.config)))
    for paths, output_path, expected_message in (
        ([dot_checkpoint], output, "two checkpoints"),
        ([dot_checkpoint, unrelated], output, "same checkpoint"),
        ([dot_checkpoint, "edge"], output, "same checkpoint"),
        ([dot_checkpoint, dot_checkpoint], unrelated, "already exists"),
    ):
        with pytest.raises(UserError, match=expected_message):
            average_checkpoints(paths, output_path)
    assert not output.exists()

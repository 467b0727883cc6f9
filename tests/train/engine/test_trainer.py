import gc
import weakref

import pytest

from runtime.backends.model_file import Provenance
from tests.train.support import create_trainer, load_tiny_recipe
from train import progress
from train.checkpoint import Checkpoint, load_checkpoint
from train.device import is_capability_supported
from train.engine.run_directory import RunDirectory
from train.model import build_network
from train.recipe import add_step_overrides, load_recipe


def test_trainer_is_freed_without_garbage_collection():
    # Creating the first optimiser imports modules that retain their callers' stack frames.
    create_trainer(load_tiny_recipe("edge"))
    gc.disable()
    try:
        trainer = create_trainer(load_tiny_recipe("edge"))
        references = [weakref.ref(component) for component in (trainer, trainer.objective, trainer.optimiser)]
        del trainer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_paper_stages_have_separate_learning_rates():
    recipe = load_tiny_recipe("paper", "optimiser.rate=1e-3", "high_density.rate=2e-5", "optimiser.schedule=cosine")
    trainers = [create_trainer(stage) for stage in (recipe.to_first_stage(), recipe)]
    assert [trainer.optimiser.param_groups[0]["initial_lr"] for trainer in trainers] == [1e-3, 2e-5]


@pytest.mark.parametrize(("step_option", "expected_step_counts"), [(None, [9, 7]), (2, [2, 2])])
def test_high_density_steps_apply_unless_steps_option_is_given(step_option, expected_step_counts):
    overrides = add_step_overrides(["epochs=3", "data.batch=4", "high_density.steps=7"], step_option)
    recipe = load_recipe("paper", overrides)
    assert [stage.get_step_count(image_count=10) for stage in (recipe.to_first_stage(), recipe)] == expected_step_counts


def test_best_checkpoint_persists_across_restarts(tmp_path):
    recipe = load_tiny_recipe("paper")
    network = build_network(recipe.network)
    for mae in (5, 3, 4):
        checkpoint = Checkpoint(network, {}, Provenance(scores={"B": {"mae": mae}}))
        RunDirectory(tmp_path, recipe).save_if_best(checkpoint)
    RunDirectory(tmp_path, recipe).finish_run(checkpoint)
    assert load_checkpoint(tmp_path / "model.safetensors").provenance.scores == {"B": {"mae": 3}}
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), False), ((8, 9), True), ((9, 0), False), ((12, 1), True)]
)
def test_compute_capability_is_checked_against_torch_architectures(capability, expected):
    assert is_capability_supported(capability, ["sm_75", "sm_86", "sm_100", "compute_120"]) == expected


def test_progress_is_written_as_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    assert list(progress.track_progress(range(3), "Adapting", "step")) == [0, 1, 2]
    stderr = capsys.readouterr().err
    assert "\r" not in stderr and any(line.startswith("Adapting: 2 of 3") for line in stderr.splitlines())

import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runtime.common.errors import UserError
from tests.train.support import (
    TINY_OVERRIDES,
    TINY_RUN_OVERRIDES,
    have_equal_weights,
    load_first_batch,
    load_tiny_recipe,
    write_dataset,
    write_sample,
)
from train.checkpoint import load_checkpoint, save_checkpoint
from train.data.batches import to_rgb
from train.engine.run_directory import RunDirectory
from train.engine.trainer import Trainer
from train.evaluation.evaluator import evaluate_model
from train.fit import fit_model
from train.objectives.factory import build_objective
from train.recipe import load_recipe

FREQUENT_SAVE_OVERRIDES = [*TINY_OVERRIDES, "steps=14", "run.save_every_s=0"]


def interrupt_at_step(monkeypatch, method, step):
    """Make the stage that uses `method` raise KeyboardInterrupt after `step` completed steps."""
    train_step = Trainer.train_step

    def train_or_interrupt(trainer, batch):
        if (trainer.recipe.method, trainer.completed_steps) == (method, step):
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", train_or_interrupt)


def run_fit_with_two_processes(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *rendezvous, "-m", "train.fit", *arguments], check=True)


def compute_l1_distance(first_weights, second_weights):
    return sum((first_weights[key] - second_weights[key]).abs().sum() for key in first_weights)


def test_short_run_outperforms_mean_baseline_on_held_out_images(dot_checkpoint, tmp_path):
    counts = np.array([0, 1, 3, 6, 9, 12, 14])
    metrics = evaluate_model(write_dataset(tmp_path, counts, seed=5), dot_checkpoint).metrics
    assert metrics.mae < np.abs(counts - counts.mean()).mean() / 2


def test_run_directory_contains_recipe_checkpoint_and_tensorboard_logs(dot_checkpoint):
    directory = dot_checkpoint.parent
    assert {path.name for path in directory.iterdir()} == {"model.safetensors", "recipe.yaml", "tensorboard"}
    checkpoint = load_checkpoint(dot_checkpoint)
    assert load_recipe(directory / "recipe.yaml").model_dump(mode="json") == checkpoint.config["recipe"]
    assert "120 steps" in checkpoint.provenance.training and "dots (9 images)" in checkpoint.provenance.training
    assert list(checkpoint.provenance.scores) == ["dots val, long side at most 2048 px"]
    tags = EventAccumulator(str(directory / "tensorboard")).Reload().Tags()
    assert {"train/loss", "val_mae/dots"} <= set(tags["scalars"]) and tags["images"] == ["dots/0"]


def test_validation_metrics_match_evaluation(dot_checkpoint, dot_dataset):
    (validation_metrics,) = load_checkpoint(dot_checkpoint).provenance.scores.values()
    evaluation_metrics = evaluate_model(dot_dataset, dot_checkpoint, split="val").metrics
    assert evaluation_metrics.bias == pytest.approx(validation_metrics["bias"], abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_seed_determines_weights(dot_dataset, tmp_path, precision):
    overrides = [*TINY_OVERRIDES, f"run.precision={precision}"]
    first, same_seed, other_seed = (
        fit_model("edge", dot_dataset, tmp_path / str(index), [*overrides, f"seed={seed}"])
        for index, seed in enumerate((1, 1, 2))
    )
    assert have_equal_weights(first, same_seed) and not have_equal_weights(first, other_seed)


@pytest.mark.parametrize(("config", "method"), [("edge", "count"), ("paper", "mpcount"), ("paper", "l2hcount")])
def test_resumed_run_matches_uninterrupted_run(dot_dataset, tmp_path, monkeypatch, caplog, config, method):
    overrides = [*FREQUENT_SAVE_OVERRIDES, "keep=last"]  # with keep=best, both runs could keep their initial weights
    expected = fit_model(config, dot_dataset, tmp_path / "uninterrupted", overrides)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, method, 12)
        fit_model(config, dot_dataset, tmp_path / "interrupted", overrides)
    caplog.set_level("INFO", "train")
    assert have_equal_weights(
        expected, fit_model(config, dot_dataset, tmp_path / "interrupted", overrides, resume=True)
    )
    assert "resuming at step 10" in caplog.text


def test_run_resumes_after_sigkill(dot_dataset, tmp_path):
    overrides, directory = [*FREQUENT_SAVE_OVERRIDES, "steps=40"], tmp_path / "killed"
    command = [sys.executable, "-m", "train.fit", "--data", dot_dataset, "-o", directory, *overrides]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (directory / "state.pt").exists():
            time.sleep(0.005)
        process.kill()
    assert list(directory.glob("*.safetensors"))
    resumed = fit_model("edge", dot_dataset, directory, overrides, resume=True)
    assert have_equal_weights(resumed, fit_model("edge", dot_dataset, tmp_path / "uninterrupted", overrides))


def test_existing_run_requires_resume_with_same_recipe_data_and_version(dot_dataset, tmp_path, monkeypatch):
    data, output = shutil.copytree(dot_dataset, tmp_path / "dots"), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, "count", 10)
        fit_model("edge", data, output, FREQUENT_SAVE_OVERRIDES)
    with pytest.raises(UserError, match="add --resume"):
        fit_model("edge", data, output, FREQUENT_SAVE_OVERRIDES)
    with pytest.raises(UserError, match="started with seed=0, not 3"):
        fit_model("edge", data, output, [*FREQUENT_SAVE_OVERRIDES, "seed=3"], resume=True)
    write_sample(data / "more.png", [])
    with pytest.raises(UserError, match="other images"):
        fit_model("edge", data, output, FREQUENT_SAVE_OVERRIDES, resume=True)
    torch.save({"version": 2}, output / "state.pt")
    with pytest.raises(UserError, match="upgrade l2hcount"):
        fit_model("edge", data, output, FREQUENT_SAVE_OVERRIDES, resume=True)


def test_finished_run_is_not_rewritten(paper_run_directory, dot_dataset):
    modification_time_ns = (paper_run_directory / "model.safetensors").stat().st_mtime_ns
    path = fit_model("paper", dot_dataset, paper_run_directory, [*TINY_OVERRIDES, "run.cache_gb=1"], resume=True)
    assert path.stat().st_mtime_ns == modification_time_ns
    with pytest.raises(UserError, match="steps=2, not 3"):
        RunDirectory(paper_run_directory, load_tiny_recipe("paper", "steps=3")).is_finished(resume=True)


def test_distributed_training_matches_single_process(dot_checkpoint, dot_dataset, tmp_path):
    """With fixed batch-norm statistics, the mean gradient of two half batches equals that of the whole batch."""
    overrides = [*TINY_RUN_OVERRIDES, f"init={dot_checkpoint}", "fixed_batch_norm=true", "steps=3"]
    run_fit_with_two_processes("--data", dot_dataset, "-o", tmp_path / "two", *overrides)
    initial, distributed = load_file(dot_checkpoint), load_file(tmp_path / "two" / "model.safetensors")
    single = load_file(fit_model("edge", dot_dataset, tmp_path / "one", overrides))
    assert compute_l1_distance(single, distributed) < compute_l1_distance(single, initial) / 100


def test_distributed_training_runs_both_paper_stages(dot_dataset, tmp_path):
    run_fit_with_two_processes("--config", "paper", "--data", dot_dataset, "-o", tmp_path, *TINY_OVERRIDES)
    assert "Low-density branch" in load_checkpoint(tmp_path / "model.safetensors").provenance.training


@pytest.mark.parametrize(
    ("bias", "expected_message"), [(float("nan"), "step 1: the network's output is not finite"), (-90, "all zero")]
)
def test_collapsed_run_raises_error_with_cause(dot_checkpoint, dot_dataset, tmp_path, bias, expected_message):
    checkpoint, path = load_checkpoint(dot_checkpoint), tmp_path / "collapsed.safetensors"
    torch.nn.init.constant_(checkpoint.network.head.bias, bias)
    save_checkpoint(path, checkpoint)
    with pytest.raises(UserError, match=expected_message):
        fit_model("edge", dot_dataset, tmp_path / "run", [*TINY_RUN_OVERRIDES, f"init={path}", "steps=40"])
    assert not (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize("config", ["edge", "paper"])
@pytest.mark.parametrize("counts", [(0, 0), (0, 1, 2, 3)])
def test_sparse_or_empty_dataset_produces_finite_weights(tmp_path, config, counts):
    weights = load_file(fit_model(config, write_dataset(tmp_path / "set", counts), tmp_path / "run", TINY_OVERRIDES))
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize(
    ("fixed_batch_norm", "frozen_patterns"), [("false", ("encoder.",)), ("true", ("encoder.", "running_"))]
)
def test_frozen_weights_and_fixed_statistics_are_unchanged(
    dot_checkpoint, dot_dataset, tmp_path, fixed_batch_norm, frozen_patterns
):
    overrides = [f"init={dot_checkpoint}", "freeze=[encoder]", f"fixed_batch_norm={fixed_batch_norm}"]
    before = load_file(dot_checkpoint)
    after = load_file(fit_model("edge", dot_dataset, tmp_path, [*TINY_RUN_OVERRIDES, *overrides]))
    float_keys = [key for key in before if before[key].is_floating_point()]
    expected_keys = [key for key in float_keys if any(pattern in key for pattern in frozen_patterns)]
    assert [key for key in float_keys if before[key].equal(after[key])] == expected_keys


@torch.no_grad()
def test_paper_teacher_is_blended_into_edge_target(paper_run_directory, dot_dataset):
    teacher_path = paper_run_directory / "model.safetensors"
    recipe = load_tiny_recipe("edge", f"teacher={teacher_path}", "distil=0.25", "hdsm.share=0.5", "data.batch=8")
    objective, _ = build_objective(recipe)
    batch = load_first_batch(dot_dataset, recipe)
    objective.teacher.head.weight.abs_()
    objective.teacher.memory.abs_()
    objective.teacher.gate[2].weight.abs_()
    teacher_counts = objective.teacher(to_rgb(batch["clean"])).sum((1, 2, 3))
    true_counts = batch["target"].sum((1, 2, 3))
    expected = torch.where(batch["is_simulated"], true_counts, 0.75 * true_counts + 0.25 * teacher_counts)
    assert teacher_counts.min() > 0 and 0 < batch["is_simulated"].sum() < 8
    actual = objective.prepare_batch(batch)["target"].sum((1, 2, 3))
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_second_stage_ldcm_equals_first_stage_memory(paper_run_directory):
    (first_stage_memory,) = load_file(paper_run_directory / "mpcount" / "model.safetensors")["memory"]
    ldcm, hdcm = load_file(paper_run_directory / "model.safetensors")["memory"]
    assert ldcm.equal(first_stage_memory) and not hdcm.equal(first_stage_memory)


def test_keep_best_retains_initial_weights_if_validation_worsens(dot_checkpoint, dot_dataset, tmp_path, caplog):
    harmful_overrides = ["loss={poisson: 0, count: 0, phantom: 1}", "data.zoom=[8, 8]", "optimiser.rate=0.05"]
    overrides = [*TINY_OVERRIDES, *harmful_overrides, f"init={dot_checkpoint}", "steps=6", "keep=best"]
    with caplog.at_level("INFO"):
        path = fit_model("edge", dot_dataset, tmp_path, overrides)
    assert have_equal_weights(path, dot_checkpoint) and "the initial weights are kept" in caplog.text


def test_encoder_weights_load_from_local_file(tmp_path):
    path, weights = tmp_path / "encoder.pth", timm.create_model("test_resnet").state_dict()
    torch.save(weights, path)
    recipe = load_tiny_recipe("edge", f"pretrained={path}")
    objective, _ = build_objective(recipe)
    assert all(tensor.equal(weights[key]) for key, tensor in objective.network.encoder.state_dict().items())
    path.write_text("not weights")
    with pytest.raises(UserError, match="pretrained=FILE"):
        build_objective(recipe)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("freeze=[encode]", "has no encode; use one of .*encoder"),
        ("init=edge", "has network.encoder=resnet18, but the recipe needs test_resnet"),
        ("init=nowhere.safetensors", "no checkpoint file"),
        ("network.encoder=nothing", "no encoder named"),
    ],
)
def test_invalid_override_is_rejected_before_output_is_created(dot_dataset, tmp_path, override, expected_message):
    with pytest.raises(UserError, match=expected_message):
        fit_model("edge", dot_dataset, tmp_path / "run", [*TINY_OVERRIDES, override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe_key", ["init", "teacher"])
def test_trained_weights_inherit_licence(dot_checkpoint, dot_dataset, tmp_path, recipe_key):
    source, source_path = load_checkpoint(dot_checkpoint), tmp_path / "source.safetensors"
    source.provenance.licence = "Non-commercial use only"
    save_checkpoint(source_path, source)
    path = fit_model("edge", dot_dataset, tmp_path / "run", [*TINY_OVERRIDES, f"{recipe_key}={source_path}"])
    assert load_checkpoint(path).provenance.licence == "Non-commercial use only"

import statistics

import pytest

from export.to_onnx import export_model
from runtime.backends.model_file import ModelFile
from runtime.common.errors import UserError
from tests.train.support import TINY_OVERRIDES, write_dataset
from train.checkpoint import load_checkpoint
from train.engine.experiments import ExperimentRunner, load_table, resolve_row_recipe
from train.engine.trainer import Trainer
from train.evaluation.evaluator import evaluate_model
from train.recipe import RECIPE_DIRECTORY
from train.tables import run_table

TABLE_NAMES = sorted(path.stem for path in (RECIPE_DIRECTORY / "tables").glob("*.yaml"))
FAST_OVERRIDES = [*TINY_OVERRIDES, "steps=1", "run.validations=0"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for name in ("A", "B", "RGBT-CC"):
        write_dataset(root / name / "train")
        write_dataset(root / name / "test", (4, 9))
    return root


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_every_row_has_distinct_recipe_and_trains(data_directory, output_directory, name):
    table = load_table(name).model_copy(update={"resize": "native"})
    recipes = {(resolve_row_recipe(table, row, (), 0).model_dump_json(), row.teacher) for row in table.rows.values()}
    assert len(recipes) == len(table.rows)
    runner = ExperimentRunner(table, data_directory, output_directory, FAST_OVERRIDES)
    assert all(runner.run_row(row, 0)["A"].images >= 2 for row in table.rows.values())


@pytest.mark.parametrize("name", [name for name in TABLE_NAMES if name != "edge_b"])
def test_paper_tables_support_small_variant(name):
    full, small = load_table(name), load_table(name, "paper_small")
    recipes = [
        (resolve_row_recipe(full, row, (), 0), resolve_row_recipe(small, row, (), 0)) for row in full.rows.values()
    ]
    for recipe, variant in recipes:
        assert variant.network.encoder == "resnet18"
        assert (variant.data.sets, variant.hdsm, variant.hfem) == (recipe.data.sets, recipe.hdsm, recipe.hfem)
    assert len({variant.model_dump_json() for _, variant in recipes}) == len(recipes)


def test_literal_row_has_paper_values_and_shares_first_stage():
    table = load_table("1")
    literal = resolve_row_recipe(table, table.rows["L2HCount, literal"], (), 0)
    assert (literal.learning_rate, literal.hdsm.share, literal.hfem.truth, literal.loss.enh) == (1e-4, 1, "scaled", 0.5)
    assert literal.to_first_stage() == resolve_row_recipe(table, table.rows["MPCount"], (), 0)


def test_literal_row_never_keeps_initial_weights(data_directory, tmp_path):
    table, overrides = load_table("1"), [*TINY_OVERRIDES, "steps=1", "optimiser.rate=1e-30", "fixed_batch_norm=true"]
    runner = ExperimentRunner(table, data_directory, tmp_path, overrides)
    recipes = [resolve_row_recipe(table, table.rows[name], overrides, 0) for name in ("L2HCount", "L2HCount, literal")]
    assert [load_checkpoint(runner.train_checkpoint(recipe)).config["step"] for recipe in recipes] == [0, 1]


def test_cached_metrics_are_keyed_by_image_limit(data_directory, output_directory):
    table = load_table("claims")
    runners = (
        ExperimentRunner(table.model_copy(update={"images": limit}), data_directory, output_directory, FAST_OVERRIDES)
        for limit in (1, None)
    )
    assert [runner.run_row(table.rows["L2HCount"], 0)["A"].images for runner in runners] == [1, 2]


@pytest.mark.parametrize(
    ("name", "row"), [("6", "LDCM"), ("6", "HDCM"), ("7", "Addition"), ("7", "Adaptive selection")]
)
def test_architecture_ablation_exports_to_onnx(data_directory, output_directory, tmp_path, name, row):
    table = load_table(name)
    checkpoint = ExperimentRunner(table, data_directory, output_directory, FAST_OVERRIDES).train_checkpoint(
        resolve_row_recipe(table, table.rows[row], FAST_OVERRIDES, 0)
    )
    export_model(checkpoint, tmp_path / "model.onnx")
    assert ModelFile.load(tmp_path / "model.onnx").info.folded


def test_table_reuses_first_stage_and_finished_runs(data_directory, tmp_path, monkeypatch):
    text = run_table("1", data_directory, tmp_path, [0, 1], FAST_OVERRIDES)
    first_stages = list(tmp_path.glob("mpcount-*/model.safetensors"))
    assert (len(first_stages), len(list(tmp_path.glob("l2hcount-*")))) == (2, 4)
    errors = [evaluate_model(data_directory / "A", model, resize="mpcount").metrics.mae for model in first_stages]
    (line,) = (line for line in text.splitlines() if line.startswith("| MPCount | A test"))
    assert f"| {statistics.mean(errors):.1f} ± {statistics.stdev(errors):.1f} |" in line
    assert line.endswith("| 99.6 | 182.9 |") and "| L2HCount | QNRF test | no data |" in text
    monkeypatch.delattr(Trainer, "train_step")
    assert run_table("1", data_directory, tmp_path, [0, 1], FAST_OVERRIDES) == text


def test_table_rejects_missing_training_dataset(data_directory, tmp_path):
    with pytest.raises(UserError, match="no data set B"):
        run_table("1", data_directory / "A", tmp_path, [0], FAST_OVERRIDES)

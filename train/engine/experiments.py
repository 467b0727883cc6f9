"""Training and evaluation of the rows of an experiment table.

Each run directory is named by a hash of its resolved recipe, so rows, tables and restarts reuse identical runs.
"""

import hashlib
import json
import logging
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.schema import StrictSettings, read_yaml, validate_settings
from train.data.datasets import LabelledDataset, find_datasets, select_dataset
from train.engine.loop import train_recipe
from train.evaluation.evaluator import evaluate_model
from train.evaluation.metrics import CountMetrics
from train.evaluation.scoring import RESIZE_DESCRIPTIONS
from train.recipe import RECIPE_DIRECTORY, Recipe, find_config, load_recipe

log = logging.getLogger(__name__)


class ExperimentRowConfig(StrictSettings):
    """One row of an experiment table, which is trained once for each seed."""

    recipe: str | None = None  # overrides the table's recipe
    overrides: tuple[str, ...] = ()
    teacher: str | None = None  # a recipe that is trained first and used as the teacher
    published: dict[str, tuple[float, float]] = Field(default_factory=dict)  # the paper's MAE and RMSE, by dataset


class ExperimentTableConfig(StrictSettings):
    """The schema of a file in configs/tables."""

    title: str
    recipe: str
    variant: str | None = None  # a recipe whose differences from the common base apply to every row
    splits: dict[str, Literal["train", "val", "test", "all"]] = Field(min_length=1)  # the split to score, by dataset
    images: PositiveInt | None = None  # the maximum number of evenly spaced images to score per split
    resize: Literal["auto", "native", "mpcount"] = "mpcount"
    rows: dict[str, ExperimentRowConfig]


def load_table(file_or_name: str, variant: str | None = None) -> ExperimentTableConfig:
    """Load a YAML file or a shipped table. If `variant` is given, it replaces the table's `variant`."""
    path = find_config(file_or_name, RECIPE_DIRECTORY / "tables")
    table = validate_settings(ExperimentTableConfig, read_yaml(path), path)
    return table.model_copy(update={"variant": variant or table.variant})


def resolve_row_recipe(
    table: ExperimentTableConfig, row: ExperimentRowConfig, overrides: Sequence[str], seed: int
) -> Recipe:
    """Return the recipe of `row` for `seed`. The row's overrides take precedence over `overrides`."""
    recipe = load_recipe(row.recipe or table.recipe, [*overrides, *row.overrides, f"seed={seed}"], table.variant)
    if recipe.method == "mpcount":  # without HDSM, it then has the same hash as the first stage of the other rows
        return recipe.to_first_stage().model_copy(update={"hdsm": recipe.hdsm} if recipe.hdsm.share else {})
    return recipe


class ExperimentRunner:
    """A runner that trains and scores the rows of `table`, and caches checkpoints and metrics in `output_directory`."""

    def __init__(
        self, table: ExperimentTableConfig, data_directory: Path, output_directory: Path, overrides: Sequence[str]
    ) -> None:
        self.table = table
        self._data_directory = data_directory
        self._output_directory = output_directory
        self._overrides = overrides
        datasets = find_datasets(data_directory)
        # Require every training set now. Otherwise a run could fail after hours, or use the only dataset instead.
        for row in table.rows.values():
            for name in resolve_row_recipe(table, row, overrides, seed=0).data.sets:
                select_dataset(datasets, name, data_directory)
        available_names = {dataset.name for dataset in datasets}
        self._scoring_datasets = {
            name: select_dataset(datasets, name, data_directory) for name in table.splits if name in available_names
        }
        if not self._scoring_datasets:
            raise UserError(f"{data_directory} has no data set to score on", f"add {' or '.join(table.splits)}")
        for name in table.splits.keys() - available_names:
            log.warning("%s has no data set %s, so it is not scored", data_directory, name)

    def run_row(self, row: ExperimentRowConfig, seed: int) -> dict[str, CountMetrics]:
        """Train `row` with `seed`, and return its metrics by dataset name."""
        recipe = resolve_row_recipe(self.table, row, self._overrides, seed)
        if row.teacher:
            teacher_recipe = load_recipe(row.teacher, [*self._overrides, f"seed={seed}"], self.table.variant)
            recipe = recipe.model_copy(update={"teacher": str(self.train_checkpoint(teacher_recipe))})
        checkpoint = self.train_checkpoint(recipe)
        return {
            name: self._score_checkpoint(
                checkpoint, recipe, dataset.with_label_options(recipe.data.get_label_options(name))
            )
            for name, dataset in self._scoring_datasets.items()
        }

    def train_checkpoint(self, recipe: Recipe) -> Path:
        """Return the path of the checkpoint for `recipe`, after training or resuming any stage that is unfinished."""
        if recipe.method == "l2hcount" and not recipe.low_density:
            first_stage_path = self.train_checkpoint(recipe.to_first_stage())
            recipe = recipe.model_copy(update={"low_density": str(first_stage_path), "init": None})
        digest = hashlib.sha256(recipe.model_dump_json(exclude={"run"}).encode()).hexdigest()[:10]
        run_directory = self._output_directory.resolve() / f"{recipe.method}-seed{recipe.seed}-{digest}"
        return train_recipe(recipe, self._data_directory, run_directory, resume=True)

    def format_results(self, results: dict[str, list[dict[str, CountMetrics]]], seeds: Sequence[int]) -> str:
        """Return a Markdown table with a line per row and dataset. `results` maps row names to metrics per seed."""
        table = self.table
        conditions = [
            f"Mean ± standard deviation over seeds {', '.join(map(str, seeds))}",
            RESIZE_DESCRIPTIONS[table.resize],
            f"at most {table.images} images of a set" if table.images else None,
            f"recipe {table.variant or table.recipe}",
            f"overrides: {' '.join(self._overrides) or 'none'}",
        ]
        lines = [
            table.title,
            "; ".join(filter(None, conditions)),
            "",
            "| Run | Scored on | MAE | RMSE | Bias | Published MAE | Published RMSE |",
            "|---|---|---|---|---|---|---|",
        ]
        for row_name, runs in results.items():
            for dataset_name, split in table.splits.items():
                metrics_by_seed = [run[dataset_name] for run in runs if dataset_name in run]
                cells = [row_name, f"{dataset_name} {split}"]
                for metric_name in ("mae", "rmse", "bias"):
                    cells.append(_format_mean_and_std([getattr(metrics, metric_name) for metrics in metrics_by_seed]))
                cells += map(str, table.rows[row_name].published.get(dataset_name, ("", "")))
                lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)

    def _score_checkpoint(self, checkpoint: Path, recipe: Recipe, dataset: LabelledDataset) -> CountMetrics:
        split, resize, images = self.table.splits[dataset.name], self.table.resize, self.table.images
        cache_path = checkpoint.with_name(f"score-{dataset.name}-{split}{images or ''}-{resize}.json")
        if not cache_path.exists():
            result = evaluate_model(
                dataset.root,
                checkpoint,
                split=split,
                validation_share=recipe.data.validation_share,
                images=images,
                resize=resize,
            )
            write_atomically(cache_path, json.dumps(asdict(result.metrics)).encode())
        return CountMetrics(**json.loads(cache_path.read_bytes()))


def _format_mean_and_std(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else "no data"
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"

"""The output directory of a training run, with its recipe, resumable state and checkpoints."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.schema import validate_settings
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from train.data.augmentations import AugmentationConfig
from train.recipe import Recipe

STATE_VERSION = 1


class RunDirectory:
    """The files of one training stage. Only `model_path`, recipe.yaml and the logs remain after the stage finishes."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self.model_path = path / "model.safetensors"
        self.latest_path = path / "latest.safetensors"
        self.best_path = path / "best.safetensors"
        self.state_path = path / "state.pt"
        self.recipe_values: dict[str, Any] = recipe.model_dump(mode="json")

    def is_finished(self, resume: bool) -> bool:
        """Return whether the final checkpoint exists.

        Raises:
            UserError: The directory contains a run and `resume` is false, or its checkpoint has a different recipe.
        """
        if not resume and any(path.exists() for path in (self.model_path, self.state_path, self.best_path)):
            raise UserError(f"{self.path} contains an earlier run", "add --resume to continue it, or choose another -o")
        if self.model_path.exists():
            self._check_same_recipe(load_checkpoint(self.model_path).config["recipe"])
        return self.model_path.exists()

    def load_state(self, data_digest: str) -> dict[str, Any] | None:
        """Return the saved trainer state, or None. Raise UserError if its recipe or `data_digest` differs."""
        if not self.state_path.exists():
            return None
        try:
            state = torch.load(self.state_path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
            raise UserError(f"{self.state_path} is corrupt", f"start a new run with init={self.latest_path}") from None
        if state["version"] != STATE_VERSION:
            raise UserError(f"{self.state_path} has format {state['version']}, not {STATE_VERSION}", "upgrade l2hcount")
        self._check_same_recipe(json.loads(state["recipe"]))
        if state["data"] != data_digest:
            raise UserError(f"{self.path} was started on other images or labels", "restore them, or choose another -o")
        return state["trainer"]

    def write_recipe(self) -> None:
        buffer = io.BytesIO()
        YAML().dump(self.recipe_values, buffer)
        write_atomically(self.path / "recipe.yaml", buffer.getvalue())

    def save_state(self, trainer_state: dict[str, Any], data_digest: str, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` to `latest_path`, and the data that resuming needs to `state_path`."""
        state = {
            "version": STATE_VERSION,
            "recipe": json.dumps(self.recipe_values),
            "data": data_digest,
            "trainer": trainer_state,
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        save_checkpoint(self.latest_path, checkpoint)
        write_atomically(self.state_path, buffer.getvalue())

    def save_if_best(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` to `best_path` if its validation MAE, summed over the datasets, is the lowest so far."""
        if not self.best_path.exists() or _sum_mae(checkpoint) < _sum_mae(load_checkpoint(self.best_path)):
            save_checkpoint(self.best_path, checkpoint)

    def finish_run(self, last_checkpoint: Checkpoint) -> Checkpoint:
        """Write and return the best checkpoint, or `last_checkpoint` if none was saved. Delete the temporary files."""
        final_checkpoint = load_checkpoint(self.best_path) if self.best_path.exists() else last_checkpoint
        save_checkpoint(self.model_path, final_checkpoint)
        for path in (self.state_path, self.latest_path, self.best_path):
            path.unlink(missing_ok=True)
        return final_checkpoint

    def _check_same_recipe(self, stored_values: dict[str, Any]) -> None:
        """Raise UserError if `stored_values` differ from this recipe outside `run`. Missing keys use defaults."""
        # Migration: stored recipes may refer to the `edge` checkpoint as "shipped".
        migrated = {key: "edge" for key in ("init", "teacher", "low_density") if stored_values.get(key) == "shipped"}
        stored_recipe = validate_settings(Recipe, stored_values | migrated | {"run": {}}, self.path)
        stored = _flatten_dict(stored_recipe.model_dump(mode="json") | {"run": {}})
        current = _flatten_dict(self.recipe_values | {"run": {}})
        # Migration: a set's stored `camera` may list every augmentation, with 0 for those that it inherits.
        for name, config in stored_recipe.data.sets.items():
            if config.camera_overrides.keys() == AugmentationConfig.model_fields.keys():
                keys = (f"data.sets.{name}.camera.{key}" for key, value in config.camera_overrides.items() if not value)
                current = dict.fromkeys(keys, 0) | current
        for key in stored | current:
            if stored.get(key) != current.get(key):
                raise UserError(
                    f"{self.path} was started with {key}={stored.get(key)}, not {current.get(key)}",
                    "resume with the same recipe, or choose another -o",
                )


def _sum_mae(checkpoint: Checkpoint) -> float:
    return sum(metrics["mae"] for metrics in checkpoint.provenance.scores.values())


def _flatten_dict(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested `values`, keyed by their dotted paths."""
    leaves: dict[str, Any] = {}
    for key, value in values.items():
        leaves |= _flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return leaves

"""Minimal data sets, a video and a checkpoint for the dry run of `benchmarks.gpu`."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from runtime.benchmark.clip import create_tiled_frame, write_clip
from runtime.common.images import write_image
from train.checkpoint import Checkpoint, save_checkpoint
from train.model import build_network
from train.recipe import load_recipe

IMAGE_SIZE_WH = (96, 80)


def write_minimal_datasets(directory: Path, recipes: Sequence[str], unlabelled_names: Sequence[str]) -> None:
    """Write each data set that `recipes` use into `directory`. All but `unlabelled_names` get arbitrary labels."""
    dataset_configs = [item for recipe in recipes for item in load_recipe(recipe).data.sets.items()]
    people_by_dataset = dict.fromkeys(("A", "B"), 2)
    for name, config in dataset_configs:
        people_by_dataset[config.of or name] = max(people_by_dataset.get(config.of or name, 2), config.min_people)
    image = create_tiled_frame(IMAGE_SIZE_WH)
    for name in unlabelled_names:
        write_image(directory / name / "0.png", image)
    for name in people_by_dataset.keys() - unlabelled_names:
        for stem in ("train/0", "train/1", "val/2", "test/3"):
            path = directory / name / f"{stem}.png"
            write_image(path, image)
            path.with_suffix(".json").write_text(json.dumps({"points": [[20, 30]] * people_by_dataset[name]}))


def write_minimal_clip(path: Path) -> None:
    write_clip(path, (128, 96), frame_count=2)


def write_random_paper_checkpoint(path: Path, overrides: Sequence[str]) -> None:
    torch.manual_seed(0)
    save_checkpoint(path, Checkpoint(build_network(load_recipe("paper", overrides).network)))

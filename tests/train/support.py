"""Synthetic datasets and recipe overrides that make training fast enough for tests."""

import json

import cv2
import numpy as np
import torch
from safetensors.torch import load_file

from train.data.batches import BatchDataset
from train.data.mixture import load_mixture
from train.device import DeviceContext
from train.engine.trainer import Trainer
from train.model import build_network
from train.objectives.count import CountObjective
from train.recipe import load_recipe

TINY_NETWORK_OVERRIDES = [
    "network.encoder=test_resnet",
    "network.width=8",
    "network.memory_channels=8",
    "network.memory_slots=8",
]
TINY_RUN_OVERRIDES = [
    "pretrained=false",
    "data.batch=4",
    "data.crop_px=64",
    "steps=2",
    "run.device=cpu",
    "run.precision=fp32",
]
TINY_OVERRIDES = TINY_NETWORK_OVERRIDES + TINY_RUN_OVERRIDES
CPU_CONTEXT = DeviceContext(torch.device("cpu"), torch.float32)


def load_tiny_recipe(name, *overrides):
    return load_recipe(name, [*TINY_OVERRIDES, *overrides])


def load_first_batch(directory, recipe):
    return BatchDataset(load_mixture(directory, recipe.data, cache_gb=1), recipe)[0]


def create_trainer(recipe):
    return Trainer(CountObjective(build_network(recipe.network)), recipe, total_steps=9, context=CPU_CONTEXT)


def draw_dots(points, size_wh=(96, 80)):
    """Return an image of grey level 40 with a white disc of radius 3 at each of `points`."""
    image = np.full((size_wh[1], size_wh[0], 3), 40, np.uint8)
    for x, y in points:
        cv2.circle(image, (int(x), int(y)), 3, (255, 255, 255), -1)
    return image


def write_sample(path, points, size_wh=(96, 80)):
    """Write an image of dots at `points` to `path`, with a JSON label file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), draw_dots(points, size_wh))
    path.with_suffix(".json").write_text(json.dumps({"points": np.asarray(points).tolist()}))


def write_dataset(directory, counts=(0, 1, 2, 3, 5, 8, 9, 12, 4, 6), seed=0):
    """Write one labelled image of random dots for each of `counts`, and return `directory`."""
    rng = np.random.default_rng(seed)
    for index, count in enumerate(counts):
        write_sample(directory / f"{index}.png", rng.uniform((0, 0), (96, 80), (count, 2)))
    return directory


def delete_label_files(directory):
    for path in directory.glob("*.json"):
        path.unlink()


def have_equal_weights(first_path, second_path):
    first, second = load_file(first_path), load_file(second_path)
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)

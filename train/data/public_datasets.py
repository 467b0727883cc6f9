"""Readers for the public datasets, in the directory layouts that their authors publish."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.common.errors import UserError
from runtime.common.images import list_images
from train.data.sample import Sample, create_point_sample, wrap_parse_errors


def read_shanghaitech(split_directory: Path) -> list[Sample]:
    from scipy.io import loadmat

    label_directory = next(split_directory.glob("ground[-_]truth"))
    samples = []
    for image in list_images(split_directory / "images"):
        label_path = label_directory / f"GT_{image.stem}.mat"
        with wrap_parse_errors(label_path), label_path.open("rb") as file:
            samples.append(create_point_sample(image, loadmat(file)["image_info"][0, 0][0, 0]["location"]))
    return samples


def read_qnrf(split_directory: Path) -> list[Sample]:
    from scipy.io import loadmat

    samples = []
    for image in list_images(split_directory):
        label_path = split_directory / f"{image.stem}_ann.mat"
        with wrap_parse_errors(label_path), label_path.open("rb") as file:
            samples.append(create_point_sample(image, loadmat(file)["annPoints"]))
    return samples


def read_rgbt_daylight(split_directory: Path) -> list[Sample]:
    """Return the RGB images of an RGBT-CC split that the dataset's `bright_list.json` lists as daylight images."""
    list_path = split_directory.resolve().parent / "bright_list.json"
    if not list_path.is_file():
        raise UserError(f"{list_path}, the list of RGBT-CC's daylight images, is missing", "copy it from the download")
    with wrap_parse_errors(list_path):
        daylight_ids = {str(name)[:4] for name in json.loads(list_path.read_bytes())}
    samples = []
    for image in list_images(split_directory):
        if image.stem.endswith("_RGB") and image.name[:4] in daylight_ids:
            label_path = split_directory / f"{image.stem.removesuffix('_RGB')}_GT.json"
            with wrap_parse_errors(label_path):
                samples.append(create_point_sample(image, json.loads(label_path.read_bytes())["points"]))
    return samples


def read_jhu(split_directory: Path) -> list[Sample]:
    samples = []
    for image in list_images(split_directory / "images"):
        label_path = split_directory / "gt" / f"{image.stem}.txt"
        with wrap_parse_errors(label_path):
            rows = _read_text_rows(label_path)
            heads_xywh = np.array([[float(row[column]) for column in range(4)] for row in rows]).reshape(-1, 4)
            samples.append(create_point_sample(image, heads_xywh[:, :2], heads_xywh[:, 2:].mean(axis=1)))
    return samples


def read_nwpu(split_path: Path) -> list[Sample]:
    """Return the samples that the file `split_path` lists, or all labelled samples if it is the dataset's root."""
    root = split_path if split_path.is_dir() else split_path.parent
    images = {image.stem: image for directory in sorted(root.glob("images*")) for image in list_images(directory)}
    if split_path.is_dir():
        names = [name for name in images if (root / "jsons" / f"{name}.json").is_file()]
    else:
        with wrap_parse_errors(split_path):
            names = [row[0] for row in _read_text_rows(split_path)]
    samples = []
    for name in names:
        if name not in images:
            raise UserError(
                f"{split_path} lists {name}, which is not in {root / 'images'}", "extract every image archive there"
            )
        label_path = root / "jsons" / f"{name}.json"
        with wrap_parse_errors(label_path):
            content = json.loads(label_path.read_bytes())
            boxes = np.array(content.get("boxes", []), np.float32).reshape(-1, 4)
            has_box_per_point = len(boxes) == len(content["points"])
            head_px = (boxes[:, 2:] - boxes[:, :2]).mean(axis=1) if has_box_per_point else None
            samples.append(create_point_sample(images[name], content["points"], head_px))
    return samples


def _read_text_rows(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each non-empty line of `path`."""
    return [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


class DatasetLayout(NamedTuple):
    """The directory layout of a public dataset, and the function that reads one of its splits."""

    name: str
    label_glob: str
    """A pattern, relative to a split's directory, that matches files only in this layout."""
    read_split: Callable[[Path], list[Sample]]


DATASET_LAYOUTS = (
    DatasetLayout("ShanghaiTech", "ground[-_]truth/GT_*.mat", read_shanghaitech),
    DatasetLayout("QNRF", "*_ann.mat", read_qnrf),
    DatasetLayout("RGBT-CC", "*_GT.json", read_rgbt_daylight),
    DatasetLayout("JHU", "gt/*.txt", read_jhu),
    DatasetLayout("NWPU", "jsons/*.json", read_nwpu),
)

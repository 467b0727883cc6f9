"""Discovery of the datasets under a directory, and loading of their splits."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runtime.common.errors import UserError
from runtime.common.images import list_images
from train.data.file_names import parse_split_name
from train.data.label_options import LabelOptions
from train.data.labelled_directory import has_label_files, list_dataset_images, read_labelled_directory
from train.data.public_datasets import DATASET_LAYOUTS
from train.data.sample import Sample, create_point_sample

DEFAULT_VALIDATION_FRACTION = 0.1

_MAX_SEARCH_DEPTH = 3


@dataclass(frozen=True)
class LabelledDataset:
    """A dataset on disk, with the function that reads its splits."""

    name: str
    root: Path
    split_paths: dict[str, Path]
    """The directory or list file of each split. A dataset without splits has the single key `all`."""
    read_layout: Callable[[Path], list[Sample]] | None = None
    """The reader for one split of a public layout, or None for a labelled directory."""
    label_options: LabelOptions | None = None

    def with_label_options(self, label_options: LabelOptions | None) -> "LabelledDataset":
        return replace(self, label_options=label_options)

    def read_split(self, path: Path) -> list[Sample]:
        """Return the samples at `path`, which is a value of `split_paths`."""
        if self.read_layout:
            return self.read_layout(path)
        return read_labelled_directory(path, self.label_options, self.root, list(self.split_paths.values()))

    @property
    def scoring_split(self) -> str:
        """The default split for evaluation: `test` if it exists, else `val`, else `all`."""
        return next((split for split in ("test", "val") if split in self.split_paths), "all")

    def load_samples(self, split: str, validation_fraction: float = DEFAULT_VALIDATION_FRACTION) -> list[Sample]:
        """Return the samples of `split`, which is `train`, `val`, `test` or `all`."""
        if split == "all":
            return [sample for path in self.split_paths.values() for sample in self.read_split(path)]
        if split == "test" or (split == "val" and split in self.split_paths):
            return self._load_required_split(split)
        train_samples, val_samples = self.load_train_and_val(validation_fraction)
        return val_samples if split == "val" else train_samples

    def load_train_and_val(self, validation_fraction: float) -> tuple[list[Sample], list[Sample]]:
        """Return the training and validation samples. There are no validation samples if `validation_fraction` is 0.

        A dataset without a `val` split holds out that fraction of its training images, selected by a hash of the file
        name, so that the split does not depend on the dataset's location.
        """
        samples = self._load_required_split("all" if "all" in self.split_paths else "train")
        if "val" in self.split_paths:
            return samples, self._load_required_split("val") if validation_fraction else []
        shuffled = sorted(samples, key=lambda sample: hashlib.sha256(sample.image_path.name.encode()).digest())
        held_out_count = min(round(len(samples) * validation_fraction), len(samples) - 1)
        held_out = set(shuffled[:held_out_count])
        train_samples = [sample for sample in samples if sample not in held_out]
        return train_samples, [sample for sample in samples if sample in held_out]

    def _load_required_split(self, split: str) -> list[Sample]:
        if split not in self.split_paths:
            raise UserError(f"{self.root} has no labelled {split} split, only {', '.join(self.split_paths)}")
        samples = self.read_split(self.split_paths[split])
        if not samples:
            raise UserError(f"{self.split_paths[split]} has no labelled images", "check that the download is complete")
        return samples


def find_datasets(directory: Path) -> list[LabelledDataset]:
    """Return `directory` as a dataset or, if it is not one, the datasets up to three levels below it."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory", "set --data to the directory of a data set")
    datasets = _search_directory(directory, _MAX_SEARCH_DEPTH)
    if not datasets:
        raise UserError(
            f"{directory} contains no data set",
            "give a directory of labelled images, or of ShanghaiTech, UCF-QNRF, RGBT-CC, NWPU-Crowd or JHU-Crowd++",
        )
    return datasets


def open_dataset(directory: Path, label_options: LabelOptions | None = None) -> LabelledDataset:
    """Return the only dataset in `directory`. Raise UserError if it contains none or several."""
    datasets = find_datasets(directory)
    if len(datasets) > 1:
        roots = ", ".join(str(dataset.root) for dataset in datasets)
        raise UserError(f"{directory} contains {len(datasets)} data sets", f"give one of {roots}")
    return datasets[0].with_label_options(label_options)


def select_dataset(datasets: list[LabelledDataset], name: str, directory: Path) -> LabelledDataset:
    """Return the dataset whose path relative to `directory` is `name`, or else the one with that name in any case."""
    matches = [dataset for dataset in datasets if dataset.root == directory / name]
    matches = matches or [dataset for dataset in datasets if dataset.name.lower() == name.lower()]
    if len(matches) > 1:
        raise UserError(f"both {matches[0].root} and {matches[1].root} are the data set {name}", "remove one of them")
    if not matches:
        raise UserError(
            f"{directory} has no data set {name}, only {', '.join(dataset.name for dataset in datasets)}",
            "add it, or set --data to the directory of one data set",
        )
    return matches[0]


def open_unlabelled_dataset(directory: Path) -> LabelledDataset:
    """Return the images in `directory` as a dataset with empty labels, for training on a teacher's predictions."""
    if not (directory.is_dir() and (images := list_dataset_images(directory))):
        raise UserError(f"{directory} contains no images", "put the unlabelled images there")
    return LabelledDataset(
        directory.name, directory, {"all": directory}, lambda _: [create_point_sample(image, []) for image in images]
    )


def sample_evenly(samples: Sequence[Sample], max_count: int | None) -> Sequence[Sample]:
    """Return at most `max_count` evenly spaced items of `samples`, or all of them if `max_count` is None."""
    if max_count is None or max_count >= len(samples):
        return samples
    return [samples[index * len(samples) // max_count] for index in range(max_count)]


def _search_directory(directory: Path, remaining_depth: int) -> list[LabelledDataset]:
    children = _list_subdirectories(directory)
    dataset = _detect_dataset(directory, _find_split_paths(directory, children)) or _detect_dataset(
        directory, {"all": directory}
    )
    if dataset and (
        dataset.read_layout or any(has_label_files(path, directory) for path in dataset.split_paths.values())
    ):
        return [dataset]
    nested_datasets = []
    if remaining_depth:
        for child in children:
            nested_datasets += _search_directory(child, remaining_depth - 1)
    if dataset and not nested_datasets and remaining_depth == _MAX_SEARCH_DEPTH:
        return [dataset]  # it has no label files, so reading it raises an error that lists the supported formats
    return nested_datasets


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if path.is_dir() and not path.name.startswith((".", "__")))


def _find_split_paths(root: Path, children: list[Path]) -> dict[str, Path]:
    """Return the directory of each split of `root`, among its `children` or among the subsets of an export.

    Directories are splits only if each names a different split, and subsets only if all do, so that none is left out.
    """
    subsets = [path for path in children if path.match("obj_*_data")] or _list_subdirectories(root / "images")
    subset_paths = {split: path for path in subsets if (split := parse_split_name(path.name))}
    if len(subset_paths) == len(subsets) > 1 and not (list_images(root) or list_images(root / "images")):
        return subset_paths
    splits = [(split, path) for path in children if path not in subsets and (split := parse_split_name(path.name))]
    return dict(splits) if len(dict(splits)) == len(splits) else {}


def _detect_dataset(root: Path, split_paths: dict[str, Path]) -> LabelledDataset | None:
    """Return the dataset at `root` if any of `split_paths` has a public layout or contains images."""
    for layout in DATASET_LAYOUTS:
        labelled_paths = {split: path for split, path in split_paths.items() if any(path.glob(layout.label_glob))}
        if not labelled_paths:
            continue
        name = layout.name
        if name == "NWPU":  # its splits are list files, and its test labels are not public
            list_paths = {split: root / f"{split}.txt" for split in ("train", "val")}
            labelled_paths = {split: path for split, path in list_paths.items() if path.is_file()} or labelled_paths
        if name == "ShanghaiTech" and (parts := re.findall(r"(?i)part_?([AB])(?![a-z])", str(root.resolve()))):
            name = parts[-1].upper()
        return LabelledDataset(name, root, labelled_paths, layout.read_split)
    image_paths = {split: path for split, path in split_paths.items() if list_dataset_images(path)}
    return LabelledDataset(root.resolve().name, root, image_paths) if image_paths else None

"""Loading and validation of the weighted mixture of datasets that a recipe trains on."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from runtime.common.errors import UserError
from runtime.common.images import read_image_size
from train.data.datasets import LabelledDataset, find_datasets, open_unlabelled_dataset, sample_evenly, select_dataset
from train.data.sample import Sample
from train.data.scenes import AnnotatedImage, CachedImageSampler, ImageSampler, load_annotated_image
from train.recipe import DataConfig, DatasetConfig

log = logging.getLogger(__name__)

_DECODE_CHUNK_IMAGES = 32  # bounds the number of decoded images that wait in memory


@dataclass(frozen=True)
class DatasetMixture:
    """The datasets of one training run. Each field is keyed by dataset name.

    Attributes:
        samplers: The functions that draw images for cropping, including those of entries that set `of`.
        configs: The recipe's settings for each entry of `samplers`.
        training: The training split of each distinct dataset.
        validation: The validation split of each dataset that has one.
    """

    samplers: dict[str, ImageSampler]
    configs: dict[str, DatasetConfig]
    training: dict[str, CachedImageSampler]
    validation: dict[str, CachedImageSampler]

    @property
    def image_count(self) -> int:
        return sum(len(split.samples) for split in self.training.values())

    @property
    def description(self) -> str:
        names = (name for name in self.training if self.configs[name].weight)
        return ", ".join(f"{name} ({len(self.training[name].samples)} images)" for name in names)

    @property
    def digest(self) -> str:
        """A hash of the file names and counts of the training images."""
        entries = [
            (sample.image_path.name, sample.count) for split in self.training.values() for sample in split.samples
        ]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def has_scale_augmentation(self, data_config: DataConfig) -> bool:
        """Return whether any dataset's zoom range spans 0.7 to 1.4, which makes counts consistent across scales."""
        zoom_ranges = [config.zoom or data_config.zoom for config in self.configs.values() if config.weight]
        return any(min_zoom <= 0.7 and max_zoom >= 1.4 for min_zoom, max_zoom in zoom_ranges)


def load_mixture(
    directory: Path, data_config: DataConfig, cache_gb: float, validation_images: int | None = None
) -> DatasetMixture:
    """Load the datasets under `directory`. Every image is decoded, so a corrupt file fails before training starts.

    Args:
        directory: One dataset, or a directory that contains several.
        data_config: The recipe's `data` section.
        cache_gb: The memory budget for decoded images.
        validation_images: The default maximum number of validation images per dataset, or None for no limit.
    """
    datasets, configs = _select_datasets(directory, data_config)
    max_side = data_config.max_side
    cache: dict[Sample, AnnotatedImage] = {}
    training, validation = {}, {}
    for name, dataset in datasets.items():
        config = configs[name]
        train_samples, val_samples = dataset.with_label_options(data_config.get_label_options(name)).load_train_and_val(
            0 if config.unlabelled else data_config.validation_share
        )
        training[name] = CachedImageSampler(sample_evenly(train_samples, config.images), max_side, cache)
        max_count = validation_images if config.validation_images is None else config.validation_images
        if selected_samples := sample_evenly(val_samples, max_count):
            validation[name] = CachedImageSampler(selected_samples, max_side, cache)
    samples = [sample for split in (*training.values(), *validation.values()) for sample in split.samples]
    cache.update(_decode_samples(samples, max_side, cache_gb))
    samplers = {
        name: _filter_by_min_people(name, training[config.of or name], config.min_people)
        for name, config in configs.items()
    }
    return DatasetMixture(samplers, configs, training, validation)


def _filter_by_min_people(dataset_name: str, sampler: CachedImageSampler, min_people: int) -> ImageSampler:
    """Return a sampler over the images of `sampler` that have at least `min_people` labelled people."""
    samples = [sample for sample in sampler.samples if sample.count >= min_people]
    if not samples:
        raise UserError(f"data.sets.{dataset_name}.min_people is {min_people}, and no image has that many", "lower it")
    return CachedImageSampler(samples, sampler.max_side, sampler.cache)


def _decode_samples(samples: Sequence[Sample], max_side: int, cache_gb: float) -> dict[Sample, AnnotatedImage]:
    """Decode every sample, and return the first ones whose images fit in `cache_gb`."""
    cache = {}
    free_bytes = cache_gb * 1e9
    with (
        ThreadPoolExecutor() as pool,
        tqdm(desc="Checking images", total=len(samples), leave=False, disable=None) as progress_bar,
    ):
        for start in range(0, len(samples), _DECODE_CHUNK_IMAGES):
            chunk = samples[start : start + _DECODE_CHUNK_IMAGES]
            decoded_chunk = pool.map(partial(load_annotated_image, max_side=max_side), chunk)
            for sample, annotated in zip(chunk, decoded_chunk, strict=True):
                _warn_about_out_of_bounds_points(sample)
                free_bytes -= annotated.image.nbytes
                if free_bytes >= 0:
                    cache[sample] = annotated
                progress_bar.update()
    if len(cache) < len(samples):
        log.info("%d of %d images fit in run.cache_gb; the rest are read when needed", len(cache), len(samples))
    return cache


def _warn_about_out_of_bounds_points(sample: Sample) -> None:
    assert sample.heads is not None
    points = sample.heads[:, :2]
    outside_count = int(np.any((points < 0) | (points > read_image_size(sample.image_path)), axis=1).sum())
    if outside_count > max(3, len(points) / 4):
        log.warning(
            "%s: %d of %d points are outside the image; check that it was labelled at this size and rotation",
            sample.image_path,
            outside_count,
            len(points),
        )


def _select_datasets(
    directory: Path, data_config: DataConfig
) -> tuple[dict[str, LabelledDataset], dict[str, DatasetConfig]]:
    """Return the datasets to load and the settings of each entry of the mixture.

    If `directory` contains one dataset, it is used alone, even if `data_config.sets` names others. If it contains
    several, every dataset in `data_config.sets` must exist, and an empty `sets` selects all of them.
    """
    available = find_datasets(directory)
    labelled_names = [name for name, config in data_config.sets.items() if not config.unlabelled]
    if len(available) == 1 and labelled_names != [available[0].name]:
        (dataset,) = available
        config = data_config.sets.get(dataset.name, DatasetConfig())
        return {dataset.name: dataset}, {dataset.name: config.model_copy(update={"weight": 1.0, "images": None})}
    if not data_config.sets:
        datasets = {dataset.root.relative_to(directory).as_posix(): dataset for dataset in available}
        return datasets, dict.fromkeys(datasets, DatasetConfig())
    datasets = {}
    for name, config in data_config.sets.items():
        if config.of:
            continue
        if config.unlabelled:
            datasets[name] = open_unlabelled_dataset(directory / name)
        else:
            datasets[name] = select_dataset(available, name, directory)
    return datasets, data_config.sets

"""Generation of training labels from the head points that a teacher network predicts."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runtime.backends.model_file import PAD_GREY
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.images import read_image, read_image_size
from runtime.common.resize import resize_frame
from runtime.common.types import Density, Size
from runtime.counting.localization import PeakBasins
from train.checkpoint import load_checkpoint
from train.data.batches import disable_opencv_threads, to_rgb
from train.data.labelled_directory import MODEL_LABELLED_KEY, list_dataset_images
from train.device import open_device_context
from train.model.lora import merge_adapters
from train.progress import track_progress
from train.recipe import RunConfig, TargetConfig

MIN_SIDE_PX = 864  # smaller images are upscaled to this long side, where the teacher resolves distant heads better
MAX_SIDE_PX = 2016
BATCH_PIXELS = 4_000_000
MIN_PEAK_MASS = 0.25  # in people; a peak of the density map with less mass is background noise
MIN_MEASURABLE_SIGMA_PX = 9  # a narrower peak reflects `target.sigma_px`, and not the size of its head


def label_directories(directories: Sequence[Path], checkpoint: Path | str) -> int:
    """Write a label file for each image in `directories` that has none, and return the number written."""
    images = [image for directory in directories for image in _list_unlabelled_images(directory)]
    network = load_checkpoint(checkpoint).network
    merge_adapters(network)
    batches = _ImageBatchDataset(images, network.multiple)
    with open_device_context(RunConfig()) as context, torch.no_grad():
        network.to(context.device)
        loader = DataLoader(batches, None, num_workers=context.worker_count, worker_init_fn=disable_opencv_threads)
        for paths, frames in zip(batches.paths, track_progress(loader, "Labelling", "batch"), strict=True):
            with context.autocast():
                features = network.decode(network.encode(to_rgb(frames.to(context.device))))
            for path, density in zip(paths, network.compute_density(features.float())[:, 0].cpu().numpy(), strict=True):
                label = create_label(density, network.stride, batches.original_sizes[path])
                write_atomically(path.with_suffix(".json"), json.dumps(label).encode())
    return len(images)


def create_label(padded_density: Density, stride: int, original_wh: Size) -> dict[str, object]:
    """Convert the density map of an image at `get_labelling_size` to a label in the image's own pixels."""
    width, height = get_labelling_size(original_wh)
    density = padded_density[: math.ceil(height / stride), : math.ceil(width / stride)]
    peaks = PeakBasins(density)
    cells_xy = peaks.locate_heads(round(peaks.mass[peaks.mass > MIN_PEAK_MASS].sum())).xy
    columns, rows = cells_xy.astype(int).T
    sigma_px = stride / np.sqrt(2 * np.pi * density[rows, columns].clip(1e-3))  # a unit Gaussian with this peak
    head_px = np.where(sigma_px > MIN_MEASURABLE_SIGMA_PX, sigma_px / TargetConfig().sigma_per_head_px, 0)
    scale = original_wh[0] / width
    points = (cells_xy * stride * scale).clip(0, original_wh)
    return {
        "points": points.round(1).tolist(),
        "head_px": (head_px.astype(float) * scale).round(1).tolist(),
        MODEL_LABELLED_KEY: True,
    }


def get_labelling_size(original_wh: Size) -> Size:
    scale = min(max(*original_wh, MIN_SIDE_PX), MAX_SIDE_PX) / max(original_wh)
    return max(1, round(original_wh[0] * scale)), max(1, round(original_wh[1] * scale))


def _list_unlabelled_images(directory: Path) -> list[Path]:
    if not (directory.is_dir() and (images := list_dataset_images(directory))):
        raise UserError(f"{directory} contains no images", "give a directory of images")
    return [image for image in images if not image.with_suffix(".json").exists()]


class _ImageBatchDataset(Dataset[Tensor]):
    """A dataset of uint8 BGR batches (n, h, w, 3), each of images with the same size after padding to `multiple`."""

    def __init__(self, images: Sequence[Path], multiple: int) -> None:
        self.original_sizes = {image: read_image_size(image) for image in images}
        self._multiple = multiple
        images_by_shape = defaultdict(list)
        for image in images:
            images_by_shape[self._get_padded_shape(image)].append(image)
        self.paths: list[list[Path]] = []
        for shape, group in images_by_shape.items():
            batch_size = max(1, BATCH_PIXELS // math.prod(shape))
            self.paths += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        paths = self.paths[index]
        frames = np.full((len(paths), *self._get_padded_shape(paths[0]), 3), PAD_GREY, np.uint8)
        for frame, path in zip(frames, paths, strict=True):
            width, height = size_wh = get_labelling_size(self.original_sizes[path])
            frame[:height, :width] = resize_frame(read_image(path), size_wh)
        return torch.from_numpy(frames)

    def _get_padded_shape(self, image: Path) -> tuple[int, int]:
        width, height = get_labelling_size(self.original_sizes[image])
        return height + -height % self._multiple, width + -width % self._multiple

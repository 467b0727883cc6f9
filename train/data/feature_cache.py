"""An on-disk cache of a frozen encoder's features, which trains a decoder or a student without running the encoder."""

import copy
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import default_collate

from runtime.common.files import write_atomically
from runtime.common.types import Frame
from train.data.batches import Batch, BatchDataset, to_rgb
from train.data.mixture import DatasetMixture
from train.device import DeviceContext
from train.model import Network
from train.model.lora import merge_adapters
from train.progress import track_progress
from train.recipe import Recipe

CROPS_PER_SHARD = 16

# The keys of a shard file. The key of a stage's quantisation scales is the stage's key followed by "_step".
IMAGE_KEY = "seen"
_STAGE_KEYS = ("fine", "coarse")
_FEATURE_KEYS = (*_STAGE_KEYS, *(f"{key}_step" for key in _STAGE_KEYS))

_ENCODER_KEY_PREFIXES = ("encoder.", "tokens.", "token_")
_CROP_GEOMETRY_KEYS = {"crop_px", "zoom", "aspect", "unscaled", "flip", "tilt", "paste", "max_side"}


class ShardId(NamedTuple):
    """The identifier of one cache file, which contains `CROPS_PER_SHARD` crops of one dataset."""

    dataset_name: str
    number: int


class FeatureCache:
    """A content-addressed cache of crops and their INT8 encoder features, under the directory `root`.

    Each dataset's directory is named by a hash of everything that determines its crops. Runs with the same settings for
    a dataset therefore share its shards, whatever other datasets they use, and a run that needs more shards adds them.

    `network` is the network that is being trained, or its teacher. A teacher's cache contains only the datasets whose
    teacher weight is not 0.
    """

    def __init__(
        self, root: Path, network: Network, mixture: DatasetMixture, recipe: Recipe, dtype: torch.dtype = torch.float32
    ) -> None:
        self._network = network
        self._recipe = recipe
        self._context = DeviceContext(network.mean.device, dtype)
        self._dataset = BatchDataset(mixture, recipe)
        self._frozen_network = copy.deepcopy(network).eval()
        merge_adapters(self._frozen_network)
        self._encoder_directory = root / _compute_encoder_digest(self._frozen_network)
        weights = {
            name: config.weight
            for name, config in mixture.configs.items()
            if config.weight and (not recipe.teacher or recipe.get_teacher_weight(config))
        }
        self._shard_directories = {
            name: self._encoder_directory / _compute_crops_digest(name, mixture, recipe) for name in weights
        }
        shards_per_weight = recipe.cached_crops / CROPS_PER_SHARD / sum(weights.values())
        self._shard_counts = {name: max(1, round(weight * shards_per_weight)) for name, weight in weights.items()}
        self.shards = [ShardId(name, number) for name, count in self._shard_counts.items() for number in range(count)]

    def write_missing_shards(self, shards: Iterable[ShardId]) -> None:
        """Generate, encode and store each of `shards` that does not have a file yet."""
        missing_shards = [shard for shard in shards if not self._get_shard_path(shard).exists()]
        for shard in track_progress(missing_shards, "Caching features", "shard"):
            rng = default_rng([self._recipe.seed, zlib.crc32(shard.dataset_name.encode()), shard.number])
            crops = [
                self._dataset.create_crop(shard.dataset_name, rng, is_simulated=False) for _ in range(CROPS_PER_SHARD)
            ]
            tensors = default_collate([{IMAGE_KEY: crop["augmented"], "target": crop["target"]} for crop in crops])
            features = [self._encode_and_quantise(to_rgb(image[None])) for image in tensors[IMAGE_KEY]]
            tensors |= {key: torch.cat([crop_features[key] for crop_features in features]) for key in _FEATURE_KEYS}
            write_atomically(self._get_shard_path(shard), safetensors.torch.save(tensors))

    def iterate_batches(self, steps: range, rank: int, process_count: int) -> Iterator[Batch]:
        """Yield the features and targets of process `rank`. Each epoch has every crop once, shuffled by the seed."""
        crop_count = len(self.shards) * CROPS_PER_SHARD
        batch_size = self._recipe.data.batch
        for step in steps:
            indices = range(step * batch_size + rank, (step + 1) * batch_size, process_count)
            epochs = {index // crop_count for index in indices}
            permutations = {epoch: default_rng([self._recipe.seed, epoch]).permutation(crop_count) for epoch in epochs}
            crops = []
            for index in indices:
                epoch, index_in_epoch = divmod(index, crop_count)
                shard_index, crop_index = divmod(int(permutations[epoch][index_in_epoch]), CROPS_PER_SHARD)
                crops.append(self._read_crop(self.shards[shard_index], crop_index, *_FEATURE_KEYS, "target"))
            yield default_collate(crops)

    @torch.no_grad()
    def sample_teacher_crop(self, dataset_name: str, rng: Generator) -> Batch:
        """Return a random cached crop of `dataset_name`, with the network's prediction as `teacher_density`."""
        shard = ShardId(dataset_name, int(rng.integers(self._shard_counts[dataset_name])))
        crop = self._read_crop(shard, int(rng.integers(CROPS_PER_SHARD)), *_FEATURE_KEYS, IMAGE_KEY, "target")
        features = {key: crop[key][None].to(self._network.mean.device) for key in _FEATURE_KEYS}
        with self._context.autocast():
            decoded = self._network.decode(dequantise_features(features))
        teacher_density = self._network.compute_density(decoded.float())[0].cpu()
        return {"augmented": crop[IMAGE_KEY], "target": crop["target"], "teacher_density": teacher_density}

    @torch.no_grad()
    def predict_density(self, network: Network, image: Frame) -> Tensor:
        """Return the equivalent of `network.predict(image)`, running the encoder only if `image` is not cached."""
        path = self._encoder_directory / "pictures" / f"{hashlib.sha256(image.tobytes()).hexdigest()[:24]}.safetensors"
        if not path.exists():
            write_atomically(path, safetensors.torch.save(self._encode_and_quantise(network.preprocess_frame(image))))
        stages = dequantise_features(safetensors.torch.load_file(path, str(network.mean.device)))
        return network.crop_padding(network.compute_density(network.decode(stages)), image)

    @torch.no_grad()
    def _encode_and_quantise(self, rgb: Tensor) -> Batch:
        """Return the encoder's stages for `rgb` as channels-last INT8 tensors, with one scale per channel."""
        with self._context.autocast():
            stages = self._frozen_network.encode(rgb.to(self._context.device))
        features = {}
        for key, stage in zip(_STAGE_KEYS, stages, strict=True):
            channels_last = stage.float().permute(0, 2, 3, 1)
            scales = channels_last.abs().amax((1, 2), keepdim=True).clamp(1e-9) / 127
            features[key] = (channels_last / scales).round().to(torch.int8).contiguous().cpu()
            features[f"{key}_step"] = scales.contiguous().cpu()
        return features

    def _read_crop(self, shard: ShardId, crop_index: int, *keys: str) -> Batch:
        with safetensors.safe_open(self._get_shard_path(shard), "pt") as file:
            return {key: file.get_slice(key)[crop_index] for key in keys}

    def _get_shard_path(self, shard: ShardId) -> Path:
        return self._shard_directories[shard.dataset_name] / f"{shard.number:05}.safetensors"


def dequantise_features(batch: Batch) -> list[Tensor]:
    """Return the encoder's stages as (n, c, h, w) floating-point tensors, from a `batch` of cached features."""
    return [(batch[key] * batch[f"{key}_step"]).permute(0, 3, 1, 2) for key in _STAGE_KEYS]


def _compute_encoder_digest(network: Network) -> str:
    weights = {
        key: tensor.cpu().contiguous()
        for key, tensor in network.state_dict().items()
        if key.startswith(_ENCODER_KEY_PREFIXES)
    }
    return hashlib.sha256(safetensors.torch.save(weights)).hexdigest()[:16]


def _compute_crops_digest(dataset_name: str, mixture: DatasetMixture, recipe: Recipe) -> str:
    """Return a hash of the settings, file names and counts that determine the crops of `dataset_name`."""
    config = mixture.configs[dataset_name]
    recipe_keys: dict[str, Any] = {"seed": True, "camera": True, "target": True, "data": _CROP_GEOMETRY_KEYS}
    inputs = [
        dataset_name,
        recipe.model_dump(mode="json", include=recipe_keys),
        config.model_dump(mode="json", include={"zoom", "on_heads"})
        | {"camera": config.camera and config.camera.model_dump(mode="json")},
        *(name for name, probability in config.camera_overrides.items() if not probability),
        *recipe.data.get_label_options(config.of or dataset_name).model_dump(mode="json").items(),
        [(sample.image_path.name, sample.count) for sample in mixture.training[config.of or dataset_name].samples],
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]

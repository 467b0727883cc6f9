import pytest
import torch
from safetensors.torch import load_file

from tests.train.support import TINY_OVERRIDES, delete_label_files, have_equal_weights, write_dataset
from train.checkpoint import load_checkpoint
from train.data.batches import BatchDataset, to_rgb
from train.data.feature_cache import IMAGE_KEY, FeatureCache, dequantise_features
from train.data.mixture import load_mixture
from train.evaluation.evaluator import evaluate_model
from train.fit import fit_model
from train.model import EdgeNetwork
from train.recipe import load_recipe

CACHE_OVERRIDES = [
    "cached_crops=64",
    "freeze=[encoder]",
    "data.crop_px=64",
    "data.batch=8",
    "data.sets={}",
    "steps=12",
    "run.precision=fp32",
]


def build_cache(cache_directory, network, data_directory, recipe):
    cache = FeatureCache(cache_directory, network, load_mixture(data_directory, recipe.data, cache_gb=1), recipe)
    cache.write_missing_shards(cache.shards)
    return cache


def test_cached_features_reproduce_network_counts(dot_checkpoint, dot_dataset, tmp_path):
    network = load_checkpoint(dot_checkpoint).network
    cache = build_cache(tmp_path, network, dot_dataset, load_recipe("edge", CACHE_OVERRIDES))
    images = torch.cat([load_file(path)[IMAGE_KEY] for path in tmp_path.rglob("*.safetensors")])
    expected = network(to_rgb(images)).sum((1, 2, 3))
    batches = cache.iterate_batches(range(8), rank=0, process_count=1)
    densities = torch.cat([network.compute_density(network.decode(dequantise_features(batch))) for batch in batches])
    assert sorted(densities.sum((1, 2, 3)).tolist()) == pytest.approx(sorted(expected.tolist()), abs=0.1)


def test_cache_is_reused_only_for_same_crop_settings(dot_checkpoint, dot_dataset, tmp_path, monkeypatch):
    overrides = [*CACHE_OVERRIDES, f"init={dot_checkpoint}", f"run.features={tmp_path / 'features'}"]
    first_path = fit_model("edge", dot_dataset, tmp_path / "a", overrides)
    assert not have_equal_weights(first_path, dot_checkpoint)
    monkeypatch.setattr(EdgeNetwork, "encode", None)
    assert have_equal_weights(first_path, fit_model("edge", dot_dataset, tmp_path / "b", overrides))
    with pytest.raises(TypeError, match="not callable"):
        fit_model("edge", dot_dataset, tmp_path / "c", [*overrides, "camera.grey=1"])


def test_dataset_shards_are_reused_when_other_datasets_change(dot_checkpoint, tmp_path):
    network, file_counts = load_checkpoint(dot_checkpoint).network, []
    for seed, name in enumerate("ab"):
        write_dataset(tmp_path / "data" / name, seed=seed)
    for sets in ("{a: {}, b: {}}", "{a: {weight: 3}, b: {zoom: [1, 1]}}"):
        recipe = load_recipe("edge", [*CACHE_OVERRIDES, f"data.sets={sets}"])
        build_cache(tmp_path / "cache", network, tmp_path / "data", recipe)
        file_counts.append(len(list((tmp_path / "cache").rglob("*.safetensors"))))
    assert file_counts == [4, 6]  # the second recipe adds one shard of a, and one of b with its new zoom


@pytest.mark.parametrize("cached_crops", [0, 64])
def test_student_learns_from_unlabelled_images(dot_checkpoint, tmp_path, cached_crops):
    write_dataset(tmp_path / "data" / "empty", counts=(0, 0, 0))
    delete_label_files(write_dataset(tmp_path / "data" / "plain", seed=1))
    overrides = [
        *TINY_OVERRIDES,
        *("camera={}", "hdsm.share=0", "data.zoom=[1, 1]", "data.paste=0", "data.crop_px=96"),
        *("steps=120", "optimiser.rate=2e-2", f"teacher={dot_checkpoint}", f"cached_crops={cached_crops}"),
        "data.sets={empty: {weight: 0.1, distil: 0}, plain: {unlabelled: true}}",
    ]
    student = fit_model("edge", tmp_path / "data", tmp_path / "run", overrides)
    assert evaluate_model(write_dataset(tmp_path / "test", counts=(0, 4, 8, 12), seed=5), student).metrics.mae < 2


def test_flipped_teacher_crop_stays_aligned_with_density_maps(dot_checkpoint, dot_dataset, tmp_path):
    overrides = ["camera={}", "data.zoom=[1, 1]", "data.flip=1", f"teacher={dot_checkpoint}"]
    recipe = load_recipe("edge", [*CACHE_OVERRIDES, *overrides])
    cache = build_cache(tmp_path, load_checkpoint(dot_checkpoint).network, dot_dataset, recipe)
    mixture = load_mixture(dot_dataset, recipe.data, cache_gb=1)
    batch = BatchDataset(mixture, recipe, sample_teacher_crop=cache.sample_teacher_crop)[0]
    dot_mask = torch.nn.functional.avg_pool2d((batch["augmented"][..., 0] > 200).float(), 8)[:, None]
    for key in ("target", "teacher_density"):
        assert (dot_mask * batch[key]).sum() > 1.5 * (dot_mask * batch[key].flip(3)).sum()

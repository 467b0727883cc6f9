import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from runtime.common.errors import UserError
from runtime.common.images import read_image
from tests.train.support import draw_dots, load_tiny_recipe, write_dataset, write_sample
from train.checkpoint import load_checkpoint
from train.data.augmentations import AUGMENTATIONS, AugmentationConfig, create_views
from train.data.batches import BatchDataset, to_rgb
from train.data.datasets import open_dataset
from train.data.mixture import load_mixture
from train.data.scenes import (
    AnnotatedImage,
    crop_randomly,
    flip_horizontally,
    load_annotated_image,
    paste_patch,
    rotate_and_crop,
)
from train.data.targets import create_density_target
from train.recipe import TargetConfig, load_recipe

BASE_OVERRIDES = ("camera={}", "hdsm.share=0", "data.paste=0", "data.validation_share=0")
UNSCALED_OVERRIDES = ("data.zoom=[1, 1]", "data.aspect=1")
HEAD_LISTS = st.lists(st.tuples(st.floats(-50, 120), st.floats(-50, 120), st.floats(0, 400)), max_size=6)


def create_batch_dataset(directory, *overrides, recipe_name="edge", **dataset_options):
    recipe = load_tiny_recipe(recipe_name, *overrides)
    return BatchDataset(load_mixture(directory, recipe.data, recipe.run.cache_gb), recipe, **dataset_options)


def create_batch(directory, *overrides, recipe_name="edge"):
    """Return the first batch of a tiny recipe with `BASE_OVERRIDES` and `overrides`."""
    return create_batch_dataset(directory, *BASE_OVERRIDES, *overrides, recipe_name=recipe_name)[0]


def create_dot_grid():
    points = np.mgrid[8:96:20, 8:80:20].reshape(2, -1).T
    return AnnotatedImage(draw_dots(points), np.pad(points + 0.5, ((0, 0), (0, 1))))


@given(HEAD_LISTS, st.sampled_from([1, 8]), st.floats(1, 10), st.floats(1, 5))
def test_target_sums_to_head_count_for_any_position(heads, stride, sigma_px, cut_sigmas):
    config = TargetConfig(sigma_px=sigma_px, cut_sigmas=cut_sigmas)
    target = create_density_target(np.reshape(heads, (-1, 3)), (64, 32), stride, config)
    assert target.shape == (32 // stride, 64 // stride)
    assert target.sum().item() == pytest.approx(len(heads), abs=1e-3)


def test_paper_target_is_15x15_gaussian_kernel():
    target = create_density_target(np.array([[20.5, 10.5, 90]]), (64, 32), 1, load_tiny_recipe("paper").target).numpy()
    kernel = cv2.getGaussianKernel(15, 4)
    assert target[3:18, 13:28] == pytest.approx(kernel @ kernel.T, abs=1e-7)


@given(st.integers(0, 10**6), st.floats(0.4, 2.5), st.floats(0.8, 1.25))
def test_heads_stay_aligned_after_zoom_crop_paste_and_flip(seed, zoom, stretch):
    rng, source = np.random.default_rng(seed), create_dot_grid()
    zoom_xy = np.array([zoom * stretch, zoom])
    background, patch = (crop_randomly(source, size_wh, zoom_xy, rng) for size_wh in ((64, 64), (30, 20)))
    crop = flip_horizontally(paste_patch(background, patch, rng))
    assert crop.image.shape == (64, 64, 3)
    dilated = cv2.dilate(crop.image[..., 0], np.ones((2, 2), np.uint8))
    assert all(dilated[int(y), int(x)] > 130 for x, y, _ in crop.heads)


def test_paper_target_counts_border_heads_fractionally(tmp_path):
    write_sample(tmp_path / "a.png", [(50, 50)], (200, 200))
    counts = create_batch(tmp_path, "data.batch=64", recipe_name="paper")["target"].sum((1, 2, 3))
    assert counts.max() == pytest.approx(1, abs=1e-3) and ((counts > 0.1) & (counts < 0.9)).any()


@given(st.floats(-60, 60))
def test_heads_stay_aligned_after_rotation(degrees):
    crop = rotate_and_crop(create_dot_grid(), degrees, (64, 64))
    assert len(crop.heads) > 5 and all(crop.image[int(y), int(x), 0] > 200 for x, y, _ in crop.heads)


def test_derived_dataset_applies_its_own_augmentations(tmp_path):
    write_dataset(tmp_path / "one")
    write_dataset(tmp_path / "unused")
    batch = create_batch(tmp_path, "data.sets={one: {}, foggy: {of: one, camera: {fog: 1}}}")
    assert [image.min().item() > 40 for image in batch["augmented"]] == [False, False, True, True]


def test_dataset_disables_augmentation_with_zero_and_inherits_absent_key(tmp_path):
    write_dataset(tmp_path / "one")
    write_dataset(tmp_path / "unused")
    sets = "data.sets={one: {camera: {fog: 0}}, foggy: {of: one, camera: {blur: 0}}}"
    batch = create_batch(tmp_path, "camera.fog=1", sets)
    assert [image.min().item() > 40 for image in batch["augmented"]] == [False, False, True, True]


@pytest.mark.parametrize(("zoom", "is_unscaled"), [("[0.7, 2]", True), ("[1.5, 2]", False)])
def test_unscaled_applies_only_if_zoom_range_includes_1(tmp_path, zoom, is_unscaled):
    write_dataset(tmp_path / "set", counts=(20, 30))
    batch = create_batch(tmp_path / "set", "data.unscaled=1", f"data.sets={{set: {{zoom: {zoom}}}}}")
    assert (batch["augmented"].unique().tolist() == [40, 255]) == is_unscaled


def test_top_and_centre_heads_are_sampled_at_similar_rates(tmp_path):
    occurrences = {}
    for name, y in (("top", 2), ("centre", 128)):
        write_sample(tmp_path / name / "a.png", [(32, y)], (64, 256))
        occurrences[name] = create_batch(tmp_path / name, *UNSCALED_OVERRIDES, "data.batch=400")["target"].sum().item()
    assert occurrences["top"] > 0.45 * occurrences["centre"] > 20


def test_on_heads_crop_always_contains_a_head(tmp_path):
    write_sample(tmp_path / "set" / "a.png", [(899, 3)], (900, 700))
    batch = create_batch(tmp_path / "set", "data.sets={set: {on_heads: 1}}", "data.tilt=0", "data.batch=32")
    assert batch["target"].sum((1, 2, 3)).tolist() == pytest.approx([1] * 32, abs=1e-3)


@pytest.mark.parametrize("count", [0, 1, 2, 3])
@pytest.mark.parametrize(("hdsm_probability", "copy_count"), [(0, 1), (1, 2)])
def test_target_sums_to_label_count_after_zoom_and_hdsm(tmp_path, count, hdsm_probability, copy_count):
    """The image and the shift are small enough for every crop to contain every head."""
    write_sample(tmp_path / "a.png", [(10, 0), (12, 19.9), (11, 400)][:count], (24, 20))
    batch = create_batch(tmp_path, f"hdsm.share={hdsm_probability}", "hdsm.shift_px=4", "data.zoom=[0.6, 2]")
    assert batch["target"].sum((1, 2, 3)).tolist() == pytest.approx([count * copy_count] * 4, abs=1e-3)


def test_hdsm_blends_heads_at_half_opacity_and_labels_both_copies(tmp_path):
    write_sample(tmp_path / "a.png", [(28.5, 36.5)], (80, 64))
    batch = create_batch(tmp_path, *UNSCALED_OVERRIDES, "hdsm.share=1", "data.flip=0")
    assert batch["augmented"][0, 36, [12, 20, 28], 0].tolist() == [148, 40, 148]
    assert sorted(batch["target"][0, 0, 4].topk(2).indices.tolist()) == [1, 3]


@pytest.mark.parametrize(
    "overrides",
    [
        ("data.sets={real: {weight: 3, hdsm: 0}, doubled: {weight: 1}}", "hdsm.share=1"),
        ("data.sets={real: {weight: 3}, doubled: {weight: 1, hdsm: 1}}",),
    ],
)
def test_dataset_hdsm_overrides_recipe_probability(tmp_path, overrides):
    write_dataset(tmp_path / "real", [1, 1])
    write_dataset(tmp_path / "doubled", [1, 1])
    assert create_batch(tmp_path, *overrides)["is_simulated"].tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "expected_message"),
    [
        ("paper", [], "data.sets.B.hdsm needs method count"),
        ("large", ["cached_crops=64", "freeze=[encoder]"], "cached_crops=64 does not support HDSM"),
    ],
)
def test_dataset_hdsm_is_rejected_where_unsupported(recipe_name, overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_recipe(recipe_name, ["data.sets.B.hdsm=0.5", *overrides])


def test_every_batch_has_dataset_proportions_and_teacher_weights(tmp_path):
    for name in ("one", "other", "unlisted"):
        write_dataset(tmp_path / name, [1, 1])
    sets_override = "data.sets={one: {weight: 3, distil: 1}, other: {weight: 1, distil: 0}}"
    dataset = create_batch_dataset(tmp_path, *BASE_OVERRIDES, sets_override, "teacher=edge", "data.batch=8")
    assert [dataset[step]["teacher_weight"].sum().item() for step in range(5)] == [6] * 5
    assert "unlisted" not in dataset.mixture.description


def test_missing_dataset_is_rejected(tmp_path):
    write_dataset(tmp_path / "single", [1])
    write_dataset(tmp_path / "empty", [0])
    with pytest.raises(UserError, match="no data set jhu, only empty, single"):
        create_batch_dataset(tmp_path)


def test_min_people_excludes_images_with_lower_counts(dot_dataset):
    def load_sampler(min_people):
        sets_override = f"data.sets={{dots: {{min_people: {min_people}}}}}"
        return create_batch_dataset(dot_dataset, *BASE_OVERRIDES, sets_override).mixture.samplers["dots"]

    assert sorted(sample.count for sample in load_sampler(8).samples) == [8, 9, 12]
    with pytest.raises(UserError, match="min_people is 13, and no image has that many"):
        load_sampler(13)


def test_crops_do_not_depend_on_processes_workers_or_cache(dot_dataset):
    expected = create_batch_dataset(dot_dataset)[3]
    rank1_batch = create_batch_dataset(dot_dataset, rank=1, process_count=2)[3]
    uncached_dataset = create_batch_dataset(dot_dataset, "run.cache_gb=0")
    (uncached_batch,) = uncached_dataset.iterate_batches(range(3, 4), worker_count=1, pin_memory=False)
    for key, tensor in expected.items():
        assert tensor[1::2].equal(rank1_batch[key]) and tensor.equal(uncached_batch[key])
    assert not expected["augmented"].equal(create_batch_dataset(dot_dataset, "seed=1")[3]["augmented"])


@pytest.mark.parametrize("key", list(AugmentationConfig.model_fields))
def test_augmentation_changes_output_without_modifying_input(key):
    image = cv2.resize(np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8), (96, 64))
    original = image.copy()
    for seed in range(6):
        clean, augmented = create_views(image, AugmentationConfig(**{key: 1}), np.random.default_rng(seed))
        assert (augmented.shape, augmented.dtype) == (original.shape, np.uint8)
        assert 0.3 < np.corrcoef(augmented.ravel(), original.ravel())[0, 1] < 1
        assert np.array_equal(image, original)
        assert np.array_equal(clean, original if key in AUGMENTATIONS else augmented)


def test_heads_stay_aligned_in_exif_rotated_greyscale_oversized_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise
    Image.fromarray(np.rot90(draw_dots([(80, 20)])[..., 0])).save(tmp_path / "a.JPG", exif=exif)
    (tmp_path / "a.json").write_text(json.dumps({"points": [[80, 20], [500, -9]], "head_px": [8, 0]}))
    image, heads = load_annotated_image(open_dataset(tmp_path).load_samples("all")[0], max_side=48)
    assert image.shape == (40, 48, 3)
    assert heads == pytest.approx(np.array([[40, 10, 4], [48, 0, 0]]), abs=0.02)
    assert image[10, 40, 0] > 200


def test_one_pixel_image_produces_valid_crops(tmp_path):
    write_sample(tmp_path / "a.png", [(0, 0)], (1, 1))
    assert create_batch(tmp_path)["target"].sum().item() == pytest.approx(4, abs=1e-3)


def test_corrupt_image_is_reported_before_training(tmp_path):
    path = write_dataset(tmp_path) / "7.png"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"7\.png is corrupt"):
        create_batch_dataset(tmp_path, "run.cache_gb=0")


@torch.no_grad()
def test_training_and_inference_preprocessing_match(tmp_path):
    path = tmp_path / "a.png"
    write_sample(path, [], (64, 64))
    cv2.imwrite(str(path), np.random.default_rng(0).integers((90, 180, 255), size=(64, 64, 3), dtype=np.uint8))
    images = create_batch(tmp_path, *UNSCALED_OVERRIDES, "data.flip=0")["augmented"]
    network = load_checkpoint().network
    assert torch.allclose(network(to_rgb(images))[0, 0], network.predict(read_image(path)), rtol=1e-3, atol=1e-9)

import json

import cv2
import numpy as np
import pytest

from runtime.common.errors import UserError
from tests.train.support import write_sample
from train.data import textures
from train.data.backgrounds import IMAGE_SIDE_PX
from train.data.datasets import open_dataset
from train.data.synthetic import generate_datasets

BACKGROUND_LEVEL = 40
PERSON_POLYGON = [30, 10, 60, 10, 60, 110, 30, 110]


@pytest.fixture
def data_directory(tmp_path):
    """Return a directory with a flat background, and one white rectangle that is labelled as a person."""
    write_sample(tmp_path / "empty" / "train" / "0.png", [])
    person_path = tmp_path / "single" / "train" / "0007.png"
    person_path.parent.mkdir(parents=True)
    cv2.imwrite(str(person_path), np.full((120, 96, 3), 255, np.uint8))
    person_path.with_suffix(".json").write_text(json.dumps({"points": [[45, 20]], "head_px": [20]}))
    annotations = [
        {"image_id": 7, "category_id": 1, "segmentation": [PERSON_POLYGON]},
        {"image_id": 7, "category_id": 18, "segmentation": [[0, 0, 9, 0, 9, 9]]},
        {"image_id": 7, "category_id": 1, "segmentation": {"counts": [], "size": [120, 96]}},
    ]
    (tmp_path / "coco.json").write_text(json.dumps({"annotations": annotations}), "utf-8-sig")
    return tmp_path


def load_samples(directory):
    return open_dataset(directory).load_samples("all")


def test_every_label_of_a_pasted_image_is_on_a_pasted_person(data_directory):
    generate_datasets(data_directory, data_directory / "coco.json", image_count=8)
    samples = load_samples(data_directory / "pasted")
    head_levels = [
        sample.load_image()[int(y), int(x)].mean() for sample in samples for x, y, _ in sample.heads.tolist()
    ]
    assert len(samples) == 8 and len(head_levels) > 16
    assert np.mean(np.abs(np.subtract(head_levels, BACKGROUND_LEVEL)) > 10) > 0.9  # a few heads are darkened


def test_textures_need_no_annotations_and_are_reproducible(data_directory):
    generate_datasets(data_directory, None, image_count=8)
    samples = load_samples(data_directory / "textures")
    contents = [sample.image_path.read_bytes() for sample in samples]
    assert [sample.count for sample in samples] == [0, 0]
    assert not (data_directory / "pasted").exists()
    generate_datasets(data_directory, data_directory / "coco.json", image_count=8)
    assert [sample.image_path.read_bytes() for sample in samples] == contents


def test_every_texture_generator_returns_a_colour_image_of_the_same_size(data_directory):
    for generate_image in textures.GENERATORS:
        image = generate_image(np.random.default_rng(0), [data_directory / "empty" / "train" / "0.png"])
        assert image.shape == (IMAGE_SIDE_PX, IMAGE_SIDE_PX, 3) and np.isfinite(image).all()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("coco.json", "people", "is not a COCO file with masks"),
        ("coco.json", '{"annotations": [{"image_id": 7, "caption": "a"}]}', "is not a COCO file with masks"),
        ("coco.json", '{"annotations": []}', "has no person mask for 0007.png"),
        ("single/train/0007.json", '{"points": [[45, 20]]}', "exactly one head with a head_px"),
    ],
)
def test_invalid_input_is_reported_before_any_image_is_written(data_directory, file_name, content, message):
    (data_directory / file_name).write_text(content)
    with pytest.raises(UserError, match=message):
        generate_datasets(data_directory, data_directory / "coco.json", image_count=4)
    assert not list(data_directory.rglob("*.jpg"))

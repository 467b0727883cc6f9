"""Tests of the public dataset layouts and the label formats."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.io import savemat

from runtime.common.errors import UserError
from tests.train.support import draw_dots, write_dataset
from train.data.datasets import find_datasets, open_dataset

POINTS = [[10.0, 20.0], [30.0, 40.0], [50.0, 60.0]]


def write_blank_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), draw_dots([]))


def write_label_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_shanghaitech(root, points, label_directory="ground_truth"):
    for split in ("train_data", "test_data"):
        write_blank_image(root / split / "images" / "IMG_1.jpg")
        (root / split / label_directory).mkdir()
        info = np.empty((1, 1), object)
        info[0, 0] = {"location": np.array(points), "number": len(points)}
        savemat(root / split / label_directory / "GT_IMG_1.mat", {"image_info": info})


def write_qnrf(root, points):
    for split in ("Train", "Test"):
        write_blank_image(root / split / "img_0001.jpg")
        savemat(root / split / "img_0001_ann.mat", {"annPoints": np.array(points)})


def write_rgbt(root, points):
    write_label_file(root / "bright_list.json", ["1162_RGB.jpg"])
    for split in ("train", "val", "test"):
        for number in (1162, 2000):
            write_blank_image(root / split / f"{number}_RGB.jpg")
            write_blank_image(root / split / f"{number}_T.jpg")
            write_label_file(root / split / f"{number}_GT.json", {"points": points, "count": len(points)})


def write_nwpu(root, points):
    for number, split in enumerate(("train", "val", "test"), 1):
        write_blank_image(root / f"images_part{number}" / f"000{number}.jpg")
        write_label_file(root / f"{split}.txt", f"000{number} 1 1\n")
        if split != "test":
            boxes = [[x - 3, y - 5, x + 3, y + 5] for x, y in points]
            write_label_file(root / "jsons" / f"000{number}.json", {"points": points, "boxes": boxes})


def write_jhu(root, points):
    for split in ("train", "val", "test"):
        write_blank_image(root / split / "images" / "0001.jpg")
        write_label_file(root / split / "gt" / "0001.txt", "".join(f"{x:g} {y:g} 6 10 1 0\n" for x, y in points))
        write_label_file(root / split / "image_labels.txt", "0001,3,street,0,0\n")


@pytest.mark.parametrize("head_count", [0, 1, 3])
@pytest.mark.parametrize(
    ("directory_name", "write_layout", "name", "head_px"),
    [
        ("ShanghaiTech/part_A_final", write_shanghaitech, "A", 0),
        ("part_B", lambda root, points: write_shanghaitech(root, points, "ground-truth"), "B", 0),
        ("UCF-QNRF_ECCV18", write_qnrf, "QNRF", 0),
        ("RGBT-CC-CVPR2021", write_rgbt, "RGBT-CC", 0),
        ("NWPU-Crowd", write_nwpu, "NWPU", 8),
        ("jhu_crowd_v2.0", write_jhu, "JHU", 8),
    ],
)
def test_public_layouts_are_detected_and_parsed(tmp_path, directory_name, write_layout, name, head_px, head_count):
    write_layout(tmp_path / directory_name, POINTS[:head_count])
    write_blank_image(tmp_path / "figure.png")
    dataset = open_dataset(tmp_path)
    assert dataset.name == name
    for split in ("train", dataset.scoring_split):
        (sample,) = dataset.load_samples(split)
        assert sample.heads.tolist() == [[*point, head_px] for point in POINTS[:head_count]]


def test_open_dataset_accepts_one_split_and_rejects_multiple_datasets(tmp_path):
    write_shanghaitech(tmp_path / "part_A", POINTS)
    write_shanghaitech(tmp_path / "part_B", POINTS)
    assert open_dataset(tmp_path / "part_B" / "test_data").load_samples("all")[0].count == 3
    with pytest.raises(UserError, match=r"2 data sets.*part_A.*part_B"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [(Path.unlink, "is missing"), (lambda path: path.write_text("x"), "cannot be")],
)
def test_missing_or_corrupt_label_file_is_reported(tmp_path, corrupt_file, expected_message):
    write_qnrf(tmp_path, POINTS)
    write_blank_image(tmp_path / "Test" / "img_0002.jpg")
    (labels := tmp_path / "Test" / "img_0002_ann.mat").touch()
    corrupt_file(labels)
    with pytest.raises(UserError, match=rf"img_0002_ann\.mat {expected_message}"):
        open_dataset(tmp_path).load_samples("test")


def test_validation_split_depends_only_on_file_names(tmp_path):
    train, val = open_dataset(write_dataset(tmp_path / "here" / "train")).load_train_and_val(0.3)
    relocated_val = open_dataset(write_dataset(tmp_path / "there" / "train", seed=1).parent).load_samples("val", 0.3)
    assert (len(train), len(val), len({sample.image_path for sample in train + val})) == (7, 3, 10)
    assert [sample.image_path.name for sample in val] == [sample.image_path.name for sample in relocated_val]


def test_dataset_without_train_split_is_rejected_for_training(tmp_path):
    write_dataset(tmp_path / "test")
    with pytest.raises(UserError, match="no labelled train split"):
        open_dataset(tmp_path).load_train_and_val(0)


def create_labelme_shape(shape_type, *points):
    return {"label": "head", "shape_type": shape_type, "points": points}


def test_labelme_shapes_are_converted_to_heads(tmp_path):
    write_blank_image(tmp_path / "Café 1.PNG")
    shapes = [
        create_labelme_shape("point", [1, 2]),
        create_labelme_shape("rectangle", [20, 30], [10, 10]),
        create_labelme_shape("circle", [40, 40], [43, 44]),
    ]
    content = json.dumps({"shapes": shapes, "imageWidth": 96, "imageHeight": 80})
    (tmp_path / "café 1.JSON").write_text(content, "utf-8-sig")
    assert open_dataset(tmp_path).load_samples("all")[0].heads.tolist() == [[1, 2, 0], [15, 20, 15], [40, 40, 10]]


def test_ignore_box_removes_heads_and_masks_pixels(tmp_path):
    write_blank_image(tmp_path / "a.png")
    write_blank_image(tmp_path / "b.png")
    box = create_labelme_shape("rectangle", [60, 50], [30, 20]) | {"label": "Ignore"}
    write_label_file(
        tmp_path / "a.json",
        {"shapes": [create_labelme_shape("point", [1, 2]), create_labelme_shape("point", [40, 40]), box]},
    )
    write_label_file(tmp_path / "b.json", {"points": [[1, 2], [40, 40]], "ignore": [[30, 20, 60, 50]]})
    for sample in open_dataset(tmp_path).load_samples("all"):
        assert (sample.count, sample.heads.tolist()) == (1, [[1, 2, 0]])
        assert (sample.load_image()[..., 0] == 114).sum() == 900


def test_cvat_shapes_are_converted_to_heads(tmp_path, caplog):
    write_blank_image(tmp_path / "images" / "a.jpg")
    write_blank_image(tmp_path / "images" / "b.jpg")
    write_label_file(
        tmp_path / "annotations.xml",
        """<annotations><version>1.1</version><meta/>
        <image id="0" name="a.jpg" width="96" height="80">
          <points label="head" points="1.5,2;3,4"/><box label="Head" xtl="10" ytl="10" xbr="20" ybr="30"/>
          <box label="ignore" xtl="50" ytl="50" xbr="70" ybr="70"/><tag label="day"/>
        </image>
        <image id="1" name="camera/b.jpg" width="96" height="80"/></annotations>""",
    )
    first, second = open_dataset(tmp_path).load_samples("all")
    assert (first.heads.tolist(), second.count) == ([[1.5, 2, 0], [3, 4, 0], [15, 20, 15]], 0)
    assert "1 of 2 images have no annotations" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.json", "{", r"a\.json cannot be read"),
        ("a.json", {"heads": []}, "no 'points'"),
        ("a.json", {"points": [[1, 2, 3, 4]]}, "pairs"),
        ("a.json", '{"points": [[1, NaN]]}', "not a number"),
        ("a.json", {"points": [[1, 2]], "head_px": [1, 2]}, "1 points but 2 head sizes"),
        ("a.json", {"shapes": [create_labelme_shape("polygon", [1, 2])]}, "has a polygon"),
        (
            "a.json",
            {
                "shapes": [
                    create_labelme_shape("point", [1, 2]),
                    create_labelme_shape("point", [3, 4]) | {"label": "car"},
                ]
            },
            "car, head",
        ),
        ("a.json", {"points": [], "ignore": [1, 2, 3]}, "boxes"),
        ("a.json", {"shapes": [], "imageWidth": 80, "imageHeight": 96}, "annotates a 80x96 image"),
        ("b.json", {"points": []}, r"a\.jpg has no labels"),
        ("notes.md", "", "no labels for its images"),
        ("annotations.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("annotations.xml", '<annotations><image name="c.jpg"/></annotations>', r"labels c\.jpg"),
    ],
)
def test_invalid_labels_raise_error_with_cause(tmp_path, name, content, expected_message):
    write_blank_image(tmp_path / "a.jpg")
    write_blank_image(tmp_path / "b.jpg")
    write_label_file(tmp_path / name, content)
    with pytest.raises(UserError, match=expected_message):
        open_dataset(tmp_path).load_samples("all")


@pytest.mark.data
def test_shanghaitech_counts_match_published_totals(data_root):
    sets = find_datasets(data_root / "ShanghaiTech")
    assert {dataset.name: sum(sample.count for sample in dataset.load_samples("all")) for dataset in sets} == {
        "A": 241677,
        "B": 88488,
    }

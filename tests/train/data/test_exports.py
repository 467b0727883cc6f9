"""Tests of the exports of annotation tools, in the layouts and with the keys that each tool writes."""

import json

import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.common.images import write_image
from train.data.datasets import find_datasets, open_dataset
from train.data.label_options import LabelOptions

WIDTH, HEIGHT = 200, 100
HEAD_BOXES = {"train": [(10, 20, 20, 30), (100, 50, 120, 70)], "val": [(40, 40, 50, 50)]}
EXPECTED_HEADS = {"train": [[15, 25, 10], [110, 60, 20]], "val": [[45, 45, 10]]}
BAG_BOX = (150, 10, 190, 90)
HEAD_OPTIONS = LabelOptions(label=("Head",))


def write_files(root, files):
    """Write each of `files` under `root`: a blank image for None, JSON for a list or dict, and otherwise text."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(path, np.zeros((HEIGHT, WIDTH, 3), np.uint8))
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def load_heads(root, split="all", options=None):
    return [sample.heads.round(2).tolist() for sample in open_dataset(root, options).load_samples(split)]


def list_objects(split):
    return [(0, BAG_BOX), *((1, box) for box in HEAD_BOXES[split])]


def create_coco(file_name, objects, labels=("bag", "head"), **annotation_keys):
    return {
        "categories": [{"id": index, "name": label} for index, label in enumerate(labels)],
        "images": [{"id": 0, "file_name": file_name, "width": WIDTH, "height": HEIGHT}],
        "annotations": [
            {"image_id": 0, "category_id": index, "bbox": [left, top, right - left, bottom - top], **annotation_keys}
            for index, (left, top, right, bottom) in objects
        ],
    }


def create_yolo(objects, suffix=""):
    return "".join(
        f"{index} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} "
        f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}{suffix}\n"
        for index, (left, top, right, bottom) in objects
    )


def create_cvat_image(subset, objects):
    boxes = "".join(
        f'<box label="{("bag", "head")[index]}" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
        for index, (left, top, right, bottom) in objects
    )
    return f'<image name="a.jpg" subset="{subset}" width="{WIDTH}" height="{HEIGHT}">{boxes}</image>'


def create_task(url, *values, **annotation_keys):
    results = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return {"id": 1, "data": {"image": url}, "annotations": [{"result": results, **annotation_keys}]}


def create_point_value(x, y):
    return {"x": x, "y": y, "width": 0.4, "keypointlabels": ["head"]}


def create_roboflow_coco(split, name):
    return {f"{name}/a.jpg": None, f"{name}/_annotations.coco.json": create_coco("a.jpg", list_objects(split))}


def create_cvat_coco(split, name):
    coco = create_coco("a.jpg", list_objects(split))
    return {f"images/{name.title()}/a.jpg": None, f"annotations/instances_{name.title()}.json": coco}


def create_official_coco(split, _name):
    return {
        f"{split}2017/a.jpg": None,
        f"annotations/instances_{split}2017.json": create_coco("a.jpg", list_objects(split)),
        f"annotations/captions_{split}2017.json": {"images": [], "annotations": [{"caption": "A street"}]},
    }


def create_roboflow_yolo(split, name):
    return {
        "data.yaml": "train: ../train/images\nval: ../valid/images\n\nnc: 2\nnames: ['bag', 'head']\n",
        "README.roboflow.txt": "Exported via roboflow.com",
        f"{name}/images/a_jpg.rf.12ab.jpg": None,
        f"{name}/labels/a_jpg.rf.12ab.txt": create_yolo(list_objects(split)),
    }


def create_ultralytics_pose(split, _name):
    return {
        "people.yaml": "path: ./\nkpt_shape: [1, 2]\nnames:\n  0: bag\n  1: head\n",
        f"{split}.txt": f"data/images/{split}/day/a.jpg\n",
        f"images/{split}/day/a.jpg": None,
        f"labels/{split}/day/a.txt": create_yolo(list_objects(split), " 0.5 0.5"),
    }


def create_darknet(split, name):
    return {
        "obj.names": "bag\nhead\n",
        f"{name}.txt": f"data/obj_{name}_data/0.jpg\n",
        f"obj_{name}_data/0.jpg": None,
        f"obj_{name}_data/0.txt": create_yolo(list_objects(split)),
    }


def create_cvat_project(_split, name):
    images = create_cvat_image("Train", list_objects("train")) + create_cvat_image("Valid", list_objects("val"))
    return {"annotations.xml": f"<annotations>{images}</annotations>", f"images/{name.title()}/a.jpg": None}


@pytest.mark.parametrize(
    "create_files",
    [
        create_roboflow_coco,
        create_cvat_coco,
        create_official_coco,
        create_roboflow_yolo,
        create_ultralytics_pose,
        create_darknet,
        create_cvat_project,
    ],
)
def test_export_with_equal_file_names_in_two_splits_is_read(tmp_path, caplog, create_files):
    root = write_files(tmp_path / "export", create_files("train", "train") | create_files("val", "valid"))
    assert [dataset.root for dataset in find_datasets(tmp_path)] == [root]
    for split, expected_heads in EXPECTED_HEADS.items():
        assert load_heads(root, split, HEAD_OPTIONS) == [expected_heads]
    assert "other labels (bag) are not counted" in caplog.text
    with pytest.raises(UserError, match=r"2 labels \(bag, head\).*--label"):
        load_heads(root)
    with pytest.raises(UserError, match="no label person, only bag, head"):
        load_heads(root, options=LabelOptions(label=("person",)))


def test_cvat_subsets_that_are_not_splits_are_all_read(tmp_path):
    images = create_cvat_image("default", list_objects("val")) + create_cvat_image("Train", list_objects("train"))
    files = {"annotations.xml": f"<annotations>{images}</annotations>", "images/default/a.jpg": None}
    with pytest.raises(UserError, match="two different annotations"):
        load_heads(write_files(tmp_path, files), options=HEAD_OPTIONS)
    write_files(tmp_path, {"images/Train/a.jpg": None})
    assert load_heads(tmp_path, options=HEAD_OPTIONS) == [EXPECTED_HEADS["val"], EXPECTED_HEADS["train"]]


def test_yolo_polygons_duplicates_and_background_images(tmp_path):
    rows = "0 0.1 0.1 0.2 0.1 0.15 0.3\r\n\r\n0 0.5 0.5 0.1 0.2 7\n0 0.5 0.5 0.1 0.2 7"
    write_files(tmp_path, {"images/a b.jpg": None, "images/c.jpg": None, "labels/0a1b2c3d-a_b.txt": rows})
    assert load_heads(tmp_path) == [[[30, 20, 20], [100, 50, 20]], []]


def test_yolo_class_list_outside_dataset_is_not_used(tmp_path):
    files = {"data.yaml": "names: [car]", "set/images/a.jpg": None, "set/labels/a.txt": "1 0.5 0.5 0.1 0.2"}
    assert load_heads(write_files(tmp_path, files) / "set") == [[[100, 50, 20]]]


def test_yolo_split_without_label_files_is_not_read_as_empty(tmp_path):
    write_files(tmp_path, create_ultralytics_pose("train", "train") | {"images/test/a.jpg": None})
    with pytest.raises(UserError, match="no labels"):
        load_heads(tmp_path, "test", HEAD_OPTIONS)


@pytest.mark.parametrize(
    ("url", "file_name"),
    [
        ("/data/upload/1/0a1b2c3d-my_photo_1.jpg", "my photo (1).jpg"),
        ("/data/upload/1/0a1b2c3d-a.jpg", "images/99887766__0a1b2c3d-a.jpg"),
        ("/data/local-files/?d=hall%5Ccaf%C3%A9+1.jpg", "café+1.jpg"),
        ("https://example.com/hall/a%20b.jpg?signature=1", "a b.jpg"),
    ],
)
def test_label_studio_image_urls_are_resolved(tmp_path, url, file_name):
    write_files(tmp_path, {file_name: None, "project-1.json": [create_task(url, create_point_value(10, 30))]})
    assert load_heads(tmp_path) == [[[20, 30, 0]]]


def test_label_studio_json_and_json_min_give_equal_heads(tmp_path):
    rectangle = {"x": 50, "y": 50, "width": 10, "height": 20, "rotation": 90}
    values = [
        rectangle,
        rectangle | {"labels": ["head"]},
        {"x": 10, "y": 20, "radiusX": 2, "radiusY": 4, "ellipselabels": ["head"]},
    ]
    task = create_task("a.jpg", *values, {"choices": ["day"]})
    task["annotations"].append({"result": [], "was_cancelled": True})
    regions = [value | {"original_width": WIDTH, "original_height": HEIGHT} for value in values]
    record = {"image": "a.jpg", "annotation_id": 1, "box": regions[:1], "label": regions[1:], "light": "day"}
    for content in (task, record):
        write_files(tmp_path, {"a.jpg": None, "export.json": [content]})
        assert load_heads(tmp_path) == [[[90, 60, 20], [20, 20, 8]]]


def test_coco_crowd_region_is_blanked(tmp_path):
    coco = create_coco("a.jpg", [(1, box) for box in HEAD_BOXES["train"]])
    coco["annotations"][1]["iscrowd"] = 1
    (sample,) = open_dataset(write_files(tmp_path, {"a.jpg": None, "coco.json": coco})).load_samples("all")
    assert (sample.count, sample.ignore_boxes.tolist()) == (1, [[100, 50, 120, 70]])


@pytest.mark.parametrize(
    ("label", "box", "boxes", "expected_head", "expected_message"),
    [
        ("person", (50, 10, 70, 90), None, [60, 15, 10], "read as whole bodies"),
        ("0", (50, 10, 90, 90), None, [70, 17, 14], "read as whole bodies"),
        ("person", (50, 10, 70, 32), None, [60, 21, 21], "read as heads"),
        ("person", (50, 10, 70, 30), "body", [60, 13.5, 7], "read as whole bodies"),
        ("person", (50, 10, 70, 90), "head", [60, 50, 50], ""),
        ("head", (50, 10, 70, 50), None, [60, 30, 30], ""),
    ],
)
def test_head_position_depends_on_box_content(tmp_path, caplog, label, box, boxes, expected_head, expected_message):
    write_files(tmp_path, {"a.jpg": None, "coco.json": create_coco("a.jpg", [(0, box)], [label])})
    assert load_heads(tmp_path, options=LabelOptions(boxes=boxes)) == [[expected_head]]
    assert expected_message in caplog.text if expected_message else not caplog.text


SQUARE_BOX = (0, 0, 20, 20)
CONFLICTING_TASKS = [create_task("a.jpg", create_point_value(1, 2)), create_task("a.jpg")]
KEYPOINT_CATEGORY = {"id": 0, "name": "default", "supercategory": "default", "keypoints": ["head"]}


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"c.json": '{"images": ['}, r"c\.json cannot be read"),
        ({"c.json": create_coco("b.jpg", [(1, SQUARE_BOX)])}, r"labels b\.jpg"),
        ({"c.json": create_coco("a.jpg", [(2, SQUARE_BOX)])}, "category_id 2"),
        ({"c.json": create_coco("a.jpg", [(0, SQUARE_BOX)])}, r"2 labels \(bag, head\)"),
        ({"c.json": create_coco("a.jpg", [(1, SQUARE_BOX)], iscrowd=1)}, "iscrowd"),
        ({"c.json": create_coco("a.jpg", [(1, (*BAG_BOX[:3], 130))])}, "heads or whole bodies.*--boxes"),
        ({"c.json": create_coco("a.jpg", [(0, SQUARE_BOX)] * 2 + [(0, BAG_BOX)], ["person"])}, "--boxes"),
        ({"c.json": create_coco("a.jpg", [(0, (0, 0, 20, 36))], ["0"])}, "heads or whole bodies"),
        ({"c.json": create_coco("a.jpg", [])}, "omit points"),
        ({"c.json": create_coco("a.jpg", []) | {"categories": [KEYPOINT_CATEGORY]}}, "export the project as JSON"),
        ({"c.json": CONFLICTING_TASKS}, "two different annotations"),
        ({"c.json": [create_task("a.jpg", was_cancelled=True)]}, "no task has a submitted annotation"),
        ({"labels/a.txt": "\n0 50 50 10 10"}, "line 2: the coordinate 50 is not a fraction"),
        ({"labels/a.txt": "0 0,5 0,5 0,1 0,1"}, "line 1.*0,5"),
        ({"labels/a.txt": "0 0.5 0.5"}, "3 values"),
        ({"labels/a.txt": "1 0.5 0.5 0.1 0.1", "classes.txt": "head"}, "class 1 is not in"),
        ({"labels/b.txt": "0 0.5 0.5 0.1 0.1"}, r"b\.txt matches no image"),
    ],
)
def test_invalid_export_raises_error_with_cause(tmp_path, files, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_heads(write_files(tmp_path, files | {"images/a.jpg": None}))

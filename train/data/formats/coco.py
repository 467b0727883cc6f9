"""The reader for COCO annotation files, as the COCO data set, Roboflow, CVAT and Label Studio write them."""

import re
from pathlib import Path
from typing import Any

from runtime.common.errors import UserError
from train.data.file_names import ImageNameIndex
from train.data.formats.shapes import (
    ImageAnnotation,
    Shape,
    ShapeKind,
    check_has_shapes,
    check_image_size,
    compute_bounds,
    create_point,
)


def is_coco(content: Any) -> bool:
    """Return whether the parsed JSON `content` is a COCO file of objects, as opposed to captions or an image list."""
    if not (isinstance(content, dict) and content.keys() >= {"images", "annotations"}):
        return False
    return not any("caption" in entry for entry in content["annotations"][:1])


def get_subset_name(path: Path) -> str:
    """Return the subset that the name of the file `path` refers to, such as `train` for instances_train.json."""
    return re.sub(r"^(instances|person_keypoints|captions|annotations)_", "", path.stem)


def parse_coco(content: dict[str, Any], path: Path, name_index: ImageNameIndex) -> list[ImageAnnotation]:
    """Return an annotation for each image that `content` lists, including those without objects."""
    if any(_is_label_studio_keypoint_category(category) for category in content["categories"]):
        raise UserError(
            f"{path} is Label Studio's COCO export of key points, which keeps one point per label and image",
            "export the project as JSON",
        )
    labels_by_id = {str(category["id"]): str(category["name"]) for category in content["categories"]}
    labels = list(labels_by_id.values())
    subset = get_subset_name(path)
    annotations: dict[str, ImageAnnotation] = {}
    for image in content["images"]:
        image_path = name_index.resolve_exported_name(image["file_name"], path, subset)
        check_image_size(image_path, image.get("width"), image.get("height"))
        annotation = annotations.setdefault(str(image["id"]), ImageAnnotation(image_path, path, [], labels))
        if annotation.image_path != image_path:
            raise ValueError(f"{annotation.image_path.name} and {image_path.name} both have the id {image['id']}")
    for entry in content["annotations"]:
        image_id, category_id = str(entry["image_id"]), str(entry["category_id"])
        if image_id not in annotations:
            raise ValueError(f"an annotation has image_id {image_id}, which is not in images")
        if category_id not in labels_by_id:
            raise ValueError(f"an annotation has category_id {category_id}, which is not in categories")
        annotations[image_id].shapes.append(_parse_shape(entry, labels_by_id[category_id]))
    check_has_shapes(list(annotations.values()), path)
    return list(annotations.values())


def _is_label_studio_keypoint_category(category: dict[str, Any]) -> bool:
    return category["name"] == category.get("supercategory") == "default" and "keypoints" in category


def _parse_shape(entry: dict[str, Any], label: str) -> Shape:
    """Return the only key point of `entry` if it has exactly one, and otherwise its box."""
    keypoints = entry.get("keypoints") or []
    if len(keypoints) == 3 and keypoints[2]:
        return create_point(label, float(keypoints[0]), float(keypoints[1]))
    if len(entry["bbox"]) != 4:
        raise ValueError(f"a bbox is {entry['bbox']}, and not [x, y, width, height]")
    left, top, width, height = map(float, entry["bbox"])
    is_ignored = int(entry.get("iscrowd") or 0) or int(entry.get("ignore") or 0)
    kind = ShapeKind.CROWD if is_ignored else ShapeKind.RECTANGLE
    return Shape(label, kind, compute_bounds((left, left + width), (top, top + height)))

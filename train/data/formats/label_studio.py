"""The reader for Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from runtime.common.images import is_image, read_image_size
from train.data.file_names import ImageNameIndex
from train.data.formats.shapes import (
    ImageAnnotation,
    Shape,
    ShapeKind,
    check_image_size,
    create_ellipse,
    create_point,
    rotate_box,
)

_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle")

Region = dict[str, Any]
"""The `value` of one result, merged with the result's `id`, `original_width` and `original_height`."""


def is_label_studio(content: Any) -> bool:
    """Return whether the parsed JSON `content` is a list of Label Studio tasks."""
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    return "annotation_id" in content[0] or content[0].keys() >= {"data", "annotations"}


def parse_label_studio(tasks: list[dict[str, Any]], path: Path, name_index: ImageNameIndex) -> list[ImageAnnotation]:
    """Return the submitted annotations. Skipped tasks, drafts and predictions are not labels."""
    annotations = []
    for task in tasks:
        for regions in _list_submitted_regions(task):
            image_path = name_index.resolve_exported_name(_get_image_name(task), path)
            for width, height in {(region.get("original_width"), region.get("original_height")) for region in regions}:
                check_image_size(image_path, width, height)
            annotations.append(ImageAnnotation(image_path, path, _parse_regions(regions, read_image_size(image_path))))
    if not annotations:
        raise ValueError("no task has a submitted annotation")
    return annotations


def _list_submitted_regions(task: dict[str, Any]) -> list[list[Region]]:
    """Return the regions of each submitted annotation of `task`, or only of those that are marked as ground truth."""
    if "annotation_id" in task:  # JSON-MIN has a record for each annotation, with a list for each control tag
        lists = (value for value in task.values() if isinstance(value, list))
        regions = [item for items in lists for item in items if isinstance(item, dict) and "original_width" in item]
        return [] if task["annotation_id"] in (None, "") else [regions]
    submitted = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    ground_truth = [annotation for annotation in submitted if annotation.get("ground_truth")]
    return [
        [result | result["value"] for result in annotation["result"] if "value" in result]
        for annotation in ground_truth or submitted
    ]


def _get_image_name(task: dict[str, Any]) -> str:
    """Return the path in the task's image URL, which is an upload, a local file or a cloud storage object."""
    fields = task if "annotation_id" in task else task["data"]
    values = [fields["image"]] if "image" in fields else fields.values()
    names = {name for value in values if isinstance(value, str) for name in _iter_image_names(value)}
    if len(names) != 1:
        raise ValueError(f"task {task.get('id')} refers to {len(names)} image files, and not to one")
    return names.pop()


def _iter_image_names(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    local_paths = parse_qs(parts.query.replace("+", "%2B")).get("d", [])
    return (name for name in (*local_paths, unquote(parts.path)) if is_image(Path(name)))


def _parse_regions(regions: list[Region], size_wh: tuple[int, int]) -> list[Shape]:
    """Return the shapes of `regions`. A region is repeated for each control tag that applies to it."""
    labels_by_region: dict[str, tuple[Region, list[str]]] = {}
    for region in regions:
        if geometry := [region[key] for key in _GEOMETRY_KEYS if key in region]:
            _, labels = labels_by_region.setdefault(repr((region.get("id"), geometry)), (region, []))
            labels += [str(label) for key, value in region.items() if key.endswith("labels") for label in value]
    return [
        _parse_shape(region, label, size_wh)
        for region, labels in labels_by_region.values()
        for label in dict.fromkeys(labels or [""])
    ]


def _parse_shape(region: Region, label: str, size_wh: tuple[int, int]) -> Shape:
    if "x" not in region:
        return Shape(label, "polygon" if "points" in region else "mask")
    scale_x, scale_y = size_wh[0] / 100, size_wh[1] / 100
    x, y = float(region["x"]) * scale_x, float(region["y"]) * scale_y
    if "radiusX" in region:
        return create_ellipse(label, x, y, float(region["radiusX"]) * scale_x, float(region["radiusY"]) * scale_y)
    if "height" not in region:  # the `width` of a key point is the size of its marker
        return create_point(label, x, y)
    box = x, y, x + float(region["width"]) * scale_x, y + float(region["height"]) * scale_y
    return Shape(label, ShapeKind.RECTANGLE, rotate_box(box, float(region.get("rotation") or 0), (x, y)))

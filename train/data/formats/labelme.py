"""The reader for LabelMe's JSON files."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.data.formats.shapes import (
    ImageAnnotation,
    Shape,
    ShapeKind,
    check_image_size,
    compute_bounds,
    create_ellipse,
    create_point,
)

PREMARKS_KEY = "l2hcount_premarks"
"""The LabelMe key that stores the digest of the points that the model predicted. LabelMe preserves unknown keys."""


def compute_points_digest(points: Sequence[Sequence[float]]) -> str:
    """Return a hash of the (x, y) `points`, rounded to whole pixels, that is independent of their order."""
    return hashlib.sha256(repr(sorted((round(x), round(y)) for x, y in points)).encode()).hexdigest()[:16]


def parse_labelme(content: dict[str, Any], label_path: Path, image_path: Path) -> ImageAnnotation:
    """Return the annotation in `content`. It is model-labelled if its points still have the stored digest."""
    check_image_size(image_path, content.get("imageWidth"), content.get("imageHeight"))
    shapes = [shape for entry in content["shapes"] for shape in _parse_shapes(entry)]
    is_unchanged = PREMARKS_KEY in content and content[PREMARKS_KEY] == compute_points_digest(
        [shape.box[:2] for shape in shapes]
    )
    return ImageAnnotation(image_path, label_path, shapes, is_model_labelled=is_unchanged)


def _parse_shapes(entry: dict[str, Any]) -> list[Shape]:
    shape_type = entry.get("shape_type") or "polygon"
    label = str(entry.get("label") or "")
    points = [(float(x), float(y)) for x, y in entry["points"]]
    if shape_type in ("point", "points"):
        return [create_point(label, x, y) for x, y in points]
    if shape_type == "circle":
        radius_px = math.dist(points[0], points[1])
        return [create_ellipse(label, *points[0], radius_px, radius_px)]
    if shape_type == "rectangle":
        return [Shape(label, ShapeKind.RECTANGLE, compute_bounds(*zip(*points, strict=True)))]
    return [Shape(label, shape_type)]

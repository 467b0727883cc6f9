"""The shapes that all annotation formats are parsed to."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime.common.errors import UserError
from runtime.common.images import read_image_size

Box = tuple[float, float, float, float]
"""The left, top, right and bottom in pixels."""


class ShapeKind(Enum):
    POINT = auto()
    ELLIPSE = auto()
    RECTANGLE = auto()
    CROWD = auto()  # a region with people who are not labelled individually


class Shape(NamedTuple):
    """One labelled shape. For a shape that cannot mark a person, `kind` is the tool's name for it."""

    label: str
    kind: ShapeKind | str
    box: Box = (0, 0, 0, 0)  # the axis-aligned bounds


class ImageAnnotation(NamedTuple):
    """The `shapes` that the file `label_path` gives for one image."""

    image_path: Path
    label_path: Path
    shapes: list[Shape]
    declared_labels: Sequence[str] = ()  # all classes of the export, including those that have no shapes
    is_model_labelled: bool = False


def create_point(label: str, x: float, y: float) -> Shape:
    return Shape(label, ShapeKind.POINT, (x, y, x, y))


def create_ellipse(label: str, x: float, y: float, radius_x: float, radius_y: float) -> Shape:
    return Shape(label, ShapeKind.ELLIPSE, (x - radius_x, y - radius_y, x + radius_x, y + radius_y))


def compute_bounds(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Return the bounds of the points with coordinates `xs` and `ys`. Raise ValueError if one is not finite."""
    if not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError("a coordinate is not a number")
    return min(xs), min(ys), max(xs), max(ys)


def rotate_box(box: Box, clockwise_degrees: float, pivot_xy: tuple[float, float]) -> Box:
    """Return the bounds of `box` after a rotation about `pivot_xy`."""
    if not clockwise_degrees:
        return box
    left, top, right, bottom = box
    pivot = complex(*pivot_xy)
    corners = np.array([complex(x, y) for x in (left, right) for y in (top, bottom)])
    rotated = pivot + (corners - pivot) * np.exp(1j * np.radians(clockwise_degrees))
    return compute_bounds(rotated.real.tolist(), rotated.imag.tolist())


def check_image_size(image_path: Path, width: Any, height: Any) -> None:
    """Raise ValueError if the `width` and `height` in a label file differ from those of the image."""
    if not (width and height):
        return
    actual_wh = read_image_size(image_path)
    if (float(width), float(height)) != actual_wh:
        raise ValueError(
            f"it annotates a {width}x{height} image, but {image_path.name} is {actual_wh[0]}x{actual_wh[1]}"
        )


def check_has_shapes(annotations: Sequence[ImageAnnotation], origin: Path) -> None:
    """Reject a COCO or YOLO export without shapes, which is what tools write for a project that has only points."""
    if annotations and not any(annotation.shapes for annotation in annotations):
        raise UserError(
            f"{origin} has no boxes for any image, and exports to COCO or YOLO omit points",
            "export as 'CVAT for images' or Label Studio's JSON, or label empty images with {\"points\": []}",
        )

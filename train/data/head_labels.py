"""Conversion of annotated shapes to head labels: selection of the class, and head positions from whole-body boxes."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.common.errors import UserError
from train.data.file_names import normalise_name
from train.data.formats.shapes import Box, ImageAnnotation, Shape, ShapeKind
from train.data.label_options import BoxContent, LabelOptions
from train.data.sample import Sample, create_point_sample, wrap_parse_errors

log = logging.getLogger(__name__)

IGNORE_LABEL = "ignore"

_HEAD_LABEL_PATTERN = re.compile(r"(?<![a-z])(head|face|helmet)s?(?![a-z])")
_PERSON_LABEL_PATTERN = re.compile(r"(?<![a-z])(person|people|pedestrian|human|body)s?(?![a-z])")
_MAX_LISTED_LABELS = 12

# An aspect ratio is a box's height divided by its width: about 1.2 for a head, and 2.5 for a standing person.
_MIN_BODY_MEDIAN_ASPECT = 2.0
_MIN_PERSON_CLASS_MEDIAN_ASPECT = 1.5  # for a class whose name says that it marks people
_MAX_HEAD_90TH_PERCENTILE_ASPECT = 1.7
_MAX_STRETCHED_HEAD_MEDIAN_ASPECT = 2.3  # Roboflow stretches 16:9 images to squares by default

# The box of a seated or partly hidden person is short, so the head size follows the width, within these limits.
_HEAD_SIZE_PER_BODY_WIDTH = 0.35
_MIN_HEAD_SIZE_PER_BODY_HEIGHT = 1 / 8
_MAX_HEAD_SIZE_PER_BODY_HEIGHT = 1 / 2


def convert_annotations(annotations: Sequence[ImageAnnotation], options: LabelOptions, origin: Path) -> list[Sample]:
    """Return a sample for each of `annotations`, which are interpreted together. Messages name `origin`."""
    shapes_by_label = defaultdict(list)
    for annotation in annotations:
        for shape in annotation.shapes:
            shapes_by_label[normalise_name(shape.label)].append(shape)
    shapes_by_label.pop(IGNORE_LABEL, None)
    class_lists = {id(annotation.declared_labels): annotation.declared_labels for annotation in annotations}
    declared_labels = {normalise_name(label) for labels in class_lists.values() for label in labels} - {IGNORE_LABEL}
    labels = _select_labels(set(shapes_by_label), declared_labels, options, origin)
    contents = {label: _classify_boxes(label, shapes_by_label[label], options, origin) for label in sorted(labels)}
    _report_crowd_regions([shape for label in labels for shape in shapes_by_label[label]], origin)
    return [_create_sample(annotation, contents) for annotation in annotations]


def _select_labels(used_labels: set[str], declared_labels: set[str], options: LabelOptions, origin: Path) -> set[str]:
    """Return the normalised classes that mark people, which must be unambiguous unless `options` names them."""
    known_labels = used_labels | declared_labels
    if options.label:
        selected_labels = set(map(normalise_name, options.label))
        if known_labels and (unknown_labels := selected_labels - known_labels):
            raise UserError(
                f"{origin} has no label {min(unknown_labels)}, only {_format_labels(used_labels or known_labels)}",
                "select one of these with --label",
            )
        if other_labels := used_labels - selected_labels:
            log.warning("%s: shapes with other labels (%s) are not counted", origin, _format_labels(other_labels))
        return selected_labels
    names_people = any(
        _HEAD_LABEL_PATTERN.search(label) or _PERSON_LABEL_PATTERN.search(label) for label in used_labels
    )
    # A split may contain only the cars of a data set that also declares people.
    candidates = used_labels if names_people or len(used_labels) != 1 else known_labels
    if len(candidates) > 1:
        raise UserError(
            f"{origin} has {len(candidates)} labels ({_format_labels(candidates)})",
            "select the one that marks heads or people with --label",
        )
    return used_labels


def _format_labels(labels: set[str]) -> str:
    """Return a list of `labels` for a message. A long one is truncated, with the likely classes of people first."""
    names = sorted(label or "''" for label in labels)
    if len(names) <= _MAX_LISTED_LABELS:
        return ", ".join(names)
    names.sort(key=lambda name: not (_HEAD_LABEL_PATTERN.search(name) or _PERSON_LABEL_PATTERN.search(name)))
    return ", ".join([*names[:_MAX_LISTED_LABELS], "..."])


def _classify_boxes(label: str, shapes: list[Shape], options: LabelOptions, origin: Path) -> BoxContent:
    """Return whether the rectangles among `shapes` enclose heads or bodies, and log it unless `label` states it."""
    boxes = np.array([shape.box for shape in shapes if shape.kind is ShapeKind.RECTANGLE]).reshape(-1, 4)
    boxes = boxes[np.isfinite(boxes).all(axis=1)]  # `_create_sample` rejects the others, and names their file
    sizes_wh = boxes[:, 2:] - boxes[:, :2]
    sizes_wh = sizes_wh[(sizes_wh > 0).all(axis=1)]
    if not len(sizes_wh):
        return "head"
    median_aspect, high_aspect = np.percentile(sizes_wh[:, 1] / sizes_wh[:, 0], (50, 90))
    description = (
        f"{origin}: the {len(boxes)} boxes labelled {label!r}, with a median height of {median_aspect:.1f} widths,"
    )
    content = options.boxes or _infer_box_content(label, median_aspect, high_aspect)
    if content is None:
        raise UserError(
            f"{description} could be heads or whole bodies",
            "give --boxes body for head points near their tops, or --boxes head for their centres",
        )
    if content == "body":
        log.warning("%s are read as whole bodies, with a head point derived near the top of each", description)
    elif not (options.boxes or _HEAD_LABEL_PATTERN.search(label)):
        log.warning("%s are read as heads; if they are whole bodies, give --boxes body", description)
    return content


def _infer_box_content(label: str, median_aspect: float, high_aspect: float) -> BoxContent | None:
    """Return what boxes with this `label` and these aspect ratios enclose, or None if that is ambiguous."""
    if _HEAD_LABEL_PATTERN.search(label):
        return "head" if median_aspect <= _MAX_STRETCHED_HEAD_MEDIAN_ASPECT else None
    min_body_aspect = (
        _MIN_PERSON_CLASS_MEDIAN_ASPECT if _PERSON_LABEL_PATTERN.search(label) else _MIN_BODY_MEDIAN_ASPECT
    )
    if median_aspect >= min_body_aspect:
        return "body"
    return "head" if high_aspect <= _MAX_HEAD_90TH_PERCENTILE_ASPECT else None


def _report_crowd_regions(shapes: list[Shape], origin: Path) -> None:
    """Log the crowd regions among `shapes`. CVAT marks every mask as a crowd, which would leave nobody to count."""
    crowd_count = sum(shape.kind is ShapeKind.CROWD for shape in shapes)
    if crowd_count and crowd_count == len(shapes):
        raise UserError(
            f"all {crowd_count} annotations in {origin} have iscrowd or ignore set, so no person is labelled",
            "set it to 0 for single people, or export them as boxes",
        )
    if crowd_count:
        log.warning("%s: %d regions with iscrowd or ignore set are blanked out and not counted", origin, crowd_count)


def _create_sample(annotation: ImageAnnotation, contents: dict[str, BoxContent]) -> Sample:
    """Return the sample for the shapes whose labels are keys of `contents`, with its ignored regions."""
    heads, body_boxes, ignore_boxes = [], [], []
    with wrap_parse_errors(annotation.label_path):
        for shape in annotation.shapes:
            label = normalise_name(shape.label)
            type_name = shape.kind if isinstance(shape.kind, str) else shape.kind.name.lower()
            if label == IGNORE_LABEL:
                if shape.kind not in (ShapeKind.RECTANGLE, ShapeKind.CROWD):
                    raise ValueError(f"it has a {type_name} labelled {IGNORE_LABEL}, which must be a rectangle")
                ignore_boxes.append(shape.box)
            elif label not in contents:
                continue
            elif isinstance(shape.kind, str):
                raise ValueError(f"it has a {type_name}, and a head must be a point, circle, ellipse or rectangle")
            elif shape.kind is ShapeKind.CROWD:
                ignore_boxes.append(shape.box)
            elif shape.kind is ShapeKind.RECTANGLE and contents[label] == "body":
                heads.append(_estimate_head_from_body(shape.box))
                body_boxes.append(shape.box)
            else:
                heads.append(_convert_box_to_head(shape.box))
        points, head_px = [head[:2] for head in heads], [head[2] for head in heads]
        sample = create_point_sample(annotation.image_path, points, head_px, annotation.is_model_labelled, ignore_boxes)
    return replace(sample, body_boxes=np.array(body_boxes, np.float32)) if body_boxes else sample


def _convert_box_to_head(box: Box) -> tuple[float, float, float]:
    """Return the centre of `box`, and the mean of its width and height as the head size."""
    left, top, right, bottom = box
    return (left + right) / 2, (top + bottom) / 2, (right - left + bottom - top) / 2


def _estimate_head_from_body(box: Box) -> tuple[float, float, float]:
    """Return the x, y and size of a head that is centred at the top edge of the upright person's `box`."""
    left, top, right, bottom = box
    height = bottom - top
    head_px = max(_HEAD_SIZE_PER_BODY_WIDTH * (right - left), _MIN_HEAD_SIZE_PER_BODY_HEIGHT * height)
    head_px = min(head_px, _MAX_HEAD_SIZE_PER_BODY_HEIGHT * height)
    return (left + right) / 2, top + head_px / 2, head_px

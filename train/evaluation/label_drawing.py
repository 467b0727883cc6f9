"""Drawings of labels as they were read, in which a wrong class, scale or head position is visible."""

from collections.abc import Sequence
from pathlib import Path

import cv2

from runtime.common.images import write_image
from runtime.common.types import Frame
from runtime.counting.visualization import compute_text_scale, draw_label
from train.data.sample import Sample
from train.progress import track_progress

_HEAD_COLOUR_BGR = (0, 255, 0)
_BODY_COLOUR_BGR = (0, 200, 255)


def draw_sample_labels(sample: Sample) -> Frame:
    """Return the image of `sample` with its head points and sizes, body boxes, blanked regions and count."""
    image = sample.load_image()
    scale = compute_text_scale(image)
    thickness = max(1, round(scale))
    caption = f"Labelled: {sample.count:g}" + (", without positions" if sample.heads is None else "")
    draw_label(image, caption, (0, 0), scale)
    if sample.body_boxes is not None:
        for left, top, right, bottom in sample.body_boxes.round().astype(int).tolist():
            cv2.rectangle(image, (left, top), (right, bottom), _BODY_COLOUR_BGR, thickness)
    if sample.heads is not None:
        for x, y, size_px in sample.heads.round().astype(int).tolist():
            cv2.circle(image, (x, y), max(0, size_px // 2), _HEAD_COLOUR_BGR, thickness)
            cv2.circle(image, (x, y), 2 * thickness, _HEAD_COLOUR_BGR, cv2.FILLED)
    return image


def write_label_drawings(samples: Sequence[Sample], root: Path, output_directory: Path) -> None:
    """Write each drawing under `output_directory`, at the image's path relative to `root` plus `.labels.jpg`."""
    for sample in track_progress(samples, "Drawing labels", "image", leave=False):
        path = output_directory / f"{sample.image_path.relative_to(root)}.labels.jpg"
        write_image(path, draw_sample_labels(sample))

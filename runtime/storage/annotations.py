"""Frames whose heads a user has annotated, stored for each camera as a data set that `train.adapt` can read."""

import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config import geometry
from runtime.config.cameras import CameraConfig
from runtime.state.records import round_optional

MAX_FRAMES_PER_CAMERA = 200
_MAX_SLUG_LENGTH = 60
_MASK_BAND_HEIGHT_PX = 8


class AnnotationLimitError(UserError):
    """Raised when a camera already has `MAX_FRAMES_PER_CAMERA` annotated frames."""


class _CountComparison(BaseModel):
    """The count that the model file `model` predicted for a frame, and the number of unmasked heads marked in it."""

    model: str
    counted: FiniteFloat
    marked: int


class _LabelFile(BaseModel):
    """The part of a label file that the page reads. Another program may have saved the file without `check`."""

    check: _CountComparison | None = None


@dataclass(frozen=True)
class PendingAnnotation:
    """A frame that a user is annotating, with the `count` that the model `model_name` predicted for it."""

    camera: str
    camera_config: CameraConfig
    model_name: str
    capture_time: datetime
    jpeg: bytes
    size_wh: tuple[int, int]
    count: float


class AnnotationStore:
    """The annotated frames of `camera`, each stored as a JPEG and a JSON label file under `base_directory`."""

    def __init__(self, base_directory: Path, camera: str) -> None:
        # A camera's name may contain any character, so the directory has a safe slug and a hash of the full name.
        slug = re.sub(r"[^A-Za-z0-9]+", "-", camera).strip("-")[:_MAX_SLUG_LENGTH] or "camera"
        name_hash = hashlib.sha256(camera.encode()).hexdigest()[:6]
        self.directory = base_directory / "checked" / f"{slug}-{name_hash}"

    def count_frames(self) -> int:
        return len(self._list_label_paths())

    def add_frame(self, frame: PendingAnnotation, heads: Sequence[tuple[float, float]]) -> None:
        """Store `frame` with `heads`, which are (x, y) fractions of its size. Storing it again replaces its labels.

        The camera's masks are stored as `ignore` boxes, which excludes them from training as from the count error.
        """
        image_path = self.directory / f"{frame.capture_time:%Y%m%dT%H%M%S-%f}.jpg"
        if self.count_frames() >= MAX_FRAMES_PER_CAMERA and not image_path.exists():
            raise AnnotationLimitError(
                f"camera {frame.camera} has the maximum of {MAX_FRAMES_PER_CAMERA} checked frames",
                "download them, and then delete them",
            )
        masks = [mask.polygon for mask in frame.camera_config.ignore.values()]
        unmasked_count = sum(
            bool(geometry.rasterize_complement(masks, np.array([x]), np.array([y]))[0, 0]) for x, y in heads
        )
        points_px = (np.reshape(heads, (-1, 2)) * frame.size_wh).clip(0, np.subtract(frame.size_wh, 1)).round(1)
        comparison = {"model": frame.model_name, "counted": round_optional(frame.count), "marked": unmasked_count}
        ignore_boxes = [box for mask in masks for box in _cover_with_boxes(mask, frame.size_wh)]
        labels = {"points": points_px.tolist(), "ignore": ignore_boxes, "check": comparison}
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        label_path = image_path.with_suffix(".json")
        write_atomically(image_path, frame.jpeg)
        try:
            write_atomically(label_path, json.dumps(labels).encode())
        finally:
            if not label_path.exists():
                image_path.unlink()

    def summarize_errors(self, model_name: str) -> dict[str, Any]:
        """Return count error statistics over the frames that the model `model_name` counted, and list every frame.

        Frames that an earlier model counted are excluded, because this model may have been trained on them.
        """
        comparisons_by_id = {path.stem: _read_comparison(path) for path in self._list_label_paths()}
        comparisons = [
            comparison for comparison in comparisons_by_id.values() if comparison and comparison.model == model_name
        ]
        marked_counts = [comparison.marked for comparison in comparisons]
        errors = [comparison.counted - comparison.marked for comparison in comparisons]
        return {
            "frames": len(comparisons_by_id),
            "stored": [
                {"id": frame_id, "marked": comparison and comparison.marked}
                for frame_id, comparison in comparisons_by_id.items()
            ],
            "compared": len(comparisons),
            "mean_marked": _compute_rounded_mean(marked_counts),
            "mean_error": _compute_rounded_mean([abs(error) for error in errors]),
            "bias": _compute_rounded_mean(errors),
        }

    def write_zip(self, target: IO[bytes]) -> None:
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for path in sorted((*self._list_label_paths(), *self.directory.glob("*.jpg"))):
                archive.write(path, path.name)

    def delete_frame(self, frame_id: str) -> None:
        """Delete the frame that `summarize_errors` lists as `frame_id`, if it exists."""
        for label_path in self._list_label_paths():
            if label_path.stem == frame_id:
                label_path.with_suffix(".jpg").unlink(missing_ok=True)
                label_path.unlink()

    def delete_frames(self) -> None:
        if self.directory.exists():
            shutil.rmtree(self.directory)

    def move_frames_to(self, destination: "AnnotationStore") -> None:
        for path in self.directory.glob("*"):
            destination.directory.mkdir(mode=0o700, exist_ok=True)
            path.rename(destination.directory / path.name)
        self.delete_frames()

    def _list_label_paths(self) -> list[Path]:
        return sorted(self.directory.glob("*.json"), reverse=True)


def _compute_rounded_mean(values: Sequence[float]) -> float | None:
    return round_optional(fmean(values)) if values else None


def _cover_with_boxes(polygon: geometry.Vertices, size_wh: tuple[int, int]) -> list[list[int]]:
    """Return [left, top, right, bottom] pixel boxes that cover `polygon`, in bands of `_MASK_BAND_HEIGHT_PX` rows."""
    xs, ys = ((np.arange(side_px) + 0.5) / side_px for side_px in size_wh)
    mask = geometry.rasterize_polygon(polygon, xs, ys)
    boxes: list[list[int]] = []
    for band_top in range(0, len(ys), _MASK_BAND_HEIGHT_PX):
        band = mask[band_top : band_top + _MASK_BAND_HEIGHT_PX]
        rows = band_top + np.flatnonzero(band.any(axis=1))
        run_edges = np.flatnonzero(np.diff(band.any(axis=0), prepend=False, append=False))
        for left, right in run_edges.reshape(-1, 2).tolist():
            top, bottom = int(rows[0]), int(rows[-1]) + 1
            if boxes and boxes[-1] == [left, boxes[-1][1], right, top]:
                boxes[-1][3] = bottom
            else:
                boxes.append([left, top, right, bottom])
    return boxes


def _read_comparison(label_path: Path) -> _CountComparison | None:
    try:
        return _LabelFile.model_validate_json(label_path.read_bytes()).check
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise UserError(f"label file {label_path} is invalid ({cause})", "delete it and its image") from None

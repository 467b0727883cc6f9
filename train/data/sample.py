"""The representation of a labelled image that all dataset readers return."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from runtime.backends.model_file import PAD_GREY
from runtime.common.errors import UserError
from runtime.common.images import read_image, read_image_size
from runtime.common.types import Frame

Array: TypeAlias = "np.ndarray[Any, Any]"


@dataclass(frozen=True, eq=False)
class Sample:
    """The path and the labels of one image. Coordinates are in pixels, after the EXIF orientation is applied.

    Attributes:
        image_path: The image file.
        count: The labelled number of people.
        heads: The x, y and size of each head as an (N, 3) array, with size 0 if unknown. None if only `count` is known.
        is_model_labelled: Whether `heads` are a model's predictions that have not been reviewed.
        ignore_boxes: The left, top, right and bottom of each region that may contain unlabelled heads, as (N, 4).
        body_boxes: The whole-body boxes from which `heads` were derived, in the same form, or None.
    """

    image_path: Path
    count: float
    heads: "Array | None" = None
    is_model_labelled: bool = False
    ignore_boxes: "Array | None" = None
    body_boxes: "Array | None" = None

    def load_image(self, min_long_side_px: int | None = None) -> Frame:
        """Read the image and fill its `ignore_boxes` with grey, which excludes them from training and counting.

        If `min_long_side_px` is set, a large image may be decoded at a reduced size with at least that long side.
        """
        image = read_image(self.image_path, min_long_side_px)
        if self.ignore_boxes is not None:
            boxes = self.ignore_boxes * image.shape[1] / read_image_size(self.image_path)[0]
            for left, top, right, bottom in boxes.round().clip(0).astype(int):
                image[top:bottom, left:right] = PAD_GREY
        return image


def create_point_sample(
    image_path: Path, points: Any, head_px: Any = None, is_model_labelled: bool = False, ignore_boxes: Any = ()
) -> Sample:
    """Validate point labels and return them as a sample, without the heads that are inside `ignore_boxes`.

    Args:
        image_path: The image file.
        points: A list of [x, y] head positions in pixels.
        head_px: The head size in pixels: one value for each point, one value for all, or None if unknown.
        is_model_labelled: Whether `points` are a model's unreviewed predictions.
        ignore_boxes: A list of [left, top, right, bottom] boxes in pixels.

    Raises:
        ValueError: An argument has the wrong shape or contains a non-finite value.
    """
    points_xy = np.asarray(points, np.float32)
    if points_xy.size and (points_xy.ndim > 2 or points_xy.shape[-1:] != (2,)):
        raise ValueError(f"points must be a list of [x, y] pairs, got shape {points_xy.shape}")
    points_xy = points_xy.reshape(-1, 2)
    sizes = np.asarray(0 if head_px is None else head_px, np.float32)
    if sizes.ndim and sizes.shape != (len(points_xy),):
        raise ValueError(f"{len(points_xy)} points but {sizes.size} head sizes")
    heads = np.column_stack([points_xy, np.broadcast_to(sizes, len(points_xy))])
    if not np.isfinite(heads).all():
        raise ValueError("a point or head size is not a number")
    boxes = np.asarray(ignore_boxes, np.float32)
    if not boxes.size:
        return Sample(image_path, len(heads), heads, is_model_labelled)
    if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all():
        raise ValueError(f"ignore must be a list of finite [left, top, right, bottom] boxes, got shape {boxes.shape}")
    corners = np.sort(boxes.reshape(-1, 2, 2), axis=1)
    is_in_box = np.all((points_xy[:, None] >= corners[:, 0]) & (points_xy[:, None] < corners[:, 1]), axis=2)
    heads = heads[~is_in_box.any(axis=1)]
    return Sample(image_path, len(heads), heads, is_model_labelled, corners.reshape(-1, 4))


@contextmanager
def wrap_parse_errors(label_path: Path) -> Iterator[None]:
    """Convert any exception in the block to a UserError that names `label_path`."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{label_path} is missing", "restore it, or remove its image from the directory") from None
    except Exception as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{label_path} cannot be read as labels ({cause})", "correct it or save it again") from None

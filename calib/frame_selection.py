"""Selection of visually diverse frames from a source of any length, in bounded memory."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing

import cv2
import numpy as np
from tqdm import tqdm

from runtime.common.errors import UserError
from runtime.common.types import Frame
from runtime.sources import is_live_source, read_frames

DEFAULT_FRAME_COUNT = 32
DEFAULT_CAPTURE_DURATION_S = 30

_THUMBNAIL_WH = (32, 24)
_SUBSAMPLED_HEIGHT_PX = 192


def sample_diverse_frames(source: str, frame_count: int, duration_s: float = DEFAULT_CAPTURE_DURATION_S) -> list[Frame]:
    """Return up to `frame_count` diverse frames of `source`, which is a directory, a video or a camera.

    A camera is read for `duration_s` seconds. Any other source is read to its end.
    """
    with closing(read_frames(source)) as frames:
        candidates = _limit_duration(frames, duration_s) if is_live_source(source) else frames
        progress = tqdm(candidates, desc="selecting frames", unit=" frames", leave=False, disable=None)
        selected = select_diverse_frames(progress, frame_count)
    if not selected:
        raise UserError(
            "the source has 0 frames, expected at least 1", "give a directory of images, a video or a camera"
        )
    return selected


def select_diverse_frames(frames: Iterable[Frame], frame_count: int) -> list[Frame]:
    """Return up to `frame_count` of `frames`, in their original order.

    Whenever the selection exceeds `frame_count`, one frame of its most similar pair is removed.
    """
    selected: list[Frame] = []
    descriptors = np.empty((0, _THUMBNAIL_WH[0] * _THUMBNAIL_WH[1]))
    for frame in frames:
        selected.append(frame)
        descriptors = np.vstack([descriptors, _compute_descriptor(frame)])
        if len(selected) > frame_count:
            index = _find_most_redundant(descriptors)
            del selected[index]
            descriptors = np.delete(descriptors, index, 0)
    return selected


def _compute_descriptor(frame: Frame) -> np.ndarray:
    """Return a flattened thumbnail of the green channel of `frame`."""
    stride = max(1, len(frame) // _SUBSAMPLED_HEIGHT_PX)
    return cv2.resize(frame[::stride, ::stride, 1], _THUMBNAIL_WH, interpolation=cv2.INTER_AREA).ravel()


def _find_most_redundant(descriptors: np.ndarray) -> int:
    """Return the index of the row nearest to another row. The second-nearest distance breaks ties."""
    products = descriptors @ descriptors.T
    squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    two_nearest = np.sort(squared_distances)[:, 1:3]
    return int(np.lexsort(two_nearest.T[::-1])[0])


def _limit_duration(frames: Iterator[Frame], duration_s: float) -> Iterator[Frame]:
    """Yield `frames` until `duration_s` seconds have elapsed since the first one."""
    deadline_s = None
    for frame in frames:
        yield frame
        deadline_s = deadline_s or time.monotonic() + duration_s
        if time.monotonic() > deadline_s:
            return

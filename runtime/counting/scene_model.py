"""The scene model: a small network that rates a whole frame, independently of the density networks."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from runtime.backends.model_file import SHIPPED_MODEL
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.resize import resize_frame
from runtime.common.types import Frame

SCENE_MODEL_PATH = SHIPPED_MODEL.with_stem("scene")
SCENE_OUTPUT_NAME = "scene"
COUNT_OFFSET_PEOPLE = 30
"""The model predicts log(count + COUNT_OFFSET_PEOPLE), so that differences between sparse scenes have little weight."""
THUMBNAIL_AREA_PX = 256 * 256
REFRESH_INTERVAL_FRAMES = 50

_MAX_THUMBNAIL_SIDE_PX = 1024
_MIN_THUMBNAIL_SIDE_PX = 32
_SIGNATURE_SIZE_WH = (8, 8)
_SIGNATURE_SAMPLES_PER_SIDE = 64
_MAX_SIGNATURE_CHANGE_LEVELS = 8  # the mean absolute difference, of 255


class SceneEstimate(NamedTuple):
    """The scene model's outputs for one frame.

    Attributes:
        aerial_score: About 1 for a distant view from above, and about 0 for other views.
        people_count: A coarse estimate of the number of people.
    """

    aerial_score: float
    people_count: float


def create_thumbnail(frame: Frame) -> Frame:
    """Resize `frame` to about `THUMBNAIL_AREA_PX`. The aspect ratio is preserved unless it is extreme."""
    sides_px = np.array(frame.shape[1::-1]) * math.sqrt(THUMBNAIL_AREA_PX / (frame.shape[0] * frame.shape[1]))
    width, height = sides_px.round().clip(_MIN_THUMBNAIL_SIDE_PX, _MAX_THUMBNAIL_SIDE_PX)
    return resize_frame(frame, (int(width), int(height)))


@cache
def _open_scene_model() -> OnnxRuntimeBackend:
    return OnnxRuntimeBackend(SCENE_MODEL_PATH, threads=1)


def estimate_scene(frame: Frame) -> SceneEstimate:
    """Run the scene model on `frame`, on the CPU."""
    aerial_score, log_count = _open_scene_model().compute_output(SCENE_OUTPUT_NAME, create_thumbnail(frame))
    return SceneEstimate(float(aerial_score), max(0.0, math.exp(log_count) - COUNT_OFFSET_PEOPLE))


@dataclass
class _CacheEntry:
    estimate: SceneEstimate
    signature: Frame
    use_count: int = 0


class SceneEstimateCache:
    """Reuses each camera's estimate for up to `REFRESH_INTERVAL_FRAMES`, while its frames remain similar."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[object, _CacheEntry] = WeakKeyDictionary()

    def get_estimate(self, camera_key: object, frame: Frame) -> SceneEstimate:
        """Return the estimate for `frame`. Its cache entry is deleted when `camera_key` is garbage-collected."""
        signature = _compute_signature(frame)
        entry = self._entries.get(camera_key)
        if (
            entry is None
            or entry.use_count >= REFRESH_INTERVAL_FRAMES
            or cv2.absdiff(signature, entry.signature).mean() > _MAX_SIGNATURE_CHANGE_LEVELS
        ):
            self._entries[camera_key] = entry = _CacheEntry(estimate_scene(frame), signature)
        entry.use_count += 1
        return entry.estimate


def _compute_signature(frame: Frame) -> Frame:
    """Return the mean colour of each cell of a coarse grid, from a sparse sample of the pixels."""
    samples = cv2.resize(frame, (_SIGNATURE_SAMPLES_PER_SIDE,) * 2, interpolation=cv2.INTER_NEAREST)
    return cv2.resize(samples, _SIGNATURE_SIZE_WH, interpolation=cv2.INTER_AREA)

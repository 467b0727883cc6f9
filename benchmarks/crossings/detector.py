"""The detection-and-tracking baseline for line crossings: DETR person boxes, tracked by ByteTrack."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cached_counter import load_or_compute
from benchmarks.crossings.scenes import CrossingScene, stack_trajectories
from benchmarks.label_clip import DETECTOR_MODEL_ID
from runtime.common.types import Frame

_MIN_SCORE = 0.1  # ByteTrack uses low-confidence boxes to continue existing tracks.
_HEAD_OFFSET_FRACTION = 0.07  # The distance of the head below the top of its box, as a fraction of the box height.


@cache
def _load_detr() -> tuple[Any, Any]:
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained(DETECTOR_MODEL_ID, use_kernels=False)
    return AutoImageProcessor.from_pretrained(DETECTOR_MODEL_ID), model.eval()


def _run_detr(frame: Frame) -> np.ndarray:
    import torch

    processor, model = _load_detr()
    with torch.inference_mode():
        output = model(**processor(frame[..., ::-1].copy(), do_resize=False, return_tensors="pt"))
    (detections,) = processor.post_process_object_detection(output, _MIN_SCORE, [frame.shape[:2]])
    is_person = detections["labels"] == model.config.label2id["person"]
    return torch.column_stack([detections["boxes"], detections["scores"]])[is_person].numpy()


def detect_people(frame: Frame, cache_directory: Path) -> np.ndarray:
    """Return a (left, top, right, bottom, score) row for each person in `frame`, detected at native resolution."""
    return load_or_compute(cache_directory / "detr", frame, _run_detr)


def track_heads(scene: CrossingScene, cache_directory: Path) -> np.ndarray:
    """Return the head trajectories of `scene` as (frames, people, 2), tracked with ByteTrack's default settings."""
    import supervision
    import trackers

    tracker = trackers.ByteTrackTracker(frame_rate=scene.fps)
    positions_by_frame = []
    for frame in scene.frames:
        detections = detect_people(frame, cache_directory)
        tracks = tracker.update(supervision.Detections(detections[:, :4], confidence=detections[:, 4]))
        left, top, right, bottom = tracks.xyxy.T
        heads = np.column_stack([(left + right) / 2, top + _HEAD_OFFSET_FRACTION * (bottom - top)])
        id_head_pairs = zip(tracks.tracker_id, heads, strict=True)
        positions_by_frame.append({track_id: head for track_id, head in id_head_pairs if track_id >= 0})
    return stack_trajectories(positions_by_frame)

"""Clips with known line crossings: videos with labelled tracks, and animated crops of labelled still images."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runtime.common.images import list_images, read_image
from runtime.common.types import Frame

DEFAULT_FPS = 7
CROP_WH = (384, 256)
SLIDE_PX_PER_FRAME = 5

VERTICAL_LINES = [[(x / 8, 0.0), (x / 8, 1.0)] for x in range(1, 8)]
SLANTED_LINES = [[(x - slant, 0.0), (x + slant, 1.0)] for x in (0.3, 0.5, 0.7) for slant in (-0.25, 0.25)]
STRAIGHT_LINES = VERTICAL_LINES + SLANTED_LINES
EDGE_CASE_LINES = [
    *([(x, 0.0), (x, 1.0)] for x in (0.03, 0.97)),  # At the frame border.
    *([(x, top), (x, top + 0.3)] for x in (0.3, 0.5, 0.7) for top in (0.02, 0.32)),  # Ending inside the crowd.
    *([(x, 0.1), (x + 0.1, 0.3), (x, 0.4), (x + 0.1, 0.9)] for x in (0.2, 0.6)),  # Polylines.
]


@dataclass(frozen=True)
class CrossingScene:
    """Video frames with the ground-truth trajectory of each person."""

    frames: Sequence[Frame]
    trajectories: np.ndarray  # Shape (frames, people, 2), in pixels. NaN while a person is out of view.
    fps: float = DEFAULT_FPS

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.frames[0].shape[1], self.frames[0].shape[0]

    def subsample_frames(self, step: int) -> "CrossingScene":
        """Return this scene with only every `step`-th frame."""
        return replace(self, frames=self.frames[::step], trajectories=self.trajectories[::step], fps=self.fps / step)


def load_tracked_scene(directory: Path, frame_range: slice, fps: float = DEFAULT_FPS) -> CrossingScene:
    """Load the images `frame_range` of `directory`. Each has a .json file with the keys `points` and `ids`."""
    image_paths = list_images(directory)[frame_range]
    labels = [json.loads(image.with_suffix(".json").read_text()) for image in image_paths]
    positions_by_frame = [dict(zip(label["ids"], label["points"], strict=True)) for label in labels]
    return CrossingScene([read_image(image) for image in image_paths], stack_trajectories(positions_by_frame), fps)


def stack_trajectories(positions_by_frame: Sequence[dict[int, Sequence[float]]]) -> np.ndarray:
    """Convert per-frame mappings from track ID to (x, y) into an array of shape (frames, people, 2)."""
    ids = sorted({track_id for frame in positions_by_frame for track_id in frame})
    positions = [[frame.get(track_id, (np.nan, np.nan)) for track_id in ids] for frame in positions_by_frame]
    return np.reshape(positions, (len(positions_by_frame), len(ids), 2))


def create_crop_scene(
    image: Frame, heads: np.ndarray, corners: np.ndarray, size_wh: tuple[int, int] = CROP_WH
) -> CrossingScene:
    """Return a scene whose frames are crops of `image` of size `size_wh`, with their top-left at each of `corners`."""
    width, height = size_wh
    trajectories = heads - corners[:, None].astype(float)
    trajectories[((trajectories < 0) | (trajectories >= size_wh)).any(axis=2)] = np.nan
    return CrossingScene([image[y : y + height, x : x + width].copy() for x, y in corners], trajectories)


def create_sliding_scene(image: Frame, heads: np.ndarray, counterflow: bool, frame_count: int = 49) -> CrossingScene:
    """Return a scene in which the centre of `image` moves left. If `counterflow` is set, the lower half moves right."""
    width, height = CROP_WH
    left = (image.shape[1] - width - frame_count * SLIDE_PX_PER_FRAME) // 2
    top = (image.shape[0] - height) // 2
    corners = np.array([(left + index * SLIDE_PX_PER_FRAME, top) for index in range(frame_count)])
    if not counterflow:
        return create_crop_scene(image, heads, corners)
    lower_offset = np.array([0, height // 2])
    upper = create_crop_scene(image, heads, corners, (width, height // 2))
    lower = create_crop_scene(image, heads, corners[::-1] + lower_offset, (width, height // 2))
    stacked = [np.vstack(halves) for halves in zip(upper.frames, lower.frames, strict=True)]
    return CrossingScene(stacked, np.hstack([upper.trajectories, lower.trajectories + lower_offset]))


def create_stationary_scene(image: Frame, sway_px: int = 0, shake_px: int = 0, seconds: int = 60) -> CrossingScene:
    """Return a scene with no crossings: the centre of `image` with sensor noise, lasting `seconds`.

    `sway_px` is the amplitude of a horizontal oscillation with a period of 3 s, and `shake_px` that of random jitter.
    """
    rng = np.random.default_rng(0)
    period = 3 * DEFAULT_FPS
    shifts = rng.integers(-shake_px, shake_px + 1, (period, 2))
    shifts[:, 0] += np.rint(sway_px * np.sin(2 * np.pi * np.arange(period) / period)).astype(int)
    centre_corner = (np.array(image.shape[1::-1]) - CROP_WH) // 2
    clean = create_crop_scene(image, np.zeros((0, 2)), centre_corner + shifts).frames
    noisy = [(frame + rng.normal(0, 3, frame.shape)).clip(0, 255).astype(np.uint8) for frame in clean]
    order = np.arange(seconds * DEFAULT_FPS) % period if sway_px else rng.integers(period, size=seconds * DEFAULT_FPS)
    return CrossingScene([noisy[index] for index in order], np.zeros((len(order), 0, 2)))

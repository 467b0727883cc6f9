"""Synthetic stress frames made from the demo clip, for calibrating and validating a model without user data."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from runtime.backends.model_file import DEMO_CLIP
from runtime.common.types import Frame, Size

# These index the demo clip. They are disjoint, so that validation never uses a calibration frame.
CALIBRATION_FRAME_INDICES = range(0, 50, 4)
VALIDATION_FRAME_INDICES = range(55, 100, 4)

STRESS_FRAME_WH = (640, 480)
_PEDESTRIAN_REGION = np.s_[140:330, 280:768]


def generate_stress_frames(
    indices: range, frames_per_kind: int = 4, size_wh: Size = STRESS_FRAME_WH
) -> dict[str, list[Frame]]:
    """Return `frames_per_kind` sparse, dense, dark and saturated frames, made from the demo frames at `indices`."""
    clip = _read_demo_frames(indices)
    rng = np.random.default_rng(indices[0])

    def generate_mosaics(min_scale: float, max_scale: float) -> list[Frame]:
        scales = np.linspace(min_scale, max_scale, frames_per_kind)
        return [_generate_mosaic(clip, scale, size_wh, rng) for scale in scales]

    return {
        "sparse": [cv2.resize(clip[index], size_wh) for index in rng.permutation(len(clip))[:frames_per_kind]],
        "dense": [apply_hdsm(mosaic, int(rng.integers(8, 20))) for mosaic in generate_mosaics(0.4, 0.7)],
        "dark": [_simulate_low_light(mosaic, rng) for mosaic in generate_mosaics(0.6, 0.9)],
        "saturated": [cv2.convertScaleAbs(mosaic, alpha=1.8) for mosaic in generate_mosaics(0.5, 0.8)],
    }


def apply_hdsm(frame: Frame, shift_px: int) -> Frame:
    """Blend `frame` equally with a copy shifted by `shift_px`. This is the paper's Eq. 1 at a constant width."""
    return cv2.addWeighted(frame, 0.5, np.roll(frame, shift_px, axis=1), 0.5, 0)


def _read_demo_frames(indices: range) -> list[Frame]:
    video = cv2.VideoCapture(str(DEMO_CLIP))
    frames = []
    for index in range(indices[-1] + 1):
        _, frame = video.read()
        if frame is not None and index in indices:
            frames.append(frame)
    video.release()
    return frames


def _generate_mosaic(clip: list[Frame], scale: float, size_wh: Size, rng: Generator) -> Frame:
    """Fill a frame of `size_wh` with crops of the pedestrians in `clip`, resized by `scale`.

    Each tile has a random source frame, offset and flip, so that the tiles' count errors are independent.
    """
    width, height = size_wh

    def generate_tile() -> Frame:
        region = clip[rng.integers(len(clip))][_PEDESTRIAN_REGION]
        cropped = region[:, rng.integers(120) :]
        flipped = cropped[:, :: rng.choice([-1, 1])]
        return cv2.resize(flipped, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

    row_count, column_count = (math.ceil(side / (150 * scale)) for side in (height, width / 2))
    rows = [np.hstack([generate_tile() for _ in range(column_count)])[:, :width] for _ in range(row_count)]
    return np.vstack(rows)[:height]


def _simulate_low_light(frame: Frame, rng: Generator) -> Frame:
    return (0.25 * frame + rng.normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8)

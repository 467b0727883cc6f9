"""The background crops and sampling functions that the generated datasets share."""

from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from runtime.common.images import read_image
from runtime.common.types import Frame

IMAGE_SIDE_PX = 384


def sample_background(rng: Generator, backgrounds: list[Path], zoom: float) -> Frame:
    """Return a square crop of a random background. A `zoom` of 1 or less selects the largest square that fits."""
    image = read_image(backgrounds[rng.integers(len(backgrounds))])
    short_side_px = min(image.shape[:2])
    side_px = max(round(short_side_px / max(zoom, 1)), min(short_side_px, IMAGE_SIDE_PX // 2))
    top, left = (rng.integers(length - side_px + 1) for length in image.shape[:2])
    square = image[top : top + side_px, left : left + side_px]
    interpolation = cv2.INTER_AREA if side_px > IMAGE_SIDE_PX else cv2.INTER_CUBIC
    return cv2.resize(square, (IMAGE_SIDE_PX, IMAGE_SIDE_PX), interpolation=interpolation)


def scale_image(image: np.ndarray, scale_x: float, scale_y: float) -> np.ndarray:
    size_wh = max(1, round(image.shape[1] * scale_x)), max(1, round(image.shape[0] * scale_y))
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))

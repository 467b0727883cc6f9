"""Photometric augmentations that simulate lighting conditions and camera artefacts.

Each augmentation takes a uint8 BGR image and returns a new image of the same size. None of them moves a head.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated

import cv2
import numpy as np
from numpy.random import Generator
from pydantic import Field

from runtime.common.schema import StrictSettings
from runtime.common.types import Frame
from train.data.sample import Array

UnitInterval = Annotated[float, Field(ge=0, le=1)]

_BGR_TO_YIQ = np.array([[0.114, 0.587, 0.299], [-0.322, -0.274, 0.596], [0.312, -0.523, 0.211]])
_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


class AugmentationConfig(StrictSettings):
    """The probability of each augmentation, as given under a recipe's `camera` key."""

    grey: UnitInterval = 0  # the only augmentation that also applies to the clean view
    backlight: UnitInterval = 0
    shade: UnitInterval = 0
    fog: UnitInterval = 0
    motion_blur: UnitInterval = 0
    colour: UnitInterval = 0
    blur: UnitInterval = 0
    low_resolution: UnitInterval = 0
    dim: UnitInterval = 0
    noise: UnitInterval = 0
    sharpen: UnitInterval = 0
    blocks: UnitInterval = 0


def simulate_backlight(image: Frame, rng: Generator) -> Frame:
    """Apply a steep sigmoid tone curve and add glare, which turns people into silhouettes on an overexposed ground."""
    midpoint = cv2.mean(image)[1] * rng.uniform(0.8, 1.3)
    steepness = rng.uniform(0.025, 0.06)
    tone_curve = 255 / (1 + np.exp(-steepness * (np.arange(256) - midpoint)))
    high_contrast = cv2.LUT(image, tone_curve.astype(np.uint8))
    glare_weight = rng.uniform(0.05, 0.3)
    return cv2.addWeighted(high_contrast, 1 - glare_weight, cv2.blur(high_contrast, (25, 25)), 1.3 * glare_weight, 0)


def add_shadows(image: Frame, rng: Generator) -> Frame:
    """Multiply `image` by a random mask of sunlit and shadowed regions, interpolated from 2 to 9 cells per side."""
    grid_size = int(rng.integers(2, 10))
    grid = rng.normal(size=(grid_size, grid_size)).astype(np.float32)
    noise_field = cv2.resize(grid, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    sunlit_mask = (noise_field * rng.uniform(3, 30) + 0.5).clip(0, 1)[..., None]
    shadow_gain, sunlit_gain = rng.uniform((0.2, 1), (0.55, 1.4)).astype(np.float32)
    return (image * (shadow_gain + (sunlit_gain - shadow_gain) * sunlit_mask)).clip(0, 255).astype(np.uint8)


def add_fog(image: Frame, rng: Generator) -> Frame:
    """Blend `image` with a bright grey. The transmission decreases toward the top row, which is the most distant."""
    bottom_transmission = rng.uniform(0.3, 0.8)
    top_transmission = bottom_transmission * rng.uniform(0.6, 1)
    transmission = np.linspace(top_transmission, bottom_transmission, len(image), dtype=np.float32)[:, None, None]
    return (image * transmission + np.float32(rng.uniform(150, 235)) * (1 - transmission)).astype(np.uint8)


def add_motion_blur(image: Frame, rng: Generator) -> Frame:
    """Convolve `image` with a line of 3 to 11 pixels, whose angle is normally distributed around the horizontal."""
    length_px = rng.uniform(3, 11)
    angle_rad = rng.normal(0, 0.7)
    offsets_px = np.linspace(-0.5, 0.5, 32) * (length_px - 1)
    rows = np.rint(5 + offsets_px * np.sin(angle_rad)).astype(int)
    columns = np.rint(5 + offsets_px * np.cos(angle_rad)).astype(int)
    kernel = np.zeros((11, 11), np.float32)
    np.add.at(kernel, (rows, columns), 1)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def jitter_colour(image: Frame, rng: Generator) -> Frame:
    """Change brightness by up to 50%, contrast and saturation by up to 20%, and hue by up to 36 degrees.

    The four changes are combined into one affine transform, so the image is processed in a single pass.
    """
    brightness, contrast, saturation = rng.uniform((0.5, 0.8, 0.8), (1.5, 1.2, 1.2))
    hue_rad = rng.uniform(-0.1, 0.1) * 2 * np.pi
    cos, sin = saturation * np.cos(hue_rad), saturation * np.sin(hue_rad)
    yiq_matrix = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    bgr_matrix = np.linalg.solve(_BGR_TO_YIQ, yiq_matrix @ _BGR_TO_YIQ)
    offset = np.full((3, 1), (1 - contrast) * (_BGR_TO_YIQ[0] @ cv2.mean(image)[:3]))
    return cv2.transform(image, brightness * np.hstack([contrast * bgr_matrix, offset]))


def add_gaussian_blur(image: Frame, rng: Generator) -> Frame:
    return cv2.GaussianBlur(image, (3, 3), 1)


def reduce_resolution(image: Frame, rng: Generator) -> Frame:
    """Downscale `image` to 25-80% and upscale it again, as digital zoom or a higher inference resolution does."""
    scale = rng.uniform(0.25, 0.8)
    if rng.random() < 0.7:
        down_filter, up_filter = cv2.INTER_AREA, cv2.INTER_CUBIC
    else:
        down_filter = up_filter = cv2.INTER_LINEAR
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=down_filter)
    return cv2.resize(downscaled, image.shape[1::-1], interpolation=up_filter)


def reduce_exposure(image: Frame, rng: Generator) -> Frame:
    """Scale the brightness to 10-50% and add sensor noise. With probability 0.5, also denoise and apply gain."""
    exposure = np.exp(rng.uniform(np.log(0.1), np.log(0.5)))
    noise = _sample_noise_image(image, rng)
    noise_std = rng.uniform(1, 3) + 8 * exposure * rng.random()
    dark_image = cv2.addWeighted(image, exposure, noise, noise_std, 0, dtype=cv2.CV_8U)
    if rng.random() < 0.5:
        return dark_image
    return cv2.convertScaleAbs(_denoise_image(dark_image, rng), alpha=rng.uniform(0.5, 1) / exposure)


def add_gaussian_noise(image: Frame, rng: Generator) -> Frame:
    return cv2.addWeighted(image, 1, _sample_noise_image(image, rng), rng.uniform(2, 12), 0, dtype=cv2.CV_8U)


def sharpen_image(image: Frame, rng: Generator) -> Frame:
    """Apply an unsharp mask that multiplies the difference between `image` and its 3x3 smoothing by 5."""
    kernel = -4 * _SMOOTHING_KERNEL
    kernel[1, 1] += 5
    return cv2.filter2D(image, -1, kernel)


def add_jpeg_artefacts(image: Frame, rng: Generator) -> Frame:
    """Compress `image` at JPEG quality 8 to 70. A random offset misaligns the JPEG blocks and the density cells."""
    top, left = (int(offset) for offset in rng.integers(8, size=2))
    quality = int(np.exp(rng.uniform(np.log(8), np.log(70))))
    shifted = cv2.copyMakeBorder(image, top, 0, left, 0, cv2.BORDER_REPLICATE)
    _, encoded = cv2.imencode(".jpg", shifted, (cv2.IMWRITE_JPEG_QUALITY, quality))
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[top:, left:]


AUGMENTATIONS: dict[str, Callable[[Frame, Generator], Frame]] = {
    "backlight": simulate_backlight,
    "shade": add_shadows,
    "fog": add_fog,
    "motion_blur": add_motion_blur,
    "colour": jitter_colour,
    "blur": add_gaussian_blur,
    "low_resolution": reduce_resolution,
    "dim": reduce_exposure,
    "noise": add_gaussian_noise,
    "sharpen": sharpen_image,
    "blocks": add_jpeg_artefacts,
}
"""The function for each `AugmentationConfig` key. They apply in this order: lighting, optics, sensor and encoder."""


def create_views(image: Frame, probabilities: AugmentationConfig, rng: Generator) -> tuple[Frame, Frame]:
    """Return the clean view and the augmented view of `image`."""
    clean = convert_to_greyscale(image) if rng.random() < probabilities.grey else image
    augmented = clean
    for key, augment_image in AUGMENTATIONS.items():
        if rng.random() < getattr(probabilities, key):
            augmented = augment_image(augmented, rng)
    return clean, augmented


def convert_to_greyscale(image: Frame) -> Frame:
    """Return the luminance of the BGR `image`, repeated in three channels."""
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def _denoise_image(image: Frame, rng: Generator) -> Frame:
    """Apply a Gaussian, median or bilateral filter at random, because cameras differ in whether they preserve edges."""
    if rng.random() < 0.5:
        return cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, 1.3))
    if rng.random() < 0.5:
        return cv2.medianBlur(image, 3)
    return cv2.bilateralFilter(image, 5, rng.uniform(10, 40), 2)


def _sample_noise_image(image: Frame, rng: Generator) -> Array:
    """Return standard normal noise with the shape of `image`. With probability 0.5, its three channels are equal."""
    if rng.random() < 0.5:
        return _sample_noise_values(image.size, rng).reshape(image.shape)
    return cv2.cvtColor(_sample_noise_values(image.size // 3, rng).reshape(image.shape[:2]), cv2.COLOR_GRAY2BGR)


def _sample_noise_values(length: int, rng: Generator) -> Array:
    """Return a random slice of a precomputed noise buffer, which is much faster than drawing `length` new values."""
    buffer = _get_noise_buffer(2 ** (length.bit_length() + 1))
    start = rng.integers(len(buffer) - length)
    return buffer[start : start + length]


@cache
def _get_noise_buffer(length: int) -> Array:
    return np.random.default_rng(0).standard_normal(length, np.float32)

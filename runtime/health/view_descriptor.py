"""Reduces a frame to the features that distinguish one camera view from another."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import cv2
import numpy as np

from runtime.common.types import Frame

GridArray: TypeAlias = "np.ndarray[Any, Any]"
"""An array with one value for each pixel of `DESCRIPTOR_SIZE_WH`, or for each cell of `CELL_GRID_WH`."""

DESCRIPTOR_SIZE_WH = (160, 120)
CELL_GRID_WH = (16, 12)
MIN_CELL_DETAIL = 0.02
"""A cell shows scene content if its `detail` exceeds this value."""
_MIN_CELL_SHARPNESS = 0.13
_DARK_OFFSET_LEVELS = 20
"""This is added to the denominator of `detail`, so that specks in a dark frame do not count as detail."""
_MIN_AMPLITUDE_LEVELS = 0.3
"""A pattern with a smaller amplitude fades out instead of being normalized to full strength."""
_NOISE_GRADIENT_GAIN = 0.1
"""After smoothing, white noise adds about this much squared gradient for each unit of its variance."""
_NOISE_KERNEL = np.array([1, -2, 1], np.float32) / np.sqrt(np.float32(6))
"""Applied along both axes, this filter preserves the variance of white noise and removes most scene content."""
_COLOR_SAMPLE_STRIDE_PX = 20
_MAX_MONOCHROME_CHROMA_LEVELS = 3
_MAX_BRIGHTNESS_RATIO = 2
_REGION_SIDE_PX = 40
_SEARCH_RADIUS_PX = 12
_MAX_EDGE_OFFSET_PX = 2
_MIN_EDGE_CORRELATION = 0.2
_MIN_REGION_LANDMARK_FRACTION = 0.25


@dataclass(frozen=True)
class ViewDescriptor:
    """Low-resolution features of one frame that depend little on its lighting."""

    pattern: GridArray
    """The band-pass filtered frame, normalized by its local amplitude."""
    detail: GridArray
    """Each cell's contrast in its weakest direction. People have contrast in every direction; ramps and bars do not."""
    sharpness: GridArray
    """Each cell's ratio of fine to coarse structure."""
    layout_contrast: float
    """The fraction of the contrast that lies between cells: about 0.1 for noise and 0.8 for a street."""
    color_samples: "Frame | None" = None
    """A sparse grid of the frame's BGR pixels. A saved view has none."""

    @classmethod
    def from_frame(cls, frame: Frame) -> "ViewDescriptor":
        """Compute the descriptor of a BGR `frame` of any size."""
        width, height = DESCRIPTOR_SIZE_WH
        resized = cv2.resize(frame, (2 * width, 2 * height))
        sample = cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY)
        gray = cv2.resize(sample, DESCRIPTOR_SIZE_WH, interpolation=cv2.INTER_AREA).astype(np.float32)
        smoothed = cv2.GaussianBlur(gray, (5, 5), 0)
        fine_band = smoothed - cv2.blur(smoothed, (5, 5))
        fine_amplitude = np.abs(fine_band)
        coarse_amplitude = np.abs(smoothed - cv2.blur(smoothed, (21, 21)))
        cell_brightness = average_per_cell(gray)
        cell_deviation = float(np.abs(cell_brightness - cell_brightness.mean()).mean())
        contrast = float(cv2.meanStdDev(gray)[1][0, 0])
        detail_scale = np.minimum(cell_brightness, 3 * contrast) + _DARK_OFFSET_LEVELS
        return cls(
            pattern=fine_band / (cv2.blur(fine_amplitude, (9, 9)) + _MIN_AMPLITUDE_LEVELS),
            detail=_compute_min_gradient(gray, smoothed) / detail_scale,
            sharpness=average_per_cell(fine_amplitude) / (average_per_cell(coarse_amplitude) + _MIN_AMPLITUDE_LEVELS),
            layout_contrast=1.25 * cell_deviation / max(contrast, _MIN_AMPLITUDE_LEVELS),
            color_samples=resized[::_COLOR_SAMPLE_STRIDE_PX, ::_COLOR_SAMPLE_STRIDE_PX].copy(),
        )

    def find_sharp_cells(self) -> GridArray:
        """Return a mask of the cells whose detail is in focus."""
        return (self.detail > MIN_CELL_DETAIL) & (self.sharpness > _MIN_CELL_SHARPNESS)

    def has_different_lighting(self, other: "ViewDescriptor") -> bool:
        """Return whether only one of the two frames is monochrome, as under infrared light, or one is much darker."""
        if self.color_samples is None or other.color_samples is None:
            return False
        samples = np.stack([self.color_samples, other.color_samples])
        is_monochrome = np.ptp(samples, axis=3).mean(axis=(1, 2)) < _MAX_MONOCHROME_CHROMA_LEVELS
        brightness = samples.mean(axis=(1, 2, 3))
        return bool(is_monochrome[0] != is_monochrome[1] or brightness.max() > _MAX_BRIGHTNESS_RATIO * brightness.min())


def average_per_cell(values: GridArray) -> GridArray:
    return cv2.resize(values, CELL_GRID_WH, interpolation=cv2.INTER_AREA)


def correlate_cells(pattern: GridArray, other: GridArray) -> GridArray:
    """Return the normalized correlation of `pattern` and `other` in each cell, from -1 to 1."""
    energy_product = average_per_cell(pattern * pattern) * average_per_cell(other * other)
    return average_per_cell(pattern * other) / np.sqrt(energy_product + 1e-3)


def estimate_shift(pattern: GridArray, shifted_pattern: GridArray) -> tuple[int, int]:
    """Return the (x, y) translation in descriptor pixels that best maps `pattern` to `shifted_pattern`."""
    spectrum = cv2.mulSpectrums(cv2.dft(shifted_pattern), cv2.dft(pattern), 0, conjB=True)
    x, y = cv2.minMaxLoc(cv2.idft(spectrum))[3]
    width, height = DESCRIPTOR_SIZE_WH
    return (x + width // 2) % width - width // 2, (y + height // 2) % height - height // 2


def undo_shift(pattern: GridArray, shift_xy: tuple[int, int]) -> GridArray:
    """Translate `pattern` by the negative of `shift_xy`, wrapping around at the edges."""
    return np.roll(pattern, (-shift_xy[1], -shift_xy[0]), axis=(0, 1)) if any(shift_xy) else pattern


def measure_edge_alignment(pattern: GridArray, other: GridArray, landmarks: GridArray) -> float:
    """Return the fraction of the regions with `landmarks` in which `other` has the edges of `pattern`, unshifted.

    Only the orientations of edges are compared, because lighting can reverse their contrast.
    """
    radius, side = _SEARCH_RADIUS_PX, _REGION_SIDE_PX
    orientations = _compute_edge_orientations(pattern)
    padded_other = np.pad(_compute_edge_orientations(other), ((radius, radius), (radius, radius), (0, 0)))
    region_grid_wh = DESCRIPTOR_SIZE_WH[0] // side, DESCRIPTOR_SIZE_WH[1] // side
    landmark_fractions = cv2.resize(landmarks.astype(np.float32), region_grid_wh, interpolation=cv2.INTER_AREA)
    is_aligned = []
    for top, left in side * np.argwhere(landmark_fractions >= _MIN_REGION_LANDMARK_FRACTION):
        template = orientations[top : top + side, left : left + side]
        search_area = padded_other[top : top + side + 2 * radius, left : left + side + 2 * radius]
        _, peak, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(search_area, template, cv2.TM_CCOEFF_NORMED))
        is_aligned.append(peak > _MIN_EDGE_CORRELATION and max(abs(x - radius), abs(y - radius)) <= _MAX_EDGE_OFFSET_PX)
    return float(np.mean(is_aligned)) if is_aligned else 0.0


def _compute_edge_orientations(pattern: GridArray) -> GridArray:
    """Return the gradient of `pattern` as two channels with its angle doubled, so that its sign has no effect."""
    dx, dy = cv2.Sobel(pattern, cv2.CV_32F, 1, 0), cv2.Sobel(pattern, cv2.CV_32F, 0, 1)
    return cv2.GaussianBlur(np.dstack([dx * dx - dy * dy, 2 * dx * dy]), (0, 0), 1)


def _compute_min_gradient(gray: GridArray, smoothed: GridArray) -> GridArray:
    """Return the square root of the smaller eigenvalue of each cell's structure tensor, corrected for noise."""
    dx = cv2.Sobel(smoothed, cv2.CV_32F, 1, 0, ksize=1)
    dy = cv2.Sobel(smoothed, cv2.CV_32F, 0, 1, ksize=1)
    xx, yy, xy = average_per_cell(dx * dx), average_per_cell(dy * dy), average_per_cell(dx * dy)
    min_eigenvalue = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    noise_variance = average_per_cell(np.square(cv2.sepFilter2D(gray, -1, _NOISE_KERNEL, _NOISE_KERNEL)))
    return np.sqrt(np.maximum(min_eigenvalue - _NOISE_GRADIENT_GAIN * noise_variance, 0))

"""Generation of fine textures without people, which a network otherwise mistakes for a distant crowd."""

from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from runtime.common.types import Frame
from train.data.backgrounds import IMAGE_SIDE_PX, sample_background, sample_log_uniform, scale_image


def generate_texture_image(rng: Generator, backgrounds: list[Path]) -> Frame:
    """Return an image with high-frequency texture and no people."""
    image = GENERATORS[rng.integers(len(GENERATORS))](rng, backgrounds).astype(np.float32)
    if rng.random() < 0.4:
        image = image.mean(2, keepdims=True) * rng.uniform(0.75, 1.1, 3)
    return image.clip(0, 255).astype(np.uint8)


def _generate_grain(rng: Generator, backgrounds: list[Path]) -> np.ndarray:
    """Return a background or a flat colour with one to three layers of noise added."""
    if rng.random() < 0.4:
        base: np.ndarray = sample_background(rng, backgrounds, 1)
    else:
        base = rng.uniform(60, 180) + rng.normal(0, 15, 3)
    layer_count = rng.integers(1, 4)
    layers = (_generate_noise(rng, sample_log_uniform(rng, 1, 8)) * rng.uniform(10, 60) for _ in range(layer_count))
    return base + sum(layers)


def _generate_ellipses(rng: Generator, backgrounds: list[Path]) -> np.ndarray:
    """Return shaded ellipses in a background's colours, which resemble gravel if round and foliage if elongated."""
    palette = sample_background(rng, backgrounds, 1).reshape(-1, 3)
    radius_px = sample_log_uniform(rng, 3, 18)
    aspect_ratio = sample_log_uniform(rng, 0.15, 1)
    canvas = np.full((2 * IMAGE_SIDE_PX, 2 * IMAGE_SIDE_PX, 3), 20, np.uint8)
    shadow_offset_xy = rng.normal(0, 0.2 * radius_px, 2)
    ellipse_count = min(20_000, int(2 * IMAGE_SIDE_PX**2 / radius_px**2 / aspect_ratio))
    colours = palette[rng.integers(len(palette), size=ellipse_count)] * rng.uniform(0.6, 1.5, (ellipse_count, 1))
    for colour, centre in zip(colours, rng.uniform(0, 2 * IMAGE_SIDE_PX, (ellipse_count, 2)), strict=True):
        length_px = 2 * radius_px * rng.uniform(0.5, 1.5)
        angle_degrees = rng.uniform(0, 180)
        for brightness, offset_xy in ((0.3, shadow_offset_xy), (1.0, 0.0)):
            box = (centre + offset_xy).tolist(), (length_px, length_px * aspect_ratio), angle_degrees
            cv2.ellipse(canvas, box, (colour * brightness).tolist(), -1)
    return scale_image(canvas, 0.5, 0.5) + _generate_noise(rng, 1) * rng.uniform(0, 12)


def _generate_hatching(rng: Generator, backgrounds: list[Path]) -> np.ndarray:
    """Return a pen drawing of a background, in which each layer of parallel strokes shades one darker tone."""
    canvas_px = 2 * IMAGE_SIDE_PX
    tones = cv2.GaussianBlur(sample_background(rng, backgrounds, 2), (0, 0), rng.uniform(1, 10)).mean(2)
    spacing_px = sample_log_uniform(rng, 4, 20)
    thickness_px = max(1, round(spacing_px * rng.uniform(0.1, 0.35)))
    length_px = spacing_px * sample_log_uniform(rng, 1, 25)
    stroke_count = int(canvas_px**2 / (spacing_px * length_px))
    angle_jitter = sample_log_uniform(rng, 0.02, 0.6)
    ink = np.zeros((canvas_px, canvas_px), np.uint8)
    for max_tone in np.quantile(tones, rng.uniform(0.3, 1, rng.integers(2, 5))):
        centres = rng.uniform(0, canvas_px, (stroke_count, 2))
        centres = centres[tones[tuple((centres // 2).astype(int).T[::-1])] <= max_tone]
        angles = rng.normal(rng.uniform(0, np.pi), angle_jitter, len(centres))
        offsets = length_px / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
        strokes = np.stack([centres - offsets, centres + offsets], axis=1).astype(np.int32)
        cv2.polylines(ink, list(strokes), False, (255,), thickness_px, cv2.LINE_AA)
    paper_bgr, ink_bgr = rng.uniform(170, 255) + rng.normal(0, 10, 3), rng.uniform(0, 70) + rng.normal(0, 10, 3)
    drawing = paper_bgr + scale_image(ink, 0.5, 0.5)[..., None] / 255 * (ink_bgr - paper_bgr)
    return drawing + _generate_noise(rng, sample_log_uniform(rng, 1, 3)) * rng.uniform(0, 15)


def _generate_mosaic(rng: Generator, backgrounds: list[Path]) -> np.ndarray:
    """Return a sharpened grid of downscaled backgrounds, in which trees and windows are as small as distant heads."""
    grid_size = int(rng.choice([2, 3, 4]))
    zoom = sample_log_uniform(rng, 1, 3)
    rows = [np.hstack([sample_background(rng, backgrounds, zoom) for _ in range(grid_size)]) for _ in range(grid_size)]
    mosaic = cv2.resize(np.vstack(rows), (IMAGE_SIDE_PX, IMAGE_SIDE_PX), interpolation=cv2.INTER_AREA)
    mosaic = mosaic.astype(np.float32)
    return mosaic + rng.uniform(0, 2) * (mosaic - cv2.GaussianBlur(mosaic, (0, 0), 2))


def _generate_night_image(rng: Generator, backgrounds: list[Path]) -> np.ndarray:
    """Return an underexposed, noisy background after the denoising and gain that a camera would apply."""
    exposure = sample_log_uniform(rng, 0.03, 0.25)
    dark_image = sample_background(rng, backgrounds, 1.5) * exposure + _generate_noise(rng, 1) * rng.uniform(2, 8)
    return cv2.GaussianBlur(dark_image.clip(0, 255).round(), (0, 0), rng.uniform(0.3, 2)) / exposure


def _generate_noise(rng: Generator, cell_px: float) -> np.ndarray:
    """Return standard normal noise, in colour or grey, with one independent value every `cell_px` pixels."""
    grid_size = max(2, round(IMAGE_SIDE_PX / cell_px))
    grid = rng.normal(size=(grid_size, grid_size, rng.choice([1, 3]))) * np.ones(3)
    interpolation = int(rng.choice([cv2.INTER_NEAREST, cv2.INTER_CUBIC]))
    return cv2.resize(grid, (IMAGE_SIDE_PX, IMAGE_SIDE_PX), interpolation=interpolation)


GENERATORS = (_generate_grain, _generate_ellipses, _generate_hatching, _generate_mosaic, _generate_night_image)

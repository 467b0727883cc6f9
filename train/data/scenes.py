"""Decoded images with head annotations, and the geometric transforms that apply to both."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from runtime.backends.model_file import PAD_GREY
from runtime.common.errors import UserError
from runtime.common.images import read_image_size
from runtime.common.resize import downscale_frame, fit_inside
from runtime.common.types import Frame
from train.data.sample import Array, Sample

_PAD_BGR = (PAD_GREY, PAD_GREY, PAD_GREY)
_AREA_FILTER_MAX_SCALE = 0.6


class AnnotatedImage(NamedTuple):
    """A decoded BGR image and its head annotations."""

    image: Frame
    heads: Array
    """The x, y and size of each head in pixels, as (N, 3). The size is 0 if unknown. Pixel i spans i to i + 1."""


ImageSampler = Callable[[Generator], AnnotatedImage]
"""A function that draws an image to crop from. For reproducibility, it must use no other source of randomness."""


def load_annotated_image(sample: Sample, max_side: int) -> AnnotatedImage:
    """Decode `sample` with a long side of at most `max_side` pixels, and clamp its head positions to the image."""
    if sample.heads is None:
        raise UserError(
            f"{sample.image_path} has a count but no head points", "label its heads, or use python -m train.adapt"
        )
    original_wh = read_image_size(sample.image_path)
    size_wh = fit_inside(original_wh, (max_side, max_side))
    scale_xy = np.divide(size_wh, original_wh)
    heads = sample.heads * (*scale_xy, scale_xy.mean())
    heads[:, :2] = heads[:, :2].clip(0.01, np.subtract(size_wh, 0.01))
    return AnnotatedImage(downscale_frame(sample.load_image(max_side), size_wh), heads.astype(np.float32))


class CachedImageSampler:
    """An `ImageSampler` that draws uniformly from `samples`, and decodes those that are not in `cache`."""

    def __init__(self, samples: Sequence[Sample], max_side: int, cache: dict[Sample, AnnotatedImage]) -> None:
        self.samples = samples
        self.max_side = max_side
        self.cache = cache

    def __call__(self, rng: Generator) -> AnnotatedImage:
        return self.load_sample(self.samples[int(rng.integers(len(self.samples)))])

    def load_sample(self, sample: Sample) -> AnnotatedImage:
        return self.cache.get(sample) or load_annotated_image(sample, self.max_side)

    def __getstate__(self) -> dict[str, object]:
        """Omit `cache` when pickling, so that spawned workers do not copy it. Forked workers share it."""
        return vars(self) | {"cache": {}}


def crop_randomly(
    source: AnnotatedImage,
    crop_wh: tuple[int, int],
    zoom_xy: Array,
    rng: Generator,
    include_head: bool = False,
    overhang: float = 0,
) -> AnnotatedImage:
    """Return a random window of `source`, resized to `crop_wh`. An image that is too small is padded with grey.

    Args:
        source: The image to crop.
        crop_wh: The output size in pixels.
        zoom_xy: The horizontal and vertical scale factors from `source` to the output.
        rng: The source of randomness.
        include_head: Whether to position the window so that it contains a random head.
        overhang: The fraction of the window that may be outside the image before its position is clamped. With 0,
            crops rarely include the borders, although the top of an image usually has the densest part of a crowd.
    """
    source_wh = np.array(source.image.shape[1::-1])
    window_wh = np.clip(np.rint(crop_wh / zoom_xy), 1, source_wh).astype(int)
    zoomed_wh = np.clip(np.rint(source_wh * zoom_xy), 1, crop_wh)
    resized_wh = np.where(window_wh < source_wh, crop_wh, zoomed_wh).astype(int)
    overhang_px = (overhang * window_wh).astype(int)
    max_corner_xy = source_wh - window_wh
    corner_xy = rng.integers(-overhang_px, max_corner_xy + overhang_px + 1).clip(0, max_corner_xy)
    if include_head and len(source.heads):
        head_xy = source.heads[rng.integers(len(source.heads)), :2]
        corner_xy = np.clip(head_xy - rng.uniform(0.1, 0.9, 2) * window_wh, 0, max_corner_xy).astype(int)
    window = crop_window(source, corner_xy, window_wh)
    padding_wh = crop_wh - resized_wh
    left, top = rng.integers(padding_wh + 1)
    right, bottom = padding_wh - (left, top)
    image = _resize_with_random_filter(window.image, resized_wh, rng)
    image = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=_PAD_BGR)
    scale_xy = resized_wh / window_wh
    return AnnotatedImage(image, window.heads * (*scale_xy, scale_xy.mean()) + (left, top, 0))


def crop_window(source: AnnotatedImage, corner_xy: Array, size_wh: Array) -> AnnotatedImage:
    """Return the window of `source` whose top left corner is `corner_xy`, with the heads inside it."""
    heads = source.heads[_is_in_window(source.heads, corner_xy, size_wh)] - (*corner_xy, 0)
    return AnnotatedImage(source.image[_get_window_slices(corner_xy, size_wh)], heads)


def flip_horizontally(source: AnnotatedImage) -> AnnotatedImage:
    return AnnotatedImage(cv2.flip(source.image, 1), source.heads * (-1, 1, 1) + (source.image.shape[1], 0, 0))


def rotate_and_crop(source: AnnotatedImage, degrees: float, size_wh: tuple[int, int]) -> AnnotatedImage:
    """Rotate `source` counterclockwise about its centre by `degrees`, and return the centre crop of `size_wh`."""
    source_wh = np.array(source.image.shape[1::-1])
    matrix = cv2.getRotationMatrix2D((source_wh / 2 - 0.5).tolist(), degrees, 1)
    image = cv2.warpAffine(source.image, matrix, source_wh.tolist(), flags=cv2.INTER_CUBIC, borderValue=_PAD_BGR)
    points_xy = (source.heads[:, :2] - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5
    rotated = AnnotatedImage(image, np.column_stack([points_xy, source.heads[:, 2]]))
    return crop_window(rotated, (source_wh - size_wh) // 2, np.array(size_wh))


def paste_patch(background: AnnotatedImage, patch: AnnotatedImage, rng: Generator) -> AnnotatedImage:
    """Paste `patch` at a random position in `background`. Its heads replace the heads that it occludes."""
    size_wh = np.array(patch.image.shape[1::-1])
    corner_xy = rng.integers(background.image.shape[1::-1] - size_wh + 1)
    image = background.image.copy()
    image[_get_window_slices(corner_xy, size_wh)] = patch.image
    visible_heads = background.heads[~_is_in_window(background.heads, corner_xy, size_wh)]
    return AnnotatedImage(image, np.concatenate([visible_heads, np.add(patch.heads, (*corner_xy, 0))]))


def _resize_with_random_filter(image: Frame, size_wh: Array, rng: Generator) -> Frame:
    """Resize `image` with linear or cubic interpolation at random, or with the area filter for strong downscaling.

    The area filter is several times slower, and is needed only where the others would skip pixels. Linear
    interpolation alone blurs the crops, and a network trained only on blurred crowds overcounts sharp ones.
    """
    if image.shape[1::-1] == tuple(size_wh):
        return image
    if size_wh[0] < _AREA_FILTER_MAX_SCALE * image.shape[1]:
        interpolation = cv2.INTER_AREA
    else:
        interpolation = int(rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    return cv2.resize(image, size_wh.tolist(), interpolation=interpolation)


def _get_window_slices(corner_xy: Array, size_wh: Array) -> tuple[slice, slice]:
    return slice(corner_xy[1], corner_xy[1] + size_wh[1]), slice(corner_xy[0], corner_xy[0] + size_wh[0])


def _is_in_window(heads: Array, corner_xy: Array, size_wh: Array) -> Array:
    return np.all((heads[:, :2] >= corner_xy) & (heads[:, :2] < corner_xy + size_wh), axis=1)

"""Synthetic dense crowds, replayed during adaptation to prevent catastrophic forgetting.

The images have no labels. The adapted network is trained to reproduce the original network's density maps on them.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from runtime.common.types import Frame
from train.data.augmentations import convert_to_greyscale
from train.data.scenes import AnnotatedImage

_CROWD_SIDE_PX = 320
_PATCHES_PER_CROWD = 40


def generate_dense_crowd(sources: Sequence[AnnotatedImage], rng: Generator) -> AnnotatedImage:
    """Return an unlabelled image of head-and-shoulder patches from `sources`, pasted in rows from back to front."""
    non_empty_sources = [source for source in sources if len(source.heads)]
    width = int(np.exp(rng.uniform(np.log(6), np.log(44))))
    height = width * 3 // 2
    patches = [
        _crop_head_patch(non_empty_sources[rng.integers(len(non_empty_sources))], (width, height), rng)
        for _ in range(_PATCHES_PER_CROWD)
    ]
    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    ellipse_mask = (columns**2 + rows**2 < 1).astype(np.uint8)
    side_px = _CROWD_SIDE_PX + 2 * height
    canvas = cv2.resize(sources[int(rng.integers(len(sources)))].image, (side_px, side_px))
    spacing_px = width * rng.uniform(0.65, 1.2)
    max_top, max_left = side_px - height, side_px - width
    grid = np.mgrid[0 : max_top : spacing_px * 0.8, 0:max_left:spacing_px].reshape(2, -1).T
    corners = (grid + rng.normal(0, spacing_px / 5, grid.shape)).clip(0, (max_top, max_left)).astype(int)
    for (top, left), patch_index in zip(corners, rng.integers(_PATCHES_PER_CROWD, size=len(corners)), strict=True):
        cv2.copyTo(patches[patch_index], ellipse_mask, canvas[top : top + height, left : left + width])
    image = _degrade_image(canvas[height:-height, height:-height], rng)
    return AnnotatedImage(image, np.empty((0, 3), np.float32))


def _crop_head_patch(source: AnnotatedImage, size_wh: tuple[int, int], rng: Generator) -> Frame:
    """Return the head and shoulders of a random person in `source`, with a random flip and brightness."""
    x, y, head_px = source.heads[rng.integers(len(source.heads))].tolist()
    width = max(4, round(2 * (head_px or rng.uniform(8, 18))))
    patch = cv2.getRectSubPix(source.image, (width, width * 3 // 2), (x, y + width / 4))
    patch = cv2.resize(patch, size_wh, interpolation=cv2.INTER_AREA)
    return cv2.convertScaleAbs(patch[:, ::-1] if rng.random() < 0.5 else patch, alpha=rng.uniform(0.7, 1.7))


def _degrade_image(image: Frame, rng: Generator) -> Frame:
    """Apply random blur, contrast and greyscale, because photos of dense crowds are often hazy or monochrome."""
    image = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.3, 0.8))
    contrast = rng.uniform(0.5, 1.2)
    image = cv2.convertScaleAbs(image, alpha=contrast, beta=max(0, 1 - contrast) * rng.uniform(60, 220))
    return convert_to_greyscale(image) if rng.random() < 0.2 else image

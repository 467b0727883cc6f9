"""Encodes a camera's frame and heat map for the API."""

import asyncio
import base64
import math
import weakref
from typing import Any

import cv2

from runtime.common.resize import downscale_frame, fit_inside
from runtime.common.types import Array
from runtime.counting.size_selector import BASE_SIDE_PX
from runtime.counting.visualization import SINGLE_HEAD_PEAK_DENSITY, compute_heat_levels
from runtime.pipeline.observation import PreviewFrame

_MAX_SIDE_PX = BASE_SIDE_PX
"""Most cameras are decoded at this size, so their full-size previews need no resize."""
_WIDTH_STEP_PX = 128
"""A requested width is rounded up to a multiple of this, so that clients share cache entries."""
_JPEG_QUALITY = 75
_REDUCED_SIZE_JPEG_QUALITY = 85
"""A browser hardly downscales a preview that matches its display size, so artifacts would be more visible."""


class PreviewCache:
    """Encodes each camera's latest frame once for each width, in a worker thread. It retains no frame."""

    def __init__(self, include_jpeg: bool) -> None:
        self._include_jpeg = include_jpeg
        self._entries: dict[tuple[int, int], tuple[weakref.ref[PreviewFrame], dict[str, Any]]] = {}

    async def get_fields(self, preview: PreviewFrame, display_width_px: int | None) -> dict[str, Any]:
        """Return `encode_preview` of `preview`, at a size that is sufficient for `display_width_px`."""
        step_count = math.ceil((display_width_px or _MAX_SIDE_PX) / _WIDTH_STEP_PX)
        max_width_px = min(step_count * _WIDTH_STEP_PX, _MAX_SIDE_PX)
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0]() is not None}
        key = id(preview), max_width_px
        if key not in self._entries:
            fields = await asyncio.to_thread(encode_preview, preview, self._include_jpeg, max_width_px)
            self._entries[key] = weakref.ref(preview), fields
        return self._entries[key][1]


def encode_preview(preview: PreviewFrame, include_jpeg: bool, max_width_px: int = _MAX_SIDE_PX) -> dict[str, Any]:
    """Return the size, the heat map and optionally the frame of `preview`, with the images in base64.

    The heat map is a grayscale PNG, to which the browser applies the color map.
    """
    frame = preview.captured_frame.frame
    size_wh = fit_inside(frame.shape[1::-1], (max_width_px, _MAX_SIDE_PX))
    fields: dict[str, Any] = {"size": size_wh}
    if include_jpeg:
        quality = _REDUCED_SIZE_JPEG_QUALITY if size_wh[0] == max_width_px < _MAX_SIDE_PX else _JPEG_QUALITY
        fields["jpeg"] = _encode_base64_image(
            ".jpg", downscale_frame(frame, size_wh), cv2.IMWRITE_JPEG_QUALITY, quality
        )
    if preview.result:
        gray_levels = compute_heat_levels(preview.result.density, SINGLE_HEAD_PEAK_DENSITY / 3, 99.9)
        fields |= {"heat": _encode_base64_image(".png", gray_levels), "extent": preview.result.extent_wh}
    return fields


def _encode_base64_image(suffix: str, image: Array, *encoder_options: int) -> str:
    return base64.b64encode(cv2.imencode(suffix, image, list(encoder_options))[1].tobytes()).decode()

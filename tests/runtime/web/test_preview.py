"""Tests of the sizes and the caching of preview frames."""

import asyncio
import base64
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from runtime.pipeline.observation import PreviewFrame
from runtime.sources.feed import CapturedFrame
from runtime.web.preview import PreviewCache
from tests.support.processes import wait_until


def create_preview(size_wh, level=0):
    return PreviewFrame(CapturedFrame(np.full((*size_wh[::-1], 3), level, np.uint8), 0), None)


def fetch_fields(cache, preview, display_width_px=None):
    with ThreadPoolExecutor(1) as pool:  # Playwright's event loop may be running in this thread.
        return pool.submit(asyncio.run, cache.get_fields(preview, display_width_px)).result()


def decode_jpeg(fields):
    return cv2.imdecode(np.frombuffer(base64.b64decode(fields["jpeg"]), np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize(
    ("frame_wh", "display_width_px", "expected_wh"),
    [
        ((1920, 1080), None, (1024, 576)),
        ((1920, 1080), 480, (512, 288)),
        ((1920, 1080), 5000, (1024, 576)),
        ((1080, 1920), 700, (576, 1024)),
        ((160, 96), 480, (160, 96)),
    ],
)
def test_preview_covers_the_display_width_up_to_its_size_limit(frame_wh, display_width_px, expected_wh):
    fields = fetch_fields(PreviewCache(include_jpeg=True), create_preview(frame_wh), display_width_px)
    assert fields["size"] == decode_jpeg(fields).shape[1::-1] == expected_wh


def test_cache_encodes_once_for_each_width_and_retains_no_frame():
    cache = PreviewCache(include_jpeg=True)
    for level in range(0, 250, 50):  # A new preview often has the `id` of a deleted one.
        preview = create_preview((640, 480), level)
        small_fields, large_fields = fetch_fields(cache, preview, 200), fetch_fields(cache, preview)
        assert fetch_fields(cache, preview, 250) is small_fields and fetch_fields(cache, preview) is large_fields
        assert decode_jpeg(small_fields).mean() == pytest.approx(level, abs=2)
        frame_reference = weakref.ref(preview.captured_frame.frame)
        del preview
        wait_until(lambda reference=frame_reference: reference() is None)

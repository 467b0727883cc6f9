"""Captures frames from USB and CSI cameras."""

import os
import time
from contextlib import closing
from dataclasses import dataclass

import cv2

from runtime.common.errors import UserError
from runtime.common.resize import downscale_frame
from runtime.common.types import Frame, Size
from runtime.sources.decoded_frame import DecodedFrame
from runtime.sources.decoder_options import USB_RESOLUTION_WH
from runtime.sources.gstreamer import GStreamerError, GStreamerPipeline
from runtime.sources.hardware_decoding import GStreamerFrame, ScalerCache
from runtime.sources.messages import OPEN_TIMEOUT_S, CaptureEvents, CaptureRequest, DecoderSelected, SetTimeout

_POLL_INTERVAL_S = 0.25
"""This bounds how long the capture process takes to notice a disconnected feed and release its camera."""


def capture_device(request: CaptureRequest) -> CaptureEvents:
    """Capture from a local camera, with GStreamer if `request.decoder_option` has a pipeline, or else with V4L2."""
    device_path = request.source.target
    if request.source.kind == "usb" and not os.access(device_path, os.R_OK | os.W_OK):
        raise UserError(f"{device_path} cannot be opened", "connect the camera, and add this user to the group 'video'")
    yield DecoderSelected(True)
    yield SetTimeout(extra_timeout_s=OPEN_TIMEOUT_S)
    if description := request.decoder_option.pipeline:
        yield from _capture_with_gstreamer(request, description)
    else:
        yield from _capture_with_v4l2(device_path, request.options.capture_size or USB_RESOLUTION_WH)


def _capture_with_gstreamer(request: CaptureRequest, description: str) -> CaptureEvents:
    with (
        closing(GStreamerPipeline(description, newest_only=True)) as pipeline,
        closing(ScalerCache(request.decoder_option.scaler)) as scalers,
    ):
        deadline_s = time.monotonic() + OPEN_TIMEOUT_S
        while time.monotonic() < deadline_s:
            if sample := pipeline.pull_sample(_POLL_INTERVAL_S):
                now_s = time.monotonic()
                deadline_s = now_s + request.read_timeout_s
                yield GStreamerFrame(
                    stored_wh=sample.size_wh, time_s=now_s, capture_time_s=now_s, sample=sample, scalers=scalers
                )
            else:
                yield SetTimeout()
    raise GStreamerError("no frame is arriving", "check the camera and its cable")


@dataclass(kw_only=True)
class _V4L2Frame(DecodedFrame):
    """A frame that OpenCV has grabbed, and decodes on first use."""

    capture: cv2.VideoCapture
    frame: "Frame | None" = None

    def to_bgr(self, size_wh: Size) -> Frame:
        return downscale_frame(self.get_luma(), size_wh)

    def get_luma(self) -> Frame:
        if self.frame is None:
            succeeded, self.frame = self.capture.retrieve()
            if not succeeded:
                raise UserError("the camera's frames cannot be decoded", "check its cable")
        return self.frame


def _capture_with_v4l2(device_path: str, capture_wh: Size) -> CaptureEvents:
    capture = cv2.VideoCapture(device_path, cv2.CAP_V4L2)
    try:
        # The driver selects the supported mode that is nearest to these settings.
        capture.set(cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, capture_wh[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, capture_wh[1])
        stored_wh = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        while capture.grab():
            now_s = time.monotonic()
            yield _V4L2Frame(stored_wh=stored_wh, time_s=now_s, capture_time_s=now_s, capture=capture)
    finally:
        capture.release()
    raise UserError(f"{device_path} delivers no frames", "check its cable, and close any other program that uses it")

"""Scaling, blurring and JPEG encoding of frames that leave the device in a report or a notification."""

import cv2

from runtime.common.types import Frame

_LONG_SIDE_PX = 960
_JPEG_QUALITY = 80
_BLURRED_LONG_SIDE_PX = 64  # A face that fills a quarter of a 16:9 frame's height keeps 9 pixels.


def create_canvas(frame: Frame, is_blurred: bool) -> Frame:
    """Return a copy of `frame` at a fixed size. A blur covers the entire frame, because a model may miss a head."""
    size_wh = _scale_size(frame, _LONG_SIDE_PX)
    if is_blurred:  # Downsampling discards the detail, whereas a filter alone could be partly inverted.
        frame = cv2.resize(frame, _scale_size(frame, _BLURRED_LONG_SIDE_PX), interpolation=cv2.INTER_AREA)
    is_shrunk = max(frame.shape[:2]) > _LONG_SIDE_PX
    return cv2.resize(frame, size_wh, interpolation=cv2.INTER_AREA if is_shrunk else cv2.INTER_CUBIC)


def encode_jpeg(image: Frame) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def _scale_size(frame: Frame, long_side_px: int) -> tuple[int, int]:
    height, width = frame.shape[:2]
    scale = long_side_px / max(height, width)
    return max(1, round(width * scale)), max(1, round(height * scale))

"""Frame resizing and aspect-preserving size computation."""

import cv2

from runtime.common.types import Frame, Size

MAX_SIDE_PX = 8192


def fit_inside(frame_wh: Size, box_wh: Size) -> Size:
    """Return the largest size with the aspect ratio of `frame_wh` that exceeds neither `frame_wh` nor `box_wh`."""
    scale = min(1, box_wh[0] / frame_wh[0], box_wh[1] / frame_wh[1])
    return max(1, round(frame_wh[0] * scale)), max(1, round(frame_wh[1] * scale))


def downscale_frame(frame: Frame, size_wh: Size) -> Frame:
    """Downscale `frame` to `size_wh` by repeated 2x2 averaging, followed by bilinear interpolation.

    This is several times faster than a single area resize.
    """
    while frame.shape[1] >= 2 * size_wh[0] and frame.shape[0] >= 2 * size_wh[1]:
        even_frame = frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2]
        frame = cv2.resize(even_frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return frame if frame.shape[1::-1] == size_wh else cv2.resize(frame, size_wh)


def resize_frame(frame: Frame, size_wh: Size) -> Frame:
    """Resize `frame` to `size_wh`, with bicubic interpolation for upscaling and `downscale_frame` otherwise."""
    if size_wh[0] > frame.shape[1]:
        return cv2.resize(frame, size_wh, interpolation=cv2.INTER_CUBIC)
    return downscale_frame(frame, size_wh)

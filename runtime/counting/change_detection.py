"""Detection of the regions in which a frame differs from a reference frame by more than the sensor noise."""

import math

import cv2
import numpy as np

from runtime.common.types import Frame

SAMPLE_PX = 4
"""Frames are compared as means over squares of this side, which reduces noise and still resolves the smallest head."""

_THRESHOLD_SIGMAS = 5.5  # noise exceeds this in about one frame in 200
_MIN_THRESHOLD_LEVELS = 6
_MAX_THRESHOLD_LEVELS = 16
_MAX_THRESHOLD_CONTRAST_FRACTION = 0.4
_SIGMA_PER_MEAN_ABSOLUTE_DEVIATION = 1.25  # for a normal distribution


def downsample_frame(frame: Frame) -> Frame:
    """Return the mean of each `SAMPLE_PX` square of `frame`. Partial squares are padded by edge replication."""
    bottom_padding, right_padding = (-side % SAMPLE_PX for side in frame.shape[:2])
    if bottom_padding or right_padding:
        frame = cv2.copyMakeBorder(frame, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
    for _ in range(round(math.log2(SAMPLE_PX))):  # repeated halving is several times faster than one resize in OpenCV
        frame = cv2.resize(frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return frame


def compute_change_mask(reference: Frame, current: Frame) -> Frame:
    """Return 255 for each sample where `current` differs from `reference` in any channel, and 0 elsewhere."""
    difference = cv2.absdiff(reference, current)
    threshold = _estimate_threshold(difference[::4, ::4], current[::4, ::4])
    return cv2.bitwise_not(cv2.inRange(difference, np.zeros(3), np.full(3, threshold, float)))


def _estimate_threshold(difference: Frame, frame: Frame) -> float:
    """Return a threshold in gray levels just above the noise in `difference`.

    The estimate assumes that most of the frame is static. Widespread motion inflates it, so the threshold has an upper
    bound, which is lower for a `frame` with low contrast.
    """
    mean_deviation = float(np.minimum(difference, _MAX_THRESHOLD_LEVELS // 2).mean())
    noise_sigma = _SIGMA_PER_MEAN_ABSOLUTE_DEVIATION * mean_deviation
    contrast = float(cv2.meanStdDev(frame)[1].max())
    threshold = max(_THRESHOLD_SIGMAS * noise_sigma, _MIN_THRESHOLD_LEVELS)
    return min(threshold, _MAX_THRESHOLD_LEVELS, _MAX_THRESHOLD_CONTRAST_FRACTION * contrast)

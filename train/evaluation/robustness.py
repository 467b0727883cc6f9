"""Measurement of counts under deterministic image corruptions, implemented independently of the augmentations."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from runtime.common.images import read_image
from runtime.common.types import Frame
from train.progress import track_progress

MAX_REPORT_IMAGES = 24
_LOW_LIGHT_EXPOSURE = 0.15


def simulate_low_light(frame: Frame) -> Frame:
    """Scale `frame` to 15% of its brightness, and add a sensor's read noise and shot noise."""
    signal = _LOW_LIGHT_EXPOSURE * frame
    noise = np.random.default_rng(0).normal(size=frame.shape) * np.sqrt(3**2 + 0.2 * signal)
    return (signal + noise).round().clip(0, 255).astype(np.uint8)


def simulate_amplified_low_light(frame: Frame) -> Frame:
    """Apply `simulate_low_light`, a median filter, and the gain that restores the original brightness."""
    return cv2.convertScaleAbs(cv2.medianBlur(simulate_low_light(frame), 3), alpha=1 / _LOW_LIGHT_EXPOSURE)


def compress_jpeg(frame: Frame) -> Frame:
    """Return `frame` after JPEG encoding at quality 10."""
    _, encoded = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, 10))
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


def generate_binary_noise(frame: Frame) -> Frame:
    """Return an image of random black and white 2x2 blocks, of about the size of `frame`."""
    blocks = np.random.default_rng(0).integers(0, 2, (frame.shape[0] // 2 + 1, frame.shape[1] // 2 + 1, 1), np.uint8)
    return (255 * blocks).repeat(2, 0).repeat(2, 1).repeat(3, 2)


CORRUPTIONS: dict[str, Callable[[Frame], Frame]] = {
    "delivered at half size": lambda frame: cv2.resize(frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "delivered at double size": lambda frame: cv2.resize(frame, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC),
    "15% light with sensor noise": simulate_low_light,
    "the same, denoised and brightened": simulate_amplified_low_light,
    "JPEG quality 10": compress_jpeg,
    "motion blur, 7 px": lambda frame: cv2.blur(frame, (7, 1)),
    "fog, 40% contrast": lambda frame: cv2.convertScaleAbs(frame, alpha=0.4, beta=0.6 * 200),
    "on its side": lambda frame: cv2.rotate(frame, cv2.ROTATE_90_CLOCKWISE),
    "grain with nobody in it": generate_binary_noise,
}


def compute_mean_counts(count_frame: Callable[[Frame], float], images: Sequence[Path]) -> dict[str, float]:
    """Return the mean count of `images` under the key `clean`, and under each key of `CORRUPTIONS`."""
    counts: dict[str, list[float]] = {}
    for path in track_progress(images, "Camera faults", "image", leave=False):
        frame = read_image(path)
        counts.setdefault("clean", []).append(count_frame(frame))
        for name, corrupt_frame in CORRUPTIONS.items():
            counts.setdefault(name, []).append(count_frame(corrupt_frame(frame)))
    return {name: float(np.mean(values)) for name, values in counts.items()}


def create_robustness_report(count_frame: Callable[[Frame], float], images: Sequence[Path]) -> str:
    """Return a text table of the mean count under each corruption, for up to `MAX_REPORT_IMAGES` of `images`."""
    selected_images = images[:: math.ceil(len(images) / MAX_REPORT_IMAGES)]
    mean_counts = compute_mean_counts(count_frame, selected_images)
    title = f"Camera fault ({len(selected_images)} images)"
    lines = [f"{title:<36}{'mean count':>12}{'to clean':>10}"]
    for name, mean_count in mean_counts.items():
        has_ratio = mean_counts["clean"] >= 1 and CORRUPTIONS.get(name) is not generate_binary_noise
        ratio = f"{mean_count / mean_counts['clean']:.2f}" if has_ratio else "-"
        lines.append(f"{name:<36}{mean_count:>12.1f}{ratio:>10}")
    return "\n".join(lines)

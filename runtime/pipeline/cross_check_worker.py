"""The worker process that performs one cross-check with minimal memory.

It reads a pickled tuple of an image, its unmasked cell weights and its count from standard input, and prints the
quality flags and its own CPU time as JSON.
"""

import json
import os
import pickle
import sys
import time

import cv2
import numpy as np

from runtime.backends.model_file import resolve_model_path
from runtime.backends.onnx_runtime import OnnxRuntimeBackend, has_int8_products
from runtime.common.cli import run_command
from runtime.common.quality_flags import QualityFlag
from runtime.common.resize import downscale_frame, fit_inside
from runtime.common.types import Density, Frame
from runtime.counting.counter import Counter
from runtime.counting.quality import check_model_agreement, check_orientation
from runtime.counting.size_selector import BELOW_BASE_SIDE_PX

_NICENESS = 10
_WINDOW_SIDE_PX = 288  # The attention window of the `large` model, and the size of its training crops.


def predict_large_density(image: Frame) -> Density:
    """Return the `large` model's density map for `image`, computed window by window so that memory is constant."""
    height, width = image.shape[:2]
    model_path = resolve_model_path("large")
    with OnnxRuntimeBackend(model_path, threads=1, minimise_memory=True, int8_products=has_int8_products()) as backend:

        def predict_window(top: int, left: int) -> Density:
            return backend.predict_density(image[top : top + _WINDOW_SIDE_PX, left : left + _WINDOW_SIDE_PX])

        lefts = range(0, width, _WINDOW_SIDE_PX)
        return np.block([[predict_window(top, left) for left in lefts] for top in range(0, height, _WINDOW_SIDE_PX)])


def check_image_orientation(image: Frame) -> list[QualityFlag]:
    """Return a flag if the people in `image` are not upright, counting only a downscaled copy with `edge`."""
    size_wh = fit_inside((image.shape[1], image.shape[0]), (BELOW_BASE_SIDE_PX, BELOW_BASE_SIDE_PX))
    small_image = downscale_frame(image, size_wh)
    with Counter("edge", on_cpu=True, threads=1) as counter:
        submit_resized = counter.predictor.submit_resized
        count = submit_resized(small_image).result().count
        return check_orientation(small_image, count, lambda rotated: submit_resized(rotated).density_stats)


def main() -> None:
    os.nice(_NICENESS)
    image, unmasked_weights, count = pickle.load(sys.stdin.buffer)
    large_density = predict_large_density(image)
    large_density = large_density * cv2.resize(unmasked_weights, large_density.shape[::-1])
    flags = check_model_agreement(count, float(large_density.sum())) + check_image_orientation(image)
    print(json.dumps({"quality_flags": [vars(flag) for flag in flags], "cpu_time_s": time.process_time()}))


if __name__ == "__main__":
    run_command(main)

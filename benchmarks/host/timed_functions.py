"""Prints as JSON the CPU time of converting, drawing and encoding one frame. Its arguments are CLIP MAPS_FILE.

It runs the `runtime` of this commit or of b6745b1, whichever is in the working directory.
"""

import json
import pkgutil
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from types import SimpleNamespace

import cv2
import numpy as np

from runtime import Counter, Result
from runtime.sources.address import parse_source
from runtime.sources.feed import FeedOptions

_SOURCE_WH = (1920, 1080)
_INFERENCE_WH = (1024, 576)
_CARD_WIDTH_PX = 512
_REPEAT_COUNT = 9


def list_cases(clip: str, density: np.ndarray) -> dict[str, Callable[[], object]]:
    """Return the functions to time, by name. They process the first frame of `clip`, whose map is `density`."""
    resolve, source = pkgutil.resolve_name, parse_source(clip)
    if Counter.__module__ == "runtime.counter":
        decoded_frames = resolve("runtime.sources.recorded:Recording")(source, FeedOptions()).pictures()
        names = "sources.picture:render", "drawing:heat_map", "web.present:encoded"
        card_arguments = ()
    else:
        decoded_frames = resolve("runtime.sources.recorded:RecordingReader")(source, FeedOptions()).decode_frames()
        names = (
            "sources.decoded_frame:render_frame",
            "counting.visualization:draw_heat_map",
            "web.preview:encode_preview",
        )
        card_arguments = (_CARD_WIDTH_PX,)
    render_frame, draw_heat_map, encode_preview = (resolve(f"runtime.{name}") for name in names)
    decoded = next(decoded_frames)
    full_frame = render_frame(decoded, FeedOptions(), _SOURCE_WH)
    captured = SimpleNamespace(frame=render_frame(decoded, FeedOptions(), _INFERENCE_WH))
    result = Result(float(density.sum()), density, density.shape[::-1])
    preview = SimpleNamespace(captured_frame=captured, shot=captured, result=result)
    return {
        "convert": lambda: render_frame(decoded, FeedOptions(), _INFERENCE_WH),
        "draw": lambda: draw_heat_map(full_frame, result),
        "encode_full": lambda: json.dumps(encode_preview(preview, True)),
        "encode_card": lambda: json.dumps(encode_preview(preview, True, *card_arguments)),
    }


def main() -> None:
    cv2.setNumThreads(1)
    cases = list_cases(sys.argv[1], np.load(sys.argv[2])["{}x{}".format(*_INFERENCE_WH)][0])
    times_ms = {
        f"{name}_ms": 1000 * statistics.median(timeit.Timer(function, timer=time.thread_time).repeat(_REPEAT_COUNT, 1))
        for name, function in cases.items()
    }
    print(json.dumps(times_ms))


if __name__ == "__main__":
    main()

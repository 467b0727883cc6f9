"""Generates benchmark frames and videos of any size from the demo clip."""

from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from runtime.common.types import Frame, Size
from runtime.sources import read_frames

DEFAULT_SIZES_WH = ((640, 480), (1024, 768), (1280, 720), (1920, 1080), (3840, 2160))


def create_tiled_frame(size_wh: Size) -> Frame:
    """Return a frame of `size_wh` that repeats a crop of the demo clip's pedestrians at their original scale."""
    width, height = size_wh
    with closing(read_frames("demo")) as frames:
        tile = next(islice(frames, 80, None))[120:360, 260:]
    repeat_counts = -(-height // tile.shape[0]), -(-width // tile.shape[1]), 1
    return np.ascontiguousarray(np.tile(tile, repeat_counts)[:height, :width])


def write_clip(path: Path, size_wh: Size, frame_count: int) -> Path:
    """Write `frame_count` frames of the demo clip, resized to `size_wh`, and return `path`.

    The codec is MPEG-4 Part 2, the only one that every OpenCV build can encode.
    """
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, size_wh)
    for frame in islice(cycle(read_frames("demo")), frame_count):
        writer.write(cv2.resize(frame, size_wh))
    writer.release()
    return path

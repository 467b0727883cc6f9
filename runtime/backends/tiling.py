"""Inference on a large frame in overlapping tiles, which bounds the memory use.

The networks have a limited receptive field. Each tile starts on the network's grid, and only its cells that are at
least half the overlap from a cut are retained, so the joined maps approximate the full frame's map.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from runtime.backends.model_file import ModelInfo
from runtime.common.types import Density, Frame, Size

DEFAULT_TILE_SIDE_PX = 1152  # a typical inference resolution needs one tile, and 1080p needs two
OVERLAP_PX = 288  # each of two adjacent tiles retains half of it
MIN_TILE_SIDE_PX = 2 * OVERLAP_PX

FrameSubmitter = Callable[[Frame], Callable[[], Density]]


class TileSpan(NamedTuple):
    """A tile's extent along one axis.

    Attributes:
        pixels: The slice of the frame.
        retained_cells: The slice of the tile's density map that is used in the result.
    """

    pixels: slice
    retained_cells: slice


def compute_tile_spans(length: int, max_length: int, multiple: int, stride: int) -> list[TileSpan]:
    """Return the fewest spans of at most `max_length` pixels that cover `length` pixels.

    Each span starts at a multiple of `multiple`, and all but the last have the same length. `stride` is the side of a
    density cell in pixels.
    """
    if length <= max_length or max_length < MIN_TILE_SIDE_PX:
        return [TileSpan(slice(0, length), slice(None))]
    overlap_px = math.ceil(OVERLAP_PX / multiple) * multiple
    tile_count = math.ceil((length - overlap_px) / (max_length // multiple * multiple - overlap_px))
    step_px = math.ceil((length - overlap_px) / tile_count / multiple) * multiple
    margin_cells = overlap_px // 2 // stride
    spans = []
    for index in range(tile_count):
        pixels = slice(index * step_px, min(length, (index + 1) * step_px + overlap_px))
        start_cell = margin_cells if index > 0 else 0
        stop_cell = step_px // stride + margin_cells if index < tile_count - 1 else None
        spans.append(TileSpan(pixels, slice(start_cell, stop_cell)))
    return spans


def submit_in_tiles(
    submit_frame: FrameSubmitter, frame: Frame, tile_wh: Size, model: ModelInfo
) -> Callable[[], Density]:
    """Pass `frame` to `submit_frame` in tiles of at most `tile_wh`, and return a collector of the joined map."""
    height, width = frame.shape[:2]
    column_spans = compute_tile_spans(width, tile_wh[0], model.multiple, model.stride)
    row_spans = compute_tile_spans(height, tile_wh[1], model.multiple, model.stride)
    if len(column_spans) == len(row_spans) == 1:
        return submit_frame(frame)

    def submit_tile(rows: TileSpan, columns: TileSpan) -> Callable[[], Density]:
        collect_density = submit_frame(frame[rows.pixels, columns.pixels])
        return lambda: collect_density()[rows.retained_cells, columns.retained_cells]

    collectors = [[submit_tile(rows, columns) for columns in column_spans] for rows in row_spans]
    return lambda: np.block([[collect_tile() for collect_tile in row] for row in collectors])

"""Tests of tiled_density inference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.tiling import MIN_TILE_SIDE_PX, OVERLAP_PX, compute_tile_spans, submit_in_tiles


@given(
    st.integers(1, 8192), st.integers(MIN_TILE_SIDE_PX, 2000), st.sampled_from([(32, 8), (16, 4), (16, 1), (288, 8)])
)
def test_spans_retain_each_cell_once_with_margin_from_cuts(length, max_length, grid):
    multiple, stride = grid
    retained_offsets = []
    for span in compute_tile_spans(length, max_length, multiple, stride):
        start, stop = span.pixels.start, span.pixels.stop
        assert start % multiple == 0
        assert stop - start <= max_length
        cells = range(start, stop, stride)[span.retained_cells]
        assert start == 0 or cells[0] - start >= OVERLAP_PX // 2
        assert stop == length or stop - cells[-1] - stride >= OVERLAP_PX // 2
        retained_offsets += cells
    assert retained_offsets == list(range(0, length, stride))


@pytest.mark.parametrize("size_wh", [(765, 171), (171, 765)])
def test_tiled_map_matches_full_frame_map(demo_frame, size_wh):
    frame = np.tile(demo_frame[140:311, 400:700], (5, 3, 1))[: size_wh[1], : size_wh[0]]
    with OnnxRuntimeBackend(SHIPPED_MODEL) as backend:
        full_density, tiled_density = (
            backend.predict_density(frame),
            submit_in_tiles(backend.submit_frame, frame, (576, 576), ModelFile.load().info)(),
        )
    assert full_density.sum() > 5
    assert np.abs(full_density - tiled_density).sum() < 0.001 * full_density.sum()

"""The tracker's inputs: head positions in each frame, and optical flow between consecutive frames."""

from functools import cached_property

import cv2
import numpy as np

from runtime.common.resize import downscale_frame
from runtime.common.types import Array, Frame
from runtime.counting.change_detection import SAMPLE_PX, downsample_frame
from runtime.counting.localization import PeakBasins
from runtime.flow.points import CELL_SIZE_PX, compute_norm, find_first_occurrences, get_cell_indices

_MIN_HEAD_MASS = 0.25  # In people.
_NEIGHBOURHOOD_CELLS_WH = (5, 5)

_LUCAS_KANADE_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.1)

# The coarse flow is measured on a pyramid of the thumbnails, once for all the heads in a block.
_COARSE_PATCH_SIZE_WH = (8, 8)  # In thumbnail pixels.
_COARSE_MAX_LEVEL = 2
_COARSE_MARGIN_PX = 48  # Closer to the border, too much of a patch leaves the frame.
_COARSE_BLOCK_SIZE_PX = 24

# The fine flow follows a patch that covers the head and shoulders. OpenCV vectorizes a width of 8, and a shorter
# patch drifts in a dense crowd.
_PATCH_SIZE_WH = (8, 21)
_PATCH_OFFSET_XY = (0, 6)
_CROP_MARGIN_PX = 24  # This covers half a patch and the distance that Lucas-Kanade can move it.
_MIN_HYPOTHESIS_SEPARATION_PX = 2  # Closer initial estimates converge to the same result.
_OVERRIDE_ERROR_RATIO = 1.8  # The coarse flow overrides a track's prediction only with this many times less error.


class FrameFeatures:
    """The grayscale image, local density and detected heads of one frame, at the inference resolution.

    Args:
        frame: The BGR frame. Any resolution is accepted, but the inference resolution is the fastest.
        density: The frame's density map.
        extent_wh: The frame's size in density map cells.
        stride: The side of a density map cell in pixels.
    """

    def __init__(self, frame: Frame, density: Array, extent_wh: tuple[float, float], stride: int) -> None:
        self.size_wh = max(1, round(extent_wh[0] * stride)), max(1, round(extent_wh[1] * stride))
        self.gray_image = cv2.cvtColor(downscale_frame(frame, self.size_wh), cv2.COLOR_BGR2GRAY)
        self.thumbnail = downsample_frame(self.gray_image)
        self.density = _apply_sum_pooling(density, CELL_SIZE_PX // stride)
        self.local_density = compute_local_mean(self.density)

    @property
    def head_xy(self) -> Array:
        return self._heads[0]

    @property
    def head_mass(self) -> Array:
        return self._heads[1]

    @cached_property
    def _heads(self) -> tuple[Array, Array]:
        """The position in pixels and the mass of each head, which a frame that is not tracked never computes."""
        basins = PeakBasins(self.density)
        head_count = int(np.rint(basins.mass[basins.mass > _MIN_HEAD_MASS]).clip(1).sum())
        heads = basins.locate_heads(head_count)
        return heads.xy * CELL_SIZE_PX, heads.mass


class FrameMotion:
    """The sparse Lucas-Kanade optical flow from the `previous` frame to the `current` frame."""

    def __init__(self, previous: FrameFeatures, current: FrameFeatures) -> None:
        self._images = downscale_frame(previous.gray_image, current.size_wh), current.gray_image
        self._thumbnails = downscale_frame(previous.thumbnail, current.thumbnail.shape[::-1]), current.thumbnail

    def compute_coarse_flow(self, xy: Array) -> Array:
        """Return the displacement in pixels of the area around each point of `xy`, or NaN where it has no texture."""
        max_xy = np.subtract(self._images[1].shape[::-1], _COARSE_MARGIN_PX)
        start_xy = (np.minimum(np.maximum(xy, _COARSE_MARGIN_PX), max_xy) / SAMPLE_PX).astype(np.float32)
        end_xy, is_found, _ = cv2.calcOpticalFlowPyrLK(
            *self._thumbnails,
            start_xy,
            start_xy.copy(),
            winSize=_COARSE_PATCH_SIZE_WH,
            maxLevel=_COARSE_MAX_LEVEL,
            criteria=_LUCAS_KANADE_CRITERIA,
            flags=cv2.OPTFLOW_LK_GET_MIN_EIGENVALS,  # This skips computing the errors.
        )
        return np.where(is_found, SAMPLE_PX * (end_xy - start_xy), np.nan)

    def estimate_displacements(self, xy: Array, predicted: Array, merge_factor: Array) -> tuple[Array, Array]:
        """Return the predicted and the observed displacement in pixels of each head at `xy`.

        The coarse flow replaces the NaN rows of `predicted`. The fine flow then starts from both the prediction and the
        coarse flow, because the coarse flow detects a sudden turn but misses a person who walks against a crowd. The
        result that started from the prediction is preferred, except where `merge_factor` approaches 1: merged heads
        could confirm any prediction.
        """
        coarse_flow = self._compute_block_flow(xy)
        predicted = np.where(np.isnan(predicted), coarse_flow, predicted)
        divergent = np.flatnonzero(compute_norm(predicted - coarse_flow) > _MIN_HYPOTHESIS_SEPARATION_PX)
        refined, errors = self._refine_displacements(
            np.concatenate([xy, xy.take(divergent, axis=0)]),
            np.concatenate([predicted, coarse_flow.take(divergent, axis=0)]),
        )
        observed, refined_flow = refined[: len(xy)], refined[len(xy) :]
        prediction_errors, flow_errors = errors[divergent], errors[len(xy) :]
        is_flow_better = flow_errors * _OVERRIDE_ERROR_RATIO ** (1 - merge_factor[divergent, 0]) < prediction_errors
        observed[divergent[is_flow_better]] = refined_flow[is_flow_better]
        return predicted, observed

    def _compute_block_flow(self, xy: Array) -> Array:
        """Return for each head at `xy` the coarse flow at the first head in its block, or zeros if that is unknown."""
        shape_hw = tuple(side // _COARSE_BLOCK_SIZE_PX + 1 for side in self._images[1].shape)
        blocks = np.ravel_multi_index(get_cell_indices(xy, shape_hw, _COARSE_BLOCK_SIZE_PX), shape_hw)
        first_heads = find_first_occurrences(blocks)
        is_first = first_heads == np.arange(len(xy))
        flow = self.compute_coarse_flow(xy.compress(is_first, axis=0))
        flow[np.isnan(flow)] = 0
        return flow.take(np.cumsum(is_first)[first_heads] - 1, axis=0)

    def _refine_displacements(self, xy: Array, initial: Array) -> tuple[Array, Array]:
        """Return the fine flow and its error for each head at `xy`, which are `initial` and infinity on failure."""
        # OpenCV computes the gradients of its whole input, so the images are cropped to the patches.
        patch_xy = xy + _PATCH_OFFSET_XY
        left, top, width, height = cv2.boundingRect(np.concatenate([patch_xy, patch_xy + initial], dtype=np.float32))
        rows = _pad_range(top, top + height, self._images[1].shape[0])
        columns = _pad_range(left, left + width, self._images[1].shape[1])
        start_xy = (patch_xy - (columns.start, rows.start)).astype(np.float32)
        end_xy, is_found, errors = cv2.calcOpticalFlowPyrLK(
            self._images[0][rows, columns],
            self._images[1][rows, columns],
            start_xy,
            (start_xy + initial).astype(np.float32),
            winSize=_PATCH_SIZE_WH,
            maxLevel=0,
            criteria=_LUCAS_KANADE_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        return np.where(is_found, end_xy - start_xy, initial), np.where(is_found, errors, np.inf).ravel()


def compute_local_mean(cell_values: Array) -> Array:
    """Return the mean of `cell_values` over the neighbourhood of each cell."""
    return cv2.blur(cell_values.astype(np.float32), _NEIGHBOURHOOD_CELLS_WH)


def _pad_range(start_px: int, stop_px: int, side_px: int) -> slice:
    """Return a non-empty slice of an axis of length `side_px`, with `_CROP_MARGIN_PX` around the given range."""
    padded_start_px = min(max(start_px - _CROP_MARGIN_PX, 0), side_px - 1)
    return slice(padded_start_px, max(stop_px + _CROP_MARGIN_PX, padded_start_px + 1))


def _apply_sum_pooling(density: Array, pool_size: int) -> Array:
    """Return `density` summed over squares of `pool_size` by `pool_size` cells."""
    if pool_size > 1:
        for axis in (0, 1):
            density = np.add.reduceat(density, np.arange(0, density.shape[axis], pool_size), axis)
    return density

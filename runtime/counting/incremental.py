"""Incremental counting for a fixed camera: the network runs only on the regions that have changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import cv2

from runtime.common.types import Density, Frame
from runtime.counting.change_detection import SAMPLE_PX, compute_change_mask, downsample_frame
from runtime.counting.patches import RecountPatch, plan_patches

DensityCollector: TypeAlias = Callable[[], Density]
"""Waits for a submitted inference and returns its density map."""

REFRESH_INTERVAL_FRAMES = 50
"""The full frame is counted again after at most this many frames."""
_MAX_BACKOFF_FRAMES = 16


class NetworkHandle(NamedTuple):
    """A backend-independent handle to a network.

    Attributes:
        submit_frame: Starts inference on a frame at its current size.
        stride: The side of a density cell in pixels.
        patch_grid_px: A patch must start at a multiple of this. None disables patches.
    """

    submit_frame: Callable[[Frame], DensityCollector]
    stride: int
    patch_grid_px: int | None = None


@dataclass(frozen=True)
class _CachedPrediction:
    """A density map, with the downsampled pixels from which each of its regions was computed."""

    network: NetworkHandle
    frame_shape: tuple[int, ...]
    reference_samples: Frame
    collect_density: DensityCollector

    def is_compatible(self, network: NetworkHandle, frame: Frame) -> bool:
        return self.network == network and self.frame_shape == frame.shape


class Recount:
    """Caches one camera's density map, and updates it where a new frame has changed.

    Each region is compared with the pixels that it was last counted from, and not with the previous frame, so a
    gradual change accumulates until it is detected.
    """

    def __init__(self) -> None:
        self._cached: _CachedPrediction | None = None
        self._frames_until_refresh = 0
        self._frames_until_comparison = 0
        self._backoff_frames = 0

    def submit_frame(
        self, network: NetworkHandle, frame: Frame, full_prediction: DensityCollector | None = None
    ) -> DensityCollector:
        """Start computing the density map of `frame`, reusing the cached map where possible.

        Args:
            network: The network to run.
            frame: The frame at the inference resolution.
            full_prediction: The prediction for the full `frame`, if the caller has already submitted it.
        """
        cached, self._cached = self._cached, None  # an exception leaves the cache empty
        self._frames_until_refresh -= 1
        self._frames_until_comparison -= 1
        if self._frames_until_comparison > 0:
            return full_prediction or network.submit_frame(frame)
        samples = downsample_frame(frame)
        patches = None
        if cached and not full_prediction and cached.is_compatible(network, frame) and self._frames_until_refresh >= 0:
            patches = _find_patches(cached, samples)
            self._update_backoff(needs_full_frame=patches is None)
        if not cached or patches is None:
            collect_density = cache(full_prediction or network.submit_frame(frame))
            cached = _CachedPrediction(network, frame.shape, samples, collect_density)
            self._frames_until_refresh = REFRESH_INTERVAL_FRAMES
        elif patches:
            cached = _apply_patches(cached, frame, samples, patches)
        self._cached = cached
        return partial(self._collect_copy, cached.collect_density)

    def _update_backoff(self, needs_full_frame: bool) -> None:
        """Back off exponentially while the full frame keeps changing, which limits the cost of change detection."""
        if needs_full_frame:
            self._frames_until_comparison = self._backoff_frames
            self._backoff_frames = min(max(1, 2 * self._backoff_frames), _MAX_BACKOFF_FRAMES)
        else:
            self._frames_until_comparison = self._backoff_frames = 0

    def _collect_copy(self, collect_density: DensityCollector) -> Density:
        """Return a copy of the density map, which the caller may modify. A failed inference clears the cache."""
        try:
            return collect_density().copy()
        except Exception:
            self._cached = None
            raise


def _find_patches(cached: _CachedPrediction, samples: Frame) -> list[RecountPatch] | None:
    """Return the patches in which `samples` differs from `cached`, or None if the full frame must be counted."""
    change_mask = compute_change_mask(cached.reference_samples, samples)
    if not cv2.countNonZero(change_mask):
        return []
    if not cached.network.patch_grid_px:
        return None
    height, width = cached.frame_shape[:2]
    return plan_patches(change_mask, (width, height), cached.network.stride, cached.network.patch_grid_px)


def _apply_patches(
    cached: _CachedPrediction, frame: Frame, samples: Frame, patches: list[RecountPatch]
) -> _CachedPrediction:
    """Run the network on each of `patches`, and return `cached` with its map and reference samples updated."""
    density = cached.collect_density().copy()
    stride = cached.network.stride
    for changed_box, updated_box, input_box in patches:
        patch_density = cached.network.submit_frame(frame[input_box.to_slices(1)])()
        density[updated_box.to_slices(stride)] = patch_density[updated_box.to_slices(stride, input_box)]
        sample_slices = changed_box.to_slices(SAMPLE_PX)
        cached.reference_samples[sample_slices] = samples[sample_slices]
    return replace(cached, collect_density=lambda: density)

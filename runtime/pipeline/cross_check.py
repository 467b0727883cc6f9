"""The cross-check (`second_opinion`), which periodically recounts one camera's frame with the `large` model.

A disagreement becomes a quality flag of that camera. A check takes seconds, so each one runs `cross_check_worker` in a
new low-priority process on one core, where it delays no frame and retains no memory between checks.
"""

import json
import logging
import math
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from runtime.backends.cpu import get_affinity_core_count
from runtime.common.cli import format_error
from runtime.common.quality_flags import QualityFlag, deduplicate_flags
from runtime.common.resize import resize_frame
from runtime.common.types import Density, Frame
from runtime.common.worker_process import describe_exit, start_worker

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

logger = logging.getLogger(__name__)

MAX_CPU_FRACTION = 0.1
MIN_CHECK_INTERVAL_S = 20.0
RECORDING_CHECK_INTERVAL_FRAMES = 1000
"""The minimum number of counted frames of a recording for each check, which bounds the checks' share of its cost."""
FLAG_LIFETIME_S = 1800.0
"""A flag that no later check has replaced expires after this time on its camera's timeline."""
MAX_TILE_SIZE_WH = (1152, 864)
"""A larger frame is checked one tile at a time, which bounds the time and memory of each check."""
THREAD_NAME = "cross-check"

_WORKER_TIMEOUT_S = 600.0
_FAILED_CHECK_CPU_TIME_S = 60.0  # The CPU time charged for a failed check, which delays the next attempt.
# Without this setting, glibc retains the memory that is freed after the weights have been loaded.
_WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "131072"}


@dataclass(frozen=True)
class _TileResult:
    """The flags of a successful check, and the time of the checked frame on its camera's timeline."""

    flags: list[QualityFlag]
    timeline_s: float


@dataclass
class _CameraCheckState:
    """The scheduling state and the latest cross-check results of one camera."""

    next_tile_index: int = 0
    last_check_time_s: float = -math.inf
    last_frame_time_s: float = -math.inf
    timeline_s: float = 0.0
    """The time of the latest frame on the camera's timeline."""
    frame_count: int = 0
    """The number of frames since the last check started."""
    last_check_timeline_s: float = -math.inf
    results_by_tile: dict[int, _TileResult] = field(default_factory=dict)
    """The checking thread replaces this mapping and never mutates it."""

    def get_flags(self, min_age_s: float = 0) -> dict[int, list[QualityFlag]]:
        """Return the unexpired flags that are at least `min_age_s` old, by tile index."""
        return {
            index: result.flags
            for index, result in self.results_by_tile.items()
            if result.flags and min_age_s <= max(0, self.timeline_s - result.timeline_s) < FLAG_LIFETIME_S
        }

    def find_expiring_tile(self) -> int | None:
        """Return the index of a tile whose flags are past half of their lifetime, or None if there is none."""
        return next(iter(self.get_flags(FLAG_LIFETIME_S / 2)), None)


class CrossChecker:
    """Runs one cross-check at a time, round-robin over the cameras that are delivering frames.

    Checks are scheduled on `clock`, which limits their CPU use. A tile with expiring flags is checked out of turn, so
    that flags expire only if checks keep failing or cannot keep up.

    `submit_frame` and `remove_camera` never block, and must be called from a single thread.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_check_s = clock() + MIN_CHECK_INTERVAL_S
        self._camera_states: dict[Hashable, _CameraCheckState] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._has_warned = False
        self._thread: threading.Thread | None = None

    @property
    def is_checking(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def submit_frame(
        self,
        camera: Hashable,
        frame: Frame,
        result: "Result",
        timeline_s: float,
        unmasked_weights: "Density | None" = None,
    ) -> list[QualityFlag]:
        """Start a check of `frame` if one is due for `camera`, and return the flags from the camera's earlier checks.

        Args:
            camera: A key that identifies the camera.
            frame: The frame that was counted.
            result: The result of the camera's own model.
            timeline_s: The frame's time, which for a recording advances with its position.
            unmasked_weights: The fraction of each cell outside the camera's masks, by which the density of `result`
                has already been multiplied. None means that there are no masks.
        """
        now_s = self._clock()
        state = self._camera_states.setdefault(camera, _CameraCheckState())
        state.last_frame_time_s = now_s
        state.timeline_s = timeline_s
        state.frame_count += 1
        flags = list(deduplicate_flags(flag for flags in state.get_flags().values() for flag in flags))
        if self._is_check_due(state, now_s):
            if unmasked_weights is None:
                unmasked_weights = np.ones_like(result.density)
            self._start_check(state, frame, result, unmasked_weights)
        return flags

    def remove_camera(self, camera: Hashable) -> None:
        self._camera_states.pop(camera, None)

    def close(self) -> None:
        self._is_closed = True
        if self._process:
            self._process.kill()

    def _is_check_due(self, state: _CameraCheckState, now_s: float) -> bool:
        return now_s >= self._next_check_s and state is self._select_next_camera(now_s)

    def _select_next_camera(self, now_s: float) -> _CameraCheckState:
        """Return the least recently checked of the active cameras, preferring those with expiring flags."""
        active_states = [
            state for state in self._camera_states.values() if now_s - state.last_frame_time_s < MIN_CHECK_INTERVAL_S
        ]
        return min(active_states, key=lambda state: (state.find_expiring_tile() is None, state.last_check_time_s))

    def _start_check(self, state: _CameraCheckState, frame: Frame, result: "Result", unmasked_weights: Density) -> None:
        """Check the camera's next tile in a background thread, which stores the flags in `state`."""
        tiles = _compute_tiles(result)
        tile_index = state.find_expiring_tile()
        if tile_index is None or tile_index >= len(tiles):
            tile_index = state.next_tile_index % len(tiles)
            state.next_tile_index = tile_index + 1
        rows, columns = tiles[tile_index]
        state.last_check_timeline_s = timeline_s = state.timeline_s
        state.frame_count = 0
        state.last_check_time_s = self._clock()
        self._next_check_s = math.inf  # `_run_worker` schedules the next check when this one ends.

        def check_tile() -> None:
            image = _crop_tile(frame, result, rows, columns)
            flags = self._run_worker(image, unmasked_weights[rows, columns], float(result.density[rows, columns].sum()))
            if flags is None:  # A failed check is no evidence against the earlier flags.
                return
            # The number of tiles changes with the inference resolution.
            valid_results = {index: value for index, value in state.results_by_tile.items() if index < len(tiles)}
            state.results_by_tile = valid_results | {tile_index: _TileResult(flags, timeline_s)}

        self._thread = threading.Thread(target=check_tile, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _run_worker(self, image: Frame, unmasked_weights: Density, count: float) -> list[QualityFlag] | None:
        """Return one tile's flags, or None if the worker fails. Schedule the next check within `MAX_CPU_FRACTION`."""
        start_s = self._clock()
        cpu_time_s = _FAILED_CHECK_CPU_TIME_S
        try:
            self._process = process = start_worker(
                "runtime.pipeline.cross_check_worker",
                environment=_WORKER_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            with process:
                try:
                    request = pickle.dumps((image, unmasked_weights, count))
                    stdout, stderr = process.communicate(request, _WORKER_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    process.kill()
                    raise TimeoutError(f"its process did not finish within {_WORKER_TIMEOUT_S:g} s") from None
            if process.returncode:
                raise ChildProcessError(describe_exit(process.returncode, stderr))
            response = json.loads(stdout)
            cpu_time_s = response["cpu_time_s"]
            return [QualityFlag(**fields) for fields in response["quality_flags"]]
        except (OSError, ValueError) as error:
            if not self._is_closed and not self._has_warned:
                self._has_warned = True
                logger.warning("the cross-check (second_opinion) failed: %s", format_error(error))
            return None
        finally:
            core_count = get_affinity_core_count() or os.cpu_count() or 1
            budget_interval_s = cpu_time_s / (MAX_CPU_FRACTION * core_count)
            self._next_check_s = max(self._clock() + MIN_CHECK_INTERVAL_S, start_s + budget_interval_s)


class RecordingCrossChecker(CrossChecker):
    """Schedules the checks of one recording by its frames and timeline, independently of the machine's speed.

    The caller must submit no frame while `is_checking` is true, so that a check's flags start at the next frame.
    """

    def _is_check_due(self, state: _CameraCheckState, now_s: float) -> bool:
        elapsed_s = state.timeline_s - state.last_check_timeline_s
        return state.frame_count >= RECORDING_CHECK_INTERVAL_FRAMES and elapsed_s >= MIN_CHECK_INTERVAL_S


def _compute_tiles(result: "Result") -> list[tuple[slice, slice]]:
    """Return the row and column slices that divide the density map into equal tiles within `MAX_TILE_SIZE_WH`."""
    row_slices = _split_axis(result.density.shape[0], result.size_wh[1], MAX_TILE_SIZE_WH[1])
    column_slices = _split_axis(result.density.shape[1], result.size_wh[0], MAX_TILE_SIZE_WH[0])
    return [(rows, columns) for rows in row_slices for columns in column_slices]


def _split_axis(cell_count: int, length_px: int, max_tile_length_px: int) -> list[slice]:
    cells_per_tile = math.ceil(cell_count / math.ceil(length_px / max_tile_length_px))
    return [slice(start, start + cells_per_tile) for start in range(0, cell_count, cells_per_tile)]


def _crop_tile(frame: Frame, result: "Result", rows: slice, columns: slice) -> Frame:
    """Return the pixels under the density map cells `rows` by `columns`, at the inference resolution."""
    pixel_slices = tuple(slice(cells.start * result.stride, cells.stop * result.stride) for cells in (rows, columns))
    return resize_frame(frame, result.size_wh)[pixel_slices]

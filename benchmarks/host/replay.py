"""A backend that returns stored density maps after a fixed delay, as a GPU does, without using the CPU.

Each frame of a clip has its index as a bar code in its top rows, which survives video compression and scaling. This
module imports nothing from `runtime`, because it also runs against the baseline commit.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

_BIT_COUNT = 6
_BAR_WIDTH_FRACTION = 1 / 60
_BAR_HEIGHT_FRACTION = 1 / 45


def draw_frame_index(frame: np.ndarray, index: int) -> None:
    """Draw `index` in the top left corner of `frame`, as one black or white bar for each bit."""
    bar_height, bar_width = round(frame.shape[0] * _BAR_HEIGHT_FRACTION), round(frame.shape[1] * _BAR_WIDTH_FRACTION)
    for bit in range(_BIT_COUNT):
        frame[:bar_height, bit * bar_width : (bit + 1) * bar_width] = 255 * (index >> bit & 1)


def read_frame_index(frame: np.ndarray) -> int:
    """Return the index that `draw_frame_index` drew on `frame` before it was scaled."""
    row, bar_width = int(frame.shape[0] * _BAR_HEIGHT_FRACTION / 2), frame.shape[1] * _BAR_WIDTH_FRACTION
    return sum(1 << bit for bit in range(_BIT_COUNT) if frame.item(row, int((bit + 0.5) * bar_width), 1) > 127)


class ReplayBackend:
    """Replaces a `Counter`'s backend selector and its backend. Like TensorRT, it accepts two frames at a time.

    Args:
        maps_path: An .npz file with an array of shape (frames, rows, columns) for each resolution, named "WxH".
        delay_s: The time that the simulated GPU takes for each frame. It processes one frame at a time.
    """

    in_flight = 2
    on_cpu = False
    description = "replayed density maps"

    def __init__(self, maps_path: Path, delay_s: float) -> None:
        with np.load(maps_path) as maps:
            self._maps_by_size = dict(maps)
        self._delay_s = delay_s
        self._busy_until_s = 0.0

    def get_backend(self, size_wh: tuple[int, int]) -> "ReplayBackend":
        return self

    def submit_frame(self, frame: np.ndarray) -> Callable[[], np.ndarray]:
        density = self._maps_by_size[f"{frame.shape[1]}x{frame.shape[0]}"][read_frame_index(frame)]
        self._busy_until_s = ready_s = max(self._busy_until_s, time.monotonic()) + self._delay_s

        def collect_density() -> np.ndarray:
            if (remaining_s := ready_s - time.monotonic()) > 0:
                time.sleep(remaining_s)
            return density.copy()

        return collect_density

    def close(self) -> None:
        pass

    # These are the names of the same methods at commit b6745b1.
    for_size = get_backend
    submit = submit_frame

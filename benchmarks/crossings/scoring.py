"""Line-crossing counts from trajectories, from `FlowMeter` and from density maps. Each is an (in, out) row per line."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from benchmarks.cached_counter import CachedStreamCounter
from benchmarks.crossings.scenes import SLIDE_PX_PER_FRAME, CrossingScene
from runtime import Recount
from runtime.flow.meter import FlowMeter, FlowUpdate
from runtime.flow.points import CELL_SIZE_PX, NormalizedPoints


def count_trajectory_crossings(
    trajectories: np.ndarray, lines: Sequence[NormalizedPoints], size_wh: tuple[int, int], margin_px: float = 0
) -> np.ndarray:
    """Count the crossings of `trajectories` over each of `lines`. Points within `margin_px` of a line are ignored."""
    totals = np.zeros((len(lines), 2))
    for total, line in zip(totals, lines, strict=True):
        for start, end in pairwise(np.multiply(line, size_wh)):
            length = np.hypot(*(end - start))
            tangent = (end - start) / length
            normal = (tangent[1], -tangent[0])
            for trajectory in trajectories.transpose(1, 0, 2) - start:
                distances = trajectory @ normal
                is_outside_margin = abs(distances) > margin_px
                distances = distances[is_outside_margin]
                offsets = (trajectory @ tangent)[is_outside_margin]
                before = np.flatnonzero((distances[:-1] > 0) != (distances[1:] > 0))
                after = before + 1
                fractions = distances[before] / (distances[before] - distances[after])
                intersections = offsets[before] + (offsets[after] - offsets[before]) * fractions
                is_inward = distances[after][(intersections >= 0) & (intersections < length)] > 0
                total += is_inward.sum(), (~is_inward).sum()
    return totals


def run_flow_meter(
    scene: CrossingScene, lines: Sequence[NormalizedPoints], counter: CachedStreamCounter
) -> list[FlowUpdate]:
    """Return the update for each frame of `scene`, followed by the update that ends tracking."""
    meter = FlowMeter({str(index): line for index, line in enumerate(lines)})
    updates = []
    recount = Recount()
    for index, frame in enumerate(scene.frames):
        result = counter.count_frame(frame, recount)
        updates.append(meter.process_frame(frame, result.density, result.extent_wh, index / scene.fps))
    return [*updates, meter.reset_tracking()]


def count_flow_meter_crossings(
    scene: CrossingScene, lines: Sequence[NormalizedPoints], counter: CachedStreamCounter
) -> np.ndarray:
    updates = run_flow_meter(scene, lines, counter)
    crossings = [[update.crossings.get(str(index), (0, 0)) for update in updates] for index in range(len(lines))]
    return np.round(np.sum(crossings, axis=1))


def count_density_crossings(
    scene: CrossingScene, lines: Sequence[NormalizedPoints], counter: CachedStreamCounter, counterflow: bool
) -> np.ndarray:
    """Integrate the density that the known motion of a sliding `scene` carries across each of the straight `lines`.

    No tracking is involved, so the error of the result is that of the density maps alone.
    """
    density = sum(counter.count_frame(frame).density for frame in scene.frames[1:])
    per_pixel = np.kron(density, np.full((CELL_SIZE_PX, CELL_SIZE_PX), CELL_SIZE_PX**-2.0))
    ys, xs = np.indices(per_pixel.shape) + 0.5
    step_px = np.where(counterflow & (ys > len(ys) / 2), SLIDE_PX_PER_FRAME, -SLIDE_PX_PER_FRAME)
    totals = []
    for (x0, y0), (x1, y1) in np.multiply(lines, scene.size_wh):
        line_x = x0 + (x1 - x0) * (ys - y0) / (y1 - y0)
        crossed = per_pixel * ((xs > line_x) != (xs - step_px > line_x))
        totals.append((crossed[step_px > 0].sum(), crossed[step_px < 0].sum()))
    return np.array(totals)


def compute_error_percent(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the total absolute error as a percentage of the total of `expected`."""
    return float(100 * np.abs(actual - expected).sum() / expected.sum())

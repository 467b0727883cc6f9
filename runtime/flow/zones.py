"""Speed, direction, waiting time and crowd safety measures of one zone."""

import math
from dataclasses import dataclass, replace

import numpy as np

from runtime.common.types import Array
from runtime.flow.crossings import MIN_WALKING_SPEED_PX_S, CrossingCounter
from runtime.flow.ground import GroundPlane
from runtime.flow.points import NormalizedPoints, compute_norm, get_cell_indices
from runtime.flow.safety import MAX_JAM_SPEED_M_S, FloorGrid
from runtime.flow.sliding_window import SlidingWindow
from runtime.flow.tracking import TrackMotion

_MIN_OCCUPIED_COUNT = 0.5
_DERIVATIVE_STEP_S = 0.01  # The finite difference that converts image velocity to ground velocity.

# A direction is reported when the mean velocity reaches this speed and this fraction of the mean speed.
_MIN_DIRECTION_SPEED_PX_S = 5
_MIN_DIRECTION_COHERENCE = 0.3

# A waiting time is reported when the outflow has been observed for this duration or has reached this count.
_MIN_OUTFLOW_DURATION_S = 30
_MIN_OUTFLOW_COUNT = 5
_OUTFLOW_WINDOW_S = 300

# The usual direction is the mean of the unit velocity vectors, if there are enough of them and they agree.
_USUAL_DIRECTION_WINDOW_S = 3600
_MIN_USUAL_DIRECTION_PERSON_S = 60
_MIN_USUAL_DIRECTION_COHERENCE = 0.6
_MIN_COUNTERFLOW_ANGLE_DEG = 120


@dataclass(frozen=True)
class ZoneFlow:
    """One zone's measures for one frame, as defined in docs/flow.md. An unknown value is None."""

    speed_m_s: float | None = None
    speed_widths_s: float | None = None
    direction_deg: float | None = None
    wait_s: float | None = None
    peak_per_m2: float | None = None
    jammed: float | None = None
    against: float | None = None
    pressure: float | None = None


@dataclass(frozen=True)
class ZoneDefinition:
    """The settings on which a zone's flow measures depend."""

    polygon: NormalizedPoints
    ground: GroundPlane | None = None
    usual_direction_deg: float | None = None
    """The angle clockwise from the top of the frame, or None to learn it from the observed movement."""


class ZoneMeter:
    """Computes the `ZoneFlow` of one zone for each frame."""

    def __init__(self, definition: ZoneDefinition) -> None:
        self.definition = definition
        x, y = np.array(definition.polygon, float).T
        is_clockwise = np.sum(x * np.roll(y, -1) - y * np.roll(x, -1)) > 0
        boundary = [*definition.polygon, definition.polygon[0]]
        # With a counterclockwise boundary, an inward crossing enters the zone.
        self._boundary_counter = CrossingCounter(boundary[::-1] if is_clockwise else boundary)
        self._outflow = SlidingWindow(_OUTFLOW_WINDOW_S)
        self._heading_sums = SlidingWindow(_USUAL_DIRECTION_WINDOW_S, 3)  # Person-seconds, and weighted x and y.
        self._floor_grid: FloorGrid | None = None
        self._floor_grid_weights: Array | None = None

    def reset_tracking(self) -> None:
        """Discard the pending crossings of the zone's boundary."""
        self._boundary_counter.flush_crossings()

    def measure_flow(
        self, density: Array, extent_wh: tuple[float, float], zone_weights: Array, motion: TrackMotion | None
    ) -> ZoneFlow:
        """Return the zone's measures for one frame.

        Args:
            density: The frame's density map.
            extent_wh: The frame's size in density map cells.
            zone_weights: The fraction of each cell that lies in the zone. Pass the same array object while it is
                valid, because the floor grid is cached by its identity.
            motion: The movement since the previous frame, or None if tracking is not running.
        """
        ground = self.definition.ground
        if ground and zone_weights is not self._floor_grid_weights:
            self._floor_grid = FloorGrid(ground, zone_weights, extent_wh)
            self._floor_grid_weights = zone_weights
        floor_grid = self._floor_grid
        local_density = floor_grid.compute_local_density(density) if floor_grid else np.zeros(0)
        flow = ZoneFlow(peak_per_m2=floor_grid.get_peak_density(local_density) if floor_grid else None)
        if motion is None:
            return flow

        _, outward_count = self._boundary_counter.count_crossings(motion)
        self._outflow.add_sample(motion.duration_s, outward_count)
        flow = replace(flow, wait_s=self._estimate_wait_s(float((zone_weights * density).sum())))

        cells = get_cell_indices(motion.end_xy, zone_weights.shape, motion.size_wh[0] / extent_wh[0])
        weights = motion.weights * zone_weights[cells]
        is_measured = motion.is_confirmed & (weights > 0)
        if weights[is_measured].sum() < weights.sum() / 2:  # Most velocities are unknown, as in the first frames.
            return flow
        weights, xy, velocities_px_s = weights[is_measured], motion.end_xy[is_measured], motion.velocity[is_measured]
        if weights.sum() >= _MIN_OCCUPIED_COUNT:
            speed_px_s = np.average(compute_norm(velocities_px_s), weights=weights)
            direction_deg = _compute_direction_deg(np.average(velocities_px_s, axis=0, weights=weights), speed_px_s)
            flow = replace(flow, speed_widths_s=float(speed_px_s / motion.size_wh[0]), direction_deg=direction_deg)

        if ground and floor_grid:
            positions_m = ground.project_to_ground(xy / motion.size_wh)
            next_positions_m = ground.project_to_ground((xy + velocities_px_s * _DERIVATIVE_STEP_S) / motion.size_wh)
            velocities_m_s = (next_positions_m - positions_m) / _DERIVATIVE_STEP_S
            flow = _add_ground_measures(flow, floor_grid, local_density, positions_m, velocities_m_s, weights)
            is_walking = compute_norm(velocities_m_s) >= MAX_JAM_SPEED_M_S
        else:
            is_walking = compute_norm(velocities_px_s) >= MIN_WALKING_SPEED_PX_S
        counterflow_count = self._count_counterflow(velocities_px_s[is_walking], weights[is_walking], motion.duration_s)
        return replace(flow, against=counterflow_count)

    def _estimate_wait_s(self, zone_count: float) -> float | None:
        """Return the waiting time by Little's law, assuming that at least one person has left the zone."""
        (outflow_count,) = self._outflow.sums
        duration_s = self._outflow.duration_s
        if duration_s < _MIN_OUTFLOW_DURATION_S and outflow_count < _MIN_OUTFLOW_COUNT:
            return None
        return float(zone_count * duration_s / max(outflow_count, 1)) if zone_count >= _MIN_OCCUPIED_COUNT else 0.0

    def _count_counterflow(self, velocities_px_s: Array, weights: Array, duration_s: float) -> float | None:
        """Update the usual direction, and return the number of people who walk against it, or None if it is unknown."""
        headings = velocities_px_s / compute_norm(velocities_px_s)[:, None]
        if len(weights):  # Time without movement is excluded, so the usual direction persists overnight.
            self._heading_sums.add_sample(duration_s, weights.sum() * duration_s, *(weights @ headings * duration_s))
        usual_direction = self._get_usual_direction()
        if usual_direction is None:
            return None
        return float(weights[headings @ usual_direction < math.cos(math.radians(_MIN_COUNTERFLOW_ANGLE_DEG))].sum())

    def _get_usual_direction(self) -> "Array | None":
        """Return the configured or learned usual direction as a unit vector, or None if there is none."""
        if (angle_deg := self.definition.usual_direction_deg) is not None:
            return np.array([math.sin(math.radians(angle_deg)), -math.cos(math.radians(angle_deg))])
        person_s, heading_sum = self._heading_sums.sums[0], self._heading_sums.sums[1:]
        if person_s < _MIN_USUAL_DIRECTION_PERSON_S:
            return None
        mean_heading = heading_sum / person_s
        coherence = compute_norm(mean_heading)
        return None if coherence < _MIN_USUAL_DIRECTION_COHERENCE else mean_heading / coherence


def _add_ground_measures(
    flow: ZoneFlow,
    floor_grid: FloorGrid,
    local_density: Array,
    positions_m: Array,
    velocities_m_s: Array,
    weights: Array,
) -> ZoneFlow:
    """Return `flow` with `speed_m_s`, `jammed` and `pressure` computed from the tracks below the horizon."""
    is_on_floor = np.isfinite(velocities_m_s[:, 0])
    positions_m, velocities_m_s, weights = positions_m[is_on_floor], velocities_m_s[is_on_floor], weights[is_on_floor]
    jammed_count, pressure = floor_grid.compute_jam_and_pressure(local_density, positions_m, velocities_m_s, weights)
    is_occupied = weights.sum() >= _MIN_OCCUPIED_COUNT
    speed_m_s = float(np.average(compute_norm(velocities_m_s), weights=weights)) if is_occupied else None
    return replace(flow, speed_m_s=speed_m_s, jammed=jammed_count, pressure=pressure)


def _compute_direction_deg(mean_velocity_px_s: Array, mean_speed_px_s: float) -> float | None:
    """Return the angle of `mean_velocity_px_s` clockwise from the top of the frame, or None if it is too small."""
    if compute_norm(mean_velocity_px_s) < max(_MIN_DIRECTION_SPEED_PX_S, _MIN_DIRECTION_COHERENCE * mean_speed_px_s):
        return None
    return math.degrees(math.atan2(mean_velocity_px_s[0], -mean_velocity_px_s[1])) % 360

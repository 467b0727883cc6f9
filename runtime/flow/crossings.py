"""Counting of line crossings, with hysteresis that excludes people who stand or sway on the line."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from runtime.common.types import Array
from runtime.flow.points import NormalizedPoints, compute_norm
from runtime.flow.tracking import TrackMotion

MIN_WALKING_SPEED_PX_S = 14

# A crossing is confirmed when the head has been observed past the line, is at least the clearance past it, and has
# either walked the minimum distance in that direction or stayed there for the minimum dwell time.
_MIN_CLEARANCE_PX = 14
_MIN_WALKED_DISTANCE_PX = 48
_MIN_DWELL_S = 1.5
_REASSOCIATION_RADIUS_PX = 24

_Vector: TypeAlias = Sequence[float]
"""An x and a y as Python floats, on which scalar arithmetic is many times faster than on an array."""


class _TrackStep(NamedTuple):
    """One track's row of a `TrackMotion`."""

    track_id: int
    end_xy: _Vector
    displacement: _Vector
    velocity: _Vector
    is_observed: bool


class _Segment(NamedTuple):
    """One straight part of a polyline, in pixels."""

    start_xy: _Vector
    length_px: float
    tangent: _Vector
    inward_normal: _Vector

    @classmethod
    def from_end_points(cls, start_xy: _Vector, end_xy: _Vector) -> "_Segment":
        length_px = math.dist(start_xy, end_xy)
        x, y = np.subtract(end_xy, start_xy) / length_px
        return cls(start_xy, length_px, (float(x), float(y)), (float(y), float(-x)))


@dataclass(eq=False)
class _PendingCrossing:
    """A crossing that is not yet confirmed, because the person may step back over the line."""

    track_id: int
    is_inward: bool
    weight: float
    """The number of people that the track represents."""
    xy: _Vector
    direction: _Vector
    """The line's unit normal, pointing in the direction of the crossing."""
    line_offset_px: float
    """The position of the line along `direction`."""
    approach_px: float
    """The distance along `direction` from the track's origin to the line."""
    clearance_px: float
    """The distance along `direction` from the line to the head."""
    speed_px_s: float
    """The component of the velocity along `direction`."""
    is_observed: bool
    """Whether the person has been observed past the line, and not only predicted there."""
    dwell_s: float = 0
    """The time for which `clearance_px` has been at least `_MIN_CLEARANCE_PX`."""
    has_track: bool = True
    is_visible: bool = True
    """Whether the person still has a track, or is close to another track."""

    @property
    def walked_px(self) -> float:
        return self.clearance_px + self.approach_px

    @property
    def is_walking(self) -> bool:
        if not self.is_observed:
            return False
        if self.walked_px >= _MIN_WALKED_DISTANCE_PX:
            return True
        return self.walked_px >= _MIN_WALKED_DISTANCE_PX / 2 and self.speed_px_s >= MIN_WALKING_SPEED_PX_S

    @property
    def is_confirmed(self) -> bool:
        if not self.is_visible:
            return self.is_walking
        has_walked = self.walked_px >= _MIN_WALKED_DISTANCE_PX
        is_clear = self.is_observed and self.clearance_px >= _MIN_CLEARANCE_PX
        return is_clear and (has_walked or self.dwell_s >= _MIN_DWELL_S)

    @property
    def is_pending(self) -> bool:
        return self.is_visible and not self.is_confirmed and self.clearance_px > -_MIN_CLEARANCE_PX


class CrossingCounter:
    """Counts the people who cross the polyline `path` in each direction.

    For a path drawn from top to bottom, inward is from left to right. A track id is retained only while its crossing
    is pending.
    """

    def __init__(self, path: NormalizedPoints) -> None:
        self.path = path
        self._size_wh: tuple[int, int] | None = None
        self._segments: list[_Segment] = []
        self._pending: list[_PendingCrossing] = []

    def count_crossings(self, motion: TrackMotion) -> tuple[float, float]:
        """Return the numbers of people whose inward and outward crossings are confirmed by `motion`."""
        if motion.size_wh != self._size_wh:
            self._size_wh = motion.size_wh
            vertices_px = np.multiply(self.path, motion.size_wh).tolist()
            self._segments = [_Segment.from_end_points(start, end) for start, end in pairwise(vertices_px)]
        if self._pending:
            _update_crossings(self._pending, motion)
        for segment in self._segments:
            self._add_crossings(_detect_crossings(segment, motion))
        confirmed = [crossing for crossing in self._pending if crossing.is_confirmed]
        self._pending = [crossing for crossing in self._pending if crossing.is_pending]
        return _sum_by_direction(confirmed)

    def flush_crossings(self) -> tuple[float, float]:
        """Clear the pending crossings, and return the numbers of people among them who were walking in and out."""
        walking = [crossing for crossing in self._pending if crossing.is_walking]
        self._pending = []
        return _sum_by_direction(walking)

    def _add_crossings(self, new_crossings: list[_PendingCrossing]) -> None:
        """Add each of `new_crossings` to the pending crossings, unless it cancels one of the same person.

        In a crowd the person may have changed tracks, so a nearby crossing that has lost its track also matches.
        """
        if not new_crossings:
            return
        new_track_ids = {crossing.track_id for crossing in new_crossings}
        candidates = [c for c in self._pending if c.track_id in new_track_ids or not c.has_track]
        for crossing in new_crossings:
            if (opposite := _find_opposite_crossing(crossing, candidates)) is None:
                self._pending.append(crossing)
                candidates.append(crossing)
            else:
                self._pending.remove(opposite)
                candidates.remove(opposite)


def _find_opposite_crossing(
    new_crossing: _PendingCrossing, candidates: list[_PendingCrossing]
) -> _PendingCrossing | None:
    """Return the same person's crossing in the opposite direction among `candidates`, which `new_crossing` cancels."""
    opposites = [crossing for crossing in candidates if crossing.is_inward != new_crossing.is_inward]
    for crossing in opposites:
        if crossing.track_id == new_crossing.track_id:
            return crossing
    for crossing in opposites:
        if not crossing.has_track and math.dist(crossing.xy, new_crossing.xy) < _REASSOCIATION_RADIUS_PX:
            return crossing
    return None


def _detect_crossings(segment: _Segment, motion: TrackMotion) -> list[_PendingCrossing]:
    """Return a crossing for each track whose step intersects `segment`."""
    inward_x, inward_y = segment.inward_normal
    line_offset = _dot(segment.start_xy, segment.inward_normal)
    start_offsets = motion.start_xy.dot(segment.inward_normal) - line_offset
    end_offsets = motion.end_xy.dot(segment.inward_normal) - line_offset
    (indices,) = ((start_offsets > 0) != (end_offsets > 0)).nonzero()
    crossings = []
    for index, step in zip(indices.tolist(), _get_track_steps(motion, indices), strict=True):
        start_offset, end_offset = start_offsets.item(index), end_offsets.item(index)
        start_along_px = _dot(motion.start_xy[index].tolist(), segment.tangent)
        step_along_px = _dot(step.end_xy, segment.tangent) - start_along_px
        intersection_along_px = start_along_px + step_along_px * start_offset / (start_offset - end_offset)
        if 0 <= intersection_along_px - _dot(segment.start_xy, segment.tangent) < segment.length_px:
            sign = 1 if end_offset > 0 else -1
            direction = sign * inward_x, sign * inward_y
            crossings.append(
                _PendingCrossing(
                    track_id=step.track_id,
                    is_inward=end_offset > 0,
                    weight=motion.weights.item(index),
                    xy=step.end_xy,
                    direction=direction,
                    line_offset_px=sign * line_offset,
                    approach_px=max(0, sign * line_offset - _dot(motion.origin_xy[index].tolist(), direction)),
                    clearance_px=min(abs(end_offset), _dot(step.displacement, direction)),
                    speed_px_s=_dot(step.velocity, direction),
                    is_observed=step.is_observed,
                )
            )
    return crossings


def _get_track_steps(motion: TrackMotion, indices: Array) -> list[_TrackStep]:
    """Return the rows of `motion` at `indices`."""
    if not len(indices):
        return []
    columns = (motion.ids, motion.end_xy, motion.displacement, motion.velocity, motion.is_observed)
    return list(map(_TrackStep, *(column.take(indices, axis=0).tolist() for column in columns)))


def _update_crossings(crossings: list[_PendingCrossing], motion: TrackMotion) -> None:
    """Move each of `crossings` with its own track, or with the nearest track if its own has ended."""
    indices = motion.ids.searchsorted([crossing.track_id for crossing in crossings])
    step_by_track_id = {step.track_id: step for step in _get_track_steps(motion, indices[indices < len(motion.ids)])}
    for crossing in crossings:
        if step := step_by_track_id.get(crossing.track_id):
            crossing.xy = step.end_xy
            crossing.speed_px_s = _dot(step.velocity, crossing.direction)
            # Errors of the optical flow accumulate in the displacements, so the track's position limits their sum.
            crossing.clearance_px = min(
                crossing.clearance_px + _dot(step.displacement, crossing.direction),
                _dot(step.end_xy, crossing.direction) - crossing.line_offset_px,
            )
            crossing.is_observed |= step.is_observed
        else:
            _follow_nearest_track(crossing, motion)
        crossing.is_observed = crossing.is_observed or _has_walker_nearby(crossing, motion)
        crossing.dwell_s = crossing.dwell_s + motion.duration_s if crossing.clearance_px >= _MIN_CLEARANCE_PX else 0


def _follow_nearest_track(crossing: _PendingCrossing, motion: TrackMotion) -> None:
    """Move `crossing`, whose own track has ended, with the nearest track, or mark it as not visible."""
    crossing.has_track = False
    distances_px = compute_norm(motion.start_xy - crossing.xy)
    if distances_px.min(initial=np.inf) < _REASSOCIATION_RADIUS_PX:
        displacement = motion.displacement[distances_px.argmin()].tolist()
        crossing.xy = crossing.xy[0] + displacement[0], crossing.xy[1] + displacement[1]
        crossing.clearance_px += _dot(displacement, crossing.direction)
    else:
        crossing.is_visible = False


def _has_walker_nearby(crossing: _PendingCrossing, motion: TrackMotion) -> bool:
    """Return whether a head is observed past the line, close to `crossing` and walking in its direction.

    That head is the occluded person with a new track, or a companion who hides them.
    """
    offsets = motion.end_xy - crossing.xy
    is_nearby = compute_norm(offsets) < _REASSOCIATION_RADIUS_PX
    is_past_line = offsets @ crossing.direction + crossing.clearance_px > 0
    is_walking = motion.velocity @ crossing.direction > MIN_WALKING_SPEED_PX_S
    return bool((motion.is_observed & is_nearby & is_past_line & is_walking).any())


def _dot(left: _Vector, right: _Vector) -> float:
    return left[0] * right[0] + left[1] * right[1]


def _sum_by_direction(crossings: list[_PendingCrossing]) -> tuple[float, float]:
    inward_count = sum(crossing.weight for crossing in crossings if crossing.is_inward)
    outward_count = sum(crossing.weight for crossing in crossings if not crossing.is_inward)
    return float(inward_count), float(outward_count)

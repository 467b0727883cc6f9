"""Head tracking from frame to frame.

Every head has a track, which moves with the optical flow and is then corrected toward the head that it is matched
with. Where heads are separate, a track represents one person and continues while that person is occluded. Where heads
merge, matches are unreliable: tracks then follow the optical flow alone and divide the local density among them, so
that line crossings measure the flux of density.
"""

from dataclasses import dataclass

import numpy as np

from runtime.common.types import Array
from runtime.flow.frame_features import FrameFeatures, FrameMotion, compute_local_mean
from runtime.flow.points import CELL_SIZE_PX, compute_norm, find_pairs_within_radius, get_cell_indices, match_greedily

# The merge factor rises from 0 to 1 between these local densities.
_SEPARATE_PEOPLE_PER_CELL = 0.11
_MERGED_PEOPLE_PER_CELL = 0.2

# A head's mass is its share of the density map, in people.
_MIN_NEW_TRACK_MASS = 0.55
_MIN_CONFIDENT_HEAD_MASS = 0.7
# These knots map mass to track weight: a clear head counts as one person, and a faint head as its mass.
_MASS_KNOTS = (0, 0.5, 0.8)
_WEIGHT_KNOTS = (0, 0.5, 1)

# Track lifetime.
_MIN_CONFIRMED_S = 0.4
_MAX_UNMATCHED_S = 1.5
_MAX_UNMATCHED_TO_MATCHED_RATIO = 2

# An unmatched track is observed in a local density of about 0.6 people, or if it leaves the frame this soon.
_MIN_OBSERVED_PEOPLE_PER_CELL = 0.024
_MAX_EXIT_UNMATCHED_S = 0.5  # A head is no longer detected once the frame's border cuts it.

# Motion prediction.
_SHAKE_GRID_SIZE = 8
_SHAKE_GRID_XY = (np.indices((_SHAKE_GRID_SIZE, _SHAKE_GRID_SIZE)).reshape(2, -1).T + 0.5) / _SHAKE_GRID_SIZE
_SHAKE_TOLERANCE_PX = 1.5
_MIN_SHAKE_AREA_FRACTION = 0.6
_MIN_WALKED_DISTANCE_PX = 28
_FLOW_TOLERANCE_PX_PER_SQRT_S = 8
_FLOW_TOLERANCE_PER_DISPLACEMENT = 0.25

# The gate is the radius within which a track may be matched with a head.
_BASE_GATE_PX = 11
_GATE_PER_DISPLACEMENT = 0.35
_GATE_PX_PER_UNMATCHED_S = 14
_STARTING_SPEED_PX_S = 30
_PREDICTION_PENALTY_PX = 3  # Added to the cost of a match that the optical flow does not support.
_UNCERTAINTY_PENALTY_PX = 4  # Added to the cost of a match whose track is new or occluded.

# A gain is the fraction of the distance to the matched head by which a track is corrected.
_SEPARATE_GAIN = 0.7
_MERGED_GAIN = 0.2
_MAX_CORRECTION_SPEED_PX_S = 40  # A faster correction is a jump to another head, not movement.
_VELOCITY_TIME_CONSTANT_S = 0.5
_SMOOTHED_VELOCITY_TIME_CONSTANT_S = 1.0
_MASS_TIME_CONSTANT_S = 1.5


@dataclass
class _TrackTable:
    """The state of all tracks, with one row for each track in every array, in pixels and seconds."""

    ids: Array
    """Track ids in ascending order."""
    xy: Array
    origin_xy: Array
    velocity: Array
    """The velocity used to predict the next position, which includes camera shake."""
    smoothed_velocity: Array
    match_count: Array
    unmatched_s: Array
    mass: Array
    has_walked: Array
    """Whether the track was far from its origin when it was last matched."""

    def is_confirmed(self, frame_interval_s: float) -> Array:
        """Return whether each track has been matched more than once and for at least `_MIN_CONFIRMED_S`."""
        return (self.match_count > 1) & (self.match_count * frame_interval_s >= _MIN_CONFIRMED_S)

    def is_alive(self, frame_interval_s: float) -> Array:
        """Return whether each track was matched recently enough to be retained."""
        timeout_s = np.minimum(_MAX_UNMATCHED_S, _MAX_UNMATCHED_TO_MATCHED_RATIO * self.match_count * frame_interval_s)
        return self.unmatched_s <= timeout_s + 1e-6

    def record_matches(self, matched: Array, head_mass: Array, frame_interval_s: float) -> None:
        """Update the tracks at the indices `matched` with their heads' `head_mass`, and age the other tracks."""
        self.unmatched_s += frame_interval_s
        self.unmatched_s[matched] = 0
        self.match_count[matched] += 1
        self.has_walked[matched] = compute_norm(self.xy - self.origin_xy)[matched] > _MIN_WALKED_DISTANCE_PX
        smoothing = _compute_smoothing_factor(frame_interval_s, _MASS_TIME_CONSTANT_S, self.match_count[matched])
        self.mass[matched] += smoothing * (head_mass - self.mass[matched])

    def __getitem__(self, indices: Array) -> "_TrackTable":
        return _TrackTable(*(column.take(indices, axis=0) for column in vars(self).values()))

    def __add__(self, other: "_TrackTable") -> "_TrackTable":
        return _TrackTable(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class TrackMotion:
    """The movement of each track between two frames, in pixels at the inference resolution."""

    duration_s: float
    size_wh: tuple[int, int]
    ids: Array
    """Track ids in ascending order."""
    origin_xy: Array
    """The position at which each track was first detected."""
    start_xy: Array
    end_xy: Array
    displacement: Array
    """The difference `end_xy - start_xy` without the corrections that do not represent movement."""
    velocity: Array
    """The smoothed velocity in pixels per second."""
    weights: Array
    """The people that each track represents: 1 where heads are separate, and a share of the density elsewhere."""
    is_confirmed: Array
    """Whether each track is old enough for its velocity to be reliable."""
    is_observed: Array
    """Whether there is evidence for each `end_xy`, as opposed to a prediction for an occluded person.

    The evidence is a matched head, density close enough to hide the head, or an exit from the frame just after a match.
    """
    head_count: int
    """The number of confidently detected heads in the later frame."""
    unmatched_head_count: int
    """The number of those heads that were matched with no track."""


class HeadTracker:
    """A multi-object tracker for the heads in one camera's frames, initialized with the first frame's `features`."""

    def __init__(self, features: FrameFeatures) -> None:
        self._features = features
        self._next_id = 0
        self._tracks = self._create_tracks(features, np.ones(len(features.head_xy), bool))
        self._initial_track_count = self._next_id
        self._previous_flow_px_s = np.full_like(_SHAKE_GRID_XY, np.nan)

    def update_tracks(self, features: FrameFeatures, frame_interval_s: float) -> TrackMotion:
        """Advance the tracks to the frame with `features`, which is `frame_interval_s` after the previous frame."""
        tracks = self._tracks
        local_density, local_track_count = _get_local_density_and_track_count(self._features, tracks.xy)
        density_share = local_density / local_track_count
        merge_factor = _compute_merge_factor(local_density)
        if features.size_wh != self._features.size_wh:  # The inference resolution can change.
            for column in (tracks.xy, tracks.origin_xy, tracks.velocity, tracks.smoothed_velocity):
                column *= np.divide(features.size_wh, self._features.size_wh)

        start_xy = tracks.xy.copy()
        was_new = tracks.match_count == 1
        is_head_unmatched = np.ones(len(features.head_xy), bool)
        if len(start_xy):
            displacement, matched_heads = self._advance_tracks(features, frame_interval_s, merge_factor[:, None])
            is_head_unmatched[matched_heads] = False
        else:
            displacement = np.zeros_like(start_xy)
            self._previous_flow_px_s = np.full_like(_SHAKE_GRID_XY, np.nan)
        has_appeared = was_new & (tracks.match_count > 1) & (tracks.ids >= self._initial_track_count)
        if len(appeared := np.flatnonzero(has_appeared)):
            start_xy[appeared] = _extrapolate_entry_points(start_xy[appeared], displacement[appeared], features.size_wh)

        is_confirmed = tracks.is_confirmed(frame_interval_s)
        is_counted = (tracks.unmatched_s == 0) | is_confirmed
        separate_weights = is_counted * np.interp(tracks.mass, _MASS_KNOTS, _WEIGHT_KNOTS)
        is_head_confident = features.head_mass > _MIN_CONFIDENT_HEAD_MASS
        is_inside = _is_inside_frame(tracks.xy, features.size_wh)
        has_exited = ~is_inside & (tracks.unmatched_s - frame_interval_s <= _MAX_EXIT_UNMATCHED_S)
        has_density = _get_local_density(features, tracks.xy) > _MIN_OBSERVED_PEOPLE_PER_CELL
        motion = TrackMotion(
            duration_s=frame_interval_s,
            size_wh=features.size_wh,
            ids=tracks.ids,
            origin_xy=tracks.origin_xy,
            start_xy=start_xy,
            end_xy=tracks.xy,
            displacement=displacement,
            velocity=tracks.smoothed_velocity,
            weights=merge_factor * density_share + (1 - merge_factor) * separate_weights,
            is_confirmed=is_confirmed,
            is_observed=(tracks.unmatched_s == 0) | has_density | has_exited,
            head_count=int(is_head_confident.sum()),
            unmatched_head_count=int((is_head_confident & is_head_unmatched).sum()),
        )
        is_retained = tracks.is_alive(frame_interval_s) & is_inside
        self._tracks = tracks[np.flatnonzero(is_retained)] + self._create_tracks(features, is_head_unmatched)
        self._features = features
        return motion

    def _create_tracks(self, features: FrameFeatures, is_head_unmatched: Array) -> _TrackTable:
        head_indices = np.flatnonzero(is_head_unmatched & (features.head_mass > _MIN_NEW_TRACK_MASS))
        track_count = len(head_indices)
        ids = self._next_id + np.arange(track_count)
        self._next_id += track_count
        xy = features.head_xy[head_indices]
        return _TrackTable(
            ids=ids,
            xy=xy,
            origin_xy=xy.copy(),
            velocity=np.zeros((track_count, 2)),
            smoothed_velocity=np.zeros((track_count, 2)),
            match_count=np.ones(track_count),
            unmatched_s=np.zeros(track_count),
            mass=features.head_mass[head_indices],
            has_walked=np.zeros(track_count, bool),
        )

    def _advance_tracks(
        self, features: FrameFeatures, frame_interval_s: float, merge_factor: Array
    ) -> tuple[Array, Array]:
        """Move every track into the new frame, and return the displacements and the indices of the matched heads."""
        tracks = self._tracks
        frame_motion = FrameMotion(self._features, features)
        predicted, observed, step = self._predict_steps(frame_motion, frame_interval_s, merge_factor)
        matched, head_indices, matched_steps = _match_heads(tracks, features, predicted, observed, frame_interval_s)
        step[matched] = matched_steps

        residual = np.zeros_like(step)
        residual[matched] = features.head_xy[head_indices] - (tracks.xy + step)[matched]
        gain = _SEPARATE_GAIN + merge_factor * (_MERGED_GAIN - _SEPARATE_GAIN)
        correction = residual * np.where(compute_norm(residual)[:, None] > _BASE_GATE_PX, 1, gain)
        since_match_s = frame_interval_s + tracks.unmatched_s[:, None]
        excess_ratio = (compute_norm(correction)[:, None] / (_MAX_CORRECTION_SPEED_PX_S * since_match_s)).clip(1)
        movement_correction = (1 - merge_factor) * correction / excess_ratio
        displacement = step + movement_correction

        # The velocity of an unmatched track adapts at half the rate.
        smoothing = _compute_smoothing_factor(frame_interval_s, _VELOCITY_TIME_CONSTANT_S, tracks.match_count) / 2
        smoothing[matched] *= 2
        measured_velocity = step / frame_interval_s + movement_correction / since_match_s
        tracks.velocity += smoothing[:, None] * (measured_velocity - tracks.velocity)
        smoothing = _compute_smoothing_factor(frame_interval_s, _SMOOTHED_VELOCITY_TIME_CONSTANT_S, tracks.match_count)
        tracks.smoothed_velocity += smoothing[:, None] * (displacement / frame_interval_s - tracks.smoothed_velocity)
        tracks.xy = tracks.xy + step + correction
        tracks.record_matches(matched, features.head_mass[head_indices], frame_interval_s)
        return displacement, head_indices

    def _predict_steps(
        self, frame_motion: FrameMotion, frame_interval_s: float, merge_factor: Array
    ) -> tuple[Array, Array, Array]:
        """Return each track's predicted step, its observed step, and the step to use if it matches no head."""
        tracks = self._tracks
        grid_flow = frame_motion.compute_coarse_flow(_SHAKE_GRID_XY * self._features.size_wh)
        tracks.velocity += self._estimate_camera_shake(grid_flow / frame_interval_s, frame_interval_s)
        predicted = np.where(tracks.match_count[:, None] > 1, tracks.velocity * frame_interval_s, np.nan)
        predicted, observed = frame_motion.estimate_displacements(tracks.xy, predicted, merge_factor)
        is_occluded = tracks.unmatched_s[:, None] > 0
        # The velocity of a track that has not walked may come from a single jump to a neighbouring head.
        is_velocity_unreliable = is_occluded & ~tracks.has_walked[:, None]
        predicted = np.where((merge_factor == 1) | is_velocity_unreliable, observed, predicted)
        tolerance_px = _FLOW_TOLERANCE_PX_PER_SQRT_S * frame_interval_s**0.5
        tolerance_px += _FLOW_TOLERANCE_PER_DISPLACEMENT * compute_norm(predicted)
        fallback = np.where((compute_norm(observed - predicted) < tolerance_px)[:, None], observed, predicted)
        # The optical flow at an occluded person measures the occluder, so the fallback replaces it.
        return predicted, np.where(is_occluded, fallback, observed), fallback

    def _estimate_camera_shake(self, flow_px_s: Array, frame_interval_s: float) -> Array:
        """Return the change of velocity in pixels per second that is common to most of the textured area, or zeros."""
        previous_flow_px_s, self._previous_flow_px_s = self._previous_flow_px_s, flow_px_s
        change_px_s = flow_px_s - previous_flow_px_s
        change_px_s = change_px_s[np.isfinite(change_px_s[:, 0])]
        if not len(change_px_s):
            return np.zeros(2)
        shake_px_s = np.sort(change_px_s, axis=0)[len(change_px_s) // 2]  # The median, without np.median's overhead.
        is_inlier = compute_norm(change_px_s - shake_px_s) * frame_interval_s < _SHAKE_TOLERANCE_PX
        inlier_fraction = np.count_nonzero(is_inlier) / len(is_inlier)
        return shake_px_s if inlier_fraction > _MIN_SHAKE_AREA_FRACTION else np.zeros(2)


def _compute_smoothing_factor(interval_s: float, time_constant_s: float, sample_count: Array) -> Array:
    """Return the new sample's weight in an exponential moving average that starts as an arithmetic mean."""
    return np.maximum(-np.expm1(-interval_s / time_constant_s), 1 / sample_count)


def _match_heads(
    tracks: _TrackTable, features: FrameFeatures, predicted: Array, observed: Array, frame_interval_s: float
) -> tuple[Array, Array, Array]:
    """Return the indices of the matched tracks and heads, and the `predicted` or `observed` step of each match."""
    predicted_px = compute_norm(predicted)
    gate_px = _BASE_GATE_PX + _GATE_PER_DISPLACEMENT * predicted_px + _GATE_PX_PER_UNMATCHED_S * tracks.unmatched_s
    # A person who is new or stationary may start to move at any speed.
    starting_step_px = _STARTING_SPEED_PX_S * frame_interval_s
    gate_px += starting_step_px * ((tracks.match_count == 1) | (predicted_px < starting_step_px / 2))

    # Each track has two hypotheses: its observed step, and its predicted step with a penalty. The second can only be
    # cheaper if the steps differ by more than that penalty.
    divergent_tracks = np.flatnonzero(compute_norm(predicted - observed) > _PREDICTION_PENALTY_PX)
    track_by_hypothesis = np.concatenate([np.arange(len(observed)), divergent_tracks])
    steps = np.concatenate([observed, predicted.take(divergent_tracks, axis=0)])
    penalties_px = _PREDICTION_PENALTY_PX * (np.arange(len(steps)) >= len(observed))
    end_xy = tracks.xy.take(track_by_hypothesis, axis=0) + steps
    radii = gate_px[track_by_hypothesis] - penalties_px
    hypotheses, head_indices, distances_px = find_pairs_within_radius(end_xy, radii, features.head_xy)
    track_indices = track_by_hypothesis[hypotheses]
    uncertainty = tracks.unmatched_s.clip(0, 1) + ~tracks.is_confirmed(frame_interval_s)
    costs = distances_px + penalties_px[hypotheses] + _UNCERTAINTY_PENALTY_PX * uncertainty[track_indices]
    selected = match_greedily(track_indices, head_indices, costs)
    return track_indices[selected], head_indices[selected], steps.take(hypotheses[selected], axis=0)


def _get_local_density_and_track_count(features: FrameFeatures, xy: Array) -> tuple[Array, Array]:
    """Return the mean numbers of people and of tracks per cell around each of the tracks at `xy`."""
    shape_hw = features.local_density.shape
    cells = np.ravel_multi_index(get_cell_indices(xy, shape_hw), shape_hw)
    tracks_per_cell = np.bincount(cells, minlength=features.local_density.size).reshape(shape_hw)
    return features.local_density.take(cells), compute_local_mean(tracks_per_cell).take(cells)


def _compute_merge_factor(local_density: Array) -> Array:
    """Map `local_density` to 0 where heads are separate, rising to 1 where they are indistinguishable."""
    return np.interp(local_density, (_SEPARATE_PEOPLE_PER_CELL, _MERGED_PEOPLE_PER_CELL), (0, 1))


def _get_local_density(features: FrameFeatures, xy: Array) -> Array:
    """Return the mean number of people per cell around each point of `xy`."""
    return features.local_density[get_cell_indices(xy, features.local_density.shape)]


def _extrapolate_entry_points(first_xy: Array, displacement: Array, size_wh: tuple[int, int]) -> Array:
    """Return each position one step before `first_xy` if that is outside the frame, and `first_xy` otherwise.

    A person who enters the frame may cross a line near its border before the first detection.
    """
    step_scale = 1 + CELL_SIZE_PX / compute_norm(displacement).clip(CELL_SIZE_PX / 4)
    previous_xy = first_xy - displacement * step_scale[:, None]
    return np.where(_is_inside_frame(previous_xy, size_wh)[:, None], first_xy, previous_xy)


def _is_inside_frame(xy: Array, size_wh: tuple[int, int]) -> Array:
    x, y = xy.T
    return (x >= 0) & (x < size_wh[0]) & (y >= 0) & (y < size_wh[1])

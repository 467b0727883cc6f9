"""Learns the views that one frame cannot validate: a plain floor, and a known scene under different lighting."""

from collections.abc import Sequence

import cv2
import numpy as np

from runtime.health.reference_view import MIN_MATCHED_FRACTION, ReferenceView
from runtime.health.view_descriptor import GridArray, ViewDescriptor

_MIN_FRAME_COUNT = 5
_MIN_OBSERVED_FRACTION = 1 / 3
"""People must have passed through this fraction of a plain view, counting its static detail."""
_MIN_STATIC_FRACTION = 0.1
"""A plain view needs static texture in this fraction of its cells, or a later cover would be undetectable."""
_MIN_VISIBLE_FRACTION = 0.8
"""This fraction of a plain view must be next to people or static texture. A flat cover shows neither."""
_RELIT_VIEW_DURATION_S = 10


class _ViewLearner:
    """Averages the consecutive frames of a stationary camera into a candidate reference view."""

    def __init__(self, monitored_cells: GridArray) -> None:
        self._monitored_cells = monitored_cells
        self._candidate: ReferenceView | None = None

    def reset_candidate(self) -> None:
        self._candidate = None

    def _update_candidate(self, descriptor: ViewDescriptor, elapsed_s: float) -> ReferenceView:
        """Add `descriptor` to the candidate, or start a new candidate if they differ. Return the candidate."""
        if self._candidate:
            comparison = self._candidate.compare_descriptor(descriptor)
            if comparison.is_stationary and comparison.matched_fraction >= MIN_MATCHED_FRACTION:
                self._candidate.update_reference(descriptor, comparison, elapsed_s)
                return self._candidate
        self._candidate = ReferenceView(descriptor, self._monitored_cells)
        return self._candidate


class PlainViewLearner(_ViewLearner):
    """Distinguishes a plain floor from a blocked lens by the sharp detail of the people who move across it."""

    def __init__(self, monitored_cells: GridArray) -> None:
        super().__init__(monitored_cells)
        self._observed_cells = np.zeros_like(monitored_cells)

    def learn_view(self, descriptor: ViewDescriptor, elapsed_s: float) -> ReferenceView | None:
        """Record a frame that has little detail, and return the view once it is known to be unobstructed."""
        candidate = self._update_candidate(descriptor, elapsed_s)
        if candidate.frame_count == 1:
            self._observed_cells[:] = False
        self._observed_cells |= descriptor.find_sharp_cells()
        observed_fraction = self._observed_cells[self._monitored_cells].mean()
        if candidate.frame_count < _MIN_FRAME_COUNT or observed_fraction < _MIN_OBSERVED_FRACTION:
            return None
        static_cells = candidate.find_static_cells()
        visible_cells = cv2.dilate((self._observed_cells | static_cells).astype(np.uint8), np.ones((3, 3), np.uint8))
        is_visible = visible_cells[self._monitored_cells].mean() >= _MIN_VISIBLE_FRACTION
        return candidate if is_visible and static_cells[self._monitored_cells].mean() >= _MIN_STATIC_FRACTION else None


class RelitViewLearner(_ViewLearner):
    """Distinguishes a change of lighting from a turned or blocked camera by the positions of the scene's edges."""

    def learn_view(
        self, descriptor: ViewDescriptor, elapsed_s: float, known_views: Sequence[ReferenceView]
    ) -> ReferenceView | None:
        """Record an unrecognized frame, and return its view if that is stable and aligned with one of `known_views`."""
        candidate = self._update_candidate(descriptor, elapsed_s)
        if candidate.age_s < _RELIT_VIEW_DURATION_S or candidate.frame_count < _MIN_FRAME_COUNT:
            return None
        self.reset_candidate()
        return candidate if any(view.has_same_scene(candidate) for view in known_views) else None

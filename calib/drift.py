"""Count drift: the difference between the counts of a reduced-precision graph and those of the FP32 graph."""

from dataclasses import dataclass

import numpy as np

from runtime.backends.base import Backend
from runtime.common.types import Frame

DRIFT_BUDGETS = {"fp32": 0.001, "fp16": 0.01, "int8": 0.02}
"""The maximum accepted drift for each precision, as a fraction of the reference count."""
ABSOLUTE_TOLERANCE_PEOPLE = 0.5
"""A difference up to this value meets every budget."""

FramesByKind = dict[str, list[Frame]]
"""Frames grouped by a category name, such as "dark"."""
CountsByKind = dict[str, np.ndarray]


def count_frames_by_kind(backend: Backend, frames: FramesByKind) -> CountsByKind:
    """Return the count that `backend` predicts for each frame, grouped like `frames`."""
    return {kind: np.array([backend.predict_count(frame) for frame in group]) for kind, group in frames.items()}


@dataclass(frozen=True)
class CountDrift:
    """A comparison of `counts` with the `reference` counts of the same frames."""

    counts: CountsByKind
    reference: CountsByKind

    @property
    def relative_error(self) -> float:
        """The mean absolute error divided by the mean reference count."""
        mean_absolute_error, mean_count = self._compute_overall_error()
        return mean_absolute_error / max(mean_count, 1)

    @property
    def min_budget(self) -> float:
        """The smallest drift budget that these counts meet."""
        return max(self._compute_relative_errors().values())

    def describe_violation(self, budget: float) -> str | None:
        """Return a message that names the kind of frame with the largest drift, or None if it is within `budget`."""
        kind, relative_error = max(self._compute_relative_errors().items(), key=lambda item: item[1])
        if relative_error == np.inf:
            return f"counts of {kind} frames are not finite"
        if relative_error > budget:
            return f"counts of {kind} frames drift by {relative_error:.1%}, over the budget of {budget:.1%}"
        return None

    def __str__(self) -> str:
        biases = (
            f"{kind} {errors.mean():+.1f} of {self.reference[kind].mean():.0f}"
            for kind, errors in self._compute_errors().items()
        )
        return f"{self.relative_error:.2%} ({', '.join(biases)})"

    def _compute_errors(self) -> CountsByKind:
        return {kind: self.counts[kind] - reference for kind, reference in self.reference.items()}

    def _compute_overall_error(self) -> tuple[float, float]:
        """Return the mean absolute error and the mean reference count over all frames."""
        errors = np.concatenate(list(self._compute_errors().values()))
        reference = np.concatenate(list(self.reference.values()))
        return float(np.abs(errors).mean()), float(reference.mean())

    def _compute_relative_errors(self) -> dict[str, float]:
        """Return the relative bias of each kind of frame, and under "all" the relative mean absolute error.

        Each kind is checked separately because clipping biases one kind of frame in one direction.
        """
        relative_errors = {
            kind: _normalise_error(abs(errors.mean()), self.reference[kind].mean())
            for kind, errors in self._compute_errors().items()
        }
        relative_errors["all"] = _normalise_error(*self._compute_overall_error())
        return relative_errors


def _normalise_error(absolute_error: float, mean_count: float) -> float:
    """Return `absolute_error` as a fraction of `mean_count`, or 0 if it is within the absolute tolerance."""
    if not np.isfinite(absolute_error):
        return np.inf
    if absolute_error <= ABSOLUTE_TOLERANCE_PEOPLE:
        return 0
    return absolute_error / max(mean_count, 1)

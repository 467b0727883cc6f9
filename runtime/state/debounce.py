"""Debouncing of conditions that must persist before they take effect."""

_OUTAGE_DEBOUNCE_S = 2.0
_STARTUP_DEBOUNCE_S = 10.0
_TIME_TOLERANCE_S = 1e-6


class DebounceTimer:
    """Accumulates the time for which a condition has been true."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard the accumulated time, because the condition is false."""
        self._elapsed_s = 0.0
        self._is_paused = False
        self._last_true_s: float | None = None

    def pause(self) -> None:
        """Record that the condition cannot be observed at present."""
        self._is_paused = True

    def has_elapsed(self, clock_s: float, required_s: float) -> bool:
        """Record that the condition is true at `clock_s`, and return whether it has lasted `required_s` seconds.

        A pause counts towards `required_s`, but each pause contributes at most half of it.
        """
        if self._last_true_s is not None:
            clock_s = max(clock_s, self._last_true_s)
            step_s = clock_s - self._last_true_s
            self._elapsed_s += min(step_s, required_s / 2) if self._is_paused else step_s
        self._last_true_s = clock_s
        self._is_paused = False
        return self._elapsed_s >= required_s - _TIME_TOLERANCE_S


class OutageDetector:
    """Debounces the up or down state of a component. The delay is longer until the component has worked once."""

    def __init__(self, is_down: bool = False) -> None:
        self.is_down = is_down
        self._has_worked = False
        self._timer = DebounceTimer()

    def update_state(self, is_working: bool, clock_s: float) -> bool:
        """Record whether the component works at `clock_s`, and return whether `is_down` changed."""
        self._has_worked |= is_working
        if is_working != self.is_down:
            self._timer.reset()
        elif self._timer.has_elapsed(clock_s, _OUTAGE_DEBOUNCE_S if self._has_worked else _STARTUP_DEBOUNCE_S):
            self.is_down = not self.is_down
            self._timer.reset()
            return True
        return False

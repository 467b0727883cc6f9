"""Evaluation of one alarm, with a hold time and hysteresis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from runtime.common.quality_flags import Uncertainty
from runtime.config.site import AlarmConfig
from runtime.pipeline.observation import Timestamp
from runtime.state.debounce import DebounceTimer, OutageDetector
from runtime.state.line_totals import UnixTime
from runtime.state.measures import ALARM_MEASURES
from runtime.state.records import Reading

_DEFAULT_CLEAR_FRACTION = 0.9


@dataclass(frozen=True)
class AlarmEpisode:
    """The period for which an alarm has been raised. The field names are keys of the alarm state file."""

    raised_unix_s: UnixTime | None = None
    """This and `raised_above` are None if a release that did not save them raised the alarm."""
    raised_above: float | None = None
    """The threshold that was exceeded, which an edit may have changed since."""
    acknowledged_unix_s: UnixTime | None = None
    acknowledged_by: str | None = None
    """The origin of the acknowledgement."""


@dataclass(frozen=True)
class AlarmStatus:
    """The result of an alarm's most recent evaluation."""

    rule: AlarmConfig
    episode: AlarmEpisode | None = None
    """It is set exactly while the alarm is raised."""
    value: float | None = None
    is_evaluated: bool = False
    """Whether `value` is current and sufficient to decide if the alarm should be raised."""
    uncertainty: Uncertainty = Uncertainty.UNKNOWN
    """The direction of error in `value`."""
    is_active: bool = True
    """Whether the time is within `rule.active`. Otherwise the alarm is neither raised nor evaluated."""

    @property
    def is_raised(self) -> bool:
        return self.episode is not None

    @property
    def is_acknowledged(self) -> bool:
        return self.episode is not None and self.episode.acknowledged_unix_s is not None

    @property
    def is_judged(self) -> bool:
        """Whether the alarm is evaluated or does not have to be. Outputs publish this as `judged`."""
        return self.is_evaluated or not self.is_active

    @property
    def is_lower_bound(self) -> bool:
        """Whether the true value is at least `value`, and may be higher."""
        return self.uncertainty == Uncertainty.MAY_BE_LOW

    @property
    def clear_below(self) -> float:
        """The threshold below which a raised alarm clears, in the unit of its measure."""
        return self.rule.clear_below or _DEFAULT_CLEAR_FRACTION * self.rule.above

    def copy_without_value(self) -> "AlarmStatus":
        """Return a status that retains only `rule`, `episode` and `is_active`."""
        return AlarmStatus(self.rule, self.episode, is_active=self.is_active)


class AlarmEvaluator:
    """Raises and clears one alarm from successive readings of its place.

    Any value above the threshold raises the alarm, even one that may be too high. The alarm clears only when the
    highest value that may be true is below `clear_below`.

    While the alarm is clear, only a complete value at or below the threshold resets the hold timer; a missing or
    incomplete value pauses it. While the alarm is raised, any reading that cannot clear it resets the timer.
    """

    def __init__(self, rule: AlarmConfig, episode: AlarmEpisode | None = None, is_unknown: bool = False) -> None:
        self.status = AlarmStatus(rule, episode)
        self._outage = OutageDetector(is_unknown)
        self._measure = ALARM_MEASURES[rule.measure](rule)
        self._hold_timer = DebounceTimer()

    @property
    def is_unknown(self) -> bool:
        """Whether the alarm has entered the state `unknown` and has not left it."""
        return self._outage.is_down

    def copy_with_reset(self, rule: AlarmConfig) -> "AlarmEvaluator":
        """Return an evaluator for `rule` that has no measurements and retains the raised and unknown states."""
        evaluator = AlarmEvaluator(rule, self.status.episode, self.is_unknown)
        if rule.active == self.status.rule.active:
            evaluator.status = replace(evaluator.status, is_active=self.status.is_active)
        return evaluator

    def acknowledge_episode(self, origin: str, unix_s: float) -> None:
        """Record that `origin` acknowledged the alarm, which must be raised, at `unix_s`."""
        assert self.status.episode
        episode = replace(self.status.episode, acknowledged_unix_s=unix_s, acknowledged_by=origin)
        self.status = replace(self.status, episode=episode)

    def evaluate_reading(self, reading: Reading, timestamp: Timestamp, is_active: bool) -> Iterator[str]:
        """Update `status` from `reading`, and yield each state entered: `raised`, `cleared`, `unknown` or `known`.

        Unless `is_active`, the value is only measured, and a raised or unknown alarm enters the state `inactive`.
        """
        previous, clock_s = self.status, timestamp.clock_s
        value = self._measure.compute_value(reading, clock_s)
        uncertainty = Uncertainty.UNKNOWN if value is None else self._measure.get_uncertainty(reading)
        if not is_active:
            has_open_state = previous.is_raised or self.is_unknown
            self.status = AlarmStatus(previous.rule, None, value, False, uncertainty, is_active=False)
            self._outage = OutageDetector()
            self._hold_timer.reset()
            if has_open_state:
                yield "inactive"
            return

        is_complete = self._measure.is_complete(reading)
        is_above = value is not None and value > previous.rule.above
        max_value = (value or 0) + self._measure.compute_max_shortfall(reading)
        is_decidable = is_above or (is_complete and max_value <= previous.rule.above)
        is_evaluated = is_decidable and value is not None
        self.status = AlarmStatus(previous.rule, previous.episode, value, is_evaluated, uncertainty)
        if self._outage.update_state(is_decidable, clock_s):
            yield "unknown" if self.is_unknown else "known"

        is_below = is_evaluated and max_value < previous.clear_below
        has_crossed_threshold = is_below if previous.is_raised else is_above
        if has_crossed_threshold:
            if self._hold_timer.has_elapsed(clock_s, previous.rule.hold_s):
                episode = None if previous.is_raised else AlarmEpisode(timestamp.unix_s, previous.rule.above)
                self.status = replace(self.status, episode=episode)
                self._hold_timer.reset()
                yield "cleared" if previous.is_raised else "raised"
        elif (is_complete and value is not None) or previous.is_raised:
            self._hold_timer.reset()
        else:
            self._hold_timer.pause()

"""Conversion of events into the intervals during which each alarm was raised, and the changes that explain them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime.common.quality_flags import Uncertainty
from runtime.config.site import AlarmConfig
from runtime.report.number_format import parse_uncertainty
from runtime.report.time_format import TimeSpan

_END_STATES = ("cleared", "removed", "inactive")
_CHANGE_LEAD_S = 300  # A change of a camera or a place may explain an alarm that is raised up to this long after it.
_CHANGE_LAG_S = 5  # A change is recorded at about the same time as the event that it causes, in either order.


@dataclass
class AlarmInterval:
    """An interval during which an alarm was raised. `raised_s` or `ended_s` is None if no event records it."""

    raised_s: float | None
    value: float | None = None
    """The alarm's value when it was raised."""
    quality_messages: str | None = None
    uncertainty: Uncertainty = Uncertainty.NONE
    """The direction of error in `value`."""
    ended_s: float | None = None
    end_state: str | None = None
    """The state that ended the interval: one of `_END_STATES`, or `raised` by a site that had lost its state."""
    limit: float | None = None
    """The alarm's threshold when it was raised."""
    acknowledged_s: float | None = None
    acknowledged_by: str | None = None

    def clip_to_span(self, span: TimeSpan) -> TimeSpan:
        """Return the intersection with `span`. Its length is negative if the two do not overlap."""
        start_s = span.start_s if self.raised_s is None else max(self.raised_s, span.start_s)
        end_s = span.end_s if self.ended_s is None else min(self.ended_s, span.end_s)
        return TimeSpan(start_s, end_s)


@dataclass(frozen=True)
class SettingsChange:
    """An entry of the audit trail: a changed setting, or an action such as accepting a camera's view."""

    unix_s: float
    description: str
    origin: str | None


@dataclass
class AlarmLog:
    """The intervals during which one alarm was raised, and the time for which it could not be evaluated."""

    name: str
    place: str
    measure: str
    rule: AlarmConfig | None = None
    """The alarm's settings, or None in a report on a history, which does not store them."""
    intervals: list[AlarmInterval] = field(default_factory=list)
    unevaluated_s: float = 0.0
    sampling_note: str | None = None
    changes: list[SettingsChange] = field(default_factory=list)

    def has_change_during(self, interval: AlarmInterval) -> bool:
        """Return whether one of `changes` was made while `interval` lasted."""
        start_s = -math.inf if interval.raised_s is None else interval.raised_s
        end_s = math.inf if interval.ended_s is None else interval.ended_s
        return any(start_s < change.unix_s <= end_s + _CHANGE_LAG_S for change in self.changes)


def build_alarm_logs(
    events: Iterable[Mapping[str, Any]], span: TimeSpan, rules: Mapping[str, AlarmConfig]
) -> list[AlarmLog]:
    """Return a log for each alarm that is in `rules`, or that was raised or unknown during `span`.

    `events` are history rows in chronological order. Those before `span` determine the state at its start.
    """
    logs = {(name, rule.watch): AlarmLog(name, rule.watch, rule.measure, rule) for name, rule in rules.items()}
    open_intervals: dict[str, AlarmInterval] = {}
    alarms_with_known_state: set[str] = set()
    unknown_since: dict[str, tuple[AlarmLog, float]] = {}

    def end_unknown_period(name: str, unix_s: float) -> None:
        log, since_s = unknown_since.pop(name)
        log.unevaluated_s += max(0, unix_s - max(since_s, span.start_s))

    for event in events:
        name, state, unix_s = event["alarm"], event["state"], event["unix_s"]
        if unix_s >= span.end_s:
            break
        if state == "acknowledged":
            if interval := open_intervals.get(name):
                interval.acknowledged_s, interval.acknowledged_by = unix_s, event["origin"]
            continue
        log = logs.setdefault((name, event["place"]), AlarmLog(name, event["place"], event["measure"]))
        was_unknown = name in unknown_since
        if was_unknown and state in ("known", "removed", "inactive"):
            end_unknown_period(name, unix_s)
        if state == "unknown":
            unknown_since.setdefault(name, (log, unix_s))
        if state not in ("raised", *_END_STATES):
            continue
        implies_raised = state in ("cleared", "removed") or (state == "inactive" and not was_unknown)
        if name not in alarms_with_known_state and implies_raised:  # It was raised before the history starts.
            open_intervals[name] = AlarmInterval(raised_s=None)
            log.intervals.append(open_intervals[name])
        alarms_with_known_state.add(name)
        if interval := open_intervals.pop(name, None):
            interval.ended_s, interval.end_state = unix_s, state
        if state == "raised":
            uncertainty = parse_uncertainty(event["uncertainty"] or "none")
            open_intervals[name] = AlarmInterval(
                unix_s, event["value"], event["doubts"], uncertainty, limit=event["limit"]
            )
            log.intervals.append(open_intervals[name])

    for name in list(unknown_since):
        end_unknown_period(name, span.end_s)
    for log in logs.values():
        log.intervals = [
            interval for interval in log.intervals if interval.ended_s is None or interval.ended_s > span.start_s
        ]
    return [log for log in logs.values() if log.rule or log.intervals or log.unevaluated_s]


def attach_settings_changes(logs: list[AlarmLog], audit_events: Iterable[Mapping[str, Any]], span: TimeSpan) -> None:
    """Add each of the `audit_events` in `span` to the `logs` of the alarms that it may explain.

    A change of an alarm always belongs to it, and adds a log if it has none, because a higher limit explains why it
    was not raised. Any other change, except of an output, belongs to the alarms that were raised at about its time.
    """
    for event in audit_events:
        change = SettingsChange(event["unix_s"], _describe_change(event), event["origin"])
        if name := event["alarm"]:
            if not any(log.name == name for log in logs):
                logs.append(AlarmLog(name, place="", measure=""))
            explained_logs = [log for log in logs if log.name == name]
        elif (event["setting"] or "").startswith("outputs."):
            continue
        else:
            explained_logs = [log for log in logs if _is_raised_near(log, change.unix_s, span)]
        for log in explained_logs:
            log.changes.append(change)


def _is_raised_near(log: AlarmLog, unix_s: float, span: TimeSpan) -> bool:
    raised_spans = (interval.clip_to_span(span) for interval in log.intervals)
    return any(raised.start_s - _CHANGE_LEAD_S <= unix_s <= raised.end_s + _CHANGE_LAG_S for raised in raised_spans)


def _describe_change(event: Mapping[str, Any]) -> str:
    setting, old_value, new_value = event["setting"], event["old_value"], event["new_value"]
    if not setting or event["state"] != "changed":
        return str(event["reason"] or event["message"] or event["state"])
    if old_value is None:
        return f"{setting} was set to {new_value}"
    if new_value is None:
        return f"{setting} was removed (it was {old_value})"
    return f"{setting} was changed from {old_value} to {new_value}"

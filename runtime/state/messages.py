"""The sentences that describe alarms and events to a person."""

from datetime import datetime, timedelta, tzinfo

from runtime.common.quality_flags import Uncertainty
from runtime.config.audit import SettingChange
from runtime.config.flow import FLOW_MEASURES
from runtime.state.alarms import AlarmEpisode, AlarmStatus
from runtime.state.measures import get_measure_unit
from runtime.state.records import Event

_MAX_DECIMALS = 6
_MAX_VALUE_LENGTH = 120

_QUALIFIERS = {
    Uncertainty.NONE: "",
    Uncertainty.MAY_BE_LOW: "at least ",
    Uncertainty.MAY_BE_HIGH: "at most ",
    Uncertainty.UNKNOWN: "possibly ",
}
_VALUE_TEMPLATES = {
    "count": "{place} has {value} people",
    "density": "{place} has {value} people/m²",
    "rise": "the count of {place} is changing by {value} people/min",
    "in": "{value} people have gone in at {place}",
    "out": "{value} people have gone out at {place}",
    "in_per_min": "{value} people/min are going in at {place}",
    "out_per_min": "{value} people/min are going out at {place}",
    "against": "{place} has {value} people moving against the flow",
    "jammed": "{place} has {value} people in a jam",
}
_ALARM_HEADLINES = {
    "raised": "is raised",
    "cleared": "has cleared",
    "acknowledged": "was acknowledged from {origin}, and is still raised",
    "unknown": "cannot be evaluated, so check {place} by other means",
    "known": "can be evaluated again",
    "inactive": "is no longer evaluated, because its active hours have ended",
    "removed": "was removed from the site file while it was raised",
}
_STATUS_TEMPLATES = {
    ("camera", "down"): "camera {place} has no complete count",
    ("camera", "up"): "camera {place} is counting again",
    ("line", "down"): "line {place} is missing crossings",
    ("line", "up"): "line {place} is counting again",
    ("output", "down"): "{place} is failing",
    ("output", "up"): "{place} works again",
    ("output", "set aside"): "{place} has set data aside",
    ("site", "refused"): "the saved site file is invalid, so the previous settings still apply",
    ("site", "accepted"): "the site file is valid again",
}


def format_readable_time(unix_s: float, time_zone: tzinfo) -> str:
    """Return `unix_s` as text such as "Sun 31 Jan 2027 19:00:05 CET"."""
    return f"{datetime.fromtimestamp(unix_s, time_zone):%a %d %b %Y %H:%M:%S %Z}"


def format_message(event: Event, description: str, time_zone: tzinfo) -> str:
    """Return the `message` of `event`: its device, the `description` of what happened, and its local time."""
    time_text = format_readable_time(event.unix_s, time_zone)
    if event.position_s is not None:
        time_text += f", {timedelta(seconds=int(event.position_s))} into the recording"
    sentence = description if description.endswith((".", "?")) else f"{description}."
    return " ".join(f"{event.device}: {sentence} {time_text}.".splitlines())


def describe_status_event(event: Event) -> str:
    """Return what happened in an event of a camera, a line, an output or the site file."""
    description = _STATUS_TEMPLATES[event.kind, event.state].format(place=event.place)
    return f"{description}: {event.reason}" if event.reason else description


def describe_alarm_event(event: Event, status: AlarmStatus, previous_episode: AlarmEpisode | None) -> str:
    """Return what happened in an alarm's `event`.

    Args:
        event: The event, whose `message` is not set yet.
        status: The alarm's status after the event.
        previous_episode: The alarm's episode before the event, or None if it was not raised.
    """
    headline = _ALARM_HEADLINES[event.state].format(origin=event.origin, place=event.place)
    sentences = [f"alarm {event.alarm} {headline}", describe_alarm(status)]
    if event.state != "removed" and (cause := event.reason or (status.uncertainty and "; ".join(event.doubts))):
        sentences.append(f"Cause: {cause.rstrip('.')}")
    raised_above = previous_episode.raised_above if previous_episode else None
    if raised_above and raised_above != status.rule.above:
        sentences.append(f"The limit was {_format_limit(raised_above)} when the alarm was raised")
    if status.is_raised and event.state in ("unknown", "known"):
        sentences.append("The alarm is still raised")
    return ". ".join(sentences)


def describe_alarm(status: AlarmStatus) -> str:
    """Return the place, value and limit of an alarm, such as "platform has at least 412 people (limit 400)"."""
    rule = status.rule
    if rule.measure == "down":
        condition = "has an unknown state" if status.value is None else "is down" if status.value else "is working"
        return f"{rule.watch} {condition}"
    limit_text = f"(limit {_format_limit(rule.above)})"
    if status.value is None:
        return f"{rule.watch} has no current value {limit_text}"
    unit = get_measure_unit(rule.measure)
    value_text = _QUALIFIERS[status.uncertainty] + _format_value(status.value, rule.above, unit)
    if template := _VALUE_TEMPLATES.get(rule.measure):
        return f"{template.format(place=rule.watch, value=value_text)} {limit_text}"
    return f"the {FLOW_MEASURES[rule.measure].label} at {rule.watch} is {value_text} {unit} {limit_text}"


def describe_setting_change(change: SettingChange) -> str:
    """Return text such as "alarms.full.above was changed from 12 to 9999"."""
    key, old_text, new_text = ".".join(change.key_path), change.old_value, change.new_value
    if old_text == new_text:
        return f"{key} was changed, and its value is hidden"
    if old_text is None:
        return f"{key} was set to {_truncate_value(str(new_text))}"
    if new_text is None:
        return f"{key} was removed, and had the value {_truncate_value(old_text)}"
    return f"{key} was changed from {_truncate_value(old_text)} to {_truncate_value(new_text)}"


def _format_value(value: float, limit: float, unit: str) -> str:
    """Return `value` with the usual precision of `unit`, or more if rounding would move it across `limit`."""
    decimals = 0 if unit in ("people", "people/min", "s") else 1 if abs(value) >= 1 else 3
    while decimals < _MAX_DECIMALS and (round(value, decimals) > limit) != (value > limit):
        decimals += 1
    return f"{round(value, decimals) + 0.0:,.{decimals}f}"  # Adding 0.0 converts -0.0 to 0.0.


def _format_limit(limit: float) -> str:
    return f"{limit:,.12g}"


def _truncate_value(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"

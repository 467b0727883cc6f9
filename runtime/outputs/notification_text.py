"""The conversion of a site's events and snapshots to notification subjects, and of notifications to text.

A subject is written `KIND/NAME`. An alarm has two: `alarm/NAME` for whether it is raised, and `evaluation/NAME` for
whether it can be evaluated.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from runtime.config.site import SiteConfig
from runtime.outputs.notification_policy import Notification, StateChange, SubjectReport
from runtime.state.alarms import AlarmStatus
from runtime.state.messages import describe_alarm, format_readable_time
from runtime.state.records import Event
from runtime.state.snapshot import SiteSnapshot

Severity = Literal["info", "success", "warning", "failure"]

_SITE_FILE_SUBJECT = "site/file"
_SUBJECT_KINDS_BY_ALARM_STATE = {
    "raised": ("alarm",),
    "acknowledged": ("alarm",),
    "cleared": ("alarm",),
    "unknown": ("evaluation",),
    "known": ("evaluation",),
    "removed": ("alarm", "evaluation"),
    "inactive": ("alarm", "evaluation"),
}
_SEVERITIES_BY_STATE: dict[str, Severity] = {
    "raised": "failure",
    **dict.fromkeys(("unknown", "down", "refused"), "warning"),
    **dict.fromkeys(("cleared", "up", "accepted"), "success"),
}
"""A message has the first of these that applies to any of its subjects."""
_TITLE_PHRASES_BY_STATE = {
    "unknown": "cannot be evaluated",
    "known": "can be evaluated again",
    "ended": "is no longer reported",
}


@dataclass(frozen=True)
class Message:
    """A message in plain text."""

    title: str
    body: str
    severity: Severity = "info"


def list_event_subjects(event: Event) -> list[str]:
    """Return the subjects whose state `event` changes. An event such as a change of settings has none."""
    if event.kind == "alarm":
        return [f"{kind}/{event.alarm}" for kind in _SUBJECT_KINDS_BY_ALARM_STATE[event.state]]
    if event.kind == "site":
        return [_SITE_FILE_SUBJECT]
    return [f"{event.kind}/{event.place}"] if event.state in ("down", "up") else []


def split_subject(subject: str) -> tuple[str, str]:
    """Return the kind of event that `subject` belongs to, and the name of its alarm or place."""
    kind, _, name = subject.partition("/")
    return "alarm" if kind == "evaluation" else kind, name


def iter_problems(snapshot: SiteSnapshot) -> Iterator[tuple[str, StateChange]]:
    """Yield each subject that has a problem in `snapshot`, with its state."""
    site = snapshot.site
    for name, status in snapshot.alarms.items():
        if status.is_raised:
            state = "acknowledged" if status.is_acknowledged else "raised"
            raised_unix_s = status.episode.raised_unix_s if status.episode else None
            yield f"alarm/{name}", StateChange(state, _describe_raised_alarm(site, name, status), raised_unix_s)
    for name in snapshot.persisted_state.unknown:
        text = f"{site.device}: alarm {name} cannot be evaluated, so check {site.alarms[name].watch} by other means."
        yield f"evaluation/{name}", StateChange("unknown", text)
    for place in snapshot.persisted_state.down:
        kind = "camera" if place in site.cameras else "line" if place in snapshot.readings else "output"
        yield f"{kind}/{place}", StateChange("down", f"{site.device}: {kind} {place} is down.")
    if error_message := snapshot.site_file_error:
        yield _SITE_FILE_SUBJECT, StateChange("refused", f"{site.device}: the site file is invalid: {error_message}")


def describe_end(site: SiteConfig, subject: str) -> str:
    """Return the sentence for a subject whose problem has ended without an event."""
    if subject == _SITE_FILE_SUBJECT:
        return f"{site.device}: the site file is no longer reported as invalid."
    kind, name = split_subject(subject)
    return f"{site.device}: {kind} {name} is no longer reported, after a restart or a change of settings."


def compose_message(notification: Notification, snapshot: SiteSnapshot, now_unix_s: float) -> Message:
    """Return the text of `notification`. Reminders and late reports take their values from `snapshot`."""
    site = snapshot.site
    local_time = format_readable_time(now_unix_s, site.get_time_zone())
    paragraphs = [f"This message is late: it could not be delivered before {local_time}."] * notification.is_late
    for report in notification.reports:
        paragraphs += _format_report(report, snapshot, local_time)
    if omitted_count := notification.note_count - len(notification.notes):
        paragraphs.append(f"Earlier events that are not listed: {omitted_count}.")
    paragraphs += [note.text for note in notification.notes]

    titles = [*map(_format_title, notification.reports), *(note.title for note in notification.notes)]
    titles = list(dict.fromkeys(titles))
    title = f"{site.device}: {titles[0]}" + (f", and {len(titles) - 1} more" if len(titles) > 1 else "")
    states = [report.change.state for report in notification.reports]
    severities = [severity for state, severity in _SEVERITIES_BY_STATE.items() if state in states]
    severity: Severity = severities[0] if severities else "info"
    return Message(title + " (late)" * notification.is_late, "\n\n".join(dict.fromkeys(paragraphs)), severity)


def compose_test_message(site: SiteConfig, target_name: str, now_unix_s: float) -> Message:
    local_time = format_readable_time(now_unix_s, site.get_time_zone())
    body = f"{site.device}: this is a test message for the target {target_name}. No action is needed. {local_time}."
    return Message(f"{site.device}: test message", body)


def _format_title(report: SubjectReport) -> str:
    state = report.change.state
    phrase = _TITLE_PHRASES_BY_STATE.get(state, f"is {'still ' * report.is_reminder}{state}")
    return " ".join((*split_subject(report.subject), phrase))


def _format_report(report: SubjectReport, snapshot: SiteSnapshot, local_time: str) -> Iterator[str]:
    kind, name = split_subject(report.subject)
    status = snapshot.alarms.get(name) if kind == "alarm" else None
    text = report.change.text
    if status and report.change.state == "known":  # The alarm may have changed while this report was held.
        condition = "is raised" if status.is_raised else "is not raised"
        text = f"{snapshot.site.device}: alarm {name} can be evaluated again, and {condition}. "
        text += f"{describe_alarm(status)}. {local_time}."
    elif status and status.is_raised and report.is_reminder:
        text = f"Reminder, {local_time}. {_describe_raised_alarm(snapshot.site, name, status)}"
    elif status and status.is_raised and report.is_late and report.change.state in ("raised", "acknowledged"):
        text += f" It is still raised, and now {describe_alarm(status)}."
    if report.onset_count > 1:
        noun = "Times raised" if report.subject.startswith("alarm/") else "Failures"
        text += f" {noun} since the previous message: {report.onset_count}."
    if report.missed_onset:
        yield report.missed_onset.text
    yield text


def _describe_raised_alarm(site: SiteConfig, name: str, status: AlarmStatus) -> str:
    acknowledgement = "acknowledged" if status.is_acknowledged else "not acknowledged"
    text = f"{site.device}: alarm {name} is raised and {acknowledgement}. {describe_alarm(status)}."
    if status.episode and status.episode.raised_unix_s is not None:
        text += f" It was raised on {format_readable_time(status.episode.raised_unix_s, site.get_time_zone())}."
    return text

"""The policy that decides when a notification target is sent a message. It does no I/O and reads no clock.

A subject is something that can have a problem, such as an alarm or a camera. The policy compares each subject's current
state with the last one that was delivered, instead of queueing events, so an outage leaves one entry per subject.

A new problem is due at once, so that a recipient never believes that a raised alarm is clear. Its recovery is due after
a hold time that grows with the number of recent problems, which bounds the messages about a subject that flaps.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

PROBLEM_STATES = frozenset({"raised", "acknowledged", "unknown", "down", "refused"})
RECOVERY_HOLDS_S = (0, 30, 120, 600, 900)
"""How long a recovery must last after the first, second and later problems delivered within `FLAP_WINDOW_S`."""
FLAP_WINDOW_S = 3600
UNKNOWN_DELAY_S = 60
"""How long the state `unknown` must last before it is due. A shorter one is never reported."""
LATE_AFTER_S = 10
NOTE_INTERVAL_S = 60
MAX_NOTES = 10
MAX_SUBJECTS_PER_NOTIFICATION = 20
MIN_DELIVERY_INTERVAL_S = 1
SNAPSHOT_LAG_S = 5
"""The time within which a snapshot reflects an event."""
_UNCONFIRMED_STATE = "unconfirmed"


@dataclass(frozen=True)
class StateChange:
    """A state of a subject, and the sentence that reports it."""

    state: str
    text: str
    raised_unix_s: float | None = None
    """When the subject's alarm was raised, which identifies the alarm after a rename."""

    @property
    def is_problem(self) -> bool:
        return self.state in PROBLEM_STATES


@dataclass(frozen=True)
class SubjectState:
    """The current state of a subject, and what has been delivered about it."""

    current: StateChange
    changed_s: float
    delivered_problem: str | None = None
    """The last delivered state, `_UNCONFIRMED_STATE` if that is not known, or None if it was no problem."""
    delivered_s: float = 0
    onset: StateChange | None = None
    """The start of the most recent problem."""
    undelivered_onset_count: int = 0
    first_undelivered_onset_s: float = 0
    onset_deliveries_s: tuple[float, ...] = ()
    """When the start of a problem was delivered, for the latest ones within `FLAP_WINDOW_S` of each other."""

    @property
    def due_s(self) -> float | None:
        """When a change is due for delivery, or None if the recipient knows the current state."""
        if self.delivered_problem is None and self.undelivered_onset_count:
            return self.first_undelivered_onset_s + (UNKNOWN_DELAY_S if self.current.state == "unknown" else 0)
        if self.current.is_problem:
            return None if self.current.state == self.delivered_problem else self.changed_s
        return None if self.delivered_problem is None else self.changed_s + _get_hold_s(self.onset_deliveries_s)

    def add_onset_delivery(self, now_s: float) -> tuple[float, ...]:
        """Return `onset_deliveries_s` after a delivery at `now_s`."""
        recent_s = [time_s for time_s in self.onset_deliveries_s if now_s - time_s < FLAP_WINDOW_S]
        return (*recent_s, now_s)[-len(RECOVERY_HOLDS_S) :]


@dataclass(frozen=True)
class Note:
    """An event that is not the state of a subject, such as a change of settings."""

    title: str
    text: str
    created_s: float


@dataclass(frozen=True)
class PolicyState:
    """Everything that a policy must retain across a restart."""

    subjects: Mapping[str, SubjectState] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    """The latest undelivered notes."""
    note_count: int = 0
    """The number of undelivered notes, including those that did not fit in `notes`."""
    notes_delivered_s: float | None = None


@dataclass(frozen=True)
class SubjectReport:
    """What one notification says about one subject."""

    subject: str
    change: StateChange
    missed_onset: StateChange | None = None
    """The start of a problem that precedes `change` and was never delivered."""
    onset_count: int = 0
    """The number of problems that have started since the previous report."""
    is_reminder: bool = False
    is_late: bool = False


@dataclass(frozen=True)
class Notification:
    """The content of one message."""

    reports: tuple[SubjectReport, ...]
    notes: tuple[Note, ...]
    note_count: int
    is_late: bool


class NotificationPolicy:
    """Tracks the subjects of one target. It is not thread-safe.

    Args:
        get_time_s: The clock, which must not run backwards.
        state: The `state` of an earlier policy.
    """

    def __init__(self, get_time_s: Callable[[], float], state: PolicyState | None = None) -> None:
        self.state = _clamp_times(state or PolicyState(), get_time_s())
        """This value is immutable, and is replaced on every change."""
        self._get_time_s = get_time_s
        self._next_delivery_s = get_time_s()

    def apply_change(self, subject: str, change: StateChange) -> None:
        """Record that `subject` has entered the state of `change`."""
        now_s = self._get_time_s()
        entry = self.state.subjects.get(subject) or SubjectState(StateChange("", ""), now_s)
        previous = entry.current
        if not previous.is_problem and not change.is_problem:
            return
        if change.is_problem and not previous.is_problem:
            entry = replace(
                entry,
                onset=change,
                undelivered_onset_count=entry.undelivered_onset_count + 1,
                first_undelivered_onset_s=entry.first_undelivered_onset_s if entry.undelivered_onset_count else now_s,
            )
        elif previous.state == "unknown" and not change.is_problem:
            entry = replace(entry, undelivered_onset_count=0)
        self._set_subject(subject, replace(entry, current=change, changed_s=now_s))

    def add_note(self, title: str, text: str) -> None:
        """Queue a note. Only the latest `MAX_NOTES` are delivered, and the others are counted."""
        notes = (*self.state.notes, Note(title, text, self._get_time_s()))[-MAX_NOTES:]
        self.state = replace(self.state, notes=notes, note_count=self.state.note_count + 1)

    def reconcile_problems(self, problems: Mapping[str, StateChange], describe_end: Callable[[str], str]) -> None:
        """Apply the changes that no event has reported, as when a target is added or an alarm is renamed.

        Args:
            problems: The state of every subject that has a problem, from a snapshot that may lag behind the events.
            describe_end: Returns the sentence for a subject whose problem has ended without an event.
        """
        now_s = self._get_time_s()
        for subject, change in problems.items():
            self._follow_rename(subject, change, problems)
            entry = self.state.subjects.get(subject)
            if entry and entry.current.state == change.state:
                if entry.current.raised_unix_s != change.raised_unix_s:
                    current = replace(entry.current, raised_unix_s=change.raised_unix_s)
                    self._set_subject(subject, replace(entry, current=current))
            elif not entry or now_s - entry.changed_s > SNAPSHOT_LAG_S:
                self.apply_change(subject, change)
        for subject, entry in self.state.subjects.items():
            if subject in problems or now_s - entry.changed_s <= SNAPSHOT_LAG_S:
                continue
            if entry.current.is_problem:
                self.apply_change(subject, StateChange("ended", describe_end(subject)))
            elif entry.due_s is None and now_s - max(entry.changed_s, entry.delivered_s) > FLAP_WINDOW_S:
                self._set_subject(subject, None)

    def restart_problems(self, problems: Mapping[str, StateChange]) -> None:
        """Make the current ones of `problems` due again, because the target has a new recipient."""
        for subject, change in problems.items():
            entry = self.state.subjects.get(subject)
            if entry and entry.current.is_problem and entry.delivered_problem:
                self._set_subject(subject, None)
                self.apply_change(subject, change)

    def plan_notification(self, repeat_s: float, is_final: bool = False) -> Notification | None:
        """Return what is due, or None. It remains due until it is passed to `confirm_delivery`.

        Args:
            repeat_s: The interval between reminders of an unacknowledged alarm, or 0 for none.
            is_final: Whether the target is stopping, which makes notes and held recoveries due at once.
        """
        now_s = self._get_time_s()
        if now_s < self._next_delivery_s and not is_final:
            return None
        reports = [
            report
            for subject, entry in self.state.subjects.items()
            if (report := _report_change(subject, entry, now_s, is_final))
        ]
        reports.sort(key=lambda report: (report.change.state != "raised", not report.change.is_problem))
        reports += self._list_reminders(repeat_s, now_s)
        reports = reports[:MAX_SUBJECTS_PER_NOTIFICATION]
        notes_due_s = self._get_notes_due_s()
        has_due_notes = notes_due_s is not None and (is_final or now_s >= notes_due_s)
        if not reports and not has_due_notes:
            return None
        are_notes_late = notes_due_s is not None and now_s - notes_due_s > LATE_AFTER_S
        is_late = are_notes_late or any(report.is_late for report in reports)
        return Notification(tuple(reports), self.state.notes, self.state.note_count, is_late)

    def confirm_delivery(self, notification: Notification) -> None:
        """Record that `notification` was delivered. Changes since `plan_notification` remain due."""
        now_s = self._get_time_s()
        self._next_delivery_s = now_s + MIN_DELIVERY_INTERVAL_S
        for report in notification.reports:
            if not (entry := self.state.subjects.get(report.subject)):
                continue
            is_onset = entry.delivered_problem is None
            delivered_entry = replace(
                entry,
                delivered_problem=report.change.state if report.change.is_problem else None,
                delivered_s=now_s,
                undelivered_onset_count=max(0, entry.undelivered_onset_count - report.onset_count),
                first_undelivered_onset_s=now_s,
                onset_deliveries_s=entry.add_onset_delivery(now_s) if is_onset else entry.onset_deliveries_s,
            )
            self._set_subject(report.subject, delivered_entry)
        if notification.note_count:
            note_count = self.state.note_count - notification.note_count
            notes = self.state.notes[-note_count:] if note_count else ()
            self.state = replace(self.state, notes=notes, note_count=note_count, notes_delivered_s=now_s)

    def record_unconfirmed_delivery(self, notification: Notification) -> None:
        """Record that `notification` failed but may have arrived, so that a problem that returns is reported again."""
        for report in notification.reports:
            entry = self.state.subjects.get(report.subject)
            if entry and entry.delivered_problem and report.change.state != entry.delivered_problem:
                self._set_subject(report.subject, replace(entry, delivered_problem=_UNCONFIRMED_STATE))

    def count_undelivered(self) -> int:
        """Return the number of changes and notes that are due or held."""
        return self.state.note_count + sum(entry.due_s is not None for entry in self.state.subjects.values())

    def _list_reminders(self, repeat_s: float, now_s: float) -> list[SubjectReport]:
        """Return a reminder of every unacknowledged alarm if one is due, so that they share one message."""
        entries = {
            subject: entry
            for subject, entry in sorted(self.state.subjects.items(), key=lambda item: item[1].delivered_s)
            if entry.current.state == entry.delivered_problem == "raised"
        }
        if not repeat_s or all(now_s < entry.delivered_s + repeat_s for entry in entries.values()):
            return []
        return [
            SubjectReport(subject, entry.current, onset_count=entry.undelivered_onset_count, is_reminder=True)
            for subject, entry in entries.items()
        ]

    def _get_notes_due_s(self) -> float | None:
        if not self.state.notes:
            return None
        created_s, delivered_s = self.state.notes[0].created_s, self.state.notes_delivered_s
        return created_s if delivered_s is None else max(created_s, delivered_s + NOTE_INTERVAL_S)

    def _follow_rename(self, subject: str, change: StateChange, current_subjects: Collection[str]) -> None:
        """If `subject` is a new name of a raised alarm, move the alarm's state to it."""
        if subject in self.state.subjects or change.raised_unix_s is None:
            return
        for old_subject, entry in self.state.subjects.items():
            if entry.current.raised_unix_s == change.raised_unix_s and old_subject not in current_subjects:
                self._set_subject(old_subject, None)
                self._set_subject(subject, entry)
                return

    def _set_subject(self, subject: str, entry: SubjectState | None) -> None:
        subjects = dict(self.state.subjects)
        if entry:
            subjects[subject] = entry
        else:
            del subjects[subject]
        self.state = replace(self.state, subjects=subjects)


def _get_hold_s(onset_deliveries_s: tuple[float, ...]) -> float:
    return RECOVERY_HOLDS_S[max(0, len(onset_deliveries_s) - 1)]


def _report_change(subject: str, entry: SubjectState, now_s: float, is_final: bool) -> SubjectReport | None:
    """Return the report of `entry` if a change is due at `now_s`."""
    due_s, change = entry.due_s, entry.current
    if due_s is None or (now_s < due_s and (change.is_problem or not is_final)):
        return None
    report = SubjectReport(subject, change, None, entry.undelivered_onset_count, is_late=now_s - due_s > LATE_AFTER_S)
    if entry.delivered_problem or not entry.onset or entry.onset.state == change.state:
        return report
    is_held = not change.is_problem and now_s < entry.changed_s + _get_hold_s(entry.add_onset_delivery(now_s))
    if is_held and not is_final:
        return replace(report, change=entry.onset)
    return replace(report, missed_onset=entry.onset)


def _clamp_times(state: PolicyState, now_s: float) -> PolicyState:
    """Return `state` without times after `now_s`, which a clock that was set back during a restart would cause."""
    subjects = {
        subject: replace(
            entry,
            changed_s=min(entry.changed_s, now_s),
            delivered_s=min(entry.delivered_s, now_s),
            first_undelivered_onset_s=min(entry.first_undelivered_onset_s, now_s),
            onset_deliveries_s=tuple(min(time_s, now_s) for time_s in entry.onset_deliveries_s),
        )
        for subject, entry in state.subjects.items()
    }
    notes = tuple(replace(note, created_s=min(note.created_s, now_s)) for note in state.notes)
    notes_delivered_s = state.notes_delivered_s and min(state.notes_delivered_s, now_s)
    return PolicyState(subjects, notes, state.note_count, notes_delivered_s)

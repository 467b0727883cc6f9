"""The output that notifies one target, in its own thread."""

import hashlib
import logging
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from runtime.common.errors import SettingsError, UserError
from runtime.config.outputs import NotifyConfig, format_notify_output_name, format_output_place
from runtime.config.variables import resolve_secret
from runtime.outputs import notification_text
from runtime.outputs.apprise_sender import AppriseSender, DeliveryError
from runtime.outputs.base import Output
from runtime.outputs.frame_rendering import create_canvas, encode_jpeg
from runtime.outputs.notification_policy import Notification, NotificationPolicy, PolicyState, StateChange
from runtime.state.records import Event
from runtime.state.snapshot import SiteSnapshot, SnapshotProvider

logger = logging.getLogger(__name__)

_MIN_REJECTION_DELAY_S = 1.0
_MAX_REJECTION_DELAY_S = 300.0
_MAX_SNAPSHOTS_PER_MESSAGE = 4
_URL_CHECKSUM_DIGITS = 4  # This is enough to notice a changed URL, and too little to recover one.


@dataclass(frozen=True)
class _SavedTarget:
    """The only item of a target's undelivered items in the alarm state file."""

    url_checksum: str
    policy: PolicyState


_SAVED_TARGET_ADAPTER = TypeAdapter(_SavedTarget)


@dataclass(frozen=True)
class _Rejection:
    """A failed delivery that may have reached the service, and is therefore retried with exponential backoff."""

    error: DeliveryError
    changes: frozenset[tuple[str, str]]
    """The subjects and states that have been attempted since the last delivery."""
    delay_s: float
    retry_s: float


def create_sender(target_name: str, settings: NotifyConfig) -> AppriseSender:
    """Return the sender of a target, or raise a `SettingsError` that names the invalid key."""
    key_path = ("outputs", "notify", target_name)
    try:
        sender = AppriseSender(resolve_secret(settings.url).strip())
    except UserError as error:
        raise SettingsError(error.cause, error.remedy, key_path=(*key_path, "url")) from None
    if settings.snapshot and not sender.supports_images:
        raise SettingsError("this service cannot receive images", "remove the key", key_path=(*key_path, "snapshot"))
    return sender


class NotificationOutput(Output):
    """Passes the selected events to a `NotificationPolicy`, and delivers the messages that it plans.

    The policy's state takes the place of `backlog`, so an outage of any length needs a constant amount of memory.

    Args:
        target_name: The target's key under `outputs.notify`.
        settings: The target's settings.
        snapshot_provider: The source of the current alarm states, values and frames.
        recorded_places: The places that are counted from files. Their events are marked as not live, and never repeat.
    """

    persists_backlog = True

    def __init__(
        self,
        target_name: str,
        settings: NotifyConfig,
        snapshot_provider: SnapshotProvider,
        recorded_places: Collection[str],
    ) -> None:
        super().__init__(format_notify_output_name(target_name))
        self._target_name = target_name
        self._settings = settings
        self._snapshot_provider = snapshot_provider
        self._recorded_places = recorded_places
        self._sender = create_sender(target_name, settings)
        url_digest = hashlib.sha256(resolve_secret(settings.url).encode(errors="replace")).hexdigest()
        self._url_checksum = url_digest[:_URL_CHECKSUM_DIGITS]
        self._notified_url_checksum = self._url_checksum
        """The checksum of the URL whose recipient has received what the policy considers delivered."""
        # This clock ignores steps of the wall clock, but its values remain comparable after a restart.
        clock_offset_s = time.time() - time.monotonic()
        self._get_time_s = lambda: time.monotonic() + clock_offset_s
        self._policy = NotificationPolicy(self._get_time_s)
        self._policy_lock = threading.Lock()
        self._delivery_error_message: str | None = None
        self._rejection: _Rejection | None = None
        self._was_final_plan_empty = False

    @property
    def has_backlog(self) -> bool:
        return self._stop_requested.is_set() and not self._was_final_plan_empty

    def count_undelivered_items(self) -> int:
        return self._policy.count_undelivered()

    def get_persistent_error(self) -> str | None:
        """Return why the most recent message failed, because only a delivery shows that the target works again."""
        return self._delivery_error_message

    def get_undelivered_items(self) -> list[Any]:
        saved_target = _SavedTarget(self._notified_url_checksum, self._policy.state)
        return [] if saved_target.policy == PolicyState() else [_SAVED_TARGET_ADAPTER.dump_python(saved_target)]

    def restore_backlog(self, items: Iterable[Any]) -> None:
        for item in items:
            try:
                saved_target = _SAVED_TARGET_ADAPTER.validate_python(item)
            except ValidationError:
                self.quarantine_messages.append("its saved state was invalid, so raised alarms are reported again")
            else:
                self._notified_url_checksum = saved_target.url_checksum
                self._policy = NotificationPolicy(self._get_time_s, saved_target.policy)

    def start(self, predecessor: Output | None = None) -> None:
        """Start the thread. It shares the policy of `predecessor`, and delivers nothing until that one has stopped."""
        if isinstance(predecessor, NotificationOutput):
            self._policy, self._policy_lock = predecessor._policy, predecessor._policy_lock
            self._notified_url_checksum = predecessor._notified_url_checksum
        super().start(predecessor)

    def enqueue_event(self, event: Event) -> None:
        is_recorded = event.kind != "audit" and event.place in self._recorded_places
        ends_alarm = event.state == "removed" and not is_recorded  # The same edit removes it from `settings.alarms`.
        if not ends_alarm and not self._is_selected(event.kind, event.alarm if event.kind == "alarm" else event.place):
            return
        subjects = notification_text.list_event_subjects(event)
        with self._policy_lock:
            if is_recorded:
                self._policy.add_note("event in a recording", f"In a recording, not live: {event.message}")
            elif not subjects:
                title = "settings or state changed" if event.kind == "audit" else "invalid data was set aside"
                self._policy.add_note(title, event.message)
            else:
                for subject in subjects:
                    self._policy.apply_change(subject, StateChange(event.state, event.message))

    def send_test_message(self) -> None:
        """Send a test message from the calling thread, and raise `UserError` if it is not delivered."""
        site = self._snapshot_provider().site
        self._send_message(notification_text.compose_test_message(site, self._target_name, time.time()))

    def write_batch(self, batch: list[Any]) -> None:
        """Deliver the message that is due, if there is one. `batch` is always empty."""
        is_final = self._stop_requested.is_set()
        is_expired, snapshot = self._snapshot_provider.is_expired, self._snapshot_provider()
        has_same_settings = snapshot.site.outputs.notify.get(self._target_name) == self._settings
        with self._policy_lock:
            if has_same_settings and not is_expired and not is_final:
                self._reconcile_policy(snapshot)
            notification = self._policy.plan_notification(0 if is_final else self._settings.repeat_s, is_final)
        self._was_final_plan_empty = is_final and not notification
        if notification:
            self._deliver_notification(notification, snapshot)
            with self._policy_lock:
                self._policy.confirm_delivery(notification)

    def _is_selected(self, kind: str, name: str | None) -> bool:
        """Return whether events of `kind` about the alarm or place `name` are sent. A target's own failures are not."""
        if kind == "alarm":
            return self._settings.includes_alarm(str(name))
        return kind in self._settings.events and name != format_output_place(self.name)

    def _reconcile_policy(self, snapshot: SiteSnapshot) -> None:
        problems = {}
        for subject, change in notification_text.iter_problems(snapshot):
            kind, name = notification_text.split_subject(subject)
            place = snapshot.site.alarms[name].watch if kind == "alarm" else name
            if self._is_selected(kind, name) and place not in self._recorded_places:
                problems[subject] = change
        self._policy.reconcile_problems(
            problems, lambda subject: notification_text.describe_end(snapshot.site, subject)
        )
        if self._notified_url_checksum != self._url_checksum:
            self._policy.restart_problems(problems)
            self._notified_url_checksum = self._url_checksum

    def _deliver_notification(self, notification: Notification, snapshot: SiteSnapshot) -> None:
        """Send `notification`, or raise `DeliveryError` to have it planned again.

        A new change is attempted regardless of the backoff. A partial delivery is not retried, because every retry
        would repeat the message for the recipients that work.
        """
        rejection = self._rejection
        changes = frozenset((report.subject, report.change.state) for report in notification.reports)
        if rejection and time.monotonic() < rejection.retry_s and changes <= rejection.changes:
            raise rejection.error.with_traceback(None)
        message = notification_text.compose_message(notification, snapshot, time.time())
        jpegs = _render_snapshots(notification, snapshot) if self._settings.snapshot else []
        if jpegs and rejection:  # The images may be what the service rejects.
            message, jpegs = replace(message, body=f"{message.body}\n\nThe snapshot could not be sent."), []
        try:
            self._send_message(message, jpegs)
        except DeliveryError as error:
            if error.is_partial:
                logger.warning("%s: %s", self.name, error)
                return
            if not error.is_unsent:
                with self._policy_lock:
                    self._policy.record_unconfirmed_delivery(notification)
                delay_s = min(2 * rejection.delay_s, _MAX_REJECTION_DELAY_S) if rejection else _MIN_REJECTION_DELAY_S
                changes |= rejection.changes if rejection else frozenset()
                self._rejection = _Rejection(error, changes, delay_s, time.monotonic() + delay_s)
            raise

    def _send_message(self, message: notification_text.Message, jpegs: Iterable[bytes] = ()) -> None:
        try:
            self._sender.send_message(message, list(jpegs))
        except DeliveryError as error:
            self._delivery_error_message = str(error)
            if error.is_partial:
                self._rejection = None
            raise
        self._delivery_error_message = self._rejection = None


def _render_snapshots(notification: Notification, snapshot: SiteSnapshot) -> list[bytes]:
    """Return a blurred JPEG of the current frame of each camera whose raised alarm `notification` reports."""
    place_cameras = snapshot.site.get_place_cameras()
    names = [
        notification_text.split_subject(report.subject)[1]
        for report in notification.reports
        if report.change.state == "raised"
    ]
    places = [status.rule.watch for name in names if (status := snapshot.alarms.get(name))]
    camera_names = dict.fromkeys(name for place in places for name in place_cameras.get(place, ()))
    cameras = [snapshot.cameras[name] for name in camera_names]
    frames = [
        camera.preview_frame.captured_frame.frame
        for camera in cameras
        if camera.preview_frame and camera.record and camera.record.status != "stale"
    ]
    return [encode_jpeg(create_canvas(frame, is_blurred=True)) for frame in frames[:_MAX_SNAPSHOTS_PER_MESSAGE]]

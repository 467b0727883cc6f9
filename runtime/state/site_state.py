"""The mutable state of a site, which converts observations into records, events and snapshots."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from runtime.common.errors import UserError
from runtime.config.audit import SettingNode, iterate_changes
from runtime.config.flow import MAX_OCCUPANCY_COUNT
from runtime.config.outputs import format_output_place
from runtime.config.site import SiteConfig
from runtime.pipeline.observation import LineOverlay, Observation, PreviewFrame, Timestamp
from runtime.state.alarms import AlarmEpisode, AlarmEvaluator
from runtime.state.camera_places import CameraPlaces
from runtime.state.debounce import OutageDetector
from runtime.state.messages import describe_alarm_event, describe_setting_change, describe_status_event, format_message
from runtime.state.places import PlaceReadings
from runtime.state.records import Event, EventKind, Reading, Record
from runtime.state.renames import Fingerprints, Renames, rename_keys
from runtime.state.snapshot import (
    ALARM_STATE_WRITER_NAME,
    VIEWS_WRITER_NAME,
    CameraStatus,
    OutputStatus,
    PersistedState,
    SiteSnapshot,
)

_FPS_SMOOTHING_S = 3.0
_MAX_EVENTS_PER_RECORD = 1000


class SiteState:
    """Holds the readings, alarms and outages of a site. Only the site's thread may use it.

    Args:
        site: The site's settings.
        persisted_state: The alarm states, outages and totals that the previous run saved.
        on_event: Called with each event when it is emitted. The next record contains the event too.
    """

    def __init__(self, site: SiteConfig, persisted_state: PersistedState, on_event: Callable[[Event], None]) -> None:
        self.site = site
        self.is_stalled = False
        self.progress: float | None = None
        self.audited_settings: SettingNode | None = None
        """The settings that `audit_settings` compares with, or None if the site's earlier settings are unknown."""
        self._on_event = on_event
        self._time_zone = site.get_time_zone()
        self._fingerprints = Fingerprints.from_site(site)
        self.pending_renames = persisted_state.pending_renames
        """The renames that are saved with the state until the site's loop has seen the history write them."""
        if renames := persisted_state.fingerprints.detect_renames(self._fingerprints):
            persisted_state = persisted_state.apply_renames(renames)
            self.pending_renames += (renames,)
        self._places = PlaceReadings(site, persisted_state.totals)
        self._camera_statuses = dict.fromkeys(site.cameras, CameraStatus())
        episodes = {name: persisted_state.episodes.get(name, AlarmEpisode()) for name in persisted_state.raised}
        self._alarms = {
            name: AlarmEvaluator(rule, episodes.get(name), name in persisted_state.unknown)
            for name, rule in site.alarms.items()
        }
        self._alarm_statuses = {name: alarm.status for name, alarm in self._alarms.items()}
        self._persisted_flags: dict[str, Any] | None = None
        self._outages = {place: OutageDetector(place in persisted_state.down) for place in _list_monitored_places(site)}
        self._output_statuses: Mapping[str, OutputStatus] = {}
        self._site_file_error: str | None = None
        self._pending_events: deque[Event] = deque(maxlen=_MAX_EVENTS_PER_RECORD)

    def create_snapshot(self) -> SiteSnapshot:
        """Return an immutable copy of the current state, which any thread may read.

        This runs for every frame, so it only copies dictionaries that are maintained incrementally.
        """
        self._persisted_flags = self._persisted_flags or self._collect_persisted_flags()
        persisted_state = PersistedState(
            **self._persisted_flags,
            totals=self._places.totals.get_persistent_totals(),
            fingerprints=self._fingerprints,
            pending_renames=self.pending_renames,
        )
        return SiteSnapshot(
            site=self.site,
            readings=self._places.readings.copy(),
            cameras=self._camera_statuses.copy(),
            alarms=self._alarm_statuses.copy(),
            outputs=self._output_statuses,
            persisted_state=persisted_state,
            site_file_error=self._site_file_error,
            is_stalled=self.is_stalled,
            progress=self.progress,
            totals_revision=self._places.totals.revision,
            audited_settings=self.audited_settings,
        )

    def apply_settings(self, site: SiteConfig, renames: Renames | None = None) -> Renames:
        """Switch to `site`, retaining the state of every place and alarm that is unchanged or renamed.

        Args:
            site: The new settings.
            renames: The entries that an editor has renamed. Other renames are detected from the entries' settings.

        Returns:
            The renames that were applied.
        """
        fingerprints = Fingerprints.from_site(site)
        renames = (renames or Renames()).merge(self._fingerprints.detect_renames(fingerprints))
        if renames:
            self.pending_renames += (renames,)
        alarms = rename_keys(self._alarms, renames.alarms)
        retained_alarms = [alarms[name] for name in site.alarms if name in alarms]
        for name, alarm in self._alarms.items():
            if alarm.status.is_raised and alarm not in retained_alarms:
                self._emit_alarm_event(name, "removed", Timestamp.now(), reason="it was removed from the site file")
        self.site, self._fingerprints, self._time_zone = site, fingerprints, site.get_time_zone()
        self._persisted_flags = None
        changed_places = self._places.apply_settings(site, renames.places)
        self._camera_statuses = {name: self._camera_statuses.get(name, CameraStatus()) for name in site.cameras}
        outages = rename_keys(self._outages, renames.places)
        self._outages = {place: outages.get(place) or OutageDetector() for place in _list_monitored_places(site)}
        self._alarms = {name: alarms.get(name) or AlarmEvaluator(rule) for name, rule in site.alarms.items()}
        self._reset_alarms(changed_places)
        return renames

    def audit_settings(self, settings: SettingNode, origin: str) -> list[Event]:
        """Emit and return an audit event for each difference between `audited_settings` and the new `settings`."""
        events = []
        for change in iterate_changes(self.audited_settings or settings, settings):
            event = self._create_event(
                "audit",
                "changed",
                Timestamp.now(),
                alarm=change.key_path[1] if change.key_path[0] == "alarms" else None,
                setting=".".join(change.key_path),
                old_value=change.old_value,
                new_value=change.new_value,
                origin=origin,
            )
            events.append(self._publish_event(event, f"{describe_setting_change(change)}. Origin: {origin}"))
        self.audited_settings = settings
        return events

    def record_action(self, state: str, description: str, origin: str, **fields: Any) -> None:
        """Emit an audit event for an action of `origin` that changes no setting. `description` becomes its `reason`."""
        event = self._create_event("audit", state, Timestamp.now(), reason=description, origin=origin, **fields)
        self._publish_event(event, f"{description}. Origin: {origin}")

    def acknowledge_alarm(self, name: str, origin: str) -> None:
        """Record that `origin` has acknowledged the raised alarm `name`, unless that has been done already."""
        if name not in self._alarms:
            raise UserError(f"there is no alarm {name!r}", "check its name")
        alarm, timestamp = self._alarms[name], Timestamp.now()
        if not alarm.status.is_raised:
            raise UserError(f"alarm {name!r} is not raised", "it needs no acknowledgement")
        if not alarm.status.is_acknowledged:
            alarm.acknowledge_episode(origin, timestamp.unix_s)
            self._alarm_statuses[name] = alarm.status
            self._emit_alarm_event(name, "acknowledged", timestamp, origin=origin)

    def set_occupancy_count(self, place: str, count: int, origin: str) -> None:
        """Restart the occupancy `place` with `count` people inside, and emit an audit event."""
        if place not in self.site.occupancy:
            raise UserError(f"there is no occupancy {place!r}", "check its name")
        if type(count) is not int or not 0 <= count <= MAX_OCCUPANCY_COUNT:
            raise UserError(f"the count is {count!r}", f"give a whole number from 0 to {MAX_OCCUPANCY_COUNT:,}")
        old_count = self._places.readings[place].count
        self._places.set_occupancy_count(place, count, Timestamp.now())
        old_value = None if old_count is None else str(round(old_count))
        description = f"the count of {place} was set to {count} (it was {old_value or 'unknown'})"
        self.record_action("count set", description, origin, place=place, old_value=old_value, new_value=str(count))

    def reset_camera(self, camera: str) -> None:
        """Discard the measurements that depend on `camera`, because its view has changed."""
        self._reset_alarms(self._places.reset_camera(camera))

    def process_observation(self, observation: Observation) -> Record:
        """Update the readings, outages and alarms that depend on `observation`, and return its record."""
        camera, timestamp = observation.camera, observation.timestamp
        self._places.update_readings(observation)
        self._update_outage("camera", camera, observation.reason, timestamp)
        places = self._places.camera_places[camera]
        if observation.flow:  # Without flow, the camera's own event reports the outage.
            for place in places.lines.values():
                self._update_outage("line", place, self._places.readings[place].flow_doubt, timestamp)
        for name in places.alarms:
            self._evaluate_alarm(name, self._places.readings[self.site.alarms[name].watch], timestamp)
        record = self._create_record(observation, places)
        self._pending_events.clear()
        self._update_camera_status(observation, record)
        return record

    def update_output_statuses(self, outputs: Mapping[str, OutputStatus], timestamp: Timestamp) -> None:
        """Store the status of each of `outputs`, and update the outages and alarms that monitor them."""
        self._output_statuses = outputs
        for output_name, status in outputs.items():
            place = format_output_place(output_name)
            if place not in self._outages:
                continue
            self._update_outage("output", place, status.error_message, timestamp)
            # Alarms evaluate readings, so a failing output is represented as a stale camera.
            reading = Reading(place, "camera", "stale" if status.error_message else "ok")
            for alarm_name, rule in self.site.alarms.items():
                if rule.watch == place:
                    self._evaluate_alarm(alarm_name, reading, timestamp)

    def set_site_file_error(self, error_message: str | None) -> None:
        """Store why the site file was rejected, or None if it was accepted, and emit an event if that changed."""
        if error_message != self._site_file_error:
            self._site_file_error = error_message
            self.emit_event("site", "refused" if error_message else "accepted", Timestamp.now(), reason=error_message)

    def emit_event(self, kind: EventKind, state: str, timestamp: Timestamp, **fields: Any) -> None:
        """Emit an event of a camera, a line, an output or the site file, with the additional `fields`."""
        event = self._create_event(kind, state, timestamp, **fields)
        self._publish_event(event, describe_status_event(event))

    def _create_event(self, kind: EventKind, state: str, timestamp: Timestamp, **fields: Any) -> Event:
        fields |= {"unix_s": timestamp.unix_s, "position_s": timestamp.position_s}
        return Event(device=self.site.device, kind=kind, state=state, **fields)

    def _publish_event(self, event: Event, description: str) -> Event:
        """Add the message to `event`, pass it to `on_event`, queue it for the next record, and return it."""
        event = replace(event, message=format_message(event, description, self._time_zone))
        self._persisted_flags = None
        self._pending_events.append(event)
        self._on_event(event)
        return event

    def _collect_persisted_flags(self) -> dict[str, Any]:
        """Return the fields of `PersistedState` that change only with an event or with the settings."""
        episodes = {name: alarm.status.episode for name, alarm in self._alarms.items() if alarm.status.episode}
        return {
            "raised": tuple(episodes),
            "episodes": episodes,
            "unknown": tuple(name for name, alarm in self._alarms.items() if alarm.is_unknown),
            "down": tuple(place for place, outage in self._outages.items() if outage.is_down),
        }

    def _create_record(self, observation: Observation, places: CameraPlaces) -> Record:
        camera, timestamp, captured_frame = observation.camera, observation.timestamp, observation.captured_frame
        readings = self._places.readings
        return Record(
            unix_s=timestamp.unix_s,
            clock_s=timestamp.clock_s,
            device=self.site.device,
            frame=self._camera_statuses[camera].frame_count if captured_frame else None,
            latency_ms=1000 * (time.monotonic() - captured_frame.capture_time_s) if captured_frame else None,
            reason=observation.reason,
            position_s=timestamp.position_s,
            camera_reading=readings[camera],
            zones={zone: readings[place] for zone, place in places.zones.items()},
            unzoned=observation.unzoned_count,
            groups=[readings[group] for group in (*places.count_groups, *places.line_groups)],
            alarms=[name for name in places.alarms if self._alarms[name].status.is_raised],
            events=list(self._pending_events),
            lines={line: readings[place] for line, place in places.lines.items()},
            occupancy=[readings[place] for place in places.occupancies],
        )

    def _update_camera_status(self, observation: Observation, record: Record) -> None:
        previous = self._camera_statuses[observation.camera]
        preview_frame, frame_count = previous.preview_frame, previous.frame_count
        if observation.captured_frame:
            line_settings = self.site.cameras[observation.camera].lines
            overlays = [
                LineOverlay(name, line_settings[name].points, reading.format_totals())
                for name, reading in record.lines.items()
            ]
            preview_frame = PreviewFrame(observation.captured_frame, observation.result, overlays)
            frame_count += 1
        self._camera_statuses[observation.camera] = CameraStatus(
            record=record,
            preview_frame=preview_frame,
            reason=observation.reason,
            frame_count=frame_count,
            fps=_estimate_fps(previous, observation),
            has_new_view=observation.has_new_view,
        )

    def _reset_alarms(self, changed_places: set[str]) -> None:
        """Reset each alarm whose rule has changed or whose place is in `changed_places`."""
        for name, rule in self.site.alarms.items():
            if rule != self._alarms[name].status.rule or rule.watch in changed_places:
                self._alarms[name] = self._alarms[name].copy_with_reset(rule)
        self._alarm_statuses = {name: alarm.status for name, alarm in self._alarms.items()}

    def _update_outage(self, kind: EventKind, place: str, error_message: str | None, timestamp: Timestamp) -> None:
        if self._outages[place].update_state(error_message is None, timestamp.clock_s):
            self.emit_event(kind, "down" if error_message else "up", timestamp, place=place, reason=error_message)

    def _evaluate_alarm(self, name: str, reading: Reading, timestamp: Timestamp) -> None:
        alarm = self._alarms[name]
        schedule = alarm.status.rule.active
        is_active = not schedule or schedule.contains(timestamp.unix_s, self._time_zone)
        for state in alarm.evaluate_reading(reading, timestamp, is_active):
            reason = self._get_place_error(reading.place)
            if state == "unknown" and not reason:
                reason = "; ".join(reading.doubts) or None
            self._emit_alarm_event(
                name, state, timestamp, doubts=reading.doubts, doubt_codes=reading.doubt_codes, reason=reason
            )
        self._alarm_statuses[name] = alarm.status

    def _get_place_error(self, place: str) -> str | None:
        """Return why the reading of `place` is missing or incomplete, or None if it is complete."""
        if place not in self._places.place_cameras:
            statuses = self._output_statuses.items()
            return next(status.error_message for name, status in statuses if format_output_place(name) == place)
        readings = self._places.readings
        if flow_message := readings[place].flow_doubt:
            return flow_message
        failing_cameras = [camera for camera in self._places.place_cameras[place] if readings[camera].status != "ok"]
        return ", ".join(f"{camera} is {readings[camera].status}" for camera in failing_cameras) or None

    def _emit_alarm_event(self, name: str, state: str, timestamp: Timestamp, **fields: Any) -> None:
        """Emit the event `state` of an alarm, whose entry in `_alarm_statuses` may still have its previous episode."""
        status, previous_episode = self._alarms[name].status, self._alarm_statuses[name].episode
        limit = status.clear_below if state == "cleared" else status.rule.above
        fields |= {"place": status.rule.watch, "measure": status.rule.measure, "value": status.value, "limit": limit}
        fields["uncertainty"] = status.uncertainty.label
        event = self._create_event("alarm", state, timestamp, alarm=name, **fields)
        self._publish_event(event, describe_alarm_event(event, status, previous_episode))


def _list_monitored_places(site: SiteConfig) -> list[str]:
    """Return the places of `site` whose outages are reported as events."""
    state_places = map(format_output_place, (ALARM_STATE_WRITER_NAME, VIEWS_WRITER_NAME))
    return [*site.cameras, *site.get_line_cameras(), *site.outputs.get_places(), *state_places]


def _estimate_fps(previous: CameraStatus, observation: Observation) -> float:
    """Return a camera's frame rate, computed from an exponential moving average of its frame intervals."""
    if not observation.captured_frame or not previous.preview_frame:
        return 0.0
    previous_capture_s = previous.preview_frame.captured_frame.capture_time_s
    elapsed_s = max(1e-6, observation.captured_frame.capture_time_s - previous_capture_s)
    if not previous.fps:
        return 1 / elapsed_s
    weight = max(1 / previous.frame_count, 1 - math.exp(-elapsed_s / _FPS_SMOOTHING_S))
    mean_interval_s = 1 / previous.fps
    return 1 / (mean_interval_s + weight * (elapsed_s - mean_interval_s))

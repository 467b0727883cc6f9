"""Serialization of the site's snapshot to the API's JSON."""

import time
from typing import Any

from runtime.common.quality_flags import serialize_flags
from runtime.config.site import format_place
from runtime.state.alarms import AlarmEpisode, AlarmStatus
from runtime.state.measures import get_measure_unit
from runtime.state.records import Reading, format_iso_time, round_optional
from runtime.state.snapshot import SiteSnapshot
from runtime.storage.local_periods import format_local_time
from runtime.web.recent_buffer import RecentBuffer


def serialize_state(
    snapshot: SiteSnapshot, recent_buffer: RecentBuffer, has_edit_right: bool, has_site_file: bool
) -> dict[str, Any]:
    """Return the body of /api/state. `has_edit_right` is whether the client may change the site."""
    site = snapshot.site
    now_s, time_zone = time.time(), site.get_time_zone()
    return {
        "time": format_iso_time(now_s),
        "local_time": format_local_time(now_s, time_zone),
        "time_zone": str(time_zone),
        "device": site.device,
        "may_change": has_edit_right,
        "editable": has_edit_right and has_site_file,
        "history": site.outputs.history is not None,
        "places": [_serialize_reading(reading) for reading in snapshot.readings.values()],
        "cameras": [_serialize_camera(snapshot, name, recent_buffer) for name in site.cameras],
        "groups": [{"name": name, "members": members} for name, members in site.groups.items()],
        "occupancy": [{"name": name, "members": occupancy.lines} for name, occupancy in site.occupancy.items()],
        "alarms": [_serialize_alarm(name, alarm) for name, alarm in snapshot.alarms.items()],
        "problems": _list_problems(snapshot),
    }


def _serialize_reading(reading: Reading) -> dict[str, Any]:
    return {
        "name": reading.place,
        "kind": reading.kind,
        "status": reading.status,
        **serialize_flags(reading.quality_flags),
        **reading.serialize_counts(),
        "interval": reading.interval,
        "flow": reading.serialize_flow(),
        **reading.serialize_flow_flag(),
    }


def _serialize_camera(snapshot: SiteSnapshot, camera_name: str, recent_buffer: RecentBuffer) -> dict[str, Any]:
    status = snapshot.cameras[camera_name]
    camera = snapshot.site.cameras[camera_name]
    return {
        "name": camera_name,
        "fps": round_optional(status.fps),
        "latency_ms": status.record and round_optional(status.record.latency_ms),
        "reason": status.reason,
        "new_view": status.has_new_view,
        "zones": [
            {"name": name, "place": format_place(camera_name, name), "polygon": zone.polygon}
            for name, zone in camera.zones.items()
        ],
        "lines": [
            {"name": name, "place": format_place(camera_name, name), "points": line.points}
            for name, line in camera.lines.items()
        ],
        "suggested_masks": recent_buffer.get_suggested_masks(camera_name, camera),
        "ignore": [{"name": name, "polygon": mask.polygon} for name, mask in camera.ignore.items()],
    }


def _get_alarm_state(alarm: AlarmStatus) -> str:
    if alarm.is_raised:
        return "raised"
    if not alarm.is_active:
        return "inactive"
    if alarm.value is not None and alarm.value > alarm.rule.above:
        return "holding"
    return "clear" if alarm.is_evaluated else "unknown"


def _serialize_alarm(name: str, alarm: AlarmStatus) -> dict[str, Any]:
    episode = alarm.episode or AlarmEpisode()
    return {
        "name": name,
        "state": _get_alarm_state(alarm),
        "raised": alarm.is_raised,
        "since": episode.raised_unix_s and format_iso_time(episode.raised_unix_s),
        "acknowledged": episode.acknowledged_unix_s and format_iso_time(episode.acknowledged_unix_s),
        "acknowledged_by": episode.acknowledged_by,
        "judged": alarm.is_judged,
        "value": round_optional(alarm.value),
        "uncertainty": alarm.uncertainty.label,
        "lower_bound": alarm.is_lower_bound,
        "unit": get_measure_unit(alarm.rule.measure),
        **alarm.rule.model_dump(include={"watch", "measure", "above", "hold_s", "active"}),
    }


def _list_problems(snapshot: SiteSnapshot) -> list[str]:
    problems = [f"{name}: {output.error_message}" for name, output in snapshot.outputs.items() if output.error_message]
    problems += [f"Line {place}: {reason}" for place, reason in snapshot.get_line_errors().items()]
    if snapshot.site_file_error:
        problems.append(f"The saved site file is not in use: {snapshot.site_file_error}")
    if snapshot.is_stalled:
        problems.append("Counting is stalled")
    return problems

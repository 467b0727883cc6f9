"""Records each camera's heat map when an alarm is raised and, if configured, its frames before and after."""

import asyncio
import logging
import math
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aiohttp import web

from runtime.common.cli import format_error
from runtime.config.outputs import HistoryConfig
from runtime.config.site import SiteConfig, format_place
from runtime.outputs.background_writer import quarantine_file
from runtime.pipeline.observation import PreviewFrame
from runtime.state.records import format_iso_time
from runtime.storage.alarm_images import (
    AlarmImage,
    CameraCapture,
    CorruptAlarmImagesError,
    read_alarm_images,
    write_alarm_images,
)
from runtime.web.errors import HttpError
from runtime.web.preview import encode_preview
from runtime.web.routes.context import RouteContext

logger = logging.getLogger(__name__)

CAPTURE_INTERVAL_S = 10.0
CAPTURES_PER_SIDE = 3
"""The number of periodic captures that are stored before an alarm is raised, and also after it."""
_STORAGE_NAME = "alarm images"
_POLL_INTERVAL_S = 0.5
_PRUNE_INTERVAL_S = 600
_CLOCK_SETTLING_TIME_S = 600
_CLOCK_STEP_TOLERANCE_S = 60


class SettledClock:
    """A wall clock that is trusted only after it has run for `_CLOCK_SETTLING_TIME_S` without a step."""

    def __init__(self) -> None:
        self._offset_s = math.inf
        self._step_time_s = 0.0

    def get_trusted_time_s(self) -> float:
        """Return the Unix time, or -inf while the clock is not trusted."""
        unix_s, monotonic_s = time.time(), time.monotonic()
        if abs(unix_s - monotonic_s - self._offset_s) > _CLOCK_STEP_TOLERANCE_S:
            self._step_time_s = monotonic_s
        self._offset_s = unix_s - monotonic_s
        return unix_s if monotonic_s - self._step_time_s >= _CLOCK_SETTLING_TIME_S else -math.inf


@dataclass
class _AlarmRecording:
    """A raised alarm that still needs `remaining_count` periodic captures of the cameras in `outlines`."""

    alarm: str
    raised_time: str
    outlines: Mapping[str, list[dict[str, Any]]]
    remaining_count: int

    def select_images(self, captures: Iterable[CameraCapture]) -> list[AlarmImage]:
        images = []
        for capture in captures:
            if capture.camera in self.outlines:
                fields = capture.heat_map_fields | {"outlines": self.outlines[capture.camera]}
                images.append(AlarmImage(self.alarm, self.raised_time, replace(capture, heat_map_fields=fields)))
        return images


class AlarmImageRecorder:
    """Stores alarm images from a background task, outside the site's thread, and serves them.

    The images are stored beside the history database, so a site without a history stores none.
    """

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._jpeg_retention_days = context.config.alarm_pictures_days if context.config.pictures else 0
        self._recent_captures: deque[list[CameraCapture]] = deque(maxlen=CAPTURES_PER_SIDE)
        self._recordings: list[_AlarmRecording] = []
        self._next_capture_s = 0.0
        self._next_prune_s = 0.0
        self._clock = SettledClock()

    def register_routes(self, app: web.Application) -> None:
        app.add_routes([web.get("/api/alarm-pictures", self._get_alarm_images, allow_head=False)])
        app.cleanup_ctx.append(self._manage_background_task)

    async def _get_alarm_images(self, request: web.Request) -> web.Response:
        alarm = request.query.get("alarm")
        raised_time = request.query.get("raised")
        if not alarm or not raised_time:
            raise HttpError("the parameters alarm and raised are required", "give both as /api/alarms lists them")
        history = self._context.site.outputs.history
        if not history:
            return web.json_response({"pictures": []})
        path = self._get_database_path(history)
        try:
            captures = await asyncio.to_thread(read_alarm_images, path, alarm, raised_time, self._context.site.alarms)
        except CorruptAlarmImagesError:
            await asyncio.to_thread(self._quarantine_database, path)
            raise HttpError(f"{path} was corrupt, so its images are lost", "later alarms store images again") from None
        except (sqlite3.Error, OSError) as error:
            raise HttpError(f"cannot read {path} ({format_error(error)})", "check its disk and permissions") from None
        return web.json_response({"pictures": [self._serialize_capture(capture) for capture in captures]})

    def _serialize_capture(self, capture: CameraCapture) -> dict[str, Any]:
        fields: dict[str, Any] = {"camera": capture.camera, "time": format_iso_time(capture.unix_s), "outlines": []}
        fields |= capture.heat_map_fields
        if capture.jpeg and self._jpeg_retention_days:
            fields["jpeg"] = capture.jpeg
        return fields

    def _get_database_path(self, history: HistoryConfig) -> Path:
        return self._context.base_directory / f"{history.path}.pictures"

    async def _manage_background_task(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._poll_alarms())
        yield
        task.cancel()

    async def _poll_alarms(self) -> None:
        while True:
            await asyncio.to_thread(self._store_new_images)
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _store_new_images(self) -> None:
        """Store the images that are due, and apply the retention limits at least every `_PRUNE_INTERVAL_S`."""
        history = self._context.site.outputs.history
        errors = self._context.storage_errors
        if not history:
            self._context.recent_buffer.raised_alarms.clear()
            errors.pop(_STORAGE_NAME, None)
            return
        path = self._get_database_path(history)
        trusted_now_s = self._clock.get_trusted_time_s()
        try:
            images = [*self._collect_raised_alarm_images(), *self._collect_periodic_images()]
            if images or (time.monotonic() > self._next_prune_s and path.exists()):
                self._next_prune_s = time.monotonic() + _PRUNE_INTERVAL_S
                arguments = (path, images, history.keep_days, self._jpeg_retention_days, trusted_now_s)
                try:
                    write_alarm_images(*arguments)
                except CorruptAlarmImagesError:
                    self._quarantine_database(path)
                    write_alarm_images(*arguments)
                errors.pop(_STORAGE_NAME, None)
        except (sqlite3.Error, OSError) as error:
            error_message = f"cannot write {path} ({format_error(error)})"
            if error_message != errors.get(_STORAGE_NAME):
                logger.warning("%s: %s", _STORAGE_NAME, error_message)
            errors[_STORAGE_NAME] = error_message

    def _quarantine_database(self, path: Path) -> None:
        """Rename the corrupt file `path`, and report that through an event of the history output."""
        message = quarantine_file(path.resolve(), ("-journal",))
        for output in self._context.controller.outputs:
            if output.name == "history":
                output.quarantine_messages.append(message)

    def _collect_raised_alarm_images(self) -> list[AlarmImage]:
        """Return the earlier and current images of each newly raised alarm, and schedule its later captures."""
        images = []
        raised_alarms = self._context.recent_buffer.raised_alarms
        while raised_alarms:
            event, previews = raised_alarms.popleft()
            assert event.alarm is not None
            outlines = {camera: _list_outlines(self._context.site, event.place, camera) for camera in previews}
            recording = _AlarmRecording(event.alarm, format_iso_time(event.unix_s), outlines, CAPTURES_PER_SIDE)
            for captures in (*self._recent_captures, self._encode_captures(previews, event.unix_s)):
                images += recording.select_images(captures)
            is_live = event.position_s is None
            if self._jpeg_retention_days and is_live:
                self._recordings.append(recording)
        return images

    def _collect_periodic_images(self) -> list[AlarmImage]:
        """Capture the live cameras if a capture is due, and return the images that recent alarms still need."""
        if not self._jpeg_retention_days or time.monotonic() < self._next_capture_s:
            return []
        self._next_capture_s = time.monotonic() + CAPTURE_INTERVAL_S
        snapshot = self._context.snapshot_provider()
        live_previews = {
            name: camera.preview_frame
            for name, camera in snapshot.cameras.items()
            if camera.record and camera.record.status != "stale" and camera.record.position_s is None
        }
        captures = self._encode_captures(live_previews, time.time()) if snapshot.alarms else []
        self._recent_captures.append(captures)
        images = []
        for recording in self._recordings:
            images += recording.select_images(captures)
            recording.remaining_count -= 1
        self._recordings = [recording for recording in self._recordings if recording.remaining_count > 0]
        return images

    def _encode_captures(self, previews: Mapping[str, PreviewFrame | None], unix_s: float) -> list[CameraCapture]:
        captures = []
        for camera, preview in previews.items():
            if preview:
                fields = encode_preview(preview, include_jpeg=bool(self._jpeg_retention_days))
                jpeg = fields.pop("jpeg", None)
                captures.append(CameraCapture(camera, unix_s, fields, jpeg))
        return captures


def _list_outlines(site: SiteConfig, place: str | None, camera_name: str) -> list[dict[str, Any]]:
    """Return the `kind` and `points` of each zone and line of `camera_name` that is part of the watched `place`."""
    camera = site.cameras.get(camera_name)
    if not camera or not place:
        return []
    places = site.occupancy[place].lines if place in site.occupancy else site.groups.get(place, [place])
    shapes = [("zone", name, zone.polygon) for name, zone in camera.zones.items()]
    shapes += [("line", name, line.points) for name, line in camera.lines.items()]
    return [
        {"kind": kind, "points": points} for kind, name, points in shapes if format_place(camera_name, name) in places
    ]

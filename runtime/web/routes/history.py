"""The read-only routes for the site's past counts, footfall, events, alarms and audit trail."""

import asyncio
from collections.abc import Callable
from datetime import datetime, timezone, tzinfo
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO, cast

from aiohttp import web

from runtime.storage.csv_export import export_csv, export_periods_csv
from runtime.storage.durations import DAY_S
from runtime.storage.local_periods import compute_period_bounds
from runtime.web.errors import HttpError
from runtime.web.history_query import HistoryQuery
from runtime.web.query_parameters import (
    parse_boolean_parameter,
    parse_integer_parameter,
    parse_range_parameters,
    parse_time_zone_parameter,
)
from runtime.web.routes.context import RouteContext

_DEFAULT_TIME_SERIES_RANGE_S = 600
_DEFAULT_PERIODS_RANGE_S = 7 * DAY_S
_DEFAULT_EXPORT_RANGE_S = DAY_S
_EXPORT_WRITE_TIMEOUT_S = 60
_DEFAULT_EVENT_LIMIT = 100
_MAX_EVENT_LIMIT = 10_000


class HistoryRoutes:
    """Handles /api/history, /api/history.csv, /api/footfall, /api/events, /api/alarms and /api/audit."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._export_lock = asyncio.Lock()

    def register_routes(self, app: web.Application) -> None:
        handlers = {
            "/api/history": self._get_history,
            "/api/history.csv": self._export_history,
            "/api/footfall": self._get_footfall,
            "/api/events": self._get_events,
            "/api/alarms": self._get_alarm_log,
            "/api/audit": self._get_audit_trail,
        }
        app.add_routes([web.get(path, handler, allow_head=False) for path, handler in handlers.items()])

    async def _get_history(self, request: web.Request) -> web.Response:
        """Return a place's local periods if the parameter `by` is given, or else its time series."""
        place, history_query = _parse_place(request), self._create_history_query()
        if (by := request.query.get("by")) is None:
            time_range_s = parse_range_parameters(request, _DEFAULT_TIME_SERIES_RANGE_S)
            return await _run_json_query(history_query.get_time_series, place, *time_range_s)
        since_s, until_s, time_zone = self._parse_local_range(request, by)
        site_places = list(self._context.snapshot_provider().readings)
        return await _run_json_query(history_query.get_periods, place, since_s, until_s, by, time_zone, site_places)

    async def _get_footfall(self, request: web.Request) -> web.Response:
        place, by = _parse_place(request), request.query.get("by", "hour")
        since_s, until_s, time_zone = self._parse_local_range(request, by)
        compare = request.query.get("compare", "previous")
        site_places = list(self._context.snapshot_provider().readings)
        get_footfall = self._create_history_query().get_footfall
        return await _run_json_query(get_footfall, place, since_s, until_s, by, time_zone, compare, site_places)

    async def _get_events(self, request: web.Request) -> web.Response:
        query = self._create_history_query()
        events = await asyncio.to_thread(query.get_events, *parse_range_parameters(request), _parse_limit(request))
        return web.json_response({"events": events, "history_error": query.error_message})

    async def _get_alarm_log(self, request: web.Request) -> web.Response:
        query = self._create_history_query()
        alarms = await asyncio.to_thread(query.get_alarm_log, *parse_range_parameters(request), _parse_limit(request))
        return web.json_response({"alarms": alarms, "history_error": query.error_message})

    async def _get_audit_trail(self, request: web.Request) -> web.Response:
        """Return the audit events and the acknowledgements, newest first."""
        query, limit = self._create_history_query(), _parse_limit(request)
        get_events = partial(query.get_events, *parse_range_parameters(request), limit)
        events = await asyncio.to_thread(lambda: get_events(kinds=["audit"]) + get_events(states=["acknowledged"]))
        events.sort(key=lambda event: event["time"], reverse=True)
        return web.json_response({"events": events[:limit], "history_error": query.error_message})

    async def _export_history(self, request: web.Request) -> web.StreamResponse:
        """Stream the history's counts, periods or events as CSV, which a worker thread reads from the database."""
        history = self._context.site.outputs.history
        if not history:
            raise HttpError("this site has no history", "add outputs.history to the site file", status=404)
        write_csv = self._parse_export(request)
        if self._export_lock.locked():
            raise HttpError(
                "another export is in progress", "try again when it has finished", status=429, retry_after_s=5
            )
        response = web.StreamResponse(headers={"Content-Type": "text/csv; charset=utf-8"})
        loop = asyncio.get_running_loop()

        async def send_text(text: str) -> None:
            # The headers are sent with the first text, so that an unreadable history still gets an error response.
            if not response.prepared:
                await response.prepare(request)
                text = "\ufeff" + text  # The byte order mark makes Excel read the file as UTF-8.
            self._context.connection_limiter.reset_timeout(request.protocol)
            await response.write(text.encode())

        def write_from_thread(text: str) -> None:
            asyncio.run_coroutine_threadsafe(send_text(text), loop).result(_EXPORT_WRITE_TIMEOUT_S)

        target = cast(TextIO, SimpleNamespace(write=write_from_thread))
        database_path = self._context.base_directory / history.path
        async with self._export_lock:
            try:
                await asyncio.to_thread(write_csv, database_path, target)
            except Exception:
                # Aborting the connection prevents the client from mistaking a partial file for a complete one.
                if response.prepared and request.transport:
                    request.transport.abort()
                raise
        return response

    def _create_history_query(self) -> HistoryQuery:
        context = self._context
        return HistoryQuery(context.recent_buffer, context.base_directory, context.site.outputs.history)

    def _parse_export(self, request: web.Request) -> Callable[[Path, TextIO], None]:
        """Return the function that writes the requested CSV from a database path to a text stream."""
        by, places = request.query.get("by"), request.query.getall("place", [])
        has_events = parse_boolean_parameter(request, "events")
        if by is not None and has_events:
            raise HttpError("events cannot be exported by period", "omit by or events")
        if by is None:
            since_s, until_s = parse_range_parameters(request, _DEFAULT_EXPORT_RANGE_S)
            time_zone = parse_time_zone_parameter(request, timezone.utc)
            export = partial(export_csv, events=has_events)
        else:
            since_s, until_s, time_zone = self._parse_local_range(request, by)
            export = partial(export_periods_csv, by=by)
        since, until = (datetime.fromtimestamp(unix_s, timezone.utc) for unix_s in (since_s, until_s))
        return partial(export, since=since, until=until, places=places, time_zone=time_zone)

    def _parse_local_range(self, request: web.Request, by: str) -> tuple[float, float, tzinfo]:
        """Return the start and end in Unix seconds, and the time zone, which is the site's by default.

        The default range is extended back to the start of a period of the unit `by`, so that its first row is complete.
        """
        time_zone = parse_time_zone_parameter(request, self._context.site.get_time_zone())
        since_s, until_s = parse_range_parameters(request, _DEFAULT_PERIODS_RANGE_S, time_zone)
        if "since" not in request.query and "seconds" not in request.query:
            since_s = float(compute_period_bounds(since_s, until_s, by, time_zone)[0])
        return since_s, until_s, time_zone


async def _run_json_query(query: Callable[..., Any], *arguments: Any) -> web.Response:
    """Call `query` and encode its result in a worker thread, because the result may have 50,000 rows."""
    return await asyncio.to_thread(lambda: web.json_response(query(*arguments)))


def _parse_place(request: web.Request) -> str:
    if place := request.query.get("place"):
        return place
    raise HttpError("the parameter place is required", "add ?place=NAME")


def _parse_limit(request: web.Request) -> int:
    return parse_integer_parameter(request, "limit", _MAX_EVENT_LIMIT) or _DEFAULT_EVENT_LIMIT

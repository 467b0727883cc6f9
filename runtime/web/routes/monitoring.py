"""The read-only routes for the site's state, preview frames and records."""

import asyncio

from aiohttp import web

from runtime.web import serializers
from runtime.web.auth import has_view_token
from runtime.web.errors import HttpError
from runtime.web.preview import PreviewCache
from runtime.web.query_parameters import parse_boolean_parameter, parse_integer_parameter
from runtime.web.routes.context import RouteContext

MAX_RECORD_STREAMS = 16
_STREAM_POLL_INTERVAL_S = 0.1
_MAX_DISPLAY_WIDTH_PX = 100_000


class MonitoringRoutes:
    """Handles the GET requests that the live page and other clients use to monitor the site."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._view_token = context.config.resolve_view_token()
        self._preview_cache = PreviewCache(context.config.pictures)
        self._stream_semaphore = asyncio.Semaphore(MAX_RECORD_STREAMS)

    def register_routes(self, app: web.Application) -> None:
        handlers = {
            "/api/state": self._get_state,
            "/api/picture": self._get_preview,
            "/api/records": self._stream_records,
        }
        app.add_routes([web.get(path, handler, allow_head=False) for path, handler in handlers.items()])

    async def _get_state(self, request: web.Request) -> web.Response:
        state = serializers.serialize_state(
            self._context.snapshot_provider(),
            self._context.recent_buffer,
            has_edit_right=not has_view_token(request, self._view_token),
            has_site_file=self._context.controller.editable,
        )
        state["problems"] += [f"{name}: {message}" for name, message in self._context.storage_errors.copy().items()]
        return web.json_response(state)

    async def _get_preview(self, request: web.Request) -> web.Response:
        """Return a camera's preview frame, or status 204 if it has none or its frame count still equals `after`.

        A client that draws on the frame gives `rotate`, and also gets status 204 once the camera's rotation differs.
        """
        camera = request.query.get("camera", "")
        snapshot = self._context.snapshot_provider()
        snapshot.site.require_camera(camera)
        display_width_px = parse_integer_parameter(request, "width", _MAX_DISPLAY_WIDTH_PX)
        frame_count = snapshot.cameras[camera].frame_count
        preview = snapshot.cameras[camera].preview_frame
        if parse_boolean_parameter(request, "clear") and not (preview and preview.result):
            preview = self._context.recent_buffer.last_counted_previews.get(camera)
        rotation_text = str(snapshot.site.cameras[camera].rotate)
        is_rotated = request.query.get("rotate", rotation_text) != rotation_text
        if not preview or is_rotated or request.query.get("after") == str(frame_count):
            return web.Response(status=204)
        fields = await self._preview_cache.get_fields(preview, display_width_px)
        return web.json_response(fields | {"frames": frame_count})

    async def _stream_records(self, request: web.Request) -> web.StreamResponse:
        """Stream new records as JSON lines. A client that falls behind is disconnected, so a stream has no gaps."""
        if self._stream_semaphore.locked():
            raise HttpError(
                f"the limit of {MAX_RECORD_STREAMS} open record streams has been reached",
                "close one",
                status=429,
                retry_after_s=5,
            )
        recent_buffer = self._context.recent_buffer
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        async with self._stream_semaphore:
            last_sent_number = recent_buffer.last_sequence_number
            await response.prepare(request)
            while request.transport:
                self._context.connection_limiter.reset_timeout(request.protocol)
                unsent = {
                    number: record for number, record in recent_buffer.records.copy() if number > last_sent_number
                }
                if unsent:
                    if min(unsent) != last_sent_number + 1:
                        break
                    last_sent_number = max(unsent)
                    await response.write("".join(record.json_line for record in unsent.values()).encode())
                await asyncio.sleep(_STREAM_POLL_INTERVAL_S)
        return response

"""The routes for an operator's actions that change no setting."""

import asyncio

from aiohttp import web
from pydantic import BaseModel, StrictInt

from runtime.outputs.notify import send_test_message
from runtime.web.auth import get_request_origin
from runtime.web.errors import HttpError
from runtime.web.rate_limiter import RateLimiter
from runtime.web.request_body import read_json_body
from runtime.web.routes.context import RouteContext

MAX_TEST_MESSAGES_PER_MINUTE = 10
_MAX_ACTIONS_PER_MINUTE = 120


class _AcceptViewRequest(BaseModel):
    camera: str


class _AcknowledgeRequest(BaseModel):
    alarm: str


class _SetOccupancyRequest(BaseModel):
    place: str
    count: StrictInt


class _TestMessageRequest(BaseModel):
    target: str


class ActionRoutes:
    """Handles /api/accept-view, /api/acknowledge, /api/occupancy and /api/test-message."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._action_rate_limiter = RateLimiter(_MAX_ACTIONS_PER_MINUTE, "actions")
        self._message_rate_limiter = RateLimiter(MAX_TEST_MESSAGES_PER_MINUTE, "test messages")
        self._message_lock = asyncio.Lock()

    def register_routes(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.post("/api/accept-view", self._accept_view),
                web.post("/api/acknowledge", self._acknowledge_alarm),
                web.post("/api/occupancy", self._set_occupancy_count),
                web.post("/api/test-message", self._send_test_message),
            ]
        )

    async def _accept_view(self, request: web.Request) -> web.Response:
        self._action_rate_limiter.admit_request()
        body = await read_json_body(request, _AcceptViewRequest)
        await asyncio.to_thread(self._context.controller.accept_view, body.camera, get_request_origin(request))
        return web.json_response({})

    async def _acknowledge_alarm(self, request: web.Request) -> web.Response:
        self._action_rate_limiter.admit_request()
        body = await read_json_body(request, _AcknowledgeRequest)
        await asyncio.to_thread(self._context.controller.acknowledge_alarm, body.alarm, get_request_origin(request))
        return web.json_response({})

    async def _set_occupancy_count(self, request: web.Request) -> web.Response:
        self._action_rate_limiter.admit_request()
        body = await read_json_body(request, _SetOccupancyRequest)
        origin = get_request_origin(request)
        await asyncio.to_thread(self._context.controller.set_occupancy_count, body.place, body.count, origin)
        return web.json_response({})

    async def _send_test_message(self, request: web.Request) -> web.Response:
        """Respond once the target's service has accepted or rejected the message."""
        body = await read_json_body(request, _TestMessageRequest)
        # Only one is sent at a time, so that unresponsive services cannot occupy all of the server's threads.
        if self._message_lock.locked():
            raise HttpError(
                "another test message is being sent", "try again when it has finished", status=429, retry_after_s=5
            )
        self._message_rate_limiter.admit_request()
        async with self._message_lock:
            send_task = asyncio.to_thread(send_test_message, self._context.controller.outputs, body.target)
            await self._context.connection_limiter.await_with_keepalive(request, send_task)
        return web.json_response({})

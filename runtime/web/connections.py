"""Limits on the number and duration of connections.

They prevent clients from exhausting the file descriptors that cameras and outputs need.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

MAX_CONNECTIONS = 100
LISTEN_BACKLOG = 32
REQUEST_TIMEOUT_S = 15.0
"""The time allowed from accepting a connection, or from one response, to the end of the next response."""

_ResultT = TypeVar("_ResultT")


class ConnectionLimiter:
    """Closes connections that time out, and evicts the least recently served one at `MAX_CONNECTIONS`."""

    def __init__(self) -> None:
        # The dictionary is ordered from the least to the most recently reset timer.
        self._timers: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def register_connection(self, connection: web.RequestHandler) -> web.RequestHandler:
        """Start the timeout of a new `connection` and return it, evicting others if the limit has been reached."""
        if len(self._timers) >= MAX_CONNECTIONS:
            # The newest connections may not have a transport yet, so they are not considered closed.
            established_connections = list(self._timers)[: -2 * LISTEN_BACKLOG]
            closed_connections = [other for other in established_connections if not other.transport]
            for evicted_connection in closed_connections or [next(iter(self._timers))]:
                self._close_connection(evicted_connection)
        self.reset_timeout(connection)
        return connection

    def reset_timeout(self, connection: web.RequestHandler) -> None:
        """Restart the timeout of `connection`. A streaming handler must call this as it makes progress."""
        if timer := self._timers.pop(connection, None):
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._timers[connection] = loop.call_later(REQUEST_TIMEOUT_S, self._close_connection, connection)

    async def await_with_keepalive(self, request: web.Request, awaitable: Awaitable[_ResultT]) -> _ResultT:
        """Return the result of `awaitable`, without counting its duration against the timeout of `request`."""
        task = asyncio.ensure_future(awaitable)
        while not task.done():
            if request.transport:
                self.reset_timeout(request.protocol)
            await asyncio.wait([task], timeout=REQUEST_TIMEOUT_S / 3)
        return task.result()

    def create_middleware(self) -> Middleware:
        """Return a middleware that resets a connection's timeout after each successful response."""

        @web.middleware
        async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                response = await handler(request)
            except Exception:
                if request.transport:
                    raise
                return web.Response(status=408)  # The connection was closed while the handler awaited the body.
            if request.protocol in self._timers and response.status < 400:
                self.reset_timeout(request.protocol)
            return response

        return handle_request

    def _close_connection(self, connection: web.RequestHandler) -> None:
        self._timers.pop(connection).cancel()
        if connection.transport:
            connection.transport.abort()

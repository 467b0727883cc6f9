"""An HTTP server that runs in its own thread."""

import asyncio
import logging
import os
import socket
import threading
from dataclasses import asdict
from pathlib import Path

from aiohttp import web

from runtime.common.errors import UserError
from runtime.config.outputs import ListenerConfig, WebConfig
from runtime.state.health import HealthReport
from runtime.state.snapshot import SnapshotProvider
from runtime.web import metrics
from runtime.web.alarm_images import AlarmImageRecorder
from runtime.web.auth import add_security_headers, create_auth_middleware
from runtime.web.connections import LISTEN_BACKLOG, ConnectionLimiter
from runtime.web.controller import SiteController
from runtime.web.recent_buffer import RecentBuffer
from runtime.web.routes.actions import ActionRoutes
from runtime.web.routes.annotation import AnnotationRoutes
from runtime.web.routes.context import RouteContext
from runtime.web.routes.count import CountRoutes
from runtime.web.routes.history import HistoryRoutes
from runtime.web.routes.monitoring import MonitoringRoutes
from runtime.web.routes.settings import SettingsRoutes
from runtime.web.static_files import STATIC_FILES, register_static_routes

logger = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 2.0
_HANDLER_SHUTDOWN_TIMEOUT_S = 0.05
_ROUTE_CLASSES = (
    MonitoringRoutes,
    HistoryRoutes,
    SettingsRoutes,
    ActionRoutes,
    AnnotationRoutes,
    AlarmImageRecorder,
    CountRoutes,
)


def _is_server_error(record: logging.LogRecord) -> bool:
    """Return False for aiohttp's report of a malformed request, which is a client error and may quote a token."""
    error = record.exc_info[1] if record.exc_info else None
    return "http_exceptions" not in type(error).__module__


_request_logger = logging.getLogger("aiohttp.l2hcount")
_request_logger.addFilter(_is_server_error)


class HttpServer:
    """Serves /health and /metrics, and also the page and its API if `config` is a `WebConfig`.

    The constructor binds the port, and `start` begins to serve requests.
    """

    def __init__(
        self,
        config: ListenerConfig,
        snapshot_provider: SnapshotProvider,
        controller: SiteController,
        base_directory: Path,
        recent_buffer: RecentBuffer,
    ) -> None:
        self.config = config
        self._snapshot_provider = snapshot_provider
        self._metrics_collector = metrics.SiteMetricsCollector(snapshot_provider, controller.get_camera_models)
        self._connection_limiter = ConnectionLimiter()
        self._storage_errors: dict[str, str] = {}
        self._app = self._create_app()
        if isinstance(config, WebConfig):
            register_static_routes(self._app)
            context = RouteContext(
                config,
                snapshot_provider,
                controller,
                base_directory,
                recent_buffer,
                self._connection_limiter,
                self._storage_errors,
            )
            for routes_class in _ROUTE_CLASSES:
                routes_class(context).register_routes(self._app)
        self._socket = _create_listening_socket(config)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}/"
        self._loop = asyncio.new_event_loop()
        self._close_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_event_loop, name=self.url, daemon=True)

    def start(self) -> None:
        self._thread.start()
        logger.info("live page: %s" if isinstance(self.config, WebConfig) else "metrics: %smetrics", self.url)

    def close(self) -> None:
        """Stop the server, and return once its port is free."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._close_requested.set)
            self._thread.join(_CLOSE_TIMEOUT_S)
        else:
            self._socket.close()
            self._loop.close()

    def _create_app(self) -> web.Application:
        view_token = self.config.resolve_view_token() if isinstance(self.config, WebConfig) else None
        auth_middleware = create_auth_middleware(self.config.resolve_token(), view_token, STATIC_FILES)
        app = web.Application(middlewares=[self._connection_limiter.create_middleware(), auth_middleware])
        app.on_response_prepare.append(add_security_headers)
        app.add_routes([web.get("/health", self._get_health), web.get("/metrics", self._get_metrics)])
        return app

    def _run_event_loop(self) -> None:
        self._loop.run_until_complete(self._serve_requests())
        self._loop.close()

    async def _serve_requests(self) -> None:
        runner = web.AppRunner(
            self._app,
            access_log=None,
            logger=_request_logger,
            shutdown_timeout=_HANDLER_SHUTDOWN_TIMEOUT_S,
            auto_decompress=False,
        )
        await runner.setup()
        protocol_factory = runner.server
        assert protocol_factory
        listener = await self._loop.create_server(
            lambda: self._connection_limiter.register_connection(protocol_factory()),
            sock=self._socket,
            backlog=LISTEN_BACKLOG,
        )
        await self._close_requested.wait()
        listener.close()
        await runner.cleanup()

    async def _get_health(self, request: web.Request) -> web.Response:
        report = HealthReport.from_snapshot(self._snapshot_provider(), self._storage_errors)
        return web.json_response(asdict(report), status=200 if report.status == "ok" else 503)

    async def _get_metrics(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(self._metrics_collector.render_text)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


def _create_listening_socket(config: ListenerConfig) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        return socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise UserError(
            f"cannot listen on {config.host} port {config.port} ({reason})", "choose another port or address"
        ) from None

"""Starts and stops HTTP servers to match the site's settings."""

from pathlib import Path
from typing import TYPE_CHECKING

from runtime.config.outputs import ListenerConfig, OutputsConfig
from runtime.state.records import Record
from runtime.state.snapshot import SnapshotProvider
from runtime.web.controller import SiteController
from runtime.web.recent_buffer import RecentBuffer

if TYPE_CHECKING:
    from runtime.web.server import HttpServer


class HttpServerManager:
    """Owns the servers for `outputs.web` and `outputs.metrics`, and the buffer of recent records that they read."""

    def __init__(self, snapshot_provider: SnapshotProvider, controller: SiteController, base_directory: Path) -> None:
        self.servers: list[HttpServer] = []
        self._snapshot_provider = snapshot_provider
        self._controller = controller
        self._base_directory = base_directory
        self._recent_buffer = RecentBuffer(snapshot_provider)
        self._is_started = False
        self._serves_page = False

    def add_record(self, record: Record) -> None:
        """Buffer `record` if the live page is being served. Call this from the site's thread."""
        if self._serves_page:
            self._recent_buffer.add_record(record)

    def apply_settings(self, outputs: OutputsConfig) -> None:
        """Replace the servers whose settings differ from `outputs`. If one cannot listen, restore the previous ones."""
        previous_configs = [server.config for server in self.servers]
        requested_configs = [config for config in (outputs.web, outputs.metrics) if config]
        for config in requested_configs:
            config.resolve_token()  # An invalid token must raise before any server is closed.
        try:
            self._reconcile_servers(requested_configs)
        except Exception:
            self._reconcile_servers(previous_configs)
            raise
        self._serves_page = outputs.web is not None

    def start(self) -> None:
        self._is_started = True
        for server in self.servers:
            server.start()

    def close(self) -> None:
        self._reconcile_servers([])

    def _reconcile_servers(self, configs: list[ListenerConfig]) -> None:
        for server in [server for server in self.servers if server.config not in configs]:
            server.close()
            self.servers.remove(server)
        for config in configs:
            if all(server.config != config for server in self.servers):
                self._add_server(config)

    def _add_server(self, config: ListenerConfig) -> None:
        from runtime.web.server import HttpServer  # A site without a server does not need aiohttp.

        server = HttpServer(
            config, self._snapshot_provider, self._controller, self._base_directory, self._recent_buffer
        )
        self.servers.append(server)
        if self._is_started:
            server.start()

"""The dependencies that the API's routes share."""

from dataclasses import dataclass
from pathlib import Path

from runtime.config.outputs import WebConfig
from runtime.config.site import SiteConfig
from runtime.state.snapshot import SnapshotProvider
from runtime.web.connections import ConnectionLimiter
from runtime.web.controller import SiteController
from runtime.web.recent_buffer import RecentBuffer


@dataclass(frozen=True)
class RouteContext:
    """The server's settings and its access to the running site. Relative paths start in `base_directory`."""

    config: WebConfig
    snapshot_provider: SnapshotProvider
    controller: SiteController
    base_directory: Path
    recent_buffer: RecentBuffer
    connection_limiter: ConnectionLimiter
    storage_errors: dict[str, str]
    """The current error of each file that the server itself writes, by name."""

    @property
    def site(self) -> SiteConfig:
        """The settings that the site is running with now."""
        return self.snapshot_provider().site

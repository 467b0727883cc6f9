"""Serves the page before a site file exists, and creates the file when the first camera is added."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from runtime.common.errors import UserError
from runtime.common.types import ModelIdentity
from runtime.common.yaml_loader import parse_yaml
from runtime.config.editing import SiteChanges
from runtime.config.loading import validate_site
from runtime.config.outputs import DEFAULT_WEB_PORT, WebConfig
from runtime.config.saving import save_changes
from runtime.config.secrets_file import read_site_secrets
from runtime.config.site import SiteConfig
from runtime.state.snapshot import SiteSnapshot, SnapshotProvider
from runtime.web.recent_buffer import RecentBuffer
from runtime.web.server import HttpServer

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5
_RESPONSE_GRACE_PERIOD_S = 0.5
_SITE_FILE_TEMPLATE = """\
# Change this file on the live page or by hand. Either takes effect at once, and comments are kept.
version: 1
cameras:
outputs:
  history:
    path: history.db
  web:
    port: 8080
"""


class _EmptySiteController(SnapshotProvider):
    """The snapshot provider and controller of a site without cameras. Its first edit creates the file at `path`."""

    is_expired = False
    editable = True
    outputs = ()

    def __init__(self, path: Path, port: int) -> None:
        super().__init__(SiteSnapshot(SiteConfig.model_construct(cameras={}), {}, {}, {}))
        self._path = path
        self._port = port
        self.lock = threading.Lock()

    def get_camera_models(self) -> dict[str, ModelIdentity]:
        return {}

    def apply_overrides(self, site: SiteConfig) -> SiteConfig:
        return site

    def edit(self, compute_changes: Callable[[SiteConfig], SiteChanges], origin: str) -> None:
        """Create the site file, or change it if another client has just created it.

        `origin` is not recorded, because the audit trail begins when the site first runs.
        """
        with self.lock:
            if self._path.exists():
                content = self._path.read_bytes()
                site = validate_site(parse_yaml(content, self._path), self._path, read_site_secrets(self._path))
                changes = compute_changes(site)
            else:
                content = _SITE_FILE_TEMPLATE.encode()
                changes = {
                    **compute_changes(self.snapshot.site),
                    ("outputs", "web", "port"): self._port,
                    ("outputs", "history", "path"): f"{self._path.stem}.db",
                }
            save_changes(self._path, content, changes, apply_site=lambda site: None)

    def accept_view(self, camera: str, origin: str) -> None:
        _reject_action(f"camera {camera!r} does not exist")

    def acknowledge_alarm(self, name: str, origin: str) -> None:
        _reject_action(f"alarm {name!r} does not exist")

    def set_occupancy_count(self, place: str, count: int, origin: str) -> None:
        _reject_action(f"occupancy {place!r} does not exist")

    def record_action(self, state: str, description: str, origin: str) -> None:
        _reject_action("there is no audit trail")


def _reject_action(cause: str) -> NoReturn:
    raise UserError(f"{cause}, because the site has no cameras yet", "add a camera first")


def wait_for_site_file(path: Path, port: int | None) -> None:
    """Serve the page on the loopback `port` until `path` exists. Nothing is written before a camera is added."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(
            f"site file {path} does not exist, and {path.parent} is not a writable directory",
            "check the path and its permissions",
        )
    config = WebConfig(port=DEFAULT_WEB_PORT if port is None else port)
    empty_site = _EmptySiteController(path, config.port)
    server = HttpServer(config, empty_site, empty_site, path.parent, RecentBuffer(empty_site))
    try:
        server.start()
        logger.info("%s does not exist. To create it, add a camera on the page; to exit, press Ctrl+C", path)
        while not path.exists():
            time.sleep(_POLL_INTERVAL_S)
        time.sleep(_RESPONSE_GRACE_PERIOD_S)  # The server must still respond to the request that created the file.
    finally:
        with empty_site.lock:  # The caller must not read the file during an edit.
            server.close()

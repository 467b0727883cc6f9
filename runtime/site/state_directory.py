"""The location and lock of a site's persistent state, and the request file with which a process accepts a view."""

import fcntl
import hashlib
import os
import time
from pathlib import Path

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.site import SiteConfig

ALARMS_FILE_NAME = "alarms.json"
VIEWS_FILE_NAME = "views.json"
SETTINGS_FILE_NAME = "audited-settings.json"
LOCK_FILE_NAME = "running.lock"
ACCEPT_VIEW_FILE_NAME = "accept-view"

_REQUEST_TIMEOUT_S = 10
_REQUEST_POLL_INTERVAL_S = 0.1


class StateLock:
    """An exclusive lock on the file `path`, which the kernel releases when the process ends for any reason.

    In a directory that is not writable, an existing file is still locked. If there is none, `error` is set.

    Raises:
        UserError: Another process holds the lock. The message names the site file `site_path`.
    """

    def __init__(self, path: Path, site_path: Path) -> None:
        self.error: OSError | None = None
        self._descriptor: int | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # NFS locks only a file that is open for writing.
            is_read_only = path.exists() and not os.access(path, os.W_OK)
            self._descriptor = os.open(path, os.O_RDONLY if is_read_only else os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UserError(
                f"{site_path} is running already, or another site with the same state_dir is",
                "stop that process first; a saved change takes effect without a restart",
            ) from None
        except OSError as error:
            self.error = error

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    __del__ = close


def get_state_directory(site: SiteConfig, site_path: Path) -> Path:
    """Return the site's `state_dir`, or its own subdirectory of `$L2HCOUNT_STATE` or of the XDG state directory.

    The result is the same for every path that resolves to `site_path`.
    """
    if site.state_dir:
        return (site_path.parent / site.state_dir).resolve()
    default_root = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "l2hcount")
    root = Path(os.environ.get("L2HCOUNT_STATE") or default_root).expanduser().absolute()
    return root / "sites" / compute_path_key(site_path.resolve())


def get_state_path(site: SiteConfig, site_path: Path, name: str) -> Path:
    """Return the path of the file `name` in the site's state directory."""
    return get_state_directory(site, site_path) / name


def compute_path_key(site_path: Path) -> str:
    """Return a short digest of `site_path` for use in a file name."""
    return hashlib.sha256(bytes(site_path)).hexdigest()[:16]


def request_accept_view(site: SiteConfig, site_path: Path, camera: str) -> None:
    """Ask the process that runs the site to accept the current view of `camera`, and wait until it has read that."""
    site.require_camera(camera)
    request_path = get_state_path(site, site_path, ACCEPT_VIEW_FILE_NAME)
    write_atomically(request_path, camera.encode())
    deadline_s = time.monotonic() + _REQUEST_TIMEOUT_S
    while request_path.exists():
        if time.monotonic() > deadline_s:
            request_path.unlink(missing_ok=True)
            raise UserError(
                f"{site_path} is not running: no process read the request within {_REQUEST_TIMEOUT_S} s",
                "start the site, and run this command as the same user",
            )
        time.sleep(_REQUEST_POLL_INTERVAL_S)

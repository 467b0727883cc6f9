"""The state that a site persists across restarts, and the lock that excludes a second process from it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from runtime.common.cli import format_error
from runtime.config.site import SiteConfig
from runtime.outputs.background_writer import BackgroundWriter
from runtime.outputs.base import Output
from runtime.site.alarm_state_file import AlarmStateFile
from runtime.site.reference_view_file import ReferenceViewFile
from runtime.site.state_directory import (
    ACCEPT_VIEW_FILE_NAME,
    ALARMS_FILE_NAME,
    LOCK_FILE_NAME,
    VIEWS_FILE_NAME,
    StateLock,
    get_state_directory,
    get_state_path,
)
from runtime.site.state_migration import migrate_state
from runtime.state.snapshot import PersistedState, SiteSnapshot

logger = logging.getLogger(__name__)


class StateStore:
    """Locks, restores and saves a site's alarm state and reference views.

    A state directory that is not writable does not stop the site: `writers` report the error and retry.

    Args:
        site: The settings that determine the state directory.
        site_path: The site file. If it is None, nothing is locked or persisted.
        has_live_cameras: Whether any source is live. A site of only recordings persists nothing, so that every run
            produces the same alarms.
    """

    def __init__(self, site: SiteConfig, site_path: Path | None, has_live_cameras: bool) -> None:
        self._site = site
        self._site_path = site_path
        self._lock = _lock_state(site, site_path) if site_path else None
        self.alarm_file: AlarmStateFile | None = None
        self._view_file: ReferenceViewFile | None = None
        self.writers: list[BackgroundWriter] = []
        if site_path and has_live_cameras:
            with ExitStack() as on_error:
                on_error.callback(self.close)
                self.alarm_file = AlarmStateFile(get_state_path(site, site_path, ALARMS_FILE_NAME), site_path)
                self._view_file = ReferenceViewFile(get_state_path(site, site_path, VIEWS_FILE_NAME))
                self.writers = [self.alarm_file, self._view_file]
                on_error.pop_all()
        self.restored_state = self.alarm_file.persisted_state if self.alarm_file else PersistedState()
        self.restored_settings = self.alarm_file.audited_settings if self.alarm_file else None
        self.reference_views = self._view_file.saved_views if self._view_file else {}

    @property
    def persists_events(self) -> bool:
        """Whether undelivered events are saved for the next start."""
        return self.alarm_file is not None and not self.alarm_file.error_message

    def set_providers(
        self,
        get_snapshot: Callable[[], SiteSnapshot],
        get_outputs: Callable[[], Iterable[Output]],
        get_views: Callable[[], Mapping[str, str]],
    ) -> None:
        """Give the writers the callables from which they read the state, undelivered events and views to save."""
        if self.alarm_file and self._view_file:
            self.alarm_file.attach_sources(get_snapshot, get_outputs)
            self._view_file.attach_source(get_views)

    def pop_accept_view_request(self) -> str | None:
        """Consume the request that `request_accept_view` wrote and return its camera name, or None if there is none."""
        if self._site_path:
            request_path = get_state_path(self._site, self._site_path, ACCEPT_VIEW_FILE_NAME)
            with suppress(OSError):
                camera = request_path.read_bytes().decode(errors="replace")
                request_path.unlink()
                return camera
        return None

    @contextmanager
    def relocate_state(self, site: SiteConfig) -> Iterator[None]:
        """Lock the state directory of `site`, and switch to it if the `with` block raises no exception."""
        site_path = self._site_path
        if not site_path or get_state_directory(self._site, site_path) == get_state_directory(site, site_path):
            yield
            return
        with ExitStack() as on_error:
            new_lock = on_error.enter_context(
                closing(StateLock(get_state_path(site, site_path, LOCK_FILE_NAME), site_path))
            )
            if new_lock.error:
                raise new_lock.error
            yield
            on_error.pop_all()
        self.close()
        self._lock = new_lock
        self._site = site
        if self.alarm_file and self._view_file:
            self.alarm_file.path = get_state_path(site, site_path, ALARMS_FILE_NAME)
            self._view_file.path = get_state_path(site, site_path, VIEWS_FILE_NAME)

    def close(self) -> None:
        if self._lock:
            self._lock.close()


def _lock_state(site: SiteConfig, site_path: Path) -> StateLock:
    """Migrate any earlier state of the site, and lock its state directory."""
    try:
        migrate_state(site, site_path)
    except OSError as error:
        logger.warning("the earlier state of %s cannot be restored: %s", site_path, format_error(error))
    return StateLock(get_state_path(site, site_path, LOCK_FILE_NAME), site_path)

"""Reloading and editing of a running site's file."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.common.yaml_loader import parse_yaml
from runtime.config.editing import SiteChanges
from runtime.config.loading import validate_site
from runtime.config.saving import save_changes
from runtime.config.secrets_file import get_secrets_path, read_site_secrets
from runtime.config.site import SiteConfig

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_POLLS = 20


class SiteFile:
    """Keeps a running site consistent with its file.

    Args:
        path: The site file.
        apply_site: Switches the running site to new settings, or raises an exception and changes nothing.
        report_error: Called with the reason why the file was rejected, or with None when it is accepted.
    """

    def __init__(
        self, path: Path, apply_site: Callable[[SiteConfig], None], report_error: Callable[[str | None], None]
    ) -> None:
        self._path = path
        self._apply_site = apply_site
        self._report_error = report_error
        self._lock = threading.Lock()
        self._secrets_path = get_secrets_path(path)
        self._polled_contents = self._attempted_contents = self._read_contents()
        self._polls_until_retry: int | None = None

    def poll_changes(self) -> None:
        """Apply the file if it or its secrets have changed and two consecutive polls agree, to exclude partial writes.

        A rejected file is retried periodically, because a missing dependency such as a model may have been added.
        """
        with self._lock:
            contents = self._read_contents()
            is_stable = contents == self._polled_contents
            self._polled_contents = contents
            if self._polls_until_retry:
                self._polls_until_retry -= 1
            if not is_stable or (contents == self._attempted_contents and self._polls_until_retry != 0):
                return
            self._apply_contents(contents)

    def edit_site(self, get_changes: Callable[[SiteConfig], SiteChanges]) -> None:
        """Save and apply the changes that `get_changes` returns for the saved site, restoring the file on failure."""
        with self._lock:
            contents = self._read_contents()
            if contents != self._attempted_contents:  # The audit trail must not attribute these changes to the edit.
                self._apply_contents(contents)
            old_content = contents[0]
            changes = get_changes(self._parse_site(old_content))
            assert old_content is not None
            new_content = save_changes(self._path, old_content, changes, self._apply_site)
            self._polled_contents = self._attempted_contents = (new_content, _read_file(self._secrets_path))
            self._report_success()

    def _apply_contents(self, contents: tuple[bytes | None, bytes | None]) -> None:
        self._attempted_contents = contents
        try:
            self._apply_site(self._parse_site(contents[0]))
        except Exception as error:
            self._polls_until_retry = _RETRY_INTERVAL_POLLS
            self._report_error(format_error(error) or type(error).__name__)
        else:
            self._report_success()

    def _report_success(self) -> None:
        self._polls_until_retry = None
        self._report_error(None)
        logger.info("%s has taken effect", self._path)

    def _read_contents(self) -> tuple[bytes | None, bytes | None]:
        """Return the contents of the site file and of its secrets file."""
        return _read_file(self._path), _read_file(self._secrets_path)

    def _parse_site(self, content: bytes | None) -> SiteConfig:
        if content is None:
            raise UserError(f"{self._path} cannot be read", "restore the file, and check its permissions")
        return validate_site(parse_yaml(content, self._path), self._path, read_site_secrets(self._path))


def _read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None

"""Saves changes to a site file, and the passwords in them to its secrets file."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from secrets import token_hex
from typing import Any

from runtime.common.cli import format_error
from runtime.common.errors import SettingsError
from runtime.common.files import write_atomically
from runtime.config.editing import NOT_SAVED_ORIGIN, SiteChanges, apply_changes
from runtime.config.secrets_file import get_secrets_path, read_site_secrets, update_secrets
from runtime.config.site import SiteConfig

logger = logging.getLogger(__name__)

_VARIABLE_PREFIX = "PAGE_SECRET_"
_VARIABLE_PATTERN = re.compile(f"{_VARIABLE_PREFIX}[0-9A-F]+")


class TextWithSecrets(str):
    """A value that refers to new `${NAME}` variables, whose values are in `secrets`."""

    secrets: Mapping[str, str]

    def __new__(cls, text: str, secrets: Mapping[str, str]) -> "TextWithSecrets":
        instance = super().__new__(cls, text)
        instance.secrets = secrets
        return instance


def generate_variable_name() -> str:
    """Return a new name for a secret, which `save_changes` deletes once a change leaves it unused."""
    return _VARIABLE_PREFIX + token_hex(4).upper()


def save_changes(
    path: Path, old_content: bytes, changes: SiteChanges, apply_site: Callable[[SiteConfig], None]
) -> bytes:
    """Write `old_content` with `changes` to `path`, call `apply_site` with the result, and return the new content.

    If any step fails, the site file and the secrets are restored.
    """
    secrets_path = get_secrets_path(path)
    new_secrets = _collect_secrets(changes)
    new_content, site = apply_changes(old_content, changes, read_site_secrets(path) | new_secrets)
    with ExitStack() as rollback:
        try:
            if new_secrets:
                update_secrets(secrets_path, new_secrets)
                rollback.callback(update_secrets, secrets_path, dict.fromkeys(new_secrets))
            write_atomically(path, new_content)
        except OSError as error:
            remedy = f"check that {path.parent} has free space and that this user may write in it"
            raise SettingsError(format_error(error), remedy, origin=NOT_SAVED_ORIGIN) from None
        rollback.callback(write_atomically, path, old_content)
        apply_site(site)
        rollback.pop_all()
    if unused_names := _find_variable_names(old_content) - _find_variable_names(new_content):
        try:
            update_secrets(secrets_path, dict.fromkeys(unused_names))
        except OSError as error:
            logger.warning("cannot delete the unused secrets %s: %s", ", ".join(unused_names), format_error(error))
    return new_content


def _collect_secrets(value: Any) -> dict[str, str]:
    """Return the secrets of each `TextWithSecrets` in `value`, which may be a nested mapping."""
    if isinstance(value, Mapping):
        return {name: secret for child in value.values() for name, secret in _collect_secrets(child).items()}
    return dict(value.secrets) if isinstance(value, TextWithSecrets) else {}


def _find_variable_names(content: bytes) -> set[str]:
    # Without its zero bytes, UTF-16 text has the same ASCII characters as UTF-8 text.
    return set(_VARIABLE_PATTERN.findall(content.replace(b"\0", b"").decode("ascii", errors="replace")))

"""Recovery of a site's state from the directory of a moved site file, or from the cache that release 0.1 used."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from runtime.backends.engine_cache import get_cache_directory
from runtime.common.errors import UserError
from runtime.common.files import sync_directory, write_atomically
from runtime.config.site import SiteConfig
from runtime.site.alarm_state_file import parse_saved_state
from runtime.site.state_directory import (
    ALARMS_FILE_NAME,
    LOCK_FILE_NAME,
    VIEWS_FILE_NAME,
    StateLock,
    compute_path_key,
    get_state_directory,
)
from runtime.state.renames import Fingerprints

logger = logging.getLogger(__name__)

_COPIED_DIGEST_FILE_NAME = "cached-state.sha256"


def migrate_state(site: SiteConfig, site_path: Path) -> None:
    """Fill the default state directory with the earlier state of the site at `site_path`, if there is any.

    The cached state is copied again if it has changed, because release 0.1 has then run since the last copy.

    Raises:
        UserError: Another process is using the earlier state.
        OSError: The state directory is not writable.
    """
    directory = get_state_directory(site, site_path)
    if site.state_dir or _copy_cached_state(site_path, directory):
        return
    if not any((directory / name).exists() for name in (LOCK_FILE_NAME, ALARMS_FILE_NAME)):
        _adopt_orphaned_state(site, site_path, directory)


def _copy_cached_state(site_path: Path, directory: Path) -> bool:
    """Copy the cached state into `directory`, and return whether there was any. The original serves a rollback."""
    cache_directory = get_cache_directory() / "sites"
    key = compute_path_key(site_path.resolve())
    alarms_path = cache_directory / f"{key}.json"
    if not alarms_path.exists():
        alarms_path = cache_directory / f"{compute_path_key(site_path.absolute())}.json"
    source_paths = {VIEWS_FILE_NAME: cache_directory / f"{key}.{VIEWS_FILE_NAME}", ALARMS_FILE_NAME: alarms_path}
    contents = {name: path.read_bytes() for name, path in source_paths.items() if path.exists()}
    if not contents:
        return False
    digest = hashlib.sha256(contents.get(ALARMS_FILE_NAME, b"")).hexdigest().encode()
    digest_path = directory / _COPIED_DIGEST_FILE_NAME
    if digest_path.exists() and (ALARMS_FILE_NAME not in contents or digest_path.read_bytes() == digest):
        return True
    with (
        closing(StateLock(cache_directory / f"{key}.{LOCK_FILE_NAME}", site_path)),
        closing(StateLock(directory / LOCK_FILE_NAME, site_path)),
    ):
        for name, content in contents.items():
            write_atomically(directory / name, content)
        write_atomically(digest_path, digest)  # This is written last, because it marks the copy as complete.
    logger.info("the state of %s was copied from %s to %s", site_path, cache_directory, directory)
    return True


def _adopt_orphaned_state(site: SiteConfig, site_path: Path, directory: Path) -> None:
    """Move the state of the missing site file that has most in common with `site` to `directory`."""
    if best_match := max(_iterate_orphaned_states(site, directory.parent), default=None):
        *_, old_site_path, old_directory = best_match
        with closing(StateLock(old_directory / LOCK_FILE_NAME, Path(old_site_path))):
            old_directory.rename(directory)
        sync_directory(directory.parent)
        logger.info("%s continues with the state of %s, which no longer exists", site_path, old_site_path)


def _iterate_orphaned_states(site: SiteConfig, parent_directory: Path) -> Iterator[tuple[int, float, str, Path]]:
    """Yield each state that shares a camera with `site` and whose site file is missing.

    Yields:
        The number of shared places, the time of the last save, the missing site file and the state's directory.
    """
    digests = set(Fingerprints.from_site(site).places.values())
    for path in parent_directory.glob(f"*/{ALARMS_FILE_NAME}"):
        with suppress(OSError, ValueError, UserError):
            state = parse_saved_state(path.read_bytes())
            shared_count = len(digests.intersection(state.fingerprints.places.values()))
            if shared_count and state.site_path and not Path(state.site_path).exists():
                yield shared_count, path.stat().st_mtime, state.site_path, path.parent

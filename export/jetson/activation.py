"""Activation of a release, a site file or secrets, with validation first and a rollback if the service fails."""

import hashlib
import logging
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from export.jetson import account, releases, systemd, transaction
from export.jetson.board_secrets import read_board_secrets
from export.jetson.history_files import HistorySwap, plan_history_swap
from export.jetson.layout import (
    ALLOW_CPU_PATH,
    BOARD_COMMAND_PATH,
    CACHE_DIRECTORY,
    CURRENT_LINK,
    ENABLED_UNITS_DIRECTORY,
    INSTALLER_FILE,
    PACKAGES_DIRECTORY,
    PREVIOUS_LINK,
    SECRETS_PATH,
    SERVICE_NAME,
    SERVICE_UNIT,
    SITE_DIGEST_PATH,
    SITE_PATH,
    STATE_DIRECTORY,
    UNITS_DIRECTORY,
)
from export.jetson.transaction import FileChanges
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.secrets_file import read_secrets, read_site_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SwitchOptions:
    """The settings to change together with the release. A value of None keeps the board's current setting.

    Attributes:
        site: A site file, or a directory that contains site.yaml and the files that it references.
        secrets: A secrets file.
        allow_cpu: Whether the service may run without a GPU.
        overwrite_site: Whether to replace a site file that was edited on the board.
    """

    site: Path | None = None
    secrets: Path | None = None
    allow_cpu: bool | None = None
    overwrite_site: bool = False


def switch_release(release: Path, options: SwitchOptions) -> str:
    """Check `release` with `options`, make it the running release, and return a one-line summary."""
    secrets = _read_page_secrets() | (read_secrets(options.secrets) if options.secrets else read_board_secrets())
    allow_cpu = ALLOW_CPU_PATH.exists() if options.allow_cpu is None else options.allow_cpu
    changes = _plan_changes(release, options, allow_cpu)
    existing_engines = set(CACHE_DIRECTORY.glob("*.engine"))
    flags = [flag for flag, is_set in (("--allow-cpu", allow_cpu), ("--new-site", SITE_PATH in changes)) if is_set]
    with _stage_site_files(changes) as site_path:
        releases.run_release_check(release, site_path, secrets, flags)
        history_swap = _plan_history_swap(release, site_path, secrets) if CURRENT_LINK in changes else None
    has_same_engines = existing_engines == set(CACHE_DIRECTORY.glob("*.engine"))

    label = f"release {release.name}{' (the CPU is allowed)' if allow_cpu else ''}"
    if not changes and has_same_engines and systemd.is_running() and systemd.is_service_active():
        return f"{label} is counting already; nothing was changed"
    _apply_changes(changes, history_swap)
    history_note = f"; {history_swap.describe_result()}" if history_swap else ""
    if not systemd.is_running():
        return f"{label} is installed, and starts at the next boot since systemd is not running{history_note}"
    return f"{label} is counting, with {'the new' if SITE_PATH in changes else 'the same'} site file{history_note}"


def recover_interrupted_switch() -> bool:
    """Roll back a switch that was interrupted before it was committed, and return whether there was one."""
    result = transaction.roll_back_transaction()
    if result:
        log.warning("%s", result.extend_summary("an interrupted release switch was rolled back"))
        systemd.reload_units()
    return result is not None


def read_site_files(site: Path) -> dict[Path, bytes]:
    """Return the content of the site file or site directory `site`, keyed by path relative to the site file."""
    if not site.is_dir():
        return {Path(SITE_PATH.name): site.read_bytes()}
    files = {path.relative_to(site): path.read_bytes() for path in site.rglob("*") if path.is_file()}
    return files | read_site_files(site / SITE_PATH.name)


def _plan_changes(release: Path, options: SwitchOptions, allow_cpu: bool) -> FileChanges:
    """Return the entries that differ between the board's files and those that `release` and `options` require."""
    entries = _plan_site_changes(options.site, options.overwrite_site) if options.site else {}
    if options.secrets:
        entries[SECRETS_PATH] = options.secrets.read_bytes()
    entries[ALLOW_CPU_PATH] = b"" if allow_cpu else None
    current_release = transaction.read_entry(CURRENT_LINK)
    if current_release not in (None, release):
        entries[PREVIOUS_LINK] = current_release
    entries |= {
        CURRENT_LINK: release,
        BOARD_COMMAND_PATH: CURRENT_LINK / INSTALLER_FILE,
        UNITS_DIRECTORY / SERVICE_UNIT: (release / PACKAGES_DIRECTORY / "export/jetson" / SERVICE_UNIT).read_bytes(),
        ENABLED_UNITS_DIRECTORY / SERVICE_UNIT: UNITS_DIRECTORY / SERVICE_UNIT,
    }
    return {path: entry for path, entry in entries.items() if transaction.read_entry(path) != entry}


def _plan_site_changes(site: Path, overwrite: bool) -> FileChanges:
    """Return the entries that install `site`.

    If the board's site file was edited since the last deploy, the result depends on the arguments. With `overwrite`,
    the edited file is backed up and replaced. Otherwise the edits are kept if `site` is the file that was last
    deployed, and any other file raises a `UserError`.
    """
    files = {STATE_DIRECTORY / name: content for name, content in read_site_files(site).items()}
    new_content = files[SITE_PATH]
    entries: FileChanges = {**files, SITE_DIGEST_PATH: _compute_digest(new_content)}
    deployed_digest = transaction.read_entry(SITE_DIGEST_PATH)
    current_content = _read_board_site_file() if SITE_PATH.exists() else new_content
    if current_content == new_content or _compute_digest(current_content) == deployed_digest:
        return entries
    if overwrite:
        backup_path = STATE_DIRECTORY / f"site-{_compute_digest(current_content)[:8].decode()}.yaml"
        log.info("the board's site file is backed up as %s", backup_path)
        return entries | {backup_path: current_content}
    if entries[SITE_DIGEST_PATH] != deployed_digest:
        raise UserError(
            f"{SITE_PATH} was edited on the board, possibly in the zone editor",
            "merge those edits into your file, and then replace it with --overwrite-site",
        )
    log.info("the site file is unchanged since the last deploy, so the edits made on the board are kept")
    del entries[SITE_PATH]
    return entries


def _read_board_site_file() -> bytes:
    with account.use_permissions_for(SITE_PATH):
        return SITE_PATH.read_bytes()


def _read_page_secrets() -> dict[str, str]:
    """Return the variables in the secrets file beside the board's site file, where the page stores passwords."""
    with account.use_permissions_for(SITE_PATH):
        return read_site_secrets(SITE_PATH)


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@contextmanager
def _stage_site_files(changes: FileChanges) -> Iterator[Path]:
    """Yield the path of a temporary copy of the site file, which has the site's files in `changes` beside it."""
    site_files = {
        path: entry
        for path, entry in changes.items()
        if path.is_relative_to(STATE_DIRECTORY) and isinstance(entry, bytes)
    }
    if SITE_PATH not in site_files:
        site_files[SITE_PATH] = _read_board_site_file()
    with tempfile.TemporaryDirectory() as directory:
        for path, content in site_files.items():
            write_atomically(directory / path.relative_to(STATE_DIRECTORY), content)
        shutil.chown(directory, group=SERVICE_NAME)
        Path(directory).chmod(0o750)
        yield Path(directory, SITE_PATH.name)


def _plan_history_swap(release: Path, site_path: Path, secrets: dict[str, str]) -> HistorySwap | None:
    """Return the swap of the history that a switch to `release` requires, or None if the format does not change."""
    if not CURRENT_LINK.exists():
        return None
    release_format = releases.query_history_format(release)
    with suppress(UserError, OSError):  # A broken current release must not block a switch. The file's format decides.
        if releases.query_history_format(CURRENT_LINK) == release_format:
            return None
    history_path = releases.query_history_path(site_path, secrets)
    with account.use_permissions_for(STATE_DIRECTORY):
        return plan_history_swap(history_path, release_format) if history_path else None


def _apply_changes(changes: FileChanges, history_swap: HistorySwap | None) -> None:
    """Apply `changes` and `history_swap`, and restart the service. On failure, roll back and raise a `UserError`."""
    # The switch must end in either a commit or a rollback.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    try:
        if history_swap:
            log.info("the history format changes, so the service is stopped while the history is prepared")
            systemd.stop_unit()
        transaction.begin_transaction(changes, history_swap)
        if systemd.is_running():
            log.info("starting the service")
            systemd.reload_units()
            systemd.restart_service()
        transaction.commit_transaction()
    except (UserError, OSError) as error:
        raise UserError(str(error), _roll_back_switch()) from None


def _roll_back_switch() -> str:
    """Restore the files and the service to their state before the switch, and return a one-line summary."""
    systemd.stop_unit()
    result = transaction.roll_back_transaction()
    systemd.reload_units()
    summary = _restart_restored_release()
    return result.extend_summary(summary) if result else summary


def _restart_restored_release() -> str:
    """Restart the service after a rollback, and return a one-line summary."""
    if not CURRENT_LINK.exists() or not systemd.is_running():
        return "nothing was changed"
    try:
        systemd.restart_service()
    except UserError:
        return f"release {CURRENT_LINK.resolve().name} was restored, but its service fails too"
    return f"release {CURRENT_LINK.resolve().name} is counting again as before"

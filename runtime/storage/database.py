"""Connections to the SQLite file of the history."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from runtime.common.errors import UserError
from runtime.storage.rollup_table import update_rollups
from runtime.storage.schema import APPLICATION_ID, FORMAT_VERSION, migrate_schema, read_format_version

SIDECAR_SUFFIXES = ("-wal", "-shm")
"""The suffixes of the files that SQLite creates next to a database in write-ahead logging mode."""

_SQLITE_MAGIC = b"SQLite format 3\0"
_PAGE_SIZE_BYTES = 4096
_LOCK_TIMEOUT_S = 2
_LOCK_POLL_INTERVAL_S = 0.01
# SQLite's shared lock is a read lock on this byte range of the database file.
_SHARED_LOCK_OFFSET = 0x40000002
_SHARED_LOCK_LENGTH = 510


class CorruptHistoryError(UserError):
    """Raised when SQLite reports that a history file is corrupt."""


@contextmanager
def open_history(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a consistent snapshot of the history at `path`, without migrating it. A site may write concurrently."""
    if not path.is_file():
        raise UserError(f"the history file {path} does not exist", "give the file that outputs.history.path names")
    if not os.access(path, os.R_OK):
        raise UserError(f"the history file {path} is not readable by this user", "run the command as the site's user")
    try:
        with _select_read_parameters(path.resolve()) as parameters, _open_connection(path, parameters) as database:
            database.execute("BEGIN")
            yield database
    except sqlite3.Error as error:
        raise UserError(
            f"the history file {path} cannot be read ({error})", "check its permissions, and that its disk is not full"
        ) from None


@contextmanager
def open_for_writing(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the history at `path` for one write transaction, creating or migrating the file if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_unwritable_sidecars(path.resolve())
    with _open_connection(path, "mode=rwc") as database:
        database.execute("PRAGMA journal_mode = WAL")
        # Only the checkpoint on closing may change the file, because only that one respects a reader's shared lock.
        database.execute("PRAGMA wal_autocheckpoint = 0")
        with database:
            database.execute("BEGIN IMMEDIATE")
            migrate_schema(database)
            update_rollups(database)  # A migration leaves all rows pending.
            yield database
            update_rollups(database)


def validate_history_file(path: Path) -> None:
    """Raise `UserError` if the file at `path` belongs to another program or has a newer format."""
    with _open_connection(path, "mode=rw"):
        pass


def has_sqlite_header(path: Path) -> bool:
    """Return whether the file at `path` starts with SQLite's magic bytes."""
    return _read_header(path) == _SQLITE_MAGIC


@contextmanager
def _select_read_parameters(path: Path) -> Iterator[str]:
    """Yield the URI parameters with which this user can read `path` and leave no sidecar file of its own.

    A read-only connection creates sidecar files and never removes them, and the site cannot write to another user's.
    """
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        # SQLite gives root's sidecar files to the file's owner. A writable connection removes them when it closes.
        yield "mode=ro" if os.geteuid() in (0, path.stat().st_uid) else "mode=rw"
        return
    with path.open("rb") as file:
        # While this lock is held, the site neither copies its log into the file nor removes its sidecar files.
        _acquire_shared_lock(file.fileno())
        yield "mode=ro" if _get_log_size_bytes(path) else "mode=ro&immutable=1"


def _acquire_shared_lock(descriptor: int) -> None:
    deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, _SHARED_LOCK_LENGTH, _SHARED_LOCK_OFFSET)
            return
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline_s:
                raise sqlite3.OperationalError("database is locked") from None
            time.sleep(_LOCK_POLL_INTERVAL_S)


def _get_log_size_bytes(path: Path) -> int:
    try:
        return Path(f"{path}-wal").stat().st_size
    except FileNotFoundError:
        return 0


def _remove_unwritable_sidecars(path: Path) -> None:
    """Remove the sidecar files that another user's program left, unless they are in use or contain data."""
    sidecar_paths = [Path(f"{path}{suffix}") for suffix in SIDECAR_SUFFIXES]
    if not path.exists() or all(os.access(sidecar, os.W_OK) or not sidecar.exists() for sidecar in sidecar_paths):
        return
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as database:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        read_format_version(database)  # The first read takes the lock, and fails if any other connection is open.
        if not _get_log_size_bytes(path):
            for sidecar_path in sidecar_paths:
                sidecar_path.unlink(missing_ok=True)


@contextmanager
def _open_connection(path: Path, uri_parameters: str) -> Iterator[sqlite3.Connection]:
    """Connect with SQLite's `uri_parameters`, and validate the file's application ID and format version."""
    uri = f"{path.absolute().as_uri()}?{uri_parameters}"
    try:
        with closing(sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_S, uri=True)) as database:
            query = "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
            application_id, object_count = database.execute(query).fetchone()
            if application_id != APPLICATION_ID and object_count:
                raise _create_wrong_file_error(path)
            if (version := read_format_version(database)) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has history format {version}, expected at most {FORMAT_VERSION}", "upgrade l2hcount"
                )
            yield database
    except sqlite3.DatabaseError as error:
        if not is_corruption_error(error):
            raise
        if not _is_probably_sqlite_file(path):
            raise _create_wrong_file_error(path) from None
        raise CorruptHistoryError(
            f"the history file {path} is corrupt ({error})", "try the .recover command of the sqlite3 program"
        ) from None


def is_corruption_error(error: Exception) -> bool:
    """Return whether `error` reports a corrupt file. Subclasses, such as a lock or a full disk, do not."""
    return type(error) is sqlite3.DatabaseError


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC))


def _is_probably_sqlite_file(path: Path) -> bool:
    """Return whether `path` has SQLite's header, a zeroed header, or a size that is a multiple of the page size."""
    header = _read_header(path)
    return header == _SQLITE_MAGIC or not any(header) or path.stat().st_size % _PAGE_SIZE_BYTES == 0


def _create_wrong_file_error(path: Path) -> UserError:
    return UserError(f"{path} is not a history file", "move it, or specify another path")

"""Transactions over several files, with an undo log on disk that allows a rollback even after a power failure."""

import json
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from export.jetson.account import use_permissions_for
from export.jetson.history_files import HistorySwap
from export.jetson.layout import (
    BOARD_COMMAND_PATH,
    CURRENT_LINK,
    INSTALLER_FILE,
    SETTINGS_DIRECTORY,
    STATE_DIRECTORY,
    UNDO_LOG_PATH,
    get_installer_release,
)
from runtime.common.files import write_atomically

FileEntry = bytes | Path | None
"""The state of a path: a file's content, a symlink's target, or None if the path does not exist."""
FileChanges = dict[Path, FileEntry]

_HISTORY_SWAP_KEY = "history_swap"


@dataclass(frozen=True)
class RollbackResult:
    """The result of a rollback. `new_rows_path` has the history rows that the reverted release recorded, if any."""

    new_rows_path: Path | None

    def extend_summary(self, summary: str) -> str:
        """Return `summary`, followed by the location of the reverted release's rows."""
        if not self.new_rows_path:
            return summary
        return f"{summary}; the rows that the new release recorded are kept in {self.new_rows_path}"


def read_entry(path: Path) -> FileEntry:
    """Return the state of `path`, without following a symlink."""
    with use_permissions_for(path):
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.exists() else None


def write_entry(path: Path, entry: FileEntry) -> None:
    """Write, link or delete `path` so that its state is `entry`."""
    may_contain_secrets = (
        path.is_relative_to(STATE_DIRECTORY) or path.is_relative_to(SETTINGS_DIRECTORY) or path == UNDO_LOG_PATH
    )
    previous_umask = os.umask(0o027 if may_contain_secrets else 0o022)
    try:
        with use_permissions_for(path):
            if entry is None:
                path.unlink(missing_ok=True)
            elif isinstance(entry, bytes):
                if path.is_symlink():
                    path.unlink(missing_ok=True)
                write_atomically(path, entry)
            else:
                _create_symlink_atomically(path, entry)
    finally:
        os.umask(previous_umask)


def _create_symlink_atomically(path: Path, target: Path) -> None:
    temporary_path = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.unlink(missing_ok=True)
    temporary_path.symlink_to(target)
    temporary_path.replace(path)


def begin_transaction(changes: FileChanges, history_swap: HistorySwap | None = None) -> None:
    """Write the undo log, and apply `changes` and `history_swap`. They can be rolled back until they are committed.

    The service must be stopped if there is a `history_swap`. An earlier release's `recover` command cannot revert a
    swap, so the board command is linked to this release's installer for as long as one may be applied.
    """
    paths = [BOARD_COMMAND_PATH, *changes] if history_swap else list(changes)
    undo_log: dict[str, dict[str, Any]] = {str(path): _encode_entry(read_entry(path)) for path in paths}
    if history_swap:
        with use_permissions_for(STATE_DIRECTORY):
            history_swap.create_replacement()
        # An earlier release must still parse the log, and it ignores an additional key in an entry.
        undo_log[str(BOARD_COMMAND_PATH)][_HISTORY_SWAP_KEY] = list(map(str, astuple(history_swap)))
    write_entry(UNDO_LOG_PATH, json.dumps(undo_log).encode())
    os.sync()
    if history_swap:
        write_entry(BOARD_COMMAND_PATH, get_installer_release() / INSTALLER_FILE)
        os.sync()
        with use_permissions_for(STATE_DIRECTORY):
            history_swap.apply_renames()
    for path, entry in changes.items():
        if not (history_swap and path == BOARD_COMMAND_PATH):
            write_entry(path, entry)


def commit_transaction() -> None:
    """Flush the changes to disk, delete the undo log, and link the board command to the current release."""
    _delete_undo_log()
    write_entry(BOARD_COMMAND_PATH, CURRENT_LINK / INSTALLER_FILE)


def roll_back_transaction() -> RollbackResult | None:
    """Revert the uncommitted transaction, or return None if there is none. The service must be stopped."""
    if not UNDO_LOG_PATH.exists():
        return None
    undo_log = json.loads(UNDO_LOG_PATH.read_bytes())
    new_rows_path = None
    if swap_paths := undo_log.get(str(BOARD_COMMAND_PATH), {}).pop(_HISTORY_SWAP_KEY, None):
        with use_permissions_for(STATE_DIRECTORY):
            new_rows_path = HistorySwap(*map(Path, swap_paths)).revert_renames()
    for path, encoded_entry in reversed(undo_log.items()):
        write_entry(Path(path), _decode_entry(encoded_entry))
    _delete_undo_log()
    return RollbackResult(new_rows_path)


def _delete_undo_log() -> None:
    os.sync()
    UNDO_LOG_PATH.unlink()
    os.sync()


def _encode_entry(entry: FileEntry) -> dict[str, str]:
    if isinstance(entry, bytes):
        return {"hex": entry.hex()}
    return {"link": str(entry)} if entry else {}


def _decode_entry(encoded_entry: dict[str, Any]) -> FileEntry:
    if "hex" in encoded_entry:
        return bytes.fromhex(encoded_entry["hex"])
    return Path(encoded_entry["link"]) if encoded_entry else None

"""The files that let a board switch between releases with different history formats.

A release migrates an older history at its first start, and refuses a newer one. For `history.db`, the files are:

- `history.backup-N.db` is the history as it was before a migration. A rollback restores it.
- `history.newer-N.db` has the rows that a release recorded before it failed or was rolled back.
- `history.db.partial` is the copy that a new release migrates, before and after a failed switch.

Call every function with the service user's permissions, and those that write only while the service is stopped.
"""

import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from runtime.common.errors import UserError
from runtime.common.files import sync_directory

# The copy takes the history's size, and the migration's write-ahead log can take as much again.
_FREE_SPACE_FACTOR = 2
_ROW_TABLES = ("counts", "events")
_ROLLUP_TABLES = ("hours", "rollups", "pending_rollups")


@dataclass(frozen=True)
class HistorySwap:
    """The rename of the history at `path` to `retained_path`, and then of `replacement_path` to `path`."""

    path: Path
    retained_path: Path
    replacement_path: Path

    @property
    def is_upgrade(self) -> bool:
        """Whether the replacement is a copy of the history, for a newer release to migrate."""
        return self.replacement_path == _get_copy_path(self.path)

    def describe_result(self) -> str:
        """Return a clause that names the file that the applied swap retains."""
        if self.is_upgrade:
            return f"the history before its migration is kept in {self.retained_path} for a rollback"
        return f"it cannot read the newer history, which is kept in {self.retained_path}"

    def create_replacement(self) -> None:
        """Copy the history for an upgrade. For a rollback that has no backup, create an empty history."""
        if not self.is_upgrade:
            self.replacement_path.touch(0o640)
            return
        _delete_database(self.replacement_path)
        try:
            with closing(_connect(self.path)) as source, closing(sqlite3.connect(self.replacement_path)) as target:
                shutil.copymode(self.path, self.replacement_path)
                source.backup(target)
        except sqlite3.Error as error:
            _delete_database(self.replacement_path)
            raise UserError(f"the history {self.path} cannot be copied before its migration ({error})") from None

    def apply_renames(self) -> None:
        """Replace the history with the file that `create_replacement` prepared."""
        _rename_database(self.path, self.retained_path)
        _rename_database(self.replacement_path, self.path)

    def revert_renames(self) -> Path | None:
        """Restore the history, and return the file with the rows that a failed upgrade recorded, if there are any.

        This is idempotent, and is valid after an interruption at any point of itself or of `apply_renames`.
        """
        if self.retained_path.exists():
            if self.path.exists():
                _rename_database(self.path, self.replacement_path)
            _rename_database(self.retained_path, self.path)
        if not (self.is_upgrade and self.replacement_path.exists()):
            return None
        output_path = _get_next_path(self.path, "newer")
        try:
            _extract_new_rows(self.replacement_path, self.path, output_path)
        except sqlite3.Error:  # The rows cannot be separated, so the complete file is retained.
            _delete_database(output_path)
            _rename_database(self.replacement_path, output_path)
        _delete_database(self.replacement_path)
        return output_path if output_path.exists() else None


def plan_history_swap(path: Path, release_format: int) -> HistorySwap | None:
    """Return the swap that a release with `release_format` needs for the history at `path`, without changing a file."""
    file_format = _read_format(path)
    if not file_format or file_format == release_format:
        return None
    if file_format > release_format:
        backups = _list_numbered_paths(path, "backup")
        numbers = [number for number in backups if 0 < _read_format(backups[number]) <= release_format]
        backup_path = backups[max(numbers)] if numbers else _get_next_path(path, "backup")
        return HistorySwap(path, _get_next_path(path, "newer"), backup_path)
    required_bytes, free_bytes = _FREE_SPACE_FACTOR * path.stat().st_size, shutil.disk_usage(path.parent).free
    if free_bytes < required_bytes:
        raise UserError(
            f"migrating the history {path} needs {required_bytes / 1e6:.0f} MB, and {free_bytes / 1e6:.0f} MB are free",
            "free that space, or move the history to another disk",
        )
    return HistorySwap(path, _get_next_path(path, "backup"), _get_copy_path(path))


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=30)


def _read_format(path: Path) -> int:
    """Return the format of `path`, or 0 if it is missing, empty or corrupt, which every release handles itself."""
    if not path.is_file():
        return 0
    try:
        with closing(_connect(path)) as database:
            return int(database.execute("PRAGMA user_version").fetchone()[0])
    except sqlite3.OperationalError as error:
        raise UserError(
            f"the history {path} cannot be read ({error})", "check its permissions, and close programs that use it"
        ) from None
    except sqlite3.DatabaseError:
        return 0


def _get_copy_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _list_numbered_paths(path: Path, label: str) -> dict[int, Path]:
    prefix = f"{path.stem}.{label}-"
    suffixes = {
        sibling.name.removeprefix(prefix).removesuffix(path.suffix): sibling
        for sibling in path.parent.iterdir()
        if sibling.name.startswith(prefix)
    }
    return {int(suffix): sibling for suffix, sibling in suffixes.items() if suffix.isdecimal()}


def _get_next_path(path: Path, label: str) -> Path:
    number = max(_list_numbered_paths(path, label), default=0) + 1
    return path.with_name(f"{path.stem}.{label}-{number}{path.suffix}")


def _rename_database(source: Path, target: Path) -> None:
    """Rename a database durably, with the rows that a power failure left in its write-ahead log."""
    with suppress(sqlite3.Error), closing(_connect(source)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for suffix in ("-wal", "-shm"):  # These remain if the file is corrupt, or another program has it open.
        with suppress(FileNotFoundError):
            Path(f"{source}{suffix}").rename(f"{target}{suffix}")
    source.rename(target)
    sync_directory(target.parent)


def _delete_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", "-journal", ""):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _extract_new_rows(copy_path: Path, original_path: Path, output_path: Path) -> None:
    """Write the rows that were added to `copy_path` to a history at `output_path`, unless there are none.

    Retaining the complete copy would cost the history's size for each failed upgrade. Rows are appended in the order
    of `run_s`, the site's cumulative running time, so only the end of each table is read.
    """
    with closing(_connect(copy_path)) as database:
        database.execute("ATTACH ? AS original", (str(original_path),))
        conditions = {}
        for table in _ROW_TABLES:
            last_run_s = f"SELECT run_s FROM original.{table} ORDER BY rowid DESC LIMIT 1"
            last_rowid = f"SELECT rowid FROM main.{table} WHERE run_s <= ({last_run_s}) ORDER BY rowid DESC LIMIT 1"
            conditions[table] = f"rowid > coalesce(({last_rowid}), 0)"
        if not any(
            database.execute(f"SELECT 1 FROM main.{table} WHERE {condition} LIMIT 1").fetchall()
            for table, condition in conditions.items()
        ):
            return
        objects = database.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
        with closing(sqlite3.connect(output_path)) as output:
            shutil.copymode(original_path, output_path)
            for _, _, statement in objects:
                output.execute(statement)
            for pragma in ("application_id", "user_version"):
                output.execute(f"PRAGMA {pragma} = {database.execute(f'PRAGMA {pragma}').fetchone()[0]}")
        database.execute("ATTACH ? AS output", (str(output_path),))
        with database:
            for kind, name, _ in objects:
                if kind == "table" and name not in _ROLLUP_TABLES:  # Triggers mark the rollups of the inserted rows.
                    condition = conditions.get(name, "1")
                    database.execute(f'INSERT INTO output."{name}" SELECT * FROM main."{name}" WHERE {condition}')

"""Tests of release switches across history formats, with real SQLite files and no systemd."""

import json
import shutil
import sqlite3
from contextlib import closing, nullcontext, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from export.jetson import activation, history_files, transaction
from export.jetson.history_files import plan_history_swap
from runtime.common.errors import UserError
from runtime.storage.database import open_for_writing, open_history
from runtime.storage.schema import FORMAT_VERSION, MIGRATIONS

OLD_FORMAT = FORMAT_VERSION - 1
INSERT_ROW = "INSERT INTO counts (unix_s, place, kind, status, mean, run_s) VALUES (?1, 'hall', 'camera', 'ok', 7, ?1)"


class PowerFailure(BaseException):
    pass


@pytest.fixture
def board(tmp_path, monkeypatch):
    """A board whose current release is `old`, with a history that has rows at the times 1 and 2."""
    board = SimpleNamespace(history=tmp_path / "history.db", current=tmp_path / "current", command=tmp_path / "command")
    replacements = {
        "UNDO_LOG_PATH": tmp_path / "undo.json",
        "CURRENT_LINK": board.current,
        "BOARD_COMMAND_PATH": board.command,
        "get_installer_release": lambda: Path("new"),
        "use_permissions_for": nullcontext,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(transaction, name, value)
    monkeypatch.setattr(transaction.os, "sync", lambda: None)
    board.current.symlink_to("old")
    board.command.symlink_to(board.current / "install.sh")
    with closing(sqlite3.connect(board.history)) as database, database:
        database.execute("PRAGMA journal_mode = WAL")
        for statements in MIGRATIONS[:OLD_FORMAT]:
            database.executescript(";".join(statements))
        database.execute(f"PRAGMA user_version = {OLD_FORMAT}")
        database.executemany(INSERT_ROW, [(1,), (2,)])
    return board


def begin_switch(board, release):
    swap = plan_history_swap(board.history, FORMAT_VERSION if release == "new" else OLD_FORMAT)
    transaction.begin_transaction({board.current: Path(release)}, swap)
    return swap


def record_with_new_release(board, time_s):
    with open_for_writing(board.history) as database:
        database.execute(INSERT_ROW, (time_s,))


def upgrade_and_record(board):
    swap = begin_switch(board, "new")
    record_with_new_release(board, 3)
    transaction.commit_transaction()
    return swap


def read_history(path):
    with open_history(path) as database:
        times_s = [time_s for (time_s,) in database.execute("SELECT unix_s FROM counts ORDER BY rowid")]
        return database.execute("PRAGMA user_version").fetchone()[0], times_s


def test_failed_upgrades_restore_history_and_retain_only_their_own_rows(board):
    for number in (1, 2):
        begin_switch(board, "new")
        record_with_new_release(board, 2 + number)
        result = transaction.roll_back_transaction()
        assert read_history(board.history) == (OLD_FORMAT, [1, 2])
        assert read_history(result.new_rows_path) == (FORMAT_VERSION, [2 + number])
        assert result.extend_summary("restored").endswith(f"history.newer-{number}.db")
    assert not list(board.history.parent.glob("*partial*")) + list(board.history.parent.glob("*backup*"))


def test_failed_upgrade_without_new_rows_leaves_no_file(board):
    begin_switch(board, "new")
    assert transaction.roll_back_transaction().new_rows_path is None
    assert list(board.history.parent.glob("history*")) == [board.history]


def test_recovery_retains_rows_in_write_ahead_log(board):
    begin_switch(board, "new")
    record_with_new_release(board, 3)
    with closing(sqlite3.connect(board.history, isolation_level=None)) as database:
        database.execute(INSERT_ROW, (4,))
        contents = {path: path.read_bytes() for path in (board.history, Path(f"{board.history}-wal"))}
    for path, content in contents.items():
        path.write_bytes(content)
    assert read_history(transaction.roll_back_transaction().new_rows_path) == (FORMAT_VERSION, [3, 4])
    assert read_history(board.history) == (OLD_FORMAT, [1, 2])


def test_corrupt_copy_is_retained_complete(board):
    begin_switch(board, "new")
    board.history.write_bytes(b"corrupt" * 1000)
    assert transaction.roll_back_transaction().new_rows_path.read_bytes() == b"corrupt" * 1000
    assert read_history(board.history) == (OLD_FORMAT, [1, 2])


def test_rollback_restores_backup_and_retains_newer_history(board):
    assert "history.backup-1.db" in upgrade_and_record(board).describe_result()
    swap = begin_switch(board, "old")
    transaction.commit_transaction()
    assert read_history(board.history) == (OLD_FORMAT, [1, 2])
    assert read_history(swap.retained_path) == (FORMAT_VERSION, [1, 2, 3])
    assert str(swap.retained_path) in swap.describe_result()
    assert board.command.readlink() == board.current / "install.sh"


def test_rollback_without_backup_starts_empty_history(board):
    upgrade_and_record(board).retained_path.unlink()
    swap = begin_switch(board, "old")
    assert board.history.read_bytes() == b""
    assert read_history(swap.retained_path) == (FORMAT_VERSION, [1, 2, 3])


@pytest.mark.parametrize("release", ["new", "old"])
def test_power_failure_at_every_rename_is_recoverable(board, monkeypatch, release):
    if release == "old":
        upgrade_and_record(board)
    expected = read_history(board.history), board.current.readlink(), board.command.readlink()
    for failure_index in count():
        rename_indices = count()

        def fail_after_rename(directory, failure_index=failure_index, rename_indices=rename_indices):
            if next(rename_indices) == failure_index:
                raise PowerFailure

        monkeypatch.setattr(history_files, "sync_directory", fail_after_rename)
        with suppress(PowerFailure):
            begin_switch(board, release)
            transaction.roll_back_transaction()
            break
        assert board.command.readlink() == Path("new/install.sh")
        # The `recover` command of release 0.1 requires one of these keys in every entry that is not empty.
        assert all(
            entry.keys() & {"hex", "link"} for entry in json.loads(transaction.UNDO_LOG_PATH.read_text()).values()
        )
        transaction.roll_back_transaction()
        assert (read_history(board.history), board.current.readlink(), board.command.readlink()) == expected
    assert failure_index == 4


def test_same_format_or_missing_history_needs_no_swap(board):
    assert plan_history_swap(board.history, OLD_FORMAT) is None
    assert plan_history_swap(board.history.with_name("missing.db"), FORMAT_VERSION) is None


def test_upgrade_without_space_for_copy_is_refused(board, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=board.history.stat().st_size))
    with pytest.raises(UserError, match="MB are free"):
        plan_history_swap(board.history, FORMAT_VERSION)


def test_failed_switch_restarts_old_release_on_its_history(board, monkeypatch):
    service_events = []

    def restart_service():
        service_events.append((board.current.readlink().name, read_history(board.history)))
        if board.current.readlink() == Path("new"):
            record_with_new_release(board, 3)
            raise UserError("the service failed during startup")

    board.current.with_name("old").mkdir()
    monkeypatch.setattr(activation, "CURRENT_LINK", board.current)
    monkeypatch.setattr(activation.signal, "signal", lambda number, handler: None)
    fake_systemd = SimpleNamespace(
        is_running=lambda: True,
        reload_units=lambda: None,
        stop_unit=lambda: service_events.append("stop"),
        restart_service=restart_service,
    )
    monkeypatch.setattr(activation, "systemd", fake_systemd)
    with pytest.raises(UserError, match=r"release old is counting again.*kept in .*history\.newer-1\.db$"):
        activation._apply_changes({board.current: Path("new")}, plan_history_swap(board.history, FORMAT_VERSION))
    assert service_events == ["stop", ("new", (OLD_FORMAT, [1, 2])), "stop", ("old", (OLD_FORMAT, [1, 2]))]

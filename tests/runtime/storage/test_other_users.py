"""Tests that a user who reads the history cannot prevent the site's user from writing it."""

import os
import sqlite3
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from runtime.storage.database import open_for_writing, open_history
from tests.runtime.report.support import make_count_row, write_history
from tests.runtime.storage.support import read_exported_rows

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="changing the user ID requires root")

SITE_USER_ID = 60001
READER_USER_ID = 60002


def start_as_user(user_id, function):
    """Call `function` in a child process with `user_id`, and return a function that asserts that it succeeded."""
    if not (process_id := os.fork()):
        try:
            os.setgid(user_id)
            os.setuid(user_id)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def assert_success():
        assert os.waitpid(process_id, 0)[1] == 0

    return assert_success


def append_row(path, time_s):
    start_as_user(SITE_USER_ID, lambda: write_history(path, [make_count_row(time_s)]))()


@pytest.fixture
def history_path():
    with tempfile.TemporaryDirectory() as directory:  # Other users cannot enter `tmp_path`.
        Path(directory).chmod(0o777)
        append_row(path := Path(directory) / "history.db", 0)
        yield path


@pytest.mark.parametrize(("directory_mode", "file_mode"), [(0o1777, 0o644), (0o777, 0o666), (0o755, 0o644)])
def test_export_by_other_user_leaves_no_files(history_path, directory_mode, file_mode):
    def export_history():
        assert len(read_exported_rows(history_path)) == 1

    os.chown(history_path.parent, SITE_USER_ID, SITE_USER_ID)
    history_path.parent.chmod(directory_mode)
    history_path.chmod(file_mode)
    start_as_user(READER_USER_ID, export_history)()
    assert list(history_path.parent.iterdir()) == [history_path]
    append_row(history_path, 10)


def test_site_writes_while_other_user_reads_a_snapshot(history_path):
    (opened_reader, opened_writer), (resume_reader, resume_writer) = os.pipe(), os.pipe()

    def read_slowly():
        with open_history(history_path) as database:
            os.write(opened_writer, b".")
            os.read(resume_reader, 1)
            assert database.execute("SELECT count(*) FROM counts").fetchone() == (1,)

    def read_new_row():
        assert len(read_exported_rows(history_path)) == 2

    assert_reader_success = start_as_user(READER_USER_ID, read_slowly)
    os.close(opened_writer)
    os.read(opened_reader, 1)
    try:
        append_row(history_path, 10)
        start_as_user(READER_USER_ID, read_new_row)()
    finally:
        os.write(resume_writer, b".")
        for descriptor in (opened_reader, resume_reader, resume_writer):
            os.close(descriptor)
    assert_reader_success()


def test_site_removes_sidecar_files_that_another_program_left(history_path):
    def read_with_plain_connection():
        with closing(sqlite3.connect(history_path)) as database:
            database.execute("SELECT * FROM counts").fetchall()

    def write_nothing():
        with open_for_writing(history_path):
            pass

    start_as_user(READER_USER_ID, read_with_plain_connection)()
    assert {path.stat().st_uid for path in history_path.parent.glob("*-*")} == {READER_USER_ID}
    start_as_user(SITE_USER_ID, write_nothing)()
    append_row(history_path, 10)
    assert len(read_exported_rows(history_path)) == 2

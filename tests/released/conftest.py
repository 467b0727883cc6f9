import importlib
import shutil
import signal
import sys

import pytest

from tests.released.store import STORED_DIRECTORY


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary copy of the stored files, and return its path."""
    shutil.copytree(STORED_DIRECTORY, tmp_path / "user")
    monkeypatch.chdir(tmp_path / "user")
    return tmp_path / "user"


@pytest.fixture
def run_command(monkeypatch, capfd):
    """Return a function that runs `python -m LINE` in this process and returns its standard output."""

    def run_command(line):
        module, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        capfd.readouterr()
        assert not importlib.import_module(module).main(), line
        return capfd.readouterr().out

    return run_command

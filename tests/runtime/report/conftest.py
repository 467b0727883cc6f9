"""Fixtures of the report's tests."""

import sys

import pytest

from runtime.report import main


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Return a function that runs the command in `tmp_path` with the given arguments."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
        return main()

    return run_main

"""Compatibility tests for the files that earlier releases stored and the programs in their documentation."""

import subprocess

import pytest

from tests.support.commands import REPOSITORY_ROOT

RELEASE_COMMIT = "d5bf707"


def read_released_file(path):
    """Return the contents of `path` at `RELEASE_COMMIT`."""
    return _run_git("show", f"{RELEASE_COMMIT}:{path}")


def list_released_files(directory, suffix):
    names = _run_git("ls-tree", "-r", "--name-only", RELEASE_COMMIT, directory).decode().split()
    return [name for name in names if name.endswith(suffix)]


def _run_git(*arguments):
    try:
        subprocess.run(["git", "cat-file", "-e", RELEASE_COMMIT], cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs a git clone that holds {RELEASE_COMMIT}")
    return subprocess.check_output(["git", *arguments], cwd=REPOSITORY_ROOT)

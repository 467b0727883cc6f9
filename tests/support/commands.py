"""Helpers that run the project's commands in subprocesses and parse their output."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.common.cli import CommandParser

REPOSITORY_ROOT = Path(__file__).parents[2]
COMMAND_TIMEOUT_S = 600


class _ArgumentsParsedError(Exception):
    """Stops a command's `main` once its arguments are parsed."""


def run_python(*arguments, env=None, cwd=REPOSITORY_ROOT):
    """Run the interpreter with `arguments` and return the completed process. `env` is added to the environment."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        errors="replace",
        cwd=cwd,
        env=os.environ | (env or {}),
        timeout=COMMAND_TIMEOUT_S,
    )


def run_module(module, *arguments, blocked_modules=(), **options):
    """Run `python -m module`. Importing any of `blocked_modules` fails, as if they were not installed."""
    if not blocked_modules:
        return run_python("-m", module, *arguments, **options)
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_modules!r})); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return run_python("-c", script, *arguments, **options)


def parse_command_arguments(monkeypatch, module, arguments):
    """Parse `arguments` with the parser of the command `module`, without running the command.

    Returns:
        The parsed namespace, and the list of unrecognized arguments.
    """
    main = importlib.import_module(module).main
    arguments = [str(argument) for argument in arguments]
    with monkeypatch.context() as patch:

        def parse_and_raise(parser, *_):
            patch.undo()
            raise _ArgumentsParsedError(*parser.parse_known_intermixed_args(arguments))

        patch.setattr(sys, "argv", [module, *arguments])
        for method_name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
            patch.setattr(CommandParser, method_name, parse_and_raise)
        with pytest.raises(_ArgumentsParsedError) as raised:
            main()
    return raised.value.args


def parse_json_lines(process):
    """Assert that `process` succeeded, and return its standard output parsed as JSON lines."""
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def get_error_line(process):
    """Assert that `process` failed without a traceback, and return its single `error:` line."""
    assert process.returncode != 0
    assert "Traceback" not in process.stderr, process.stderr
    [line] = [line for line in process.stderr.splitlines() if line.startswith("error: ")]
    return line

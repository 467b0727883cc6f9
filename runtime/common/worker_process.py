"""Launches the worker processes that capture frames, cross-check counts and build engines."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

PACKAGE_ROOT_DIRECTORY = Path(__file__).parents[2]
"""The directory that contains `runtime`, `export` and the other packages of this installation."""

_BOOTSTRAP_TEMPLATE = (
    "import sys; sys.path[:] = {import_paths!r}; import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def start_worker(
    module: str,
    arguments: Sequence[str] = (),
    *,
    environment: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int = subprocess.DEVNULL,
    stderr: int = subprocess.DEVNULL,
    new_session: bool = False,
) -> subprocess.Popen[bytes]:
    """Run `module` as `__main__` in a new Python process, and return that process.

    The worker inherits the working directory and the import path. `PACKAGE_ROOT_DIRECTORY` comes first on that path,
    so that a user's file such as `export.py` cannot shadow one of this project's packages.

    Args:
        module: The dotted name of the module to run.
        arguments: Its command-line arguments. Every local user can read them, so they must contain no secret.
        environment: Variables to set in addition to those of this process.
        stdin: `subprocess.PIPE`, `subprocess.DEVNULL` or a file descriptor.
        stdout: `subprocess.PIPE` or `subprocess.DEVNULL`.
        stderr: `subprocess.PIPE` or `subprocess.DEVNULL`.
        new_session: Whether to detach the worker from the terminal, so that Ctrl-C does not reach it.

    Raises:
        OSError: The process cannot be created.
    """
    import_paths = [str(path) for path in (PACKAGE_ROOT_DIRECTORY, *sys.path) if path]
    isolation_flags = ["-I"] if sys.flags.isolated else []
    bootstrap = _BOOTSTRAP_TEMPLATE.format(import_paths=import_paths)
    return subprocess.Popen(
        [sys.executable, *isolation_flags, "-c", bootstrap, module, *arguments],
        env={**os.environ, **(environment or {})},
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=new_session,
    )


def describe_exit(return_code: int, stderr: bytes = b"") -> str:
    """Describe why a worker failed: the signal that ended it, else the last line of `stderr`, else `return_code`."""
    if return_code == -signal.SIGKILL:
        return "its process received SIGKILL, which the kernel sends when memory runs out; check the free memory"
    if return_code < 0:
        return f"its process received signal {-return_code} ({signal.strsignal(-return_code)})"
    lines = stderr.decode(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("error: ") if lines else f"its process exited with status {return_code}"

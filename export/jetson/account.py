"""The service's unprivileged system user, and file access and subprocesses with that user's permissions."""

import grp
import os
import pwd
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from export.jetson.layout import (
    CACHE_DIRECTORY,
    SERVICE_NAME,
    SETTINGS_DIRECTORY,
    SITE_STATE_DIRECTORY,
    STATE_DIRECTORY,
    VENV_PYTHON,
)
from runtime.common.errors import UserError

_DEVICE_GROUPS = {"video", "render"}  # These grant access to cameras, the hardware decoder and the GPU.


def run_system_command(*command: str | Path) -> str:
    """Run `command` and return its stripped standard output. A nonzero exit code raises a `UserError`."""
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        raise UserError(f"{' '.join(map(str, command))} failed: {process.stderr or process.stdout}")
    return process.stdout.strip()


def _has_service_user() -> bool:
    try:
        pwd.getpwnam(SERVICE_NAME)
    except KeyError:
        return False
    return True


def create_service_user() -> None:
    """Create the service user, its group memberships and its directories, if they do not exist."""
    if not _has_service_user():
        options = "--system", "--user-group", f"--home-dir={STATE_DIRECTORY}", "--shell=/usr/sbin/nologin"
        run_system_command("useradd", *options, SERVICE_NAME)
    for group in grp.getgrall():
        if group.gr_name in _DEVICE_GROUPS and SERVICE_NAME not in group.gr_mem:
            run_system_command("usermod", "--append", f"--groups={group.gr_name}", SERVICE_NAME)
    user = pwd.getpwnam(SERVICE_NAME)
    for directory, owner_uid in ((STATE_DIRECTORY, user.pw_uid), (SETTINGS_DIRECTORY, 0)):
        directory.mkdir(0o750, parents=True, exist_ok=True)
        os.chown(directory, owner_uid, user.pw_gid)


def remove_service_user() -> None:
    """Delete the service user, if it exists."""
    if _has_service_user():
        run_system_command("userdel", SERVICE_NAME)


@contextmanager
def use_permissions_for(path: Path) -> Iterator[None]:
    """Set the effective user and group to the owners of `path`, and restore root on exit.

    The state directory is accessed as the service user, so that root never follows a symlink that the service created.
    """
    user = pwd.getpwnam(SERVICE_NAME)
    is_state_path = path.is_relative_to(STATE_DIRECTORY)
    os.setegid(user.pw_gid if is_state_path or path.is_relative_to(SETTINGS_DIRECTORY) else 0)
    os.seteuid(user.pw_uid if is_state_path else 0)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def start_as_service_user(
    release: Path, arguments: list[str], secrets: dict[str, str], **popen_options: Any
) -> "subprocess.Popen[str]":
    """Start the Python of `release` with `arguments`, using the service's user and environment plus `secrets`."""
    user = pwd.getpwnam(SERVICE_NAME)
    environment = {
        "PATH": os.defpath,
        "LANG": "C.UTF-8",
        "HOME": str(STATE_DIRECTORY),
        "L2HCOUNT_CACHE": str(CACHE_DIRECTORY),
        "L2HCOUNT_STATE": str(SITE_STATE_DIRECTORY),
    }
    return subprocess.Popen(
        [release / VENV_PYTHON, "-I", *arguments],
        user=user.pw_uid,
        group=user.pw_gid,
        extra_groups=os.getgrouplist(SERVICE_NAME, user.pw_gid),
        cwd=STATE_DIRECTORY,
        env=environment | secrets,
        errors="replace",
        **popen_options,
    )

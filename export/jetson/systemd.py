"""Control and monitoring of the service through systemd."""

import subprocess
import time
from pathlib import Path

from export.jetson.account import run_system_command
from export.jetson.layout import SERVICE_UNIT
from runtime.common.errors import UserError

# This is long enough to open a network camera and count its first frames.
STARTUP_MONITORING_S = 15


def is_running() -> bool:
    """Return whether systemd is running. In a chroot it is not, so the service can be enabled but not started."""
    return Path("/run/systemd/system").is_dir()


def is_service_active() -> bool:
    """Return whether the service's unit is active."""
    return subprocess.run(["systemctl", "is-active", "--quiet", SERVICE_UNIT]).returncode == 0


def reload_units() -> None:
    """Reload the unit files, if systemd is running."""
    if is_running():
        run_system_command("systemctl", "daemon-reload")


def stop_unit(unit: str = SERVICE_UNIT) -> None:
    """Stop `unit`, if systemd is running."""
    if is_running():
        subprocess.run(["systemctl", "stop", unit], stderr=subprocess.DEVNULL)  # The unit may not exist.


def restart_service() -> None:
    """Restart the service, and wait until it has reported readiness and then run for `STARTUP_MONITORING_S`.

    If it exits before that, raise a `UserError` with the last error that it logged.
    """
    cursor = _read_journal("--lines=0", "--show-cursor").rpartition("-- cursor: ")[2]
    has_started = subprocess.run(["systemctl", "restart", SERVICE_UNIT], stderr=subprocess.DEVNULL).returncode == 0
    main_pid, deadline_s = _get_main_pid(), time.monotonic() + STARTUP_MONITORING_S
    while has_started and main_pid != "0" and _get_main_pid() == main_pid:
        if time.monotonic() > deadline_s:
            return
        time.sleep(0.5)
    time.sleep(0.5)  # Wait for the service's last messages to reach the journal.
    journal_text = _read_journal(
        f"--after-cursor={cursor}" if cursor.startswith("s=") else "--lines=50", f"--unit={SERVICE_UNIT}"
    )
    errors = [line.removeprefix("error: ") for line in journal_text.splitlines() if line.startswith("error: ")]
    if errors:
        raise UserError(f"the service failed during startup: {errors[-1]}")
    raise UserError("the service failed during startup", f"see journalctl -u {SERVICE_UNIT}")


def _get_main_pid() -> str:
    return run_system_command("systemctl", "show", "--property=MainPID", "--value", SERVICE_UNIT)


def _read_journal(*options: str) -> str:
    command = ["journalctl", "--output=cat", *options]
    return subprocess.run(command, capture_output=True, errors="replace").stdout.strip()

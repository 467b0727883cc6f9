"""Readiness, watchdog and status notifications for systemd."""

import os
import socket
import time
from contextlib import suppress

from runtime.state.health import HealthReport
from runtime.state.snapshot import SnapshotProvider

_HEARTBEAT_INTERVAL_S = 1
_MAX_STATUS_LENGTH = 500  # systemd discards a message of over 4096 bytes.


class SystemdWatchdog:
    """Sends `sd_notify` messages to the socket named by `NOTIFY_SOCKET`, if that variable is set."""

    def __init__(self, snapshot_provider: SnapshotProvider) -> None:
        self._snapshot_provider = snapshot_provider
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._next_heartbeat_s = 0.0

    def send_heartbeat(self) -> None:
        """Report that the site's loop is running, and its health, at most once in every `_HEARTBEAT_INTERVAL_S`."""
        if self._address and time.monotonic() >= self._next_heartbeat_s:
            self._next_heartbeat_s = time.monotonic() + _HEARTBEAT_INTERVAL_S
            status = HealthReport.from_snapshot(self._snapshot_provider()).format_summary()[:_MAX_STATUS_LENGTH]
            message = f"READY=1\nWATCHDOG=1\nSTATUS={status}".encode(errors="replace")
            # Every heartbeat includes READY: repeating it is harmless, and a full socket may drop any one message.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(BlockingIOError):
                sender.sendto(message, socket.MSG_DONTWAIT, self._address)

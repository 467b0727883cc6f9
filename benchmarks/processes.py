"""Helpers for the child processes and loopback servers that benchmarks and tests start."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

ResultT = TypeVar("ResultT")

_POLL_INTERVAL_S = 0.03


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(predicate: Callable[[], ResultT], timeout_s: float = 60) -> ResultT:
    """Poll `predicate` and return its first truthy result. Raise `AssertionError` after `timeout_s` seconds."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := predicate()):
        if time.monotonic() >= deadline_s:
            raise AssertionError(f"predicate was not true within timeout_s={timeout_s}; its last value was {result!r}")
        time.sleep(_POLL_INTERVAL_S)
    return result


def build_ffmpeg_command(*arguments: object) -> list[str]:
    """Return an ffmpeg command line that overwrites its output and logs only errors."""
    return ["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)]


def _read_parent_pids() -> dict[int, int]:
    """Return the parent's ID of every process, from Linux's /proc."""
    parent_pids = {}
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # The process exited after the directory was listed.
            parent_pids[int(stat_path.parent.name)] = int(stat_path.read_text().rpartition(")")[2].split()[1])
    return parent_pids


def list_child_pids(pid: int) -> list[int]:
    """Return the IDs of the direct children of process `pid`."""
    return [child_pid for child_pid, parent_pid in _read_parent_pids().items() if parent_pid == pid]


def list_descendant_pids(pid: int) -> list[int]:
    """Return the IDs of the children of process `pid`, of their children, and so on."""
    parent_pids = _read_parent_pids()
    pids = [pid]
    for ancestor_pid in pids:
        pids += [child_pid for child_pid, parent_pid in parent_pids.items() if parent_pid == ancestor_pid]
    return pids[1:]


def read_process_tree_memory_mb(pid: int) -> float:
    """Return the proportional set size of process `pid` and its descendants, which counts shared pages once.

    It includes the in-memory files that `pid` has open, which carry frames and are not mapped.
    """
    total_bytes = 0
    for member_pid in (pid, *list_descendant_pids(pid)):
        with suppress(OSError):  # The process has exited.
            match = re.search(r"^Pss: +(\d+)", Path(f"/proc/{member_pid}/smaps_rollup").read_text(), re.M)
            total_bytes += 1024 * int(match[1]) if match else 0
    for descriptor_path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):  # The file has been closed.
            if descriptor_path.readlink().name.startswith("memfd:"):
                total_bytes += 512 * descriptor_path.stat().st_blocks
    return total_bytes / 1e6


def read_descendant_cpu_time_s(pid: int, excluded_command: str | None = None) -> float:
    """Return the user and system CPU time of the running descendants of process `pid`, except `excluded_command`."""
    tick_count = 0
    for descendant_pid in list_descendant_pids(pid):
        pid_and_command, _, fields = Path(f"/proc/{descendant_pid}/stat").read_text().rpartition(")")
        if pid_and_command.partition("(")[2] != excluded_command:
            tick_count += sum(map(int, fields.split()[11:13]))
    return tick_count / os.sysconf("SC_CLK_TCK")


def is_running(pid: int) -> bool:
    """Return whether process `pid` exists and is not a zombie."""
    return os.access(f"/proc/{pid}/exe", os.F_OK)


class ServerProcess:
    """A server subprocess on a loopback port, which can be killed and restarted."""

    def __init__(self, command: Sequence[str], port: int) -> None:
        self.command = command
        self.port = port
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the server and block until it accepts connections on `port`."""
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def _is_listening(self) -> bool:
        assert self.process is not None
        assert self.process.poll() is None, f"{self.command[0]} exited with code {self.process.returncode}"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self) -> "ServerProcess":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

"""Forks worker processes from one server process, so that they share its imported modules and start in milliseconds.

The fork server of `multiprocessing` is unsuitable, because it runs the user's main script again in every worker, and
its list of preloaded modules is global. The application cannot fork itself, because it has threads and a GPU context.
"""

import atexit
import gc
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from runtime.common.allocator import release_free_memory
from runtime.common.worker_process import start_worker

_MAX_DESCRIPTOR_COUNT = 8


class ForkedWorker:
    """A handle to the worker `pid`. The worker holds the other end of `control`, so each sees when the other exits."""

    def __init__(self, pid: int, control: Connection) -> None:
        self.pid = pid
        self._control = control

    def close(self, timeout_s: float) -> None:
        """Wait until the worker has exited, and kill it if that takes more than `timeout_s` seconds."""
        with self._control:
            if not self._control.poll(timeout_s):
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
                self._control.poll(None)


class ForkServer:
    """Runs `module`, which must call `serve_fork_requests`, with the additional variables in `environment`.

    The server starts on first use, is replaced if it has exited or hangs, and exits with this process. Its workers do
    not depend on it once they run. The output of all of them is discarded.
    """

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._module = module
        self._environment = environment
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self.close)

    def fork_worker(self, descriptors: Sequence[int], timeout_s: float) -> ForkedWorker:
        """Start a worker with copies of `descriptors`, and this process's current environment and working directory.

        Raises:
            OSError: A process cannot be created, or the server has not responded within `timeout_s` seconds.
            EOFError: The server or the worker has crashed.
        """
        control_socket, worker_socket = socket.socketpair()
        control = Connection(control_socket.detach())
        try:
            with worker_socket:
                process = self._send_request([worker_socket.fileno(), *descriptors])
            if not control.poll(timeout_s):
                process.kill()
                raise TimeoutError(f"{self._module} did not fork a worker within {timeout_s:g} s")
            if isinstance(reply := control.recv(), OSError):
                raise reply
            control.send((dict(os.environ), _get_working_directory()))
        except BaseException:
            control.close()
            raise
        return ForkedWorker(reply, control)

    def close(self) -> None:
        """Stop the server. Its workers keep running."""
        with self._lock:
            self._stop_server()

    def _send_request(self, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
        """Send `descriptors` to the server, starting one if none is running, and return the server's process."""
        with self._lock:
            if self._server is None or self._server[0].poll() is not None:
                self._stop_server()
                self._server = self._start_server()
            process, request_socket = self._server
            socket.send_fds(request_socket, [b"\0"], descriptors)
            return process

    def _start_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        request_socket, server_socket = socket.socketpair()
        with server_socket:
            try:
                process = start_worker(
                    self._module, environment=self._environment, stdin=server_socket.fileno(), new_session=True
                )
            except OSError:
                request_socket.close()
                raise
        return process, request_socket

    def _stop_server(self) -> None:
        if self._server:
            (process, request_socket), self._server = self._server, None
            with process, request_socket:
                process.kill()


def _get_working_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # The directory has been deleted, so no relative path is in use.
        return Path()


def serve_fork_requests(run_worker: Callable[..., None], exit_timeout_s: float) -> None:
    """Fork a worker for each request of `ForkServer.fork_worker`, until the application exits.

    The worker calls `run_worker` with the request's descriptors as arguments. It outlives the application by at most
    `exit_timeout_s` seconds. The calling process must have no other thread.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process, but the application controls them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    gc.collect()
    release_free_memory()
    gc.freeze()  # A worker's garbage collector would otherwise write to, and so copy, every page of shared objects.
    with socket.socket(fileno=0) as request_socket:
        while descriptors := socket.recv_fds(request_socket, 1, _MAX_DESCRIPTOR_COUNT)[1]:
            control_fd, *worker_fds = descriptors
            with Connection(control_fd) as control:
                try:
                    is_worker = os.fork() == 0
                except OSError as error:
                    with suppress(ConnectionError):
                        control.send(error)
                else:
                    if is_worker:
                        _run_forked_worker(control, run_worker, worker_fds, exit_timeout_s)
            for descriptor in worker_fds:
                os.close(descriptor)


def _run_forked_worker(
    control: Connection, run_worker: Callable[..., None], descriptors: Sequence[int], exit_timeout_s: float
) -> NoReturn:
    def exit_after_application() -> None:
        control.poll(None)  # This returns when the application's end closes, even if the application was killed.
        time.sleep(exit_timeout_s)
        os._exit(0)

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with Path(os.devnull).open("rb") as null_device:
            os.dup2(null_device.fileno(), 0)  # This closes the server's request socket.
        for descriptor in (control.fileno(), *descriptors):
            os.set_inheritable(descriptor, False)
        control.send(os.getpid())
        environment, working_directory = control.recv()
        os.environ.clear()
        os.environ.update(environment)
        with suppress(PermissionError):  # The application may have inherited a directory that it cannot enter.
            os.chdir(working_directory)
        threading.Thread(target=exit_after_application, daemon=True).start()
        run_worker(*descriptors)
    finally:
        os._exit(0)

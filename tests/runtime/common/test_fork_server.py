"""Tests of the fork server, with a worker that reports its state and then hangs."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.processes import is_running, list_child_pids
from runtime.common.fork_server import ForkServer
from runtime.common.worker_process import PACKAGE_ROOT_DIRECTORY
from tests.support.processes import wait_until

TIMEOUT_S = 60
HANGING_WORKER = """
import json, os, time
from runtime.common.fork_server import serve_fork_requests

def report_and_hang(descriptor):
    state = {"server_pid": os.getppid(), "directory": os.getcwd(), "setting": os.environ.get("WORKER_SETTING")}
    os.write(descriptor, json.dumps(state).encode())
    time.sleep(600)

serve_fork_requests(report_and_hang, exit_timeout_s=0)
"""
UNGUARDED_APPLICATION = """
import os, socket, sys
from runtime.common.fork_server import ForkServer

local_socket, worker_socket = socket.socketpair()
worker = ForkServer("hanging_worker", {}).fork_worker([worker_socket.fileno()], 60)
local_socket.recv(4096)
print(worker.pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "hanging_worker.py").write_text(HANGING_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(ForkServer("hanging_worker", {})) as server:
        yield server


def fork_reporting_worker(server, timeout_s=TIMEOUT_S):
    local_socket, worker_socket = socket.socketpair()
    with local_socket, worker_socket:
        worker = server.fork_worker([worker_socket.fileno()], timeout_s)
        return worker, json.loads(local_socket.recv(4096))


def test_workers_share_a_server_but_get_the_current_environment_and_are_killed_separately(
    server, tmp_path, monkeypatch
):
    first_worker, first_state = fork_reporting_worker(server)
    monkeypatch.setenv("WORKER_SETTING", "on")
    monkeypatch.chdir(tmp_path)
    second_worker, second_state = fork_reporting_worker(server)
    assert second_state == {"server_pid": first_state["server_pid"], "directory": str(tmp_path), "setting": "on"}
    first_worker.close(timeout_s=0)
    wait_until(lambda: list_child_pids(first_state["server_pid"]) == [second_worker.pid])
    second_worker.close(timeout_s=0)


def test_hung_or_crashed_server_is_replaced_and_its_workers_continue(server):
    first_worker, first_state = fork_reporting_worker(server)
    os.kill(first_state["server_pid"], signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        fork_reporting_worker(server, timeout_s=0.05)
    os.waitid(os.P_PID, first_state["server_pid"], os.WEXITED | os.WNOWAIT)
    second_worker, second_state = fork_reporting_worker(server)
    assert second_state["server_pid"] != first_state["server_pid"] and is_running(first_worker.pid)
    for worker in (first_worker, second_worker):
        worker.close(timeout_s=0)
        assert not is_running(worker.pid)


def test_server_that_cannot_start_raises_without_waiting_for_the_timeout():
    with closing(ForkServer("missing_module", {})) as server, pytest.raises((EOFError, ConnectionError)):
        server.fork_worker([], TIMEOUT_S)


@pytest.mark.usefixtures("server")
def test_server_and_hung_worker_exit_when_an_unguarded_script_is_killed(tmp_path):
    script_path = Path(tmp_path, "application.py")
    script_path.write_text(UNGUARDED_APPLICATION)
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_ROOT_DIRECTORY)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script_path], env=environment, **pipes) as application:
        pids = [int(application.stdout.readline()), *list_child_pids(application.pid)]
        assert sum(map(is_running, pids)) == 2
        application.kill()
    wait_until(lambda: not any(map(is_running, pids)))

"""Tests of the launcher of worker processes."""

import json
import signal
import subprocess

import pytest

from runtime.common.worker_process import PACKAGE_ROOT_DIRECTORY, describe_exit, start_worker

REPORTING_WORKER = """
import json, os, sys
import export

print(json.dumps([__name__, sys.argv[1:], os.environ["WORKER_SETTING"], sys.stdin.read(), export.__file__]))
"""


def test_worker_receives_its_inputs_and_user_modules_do_not_shadow_packages(tmp_path, monkeypatch):
    (tmp_path / "reporting_worker.py").write_text(REPORTING_WORKER)
    (tmp_path / "export.py").write_text("raise SystemExit('the user module was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    process = start_worker(
        "reporting_worker",
        ["--size", "1 2"],
        environment={"WORKER_SETTING": "on"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    stdout, _ = process.communicate(b"request", timeout=60)
    expected_package_file = str(PACKAGE_ROOT_DIRECTORY / "export" / "__init__.py")
    assert json.loads(stdout) == ["__main__", ["--size", "1 2"], "on", "request", expected_package_file]


@pytest.mark.parametrize(
    ("return_code", "stderr", "expected_text"),
    [
        (1, b"warning\nerror: the model is missing\n", "the model is missing"),
        (3, b"", "exited with status 3"),
        (-signal.SIGTERM, b"warning\n", "received signal 15"),
        (-signal.SIGKILL, b"", "check the free memory"),
    ],
)
def test_describe_exit_names_the_cause(return_code, stderr, expected_text):
    assert expected_text in describe_exit(return_code, stderr)

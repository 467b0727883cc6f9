"""Tests of password redaction and of the telemetry opt-out."""

import os
import pickle
import subprocess
import sys

import pytest

from runtime.common.errors import ErrorMessage, UserError
from runtime.common.privacy import redact_passwords
from runtime.site.settings import load_site
from tests.support.commands import REPOSITORY_ROOT, get_error_line, run_module, run_python

URL = "rtsp://admin:hunter2@127.0.0.1/main"


@pytest.mark.parametrize(
    "address",
    [
        URL,
        "rtsp:/admin:hunter2@cam/main",
        "/home/me/rtsp:/admin:hunter2@cam/main",
        "admin:hunter2@cam/main",
        "rtsp://:hunter2@cam",
        "rtsp://me@example.org:hunter2@cam",
        "rtsp://admin:a@b/c#hunter2@cam:554/main",
        "rtsp://admin:my hunter2 too@cam/main",
        "rtsp://admin:1234/hunter2@cam/main",
        "rtsp://admin:hunter2/main",
        "http://cam/video.cgi?user=admin&pwd=hunter2",
        "http://cam:80/video.cgi?user=admin&pwd=a@hunter2",
        "http://10.0.0.9:80/video.cgi?p=a@hunter2",
        "rtsp://admin:pw@cam/video?pwd=a@hunter2",
        "rtsp://cam:554/user=admin&password=hunter2&channel=1",
    ],
)
@pytest.mark.parametrize("message", ["{}", "cannot open '{}': refused; try again", "--camera={} is wrong"])
def test_password_is_redacted_in_any_url_form(message, address):
    redacted = redact_passwords(message.format(address))
    assert "hunter2" not in redacted
    assert redact_passwords(redacted) == redacted


@pytest.mark.parametrize(
    "message",
    [
        "write rtsp://user:password@host:port/path, and a later @ as %40",
        "rtsp://viewer:${CAMERA_PASSWORD}@192.0.2.11/stream1 gives nothing",
        "http://10.0.0.9:8080/cam@2x.mjpg: refused",
        "http://[::1]:8080/ is open at 12:30; ask me@example.org",
        "ssh://me@board:22 and me@board:/opt/l2hcount",
        "rtsp://cam:554/main is down; log in as me@board",
        "steps=10 optimiser.rate=1e-4",
    ],
)
def test_text_without_password_is_unchanged(message):
    assert redact_passwords(message) == message


def test_user_error_is_single_line_redacted_and_picklable():
    for error in (
        UserError(f"{URL}\n  is down", "plug it in"),
        UserError(ErrorMessage(f"{URL} is down", "plug it in")),
    ):
        for copy in (error, pickle.loads(pickle.dumps(error))):
            assert (copy.cause, copy.remedy) == ("rtsp://***@127.0.0.1/main is down", "plug it in")
            assert str(copy) == f"{copy.cause}; {copy.remedy}"


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"outputs:\n  mqtt:\n    password: {indicator}hunter2"
            for indicator in ("*", "!", "&", "@", "%", "|", "[", "!!", '"')
        ),
        "outputs:\n  mqtt: {host: a, username: b, password:hunter2}",
        "outputs:\n  mqtt: {host: a, username: b, password: x,hunter2}",
        "outputs:\n  webhook: {url: 'http://a', headers: {Authorization:Bearer hunter2}}",
        f"  b: {{source:{URL}}}",
        f"  {URL}:\n    source: demo",
        f"alarms:\n  full: {{watch: '{URL}', above: 3}}",
    ],
)
def test_site_file_error_does_not_contain_password(tmp_path, text):
    (tmp_path / "site.yaml").write_text(f"cameras:\n  a: {{source: demo}}\n{text}\n")
    with pytest.raises(UserError) as raised:
        load_site(tmp_path / "site.yaml")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ("runtime.stream", "--config", URL),
        ("runtime.count", URL, "--model", "edge"),
        ("runtime.count", "a.jpg", "--precision", URL),
    ],
)
def test_misplaced_url_argument_is_redacted_in_error(arguments):
    process = run_module(*arguments)
    assert "127.0.0.1/main" in get_error_line(process)
    assert "hunter2" not in process.stderr + process.stdout


def test_logs_warnings_and_tracebacks_are_redacted():
    program = """
import logging, sys, threading, warnings
from runtime.common.cli import run_command
def raise_error():
    raise RuntimeError(sys.argv[1])
def main():
    logging.getLogger("library").warning("opening %s", sys.argv[1])
    warnings.warn(sys.argv[1])
    thread = threading.Thread(target=raise_error)
    thread.start()
    thread.join()
    raise_error()
run_command(main)
"""
    process = run_python("-c", program, URL)
    assert process.stderr.count("rtsp://***@127.0.0.1/main") == 4
    assert "hunter2" not in process.stderr


def test_python_api_writes_no_telemetry_and_preserves_pillow_limit(tmp_path):
    program = """
import numpy, PIL.Image
original_limit = PIL.Image.MAX_IMAGE_PIXELS
from runtime import Counter
with Counter(precision="fp32") as counter:
    counter.count(numpy.zeros((64, 64, 3), numpy.uint8))
assert PIL.Image.MAX_IMAGE_PIXELS == original_limit
"""
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=REPOSITORY_ROOT, check=True)
    assert not [path for path in tmp_path.rglob("*") if "microsoft" in path.name.lower()]


@pytest.mark.parametrize("package", ["runtime", "calib", "export", "train", "benchmarks"])
def test_package_import_disables_telemetry(package):
    program = (
        f"import os, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['HF_HUB_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env={}, cwd=REPOSITORY_ROOT).split() == [b"1", b"1"]

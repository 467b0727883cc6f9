"""Tests of the cause and remedy fields of deployment errors."""

import pytest

from export.jetson import validation
from export.jetson.remote import SshClient
from runtime.backends import selector
from runtime.common.errors import UserError


def test_gpu_error_retains_cause_that_contains_semicolon(monkeypatch):
    def raise_error():
        raise UserError("libnvinfer.so; version 10 is missing", "use pip")

    monkeypatch.setattr(selector.nvidia, "get_gpu_name", lambda: "Orin")
    monkeypatch.setattr(selector.nvidia, "get_tensorrt_name", raise_error)
    with pytest.raises(UserError) as error:
        validation.require_platform(allow_cpu=False)
    assert error.value.cause.endswith("Orin is idle because libnvinfer.so; version 10 is missing")
    assert "pip" not in str(error.value)


@pytest.mark.parametrize(
    ("exit_code", "line", "cause", "remedy"),
    [
        (255, "Permission denied (publickey)", "it accepts none of your SSH keys", "run ssh-copy-id board"),
        (255, "Connection refused", "Connection refused", "check that ssh board works"),
        (1, "sudo: no; never", "sudo: no; never", "check the password, and that this user may use sudo"),
    ],
)
def test_ssh_error_has_cause_and_remedy(exit_code, line, cause, remedy):
    error = SshClient("board")._create_error(exit_code, [line])
    assert (error.cause, error.remedy) == (cause, remedy)

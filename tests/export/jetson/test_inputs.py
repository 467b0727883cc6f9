"""Tests of secrets files, inventory files and deploy arguments, which are validated before ssh starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from export.jetson.inventory import BoardConfig, load_inventory
from runtime import UserError
from runtime.config.secrets_file import read_secrets
from tests.support.commands import get_error_line, run_module


def parse_secrets(directory, content):
    (directory / "secrets.env").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_secrets(directory / "secrets.env")


def test_secrets_parser_handles_bom_comments_export_and_quotes(tmp_path):
    text = "\ufeff# cameras\r\n\r\nexport A=x#y=z \r\n B = 'p #q' \r\nC=\"$\\n\"\nD=\n"
    assert parse_secrets(tmp_path, text) == {"A": "x#y=z", "B": "p #q", "C": "$\\n", "D": ""}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0")))
def test_quoted_secret_round_trips(tmp_path_factory, value):
    assert parse_secrets(tmp_path_factory.mktemp("secrets"), f"A='{value}'") == {"A": value}


@pytest.mark.parametrize(
    "content",
    ["hunter2", "A: hunter2", "A='hunter2", "A=hunter2 # note", "A=1\nA=hunter2", "A=hunter2".encode("utf-16")],
)
def test_malformed_secret_is_rejected_without_leaking_value(tmp_path, content):
    with pytest.raises(UserError, match=r"line \d|UTF-8") as error:
        parse_secrets(tmp_path, content)
    assert "hunter2" not in str(error.value)


def test_inventory_paths_are_relative_to_inventory_file(tmp_path):
    (tmp_path / "boards.yaml").write_text("boards:\n  a@north:\n    site: sites/north.yaml\n  a@south:\n")
    boards = load_inventory(tmp_path / "boards.yaml")
    assert boards == {"a@north": BoardConfig(site=tmp_path / "sites/north.yaml"), "a@south": BoardConfig()}


@pytest.mark.parametrize(
    ("inventory", "options", "message"),
    [
        ("- a@board", [], "expected 'boards:'"),
        ("version: 2\nboards: {a@board: }", [], "upgrade l2hcount"),
        ("boards: {a@board: {secret: a.env}}", [], "did you mean 'secrets'"),
        ("boards: {a@board: , b@board: {site: absent.yaml}}", [], "absent.yaml"),
        ("boards: {a@board: {model: absent.onnx}}", [], "no model file"),
        ("boards: {-oProxyCommand=true: }", [], "not an SSH destination"),
        ("boards: {a@board: }", ["b@board"], "it lists a@board"),
        ("boards: {a@board: }", ["--site-only"], "no file to upload"),
        ("boards: {a@board: }", ["--bundle", "boards.yaml"], "not a bundle"),
        ("boards: {a@board: {model: a.onnx}}", ["--bundle", "b.tar.gz"], "its own model"),
    ],
)
def test_invalid_input_aborts_deploy_before_connecting(tmp_path, inventory, options, message):
    (tmp_path / "boards.yaml").write_text(inventory)
    process = run_module("export.deploy", "--inventory=boards.yaml", *options, cwd=tmp_path, env={"PATH": ""})
    assert message in get_error_line(process)
    assert process.stdout == ""

"""Tests of YAML parsing, settings validation and atomic writes."""

import os
from typing import Literal

import pytest

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.schema import StrictSettings, read_yaml, validate_settings
from runtime.common.yaml_loader import parse_yaml


class ExampleCameraConfig(StrictSettings):
    source: str


class ExampleSiteConfig(StrictSettings):
    cameras: dict[str, ExampleCameraConfig]


def test_unknown_key_error_suggests_closest_key():
    with pytest.raises(UserError, match=r"site: cameras\.door\.Sorce: unknown key; did you mean 'source'"):
        validate_settings(ExampleSiteConfig, {"cameras": {"door": {"Sorce": "demo"}}}, "site")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_yaml_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("name: Entrée\r\n\r\nsize: 2\r\n".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"name": "Entrée", "size": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a: 1\na: 2", "line 2: 'a' appears twice"), (b"a:\n\tb: hunter2", "line 2"), (b"a: \xe9", "save it as UTF-8")],
)
def test_yaml_error_has_line_number_without_content(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message) as raised:
        read_yaml(tmp_path / "a.yaml")
    assert "hunter2" not in str(raised.value)


def test_atomic_write_preserves_content_on_failure_and_permissions_on_success(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_bytes(b"old")
    path.chmod(0o640)
    with pytest.raises(TypeError):
        write_atomically(path, None)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)


@pytest.mark.parametrize("existing_mode", [None, 0o644])
def test_private_file_is_unreadable_by_others_while_it_is_written(tmp_path, monkeypatch, existing_mode):
    path = tmp_path / "site.secrets.env"
    if existing_mode:
        path.touch(existing_mode)
    synced_modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_modes.append(os.fstat(descriptor).st_mode & 0o777))
    write_atomically(path, b"secret", is_private=True)
    assert synced_modes[0] == path.stat().st_mode & 0o777 == 0o600


class ScalarSettings(StrictSettings):
    above: float = 0
    hold_s: float = 0
    rotate: Literal[0, 90] = 0
    corner: tuple[float, float] = (0, 0)
    loop: bool = False
    text: str = ""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("above: 0400", 400),
        ("above: 1.50", 1.5),
        ("above: .5", 0.5),
        ("above: 1e3", 1000),
        ("above: 1_000", 1000),
        ("above: 0x10", 16),
        ("hold_s: 1:30", 90),
        ("rotate: +90", 90),
        ("corner: [0.10, 010]", (0.1, 10)),
        ("loop: Yes", True),
        ("loop: off", False),
        ("text: 2024-13-45", "2024-13-45"),
        ("text: 16:9", "16:9"),
        ("text: 010", "010"),
        ("text: !!str 10", "10"),
        ("text: 'no'", "no"),
    ],
)
def test_scalar_is_converted_according_to_field_type(line, expected):
    assert (
        getattr(validate_settings(ScalarSettings, parse_yaml(line, "file"), "file"), line.partition(":")[0]) == expected
    )


@pytest.mark.parametrize("line", ["above: yes", "above: 1:30", "above: .inf", "corner: [on, 1]", "rotate: no"])
def test_numeric_field_rejects_non_numeric_value(line):
    with pytest.raises(UserError, match=f"file: {line.partition(':')[0]}"):
        validate_settings(ScalarSettings, parse_yaml(line, "file"), "file")


def test_keys_are_parsed_as_literal_strings():
    names = ["1.1", "1.10", "010", "8", "no", "null", "12:30", "2024-13-45"]
    assert list(parse_yaml("\n".join(f"{name}: 1" for name in names), "file")) == names


def test_anchors_and_merge_keys_are_resolved():
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  y: 3\n  <<: [*a, *b]"
    assert parse_yaml(text, "file")["c"] == {"x": 1, "y": 3, "z": 2}


def test_flow_mapping_accepts_colon_without_space():
    assert parse_yaml('a: {b:[[0,1]], "c":2, d:{e: 1}, f:}', "file") == {
        "a": {"b": [[0, 1]], "c": 2, "d": {"e": 1}, "f": None}
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: {source: rtsp://camera/live?channel=1}", {"a": {"source": "rtsp://camera/live?channel=1"}}),
        ('{\n\t"a": [1,\t2]\n}', {"a": [1, 2]}),
        ("a: &entrée.v2 1\nb: *entrée.v2", {"a": 1, "b": 1}),
        ("a: &x 1\nb: &x 2\nc: *x", {"a": 1, "b": 2, "c": 2}),
    ],
    ids=["query in flow mapping", "tabs in flow mapping", "non-ASCII anchor", "redefined anchor"],
)
def test_yaml_1_2_syntax_is_accepted(text, expected):
    assert parse_yaml(text, "file") == expected


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    "text",
    ["a: " + "[" * 600 + "]" * 600, "a: &a [*a]", ALIAS_BOMB, "%YAML 1.7\n---\na: 1", 'a: "\\UFFFFFFFF"', "[a]: 1"],
    ids=["deep", "circular", "bomb", "version", "escape", "list as key"],
)
def test_pathological_yaml_raises_single_line_error(text):
    with pytest.raises(UserError, match=r"^file[^\n]+; "):
        parse_yaml(text, "file")

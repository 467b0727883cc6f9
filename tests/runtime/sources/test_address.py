"""Tests of source string parsing and credential redaction."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runtime.common.errors import UserError
from runtime.sources import is_live_source
from runtime.sources.address import parse_source, redact_source


@pytest.mark.parametrize(
    ("text", "expected_kind", "expected_is_live"),
    [
        ("0", "usb", True),
        ("/dev/video2", "usb", True),
        ("csi://1", "csi", True),
        ("RTSP://camera/main", "network", True),
        ("https://camera/video", "network", True),
        ("rtmp://server/live/a", "network", True),
        ("srt://server:9000?streamid=a", "network", True),
        ("demo", "file", False),
        ("clip.mp4", "file", False),
        (".", "folder", False),
    ],
)
def test_parse_source_detects_kind_and_liveness(text, expected_kind, expected_is_live):
    assert (parse_source(text).kind, is_live_source(text)) == (expected_kind, expected_is_live)


@settings(max_examples=200)
@given(st.text("ab1@:/#?&=+ !\"'\\[]é", min_size=1))
def test_literal_password_is_preserved_in_target_and_redacted_in_label(password):
    # A password that resembles a path with a query is rejected as ambiguous, which another test covers.
    assume(not re.search(r"/[^@]*[?&]\w+=", password))
    source = parse_source(f"rtsp://admin:{password}@10.0.0.9:554/main?channel=1")
    url = urlsplit(source.target)
    assert (unquote(url.password), url.hostname, url.path, url.query) == (password, "10.0.0.9", "/main", "channel=1")
    assert source.label == "rtsp://10.0.0.9:554/main"
    assert "admin" not in repr(source)


def test_variable_value_is_encoded_and_literal_escape_is_preserved(monkeypatch):
    monkeypatch.setenv("SECRET", "a%41@")
    assert parse_source("rtsp://u:${SECRET}@cam/").target == "rtsp://u:a%2541%40@cam/"
    assert parse_source("rtsp://u:a%40b@cam/").target == "rtsp://u:a%40b@cam/"


def test_entire_url_can_come_from_environment_variable(monkeypatch):
    monkeypatch.setenv("URL", "rtsp://u:p#@cam/token")
    source = parse_source("${URL}")
    assert (source.target, source.label) == ("rtsp://u:p%23@cam/token", "${URL}")


def test_at_sign_in_path_is_not_parsed_as_credentials():
    assert parse_source("http://10.0.0.9:8080/cam@2x.mjpg").target == "http://10.0.0.9:8080/cam@2x.mjpg"


@pytest.mark.parametrize(
    "text",
    [
        "http://cam/video.cgi?user=admin&pwd=hunter2",
        "rtsp://cam:554/user=admin&password=hunter2&channel=1",
        "srt://cam:9000?passphrase=hunter2",
        "rtsp:/admin:hunter2@cam/main",
        "admin:hunter2@cam/main",
        "rtps://admin:hunter2@cam/main",
        "rtsp://admin:hunter2/main",
        "http://cam:80/video.cgi?user=admin&pwd=a@hunter2",
        "rtsp://admin:pw@cam/video?pwd=a@hunter2",
    ],
)
def test_redact_source_removes_secrets_from_credentials_path_and_query(text):
    assert "hunter2" not in redact_source(text)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("csi://x", "csi://0"),
        ("ftp://host/a", "SRT or HTTP"),
        ("rtsp://", "missing or ambiguous host"),
        ("rtsp://admin:/?a=@camera/main", "missing or ambiguous host"),
        ("rtsp://u:${UNSET_}@h", "UNSET_"),
    ],
)
def test_invalid_source_raises_descriptive_error(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_source(text)


def test_port_above_65535_is_rejected():
    assert parse_source("rtsp://viewer:99999@127.0.0.1:65535/a").kind == "network"
    with pytest.raises(UserError, match="port above 65535"):
        parse_source("rtsp://127.0.0.1:99999/a")


def test_password_that_resembles_path_and_query_must_be_encoded_or_come_from_variable(monkeypatch):
    with pytest.raises(UserError, match=r"ambiguous.*percent-encode"):
        parse_source("rtsp://viewer:a/b?c=d@127.0.0.1/live")
    monkeypatch.setenv("PASSWORD", "a/b?c=d")
    for password in ("a%2Fb%3Fc%3Dd", "${PASSWORD}"):
        source = parse_source(f"rtsp://viewer:{password}@127.0.0.1/live")
        assert source.target == "rtsp://viewer:a%2Fb%3Fc%3Dd@127.0.0.1/live"

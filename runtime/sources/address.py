"""Parses source strings, and redacts their credentials for display."""

import argparse
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote_to_bytes, urlsplit

from runtime.common.errors import UserError

SourceKind = Literal["usb", "csi", "network", "file", "folder"]

ENV_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)\}")
TLS_SCHEMES = ("rtsps", "rtmps", "https")
_DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322, "rtmp": 1935, "rtmps": 443, "http": 80, "https": 443}
_MAX_PORT = 65535
_SUPPORTED_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "http", "https")
_HOST_AND_PATH_PATTERN = re.compile(r"([^:@/]+|(localhost|[\w-]+(\.[\w-]+)+):\d+)/")
_HOST_PATTERN = re.compile(r"(\[[^\]]+\]|[^:/?#\s]+)(:(\d+|\$\{\w+\}))?([/?#]|$)")
_SOURCE_REMEDY = (
    "use a camera index, /dev/videoN, csi://N, an RTSP, RTMP, SRT or HTTP URL, a video, a directory of images, or demo"
)


@dataclass(frozen=True)
class Source:
    """The parsed address of a camera, video file or directory of images."""

    kind: SourceKind
    label: str
    """The address without credentials, which is safe to display."""
    target: str = field(repr=False)
    """The path, sensor index or URL to open. A URL may contain a password."""

    @property
    def is_live(self) -> bool:
        return self.kind not in ("file", "folder")


def parse_source(text: str, base_directory: Path = Path(), secrets: Mapping[str, str] | None = None) -> Source:
    """Parse the source string `text` without opening the source.

    Each `${NAME}` is replaced from `secrets` or the environment. A relative path is resolved against `base_directory`.
    """
    text = text.strip()
    label = redact_source(text)
    if "://" not in text:
        text = expand_env_variables(text, secrets)
    scheme, separator, remainder = text.partition("://")
    if separator:
        return _parse_url(scheme.lower(), remainder, label, secrets)
    if text.isdecimal():
        return Source("usb", label, f"/dev/video{int(text)}")
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return Source("usb", label, text)
    if text.lower() == "demo":
        return Source("file", "demo", str(Path(__file__).with_name("demo.mp4")))
    if not text:
        raise UserError("the source is empty", _SOURCE_REMEDY)
    path = (base_directory / Path(text).expanduser()).absolute()
    return Source("folder" if path.is_dir() else "file", label, str(path))


def check_source_exists(source: Source) -> None:
    """Raise `UserError` if `source` is a file, directory or USB camera that does not exist."""
    if source.kind == "usb" and not Path(source.target).exists():
        available_devices = ", ".join(sorted(map(str, Path("/dev").glob("video*"))))
        remedy = f"try one of {available_devices}" if available_devices else "connect one, or try --camera demo"
        raise UserError(f"there is no camera at {source.target}", remedy)
    if not source.is_live and not Path(source.target).exists():
        raise UserError(f"{source.label} does not exist", _SOURCE_REMEDY)


def expand_env_variables(text: str, secrets: Mapping[str, str] | None = None) -> str:
    """Replace each `${NAME}` in `text` from `secrets` or the environment. Raise `UserError` if one is not set."""
    return ENV_VARIABLE_PATTERN.sub(lambda match: _get_env_variable(match[1], secrets), text)


def redact_source(text: str) -> str:
    """Remove the parts of the source string `text` that can hold secrets: credentials, query and `key=value` paths."""
    scheme, separator, remainder = text.partition("://")
    if not separator:
        return re.sub(r"^.*:.*@", "***@", text)  # This may be a URL with a mistyped scheme.
    credentials, location = _split_credentials(remainder)
    if not _has_unambiguous_host(credentials, location):
        return f"{scheme}://***"
    return f"{scheme}://" + re.split(r"[?#]|(?<=/)[^/?#]*=", location)[0]


def parse_fingerprint(text: str) -> str:
    """Return the SHA-256 certificate fingerprint `text` as lowercase hexadecimal digits without separators."""
    digits = re.sub(r"[:\s]", "", text).lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise argparse.ArgumentTypeError(f"expected a SHA-256 fingerprint of 64 hexadecimal digits, got {text!r}")
    return digits


def get_host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]


def _get_env_variable(name: str, secrets: Mapping[str, str] | None) -> str:
    if secrets and name in secrets:
        return secrets[name]
    if not os.environ.get(name):
        raise UserError(f"the environment variable {name} is not set", "export it before starting")
    return os.environ[name]


def _split_credentials(remainder: str) -> tuple[str, str]:
    """Split `user:password@host/path` at the last @, so that the password may contain any punctuation."""
    if _HOST_AND_PATH_PATTERN.match(remainder):
        return "", remainder
    credentials, _, location = remainder.rpartition("@")
    return credentials, location


def _has_unambiguous_host(credentials: str, location: str) -> bool:
    """Return whether `location` starts with a host, and the @ that precedes it is not part of a query."""
    return bool(_HOST_PATTERN.match(location)) and not re.search(r"/[^@]*[?&]\w+=", credentials)


def _encode_credential(credential: str, secrets: Mapping[str, str] | None) -> str:
    """Percent-encode a user name or password. Existing %XX escapes are preserved, and variable values are literal."""
    parts = ENV_VARIABLE_PATTERN.split(credential)  # The odd indexes hold variable names.
    raw_parts = [
        os.fsencode(_get_env_variable(part, secrets)) if index % 2 else unquote_to_bytes(part)
        for index, part in enumerate(parts)
    ]
    return quote(b"".join(raw_parts), safe="")


def _parse_url(scheme: str, remainder: str, label: str, secrets: Mapping[str, str] | None) -> Source:
    if scheme == "csi":
        if not remainder.isdecimal():
            raise UserError(f"{label} has no sensor index", "use csi://0 or csi://1")
        return Source("csi", label, str(int(remainder)))
    if scheme not in _SUPPORTED_SCHEMES:
        raise UserError(f"{label} has an unsupported URL scheme", _SOURCE_REMEDY)
    credentials, location = _split_credentials(remainder)
    if not _has_unambiguous_host(credentials, location):
        raise UserError(
            f"{label} has a missing or ambiguous host",
            f"write {scheme}://user:password@host:port/path, percent-encode the password, and write any later @ as %40",
        )
    encoded_credentials = (_encode_credential(credential, secrets) for credential in credentials.split(":", 1))
    user_info = ":".join(encoded_credentials) + "@" if credentials else ""
    location = quote(expand_env_variables(location, secrets), safe="%/:?#[]@!$&'()*+,;=")
    if (host_match := _HOST_PATTERN.match(location)) and int(host_match[3] or 0) > _MAX_PORT:
        raise UserError(f"{label} has a port above {_MAX_PORT}", "check the port")
    return Source("network", label, f"{scheme}://{user_info}{location}")

"""Redaction of passwords in messages and logs, and disabling of the telemetry in dependencies."""

import logging
import os
import re
import sys

# Every quantifier that can be tried at many positions is bounded, so that matching takes linear time.
_SCHEME = r"\b[A-Za-z][\w+.-]{1,20}:/{1,3}"  # pathlib collapses a URL's two slashes into one
_HOST_AND_PORT = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:]+\]):\d+(?:[/\s]|$)"
_PLACEHOLDER = r"(?:password|PASSWORD|\$\{\w+\})@"
_PASSWORD = r"(?:(?:(?![;:] )[^\n@]){0,100}\s)??\S{0,2000}@"  # may contain spaces, but not '; ' or ': '
_LOGIN = re.compile(
    rf"(?P<scheme>{_SCHEME})(?!{_HOST_AND_PORT})(?P<login>[^\s:/]*:(?!{_PLACEHOLDER}|\d+\s){_PASSWORD})"
    r"(?P<location>[^\s'\"]*)"
)
_LOGIN_WITHOUT_SCHEME = re.compile(rf"(?<![^\s'\"=(])[\w.@%-]+:(?!/|{_PLACEHOLDER})\S{{1,500}}@(?=[\w\[])")
_URL = re.compile(rf"{_SCHEME}\S*[^\s'\";:,)]")
_QUERY = re.compile(r"=(?!\$\{\w+\}$).*")
_PASSWORD_WITHOUT_HOST = re.compile(rf"^({_SCHEME}[^\s:/\[]+:)(?!(?:\d+|port|PORT|\$\{{\w+\}})(?:\W|$)|$)[^@]*$")


def redact_passwords(text: str) -> str:
    """Return `text` with the credentials and query values of its URLs replaced by "***".

    Placeholders, such as user:password@host and user:${VARIABLE}@host, are retained.
    """
    if "@" in text:
        text = _LOGIN_WITHOUT_SCHEME.sub("***@", _LOGIN.sub(_redact_login, text))
    return _URL.sub(lambda url: _PASSWORD_WITHOUT_HOST.sub(r"\1***", _QUERY.sub("=***", url[0], count=1)), text)


def _redact_login(url: re.Match[str]) -> str:
    is_at_sign_in_query = re.search(r"[?&]\w+=", url["login"].partition("/")[2])
    return f"{url['scheme']}***" if is_at_sign_in_query else f"{url['scheme']}***@{url['location']}"


def disable_loggers(*names: str) -> None:
    """Disable the loggers `names` and their children, for libraries that log the paths of secret URLs."""
    for name in names:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def disable_telemetry() -> None:
    """Set the telemetry opt-out variables of ONNX Runtime and huggingface_hub, unless the user has set them.

    Both libraries read these variables at import time.
    """
    is_set_by_user = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not is_set_by_user and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()  # the only option left if it was imported first

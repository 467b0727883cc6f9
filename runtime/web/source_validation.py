"""Validation of camera sources that are entered through the API.

The right to edit settings must not give access to the device's files or environment variables.
"""

import re
from urllib.parse import quote, unquote

from runtime.common.errors import UserError
from runtime.config.saving import TextWithSecrets, generate_variable_name
from runtime.sources.address import check_source_exists, parse_source, redact_source

DEMO_SOURCE = "demo"

_DEVICE_PATTERN = re.compile(r"[0-9]{1,3}|/dev/video[0-9]{1,3}")
_MAX_SOURCE_LENGTH = 2000


def build_camera_source(address: str, user: str = "", password: str = "") -> str:
    """Return the source to save for `address`, `user` and `password`, with variables in place of its secrets.

    The result depends only on the arguments, so a stored password is never sent to a new address. Error messages
    omit `address`, because it may contain a password.
    """
    address = address.strip()
    if address.lower() == DEMO_SOURCE:
        return DEMO_SOURCE
    if "${" in address:
        raise UserError(
            "the address contains ${NAME}, which is allowed only in the site file", "enter the address itself"
        )
    if not (_DEVICE_PATTERN.fullmatch(address) or "://" in address):
        raise UserError(
            "this is not a camera address", "give a URL such as rtsp://192.0.2.11/stream1, 0 for USB, or demo"
        )
    if len(address + user + password) > _MAX_SOURCE_LENGTH:
        raise UserError(
            f"the address, user and password exceed {_MAX_SOURCE_LENGTH} characters in total", "shorten them"
        )
    source = parse_source(address)
    check_source_exists(source)
    url = source.target
    if user or password:
        scheme, _, location = source.target.partition("://")
        has_credentials = "@" in location.partition("/")[0]
        if source.kind != "network" or has_credentials or not user:
            raise UserError(
                "user and password cannot be added to this address",
                "give a user name, and a network address that contains no credentials",
            )
        url = f"{scheme}://{quote(user, safe='')}:{quote(password, safe='')}@{location}"
    elif source.kind != "network" or redact_source(address) == address:
        return address
    return _replace_secrets_with_variables(url)


def _replace_secrets_with_variables(url: str) -> TextWithSecrets:
    """Return the percent-encoded `url` with variables for its password and for the path or query that is redacted."""
    secrets = {}

    def create_variable(value: str) -> str:
        name = generate_variable_name()
        secrets[name] = value
        return f"${{{name}}}"

    scheme, _, remainder = url.partition("://")
    credentials = remainder.partition("/")[0].rpartition("@")[0]
    location = remainder.removeprefix(f"{credentials}@") if credentials else remainder
    public_length = len(redact_source(url).partition("://")[2])
    if location[public_length:].startswith(("?", "#")):
        public_length += 1
    if location[public_length:]:
        location = location[:public_length] + create_variable(location[public_length:])
    user, separator, password = credentials.partition(":")
    if password:
        credentials = f"{user}:{create_variable(unquote(password, errors='surrogateescape'))}"
    elif user:  # A user name without a password may be an access token.
        credentials = create_variable(unquote(user, errors="surrogateescape")) + separator
    return TextWithSecrets(f"{scheme}://{credentials}{'@' if credentials else ''}{location}", secrets)

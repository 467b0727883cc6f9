"""Expansion of the `${NAME}` variables in a site file's values.

A variable comes from the environment or, if it is not set there, from the site's secrets file. Ordinary values are
expanded when the file is loaded. Sources and credentials are expanded when they are used, so that a site can be
validated without its secrets, and so that a message can show the reference instead of the value.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationInfo

from runtime.common.errors import SettingsError
from runtime.sources.address import ENV_VARIABLE_PATTERN, Source, expand_env_variables, parse_source

_KeyPath = tuple[str, ...]

_SECRET_KEYS = ("source", "username", "password", "url", "token", "view_token")
_SECTIONS_THAT_REFER_TO_NAMES = {"groups", "occupancy", "alarms"}


class _BoundSecret(SecretStr):
    """A secret with the values of the variables that it takes from the secrets file.

    The values take part in comparisons, so that a changed password restarts the camera or output that uses it.
    """

    def __init__(self, text: str, secrets: Mapping[str, str]) -> None:
        super().__init__(text)
        self.secrets = secrets

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BoundSecret) and super().__eq__(other) and self.secrets == other.secrets

    __hash__ = SecretStr.__hash__


def bind_secrets(secret: SecretStr, info: ValidationInfo) -> SecretStr:
    """Attach to `secret` the variables that it needs from the secrets file, which is the validation's context."""
    text, available_secrets = secret.get_secret_value(), info.context or {}
    names = [name for name in ENV_VARIABLE_PATTERN.findall(text) if not os.environ.get(name)]
    secrets = {name: available_secrets[name] for name in names if available_secrets.get(name)}
    return _BoundSecret(text, secrets) if secrets else secret


def get_bound_secrets(secret: SecretStr) -> Mapping[str, str]:
    """Return the variables that `secret` takes from the secrets file."""
    return secret.secrets if isinstance(secret, _BoundSecret) else {}


def resolve_secret(secret: SecretStr) -> str:
    """Return the text of `secret` with its variables expanded. Raise `UserError` if one is not set."""
    return expand_env_variables(secret.get_secret_value(), get_bound_secrets(secret))


def resolve_source(secret: SecretStr, base_directory: Path = Path()) -> Source:
    """Parse the address `secret` as `parse_source` does, with the variables from the secrets file too."""
    return parse_source(secret.get_secret_value(), base_directory, get_bound_secrets(secret))


def expand_variables(values: Any, origin: object, secrets: Mapping[str, str], allow_unset: bool = False) -> Any:
    """Return the parsed site file `values` with the variables expanded in all values except sources and credentials.

    A variable that is unset or empty raises a `SettingsError` that names `origin`, or is left as it is if
    `allow_unset` is true.
    """

    def get_value(name: str, key_path: _KeyPath) -> str:
        value = os.environ.get(name) or secrets.get(name)
        if not value and not allow_unset:
            raise create_unset_error(name, origin, key_path)
        return value or f"${{{name}}}"

    return _replace_variables(values, get_value)


def create_unset_error(name: str, origin: object, key_path: _KeyPath) -> SettingsError:
    """Return the error for the unset variable `name`, which the value at `key_path` refers to."""
    return SettingsError(
        f"the variable {name} is not set",
        "export it, or add it to the site's secrets file",
        origin=str(origin),
        key_path=key_path,
    )


def reject_new_variables(old_values: Any, new_values: Any, origin: object) -> None:
    """Raise `SettingsError` if `expand_variables` would read a variable for `new_values` but not for `old_values`.

    An edit that arrives through the API must not be able to display the device's environment.
    """
    old_names = {name for name, _ in list_variables(old_values)}
    for name, key_path in list_variables(new_values):
        if name not in old_names:
            raise SettingsError(
                "${NAME} is allowed only in the site file",
                "enter the value itself",
                origin=str(origin),
                key_path=key_path,
            )


def list_variables(values: Any) -> list[tuple[str, _KeyPath]]:
    """Return the name and the key path of each variable that `expand_variables` reads for `values`."""
    variables = []

    def record_variable(name: str, key_path: _KeyPath) -> str:
        variables.append((name, key_path))
        return ""

    _replace_variables(values, record_variable)
    return variables


def _replace_variables(values: Any, get_value: Callable[[str, _KeyPath], str]) -> Any:
    """Return a copy of `values` in which each variable is replaced by `get_value(name, key_path)`.

    The name of an entry is literal text, and so is a value that refers to that entry.
    """
    literal_names = {key for key in _iterate_keys(values) if ENV_VARIABLE_PATTERN.search(key)}

    def replace_in_value(value: Any, key_path: _KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: replace_in_value(child, (*key_path, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [replace_in_value(item, (*key_path, str(index))) for index, item in enumerate(value)]
        if not isinstance(value, str) or not key_path or _is_secret(key_path):
            return value
        if _SECTIONS_THAT_REFER_TO_NAMES.intersection(key_path) and any(name in value for name in literal_names):
            return value
        return ENV_VARIABLE_PATTERN.sub(lambda match: get_value(match[1], key_path), value)

    return replace_in_value(values, ())


def _is_secret(key_path: _KeyPath) -> bool:
    return key_path[-1] in _SECRET_KEYS or key_path[:3] == ("outputs", "webhook", "headers")


def _iterate_keys(values: Any) -> Iterator[str]:
    if isinstance(values, dict):
        for key, child in values.items():
            yield str(key)
            yield from _iterate_keys(child)

"""Comparison of two versions of a site's settings for the audit trail, which never shows a secret."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, SecretStr

from runtime.common.errors import UserError
from runtime.config.site import SiteConfig
from runtime.config.variables import resolve_secret
from runtime.sources.address import redact_source

HIDDEN_VALUE = "***"

_KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class SettingNode:
    """One setting or section, in a form that may be saved and shown. The field names are keys of a state file."""

    value: Any = None
    """The JSON value of a setting, or the text that replaces a hidden one."""
    digest: str | None = None
    """The digest of a hidden value, which shows only whether it has changed."""
    children: "dict[str, SettingNode] | None" = None
    is_explicit: bool = False
    """Whether the site file has the key. A default that differs between two releases is not a change."""

    def format_value(self) -> str | None:
        """Return the value as text, with a section as the JSON of its explicit keys, or None if it is not set."""
        value = self._to_json_value()
        return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def _to_json_value(self) -> Any:
        if self.children is None:
            return self.value
        return {key: child._to_json_value() for key, child in self.children.items() if child.is_explicit}


class SettingChange(NamedTuple):
    """The text of a setting before and after a change, with None where it is not set."""

    key_path: _KeyPath
    old_value: str | None
    new_value: str | None


def build_settings_tree(site: SiteConfig) -> SettingNode:
    """Return the settings of `site`, with each secret and each value that uses a variable hidden."""
    return _build_node(site, site.model_dump(), (), site.get_variable_names(), is_explicit=True)


def iterate_changes(old: SettingNode, new: SettingNode, key_path: _KeyPath = ()) -> Iterator[SettingChange]:
    """Yield each difference between two trees. A section that is added or removed is one change."""
    if old == new:
        return
    if old.children is not None and new.children is not None:
        for key in old.children | new.children:
            old_child, new_child = old.children.get(key, SettingNode()), new.children.get(key, SettingNode())
            yield from iterate_changes(old_child, new_child, (*key_path, key))
    elif old.is_explicit or new.is_explicit:
        change = SettingChange(key_path, old.format_value(), new.format_value())
        if change.old_value != change.new_value or old.digest != new.digest:
            yield change


def _build_node(
    value: Any, dumped_value: Any, key_path: _KeyPath, variable_names: Mapping[_KeyPath, list[str]], is_explicit: bool
) -> SettingNode:
    """Return the node for the validated `value`, whose serialized form is `dumped_value`."""
    if isinstance(value, SecretStr):
        text = _format_source(value) if key_path[-1] == "source" else HIDDEN_VALUE
        return SettingNode(text, _compute_digest(key_path, _read_secret(value)), is_explicit=is_explicit)
    if isinstance(value, BaseModel | dict):
        explicit_keys = value.model_fields_set if isinstance(value, BaseModel) else value
        children = {
            key: _build_node(child, dumped_value[key], (*key_path, key), variable_names, key in explicit_keys)
            for key, child in dict(value).items()
        }
        return SettingNode(children=children, is_explicit=is_explicit)
    json_value = _convert_to_json(dumped_value)
    if names := variable_names.get(key_path):
        text = f"{HIDDEN_VALUE} (uses {', '.join(f'${{{name}}}' for name in dict.fromkeys(names))})"
        return SettingNode(text, _compute_digest(key_path, json_value), is_explicit=is_explicit)
    return SettingNode(json_value, is_explicit=is_explicit)


def _convert_to_json(value: Any) -> Any:
    """Return `value` as JSON data, with whole numbers as integers and text that can be encoded as UTF-8."""
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def _format_source(source: SecretStr) -> str:
    """Return a camera's `source`. A URL shows only its scheme and host, because its path may contain a stream key."""
    text = redact_source(source.get_secret_value())
    return str(_convert_to_json(re.sub(r"(://[^/]*)/.+", rf"\1/{HIDDEN_VALUE}", text, count=1, flags=re.DOTALL)))


def _read_secret(secret: SecretStr) -> str:
    """Return `secret` with its variables expanded, or unexpanded if one is not set."""
    try:
        return resolve_secret(secret)
    except UserError:
        return secret.get_secret_value()


def _compute_digest(key_path: _KeyPath, value: Any) -> str:
    return hashlib.sha256(ascii((key_path, value)).encode()).hexdigest()[:16]

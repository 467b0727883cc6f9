"""Parses YAML into plain Python values without lossy implicit conversions.

YAML's implicit typing would convert the name 1.10 to 1.1, 0400 to 256 and 16:9 to 969. Here every key is a string, and
a value is a number only if the conversion round-trips. `StrictSettings` converts other strings for numeric fields.
Error messages never quote the content, which may contain passwords.
"""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import RoundTripScanner

from runtime.common.errors import UserError
from runtime.common.privacy import redact_passwords

MAX_VALUE_COUNT = 1_000_000
"""The limit after alias expansion. A few lines of nested aliases can expand to billions of values."""
_VALUES_BY_KEYWORD = {
    **dict.fromkeys(("~", "null", ""), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_QUOTE_REMEDY = "put quotes around text that starts with punctuation or holds ': '"


class _FlowKeyScanner(RoundTripScanner):
    """Ends a key at the colon in {polygon:[...]} and {web:}, as YAML 1.2 specifies.

    ruamel.yaml includes that colon in the key. PyYAML is not an alternative, because it rejects other valid input: a
    "?" in a URL in a flow mapping, tabs as separators, and non-ASCII or redefined anchors.
    """

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if self.flow_level and token.value[1:].endswith(":"):
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
            self.reader.index -= 1
            self.reader.column -= 1
        return token


def create_round_trip_yaml() -> YAML:
    """Return a ruamel.yaml instance that preserves comments and accepts the same syntax as `parse_yaml`."""
    yaml = YAML(pure=True)
    yaml.Scanner = _FlowKeyScanner
    yaml.composer.warn_double_anchors = False  # the warning would quote the file
    return yaml


def parse_yaml(content: bytes | str, origin: object) -> Any:
    """Parse `content`, or raise a `UserError` that names `origin` as its source."""
    try:
        root = create_round_trip_yaml().compose(content)
        return root and _NodeConverter(origin).convert_node(root)
    except MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = f"check the indentation (spaces only) and brackets, and {_QUOTE_REMEDY}"
        raise UserError(f"{origin}{line}: this is not valid YAML", remedy) from None
    except YAMLError:
        raise UserError(f"{origin} is not UTF-8 text", "save it as UTF-8") from None
    except (AssertionError, ValueError, OverflowError):  # raised for an invalid %YAML directive or \U escape
        raise UserError(f"{origin} is not valid YAML", "check its first line and its backslashes") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply", "check its brackets and aliases") from None


class _NodeConverter:
    """Converts a YAML node graph to plain Python values, expanding aliases and merge keys."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._value_count = 0

    def convert_node(self, node: Node) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUE_COUNT:
            raise UserError(f"{self._origin} has more than {MAX_VALUE_COUNT:,} values", "check its aliases")
        if not str(node.tag).startswith(_STANDARD_TAG_PREFIX):
            raise self._create_error(node, "YAML reads a leading ! as a tag", _QUOTE_REMEDY)
        if isinstance(node, ScalarNode):
            return self._convert_scalar(node)
        if isinstance(node, MappingNode):
            return self._convert_mapping(node)
        return [self.convert_node(item) for item in node.value]

    def _convert_scalar(self, node: ScalarNode) -> Any:
        text = node.value
        if node.style:
            return text
        if node.anchor and not text:
            raise self._create_error(node, "YAML reads a leading & as an anchor", _QUOTE_REMEDY)
        if node.ctag.handle:  # an explicit standard tag, such as !!str
            return text
        if text.lower() in _VALUES_BY_KEYWORD and text in (text.lower(), text.title(), text.upper()):
            return _VALUES_BY_KEYWORD[text.lower()]
        if re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?", text):
            number = float(text) if "." in text else int(text)
            return number if str(number) == text else text
        return text

    def _convert_mapping(self, node: MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self._convert_key(key_node), self.convert_node(value_node)
            if key == "<<" and not key_node.style:
                for defaults in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(defaults, dict):
                        raise self._create_error(key_node, "<< merges keys only", "give it an alias such as *defaults")
                    merged |= defaults
            elif node.flow_style and value is None and ":" in key and not key_node.style:
                raise self._create_error(key_node, "a key runs into its value", "put a space after the colon")
            elif "://" in key and redact_passwords(key) != key:
                raise self._create_error(
                    key_node, "a name may not hold a login or query", "put the address after 'source:'"
                )
            elif key in explicit:
                raise self._create_error(key_node, f"{key!r} appears twice", "rename or remove one")
            else:
                explicit[key] = value
        return merged | explicit

    def _convert_key(self, node: Node) -> str:
        if not isinstance(node, ScalarNode) or not str(node.tag).startswith(_STANDARD_TAG_PREFIX):
            raise self._create_error(node, "a key must be plain text", _QUOTE_REMEDY)
        return str(node.value)

    def _create_error(self, node: Node, cause: str, remedy: str) -> UserError:
        return UserError(f"{self._origin} line {node.start_mark.line + 1}: {cause}", remedy)

"""Editing of a site file that preserves its comments, key order, indentation, line endings and encoding."""

import codecs
import contextlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, TypeAlias

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString
from ruamel.yaml.tokens import CommentToken

from runtime.common.errors import SettingsError, UserError
from runtime.common.yaml_loader import create_round_trip_yaml, parse_yaml
from runtime.config.loading import validate_site
from runtime.config.site import SiteConfig
from runtime.config.variables import reject_new_variables

NOT_SAVED_ORIGIN = "not saved"

_BYTE_ORDER_MARK = "\ufeff"
_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}

# ruamel.yaml stores the comments of each entry in a list of four slots.
_COMMENT_SLOT_COUNT = 4
_AFTER_ITEM_SLOT = 0
_BEFORE_ENTRY_SLOT = 1
_AFTER_VALUE_SLOT = 2
_BEFORE_VALUE_SLOT = 3


@dataclass(frozen=True)
class RenameKey:
    """The last element of a key path that renames the entry `name` to the change's value, or removes it for None.

    All renames are applied first and simultaneously. Their key paths use the old names, and the key paths of the other
    changes use the new names.
    """

    name: str


SiteChanges: TypeAlias = Mapping[tuple[Any, ...], Any]
"""New values by key path, such as `("cameras", "east", "zones")`. None or an empty dict removes the key."""


def apply_changes(
    content: bytes, changes: SiteChanges, secrets: Mapping[str, str] | None = None
) -> tuple[bytes, SiteConfig]:
    """Apply `changes` to the site file `content`, and return the new content and the site that it describes.

    `secrets` are the variables of the site's secrets file.

    Raises:
        SettingsError: The changed site is invalid, or the edited text would describe a different site.
    """
    renames_and_removals = {
        (*key_path[:-1], key_path[-1].name): new_name
        for key_path, new_name in changes.items()
        if isinstance(key_path[-1], RenameKey)
    }
    renames = {key_path: name for key_path, name in renames_and_removals.items() if name is not None}
    removals = {key_path: None for key_path in renames_and_removals if key_path not in renames}
    assignments = {key_path: value for key_path, value in changes.items() if not isinstance(key_path[-1], RenameKey)}

    original_values = parse_yaml(content, NOT_SAVED_ORIGIN)
    values_after_removals = _assign_values(original_values, removals)
    values_after_renames = _rename_keys_in_values(values_after_removals, renames)
    final_values = _assign_values(values_after_renames, assignments)
    reject_new_variables(original_values, final_values, NOT_SAVED_ORIGIN)
    expected_site = validate_site(final_values, NOT_SAVED_ORIGIN, secrets or {})

    encoding = _UTF16_ENCODINGS.get(content[:2], "utf-8")
    original_text = content.decode(encoding)
    text = original_text.lstrip(_BYTE_ORDER_MARK).replace("\r\n", "\n")
    try:
        text = _rewrite_text(text, original_values, values_after_removals)
        text = _rename_keys_in_text(text, renames)
        text = _rewrite_text(text, values_after_renames, final_values)
        actual_site = validate_site(parse_yaml(text, NOT_SAVED_ORIGIN), NOT_SAVED_ORIGIN, secrets or {})
    except (YAMLError, UserError, LookupError):
        actual_site = None
    if actual_site != expected_site:
        raise SettingsError(
            "these settings are shared through a YAML anchor", "write them out in full", origin=NOT_SAVED_ORIGIN
        )
    if original_text.startswith(_BYTE_ORDER_MARK):
        text = _BYTE_ORDER_MARK + text
    if "\r\n" in original_text:
        text = text.replace("\n", "\r\n")
    return text.encode(encoding), expected_site


def _assign_values(values: Any, changes: SiteChanges) -> Any:
    for key_path, value in changes.items():
        values = _assign_value(values, key_path, value)
    return values


def _assign_value(values: Any, key_path: Sequence[str], value: Any) -> dict[str, Any]:
    """Return a copy of the nested dict `values` with `value` at `key_path`. None or an empty dict removes the key."""
    key, *remaining_keys = key_path
    updated = dict(values or {})
    if remaining_keys:
        updated[key] = _assign_value(updated.get(key), remaining_keys, value)
    elif value in (None, {}):
        updated.pop(key, None)
    else:
        updated[key] = value
    return updated


def _rename_keys_in_values(values: Any, renames: SiteChanges, parent_path: tuple[str, ...] = ()) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        renames.get((*parent_path, key), key): _rename_keys_in_values(child, renames, (*parent_path, key))
        for key, child in values.items()
    }


def _rename_keys_in_text(text: str, renames: SiteChanges) -> str:
    """Replace only the characters of each renamed key, so that its entry retains its position and comments."""
    root = create_round_trip_yaml().compose(text)
    replacements = []
    for key_path, new_name in renames.items():
        node = root
        for key in key_path:
            key_node, node = {pair[0].value: pair for pair in node.value}[key]
        replacements.append((key_node.start_mark.index, key_node.end_mark.index, new_name))
    for start, end, new_name in sorted(replacements, reverse=True):
        scalar = new_name if _is_plain_scalar(new_name) else json.dumps(new_name, ensure_ascii=False)
        colon = ":" if text[end - 1] == ":" else ""  # In {name:{...}}, the scanner's end mark is after the colon.
        text = text[:start] + scalar + colon + text[end:]
    return text


class _StringResolver(VersionedResolver):
    """A YAML resolver that loads every non-empty scalar as a string, so that it is written back unchanged."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, implicit if value in ("", "<<") else (False, False))


def _rewrite_text(text: str, old_values: dict[str, Any], new_values: dict[str, Any]) -> str:
    """Return the YAML `text`, which describes `old_values`, edited to describe `new_values`."""
    if old_values == new_values:
        return text
    yaml = create_round_trip_yaml()
    yaml.Resolver = _StringResolver
    yaml.preserve_quotes = True
    yaml.width = 10**6  # Disables line wrapping.
    _copy_indentation(yaml, create_round_trip_yaml().compose(text))
    document = yaml.load(text)
    trailing_comments = _update_mapping(document, old_values, new_values)
    _append_trailing_comments(document, list(document)[-1], trailing_comments)
    buffer = io.StringIO()
    yaml.dump(document, buffer)
    return buffer.getvalue()


def _copy_indentation(yaml: YAML, node: Node) -> None:
    """Configure the emitter of `yaml` with the indentation found under `node`.

    The emitter has one setting for mappings and one for sequences, so the last block of each type determines it.
    """
    if not isinstance(node, MappingNode) or node.flow_style:
        return
    for key, value in node.value:
        offset = value.start_mark.column - key.start_mark.column
        if isinstance(value, MappingNode) and not value.flow_style and not value.anchor:
            yaml.indent(mapping=offset)
        elif isinstance(value, SequenceNode) and not value.flow_style and not value.anchor:
            yaml.indent(sequence=offset + 2, offset=offset)
        _copy_indentation(yaml, value)


def _update_mapping(mapping: CommentedMap, old_values: dict[str, Any], new_values: dict[str, Any]) -> str:
    """Change `mapping` from `old_values` to `new_values`, and return the comment lines that followed it.

    ruamel.yaml attaches full-line comments to the preceding value. They are reattached to the following key, which
    they describe, so that removing an entry removes its own comments.
    """
    comment_lines = ""
    for key in _list_unmerged_keys(mapping):
        if comment_lines:
            _get_comment_slots(mapping, key)[_BEFORE_ENTRY_SLOT] = [CommentToken(comment_lines, CommentMark(0))]
        comment_lines = _detach_trailing_comments(mapping, key)
    for key in old_values.keys() - new_values.keys():
        mapping.pop(key, None)
        mapping.ca.items.pop(key, None)
    for key, value in new_values.items():
        if key not in old_values or old_values[key] != value:
            _update_entry(mapping, key, old_values.get(key), value)
    return comment_lines


def _update_entry(parent: Any, key: Any, old_value: Any, new_value: Any) -> None:
    """Set `parent[key]` to `new_value`, editing an existing mapping or sequence in place to retain its comments."""
    is_unmerged = isinstance(parent, list) or key in _list_unmerged_keys(parent)
    are_lists = is_unmerged and isinstance(old_value, list) and isinstance(new_value, list)
    if is_unmerged and isinstance(old_value, dict) and old_value and isinstance(new_value, dict):
        if isinstance(parent, dict) and next(iter(parent[key])) not in new_value:
            _remove_first_entry_comments(parent, key)
        _update_mapping(parent[key], old_value, new_value)
        if not new_value:
            parent[key] = None
    elif are_lists and len(old_value) == len(new_value):
        for index, (old_item, new_item) in enumerate(zip(old_value, new_value, strict=True)):
            if old_item != new_item:
                _update_entry(parent[key], index, old_item, new_item)
    elif are_lists and old_value and new_value and not parent[key].anchor.value:
        _update_sequence(parent[key], old_value, new_value)
    else:
        parent[key] = _convert_to_yaml(new_value)


def _update_sequence(sequence: CommentedSeq, old_items: list[Any], new_items: list[Any]) -> None:
    """Change `sequence` from `old_items` to `new_items`. A remaining item keeps the comments above and beside it."""
    # Item i has the comment lines at index i above it, and the last element follows the sequence.
    comment_lines = ["", *(_detach_trailing_comments(sequence, index) for index in range(len(sequence)))]
    old_keys, new_keys = ([_get_comparison_key(item) for item in items] for items in (old_items, new_items))
    operations = SequenceMatcher(None, old_keys, new_keys, autojunk=False).get_opcodes()
    for operation, old_start, old_end, new_start, new_end in reversed(operations):
        if operation == "equal":
            continue
        replaced_count = min(old_end - old_start, new_end - new_start)
        for offset in range(replaced_count):
            _update_entry(sequence, old_start + offset, old_items[old_start + offset], new_items[new_start + offset])
        index = old_start + replaced_count
        for _ in range(index, old_end):
            del sequence[index], comment_lines[index]
        for item in reversed(new_items[new_start + replaced_count : new_end]):
            sequence.insert(index, _convert_to_yaml(item))
            comment_lines.insert(index, "")
    if comment_lines[0]:
        _get_comment_slots(sequence, 0)[_BEFORE_ENTRY_SLOT] = [CommentToken(comment_lines[0], CommentMark(0))]
    for index, lines in enumerate(comment_lines[1:]):
        _append_trailing_comments(sequence, index, lines)


def _get_comparison_key(item: Any) -> Any:
    """Return a hashable form of the sequence item `item`, in which the coordinates 0.50 and 0.5 are equal."""
    if isinstance(item, list | tuple):
        with contextlib.suppress(TypeError, ValueError):
            return tuple(map(float, item))
    return str(item)


def _remove_first_entry_comments(parent: Any, key: str) -> None:
    """Remove the comments above the first entry of the mapping `parent[key]`.

    ruamel.yaml attaches them to the mapping, so they would otherwise move to the next entry when the first is removed.
    """
    parent[key].ca.comment = None
    if slots := parent.ca.items.get(key):
        slots[_BEFORE_VALUE_SLOT] = None
        if token := slots[_AFTER_VALUE_SLOT]:
            token.value = token.value.partition("\n")[0] + "\n"


def _convert_to_yaml(value: Any) -> Any:
    """Convert `value` to ruamel.yaml's round-trip types, with flow-style sequences and every scalar as a string."""
    if isinstance(value, dict):
        return CommentedMap({key: _convert_to_yaml(child) for key, child in value.items() if child is not None})
    if isinstance(value, list | tuple):
        sequence = CommentedSeq(map(_convert_to_yaml, value))
        sequence.fa.set_flow_style()
        return sequence
    if isinstance(value, str):
        return str(value) if _is_plain_scalar(value) else DoubleQuotedScalarString(value)
    return str(value).lower().removesuffix(".0")


def _is_plain_scalar(text: str) -> bool:
    """Return whether `text` can be written without quotes."""
    return text.replace(" ", "").isalpha() and parse_yaml(text, NOT_SAVED_ORIGIN) == text


def _list_unmerged_keys(mapping: CommentedMap) -> list[Any]:
    """Return the keys of `mapping` that do not come from a `<<` merge."""
    return [key for key, _ in mapping.non_merged_items()]


def _get_comment_slots(parent: Any, key: Any) -> list[Any]:
    return parent.ca.items.setdefault(key, [None] * _COMMENT_SLOT_COUNT)


def _find_trailing_comment_slot(parent: Any, key: Any) -> tuple[list[Any], int]:
    """Return the slot list and the index that store the comment after the last nested value of `parent[key]`."""
    while isinstance(value := parent[key], CommentedMap | CommentedSeq) and value and not value.fa.flow_style():
        child_keys = _list_unmerged_keys(value) if isinstance(value, CommentedMap) else range(len(value))
        if not child_keys:
            break
        parent, key = value, child_keys[-1]
    return _get_comment_slots(parent, key), _AFTER_VALUE_SLOT if isinstance(parent, dict) else _AFTER_ITEM_SLOT


def _detach_trailing_comments(parent: Any, key: Any) -> str:
    """Remove and return the full-line comments after `parent[key]`, leaving its inline comment."""
    slots, index = _find_trailing_comment_slot(parent, key)
    if not slots[index]:
        return ""
    inline_comment, _, comment_lines = slots[index].value.partition("\n")
    slots[index].value = inline_comment + "\n"
    return str(comment_lines)


def _append_trailing_comments(parent: Any, key: Any, comment_lines: str) -> None:
    if comment_lines:
        slots, index = _find_trailing_comment_slot(parent, key)
        slots[index] = slots[index] or CommentToken("\n", CommentMark(0))
        slots[index].value += comment_lines

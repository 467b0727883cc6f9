"""Validation of YAML settings. An error names the invalid key and the likely correction."""

import difflib
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from runtime.common.errors import SettingsError, UserError
from runtime.common.yaml_loader import parse_yaml


class StrictSettings(BaseModel):
    """The base class of immutable settings that reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_scalar(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a boolean for a non-boolean field, and parse a string as a number for a numeric field."""
        name = str(info.field_name)
        field_types = set(_iterate_leaf_types(cls.model_fields[name].annotation))
        if _contains_bool(value) and not field_types & {bool, Any}:
            raise ValueError("YAML reads this word as true or false; give a number, or if it is text put it in quotes")
        if isinstance(value, str) and field_types <= {int, float, type(None)}:
            return _parse_integer(value, is_seconds=name.endswith("_s"))
        return value


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. An error includes the line number but not the line, which may contain a password."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}", "check the path and its permissions") from None
    return parse_yaml(content, path)


def validate_settings(schema: type[SettingsT], values: Any, origin: object, context: Any = None) -> SettingsT:
    """Validate `values` against `schema`, or raise a `SettingsError` that names `origin` as their source.

    `context` is passed to the validators of `schema`.
    """
    try:
        return schema.model_validate(values, context=context)
    except ValidationError as error:
        first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location, message = first_error["loc"], first_error["msg"].removeprefix("Value error, ")
    validator_error = first_error.get("ctx", {}).get("error")
    remedy, page_remedy = "", None
    if isinstance(validator_error, SettingsError):
        location, message = (*location, *validator_error.key_path), validator_error.detail
        remedy, page_remedy = validator_error.remedy, validator_error.page_remedy
    if first_error["type"] == "extra_forbidden":
        valid_keys = sorted(_get_valid_keys(schema, location[:-1]))
        similar_keys = difflib.get_close_matches(str(location[-1]).lower(), valid_keys, n=1)
        message = "unknown key"
        remedy = f"did you mean {similar_keys[0]!r}?" if similar_keys else f"use one of {', '.join(valid_keys)}"
        # In a flow mapping, such a key may be the part of a password after a comma, so it must not be shown.
        if first_error["input"] is None and not similar_keys:
            location = location[:-1]
            message = "an unknown key has no value"
            remedy = f"quote text that holds a comma, or use one of {', '.join(valid_keys)}"
    raise SettingsError(message, remedy, origin=str(origin), key_path=[*map(str, location)], page_remedy=page_remedy)


def _contains_bool(value: Any) -> bool:
    return any(map(_contains_bool, value)) if isinstance(value, list) else isinstance(value, bool)


def _parse_integer(text: str, is_seconds: bool) -> int | str:
    """Parse integer forms that pydantic rejects: 0x10, and 1:30 if `is_seconds`. Return other text unchanged."""
    if is_seconds and re.fullmatch(r"[0-9]{1,9}(:[0-5]?[0-9]){1,2}", text):
        return sum(int(part) * 60**exponent for exponent, part in enumerate(reversed(text.split(":"))))
    try:
        return int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        return text


def _get_valid_keys(schema: type[BaseModel], location: tuple[int | str, ...]) -> set[str]:
    """Return the keys that `schema` accepts in the mapping at the pydantic error location `location`."""
    models = [schema]
    for segment in location:  # list indices and dictionary keys match no field, and are skipped
        fields = [model.model_fields[str(segment)] for model in models if segment in model.model_fields]
        models = [nested for field in fields for nested in _iterate_model_types(field.annotation)] or models
    return {field.alias or name for model in models for name, field in model.model_fields.items()}


def _iterate_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    return (
        leaf_type
        for leaf_type in _iterate_leaf_types(annotation)
        if isinstance(leaf_type, type) and issubclass(leaf_type, BaseModel)
    )


def _iterate_leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the non-generic types that `annotation` contains, at any depth."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        yield annotation
    elif origin is typing.Literal:
        yield from map(type, arguments)
    else:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from _iterate_leaf_types(argument)

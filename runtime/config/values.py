"""Validated field types of the site file, and the base class of its sections."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, model_validator

from runtime.common.cli import parse_size_wh
from runtime.common.errors import SettingsError
from runtime.common.schema import StrictSettings
from runtime.config import geometry
from runtime.config.variables import bind_secrets, get_bound_secrets
from runtime.sources.address import ENV_VARIABLE_PATTERN, redact_source

_NAMED_ENTRY_KEYS = ("cameras", "zones", "ignore", "lines", "groups", "occupancy", "alarms")
_MAX_NAME_LENGTH = 200
_MIN_POLYGON_AREA = 1e-6  # As a fraction of the frame.


def _convert_number_to_string(value: Any) -> Any:
    if isinstance(value, bool):
        raise SettingsError(f"expected text, got a word that YAML reads as {str(value).lower()}", "put it in quotes")
    return str(value) if isinstance(value, int | float) else value


def _validate_name(name: str) -> str:
    if not name.strip() or len(name) > _MAX_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        raise SettingsError(f"expected a name of 1 to {_MAX_NAME_LENGTH} printable characters on one line")
    return name


def _validate_point(point: tuple[float, float]) -> tuple[float, float]:
    if not all(0 <= coordinate <= 1 for coordinate in point):
        raise SettingsError(
            f"x and y are fractions from 0 to 1, got [{point[0]:g}, {point[1]:g}]",
            "divide pixels by the frame's width and height",
        )
    return point


def _validate_polygon(polygon: geometry.Vertices) -> geometry.Vertices:
    if geometry.is_self_intersecting(polygon) or geometry.compute_polygon_area(polygon) < _MIN_POLYGON_AREA:
        raise SettingsError("the polygon crosses itself or has no area", "list the vertices in order around the area")
    return polygon


def _validate_secret(value: Any) -> Any:
    if not isinstance(value, str | SecretStr):
        raise SettingsError(f"expected text, got a value of type {type(value).__name__}", "put it in quotes")
    return value


def _convert_to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _expand_home_directory(path: Path) -> Path:
    return path.expanduser() if path.parts[:1] == ("~",) else path


def create_text_validator(parse: Callable[[str], Any]) -> BeforeValidator:
    """Return a pydantic validator that converts strings with the command-line argument parser `parse`."""

    def parse_text(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except argparse.ArgumentTypeError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(parse_text)


NumberToString = BeforeValidator(_convert_number_to_string)
CaseInsensitive = BeforeValidator(_convert_to_lowercase)
EntryName = Annotated[str, NumberToString, AfterValidator(_validate_name)]
NormalizedPoint = Annotated[tuple[float, float], AfterValidator(_validate_point)]
Polygon = Annotated[list[NormalizedPoint], Field(min_length=3, max_length=200), AfterValidator(_validate_polygon)]
BindSecrets = AfterValidator(bind_secrets)
Secret = Annotated[SecretStr, BeforeValidator(_validate_secret), BindSecrets]
"""Text that is never displayed. `resolve_secret` expands its `${NAME}` references."""
UserPath = Annotated[Path, AfterValidator(_expand_home_directory)]
AreaM2 = Annotated[float, Field(ge=0.01, le=1e9)]
Port = Annotated[int, Field(ge=0, le=65535)]
SizeSetting = Annotated[tuple[PositiveInt, PositiveInt], create_text_validator(parse_size_wh)]


class ConfigSection(StrictSettings):
    """The base class of every mapping in the site file."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_mapping(cls, values: Any) -> Any:
        """Validate the structure of `values`, and drop the keys whose value is None so that their defaults apply.

        A key has the value None when, for example, all of its entries are commented out.
        """
        if not isinstance(values, dict):
            raise SettingsError(f"expected indented keys such as '{next(iter(cls.model_fields))}: ...'")
        for key in _NAMED_ENTRY_KEYS:
            if _is_mapping_field(cls, key) and isinstance(values.get(key), list):
                raise SettingsError(
                    f"{key}: expected named entries, got a list",
                    "write each entry as 'name:' with its settings indented below, and no dash",
                )
            if isinstance(values.get(key), dict) and any(map(_contains_credentials, values[key])):
                raise SettingsError(
                    f"{key}: a name appears in every output, so it cannot be a URL", "put the URL after 'source:'"
                )
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


def find_environment_variables(value: Any) -> set[str]:
    """Return the environment variables that the secrets in `value`, a site or one of its sections, refer to."""
    if isinstance(value, SecretStr):
        return set(ENV_VARIABLE_PATTERN.findall(value.get_secret_value())) - get_bound_secrets(value).keys()
    children = dict(value).values() if isinstance(value, StrictSettings | dict) else ()
    return {name for child in children for name in find_environment_variables(child)}


def _is_mapping_field(section: type[ConfigSection], key: str) -> bool:
    return key in section.model_fields and get_origin(section.model_fields[key].annotation) is dict


def _contains_credentials(name: Any) -> bool:
    return isinstance(name, str) and bool(re.search(r"://|^\S+:\S+@\S", name)) and redact_source(name) != name

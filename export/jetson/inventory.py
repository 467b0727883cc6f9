"""Inventory files, which list boards with their site files, models and secrets files."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from runtime.common.schema import StrictSettings, read_yaml, validate_settings

FORMAT_VERSION = 1


class BoardConfig(StrictSettings):
    """The input files of one board. A key that is omitted takes its value from the command line."""

    site: Path | None = None
    model: Path | None = None
    secrets: Path | None = None


class _InventoryConfig(StrictSettings):
    boards: Annotated[dict[str, Annotated[BoardConfig, BeforeValidator(lambda keys: keys or {})]], Field(min_length=1)]
    version: PositiveInt = FORMAT_VERSION

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("expected 'boards:' and, indented below it, a 'USER@HOST:' for each board")
        if isinstance(version := values.get("version"), int) and version > FORMAT_VERSION:
            raise ValueError(f"version: this release reads version {FORMAT_VERSION}, not {version}; upgrade l2hcount")
        return values


def load_inventory(path: Path) -> dict[str, BoardConfig]:
    """Return the boards in the file at `path` by SSH destination, with paths resolved against its directory."""
    return {
        host: BoardConfig(**{key: path.parent / file.expanduser() for key, file in board if file})
        for host, board in validate_settings(_InventoryConfig, read_yaml(path), path).boards.items()
    }

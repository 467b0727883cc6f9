"""The options that select and interpret the shapes of an annotation tool's export."""

import argparse
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, SerializerFunctionWrapHandler, model_serializer

from runtime.common.schema import StrictSettings

BoxContent = Literal["head", "body"]


class LabelOptions(StrictSettings):
    """The values of `--label` and `--boxes`, which are also keys of a recipe's `data` and of each of its sets."""

    # The classes that mark heads or people. It may be omitted if there is only one.
    label: Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)] = ()
    boxes: BoxContent | None = None  # what the boxes enclose; by default, their class name and shape determine it

    @model_serializer(mode="wrap")
    def _omit_unused_options(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit unused options, so that they do not change the recipe hash that names a table's run directories."""
        return {key: value for key, value in serialise(self).items() if value or key not in ("label", "boxes")}


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", action="append", metavar="NAME", help="the class that marks heads or people; may be repeated")
    add("--boxes", choices=("head", "body"), help="what the boxes enclose (default: by their class and shape)")


def parse_label_arguments(args: argparse.Namespace) -> LabelOptions:
    return LabelOptions(label=args.label or (), boxes=args.boxes)


def create_label_overrides(args: argparse.Namespace) -> list[str]:
    """Return the recipe overrides that are equivalent to the label arguments in `args`."""
    values = parse_label_arguments(args).model_dump()
    return [f"data.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]

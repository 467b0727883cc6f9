"""The Jinja2 environment of the report's templates. Every value is HTML-escaped unless a template marks it `safe`."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.ext import Extension


class _IndentationStripper(Extension):
    """Omits a template's line breaks and indentation from the output, so a Jinja2 tag must fit on one line."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        # Commenting the whitespace out, instead of deleting it, preserves the line numbers in tracebacks.
        return re.sub(r"\n\s*", r"{#\g<0>#}", source)


def create_environment() -> Environment:
    """Return an environment that loads from `templates/`, renders None as empty and rejects undefined variables."""
    environment = Environment(
        loader=PackageLoader("runtime.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: "" if value is None else value,
        extensions=[_IndentationStripper],
    )
    environment.globals["stylesheet"] = Path(__file__).with_name("style.css").read_text()
    return environment

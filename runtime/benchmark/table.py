"""Formats benchmark rows as a Markdown table or as JSON lines."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

TableRow = dict[str, Any]


def format_table(rows: Sequence[TableRow]) -> str:
    """Return `rows` as a Markdown table with aligned columns. A missing value is shown as "-"."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_format_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def print_rows(title: str, rows: Iterable[TableRow], as_json: bool) -> list[TableRow]:
    """Consume `rows` with a progress bar, print them as a table or as JSON lines, and return them."""
    from tqdm import tqdm

    rows = list(tqdm(rows, desc=title, unit=" rows", leave=False, disable=None))
    if as_json:
        text = "\n".join(json.dumps({"table": title} | row) for row in rows)
    else:
        text = f"\n{title}\n\n{format_table(rows)}"
    print(text, flush=True)
    return rows

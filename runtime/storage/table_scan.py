"""Reading of a table in batches of columns, without fetching the columns that are constant within a batch.

Most columns of a history are null or repeat one value. SQLite verifies that in a tenth of the time that Python needs
to fetch the values.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

BATCH_ROW_COUNT = 10_000


class RowSelection(NamedTuple):
    """The rows of `table` from `first_rowid` to `last_rowid` that satisfy the SQL `condition` with its `parameters`."""

    table: str
    first_rowid: int
    last_rowid: int
    condition: str
    parameters: Sequence[object]


class ColumnBatch(NamedTuple):
    """Consecutive rows. Each column's name is a key of either `constants` or `columns`, which has `unix_s`."""

    constants: dict[str, Any]
    columns: dict[str, list[Any]]


def iter_batches(
    database: sqlite3.Connection, selection: RowSelection, expressions: Mapping[str, str]
) -> Iterator[ColumnBatch]:
    """Yield `unix_s` and the SQL `expressions`, by name, for the rows of `selection` in the order of their rowids."""
    for first_rowid in range(selection.first_rowid, selection.last_rowid + 1, BATCH_ROW_COUNT):
        last_rowid = min(first_rowid + BATCH_ROW_COUNT - 1, selection.last_rowid)
        batch = selection._replace(first_rowid=first_rowid, last_rowid=last_rowid)
        if (constants := _find_constants(database, batch, expressions)) is not None:
            variables = {"unix_s": "unix_s"} | {
                name: expressions[name] for name in expressions if name not in constants
            }
            values = list(chain.from_iterable(_select_rows(database, batch, list(variables.values()))))
            yield ColumnBatch(
                constants, {name: values[index :: len(variables)] for index, name in enumerate(variables)}
            )


def _find_constants(
    database: sqlite3.Connection, selection: RowSelection, expressions: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the values of the `expressions` that are the same in all rows of `selection`, or None if it is empty."""
    columns = ["rowid", *expressions.values()]
    if not (row := _select_rows(database, selection, columns, limit=1).fetchone()):
        return None
    constants = dict(zip(expressions, row[1:], strict=True))
    while row and constants:
        values = dict(zip(expressions, row[1:], strict=True))
        constants = {name: value for name, value in constants.items() if values[name] == value}
        differences = [
            f"{expressions[name]} IS NOT {'NULL' if value is None else '?'}" for name, value in constants.items()
        ]
        differing_rows = selection._replace(
            first_rowid=row[0],
            condition=f"{selection.condition} AND ({' OR '.join(differences) or '0'})",
            parameters=(*selection.parameters, *(value for value in constants.values() if value is not None)),
        )
        row = _select_rows(database, differing_rows, columns, limit=1).fetchone()
    return constants


def _select_rows(
    database: sqlite3.Connection, selection: RowSelection, columns: Sequence[str], limit: int = -1
) -> sqlite3.Cursor:
    query = f"""SELECT {", ".join(columns)} FROM {selection.table} NOT INDEXED
                WHERE rowid BETWEEN ? AND ? AND {selection.condition} ORDER BY rowid LIMIT ?"""
    return database.execute(query, (selection.first_rowid, selection.last_rowid, *selection.parameters, limit))

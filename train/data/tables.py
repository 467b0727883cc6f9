"""The cells of delimited text files and workbooks, and the values that people write in them."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

from runtime.common.errors import UserError
from train.data.file_names import normalise_name

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_DELIMITERS = "\t;,|"
_SUMMARY_LABEL_PATTERN = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\b.*")

CellGrid = list[list[str]]


def read_tables(path: Path, is_expected_row: Callable[[list[str]], bool]) -> list[CellGrid]:
    """Return each sheet of the file at `path` as rows of equal length, whose cells are stripped text.

    A text file is parsed with the delimiter that yields the most rows that have at least two cells and satisfy
    `is_expected_row`.
    """
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    tables = _read_workbook(path) if is_workbook else [_read_delimited_text(path, is_expected_row)]
    return [_pad_rows(rows) for rows in tables]


def is_summary_label(text: str) -> bool:
    """Return whether `text` introduces a row of totals or averages."""
    return _SUMMARY_LABEL_PATTERN.fullmatch(normalise_name(text)) is not None


def parse_count(text: str, location: str) -> float:
    """Parse a non-negative number with a decimal point or comma. `location` is the prefix of error messages."""
    digits = re.sub(r"(?<=\d)[\s'](?=\d{3}\b)", "", text).removeprefix("+")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
        raise UserError(f"{location}: {text!r} could be thousands or a decimal", "write the count in plain digits")
    if not re.fullmatch(r"\d{1,6}([.,]\d+)?|\d([.,]\d+)?[eE]\+0[0-5]", digits):
        cause = f"{text!r} is not a count" if text else "the count is empty"
        raise UserError(f"{location}: {cause}", "write the number of people, 0 if there were none, or delete the row")
    return float(digits.replace(",", "."))


def _read_workbook(path: Path) -> list[CellGrid]:
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_path(path)
    tables = []
    for name in workbook.sheet_names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        tables.append([[f"{cell:.12g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows])
    return tables


def _read_delimited_text(path: Path, is_expected_row: Callable[[list[str]], bool]) -> CellGrid:
    text = path.read_text("utf-8-sig", "replace").replace("\0", "\ufffd")  # csv rejects NUL before Python 3.11
    tables = (
        list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        for delimiter in _DELIMITERS
    )
    return max(tables, key=lambda rows: sum(len(row) > 1 and is_expected_row(row) for row in rows))


def _pad_rows(rows: CellGrid) -> CellGrid:
    column_count = max(map(len, rows), default=0)
    return [[cell.strip() for cell in row] + [""] * (column_count - len(row)) for row in rows]

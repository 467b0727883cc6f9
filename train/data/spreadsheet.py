"""The reader for spreadsheets of file names and counts.

The two columns are detected from their contents, so a spreadsheet may also contain titles, notes and other columns.
"""

import re
from collections import Counter
from pathlib import Path

from runtime.common.errors import UserError
from runtime.common.images import is_image
from train.data.file_names import ImageNameIndex, normalise_name
from train.data.sample import Sample, wrap_parse_errors
from train.data.tables import WORKBOOK_SUFFIXES, CellGrid, is_summary_label, parse_count, read_tables

SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

_NAME_HEADER_PATTERN = re.compile(r"(file|image|frame|photo|picture)?[ _-]?(name)?s?")
_COUNT_HEADER_PATTERN = re.compile(r"(?<![a-z])((head)?counts?|people|persons?|heads)(?![a-z])")


def read_counts(path: Path, name_index: ImageNameIndex) -> list[Sample]:
    """Return a sample for each row of `path` that names an image. An unrelated file yields an empty list."""
    with wrap_parse_errors(path):
        tables = read_tables(path, lambda row: any(map(name_index.find_image, row)))
    return [sample for rows in tables for sample in _parse_table(path, rows, name_index)]


def _parse_table(path: Path, rows: CellGrid, name_index: ImageNameIndex) -> list[Sample]:
    column_count = len(rows[0]) if rows else 0
    name_column = _find_name_column(path, rows, name_index)
    is_plain_file_list = column_count == 1 and path.suffix.lower() == ".txt"
    if name_column is None or is_plain_file_list:
        return []
    images = [name_index.find_image(row[name_column]) for row in rows]
    first_data_index = next(index for index, image in enumerate(images) if image)
    data_rows = [row for row, image in zip(rows, images, strict=True) if image]
    count_column = _find_count_column(path, rows[:first_data_index], data_rows, name_column)
    samples = []
    for index, (row, image) in enumerate(zip(rows, images, strict=True)):
        location = f"{path} row {index + 1}"
        name, count_text = row[name_column], row[count_column]
        if image:
            samples.append(Sample(image, parse_count(count_text, location)))
            continue
        is_summary = not name or is_summary_label(name)
        if is_image(Path(name)) or (index > first_data_index and _is_number(count_text) and not is_summary):
            remedy = "save it as CSV UTF-8 or .xlsx" if "\ufffd" in name else "correct the name or delete the row"
            raise UserError(f"{location}: there is no image {name!r} in that directory", remedy)
    return samples


def _find_name_column(path: Path, rows: CellGrid, name_index: ImageNameIndex) -> int | None:
    """Return the index of the column of image names, or None if no cell names an image."""
    cells = [(column, cell) for row in rows for column, cell in enumerate(row) if cell]
    matches = [(column, cell) for column, cell in cells if name_index.find_image(cell)]
    if non_numeric_matches := Counter(column for column, cell in matches if not _is_number(cell)):
        return non_numeric_matches.most_common(1)[0][0]
    # The image names are numbers, so counts can match too. A header resolves the ambiguity.
    matching_columns = {column for column, _ in matches}
    header_columns = {column for column, cell in cells if _NAME_HEADER_PATTERN.fullmatch(normalise_name(cell))}
    candidates = matching_columns & header_columns or matching_columns
    if len(candidates) > 1:
        raise UserError(
            f"{path}: {len(candidates)} columns could contain the file names", "give the correct one the header 'file'"
        )
    return next(iter(candidates), None)


def _find_count_column(path: Path, leading_rows: CellGrid, data_rows: CellGrid, name_column: int) -> int:
    """Return the index of the column of counts: by the header `count`, else by a synonym, else by numeric content."""
    column_count = len(data_rows[0])
    columns = [column for column in range(column_count) if column != name_column]
    header = next((row for row in reversed(leading_rows) if sum(map(bool, row)) > 1), [""] * column_count)
    exact_columns = [column for column in columns if normalise_name(header[column]) == "count"]
    synonym_columns = [column for column in columns if _COUNT_HEADER_PATTERN.search(normalise_name(header[column]))]
    numeric_columns = [column for column in columns if any(_is_number(row[column]) for row in data_rows)]
    candidates = exact_columns or synonym_columns or numeric_columns
    if not candidates:
        raise UserError(f"{path} has no column of counts", "put each image's number of people next to its name")
    if len(candidates) > 1:
        raise UserError(
            f"{path}: {len(candidates)} columns could contain the counts",
            "give only the correct one the header 'count'",
        )
    (count_column,) = candidates
    if count_column + 1 in numeric_columns and header[count_column] and not header[count_column + 1]:
        raise UserError(
            f"{path}: the counts are followed by numbers that have no header", "write counts without commas, as 1234"
        )
    return count_column


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d\s.,']*([eE][-+]\d+)?", text) is not None

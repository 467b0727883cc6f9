"""The reader for manual tallies of the people who crossed a site's lines in a video.

A tally has the columns `line`, `in` and `out`, or `line`, `direction` and `count`. The optional columns `from` and
`to` are offsets into the video. Titles, notes, totals and other columns are ignored.
"""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from runtime.common.errors import UserError
from runtime.config.site import format_place
from runtime.config.value_parsers import parse_seconds
from runtime.report.aggregation import DIRECTIONS
from runtime.report.time_format import format_position
from train.data.file_names import normalise_name
from train.data.sample import wrap_parse_errors
from train.data.tables import CellGrid, is_summary_label, parse_count, read_tables

_COLUMN_SYNONYMS = {"place": "line", "start": "from", "end": "to", "tally": "count"}
_COLUMNS = ("line", "direction", "count", "from", "to", *DIRECTIONS)
_MAX_FILE_BYTES = 1_000_000
# A player displays a video's length rounded to a second.
_DURATION_TOLERANCE_S = 1


@dataclass(frozen=True)
class TalliedLine:
    """A line that a tally may name, and the duration of its video, which is None if the file does not state it."""

    camera: str
    name: str
    duration_s: float | None

    @property
    def place(self) -> str:
        return format_place(self.camera, self.name)


@dataclass(frozen=True, order=True)
class TallyEntry:
    """The `count` of people who crossed the line `place` in `direction`, between two offsets into its video."""

    place: str
    direction: str
    from_s: float
    to_s: float
    """It is infinite if the entry lasts until the video ends."""
    count: int
    row_number: int


def read_tally(path: Path, lines: list[TalliedLine]) -> list[TallyEntry]:
    """Return the entries of the tally at `path`, sorted by line, direction and time. Each must name one of `lines`."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"the tally {path} has over {_MAX_FILE_BYTES:,} bytes", "give a table of counts by line")
    with wrap_parse_errors(path):
        tables = [rows for rows in read_tables(path, _is_header) if any(map(_is_header, rows))]
    if not tables:
        raise UserError(
            f"the tally {path} has no header row", "save it as CSV UTF-8 or .xlsx, with the columns line, in and out"
        )
    entries = sorted(entry for rows in tables for entry in _parse_table(path, rows, lines))
    if not entries:
        raise UserError(f"the tally {path} has no counts", "add a row for each line below the header")
    for first, second in pairwise(entries):
        if (first.place, first.direction) == (second.place, second.direction) and second.from_s < first.to_s:
            raise UserError(
                f"{path}: rows {first.row_number} and {second.row_number} both count {first.place} {first.direction}",
                "add them up, or give them separate periods in the columns from and to",
            )
    return entries


def _get_column_name(cell: str) -> str:
    name = normalise_name(cell)
    return _COLUMN_SYNONYMS.get(name, name)


def _is_header(row: list[str]) -> bool:
    names = set(map(_get_column_name, row))
    return "line" in names and ({"direction", "count"} <= names or not names.isdisjoint(DIRECTIONS))


def _parse_table(path: Path, rows: CellGrid, lines: list[TalliedLine]) -> Iterator[TallyEntry]:
    header_index = next(index for index, row in enumerate(rows) if _is_header(row))
    header = [_get_column_name(cell) for cell in rows[header_index]]
    if duplicates := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UserError(f"{path} has more than one column {duplicates[0]!r}", "delete or rename all but one")
    for row_number, row in enumerate(rows[header_index + 1 :], header_index + 2):
        location, cells = f"{path} row {row_number}", dict(zip(header, row, strict=True))
        matches = _find_lines(cells["line"], lines)
        has_number = any(re.search(r"\d", cells.get(name, "")) for name in ("count", *DIRECTIONS))
        if not matches and (not has_number or any(map(is_summary_label, row))):
            continue
        if len(matches) != 1:
            raise UserError(
                f"{location}: {cells['line']!r} names {len(matches)} lines in the videos, expected 1",
                f"write one of {', '.join(line.place for line in matches or lines)}",
            )
        if any(cell.isdecimal() for name, cell in zip(header, row, strict=True) if not name):
            raise UserError(f"{location} has a number with no header", "write counts without commas, as 1234")
        from_s, to_s = _parse_period(cells, matches[0], location)
        for direction, count in _parse_counts(cells, location).items():
            yield TallyEntry(matches[0].place, direction, from_s, to_s, count, row_number)


def _find_lines(text: str, lines: list[TalliedLine]) -> list[TalliedLine]:
    """Return the lines whose place name or own name is `text`, ignoring letter case unless one matches exactly."""
    name = normalise_name(text)
    exact_matches = [line for line in lines if text in (line.place, line.name)]
    return exact_matches or [line for line in lines if name in map(normalise_name, (line.place, line.name))]


def _parse_counts(cells: Mapping[str, str], location: str) -> dict[str, int]:
    """Return the counts of one row by direction."""
    texts = {direction: cells[direction] for direction in DIRECTIONS if direction in cells}
    if not texts:
        direction = normalise_name(cells["direction"])
        if direction not in DIRECTIONS:
            raise UserError(f"{location}: the direction is {cells['direction']!r}", "write in or out")
        texts = {direction: cells["count"]}
    counts = {direction: parse_count(text, location) for direction, text in texts.items()}
    for direction, count in counts.items():
        if not count.is_integer():
            raise UserError(f"{location}: {texts[direction]!r} is not a whole number", "write the number of people")
    return {direction: int(count) for direction, count in counts.items()}


def _parse_period(cells: Mapping[str, str], line: TalliedLine, location: str) -> tuple[float, float]:
    """Return the offsets `from` and `to` of one row in seconds, which default to the whole video."""
    remedy = "write from and to as offsets into the video, in seconds or as H:MM:SS"
    try:
        from_s = parse_seconds(cells.get("from") or "0")
        to_s = parse_seconds(cells["to"]) if cells.get("to") else math.inf
    except ArgumentTypeError as error:
        raise UserError(f"{location}: {error}", remedy) from None
    if to_s <= from_s:
        raise UserError(f"{location}: to ({cells['to']}) is not after from", remedy)
    end_s = line.duration_s or math.inf
    if from_s >= end_s or end_s + _DURATION_TOLERANCE_S < to_s < math.inf:
        raise UserError(f"{location}: the period is beyond the video's end at {format_position(end_s)}", remedy)
    return from_s, to_s

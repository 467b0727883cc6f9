"""CSV formatting: row by row for any data, and column by column for the millions of rows of a history."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta, tzinfo
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.storage.durations import HOUR_S, QUARTER_HOUR_S

TextPart = str | NDArray[np.object_]
"""A part of each line: either one string for all lines, or an array with a string for each."""

LINE_END = csv.excel.lineterminator

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MAX_TABULATED_INTEGER = 9999


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def format_cell(value: object) -> str:
    """Return the text that `format_csv` writes for `value`."""
    if isinstance(value, str):
        return format_csv([(None, value)])[1 : -len(LINE_END)]
    return "" if value is None else str(value)


def format_column(values: list[Any], convert: Callable[[Any], object] | None = None) -> list[TextPart]:
    """Return parts that join to `format_cell` of each of `values`, after any `convert`. Numbers must have one type."""
    if not convert and isinstance(next((value for value in values if value is not None), None), float):
        return _format_floats(np.array(values, float))
    cells = {value: format_cell(convert(value) if convert else value) for value in set(values)}
    return [np.array(list(map(cells.__getitem__, values)), object)]


def format_times(unix_s: Sequence[float], time_zone: tzinfo) -> list[TextPart]:
    """Return parts that join to each of the times in ISO 8601 with milliseconds, as `datetime.isoformat` writes it."""
    fractions_s, whole_s = np.modf(np.array(unix_s, float))
    microseconds = whole_s.astype(np.int64) * 10**6 + np.rint(fractions_s * 1e6).astype(np.int64)
    seconds, milliseconds = np.divmod(microseconds // 1000, 1000)
    quarters, quarter_indices = np.unique(seconds // QUARTER_HOUR_S, return_inverse=True)
    quarter_times = [datetime.fromtimestamp(quarter * QUARTER_HOUR_S, time_zone) for quarter in quarters.tolist()]
    offsets_s = np.array([(time.utcoffset() or timedelta()).total_seconds() for time in quarter_times], np.int64)
    offset_texts = np.array([time.isoformat()[len("2027-01-31T18:00:00") :] for time in quarter_times], object)
    local_hours, seconds_in_hour = np.divmod(seconds + offsets_s[quarter_indices], HOUR_S)
    hours, hour_indices = np.unique(local_hours, return_inverse=True)
    return [
        np.datetime_as_string(hours.astype("datetime64[h]")).astype(object)[hour_indices],
        _tabulate_minutes_and_seconds()[seconds_in_hour],
        _tabulate_integers("03", 999)[milliseconds],
        offset_texts[quarter_indices],
    ]


def join_parts(parts: Iterable[TextPart], line_count: int) -> str:
    """Return `line_count` lines, each of which is the concatenation of its string in each of `parts`."""
    merged_parts: list[TextPart] = []
    for part in parts:
        if isinstance(part, str) and merged_parts and isinstance(merged_parts[-1], str):
            merged_parts[-1] += part
        else:
            merged_parts.append(part)
    texts = np.empty((line_count, len(merged_parts)), object)
    for index, part in enumerate(merged_parts):
        texts[:, index] = part
    return "".join(texts.ravel().tolist())


def _format_floats(values: NDArray[np.float64]) -> list[TextPart]:
    """Look up the digits of the values that have up to three decimals, which is much faster than `repr`."""
    thousandths = np.rint(np.nan_to_num(values).clip(0, _MAX_TABULATED_INTEGER) * 1000).astype(np.int64)
    is_tabulated = (thousandths / 1000 == values) & ~np.signbit(values)
    heads = _tabulate_integers("", _MAX_TABULATED_INTEGER)[thousandths // 1000]
    tails = _tabulate_decimals()[thousandths % 1000]
    heads[~is_tabulated] = tails[~is_tabulated] = ""
    needs_repr = ~is_tabulated & ~np.isnan(values)
    heads[needs_repr] = np.array(list(map(repr, values[needs_repr].tolist())), object)
    return [heads, tails]


@cache
def _tabulate_integers(format_spec: str, max_value: int) -> NDArray[np.object_]:
    return np.array([format(value, format_spec) for value in range(max_value + 1)], object)


@cache
def _tabulate_decimals() -> NDArray[np.object_]:
    return np.array([repr(thousandths / 1000)[1:] for thousandths in range(1000)], object)


@cache
def _tabulate_minutes_and_seconds() -> NDArray[np.object_]:
    return np.array([f":{seconds // 60:02}:{seconds % 60:02}." for seconds in range(HOUR_S)], object)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell

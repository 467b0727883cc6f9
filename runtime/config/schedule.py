"""A weekly schedule, such as "Mon-Fri 07:00-19:00; Sat 9am-1pm", which limits when an alarm is evaluated."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import groupby
from typing import Any

from runtime.common.errors import SettingsError

_MAX_TEXT_LENGTH = 2000
_HALF_DAY_MIN = 12 * 60
_DAY_MIN = 24 * 60
_WEEK_MIN = 7 * _DAY_MIN
_REMEDY = 'write days and hours such as "Mon-Fri 07:00-19:00; Sat 09:00-13:00"'

_DAY_NAMES = ("mondays", "tuesdays", "wednesdays", "thursdays", "fridays", "saturdays", "sundays")
_DAY_INDICES = {name[:length]: index for index, name in enumerate(_DAY_NAMES) for length in range(2, len(name) + 1)}
_DAY_SETS = {
    "(?:week|work(?:ing)?) ?days?": range(5),
    "week ?ends?": range(5, 7),
    "daily|every ?day|always|24/7": range(7),
}
_NAMED_TIMES = {"noon": "12pm", "midday": "12pm", "midnight": "12am"}

_DAY = rf"({'|'.join(_DAY_INDICES)})\b(?:\.(?!\.))?"
_TIME = rf"({'|'.join(_NAMED_TIMES)}|[0-9]{{1,2}}(?:[:.h]?[0-9]{{2}}(?::00)?)?(?:h| ?[ap]\.?m\b\.?)?)"
_TO = r" ?(?:[-\u2010-\u2015]|\.\.|to|through|thru|until|till) ?"
_SPAN_PATTERN = re.compile(f"{_DAY} ?{_TIME}{_TO}{_DAY} ?{_TIME}")
_DAY_RANGE_PATTERN = re.compile(f"{_DAY}(?:{_TO}{_DAY})?")
_HOURS_PATTERN = re.compile(f"{_TIME}{_TO}{_TIME}(?![0-9:])|all day|24 ?h(?:ours)?\\b")
_SEPARATOR_PATTERN = re.compile(r"[ ,:&/+]|(?:and|on|from|at|every(?! day))\b")
_CONJUNCTION_PATTERN = re.compile(r"and|[&+]")

_Interval = tuple[int, int]
"""A start in minutes from midnight, or from the start of Monday, and a duration in minutes."""


@dataclass(frozen=True)
class Schedule:
    """A set of weekly intervals in local time, and the `text` that defines them."""

    text: str
    intervals: tuple[_Interval, ...]

    def contains(self, unix_s: float, time_zone: tzinfo) -> bool:
        """Return whether the local time that a clock in `time_zone` shows at `unix_s` is within an interval."""
        local_time = datetime.fromtimestamp(unix_s, time_zone)
        week_min = local_time.weekday() * _DAY_MIN + local_time.hour * 60 + local_time.minute
        return any((week_min - start_min) % _WEEK_MIN < duration_min for start_min, duration_min in self.intervals)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _Token:
    """Either `days`, with 0 for Monday, or the `hours` within a day."""

    days: Sequence[int] = ()
    hours: _Interval | None = None
    follows_conjunction: bool = False


def parse_schedule(value: Any) -> Schedule:
    """Convert the setting `value`, which is a text, a mapping or a list of these, or raise `SettingsError`."""
    text = "; ".join(_list_clauses(value))
    if not 0 < len(text) <= _MAX_TEXT_LENGTH:
        raise SettingsError(f"expected 1 to {_MAX_TEXT_LENGTH} characters, got {len(text)}", _REMEDY)
    clauses = text.lower().split("; ")
    if isinstance(value, list):
        _reject_split_clause(clauses)
    return Schedule(text, tuple(sorted({interval for clause in clauses for interval in _parse_clause(clause)})))


def _list_clauses(value: Any) -> list[str]:
    """Return the text of each independent part of the setting `value`."""
    if isinstance(value, list):
        return [clause for item in value for clause in _list_clauses(item)]
    if isinstance(value, dict):
        return _list_clauses(_convert_mapping(value))
    if not isinstance(value, str | Schedule):
        raise SettingsError(f"expected days and hours, got {str(value).lower()}", _REMEDY)
    return [" ".join(clause.split()) for clause in re.split(r"[;\n]", str(value)) if clause.strip()]


def _convert_mapping(mapping: dict[str, Any]) -> str:
    """Return the text for `{days: ..., hours: ...}`, `{days: ..., from: ..., to: ...}` or `{DAYS: HOURS, ...}`."""
    texts = {}
    for key, value in mapping.items():
        items = value if isinstance(value, list) else [value]
        if not items or any(item in (None, "") or isinstance(item, bool | list | dict) for item in items):
            raise SettingsError(f"expected days or hours for {key!r}", f"put a list in [brackets], or {_REMEDY}")
        texts[str(key)] = ", ".join(map(str, items))
    for days in (texts.get("days", ""), texts.get("day", ""), *texts):
        if re.search("[0-9]", days):  # A range such as 1-5 would be read as hours.
            raise SettingsError(f"expected the names of days, got {days[:40]!r}", "write them as in Mon-Fri")
    parts = [texts.pop(key) for key in ("days", "day", "hours", "times", "time") if key in texts]
    for start_key, end_key in (("from", "to"), ("from", "until"), ("start", "end")):
        if start_key in texts and end_key in texts:
            parts.append(f"{texts.pop(start_key)}-{texts.pop(end_key)}")
    if parts and texts:
        raise SettingsError(f"unexpected key {next(iter(texts))!r}", "use days, with either hours or both from and to")
    return " ".join(parts) or "; ".join(f"{days} {hours}" for days, hours in texts.items())


def _reject_split_clause(clauses: list[str]) -> None:
    """Reject a list such as [Mon-Fri, 07:00-19:00], which may mean either the intersection or the union."""
    token_lists = [list(_iterate_tokens(clause)) for clause in clauses if not _SPAN_PATTERN.search(clause)]
    has_only_days = any(all(token.days for token in tokens) for tokens in token_lists)
    if has_only_days and any(all(token.hours for token in tokens) for tokens in token_lists):
        raise SettingsError(
            "one entry has only days and another has only hours",
            'join them, as in "Mon-Fri 07:00-19:00", or write "daily" before the hours',
        )


def _parse_clause(clause: str) -> Iterator[_Interval]:
    """Yield the weekly intervals of `clause`, in which lists of days alternate with lists of hours."""
    if span := _SPAN_PATTERN.fullmatch(clause.removeprefix("from ")):
        start_min = _DAY_INDICES[span[1]] * _DAY_MIN + _parse_time(span[2])
        end_min = _DAY_INDICES[span[3]] * _DAY_MIN + _parse_time(span[4])
        yield start_min, (end_min - start_min) % _WEEK_MIN or _WEEK_MIN
        return
    runs = [list(run) for _, run in groupby(_iterate_tokens(clause), key=lambda token: bool(token.days))]
    if not runs:
        raise SettingsError(f"{clause!r} has no days or hours", _REMEDY)
    for index in range(0, len(runs), 2):
        first_run, second_run = runs[index], runs[index + 1] if index + 1 < len(runs) else []
        if second_run and second_run[0].follows_conjunction:
            raise SettingsError(f"{clause!r} is ambiguous", "separate independent times with a semicolon")
        days = [day for token in first_run + second_run for day in token.days] or list(range(7))
        hours = [token.hours for token in first_run + second_run if token.hours] or [(0, _DAY_MIN)]
        yield from ((day * _DAY_MIN + start_min, duration_min) for day in days for start_min, duration_min in hours)


def _iterate_tokens(clause: str) -> Iterator[_Token]:
    follows_conjunction = False
    while clause:
        if separator := _SEPARATOR_PATTERN.match(clause):
            follows_conjunction |= bool(_CONJUNCTION_PATTERN.fullmatch(separator[0]))
            clause = clause[separator.end() :]
        else:
            days, hours, length = _match_token(clause)
            yield _Token(days, hours, follows_conjunction)
            clause, follows_conjunction = clause[length:], False


def _match_token(text: str) -> tuple[Sequence[int], _Interval | None, int]:
    """Return the days or the hours at the start of `text`, and the number of characters that they occupy."""
    for pattern, days in _DAY_SETS.items():
        if match := re.match(rf"(?:{pattern})\b", text):
            return days, None, match.end()
    if match := _DAY_RANGE_PATTERN.match(text):
        first_day, last_day = _DAY_INDICES[match[1]], _DAY_INDICES[match[2] or match[1]]
        return [(first_day + offset) % 7 for offset in range((last_day - first_day) % 7 + 1)], None, match.end()
    if match := _HOURS_PATTERN.match(text):
        return (), _parse_hours(match[1], match[2]) if match[1] else (0, _DAY_MIN), match.end()
    raise SettingsError(f"expected days or a range of hours at {text[:40]!r}", _REMEDY)


def _parse_hours(start_text: str, end_text: str) -> _Interval:
    """Return the interval between two times of day. An end that is not after the start is on the next day."""
    start_min, end_min = _parse_time(start_text), _parse_time(end_text)
    if end_min == _DAY_MIN - 1:  # 23:59 is a common spelling of the end of the day.
        end_min = _DAY_MIN
    is_start_ambiguous, is_end_ambiguous = _is_ambiguous_time(start_text), _is_ambiguous_time(end_text)
    if is_start_ambiguous and is_end_ambiguous and end_min < start_min:
        raise SettingsError(
            f"{start_text}-{end_text} is ambiguous", "add am and pm, or use two digits of the 24-hour clock"
        )
    duration_min = (end_min - start_min) % _DAY_MIN or _DAY_MIN
    # In "1-5pm" and "9am-5", the time without am or pm takes whichever gives the shorter interval.
    if duration_min > _HALF_DAY_MIN and is_start_ambiguous and _has_meridiem(end_text):
        return (start_min + _HALF_DAY_MIN) % _DAY_MIN, duration_min - _HALF_DAY_MIN
    if duration_min > _HALF_DAY_MIN and is_end_ambiguous and _has_meridiem(start_text):
        return start_min, duration_min - _HALF_DAY_MIN
    return start_min, duration_min


def _parse_time(text: str) -> int:
    """Return the minutes from midnight to `text`, which matches `_TIME`."""
    text = _NAMED_TIMES.get(text, text)
    hour, minute = _split_time(text)
    if minute > 59 or hour * 60 + minute > _DAY_MIN or (_has_meridiem(text) and not 1 <= hour <= 12):
        raise SettingsError(f"expected a time of day from 00:00 to 24:00, got {text!r}", _REMEDY)
    if _has_meridiem(text):
        hour = hour % 12 + (12 if "p" in text else 0)
    return hour * 60 + minute


def _split_time(text: str) -> tuple[int, int]:
    """Return the hour and the minute that `text`, such as "7", "7:30pm" or "0730", contains."""
    match = re.match(r"([0-9]{1,2}?)[:.h]?([0-9]{2})?(?![0-9])", text)
    assert match
    return int(match[1]), int(match[2] or 0)


def _has_meridiem(text: str) -> bool:
    return text.rstrip(".").endswith(("m", "noon", "midday"))


def _is_ambiguous_time(text: str) -> bool:
    """Return whether `text` may be on the 12-hour clock although it has no am or pm."""
    return text[0] in "123456789" and not _has_meridiem(text) and _split_time(text)[0] <= 12

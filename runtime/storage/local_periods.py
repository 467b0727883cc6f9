"""Time zones, and the bounds of local hours, days and weeks."""

import re
from argparse import ArgumentTypeError
from datetime import date, datetime, time, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise
from typing import Literal, get_args

import numpy as np

from runtime.common.errors import UserError
from runtime.config.time_zones import find_time_zone
from runtime.config.value_parsers import parse_datetime
from runtime.storage.durations import DAY_S, HOUR_S, QUARTER_HOUR_S
from runtime.storage.row_columns import Column

PeriodUnit = Literal["hour", "day", "week"]
PERIOD_UNITS: tuple[PeriodUnit, ...] = get_args(PeriodUnit)
MAX_PERIOD_COUNT = 50_000
MIN_UNIX_S = datetime(1900, 1, 1, tzinfo=timezone.utc).timestamp()
MAX_UNIX_S = datetime(9999, 1, 1, tzinfo=timezone.utc).timestamp()

_NOMINAL_DURATIONS_S = {"hour": HOUR_S, "day": DAY_S, "week": 7 * DAY_S}
_UTC_OFFSET_PATTERN = re.compile(r"\d[T ].*[Z+-]", re.IGNORECASE)


def parse_time_zone(text: str) -> tzinfo:
    """Return the time zone called `text`, or raise `ArgumentTypeError`."""
    if time_zone := (timezone.utc if text.upper() == "UTC" else find_time_zone(text)):
        return time_zone
    raise ArgumentTypeError(f"expected a time zone such as Europe/Paris, got {text!r}")


def parse_local_time(text: str, time_zone: tzinfo) -> datetime:
    """Parse `text` as an ISO 8601 time, which is in `time_zone` unless it has an offset."""
    parsed = parse_datetime(text)
    return parsed if _UTC_OFFSET_PATTERN.search(text) else parsed.replace(tzinfo=time_zone)


def format_local_time(unix_s: float, time_zone: tzinfo) -> str:
    """Return `unix_s` as ISO 8601 in whole seconds, with the UTC offset that `time_zone` has at that time."""
    return datetime.fromtimestamp(unix_s, time_zone).isoformat(timespec="seconds")


def validate_time_range(since_s: float, until_s: float, time_zone: tzinfo) -> None:
    """Raise `UserError` unless [`since_s`, `until_s`) is a non-empty range in the years 1900 to 9998."""
    if not (MIN_UNIX_S <= since_s <= MAX_UNIX_S and MIN_UNIX_S <= until_s <= MAX_UNIX_S):
        raise UserError("since or until is outside the years 1900 to 9998", "give a time within them")
    if since_s >= until_s:
        since, until = format_local_time(since_s, time_zone), format_local_time(until_s, time_zone)
        raise UserError(
            f"since ({since}) is not earlier than until ({until})", "give an earlier since or a later until"
        )


@lru_cache(maxsize=8)
def compute_period_bounds(since_s: float, until_s: float, by: str, time_zone: tzinfo) -> Column:
    """Return the n + 1 Unix times that delimit the n local periods that overlap [`since_s`, `until_s`).

    `by` is one of `PERIOD_UNITS`. Weeks start on Monday. An hour also ends where the UTC offset changes, so the hour
    that daylight saving time repeats is two periods. The result is cached, and therefore read-only.
    """
    if by not in PERIOD_UNITS:
        raise UserError(f"by is {by!r}", "give hour, day or week")
    validate_time_range(since_s, until_s, time_zone)
    if (period_count := (until_s - since_s) / _NOMINAL_DURATIONS_S[by]) > MAX_PERIOD_COUNT:
        since, until = format_local_time(since_s, time_zone), format_local_time(until_s, time_zone)
        raise UserError(
            f"the range from {since} to {until} has {period_count:,.0f} {by}s, and the limit is {MAX_PERIOD_COUNT:,}",
            "give a shorter range with since and until",
        )
    first_date, last_date = (datetime.fromtimestamp(unix_s, time_zone).date() for unix_s in (since_s, until_s))
    step_days = 7 if by == "week" else 1
    first_ordinal = first_date.toordinal() - first_date.weekday() % step_days
    starts_s = [
        datetime.combine(date.fromordinal(ordinal), time(), time_zone).timestamp()
        for ordinal in range(first_ordinal, last_date.toordinal() + 2 * step_days + 1, step_days)
    ]
    if by == "hour":
        starts_s = [start_s for day in pairwise(starts_s) for start_s in _list_hour_starts_s(*day, time_zone)]
    bounds_s = np.unique(np.array(starts_s, float))
    bounds_s = bounds_s[np.searchsorted(bounds_s, since_s, "right") - 1 : np.searchsorted(bounds_s, until_s) + 1]
    if (bounds_s % QUARTER_HOUR_S).any():
        raise UserError(
            f"the UTC offset of {time_zone} is not a multiple of 15 minutes in this range", "give a later since"
        )
    bounds_s.flags.writeable = False
    return bounds_s


def _list_hour_starts_s(day_start_s: float, day_end_s: float, time_zone: tzinfo) -> list[int]:
    if day_end_s - day_start_s == DAY_S and datetime.fromtimestamp(day_start_s, time_zone).time() == time():
        return list(range(int(day_start_s), int(day_end_s), HOUR_S))
    starts_s, previous_offset = [], None
    for unix_s in range(int(day_start_s), int(day_end_s), QUARTER_HOUR_S):
        local_time = datetime.fromtimestamp(unix_s, time_zone)
        if local_time.minute == 0 or local_time.utcoffset() != previous_offset:
            starts_s.append(unix_s)
        previous_offset = local_time.utcoffset()
    return starts_s

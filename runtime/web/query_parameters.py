"""Parsing of the query parameters that several routes share."""

import argparse
import math
import time
from datetime import timezone, tzinfo

from aiohttp import web

from runtime.storage.local_periods import parse_local_time, parse_time_zone
from runtime.web.errors import HttpError

_MAX_RANGE_S = 10**9


def parse_range_parameters(
    request: web.Request, default_range_s: float = math.inf, time_zone: tzinfo = timezone.utc
) -> tuple[float, float]:
    """Return the requested start and end in Unix seconds. A time without an offset is in `time_zone`.

    The range ends at `until`, or now. It starts at `since`, or else `seconds` or `default_range_s` before its end.
    """
    until_s = _parse_time_parameter(request, "until", time_zone) if "until" in request.query else time.time()
    if "since" in request.query:
        since_s = _parse_time_parameter(request, "since", time_zone)
    else:
        range_s = parse_integer_parameter(request, "seconds", _MAX_RANGE_S) or default_range_s
        since_s = max(0.0, until_s - range_s)
    if since_s >= until_s:
        raise HttpError(
            f"since ({request.query.get('since')}) is not earlier than until ({request.query.get('until', 'now')})",
            "give an earlier since",
        )
    return since_s, until_s


def parse_time_zone_parameter(request: web.Request, default: tzinfo) -> tzinfo:
    """Return the time zone that the parameter `time_zone` names, or `default` if it is absent."""
    try:
        return parse_time_zone(request.query["time_zone"]) if "time_zone" in request.query else default
    except argparse.ArgumentTypeError as error:
        raise HttpError(f"time_zone is invalid ({error})", f"correct it, or omit it for {default}") from None


def parse_integer_parameter(request: web.Request, parameter: str, max_value: int) -> int | None:
    """Return the value of `parameter`, which must be from 1 to `max_value`, or None if it is absent."""
    if (text := request.query.get(parameter)) is None:
        return None
    # The length is checked first, because int() raises for very long strings.
    if not text.isdecimal() or len(text) > len(str(max_value)) or not 1 <= int(text) <= max_value:
        raise HttpError(f"{parameter} is {text!r}", f"give an integer from 1 to {max_value}")
    return int(text)


def parse_boolean_parameter(request: web.Request, parameter: str) -> bool:
    text = request.query.get(parameter, "false")
    if text.lower() not in ("true", "1", "false", "0"):
        raise HttpError(f"{parameter} is {text!r}", "give true or false")
    return text.lower() in ("true", "1")


def _parse_time_parameter(request: web.Request, parameter: str, time_zone: tzinfo) -> float:
    text = request.query[parameter]
    try:
        timestamp = parse_local_time(text, time_zone)
    except argparse.ArgumentTypeError:
        timestamp = None
    if not timestamp or not 1970 < timestamp.year < 9999:
        raise HttpError(
            f"{parameter} is {text!r}, which is not an ISO 8601 time in the years 1971 to 9998",
            "write it as 2027-01-31T18:00:00Z, and encode an offset's + as %2B",
        )
    return timestamp.timestamp()

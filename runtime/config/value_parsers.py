"""Parsers for values that have the same syntax in the site file and on the command line.

Argument parsers import this module, so it depends only on the standard library.
"""

import re
from argparse import ArgumentTypeError
from datetime import datetime, timezone

MIN_ASPECT_RATIO = 0.1
MAX_ASPECT_RATIO = 10

_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)"


def parse_positive_number(text: str) -> float:
    if not re.fullmatch(_NUMBER_PATTERN, text) or not float(text):
        raise ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def parse_seconds(text: str) -> float:
    """Convert `text` in the format SS, MM:SS or H:MM:SS to seconds."""
    if not re.fullmatch(rf"(\d+:){{0,2}}{_NUMBER_PATTERN}", text.strip()):
        raise ArgumentTypeError(f"expected seconds, MM:SS or H:MM:SS, got {text!r}")
    return sum(float(part) * 60**exponent for exponent, part in enumerate(reversed(text.split(":"))))


def parse_positive_seconds(text: str) -> float:
    """Convert `text` to seconds as `parse_seconds` does, and reject zero."""
    if not (duration_s := parse_seconds(text)):
        raise ArgumentTypeError(f"expected a time above 0, got {text!r}")
    return duration_s


def parse_aspect_ratio(text: str) -> float:
    """Convert `text`, such as "16:9" or "1.78", to the ratio of width to height."""
    match = re.fullmatch(rf"({_NUMBER_PATTERN})(?: *[:/xX] *({_NUMBER_PATTERN}))?", text.strip())
    width, height = (float(match[1]), float(match[2] or 1)) if match else (0, 0)
    if not height or not MIN_ASPECT_RATIO <= width / height <= MAX_ASPECT_RATIO:
        raise ArgumentTypeError(f"expected an aspect ratio such as 16:9, 4:3 or 1.78, got {text!r}")
    return width / height


def parse_datetime(text: str) -> datetime:
    """Parse `text` as an ISO 8601 time, which is in UTC unless it has an offset."""
    try:
        return ensure_time_zone(datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00")))
    except ValueError:
        raise ArgumentTypeError(f"expected a time such as 2027-01-31 or 2027-01-31T18:00+01:00, got {text!r}") from None


def ensure_time_zone(time: datetime) -> datetime:
    """Return `time` with its time zone set to UTC if it has none."""
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)

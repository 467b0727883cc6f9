"""Progress reporting for both terminals and log files."""

import io
import sys
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_S = 20


def track_progress(items: Any, description: str, unit: str, **options: Any) -> "tqdm[Any]":
    """Wrap `items` in a tqdm progress bar. If stderr is not a terminal, print one line every `LOG_INTERVAL_S`."""
    if not sys.stderr.isatty():
        options |= {
            "mininterval": LOG_INTERVAL_S,
            "maxinterval": LOG_INTERVAL_S,
            "delay": LOG_INTERVAL_S,
            "miniters": 1,
            "file": _ProgressLineWriter(),
            "bar_format": "{desc}: {n} of {total}, {remaining} left{postfix}",
        }
    return tqdm(items, description, unit=unit, **options)


class _ProgressLineWriter(io.StringIO):
    """A text stream that prints each progress bar update to stderr as a separate line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)

"""Rounds a count to the precision that its interval supports, for a figure that people will quote."""

import math
from collections.abc import Sequence

_MIN_STEPS_PER_INTERVAL = 4
_SIGNIFICANT_DIGITS_WITHOUT_INTERVAL = 2


def format_rounded_count(count: float, interval: Sequence[int] | None) -> str:
    """Return text such as "about 1,200 (900 to 1,500)". The bounds of `interval` are rounded outward."""
    if not interval:
        excess_digits = max(0, len(str(round(count))) - _SIGNIFICANT_DIGITS_WITHOUT_INTERVAL)
        return f"about {int(round(count, -excess_digits)):,}"
    low, high = interval
    step = 10 ** math.floor(math.log10(max(1, (high - low) / _MIN_STEPS_PER_INTERVAL)))
    estimate = f"about {round(count / step) * step:,}"
    return estimate if low == high else f"{estimate} ({low // step * step:,} to {math.ceil(high / step) * step:,})"

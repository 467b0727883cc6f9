"""Formatting of counts, coverage and changes. An uncertain number always carries its direction of error."""

from functools import cache

from runtime.common.quality_flags import Uncertainty

_MAX_NEGLIGIBLE_CHANGE = 0.0005  # A smaller change would be shown as a signed zero.
UNCERTAINTY_PREFIXES = {
    Uncertainty.NONE: "",
    Uncertainty.MAY_BE_LOW: "at least ",
    Uncertainty.MAY_BE_HIGH: "at most ",
    Uncertainty.UNKNOWN: "about ",
}


@cache
def parse_uncertainty(label: str) -> Uncertainty:
    """Return the `Uncertainty` whose JSON value is `label`."""
    return Uncertainty[label.upper()]


def format_count(count: float | None, uncertainty: Uncertainty = Uncertainty.NONE) -> str:
    """Return `count` as an integer with the prefix for `uncertainty`, or "no data" if it is None."""
    return "no data" if count is None else f"{UNCERTAINTY_PREFIXES[uncertainty]}{count:,.0f}"


def format_coverage(fraction: float) -> str:
    """Return `fraction` as a percentage. Partial coverage is never rounded to 0% or 100%."""
    if 0 < fraction < 0.001:
        return "under 0.1%"
    return f"{min(round(100 * fraction, 1), 100 if fraction >= 1 else 99.9):g}%"


def format_change(current: float, previous: float) -> str:
    """Return the change from `previous` to `current` as a signed percentage, which is undefined from 0."""
    if abs(current - previous) <= _MAX_NEGLIGIBLE_CHANGE * previous:
        return "0.0%"
    return f"{current / previous - 1:+,.1%}".replace("-", "\N{MINUS SIGN}") if previous else "up from 0"


def format_quantity(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, with a plural s unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

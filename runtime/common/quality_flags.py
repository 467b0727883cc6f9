"""Quality flags: typed reasons not to trust a count. Outputs publish them as `doubts` and `doubt_codes`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntFlag
from typing import Literal

FlagCode = Literal[
    "too_dark",
    "heads_too_small",
    "not_upright",
    "aerial_view",
    "crowd_missed",
    "cross_check_higher",
    "cross_check_lower",
    "camera_moved",
    "view_partly_hidden",
    "view_not_recognised",
    "view_blurred",
    "low_detail",
    "motion_stopped",
    "no_sensor_noise",
    "aspect_squeezed",
    "frame_rate_too_low",
    "motion_too_fast",
    "started_after_reset",
    "door_not_counted",
]

UNDERCOUNT_CODES: frozenset[FlagCode] = frozenset(
    {"too_dark", "heads_too_small", "not_upright", "aerial_view", "crowd_missed", "cross_check_higher"}
)
"""The count may be too low. The camera's status stays `ok`, but the count cannot clear an alarm."""

CAMERA_FAULT_CODES: frozenset[FlagCode] = frozenset(
    {"camera_moved", "view_partly_hidden", "view_not_recognised", "view_blurred", "low_detail", "motion_stopped"}
)
"""The camera's status becomes `incomplete`, with the flag's message as the reason."""


class Uncertainty(IntFlag):
    """The directions in which a number may differ from the truth, beyond the model's usual error.

    The uncertainty of a sum is the `|` of its terms' uncertainties. A missing number is `UNKNOWN`.
    """

    NONE = 0
    MAY_BE_LOW = 1
    MAY_BE_HIGH = 2
    UNKNOWN = MAY_BE_LOW | MAY_BE_HIGH

    @property
    def label(self) -> str:
        """The value of the JSON field `uncertainty`."""
        return _UNCERTAINTY_LABELS[self]

    def negate(self) -> "Uncertainty":
        """Return the uncertainty of the number's negative."""
        return self if self in (Uncertainty.NONE, Uncertainty.UNKNOWN) else self ^ Uncertainty.UNKNOWN


_UNCERTAINTY_LABELS = ("none", "may_be_low", "may_be_high", "unknown")
_UNCERTAINTY_BY_CODE: dict[FlagCode, Uncertainty] = {
    **dict.fromkeys(UNDERCOUNT_CODES | CAMERA_FAULT_CODES, Uncertainty.MAY_BE_LOW),
    "cross_check_lower": Uncertainty.MAY_BE_HIGH,
    # These frames show another area or an earlier time, which may contain more people.
    "camera_moved": Uncertainty.UNKNOWN,
    "motion_stopped": Uncertainty.UNKNOWN,
}


@dataclass(frozen=True)
class QualityFlag:
    """A stable `code` for program logic, and a `message` for display only."""

    code: FlagCode
    message: str


def find_flag(flags: Iterable[QualityFlag], codes: frozenset[FlagCode]) -> QualityFlag | None:
    """Return the first of `flags` whose code is in `codes`, or None."""
    return next((flag for flag in flags if flag.code in codes), None)


def get_uncertainty(flags: Iterable[QualityFlag]) -> Uncertainty:
    """Return the direction of error that `flags` indicate for a count."""
    uncertainty = Uncertainty.NONE
    for flag in flags:
        uncertainty |= _UNCERTAINTY_BY_CODE.get(flag.code, Uncertainty.NONE)
    return uncertainty


def deduplicate_flags(flags: Iterable[QualityFlag]) -> tuple[QualityFlag, ...]:
    """Return the first flag with each code, in the order of `flags`."""
    flags_by_code: dict[FlagCode, QualityFlag] = {}
    for flag in flags:
        flags_by_code.setdefault(flag.code, flag)
    return tuple(flags_by_code.values())


def get_messages(flags: Iterable[QualityFlag]) -> list[str]:
    return [flag.message for flag in flags]


def get_codes(flags: Iterable[QualityFlag]) -> list[str]:
    return [flag.code for flag in flags]


def serialize_flags(flags: Iterable[QualityFlag]) -> dict[str, list[str]]:
    """Return the parallel `doubts` and `doubt_codes` lists of the JSON outputs."""
    flags = tuple(flags)
    return {"doubts": get_messages(flags), "doubt_codes": get_codes(flags)}

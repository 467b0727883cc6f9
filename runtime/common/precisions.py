"""The supported inference precisions. Argument parsers import this module, so it has no heavy imports."""

from typing import Literal, get_args

Precision = Literal["fp32", "fp16", "int8"]
PrecisionChoice = Literal["auto", Precision]

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""The precisions in order from the most accurate to the fastest."""
PRECISION_CHOICES: tuple[str, ...] = get_args(PrecisionChoice)

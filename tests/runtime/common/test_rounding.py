"""Tests of the rounding of counts."""

import pytest

from runtime.common.rounding import format_rounded_count


@pytest.mark.parametrize(
    ("count", "interval", "expected_text"),
    [
        (1234.5, [931, 1488], "about 1,200 (900 to 1,500)"),
        (123.4, [101, 152], "about 120 (100 to 160)"),
        (12.2, [6, 25], "about 12 (6 to 25)"),
        (0.0, [0, 0], "about 0"),
        (1234.5, None, "about 1,200"),
        (7.6, None, "about 8"),
    ],
)
def test_count_is_rounded_to_precision_of_interval(count, interval, expected_text):
    assert format_rounded_count(count, interval) == expected_text

"""The crossings of a line, or of several lines together, over a whole report, and their change."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from runtime.common.quality_flags import Uncertainty
from runtime.report.aggregation import DIRECTIONS, Aggregator
from runtime.report.report_data import ReportData
from runtime.storage.footfall import FootfallSummary


@dataclass(frozen=True)
class FootfallChange:
    """The crossings, by direction, in the hours that were counted reliably in both the report and the earlier range."""

    current: dict[str, int]
    previous: dict[str, int]
    coverage: float
    """The fraction of the report's range that those hours make up."""


@dataclass(frozen=True)
class FootfallTotal:
    """The summed crossings of `places`. `crossings` is by direction, and is empty if none of them was ever counted."""

    places: list[str]
    crossings: dict[str, int]
    uncertainty: Uncertainty
    coverage: float
    change: FootfallChange | None

    @classmethod
    def from_lines(cls, lines: Sequence[Aggregator], summaries: Mapping[str, FootfallSummary]) -> "FootfallTotal":
        """Return the sum of `lines`. A line that was never counted makes it a lower bound."""
        counted_lines = [line for line in lines if line.bin_crossings]
        crossings = {
            direction: round(sum(float(line.bin_crossings[direction].sum()) for line in counted_lines))
            for direction in (DIRECTIONS if counted_lines else ())
        }
        uncertainties = (line.crossings_uncertainty if line.bin_crossings else Uncertainty.MAY_BE_LOW for line in lines)
        return cls(
            places=[line.place for line in lines],
            crossings=crossings,
            uncertainty=reduce(operator.or_, uncertainties) if counted_lines else Uncertainty.UNKNOWN,
            coverage=sum(line.coverage for line in lines) / len(lines),
            change=_sum_comparisons([summaries[line.place] for line in lines]) if summaries else None,
        )

    @property
    def label(self) -> str:
        return self.places[0] if len(self.places) == 1 else f"sum of {len(self.places)} lines"

    def serialize(self) -> dict[str, object]:
        """Return the JSON object of this total."""
        change, comparison = self.change, None
        if change:
            comparison = {"coverage": change.coverage} | {
                direction: {
                    "current": change.current[direction],
                    "previous": previous,
                    "change": round(change.current[direction] / previous - 1, 4) if previous else None,
                }
                for direction, previous in change.previous.items()
            }
        return {
            "places": self.places,
            **{direction: self.crossings.get(direction) for direction in DIRECTIONS},
            "uncertainty": self.uncertainty.label,
            "coverage": self.coverage,
            "comparison": comparison,
        }


def compute_site_totals(report: ReportData) -> list[FootfallTotal]:
    """Return a site's footfall: that of each group of lines or, if there is no group, the sum of all lines.

    Groups are never added up, because they may share lines.
    """
    if report.line_groups:
        return [FootfallTotal.from_lines([group], report.footfall) for group in report.line_groups]
    return [FootfallTotal.from_lines(report.lines, report.footfall)] if report.lines else []


def _sum_comparisons(summaries: Sequence[FootfallSummary]) -> FootfallChange | None:
    comparisons = [summary["comparison"] for summary in summaries if summary["comparison"]]
    if not comparisons:
        return None
    by_direction = {"in": [item["in"] for item in comparisons], "out": [item["out"] for item in comparisons]}
    return FootfallChange(
        current={direction: sum(item["current"] for item in items) for direction, items in by_direction.items()},
        previous={direction: sum(item["previous"] for item in items) for direction, items in by_direction.items()},
        coverage=sum(comparison["coverage"] for comparison in comparisons) / len(summaries),
    )

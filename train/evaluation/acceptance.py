"""The result of an acceptance test of counting lines, as data and as a certificate to sign."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from runtime.benchmark.table import TableRow, format_table
from runtime.report.time_format import format_duration, format_position

Verdict = Literal["pass", "fail", "incomplete"]

# Below this tally, one person is more than 1% of it.
_MIN_PRECISE_TALLY = 100
_METHOD_NOTE = (
    "The error is the count minus the tally. Within a period, a missed person and a person counted twice cancel out. "
    "The result holds for these recordings and settings."
)
_SIGNATURE_LINE = "{party}: name ____________________  signature ____________________  date __________"


@dataclass
class PeriodScore:
    """The tally and the count between two offsets into a video. `to_s` is None for the video's end."""

    from_s: float
    to_s: float | None
    tally: int
    counted: int = 0
    missed_s: float = 0
    """The time in which the line was not counted completely."""

    def contains(self, position_s: float) -> bool:
        return self.from_s <= position_s < (self.to_s or math.inf)

    def measure_overlap_s(self, start_s: float, end_s: float) -> float:
        """Return the number of seconds between `start_s` and `end_s` that are in this period."""
        return max(0, min(end_s, self.to_s or math.inf) - max(start_s, self.from_s))


@dataclass(frozen=True)
class LineScore:
    """The tallied periods of one line in one direction."""

    line: str
    direction: str
    periods: list[PeriodScore]

    @property
    def tally(self) -> int:
        return sum(period.tally for period in self.periods)

    @property
    def counted(self) -> int:
        return sum(period.counted for period in self.periods)

    @property
    def error(self) -> int:
        return self.counted - self.tally

    @property
    def missed_s(self) -> float:
        return sum(period.missed_s for period in self.periods)


@dataclass(frozen=True)
class AcceptanceResult:
    """The scores of an acceptance test.

    Attributes:
        conditions: The label and description of each input, which identify what was tested.
        scores: A score for each tallied line and direction.
        tolerance_percent: The largest error that passes, relative to the tally, or None if none was agreed.
        is_read_completely: Whether every video was read without an error.
        untallied_lines: The site's lines that were not tested.
        flag_messages: The quality flags that the tallied lines had at any time.
    """

    conditions: list[tuple[str, str]]
    scores: list[LineScore]
    tolerance_percent: float | None
    is_read_completely: bool
    untallied_lines: list[str]
    flag_messages: list[str]

    @property
    def verdict(self) -> Verdict | None:
        """The worst verdict of any score."""
        verdicts = [self.judge_score(score) for score in self.scores]
        return "incomplete" if "incomplete" in verdicts else "fail" if "fail" in verdicts else verdicts[0]

    @property
    def overall_error_percent(self) -> float | None:
        """The sum of the scores' absolute errors relative to the sum of their tallies, so that none cancels another."""
        absolute_error = sum(abs(score.error) for score in self.scores)
        return _compute_percent(absolute_error, sum(score.tally for score in self.scores))

    def judge_score(self, score: LineScore) -> Verdict | None:
        """Return "incomplete" if any time was not counted, and otherwise the verdict if there is a tolerance."""
        if score.missed_s or not self.is_read_completely:
            return "incomplete"
        if self.tolerance_percent is None:
            return None
        return "pass" if 100 * abs(score.error) <= self.tolerance_percent * score.tally else "fail"

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON fields."""
        lines = [
            {
                "line": score.line,
                "direction": score.direction,
                "tally": score.tally,
                "counted": score.counted,
                "error": score.error,
                "error_percent": _compute_percent(score.error, score.tally),
                "missed_s": round(score.missed_s, 3),
                "verdict": self.judge_score(score),
                "periods": [asdict(period) for period in score.periods],
            }
            for score in self.scores
        ]
        return {
            "verdict": self.verdict,
            "tolerance_percent": self.tolerance_percent,
            "error_percent": self.overall_error_percent,
            "lines": lines,
            "conditions": [f"{label}: {description}" for label, description in self.conditions],
            "notes": self._list_notes(),
        }

    def format_certificate(self) -> str:
        """Return the conditions, scores, verdict and notes as plain text, followed by signature lines."""
        score_rows = [
            {"Line": score.line, "Direction": score.direction}
            | _format_counts(score.tally, score.counted)
            | ({"Result": self.judge_score(score)} if self.verdict else {})
            for score in self.scores
        ]
        sections = [
            "Acceptance test of line counting",
            "\n".join(f"{label + ':':<10}{description}" for label, description in self.conditions),
            format_table(score_rows),
        ]
        if any(period.from_s or period.to_s for score in self.scores for period in score.periods):
            sections.append(format_table(self._list_period_rows()))
        sections += [self._describe_verdict(), "\n".join(f"- {note}" for note in self._list_notes())]
        sections += [_SIGNATURE_LINE.format(party=party) for party in ("Customer", "Supplier")]
        return "\n\n".join(sections)

    def _list_period_rows(self) -> list[TableRow]:
        return [
            {
                "Line": score.line,
                "Direction": score.direction,
                "From": format_position(period.from_s),
                "To": format_position(period.to_s) if period.to_s else "end",
            }
            | _format_counts(period.tally, period.counted)
            for score in self.scores
            for period in score.periods
        ]

    def _describe_verdict(self) -> str:
        sentences = []
        if (error_percent := self.overall_error_percent) is not None:
            sentences.append(f"Without their signs, the errors add up to {error_percent:.1f}% of the tally.")
        if self.verdict == "incomplete":
            sentences.append("Result: INCOMPLETE. Part of the tallied time was not counted, so this test is not valid.")
        elif self.verdict:
            criterion = f"Each line and direction must be within {self.tolerance_percent:g}% of its tally."
            sentences.append(f"{criterion} Result: {self.verdict.upper()}.")
        return "\n".join(sentences) or "The tally has no crossings, so no relative error can be given."

    def _list_notes(self) -> list[str]:
        notes = [_METHOD_NOTE]
        if not self.is_read_completely:
            notes.append("Part of a video is corrupt or missing.")
        missed_s_by_line = {score.line: score.missed_s for score in self.scores if score.missed_s}
        notes += [
            f"{line} was not counted for {format_duration(missed_s)}." for line, missed_s in missed_s_by_line.items()
        ]
        notes += [f"Quality flag on {message}." for message in self.flag_messages]
        notes += [
            f"{line} fits its tally much better with in and out swapped; check the order of its points."
            for line in self._list_swapped_lines()
        ]
        if any(score.tally < _MIN_PRECISE_TALLY for score in self.scores):
            notes.append(f"A tally of under {_MIN_PRECISE_TALLY} people gives only a rough percentage.")
        if self.untallied_lines:
            notes.append(f"These lines were not tested: {', '.join(self.untallied_lines)}.")
        return notes

    def _list_swapped_lines(self) -> list[str]:
        """Return the lines whose absolute error would be less than half with their directions swapped."""
        inward_scores = {score.line: score for score in self.scores if score.direction == "in"}
        swapped_lines = []
        for outward in self.scores:
            if outward.direction == "out" and (inward := inward_scores.get(outward.line)):
                swapped_error = abs(inward.counted - outward.tally) + abs(outward.counted - inward.tally)
                if 2 * swapped_error < abs(inward.error) + abs(outward.error):
                    swapped_lines.append(outward.line)
        return swapped_lines


def _compute_percent(error: int, tally: int) -> float | None:
    return round(100 * error / tally, 2) if tally else None


def _format_counts(tally: int, counted: int) -> TableRow:
    error = counted - tally
    percent = _compute_percent(error, tally)
    return {
        "Tally": tally,
        "Counted": counted,
        "Error": f"{error:+}" if error else "0",
        "Error %": None if percent is None else f"{percent:+.1f}" if error else "0.0",
    }

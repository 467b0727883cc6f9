"""A comparison of several sites' histories over one time range. Sites are neither ranked nor added up."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from runtime.common.errors import UserError
from runtime.report.footfall_totals import FootfallTotal, compute_site_totals
from runtime.report.history import HistoryOptions, build_history_report, query_history_span
from runtime.report.report_data import ReportData
from runtime.report.time_format import TimeSpan
from runtime.state.records import format_iso_time

logger = logging.getLogger(__name__)

_MAX_CHARTED_LINES = 3


@dataclass
class SiteSummary:
    """One site of a comparison. It has either a `report`, or the `error` that explains why it has none."""

    name: str
    path: Path
    report: ReportData | None = None
    """The site's report, whose `footfall` is reduced to the lines that the comparison charts."""
    error: UserError | None = None
    totals: list[FootfallTotal] = field(default_factory=list)
    """The footfall of the site as a whole."""
    line_totals: list[FootfallTotal] = field(default_factory=list)

    def serialize(self) -> dict[str, object]:
        """Return the JSON object of this site, which lacks the periods and days of a report on it alone."""
        error = str(self.error) if self.error else None
        fields: dict[str, object] = {"name": self.name, "path": str(self.path), "error": error}
        if self.report:
            fields |= self.report.serialize() | {"totals": [total.serialize() for total in self.totals]}
            del fields["footfall"]
        return fields


@dataclass
class SiteComparison:
    """The sites in the order in which they were given, and the time span that all of their figures refer to."""

    span: TimeSpan
    sites: list[SiteSummary]

    @property
    def is_complete(self) -> bool:
        """Whether every site has a report."""
        return all(site.report for site in self.sites)

    def to_json(self) -> str:
        """Return the one-line summary that `--json` prints."""
        span = {"from": format_iso_time(self.span.start_s), "to": format_iso_time(self.span.end_s)}
        return json.dumps(span | {"sites": [site.serialize() for site in self.sites]}, allow_nan=False)


def assign_site_names(inputs: Sequence[tuple[str | None, Path]]) -> dict[str, Path]:
    """Return the path of each (name, path) of `inputs` by its name, or raise `UserError` if a file or a name repeats.

    A missing name becomes the part of the path that differs between the files, so `north/history.db` beside
    `south/history.db` is "north".
    """
    paths_by_identity: dict[object, Path] = {}
    for _, path in inputs:
        identity = (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
        if identity in paths_by_identity:
            raise UserError(f"{paths_by_identity[identity]} and {path} are the same file", "give each history once")
        paths_by_identity[identity] = path
    sites: dict[str, Path] = {}
    for (name, path), default_name in zip(inputs, _derive_names([path for _, path in inputs]), strict=True):
        name = name or default_name
        if name in sites:
            raise UserError(f"{sites[name]} and {path} are both called {name!r}", "name each one, as NAME=FILE")
        sites[name] = path
    return sites


def compare_sites(
    paths: Mapping[str, Path], since_s: float | None, until_s: float | None, options: HistoryOptions
) -> SiteComparison:
    """Return a comparison of the histories at `paths`, which are keyed by site name, over [`since_s`, `until_s`).

    The bounds are Unix times, and default to the earliest start and the latest end of any history. Time that a history
    lacks is missed time. A history that cannot be read is listed with its error, which is raised if none can be read.
    """
    sites = [SiteSummary(name, path) for name, path in paths.items()]
    data_spans = []
    for site in sites:
        try:
            data_spans.append(query_history_span(site.path))
        except UserError as error:
            site.error = error
    if data_spans:
        union = TimeSpan.from_union(data_spans)
        max_row_count = options.max_row_count and math.ceil(options.max_row_count / len(data_spans))
        options = replace(options, min_end_s=union.end_s, max_row_count=max_row_count)
        # Fixed bounds keep the spans equal even if a running site adds rows meanwhile.
        since_s, until_s = union.start_s if since_s is None else since_s, union.end_s if until_s is None else until_s
    for site in (site for site in sites if not site.error):
        try:
            _summarize_site(site, build_history_report(site.path, since_s, until_s, options))
        except UserError as error:
            site.error = error
    errors = [site.error for site in sites if site.error]
    if len(errors) == len(sites):
        raise UserError(f"none of the {len(sites)} histories can be compared: {errors[0].cause}", errors[0].remedy)
    for site in (site for site in sites if site.error):
        logger.warning("The report has no figures for %s: %s", site.name, site.error)
    return SiteComparison(TimeSpan.from_union(site.report.span for site in sites if site.report), sites)


def _derive_names(paths: Sequence[Path]) -> list[str]:
    """Return each of `paths` without its suffix, and without the leading and trailing parts that all of them share."""
    parts = [(*path.parent.resolve().parts, path.stem) for path in paths]
    for index, remainder in ((0, slice(1, None)), (-1, slice(-1))):
        while all(len(path_parts) > 1 and path_parts[index] == parts[0][index] for path_parts in parts):
            parts = [path_parts[remainder] for path_parts in parts]
    return ["/".join(path_parts) for path_parts in parts]


def _summarize_site(site: SiteSummary, report: ReportData) -> None:
    """Store `report` and its totals in `site`, without the details that would take memory for each of many sites."""
    site.report = report
    site.totals = compute_site_totals(report)
    site.line_totals = [FootfallTotal.from_lines([line], report.footfall) for line in report.lines]
    counted_lines = [line for line in report.lines if line.bin_crossings]
    charted_lines = [line for line in counted_lines if line in report.line_groups] or counted_lines
    report.footfall = {line.place: report.footfall[line.place] for line in charted_lines[:_MAX_CHARTED_LINES]}

"""Rendering of a comparison of sites as one self-contained HTML file without scripts."""

from datetime import tzinfo
from typing import NamedTuple

from runtime.common.quality_flags import Uncertainty
from runtime.report.footfall_view import format_date_range
from runtime.report.number_format import format_count, format_quantity
from runtime.report.page import PageViewModel, SummaryTile, format_time_range, render_template
from runtime.report.report_data import ReportData
from runtime.report.sites import SiteComparison, SiteSummary
from runtime.report.time_format import TimeFormatter
from runtime.storage.footfall import MIN_RELIABLE_COVERAGE

_MAX_NAMES_IN_TILE = 5


class _SiteView(NamedTuple):
    """A site with the text of its cells in the table of sites. `page` is None if it has no report."""

    site: SiteSummary
    page: PageViewModel | None = None
    peak: str = ""
    alarm_count: str = ""


def render_comparison_html(comparison: SiteComparison, time_zone: tzinfo, title: str | None = None) -> bytes:
    """Return `comparison` as a UTF-8 HTML document, with times in `time_zone`."""
    formatter = TimeFormatter(time_zone)
    summaries = (summary for site in comparison.sites if site.report for summary in site.report.footfall.values())
    return render_template(
        "sites.html",
        formatter,
        title=title or "Site comparison",
        time_range=format_time_range(comparison.span, formatter),
        previous_range=next((format_date_range(summary["previous"]) for summary in summaries), None),
        notes=dict.fromkeys(note for site in comparison.sites if site.report for note in site.report.notes),
        tiles=_build_tiles(comparison),
        views=[_create_site_view(site, time_zone) for site in comparison.sites],
    )


def format_comparison_headline(comparison: SiteComparison) -> str:
    """Return the number of sites that have figures, as one line for the log."""
    report_count, site_count = sum(bool(site.report) for site in comparison.sites), len(comparison.sites)
    return f"{site_count} sites" if comparison.is_complete else f"{report_count} of {site_count} sites"


def _create_site_view(site: SiteSummary, time_zone: tzinfo) -> _SiteView:
    if not (report := site.report):
        return _SiteView(site)
    peak, place = "no data", report.peak_place
    if place and place.peak:
        # Beside other sites, a peak must show that a higher one may have been missed in any place.
        is_reliable = all(aggregator.coverage >= MIN_RELIABLE_COVERAGE for aggregator in report.places)
        uncertainty = place.peak.uncertainty | (Uncertainty.NONE if is_reliable else Uncertainty.MAY_BE_LOW)
        peak = format_count(place.peak.value, uncertainty)
    return _SiteView(site, PageViewModel(report, time_zone), peak, _format_alarm_count(report))


def _format_alarm_count(report: ReportData) -> str:
    if report.coverage >= MIN_RELIABLE_COVERAGE and report.expired_until_s is None:
        return format_count(report.raised_count)
    return format_count(report.raised_count, Uncertainty.MAY_BE_LOW) if report.raised_count else "none known"


def _build_tiles(comparison: SiteComparison) -> list[SummaryTile]:
    reports = {site.name: site.report for site in comparison.sites if site.report}
    failed_names = [site.name for site in comparison.sites if not site.report]
    alarmed_names = [name for name, report in reports.items() if report.raised_count]
    incomplete_names = [name for name, report in reports.items() if report.coverage < MIN_RELIABLE_COVERAGE]
    site_count = f"{len(reports)} of {len(comparison.sites)}" if failed_names else str(len(reports))
    failures = f"No figures for {_join_names(failed_names)}" if failed_names else ""
    return [
        SummaryTile("Sites", site_count, failures, "warn" if failed_names else ""),
        SummaryTile(
            "With a known alarm",
            format_quantity(len(alarmed_names), "site"),
            _join_names(alarmed_names),
            "bad" if alarmed_names else "",
        ),
        SummaryTile(
            f"With coverage under {MIN_RELIABLE_COVERAGE:.0%}",
            format_quantity(len(incomplete_names), "site"),
            _join_names(incomplete_names),
            "warn" if incomplete_names else "",
        ),
    ]


def _join_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES_IN_TILE
    return ", ".join(names[:_MAX_NAMES_IN_TILE]) + (f" and {omitted_count} more" if omitted_count > 0 else "")

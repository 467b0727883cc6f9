"""Rendering of report data as one self-contained HTML file without scripts."""

import base64
import heapq
import re
from datetime import tzinfo
from typing import NamedTuple

from runtime.common.interval import TARGET_COVERAGE, format_interval_suffix
from runtime.common.quality_flags import Uncertainty
from runtime.config.flow import FLOW_MEASURES
from runtime.report import chart
from runtime.report.aggregation import BIN_COUNT, DIRECTIONS, MISSED_CROSSINGS_REASON, Aggregator, Peak
from runtime.report.alarms import AlarmInterval, AlarmLog
from runtime.report.footfall_totals import FootfallChange, FootfallTotal, compute_site_totals
from runtime.report.footfall_view import FootfallView
from runtime.report.number_format import UNCERTAINTY_PREFIXES, format_change, format_count, format_coverage
from runtime.report.report_data import COUNTED_KINDS, ReportData, ReportImage
from runtime.report.templating import create_environment
from runtime.report.time_format import TimeFormatter, TimeSpan, format_duration, format_position
from runtime.state.measures import ALARM_MEASURES, get_measure_unit
from runtime.storage.footfall import MIN_RELIABLE_COVERAGE

_MAX_LISTED_ALARM_INTERVALS = 20
_MIN_COMPARISON_COVERAGE = 0.5  # A summary table shows no change that rests on a smaller fraction of the hours.
_INTERVAL_NOTE = (
    f"A likely range is meant to hold the true count of a camera's frame {TARGET_COVERAGE:.0%} of the time. A peak is "
    "the highest of many counts, so its range may be too high. Zones, groups and means have no range."
)
_END_STATE_SUFFIXES = {
    "cleared": "",
    "removed": ", when it was removed",
    "inactive": ", when its active hours ended",
    "raised": ", when it was raised anew without clearing",
}


def render_html(report: ReportData, time_zone: tzinfo, title: str | None = None) -> bytes:
    """Return `report` as a UTF-8 HTML document, with times in `time_zone`."""
    page = PageViewModel(report, time_zone)
    time_range = format_time_range(report.span, page.formatter)
    return render_template("report.html", page.formatter, page=page, report=report, title=title, time_range=time_range)


def render_template(name: str, formatter: TimeFormatter, **values: object) -> bytes:
    """Return the template `name` as UTF-8, rendered with `values` and with times formatted by `formatter`."""
    environment = create_environment()
    environment.filters.update(
        alarm_rule=_format_alarm_rule,
        base64=lambda content: base64.b64encode(content).decode(),
        change=_format_change,
        coverage=format_coverage,
        crossing_totals=_format_crossing_totals,
        duration=format_duration,
        measurement=_format_measurement,
        peak=_format_peak_count,
        people=format_count,
        raised_value=_format_raised_value,
        time=formatter.format_time,
        untrusted_percent=_format_untrusted_percent,
    )
    environment.globals.update(
        min_comparison_coverage=_MIN_COMPARISON_COVERAGE,
        min_reliable_coverage=MIN_RELIABLE_COVERAGE,
        missed_crossings_note=MISSED_CROSSINGS_REASON,
    )
    return environment.get_template(name).render(values).encode(errors="replace")


def format_time_range(span: TimeSpan, formatter: TimeFormatter) -> str:
    """Return the start, the end and the length of `span`, and the time zone of `formatter`."""
    start, end = formatter.format_time(span.start_s), formatter.format_time(span.end_s)
    note = f"Times are in {formatter.time_zone}." if formatter.time_zone else "Times are positions in the recording."
    return f"{start} to {end} ({format_duration(span.length_s)}). {note}"


def format_headline(report: ReportData, time_zone: tzinfo) -> str:
    """Return the overall peak of `report`, with its place and its time in `time_zone`, as one line for the log."""
    aggregator = report.peak_place
    if not aggregator or not aggregator.peak:
        return "no frame could be counted"
    page = PageViewModel(report, time_zone)
    count, time = _format_peak_count(aggregator.peak), page.format_peak_time(aggregator, aggregator.peak)
    headline = f"peak {count} in {aggregator.place} {time}{page.format_peak_interval(aggregator)}"
    return headline + _format_camera_motion(report)


class SummaryTile(NamedTuple):
    """One of the key figures at the top of a page."""

    label: str
    value: str
    detail: str
    css_class: str = ""


class _MeasureRow(NamedTuple):
    place: str
    label: str
    unit: str
    mean: float | None
    peak: Peak
    remarks: list[str]
    measured_s: float


class PageViewModel:
    """Computes the plain-text values and the charts that `templates/report.html` lays out."""

    def __init__(self, report: ReportData, time_zone: tzinfo) -> None:
        self.report = report
        self.formatter = TimeFormatter(time_zone if report.is_dated else None)
        self.is_from_recordings = bool(report.recording_starts_s)
        self.places = sorted(report.places, key=lambda place: (place.kind != "group", _split_numbers(place.place)))
        self._aggregators = {aggregator.place: aggregator for aggregator in (*report.flow_places, *self.places)}
        line_groups = report.line_groups
        views = [FootfallView(line, report.footfall.get(line.place), line in line_groups) for line in report.lines]
        self.lines = sorted(views, key=lambda view: (not view.is_group, _split_numbers(view.line.place)))

    def get_notes(self) -> list[str]:
        report = self.report
        return [*report.notes, _INTERVAL_NOTE] if any(report.peak_intervals.values()) else report.notes

    def format_peak_time(self, aggregator: Aggregator, peak: Peak) -> str:
        """Return the time of `peak` as a prepositional phrase. A count row has only an interval for it."""
        time = self.formatter.format_time(peak.span.start_s)
        if not self.is_from_recordings and peak.span.length_s:
            return f"in the {format_duration(peak.span.length_s)} from {time}"
        recording_start_s = self.report.recording_starts_s.get(aggregator.place)
        if recording_start_s is None or not self.report.is_dated:
            return f"at {time}"
        return f"at {time} ({format_position(peak.span.start_s - recording_start_s)} into the video)"

    def format_peak_interval(self, aggregator: Aggregator) -> str:
        return format_interval_suffix(self.report.get_peak_interval(aggregator))

    def format_peak_details(self, aggregator: Aggregator, peak: Peak) -> str:
        density = f", {peak.per_m2:.2g} people/m²" if peak.per_m2 else ""
        messages = self.report.peak_flag_messages.get(aggregator.place, ())
        flags = "".join(f" Quality flag: {message}." for message in messages)
        return f"{self.format_peak_interval(aggregator)}{density}, {self.format_peak_time(aggregator, peak)}.{flags}"

    def format_caption(self, image: ReportImage, explanation: str) -> str:
        caption = f"{image.camera} at {self.formatter.format_time(image.unix_s)}. {explanation}"
        if image.interval:
            caption += f" Count for this camera: {image.count:,.0f}{format_interval_suffix(image.interval)}."
        return caption

    def build_tiles(self) -> list[SummaryTile]:
        tiles = [self._build_peak_tile(), self._build_alarms_tile(), self._build_coverage_tile()]
        return [*self._build_footfall_tiles(), *tiles]

    def build_count_chart(self, aggregator: Aggregator) -> chart.Chart:
        return chart.build_count_chart(aggregator, self._get_place_alarms(aggregator), self.formatter)

    def build_count_legend(self, aggregator: Aggregator) -> dict[str, str]:
        """Return the legend's labels by CSS class."""
        bin_length_s = aggregator.span.length_s / BIN_COUNT
        if self.is_from_recordings and bin_length_s <= (self.report.every_s or 0):
            labels = {"mean": "count", "peak": "peak"}
        else:
            labels = {"mean": "mean", "highest": f"highest in {format_duration(bin_length_s)}", "peak": "peak"}
        if aggregator.untrusted_s:
            labels["lower"] = "uncertain count"
        labels |= self._build_common_legend(aggregator)
        if any(log.rule and log.measure == "count" for log in self._get_place_alarms(aggregator)):
            labels["limit"] = "alarm limit"
        return labels

    def build_bar_chart(self, line: Aggregator, bars: chart.CrossingBars) -> chart.Chart:
        return chart.build_bar_chart(line, bars, self._get_place_alarms(line), self.formatter)

    def build_bar_legend(self, line: Aggregator, bars: chart.CrossingBars) -> dict[str, str]:
        labels = {"bar-in": f"in per {bars.unit} (above)", "bar-out": "out (below)"}
        if bars.previous:
            labels["previous"] = "period before (dotted if not counted in full)"
        if bars.current.is_incomplete.any():
            labels["hatched"] = "not counted in full"
        return labels | self._build_common_legend(line)

    def build_cumulative_chart(self, line: Aggregator) -> chart.Chart:
        return chart.build_cumulative_chart(line, self._get_place_alarms(line), self.formatter)

    def build_cumulative_legend(self, line: Aggregator) -> dict[str, str]:
        return {"in": "in, so far", "out": "out, so far"} | self._build_common_legend(line)

    def get_alarm_span(self, log: AlarmLog) -> TimeSpan:
        """Return the time span for which the events of the alarm are known."""
        aggregator = self._aggregators.get(log.place)
        return self.report.alarm_span or (aggregator.span if aggregator else self.report.span)

    def format_alarm_summary(self, log: AlarmLog) -> str:
        aggregator, span = self._aggregators.get(log.place), self.get_alarm_span(log)
        raised_s = sum(max(0, interval.clip_to_span(span).length_s) for interval in log.intervals)
        frequency = "once" if len(log.intervals) == 1 else f"{len(log.intervals):,} times"
        text = f"Raised {frequency}, for {format_duration(raised_s)} of this span." if log.intervals else "Not raised."
        if acknowledged_count := sum(interval.acknowledged_s is not None for interval in log.intervals):
            text += f" Acknowledged: {acknowledged_count:,} of {len(log.intervals):,}."
        if log.unevaluated_s:
            text += f" It could not be evaluated for {format_duration(log.unevaluated_s)}."
        if aggregator and aggregator.untrusted_s > log.unevaluated_s + 1 and log.measure != "down":
            text += f" For {format_duration(aggregator.untrusted_s)} its place had no trustworthy count."
        return text

    def select_longest_intervals(self, log: AlarmLog) -> list[AlarmInterval]:
        """Return the `_MAX_LISTED_ALARM_INTERVALS` longest intervals of `log`, in chronological order."""
        span = self.get_alarm_span(log)
        longest = heapq.nlargest(
            _MAX_LISTED_ALARM_INTERVALS, log.intervals, key=lambda interval: interval.clip_to_span(span).length_s
        )
        return sorted(longest, key=lambda interval: interval.clip_to_span(span).start_s)

    def format_interval_end(self, log: AlarmLog, interval: AlarmInterval) -> str:
        """Return when `interval` ended, and say so if a change in `log` may have ended it instead of the crowd."""
        if interval.ended_s is None:
            return "not by the end"
        suffix = _END_STATE_SUFFIXES[str(interval.end_state)]
        if not suffix and log.has_change_during(interval):
            suffix = ", after a change of settings"
        return self.formatter.format_time(interval.ended_s) + suffix

    def format_expiry_note(self) -> str:
        """Return a sentence on the time for which alarms are no longer known, which is empty if there is none."""
        expired_until_s = self.report.expired_until_s
        if expired_until_s is None:
            return ""
        if expired_until_s >= self.report.span.end_s:
            return "The alarms of this time have expired (keep_days)."
        return f"Alarms before {self.formatter.format_time(expired_until_s)} have expired (keep_days)."

    def build_measure_rows(self) -> list[_MeasureRow]:
        return [
            self._build_measure_row(aggregator, key)
            for aggregator in self.report.flow_places
            for key in FLOW_MEASURES
            if key in aggregator.measures
        ]

    def group_places_by_gaps(self) -> list[list[Aggregator]]:
        """Return the places that have coverage gaps. Places with equal gaps, such as a camera's, are one group."""
        groups: dict[object, list[Aggregator]] = {}
        for aggregator in (*self.places, *self.report.flow_places):
            if aggregator.gaps and (aggregator in self.places or aggregator.kind not in COUNTED_KINDS):
                key = (tuple(aggregator.gaps), aggregator.gap_count, aggregator.untrusted_s)
                groups.setdefault(key, []).append(aggregator)
        return list(groups.values())

    def _build_footfall_tiles(self) -> list[SummaryTile]:
        """Return a tile for the site's footfall if that is one total, as it is unless the site has several groups."""
        totals = compute_site_totals(self.report)
        if len(totals) != 1 or not totals[0].crossings:
            return []
        [total] = totals
        inward, outward = (format_count(total.crossings[direction], total.uncertainty) for direction in DIRECTIONS)
        css_class = "warn" if total.uncertainty else ""
        return [
            SummaryTile("Footfall", f"{inward}\N{NO-BREAK SPACE}in", f"and {outward} out ({total.label})", css_class)
        ]

    def _build_peak_tile(self) -> SummaryTile:
        report, aggregator = self.report, self.report.peak_place
        if not aggregator or not aggregator.peak:
            return SummaryTile("Peak", "unknown", "No frame could be counted", "warn")
        peak = aggregator.peak
        interval, time = self.format_peak_interval(aggregator), self.format_peak_time(aggregator, peak)
        detail = f"{interval} in {aggregator.place} {time}".lstrip()
        if report.every_s:
            detail += f", among frames {report.every_s:g} s apart"
        if aggregator.untrusted_s:
            detail += ". It may have been higher while there was no trustworthy count"
        detail += _format_camera_motion(report)
        has_flags = bool(report.peak_flag_messages.get(aggregator.place))
        if has_flags:
            detail += ". This count has a quality flag"
        css_class = "warn" if peak.uncertainty or has_flags else ""
        return SummaryTile("Peak", _format_peak_count(peak), detail, css_class)

    def _build_alarms_tile(self) -> SummaryTile:
        label, alarms = "Alarms raised", self.report.alarms
        expiry_note = self.format_expiry_note()
        if raised_count := self.report.raised_count:
            value = format_count(raised_count, Uncertainty.MAY_BE_LOW if expiry_note else Uncertainty.NONE)
            names = ", ".join(dict.fromkeys(log.name for log in alarms if log.intervals))
            return SummaryTile(label, value, f"{names}. {expiry_note}" if expiry_note else names, "bad")
        if expiry_note:
            return SummaryTile(label, "none known", expiry_note, "warn")
        if self.is_from_recordings and not alarms:
            return SummaryTile(label, "none set", "Alarms come from a site file")
        has_unevaluated_time = self.report.coverage < 1 or any(log.unevaluated_s for log in alarms)
        return SummaryTile(label, "0", "Not evaluated for part of the time" if has_unevaluated_time else "")

    def _build_coverage_tile(self) -> SummaryTile:
        label, aggregator = "Without a trustworthy count", self.report.least_covered_place
        if not aggregator.untrusted_s:
            detail = "Every sampled frame had one" if self.report.every_s else "Every place had one throughout"
            return SummaryTile(label, "none", detail)
        detail = f"{_format_untrusted_percent(aggregator)} of the time in {aggregator.place}"
        if len(self.places) > 1:
            detail += ", the worst place"
        return SummaryTile(label, format_duration(aggregator.untrusted_s), detail, "warn")

    def _get_place_alarms(self, aggregator: Aggregator) -> list[AlarmLog]:
        return [log for log in self.report.alarms if log.place == aggregator.place]

    def _build_measure_row(self, aggregator: Aggregator, key: str) -> _MeasureRow:
        """Return the table row of the flow measure `key`, of which a history stores either the mean or the maximum."""
        measure, stats = FLOW_MEASURES[key], aggregator.measures[key]
        is_mean = measure.aggregation == "mean"
        assert stats.peak
        remarks = ["an interval's mean"] if is_mean and not self.is_from_recordings else []
        if stats.peak.uncertainty:
            remarks.append("from an incomplete count")
        mean = stats.integral / stats.duration_s if is_mean and stats.duration_s else None
        return _MeasureRow(aggregator.place, measure.label, measure.unit, mean, stats.peak, remarks, stats.duration_s)

    def _build_common_legend(self, aggregator: Aggregator) -> dict[str, str]:
        """Return the legend's labels, by CSS class, for the gap and alarm bars that any chart may have."""
        labels = {"untrusted": "no trustworthy count"} if aggregator.untrusted_s else {}
        if any(log.intervals for log in self._get_place_alarms(aggregator)):
            labels["raised"] = "alarm raised"
        return labels


def _split_numbers(name: str) -> list[str | int]:
    """Return a sort key that orders the numbers in `name` by value, so that "door 2" precedes "door 10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _format_camera_motion(report: ReportData) -> str:
    """Return a sentence to append to the overall peak, which is empty if every camera is fixed."""
    cameras = ", ".join(report.moving_cameras)
    return f". The camera moves in {cameras}, so its peak is one frame's view, not the crowd's total" if cameras else ""


def _format_alarm_rule(log: AlarmLog) -> str:
    if not log.rule:
        return log.measure
    unit = _get_unit(log.measure)
    threshold = f" above {log.rule.above:g} {unit}" if unit else ""
    schedule = f", active {log.rule.active}" if log.rule.active else ""
    return f"{log.measure}{threshold} for {format_duration(log.rule.hold_s)}{schedule}"


def _format_crossing_totals(total: FootfallTotal) -> str:
    counts = (f"{count:,} {direction}" for direction, count in total.crossings.items())
    return UNCERTAINTY_PREFIXES[total.uncertainty].capitalize() + " and ".join(counts)


def _format_change(change: FootfallChange, direction: str) -> str:
    return format_change(change.current[direction], change.previous[direction])


def _format_peak_count(peak: Peak) -> str:
    return format_count(peak.value, peak.uncertainty)


def _format_measurement(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _format_untrusted_percent(aggregator: Aggregator) -> str:
    percent = 100 * aggregator.untrusted_s / aggregator.span.length_s
    return "under 0.1%" if percent < 0.1 else f"{round(percent, 1):g}%"


def _get_unit(measure: str) -> str:
    """Return the unit of `measure`, or an empty string if a history contains an unknown measure."""
    return get_measure_unit(measure) if measure in ALARM_MEASURES else ""


def _format_raised_value(interval: AlarmInterval, measure: str) -> str:
    unit = _get_unit(measure)
    value = f"{interval.value:,.1f} {unit}" if interval.value is not None and unit else ""
    if value and interval.uncertainty:
        value = UNCERTAINTY_PREFIXES[interval.uncertainty] + value
    if value and interval.limit is not None:
        value += f" (limit {interval.limit:,g})"
    return value + (f" (quality flag: {interval.quality_messages})" if interval.quality_messages else "")

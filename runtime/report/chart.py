"""The geometry of the report's SVG charts. A curve is interrupted wherever there is no count.

A chart has a fixed height, and its paths are stretched to the width of the page. Labels, markers and hatching are
positioned in percent of that width instead, so that they keep their size on a phone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from runtime.report.aggregation import BIN_COUNT, Aggregator, Column
from runtime.report.alarms import AlarmLog
from runtime.report.time_format import TimeFormatter, TimeSpan

# All coordinates and lengths are in view box units.
_VIEW_BOX_WIDTH = 720
_VIEW_BOX_HEIGHT = 200
_PLOT_TOP = 14
_PLOT_BOTTOM = 164
_MAX_GAP_BAR_HEIGHT = 10
_MIN_GAP_BAR_HEIGHT = 2.5
_BAR_MARGIN_FRACTION = 0.08


class AxisTick(NamedTuple):
    """A grid line as SVG path data, and its label at `x_percent` of the width and at `y`."""

    grid_path: str
    label: str
    x_percent: float
    y: float
    css_class: str


class Chart(NamedTuple):
    """The values of one `<svg>` element. `paths` holds (CSS class, SVG path data) pairs in drawing order."""

    label: str
    ticks: list[AxisTick]
    paths: list[tuple[str, str]]
    peak_xy: tuple[float, float] | None = None
    """The position of the peak marker, with x in percent of the width."""
    hatched_ranges: Sequence[tuple[float, float]] = ()
    """The left edge and the width, in percent, of each range of incomplete bars."""
    view_box: str = f"0 0 {_VIEW_BOX_WIDTH} {_VIEW_BOX_HEIGHT}"
    height: int = _VIEW_BOX_HEIGHT
    plot_top: int = _PLOT_TOP
    plot_height: int = _PLOT_BOTTOM - _PLOT_TOP


class BarValues(NamedTuple):
    """The crossings of each bar of a chart, which are NaN where they are unknown."""

    inward: Column
    outward: Column
    is_incomplete: Column


class CrossingBars(NamedTuple):
    """The crossings of a line in consecutive periods, each of which lasts one `unit`, such as "hour" or "5 min"."""

    unit: str
    edges_s: Column
    current: BarValues
    previous: BarValues | None = None


def build_count_chart(aggregator: Aggregator, alarms: Sequence[AlarmLog], formatter: TimeFormatter) -> Chart:
    """Return the chart of a place's count over time, with the thresholds and raised intervals of its `alarms`."""
    means, lower_bound_means = aggregator.compute_bin_means()
    max_count = _find_maximum([aggregator.bin_peaks, means, lower_bound_means])
    thresholds = [log.rule.above for log in alarms if log.rule and log.measure == "count"]
    thresholds = [threshold for threshold in thresholds if threshold <= 2 * max_count]
    builder = _ChartBuilder(aggregator, aggregator.bin_edges_s, max([max_count, *thresholds]))
    paths = [
        ("highest", builder.build_step_path(aggregator.bin_peaks, filled=True)),
        ("mean", builder.build_step_path(means)),
        ("lower", builder.build_step_path(lower_bound_means)),
        *(("limit", builder.build_horizontal_path(threshold)) for threshold in thresholds),
    ]
    chart = builder.build_chart(f"People in {aggregator.place} over time", formatter, paths, alarms)
    if not (peak := aggregator.peak):
        return chart
    return chart._replace(peak_xy=(_to_percent(builder.scale_time(peak.span.start_s)), builder.scale_value(peak.value)))


def build_cumulative_chart(line: Aggregator, alarms: Sequence[AlarmLog], formatter: TimeFormatter) -> Chart:
    """Return the chart of the cumulative crossings of `line`, with the raised intervals of its `alarms`."""
    totals = {direction: np.cumsum(crossings) for direction, crossings in line.bin_crossings.items()}
    builder = _ChartBuilder(line, line.bin_edges_s, _find_maximum(list(totals.values())))
    paths = [(direction, builder.build_step_path(total)) for direction, total in totals.items()]
    return builder.build_chart(f"People who have crossed {line.place}", formatter, paths, alarms)


def build_bar_chart(
    line: Aggregator, bars: CrossingBars, alarms: Sequence[AlarmLog], formatter: TimeFormatter
) -> Chart:
    """Return the chart of `bars`, with in above the axis and out below it, and the previous period as an outline."""
    current, previous = bars.current, bars.previous
    columns = [current.inward, current.outward, *((previous.inward, previous.outward) if previous else ())]
    builder = _ChartBuilder(line, bars.edges_s, _find_maximum(columns), is_mirrored=True)
    paths = [("bar-in", builder.build_bar_path(current.inward)), ("bar-out", builder.build_bar_path(-current.outward))]
    if previous:
        for css_class, mask in (("previous", ~previous.is_incomplete), ("previous-incomplete", previous.is_incomplete)):
            for values in (previous.inward, -previous.outward):
                paths.append((css_class, builder.build_step_path(np.where(mask, values, np.nan))))
    paths.append(("zero", builder.build_horizontal_path(0)))
    chart = builder.build_chart(f"People in and out at {line.place}, per {bars.unit}", formatter, paths, alarms)
    return chart._replace(hatched_ranges=builder.compute_ranges_percent(current.is_incomplete))


class _ChartBuilder:
    """Converts values between consecutive `edges_s` to SVG paths, on a y axis that reaches at least `max_value`.

    If `is_mirrored` is set, the axis extends equally far below 0. `aggregator` supplies the coverage gaps.
    """

    def __init__(self, aggregator: Aggregator, edges_s: Column, max_value: float, is_mirrored: bool = False) -> None:
        self._aggregator = aggregator
        self._span = TimeSpan(float(edges_s[0]), float(edges_s[-1]))
        self._edges_x = [self.scale_time(edge_s) for edge_s in edges_s.tolist()]
        self._bin_edges_x = [self.scale_time(edge_s) for edge_s in aggregator.bin_edges_s.tolist()]
        max_step_count = 3 if is_mirrored else 5
        max_value = max(max_step_count - 1, max_value)
        magnitude = 10 ** max(0, math.floor(math.log10(max_value / max_step_count)))
        steps = (factor * magnitude for factor in (1, 2, 5, 10))
        self._tick_step = next(step for step in steps if max_step_count * step >= max_value)
        self._axis_max = (
            math.ceil(max_value) if is_mirrored else self._tick_step * math.ceil(max_value / self._tick_step)
        )
        self._axis_min = -self._axis_max if is_mirrored else 0

    def scale_time(self, unix_s: float) -> float:
        """Return the x coordinate of `unix_s`."""
        return round(_VIEW_BOX_WIDTH * (unix_s - self._span.start_s) / self._span.length_s, 1)

    def scale_value(self, value: float) -> float:
        """Return the y coordinate of `value`."""
        fraction = (value - self._axis_min) / (self._axis_max - self._axis_min)
        return round(_PLOT_BOTTOM - (_PLOT_BOTTOM - _PLOT_TOP) * fraction, 1)

    def build_horizontal_path(self, value: float) -> str:
        return f"M0 {self.scale_value(value)}H{_VIEW_BOX_WIDTH}"

    def build_step_path(self, values: Column, filled: bool = False) -> str:
        """Return a step curve of `values`, interrupted at NaN. `filled` closes it along the x axis."""
        commands, edges_x = [], self._edges_x
        ys = [self.scale_value(value) for value in values.tolist()]
        for start, stop in _find_runs(np.isfinite(values)):
            commands.append(f"M{edges_x[start]:g} " + (f"{_PLOT_BOTTOM}V{ys[start]}" if filled else f"{ys[start]}"))
            commands += (f"H{edges_x[i]:g}V{ys[i]}" for i in range(start + 1, stop) if ys[i] != ys[i - 1])
            commands.append(f"H{edges_x[stop]:g}" + (f"V{_PLOT_BOTTOM}Z" if filled else ""))
        return "".join(commands)

    def build_bar_path(self, values: Column) -> str:
        """Return a bar from 0 to each of `values` that is neither 0 nor NaN."""
        commands, zero_y = [], self.scale_value(0)
        for index in np.flatnonzero(np.nan_to_num(values)):
            left, right = self._edges_x[index : index + 2]
            margin = _BAR_MARGIN_FRACTION * (right - left)
            y = self.scale_value(float(values[index]))
            commands.append(f"M{left + margin:.1f} {zero_y:g}V{y:g}H{right - margin:.1f}V{zero_y:g}Z")
        return "".join(commands)

    def compute_ranges_percent(self, mask: Column) -> list[tuple[float, float]]:
        """Return the left edge and the width, in percent, of each run of true values in `mask`."""
        edges_x = self._edges_x
        return [(_to_percent(edges_x[i]), _to_percent(edges_x[stop] - edges_x[i])) for i, stop in _find_runs(mask)]

    def build_chart(
        self, label: str, formatter: TimeFormatter, paths: list[tuple[str, str]], alarms: Sequence[AlarmLog]
    ) -> Chart:
        """Return the chart of `paths`, with its axes, its coverage gaps and the raised intervals of `alarms`."""
        paths = [("untrusted", self._build_gap_path()), ("raised", self._build_alarm_path(alarms)), *paths]
        return Chart(label, list(self._build_ticks(formatter)), [(name, path) for name, path in paths if path])

    def _build_alarm_path(self, alarms: Sequence[AlarmLog]) -> str:
        """Return bars above the plot that cover the bins in which any of `alarms` was raised."""
        edges_s, edges_x = self._aggregator.bin_edges_s, self._bin_edges_x
        is_raised = np.zeros(BIN_COUNT, bool)
        for span in (interval.clip_to_span(self._aggregator.span) for log in alarms for interval in log.intervals):
            if span.length_s >= 0:
                start = min(BIN_COUNT - 1, int(np.searchsorted(edges_s, span.start_s, "right")) - 1)
                stop = max(start + 1, int(np.searchsorted(edges_s, span.end_s)))
                is_raised[start:stop] = True
        return "".join(f"M{edges_x[i]:g} 2H{edges_x[stop]:g}v6H{edges_x[i]:g}Z" for i, stop in _find_runs(is_raised))

    def _build_ticks(self, formatter: TimeFormatter) -> Iterator[AxisTick]:
        for value in range(
            math.ceil(self._axis_min / self._tick_step) * self._tick_step, self._axis_max + 1, self._tick_step
        ):
            yield AxisTick(
                self.build_horizontal_path(value), f"{abs(value):,}", 0, self.scale_value(value) + 4, "value"
            )
        for index, (unix_s, label) in enumerate(formatter.compute_ticks(self._span)):
            x = self.scale_time(unix_s)
            grid_path = f"M{x} {_PLOT_TOP}V{_PLOT_BOTTOM + _MAX_GAP_BAR_HEIGHT + 6}"
            yield AxisTick(
                grid_path, label, _to_percent(x), _VIEW_BOX_HEIGHT - 6, "time minor" if index % 2 else "time"
            )

    def _build_gap_path(self) -> str:
        """Return bars below the x axis, each as tall as its bin's untrusted fraction, and tall enough to be visible."""
        bin_length_s = self._aggregator.span.length_s / BIN_COUNT
        untrusted_s = bin_length_s - self._aggregator.bin_trusted_s
        bars = []
        for index in np.flatnonzero(untrusted_s > 1e-3):
            height = max(_MIN_GAP_BAR_HEIGHT, _MAX_GAP_BAR_HEIGHT * untrusted_s[index] / bin_length_s)
            left, right = self._bin_edges_x[index : index + 2]
            bars.append(f"M{left:g} {_PLOT_BOTTOM + 2}H{right:g}v{height:.1f}H{left:g}Z")
        return "".join(bars)


def _to_percent(x: float) -> float:
    return round(100 * x / _VIEW_BOX_WIDTH, 2)


def _find_maximum(columns: Sequence[Column]) -> float:
    """Return the highest value in `columns` that is not NaN, and at least 0."""
    return float(np.fmax.reduce(np.concatenate(columns), initial=0))


def _find_runs(mask: Column) -> list[list[int]]:
    """Return the start index and the exclusive stop index of each run of true values in `mask`."""
    return np.flatnonzero(np.diff(mask.astype(int), prepend=0, append=0)).reshape(-1, 2).tolist()

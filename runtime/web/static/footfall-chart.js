// A bar chart of crossings, with "in" above the axis and "out" below it. The earlier range is drawn behind in gray.
// A period with missed time is hatched and has pale bars, which distinguishes it from a quiet period.
/* global uPlot */
import { COUNT_TICK_INTERVALS, computeCountAxisWidth, createAxisOptions, createPlot, getThemeColor } from "./chart.js";
import { createElement } from "./dom.js";
import {
  createDateFormatter,
  formatCoverage,
  formatCrossings,
  formatDate,
  formatFullDate,
  getClockText,
} from "./footfall-format.js";
import { formatNumber } from "./format.js";

const MIN_TICK_SPACING_PX = 72;
const MAX_DAYS_OF_WEEKDAY_TICKS = 14;
const MIN_DAYS_OF_MONTH_TICKS = 150;
const MAX_BAR_WIDTH_PX = 64;
const HOUR_TICK_INTERVALS = [1, 2, 3, 6, 12];
const MIN_COVERAGE_OF_SLIGHT_LOSS = 0.95;
const PALE_ALPHA_HEX = "73";
const EMPTY_SUMMARY = { by: "hour", periods: [], previous: { periods: [] } };
// A series has the periods of one range and direction that are either all certain or all uncertain.
const SERIES = [true, false].flatMap((isPrevious) =>
  ["in", "out"].flatMap((direction) => [true, false].map((isCertain) => ({ isPrevious, direction, isCertain }))),
);

const formatWeekdayTick = createDateFormatter({ weekday: "short", day: "numeric" });
const formatDayTick = createDateFormatter({ day: "numeric", month: "short" });
const formatMonthTick = createDateFormatter({ month: "short", year: "numeric" });

/** Return whether `period` misses so little time that it gets a faint hatch and no pale bars. */
function hasSlightLoss({ coverage, uncertainty }) {
  return uncertainty === "may_be_low" && coverage < 1 && coverage >= MIN_COVERAGE_OF_SLIGHT_LOSS;
}

function buildColumns({ periods, previous }) {
  const columns = SERIES.map(({ isPrevious, direction, isCertain }) =>
    (isPrevious ? previous.periods : periods).map((period) => {
      if (period?.[direction] == null) return null;
      if ((period.uncertainty === "none" || hasSlightLoss(period)) !== isCertain) return null;
      return direction === "in" ? period.in : -period.out;
    }),
  );
  return [[...periods.keys()], ...columns];
}

function createSeriesOptions({ isPrevious, direction, isCertain }) {
  const colorName = isPrevious ? "previous" : { in: "accent", out: "out" }[direction];
  const widthFraction = isPrevious ? 0.9 : 0.6;
  return {
    width: 0,
    fill: () => getThemeColor(colorName) + (isCertain ? "" : PALE_ALPHA_HEX),
    points: { show: false },
    paths: uPlot.paths.bars({ size: [widthFraction, widthFraction * MAX_BAR_WIDTH_PX] }),
  };
}

/** Return the labels of at most `maxCount` periods by index: times of day if several fit in a day, or else dates. */
function selectTicks({ by, periods }, maxCount) {
  const hourInterval = by === "hour" && HOUR_TICK_INTERVALS.find((hours) => periods.length / hours <= maxCount);
  const getHour = ({ time }) => parseInt(getClockText(time), 10);
  const entries = [...periods.entries()];
  if (hourInterval) {
    const getLabel = (period) => (getHour(period) ? getClockText(period.time) : formatWeekdayTick(period.time));
    const ticks = entries.filter(([, period]) => getHour(period) % hourInterval === 0);
    return new Map(ticks.map(([index, period]) => [index, getLabel(period)]));
  }
  const dayStarts = entries.filter(([, period]) => by !== "hour" || getHour(period) === 0);
  const dayCount = dayStarts.length * (by === "week" ? 7 : 1);
  let formatTick = formatDayTick;
  if (dayCount >= MIN_DAYS_OF_MONTH_TICKS) formatTick = formatMonthTick;
  else if (dayCount <= MAX_DAYS_OF_WEEKDAY_TICKS && by !== "week") formatTick = formatWeekdayTick;
  const labels = dayStarts.map(([index, { time }]) => [index, formatTick(time)]);
  let ticks = labels;
  if (formatTick === formatMonthTick) {
    ticks = labels.filter(([, label], position) => position > 0 && label !== labels[position - 1][1]);
  }
  const step = Math.ceil(ticks.length / maxCount);
  return new Map(ticks.filter((_, position) => position % step === 0));
}

/** Return each run of consecutive `periods` that have missed time and are hatched alike. */
function findMissedRuns(periods) {
  const runs = [];
  for (const [index, period] of periods.entries()) {
    if (period.coverage === 1) continue;
    const className = hasSlightLoss(period) ? "missed slight" : "missed";
    const lastRun = runs.at(-1);
    if (lastRun?.lastIndex === index - 1 && lastRun.className === className) lastRun.lastIndex = index;
    else runs.push({ firstIndex: index, lastIndex: index, className });
  }
  return runs;
}

function describePeriod(period, by) {
  const label = {
    hour: `${formatDate(period.time)}, ${getClockText(period.time)}`,
    day: formatFullDate(period.time),
    week: `Week from ${formatFullDate(period.time)}`,
  }[by];
  if (period.in === null) return `${label}: not counted`;
  const coverageText = period.coverage < 1 ? ` (${formatCoverage(period.coverage)} counted)` : "";
  return `${label}: ${formatCrossings(period, "in")} in, ${formatCrossings(period, "out")} out${coverageText}`;
}

/** Draws in the element `container`, and describes the selected period in the element `readout`. */
export class FootfallChart {
  summary = EMPTY_SUMMARY;
  ticks = new Map();
  selectedIndex = null;

  constructor(container, readout) {
    this.readout = readout;
    this.plot = createPlot(this.createPlotOptions(), buildColumns(this.summary), container, (index) =>
      this.selectIndex(index),
    );
    container.onkeydown = (event) => {
      const lastIndex = this.summary.periods.length - 1;
      const index = this.selectedIndex ?? lastIndex + 1;
      const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: lastIndex }[event.key];
      if (nextIndex === undefined) return;
      event.preventDefault();
      this.selectIndex(nextIndex);
    };
  }

  createPlotOptions() {
    const computeTickIndices = (plot) => {
      this.ticks = selectTicks(this.summary, Math.max(1, Math.floor(plot.width / MIN_TICK_SPACING_PX) - 1));
      return [...this.ticks.keys()];
    };
    const computeCountRange = (plot, minimum, maximum) => {
      const limit = Math.max(3, -1.08 * minimum, 1.08 * maximum);
      return [-limit, limit];
    };
    return {
      scales: {
        x: { time: false, range: () => [-0.5, Math.max(1, this.summary.periods.length) - 0.5] },
        y: { range: computeCountRange },
      },
      axes: [
        createAxisOptions({
          grid: { show: false },
          size: 24,
          space: 1,
          splits: computeTickIndices,
          values: () => [...this.ticks.values()],
        }),
        createAxisOptions({
          space: 26,
          incrs: COUNT_TICK_INTERVALS,
          size: computeCountAxisWidth,
          values: (plot, counts) => counts.map((count) => formatNumber(Math.abs(count))),
        }),
      ],
      series: [{}, ...SERIES.map(createSeriesOptions)],
    };
  }

  /** Plot `summary`, a response of /api/footfall. */
  setSummary(summary) {
    if (summary.since !== this.summary.since || summary.by !== this.summary.by) this.selectedIndex = null;
    this.summary = summary;
    this.plot.setData(buildColumns(summary));
    this.selection = createElement("i", { className: "selection" });
    const missedBands = findMissedRuns(summary.periods).map(({ firstIndex, lastIndex, className }) =>
      this.positionBand(createElement("i", { className }), firstIndex, lastIndex),
    );
    this.plot.over.replaceChildren(...missedBands, this.selection);
    this.selectIndex(this.selectedIndex);
  }

  /** Make `band` span the periods from `firstIndex` to `lastIndex`, and return it. */
  positionBand(band, firstIndex, lastIndex) {
    const toPercentage = (periodCount) => `${(100 * periodCount) / this.summary.periods.length}%`;
    Object.assign(band.style, { left: toPercentage(firstIndex), width: toPercentage(lastIndex - firstIndex + 1) });
    return band;
  }

  /** Select the period that is nearest to `index`, or none if that is null. */
  selectIndex(index) {
    const { by, periods, previous } = this.summary;
    if (!periods.length) return;
    this.selectedIndex = index === null ? null : Math.max(0, Math.min(periods.length - 1, Math.round(index)));
    this.selection.hidden = index === null;
    if (index === null) {
      this.readout.replaceChildren("Select a bar to read its values.");
      return;
    }
    this.positionBand(this.selection, this.selectedIndex, this.selectedIndex);
    const previousPeriod = previous.periods[this.selectedIndex];
    this.readout.replaceChildren(
      createElement("b", {}, describePeriod(periods[this.selectedIndex], by)),
      createElement("span", {}, previousPeriod ? describePeriod(previousPeriod, by) : ""),
    );
  }
}

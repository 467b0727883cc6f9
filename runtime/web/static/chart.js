// A chart of a place's count over time, or of a line's cumulative crossings. A gap is a period without a count, and
// a dashed curve is uncertain.
/* global uPlot */
import { createElement } from "./dom.js";
import {
  capitalizeText,
  combineUncertainties,
  formatChartCount,
  formatLocalTime,
  formatNumber,
  getUncertaintyTexts,
  parseTimestamp,
} from "./format.js";
import { clampToUnitInterval, findMinimum } from "./utils.js";

const AXIS_FONT = "11px Inter, system-ui, sans-serif";
const DIGIT_WIDTH_PX = 7;
const SECONDS_PER_DAY = 86_400;
// The curve is interrupted where a point starts more than this long after the end of the previous one.
const GAP_TOLERANCE_S = 1;
// The count axis has integer tick intervals only: 1, 2, 5, 10, 20, 50 and so on.
export const COUNT_TICK_INTERVALS = Array.from(
  { length: 21 },
  (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3),
);
const COMMON_PLOT_OPTIONS = {
  width: 300,
  height: 190,
  legend: { show: false },
  cursor: { show: false },
  padding: [8, 22, 0, 0],
};

export const getThemeColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

const isLinePoint = (point) => point.mean === null;

function hasGapBetween(point, next) {
  return parseTimestamp(next.time) - parseTimestamp(point.time) > point.duration_s + GAP_TOLERANCE_S;
}

/** Return a line's `points` with the crossings summed from the first point, and the uncertainty of those sums. */
function accumulateCrossings(points) {
  let totals = { in: 0, out: 0, uncertainty: "none" };
  return points.map((point, index) => {
    const gapUncertainty = index && hasGapBetween(points[index - 1], point) ? "may_be_low" : "none";
    const uncertainty = [totals.uncertainty, gapUncertainty, point.uncertainty].reduce(combineUncertainties);
    totals = { in: totals.in + point.in, out: totals.out + point.out, uncertainty };
    return { ...point, ...totals };
  });
}

/** Convert `points` to uPlot's columns: time, complete value, uncertain value, peak and outward crossings. */
function buildColumns(points) {
  const rows = points.flatMap((point, index) => {
    const unixS = parseTimestamp(point.time);
    const previous = points[index - 1];
    const next = points[index + 1];
    const value = point.mean ?? point.in;
    // The dashed series includes the neighbors of an incomplete point, so that it joins the solid series.
    const isDashed = [previous, point, next].some((other) => other && !other.complete);
    const outCount = isLinePoint(point) ? point.out : null;
    const row = [unixS, point.complete ? value : null, isDashed ? value : null, point.peak, outCount];
    return next && hasGapBetween(point, next) ? [row, [unixS + point.duration_s, null, null, null, null]] : [row];
  });
  return [0, 1, 2, 3, 4].map((columnIndex) => rows.map((row) => row[columnIndex]));
}

function formatTimeTicks(plot, ticksS, axisIndex, spacePx, intervalS) {
  const second = intervalS < 60 ? "2-digit" : undefined;
  let options = { hour: "2-digit", minute: "2-digit", second, hourCycle: "h23" };
  if (intervalS >= 28 * SECONDS_PER_DAY) options = { month: "short", year: "numeric" };
  else if (intervalS > 2 * SECONDS_PER_DAY) options = { day: "numeric", month: "short" };
  else if (intervalS >= SECONDS_PER_DAY) options = { weekday: "short", day: "numeric" };
  return ticksS.map((unixS) => new Date(unixS * 1000).toLocaleString([], options));
}

export function computeCountAxisWidth(plot, labels) {
  return 14 + DIGIT_WIDTH_PX * Math.max(2, ...(labels ?? []).map((label) => label.length));
}

/** Return the indices of the values that have no neighbor. They need a marker, because no line reaches them. */
function findIsolatedIndices(plot, seriesIndex) {
  const values = plot.data[seriesIndex];
  return [...values.keys()].filter(
    (index) => values[index] !== null && values[index - 1] == null && values[index + 1] == null,
  );
}

export function createAxisOptions(overrides) {
  const grid = { stroke: () => getThemeColor("line"), width: 1 };
  return { stroke: () => getThemeColor("muted"), font: AXIS_FONT, ticks: { show: false }, grid, ...overrides };
}

/**
 * Return a uPlot that follows the size of `container` and the color scheme.
 * `onSelect` receives the x value under the pointer, or null when the selection ends.
 */
export function createPlot(options, columns, container, onSelect) {
  const plot = new uPlot({ ...COMMON_PLOT_OPTIONS, ...options }, columns, container);
  new ResizeObserver(() => {
    if (container.clientWidth) plot.setSize({ width: container.clientWidth, height: container.clientHeight });
  }).observe(container);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  container.onpointerdown = container.onpointermove = ({ clientX }) => {
    onSelect(plot.posToVal(clientX - plot.over.getBoundingClientRect().left, "x"));
  };
  container.onpointerleave = ({ pointerType }) => {
    if (pointerType === "mouse") onSelect(null);
  };
  container.onblur = () => onSelect(null);
  return plot;
}

function createPlotOptions(getTimeRange, onDraw) {
  const getAccentColor = () => getThemeColor("accent");
  const getOutColor = () => getThemeColor("out");
  const meanSeries = {
    stroke: getAccentColor,
    width: 2,
    points: { show: true, size: 4, fill: getAccentColor, filter: findIsolatedIndices },
  };
  return {
    scales: { x: { range: getTimeRange }, y: { range: (plot, minimum, maximum) => [0, Math.max(3, 1.08 * maximum)] } },
    axes: [
      createAxisOptions({ grid: { show: false }, size: 24, space: 64, values: formatTimeTicks }),
      createAxisOptions({ space: 26, incrs: COUNT_TICK_INTERVALS, size: computeCountAxisWidth }),
    ],
    series: [
      {},
      { ...meanSeries, fill: () => `${getAccentColor()}22` },
      { ...meanSeries, dash: [4, 4] },
      { stroke: () => `${getAccentColor()}66`, points: { show: false } },
      { ...meanSeries, stroke: getOutColor, points: { ...meanSeries.points, fill: getOutColor } },
    ],
    hooks: { draw: [onDraw] },
  };
}

/** Return the nodes that describe the cumulative crossings of `point`, in the colors of their curves. */
function createCrossingsReadout(point, periodText) {
  const createSpan = (direction) =>
    createElement("b", { className: `series-${direction}` }, `${formatNumber(point[direction])} ${direction}`);
  const qualifier = capitalizeText(getUncertaintyTexts(point.uncertainty).qualifier);
  return [qualifier, createSpan("in"), ", ", createSpan("out"), ` ${periodText}`];
}

function createPointReadout(point) {
  const { time, duration_s: durationS, mean, peak, uncertainty } = point;
  const startS = parseTimestamp(time);
  if (isLinePoint(point)) return createCrossingsReadout(point, `by ${formatLocalTime(startS + durationS)}`);
  const meanText = capitalizeText(getUncertaintyTexts(uncertainty).qualifier) + formatChartCount(mean);
  return [`${meanText} at ${formatLocalTime(startS, durationS < 60)}, peak ${formatChartCount(peak)}`];
}

export function formatPeak({ peak, peak_time: peakTime, uncertainty }) {
  const peakText = getUncertaintyTexts(uncertainty).qualifier + formatChartCount(peak);
  return `Peak ${peakText} at ${formatLocalTime(parseTimestamp(peakTime))}`;
}

function createSummaryReadout(points, untilS) {
  if (!isLinePoint(points[0])) return [formatPeak(findMinimum(points, (point) => -point.peak))];
  const lastPoint = points.at(-1);
  const endS = Math.min(untilS, parseTimestamp(lastPoint.time) + lastPoint.duration_s);
  const periodText = `from ${formatLocalTime(parseTimestamp(points[0].time))} to ${formatLocalTime(endS)}`;
  return createCrossingsReadout(lastPoint, periodText);
}

/** Draws in the element `container`, and writes the peak or the selected point's value to the element `readout`. */
export class TimeSeriesChart {
  points = [];
  alarms = [];
  timeRange = [0, 1];
  message = "";
  limit = null;
  selectedTimeS = null;

  constructor(container, readout) {
    this.readout = readout;
    const options = createPlotOptions(
      () => this.timeRange,
      () => this.renderOverlay(),
    );
    this.plot = createPlot(options, buildColumns([]), container, (unixS) => this.selectTime(unixS));
    container.onkeydown = (event) => this.handleKeyDown(event);
  }

  /**
   * Plot the `points` of /api/history over `timeRange`, which is `[start, end]` in Unix seconds.
   * `message` replaces the summary in the readout, and `limit` is a count at which a horizontal line is drawn.
   */
  setData(points, timeRange, { message = null, limit = null } = {}) {
    // An occupancy can have points with crossings but no count, which must not be drawn as counts.
    const countPoints = points.filter((point) => !isLinePoint(point));
    this.points = countPoints.length ? countPoints : accumulateCrossings(points);
    Object.assign(this, { timeRange, message, limit });
    this.plot.setData(buildColumns(this.points));
    this.renderOverlay();
  }

  /** Highlight the periods of `alarms`. Each has a `name`, and `startS` and `endS` in Unix seconds. */
  setAlarms(alarms) {
    this.alarms = alarms;
    this.renderOverlay();
  }

  selectTime(unixS) {
    this.selectedTimeS = unixS;
    this.renderOverlay();
  }

  get selectedPoint() {
    if (this.selectedTimeS === null) return null;
    return findMinimum(this.points, (point) => Math.abs(parseTimestamp(point.time) - this.selectedTimeS));
  }

  handleKeyDown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || !this.points.length) return;
    event.preventDefault();
    const { points, selectedPoint } = this;
    const nextPoint = selectedPoint ? points[points.indexOf(selectedPoint) + step] : points.at(-1);
    if (nextPoint) this.selectTime(parseTimestamp(nextPoint.time));
  }

  /** Render the alarm periods, the marker of the selected point and the readout. */
  renderOverlay() {
    if (!this.plot) return;
    const [sinceS, untilS] = this.timeRange;
    const toCssOffset = (unixS) => `${100 * clampToUnitInterval((unixS - sinceS) / (untilS - sinceS))}%`;
    const visibleAlarms = this.alarms.filter(({ startS, endS }) => startS <= untilS && endS >= sinceS);
    const alarmMarks = visibleAlarms.map(({ name, startS, endS }) => {
      const mark = createElement("i", { className: "mark", title: `${name}, ${formatLocalTime(startS)}` });
      Object.assign(mark.style, { left: toCssOffset(startS), right: `calc(100% - ${toCssOffset(endS)})` });
      return mark;
    });
    const point = this.selectedPoint;
    const pointMarker = createElement("i", { className: "dot", hidden: !point });
    if (point) {
      pointMarker.style.left = toCssOffset(parseTimestamp(point.time));
      pointMarker.style.top = `${this.plot.valToPos(point.mean ?? point.in, "y")}px`;
    }
    const limitLine = createElement("i", { className: "limit", hidden: this.limit === null });
    limitLine.style.top = `${this.plot.valToPos(this.limit ?? 0, "y")}px`;
    this.plot.over.replaceChildren(...alarmMarks, limitLine, pointMarker);
    this.readout.replaceChildren(...this.createReadout());
  }

  createReadout() {
    if (this.selectedPoint) return createPointReadout(this.selectedPoint);
    if (this.message !== null) return [this.message];
    return this.points.length ? createSummaryReadout(this.points, this.timeRange[1]) : ["No counts in this time"];
  }
}

// The footfall card's tables: the totals beside those of the earlier range, and the days.
import { createElement, querySelector, setText } from "./dom.js";
import {
  formatCoverage,
  formatCrossings,
  formatDate,
  formatDateRange,
  formatFullDate,
  formatHourCount,
  getClockText,
  getDateText,
} from "./footfall-format.js";
import { formatNumber } from "./format.js";

const DIRECTIONS = ["in", "out"];

function createRow(header, cells, className = "") {
  const cellElements = cells.map((cell) => createElement("td", {}, cell));
  return createElement("tr", { className }, createElement("th", { scope: "row" }, header), ...cellElements);
}

/** Return the row of `crossings`, which has `in`, `out`, `coverage` and `uncertainty`. */
function createCrossingsRow(header, crossings, ...otherCells) {
  const cells = DIRECTIONS.map((direction) => formatCrossings(crossings, direction));
  const className = crossings.coverage < 1 ? "partial" : "";
  return createRow(header, [...cells, ...otherCells, formatCoverage(crossings.coverage)], className);
}

function formatChange({ change }) {
  return change?.toLocaleString([], { style: "percent", signDisplay: "exceptZero", maximumFractionDigits: 1 }) ?? "–";
}

function describeComparison(comparison) {
  if (!comparison) return "There is no change to show, because no hour was fully counted in both periods.";
  if (comparison.coverage === 1) return "";
  const sumTexts = DIRECTIONS.map((direction) => {
    const { current, previous } = comparison[direction];
    return `${direction} from ${formatNumber(previous)} to ${formatNumber(current)}`;
  });
  const hoursText = formatHourCount(comparison.hour_count);
  return `The change covers only the ${hoursText} fully counted in both periods: ${sumTexts.join(", ")}.`;
}

function renderTotals(summary) {
  const { total, previous, comparison } = summary;
  const formatRange = (range) => {
    const endText = getClockText(range.until) === "00:00" ? "" : `, until ${getClockText(range.until)}`;
    return formatDateRange(range) + endText;
  };
  const changes = DIRECTIONS.map((direction) => formatChange(comparison?.[direction] ?? {}));
  querySelector("#footfall-totals tbody").replaceChildren(
    createCrossingsRow(formatRange(summary), total),
    createCrossingsRow(formatRange(previous), previous.total),
    createRow(comparison?.coverage < 1 ? "Change in the fully counted hours" : "Change", [...changes, ""]),
  );
  setText(querySelector("#footfall-comparison"), describeComparison(comparison));
}

function createBusiestHourCell({ busiest_hour: hour }) {
  if (!hour) return "–";
  const details = DIRECTIONS.map((direction) =>
    createElement("small", {}, `${formatCrossings(hour, direction)} ${direction}`),
  );
  return createElement("span", {}, getClockText(hour.time), ...details);
}

function renderDays({ days }, today) {
  const isThisYear = (date) => parseInt(date, 10) === parseInt(today, 10);
  const formatDay = (date) => {
    if (date === today) return "Today so far";
    return isThisYear(date) ? formatDate(date) : formatFullDate(date);
  };
  const rows = days.toReversed().map((day) => createCrossingsRow(formatDay(day.date), day, createBusiestHourCell(day)));
  querySelector("#footfall-days tbody").replaceChildren(...rows);
}

/** Render `summary`, a response of /api/footfall. `localTime` is the site's current time. */
export function renderFootfallTables(summary, localTime) {
  renderTotals(summary);
  renderDays(summary, getDateText(localTime));
}

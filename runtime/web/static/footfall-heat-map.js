// The heat map of mean crossings by weekday and hour. A cell without a fully counted hour is hatched.
import { ARROW_KEY_VECTORS, createElement, querySelector, setText } from "./dom.js";
import { addDays, createDateFormatter, formatHourCount } from "./footfall-format.js";
import { formatChartCount } from "./format.js";
import { findMinimum } from "./utils.js";

const HOURS_PER_DAY = 24;
const LABEL_INTERVAL_HOURS = 3;
const REFERENCE_MONDAY = "2024-01-01";
const formatWeekday = createDateFormatter({ weekday: "short" });
const WEEKDAY_NAMES = Array.from({ length: 7 }, (_, index) => formatWeekday(addDays(REFERENCE_MONDAY, index)));

const table = querySelector("#heat-map");
const readout = querySelector("#heat-map-readout");
// A cell's index is its hour of the week, counted from Monday 00:00.
const cells = Array.from({ length: WEEKDAY_NAMES.length * HOURS_PER_DAY }, () => createElement("td"));
let busiestIndex = 0;
let summaryText = "";
let selectedIndex = null;

const formatHour = (hour) => String(hour).padStart(2, "0");

function describeCell(index, means) {
  const label = `${WEEKDAY_NAMES[Math.floor(index / HOURS_PER_DAY)]} ${formatHour(index % HOURS_PER_DAY)}:00`;
  if (!means) return `${label}: no fully counted hour`;
  const meanText = means.hour_count > 1 ? ` (mean of ${formatHourCount(means.hour_count)})` : "";
  return `${label}: ${formatChartCount(means.in)} in, ${formatChartCount(means.out)} out${meanText}`;
}

/** Describe the cell at `index` in the readout, or the busiest cell if it is null. */
function selectCell(index) {
  cells[selectedIndex]?.classList.remove("selected");
  selectedIndex = index;
  cells[index]?.classList.add("selected");
  setText(readout, cells[index]?.ariaLabel ?? summaryText);
}

/** Render the heat map of a response of /api/footfall, without the weekdays that its range does not contain. */
export function renderHeatMap({ heat_map: heatMap, days }) {
  const weekdayNames = new Set(days.map(({ date }) => formatWeekday(date)));
  for (const [index, name] of WEEKDAY_NAMES.entries()) table.tBodies[0].rows[index].hidden = !weekdayNames.has(name);
  const meansByIndex = heatMap.flat();
  const totals = meansByIndex.map((means) => (means ? means.in + means.out : 0));
  busiestIndex = findMinimum([...totals.keys()], (index) => -totals[index]);
  cells.forEach((cell, index) => {
    cell.classList.toggle("missed", !meansByIndex[index]);
    cell.ariaLabel = describeCell(index, meansByIndex[index]);
    cell.style.setProperty("--intensity", `${(100 * totals[index]) / (totals[busiestIndex] || 1)}%`);
  });
  summaryText = totals[busiestIndex] ? `The busiest fully counted hour is ${cells[busiestIndex].ariaLabel}` : "";
  selectCell(selectedIndex);
}

function buildTable() {
  const hourHeaders = Array.from({ length: HOURS_PER_DAY / LABEL_INTERVAL_HOURS }, (_, index) =>
    createElement("th", { scope: "col", colSpan: LABEL_INTERVAL_HOURS }, formatHour(index * LABEL_INTERVAL_HOURS)),
  );
  table.tHead.append(createElement("tr", {}, createElement("th"), ...hourHeaders));
  for (const [index, name] of WEEKDAY_NAMES.entries()) {
    const dayCells = cells.slice(index * HOURS_PER_DAY, (index + 1) * HOURS_PER_DAY);
    table.tBodies[0].append(createElement("tr", {}, createElement("th", { scope: "row" }, name), ...dayCells));
  }
}

buildTable();
for (const [index, cell] of cells.entries()) cell.onpointerenter = () => selectCell(index);
table.onpointerleave = ({ pointerType }) => {
  if (pointerType === "mouse") selectCell(null);
};
table.onblur = () => selectCell(null);
table.onkeydown = (event) => {
  if (!ARROW_KEY_VECTORS[event.key]) return;
  event.preventDefault();
  const [hourStep, dayStep] = ARROW_KEY_VECTORS[event.key];
  const step = hourStep + dayStep * HOURS_PER_DAY;
  let index = (selectedIndex ?? busiestIndex) + step;
  while (cells[index]?.parentElement.hidden) index += step;
  if (cells[index]) selectCell(index);
};

// The footfall card, which shows the crossings of a line or a group of lines between two of the site's local dates.
import { downloadFile, fetchJson } from "./api.js";
import { querySelector, renderPlaceOptions, setButtonAction, setText } from "./dom.js";
import { FootfallChart } from "./footfall-chart.js";
import { addDays, countDays, getDateText } from "./footfall-format.js";
import { renderHeatMap } from "./footfall-heat-map.js";
import { renderFootfallTables } from "./footfall-tables.js";
import { capitalizeText } from "./format.js";
import { isJsonEqual } from "./utils.js";

const POLL_INTERVAL_MS = 60_000;
const RETRY_DELAY_MS = 3000;
const MAX_DAYS_BY_HOUR = 8;
const MAX_DAYS_BY_DAY = 100;

const card = querySelector("#footfall");
const placeSelect = querySelector("#footfall-place");
const unitSelect = querySelector("#footfall-unit");
const compareSelect = querySelector("#footfall-compare");
const firstDateInput = querySelector("#footfall-first-date");
const lastDateInput = querySelector("#footfall-last-date");
const rangeButtons = [...querySelector("#footfall-ranges").children];
const chart = new FootfallChart(querySelector("#footfall-chart"), querySelector("#footfall-readout"));
// This is the length of a range that ends today, or null after the user has typed a date.
let presetDayCount = 7;
let localTime;
let timeZone;
let latestQuery;
let nextPollMs = 0;

/** Update the controls from `state`, and reload the footfall if it is due. */
export function updateFootfallCard(state, hasReconnected) {
  const isGroup = ({ name }) => state.groups.some((group) => group.name === name);
  const lines = state.places.filter(({ kind }) => kind === "line");
  card.hidden = !lines.length;
  querySelector("#footfall-controls").hidden = placeSelect.hidden = !state.history;
  renderPlaceOptions(placeSelect, [...lines.filter(isGroup), ...lines.filter((line) => !isGroup(line))]);
  const hasChangedTimeZone = timeZone !== state.time_zone;
  ({ local_time: localTime, time_zone: timeZone } = state);
  setText(querySelector("#footfall-time-zone"), `Times are the site's (${timeZone}).`);
  if (!state.history) {
    latestQuery = undefined;
    showMessage("Footfall needs a history. Add outputs.history to the site file.");
    return;
  }
  applyPresetRange();
  const isDue = hasReconnected || hasChangedTimeZone || performance.now() > nextPollMs;
  if (lines.length && (isDue || !isJsonEqual(buildQuery(), latestQuery))) loadFootfall();
}

/** Set the date inputs from the selected preset, so that its range advances at the site's midnight. */
function applyPresetRange() {
  for (const button of rangeButtons) button.ariaPressed = Number(button.dataset.days) === presetDayCount;
  if (!presetDayCount) return;
  const dates = [addDays(localTime, 1 - presetDayCount), getDateText(localTime)];
  [firstDateInput, lastDateInput].forEach((input, index) => {
    if (input.value !== dates[index]) input.value = dates[index];
  });
}

/** Return why the date inputs do not form a range, or an empty string if they do. */
function getRangeError() {
  const [firstDate, lastDate] = [firstDateInput.value, lastDateInput.value];
  if (!firstDateInput.validity.valid || !lastDateInput.validity.valid) return "Choose a first and a last day.";
  if (firstDate > lastDate) return "The first day is after the last day.";
  return firstDate > getDateText(localTime) ? "The first day is in the future." : "";
}

/** Return the API's parameters, or null if the range is invalid. A range that includes today ends now. */
function buildQuery() {
  if (getRangeError()) return null;
  const end = lastDateInput.value < getDateText(localTime) ? { until: addDays(lastDateInput.value, 1) } : {};
  const options = { by: unitSelect.value, compare: compareSelect.value };
  return { place: placeSelect.value, since: firstDateInput.value, ...end, ...options };
}

/** Show `message` instead of the results, or show the results if it is empty. */
function showMessage(message) {
  setText(querySelector("#footfall-message"), message);
  querySelector("#footfall-results").hidden = Boolean(message);
  card.ariaBusy = false;
}

async function loadFootfall() {
  const query = buildQuery();
  // The previous results are dimmed while those of another query load, because removing them would move the page.
  if (!isJsonEqual(query, latestQuery)) card.ariaBusy = true;
  latestQuery = query;
  nextPollMs = Infinity;
  if (!query) {
    showMessage(getRangeError());
    return;
  }
  const summary = await fetchJson("footfall", query).catch((error) => error);
  if (latestQuery !== query) return;
  if (summary instanceof Error) {
    nextPollMs = performance.now() + RETRY_DELAY_MS;
    showMessage(`Not loaded. ${capitalizeText(summary.message)}`);
    return;
  }
  nextPollMs = performance.now() + POLL_INTERVAL_MS;
  showMessage("");
  renderFootfallTables(summary, localTime);
  renderHeatMap(summary);
  chart.setSummary(summary);
}

/** Select the unit whose bars fit the range, and load it. */
function handleRangeChange(dayCount) {
  presetDayCount = dayCount;
  applyPresetRange();
  if (!getRangeError()) {
    const rangeDayCount = countDays(firstDateInput.value, lastDateInput.value);
    if (rangeDayCount <= MAX_DAYS_BY_HOUR) unitSelect.value = "hour";
    else unitSelect.value = rangeDayCount <= MAX_DAYS_BY_DAY ? "day" : "week";
  }
  loadFootfall();
}

function downloadCsv() {
  if (getRangeError()) throw new Error(getRangeError());
  const { compare, ...query } = buildQuery();
  const fileName = `footfall ${query.place} ${firstDateInput.value} to ${lastDateInput.value} by ${query.by}.csv`;
  return downloadFile(fileName, "history.csv", query);
}

for (const select of [placeSelect, unitSelect, compareSelect]) select.onchange = loadFootfall;
for (const input of [firstDateInput, lastDateInput]) input.oninput = () => handleRangeChange(null);
for (const button of rangeButtons) button.onclick = () => handleRangeChange(Number(button.dataset.days));
setButtonAction(querySelector("#footfall-download"), downloadCsv);

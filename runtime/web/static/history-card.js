// The history card, which charts the count of a selected place over a selected time range.
import { downloadFile, fetchJson } from "./api.js";
import { TimeSeriesChart } from "./chart.js";
import { querySelector, renderPlaceOptions, setButtonAction, setText } from "./dom.js";
import { capitalizeText, formatHistoryError, parseTimestamp } from "./format.js";
import { isJsonEqual } from "./utils.js";

// The device holds this range in memory, so it is available without a history database.
const IN_MEMORY_RANGE_S = 600;
const MIN_CHART_RANGE_S = 60;
const RETRY_DELAY_MS = 3000;
const MAX_POLL_INTERVAL_MS = 60_000;
const POLL_INTERVAL_MS_PER_RANGE_S = 3;
const INVALID_RANGE_MESSAGE = "Choose a start, and an end after it.";
const PLACE_KIND_ORDER = ["group", "occupancy", "camera", "zone", "line"];

const placeSelect = querySelector("#place");
const rangeButtons = querySelector("#ranges").children;
const chart = new TimeSeriesChart(querySelector("#chart"), querySelector("#readout"));
const dateInputs = [querySelector("#since"), querySelector("#until")];
// This is the duration of a range that ends now, or null while the date inputs define the range.
let rangeS = IN_MEMORY_RANGE_S;
let nextPollMs = 0;
let latestQuery;
let alarmEntries = [];
let groups = [];

/** Return whether the place `inner` is a zone or line of `outer`, or belongs to it through a group. */
function containsPlace(outer, inner) {
  if (inner.startsWith(`${outer}/`)) return true;
  const members = groups.find(({ name }) => name === outer)?.members ?? [];
  return members.some((member) => member === inner || containsPlace(member, inner));
}

function renderAlarmMarks() {
  const selected = placeSelect.value;
  const isRelated = ({ place }) =>
    place === selected || containsPlace(place, selected) || containsPlace(selected, place);
  chart.setAlarms(alarmEntries.filter(isRelated));
}

/** Set the alarm log `entries`. The chart marks those whose place overlaps the selected place. */
export function setHistoryAlarms(entries) {
  alarmEntries = entries;
  renderAlarmMarks();
}

/** Update the controls from `state`, and reload the chart if it is due. */
export function updateHistoryCard(state, hasReconnected) {
  const places = PLACE_KIND_ORDER.flatMap((kind) => state.places.filter((place) => place.kind === kind));
  const previousPlace = placeSelect.value;
  renderPlaceOptions(placeSelect, places);
  groups = state.groups;
  for (const button of rangeButtons) button.hidden = !state.history && button !== rangeButtons[0];
  querySelector("#download").hidden = !state.history;
  const needsReload = hasReconnected || placeSelect.value !== previousPlace || performance.now() > nextPollMs;
  if (placeSelect.value && needsReload) loadHistory();
}

function clearChart(message) {
  const nowS = Date.now() / 1000;
  chart.setData([], [nowS - (rangeS ?? IN_MEMORY_RANGE_S), nowS], { message });
}

/** Return the API's parameters for the selected range, or null if the date inputs do not form a range. */
function getRangeQuery() {
  if (rangeS) return { seconds: rangeS };
  const [since, until] = dateInputs.map((input) => new Date(input.value));
  return since < until ? { since: since.toISOString(), until: until.toISOString() } : null;
}

async function loadHistory() {
  const rangeQuery = getRangeQuery();
  const query = { place: placeSelect.value, ...rangeQuery };
  if (!isJsonEqual(query, latestQuery)) clearChart(rangeQuery ? "Loading" : INVALID_RANGE_MESSAGE);
  latestQuery = query;
  nextPollMs = Infinity;
  if (!rangeQuery) return;
  renderAlarmMarks();
  const response = await fetchJson("history", query).catch((error) => error);
  if (latestQuery !== query) return;
  if (response instanceof Error) {
    nextPollMs = performance.now() + RETRY_DELAY_MS;
    clearChart(`Not loaded. ${capitalizeText(response.message)}`);
    return;
  }
  const [sinceS, untilS] = [response.since, response.until].map(parseTimestamp);
  nextPollMs = performance.now() + Math.min(MAX_POLL_INTERVAL_MS, (rangeS ?? Infinity) * POLL_INTERVAL_MS_PER_RANGE_S);
  const firstPointS = response.points.length ? parseTimestamp(response.points[0].time) : untilS;
  // The shortest range starts at its first point, so that a site that has just started fills the chart.
  const startS = rangeS === IN_MEMORY_RANGE_S ? Math.min(firstPointS, untilS - MIN_CHART_RANGE_S) : sinceS;
  setText(querySelector("#history-error"), formatHistoryError(response));
  chart.setData(response.points, [startS, untilS]);
}

/** Fill empty date inputs with the start and end of today. */
function initializeDateInputs() {
  const now = new Date();
  dateInputs.forEach((input, dayOffset) => {
    const midnight = new Date(Date.UTC(now.getFullYear(), now.getMonth(), now.getDate() + dayOffset));
    input.value ||= midnight.toISOString().slice(0, "YYYY-MM-DDTHH:MM".length);
  });
}

for (const control of [placeSelect, ...dateInputs]) control.onchange = loadHistory;
for (const button of rangeButtons) {
  button.onclick = () => {
    rangeS = Number(button.dataset.seconds) || null;
    for (const other of rangeButtons) other.setAttribute("aria-pressed", other === button);
    querySelector("#dates").hidden = rangeS !== null;
    initializeDateInputs();
    loadHistory();
  };
}
setButtonAction(querySelector("#download"), () => {
  const rangeQuery = getRangeQuery();
  if (!rangeQuery) throw new Error(INVALID_RANGE_MESSAGE);
  const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
  return downloadFile("history.csv", "history.csv", { ...rangeQuery, time_zone: timeZone });
});

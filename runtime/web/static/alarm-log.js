// The alarm log, and the dialog that shows the counts and images around one of its entries.
import { fetchJson } from "./api.js";
import { TimeSeriesChart, formatPeak } from "./chart.js";
import { querySelector, renderList, setText } from "./dom.js";
import {
  capitalizeText,
  formatDuration,
  formatHistoryError,
  formatLocalTime,
  formatMeasurement,
  getUncertaintyTexts,
  joinSentences,
  parseTimestamp,
} from "./format.js";
import { setHistoryAlarms } from "./history-card.js";
import { drawPreview } from "./preview.js";
import { drawShapes } from "./shape-overlay.js";

const CHART_MARGIN_S = 300;
const FAST_POLL_DURATION_MS = 5000;
const POLL_INTERVAL_MS = 10_000;
const MAX_ENTRIES = 200;
const END_STATE_TEXTS = { removed: ", then removed", inactive: ", then its hours ended" };

const chart = new TimeSeriesChart(querySelector("#incident-chart"), querySelector("#incident-readout"));
let selectedEntry;
let lastRaisedKey;
let lastChangeMs = 0;
let nextPollMs = 0;

/**
 * Reload the log if it is due. An event is written to the history shortly after `state` shows it, so every call
 * reloads the log for `FAST_POLL_DURATION_MS` after an alarm is raised, is acknowledged or ends.
 */
export async function updateAlarmLog(state, hasReconnected) {
  const raisedNames = state.alarms.filter((alarm) => alarm.raised).map((alarm) => alarm.name);
  const nowMs = performance.now();
  const raisedKey = JSON.stringify([raisedNames, state.alarms.map((alarm) => alarm.acknowledged)]);
  if (hasReconnected || raisedKey !== lastRaisedKey) {
    lastRaisedKey = raisedKey;
    lastChangeMs = nowMs;
  }
  if (nowMs < nextPollMs && nowMs > lastChangeMs + FAST_POLL_DURATION_MS) return;
  nextPollMs = nowMs + POLL_INTERVAL_MS;
  const response = await fetchJson("alarms", { limit: MAX_ENTRIES }).catch(() => null);
  if (!response) return;
  const records = response.alarms;
  setText(querySelector("#log-error"), formatHistoryError(response));
  const logEntries = records.map((record) => {
    const isNewest = records.find(({ alarm }) => alarm === record.alarm) === record;
    const isActive = isNewest && !record.ended && raisedNames.includes(record.alarm);
    const startS = parseTimestamp(record.raised);
    const endS = isActive ? Infinity : parseTimestamp(record.ended ?? record.raised);
    const unit = state.alarms.find(({ measure }) => measure === record.measure)?.unit ?? "";
    return { ...record, name: record.alarm, unit, isActive, startS, endS };
  });
  querySelector("#log-card").hidden = !logEntries.length && !response.history_error;
  renderList(querySelector("#log"), "item", logEntries, renderLogRow, (entry) => entry.raised + entry.name);
  setHistoryAlarms(logEntries);
}

function renderLogRow(row, entry) {
  row.className = entry.isActive ? "bad" : "";
  setText(querySelector(".name", row), entry.name);
  const details = [formatAlarmPeriod(entry), entry.place, entry.acknowledged && "acknowledged"];
  setText(querySelector(".detail", row), details.filter(Boolean).join(" · "));
  querySelector("button", row).onclick = () => openIncidentDialog(entry);
}

/** Format when and from where an alarm of /api/state or /api/alarms was acknowledged. */
export function formatAcknowledgement({ acknowledged, acknowledged_by: origin }) {
  return `Acknowledged at ${formatLocalTime(parseTimestamp(acknowledged))} from ${origin}`;
}

function formatAlarmPeriod({ startS, endS, isActive, ended, ended_as: endState }) {
  const startText = formatLocalTime(startS);
  if (!ended) return isActive ? `Since ${startText}` : `${startText}, with no end recorded`;
  const endText = END_STATE_TEXTS[endState] ?? "";
  return `${startText} to ${formatLocalTime(endS)} (${formatDuration(endS - startS)}${endText})`;
}

function formatIncidentSummary(entry) {
  const periodText = `${formatAlarmPeriod(entry)}.${entry.acknowledged ? ` ${formatAcknowledgement(entry)}.` : ""}`;
  if (entry.measure === "down" || entry.value === null) return periodText;
  const { value, limit, unit, uncertainty } = entry;
  const valueText = `${getUncertaintyTexts(uncertainty).qualifier}${formatMeasurement(value, limit ?? value)} ${unit}`;
  const limitText = limit === null ? "" : `, over its limit of ${formatMeasurement(limit)}`;
  return `${periodText} It was raised at ${valueText.trimEnd()}${limitText}.`;
}

/** Return the chart's options for `entry`. The chart's margins may contain the higher peak of another alarm. */
function getChartOptions(entry, points) {
  const limit = entry.measure === "count" && points.length ? entry.limit : null;
  if (entry.peak === null) return { limit, message: points.some(({ peak }) => peak !== null) ? "" : null };
  return { limit, message: `${formatPeak({ ...entry, uncertainty: entry.peak_uncertainty })}, during this alarm` };
}

async function openIncidentDialog(entry) {
  selectedEntry = entry;
  const chartEndS = Math.max(entry.startS + 1, Math.min(entry.endS + CHART_MARGIN_S, Date.now() / 1000));
  const timeRange = [entry.startS - CHART_MARGIN_S, chartEndS];
  setText(querySelector("#incident-title"), `${entry.name}, at ${entry.place}`);
  setText(querySelector("#incident-summary"), formatIncidentSummary(entry));
  setText(querySelector("#incident-quality-flags"), joinSentences(entry.doubts));
  querySelector("#incident").showModal();
  chart.setData([], timeRange, { message: "Loading" });
  chart.setAlarms([entry]);
  loadIncidentImages(entry);
  const [since, until] = timeRange.map((unixS) => new Date(unixS * 1000).toISOString());
  const response = await fetchJson("history", { place: entry.place, since, until }).catch((error) => error);
  if (selectedEntry !== entry) return;
  if (response instanceof Error) {
    chart.setData([], timeRange, { message: `Not loaded. ${capitalizeText(response.message)}` });
  } else {
    chart.setData(response.points, timeRange, getChartOptions(entry, response.points));
  }
}

async function loadIncidentImages(entry) {
  querySelector("#incident-views").hidden = true;
  const query = { alarm: entry.name, raised: entry.raised };
  const response = await fetchJson("alarm-pictures", query).catch((error) => error);
  if (selectedEntry !== entry) return;
  if (response instanceof Error) {
    const notice = querySelector("#incident-quality-flags");
    setText(notice, `${notice.textContent} ${capitalizeText(response.message)}`);
    return;
  }
  const images = response.pictures;
  if (!images.length) return;
  querySelector("#incident-views").hidden = false;
  renderIncidentImages(entry, images, images.find(({ time }) => time === entry.raised) ?? images.at(-1));
}

/** Draw `selectedImage`, and render a button that selects each of `images`. */
function renderIncidentImages(entry, images, selectedImage) {
  const hasMultipleCameras = new Set(images.map(({ camera }) => camera)).size > 1;
  const shapes = selectedImage.outlines.map((outline) => ({ ...outline, isRaised: true }));
  drawPreview(querySelector("#incident-views canvas"), selectedImage).then(() =>
    drawShapes(querySelector("#incident-views .outlines"), shapes),
  );
  renderList(querySelector("#incident-captures"), "capture", images, (button, image) => {
    const offsetS = parseTimestamp(image.time) - entry.startS;
    const offsetText = `${formatDuration(Math.abs(offsetS))} ${offsetS < 0 ? "before" : "after"}`;
    const label = offsetS ? offsetText : "When raised";
    setText(button, hasMultipleCameras ? `${image.camera}: ${label}` : label);
    button.ariaPressed = image === selectedImage;
    button.onclick = () => renderIncidentImages(entry, images, image);
  });
}

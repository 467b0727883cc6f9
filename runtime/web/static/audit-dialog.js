// The dialog that lists the audit trail: changes of settings, acknowledgements and other actions, newest first.
import { fetchJson } from "./api.js";
import { createElement, querySelector, renderList, setText } from "./dom.js";
import { capitalizeText, formatHistoryError, formatLocalTime, parseTimestamp } from "./format.js";

const INITIAL_LIMIT = 100;
const MAX_LIMIT = 10_000;
const LIMIT_GROWTH_FACTOR = 4;

const dialog = querySelector("#audit");
const moreButton = querySelector("#audit-more");
let limit = INITIAL_LIMIT;
let hasHistory = false;

export function updateAuditDialog(state) {
  hasHistory = state.history;
}

function describeEvent({ state, setting, alarm, place, reason }) {
  if (state === "acknowledged") return `Alarm ${alarm}, at ${place}, was acknowledged`;
  return setting ?? capitalizeText(reason);
}

function createValueNodes({ setting, old_value: oldValue, new_value: newValue }) {
  if (!setting) return [];
  const [oldNode, newNode] = [createElement("del", {}, oldValue), createElement("ins", {}, newValue)];
  if (oldValue === null) return ["Added ", newNode];
  return newValue === null ? ["Removed ", oldNode] : ["From ", oldNode, " to ", newNode];
}

function renderEvent(row, event) {
  setText(querySelector(".name", row), describeEvent(event));
  querySelector(".values", row).replaceChildren(...createValueNodes(event));
  setText(querySelector(".detail", row), `${formatLocalTime(parseTimestamp(event.time))} · ${event.origin}`);
}

function describeExtent(eventCount) {
  if (eventCount === MAX_LIMIT) return "Older entries are in the history's export of events.";
  if (!hasHistory) return "Without outputs.history in the site file, entries are lost at a restart.";
  return eventCount ? "" : "Nothing has been changed or acknowledged.";
}

async function loadAuditTrail() {
  const errorText = querySelector(".error", dialog);
  const response = await fetchJson("audit", { limit }).catch((error) => error);
  if (response instanceof Error) {
    setText(errorText, `Not loaded. ${capitalizeText(response.message)}`);
    return;
  }
  const { events } = response;
  setText(errorText, formatHistoryError(response));
  setText(querySelector("#audit-note"), describeExtent(events.length));
  renderList(querySelector("#audit-events"), "audit-event", events, renderEvent);
  moreButton.hidden = events.length < limit || limit === MAX_LIMIT;
}

querySelector("#open-audit").onclick = () => {
  limit = INITIAL_LIMIT;
  moreButton.hidden = true;
  for (const selector of ["#audit-events", "#audit-note", ".error"]) querySelector(selector, dialog).replaceChildren();
  dialog.showModal();
  loadAuditTrail();
};
moreButton.onclick = () => {
  limit = Math.min(MAX_LIMIT, LIMIT_GROWTH_FACTOR * limit);
  loadAuditTrail();
};

// The entry point. It polls the site's state, and shows the site as offline as soon as that state is stale.
import { updateAlarmLog } from "./alarm-log.js";
import { fetchJson } from "./api.js";
import { updateAuditDialog } from "./audit-dialog.js";
import { querySelector, setText } from "./dom.js";
import { updateFootfallCard } from "./footfall-card.js";
import { compareSiteTimeZone, formatDuration, parseTimestamp } from "./format.js";
import { updateHistoryCard } from "./history-card.js";
import { renderHealth, renderSite } from "./live-view.js";
import { clearAllPreviews } from "./preview.js";
import { sleep } from "./utils.js";
import "./photo-dialog.js";
import "./setup-dialog.js";

const POLL_INTERVAL_MS = 1000;
const STATE_TIMEOUT_MS = 3500;
const MAX_CLOCK_OFFSET_S = 120;
const EMPTY_STATE = {
  device: "l2hcount",
  places: [],
  cameras: [],
  groups: [],
  occupancy: [],
  alarms: [],
  problems: [],
};
const OFFLINE_READING = { status: "offline", smoothed: null, per_m2: null, doubts: [], doubt_codes: [], flow: {} };

let lastState = EMPTY_STATE;
let offlineTimer;

function renderOnline(state) {
  const clockOffsetS = parseTimestamp(state.time) - Date.now() / 1000;
  if (Math.abs(clockOffsetS) > MAX_CLOCK_OFFSET_S) {
    const offsetText = `${formatDuration(Math.abs(clockOffsetS))} ${clockOffsetS > 0 ? "ahead of" : "behind"}`;
    state.problems.push(`The device's clock is ${offsetText} this one, and so are the times below.`);
  }
  const hasReconnected = document.body.className !== "";
  document.body.className = "";
  querySelector("#login").close();
  querySelector("#welcome").hidden = state.cameras.length > 0;
  querySelector("main").hidden = !state.cameras.length;
  lastState = state;
  compareSiteTimeZone(state);
  renderSite(state);
  updateHistoryCard(state, hasReconnected);
  updateFootfallCard(state, hasReconnected);
  updateAlarmLog(state, hasReconnected);
  updateAuditDialog(state);
  clearTimeout(offlineTimer);
  offlineTimer = setTimeout(renderOffline, STATE_TIMEOUT_MS);
}

/** Render the last state without its values. Alarms that were raised stay raised. */
function renderOffline() {
  document.body.className = "offline";
  querySelector("#welcome").hidden = true;
  const offlineState = {
    ...lastState,
    editable: false,
    may_change: false,
    places: lastState.places.map(({ name, kind }) => ({ name, kind, ...OFFLINE_READING })),
    cameras: lastState.cameras.map((camera) => ({ ...camera, reason: "not current", new_view: false })),
    alarms: lastState.alarms.map((alarm) => ({ ...alarm, state: alarm.raised ? "raised" : "unknown", value: null })),
    problems: [],
  };
  const message = lastState.cameras.length
    ? "The device does not answer. Nothing below is current."
    : "Waiting for the site to start.";
  renderSite(offlineState, message);
  renderHealth("bad", "Offline");
}

/** Remove all site data from the page, and prompt for a token. */
function renderLogin() {
  clearTimeout(offlineTimer);
  document.body.className = "locked";
  for (const selector of ["main", "#welcome", "#sign-out"]) querySelector(selector).hidden = true;
  lastState = EMPTY_STATE;
  renderSite(EMPTY_STATE);
  clearAllPreviews();
  renderHealth("bad", "Locked");
  setText(querySelector("#login-error"), sessionStorage.token ? "That token was refused." : "");
  if (!querySelector("#login").open) querySelector("#login").showModal();
}

async function pollState() {
  const token = sessionStorage.token;
  let state;
  try {
    state = await fetchJson("state", {}, { timeoutMs: STATE_TIMEOUT_MS });
  } catch (error) {
    if (token !== sessionStorage.token) return; // The user entered another token during the request.
    if (error.status === 401) renderLogin();
    else renderOffline();
    return;
  }
  querySelector("#sign-out").hidden = !token;
  renderOnline(state);
}

querySelector("#login form").onsubmit = (event) => {
  event.preventDefault();
  // A token consists of printable ASCII characters, and others would make the header invalid.
  sessionStorage.token = querySelector("#token").value.replace(/[^!-~]/g, "");
  querySelector("#token").value = "";
};
querySelector("#sign-out").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};
for (const button of document.querySelectorAll("dialog .close")) {
  button.onclick = () => button.closest("dialog").close();
}
// The style sheet uses this height to scroll a focused control out from under the sticky header and its banners.
new ResizeObserver(([{ contentRect }]) => {
  document.documentElement.style.setProperty("--top-height", `${contentRect.height}px`);
}).observe(querySelector("#top"));

while (true) {
  await pollState().catch(reportError); // An error in one rendering must not end the polling.
  await sleep(POLL_INTERVAL_MS);
}

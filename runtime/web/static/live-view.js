// Renders the current state of the site: its header, banners, cameras, groups and alarms.
import { formatAcknowledgement } from "./alarm-log.js";
import { openAnnotationDialog } from "./annotation-dialog.js";
import { sendJson } from "./api.js";
import { querySelector, renderList, setButtonAction, setText } from "./dom.js";
import {
  capitalizeText,
  formatDuration,
  formatInterval,
  formatLocalTime,
  formatMeasurement,
  formatNumber,
  getUncertaintyTexts,
  joinSentences,
  parseNumber,
  parseTimestamp,
} from "./format.js";
import { pollPreview } from "./preview.js";
import { assignShapeColors, drawShapes } from "./shape-overlay.js";
import { clampToUnitInterval } from "./utils.js";
import { openZoneDialog } from "./zone-dialog.js";

const MAX_BANNER_COUNT = 3;
const SHORT_VIEWPORT_HEIGHT_PX = 500;
const STATUS_LABELS = {
  ok: "Live",
  incomplete: "Partly seen",
  stale: "No signal",
  obscured: "Obscured",
  offline: "Offline",
};
const ALARM_BADGES = {
  raised: { severity: "bad", label: "Raised" },
  holding: { severity: "warn", label: "Over the limit" },
  clear: { severity: "good", label: "Clear" },
  unknown: { severity: "", label: "Unknown" },
  inactive: { severity: "", label: "Outside its hours" },
};

function renderBadge(badge, severity, text) {
  badge.className = `pill ${severity}`;
  setText(badge, text);
}

export function renderHealth(severity, text) {
  renderBadge(querySelector("#health"), severity, text);
}

function formatCount({ smoothed, uncertainty }) {
  return (smoothed === null ? "" : getUncertaintyTexts(uncertainty).symbol) + formatNumber(smoothed);
}

function formatFlowTotals({ flow }) {
  return flow.in == null ? "–" : `${formatNumber(flow.in)} in, ${formatNumber(flow.out)} out`;
}

/** Format the start time of a reading's in and out totals, and the current crossing rates. */
function formatFlowDetails({ flow, uncertainty }) {
  if (flow.in == null) return "";
  const startText = flow.since ? `since ${formatLocalTime(parseTimestamp(flow.since), false)}` : "";
  const periodText = [startText, getUncertaintyTexts(uncertainty).label].filter(Boolean).join(", ");
  if (flow.in_per_min == null) return periodText;
  return `${periodText} · ${formatNumber(flow.in_per_min)} and ${formatNumber(flow.out_per_min)} a minute`;
}

function formatMovement({ flow }) {
  const parts = [
    flow.speed_m_s != null && `${formatNumber(flow.speed_m_s, 1)} m/s`,
    flow.wait_s != null && `waiting ${formatDuration(flow.wait_s)}`,
    flow.peak_per_m2 != null && `up to ${formatNumber(flow.peak_per_m2, 1)} per m²`,
    flow.against >= 0.5 && `${formatNumber(flow.against)} against the flow`,
    flow.jammed >= 0.5 && `${formatNumber(flow.jammed)} in a jam`,
  ];
  return capitalizeText(parts.filter(Boolean).join(" · "));
}

/** Render the count and quality flags of `reading`, together with the flow quality flags of `flowReadings`. */
function renderCount(card, reading, flowReadings = []) {
  const unit = Math.round(reading.smoothed) === 1 ? "person" : "people";
  const densityText = reading.per_m2 === null ? "" : ` · ${formatNumber(reading.per_m2, 2)} per m²`;
  setText(querySelector(".figure .count", card), formatCount(reading));
  setText(querySelector(".unit", card), unit + densityText);
  const uncertaintyLabel = reading.smoothed === null ? "" : getUncertaintyTexts(reading.uncertainty).label;
  setText(querySelector(".uncertainty", card), uncertaintyLabel && `This count ${uncertaintyLabel}.`);
  const messagesByCode = new Map(reading.doubt_codes.map((code, index) => [code, reading.doubts[index]]));
  for (const { flow_doubt_code: code, flow_doubt: message } of flowReadings) {
    if (code) messagesByCode.set(code, message);
  }
  setText(querySelector(".quality-flags", card), joinSentences([...messagesByCode.values()]));
}

async function acceptView(cameraName) {
  const question =
    `Is all of the floor that ${cameraName} should count in view, and are its zones in place? ` +
    "Its counts will then be trusted again.";
  if (!confirm(question)) return;
  await sendJson("POST", "accept-view", { camera: cameraName });
}

async function setOccupancyCount(place) {
  const count = parseNumber(prompt(`How many people are in ${place} now?`) ?? "", { allowZero: true });
  if (count === null) return;
  if (!Number.isInteger(count)) throw new Error("Type a whole number, such as 12.");
  await sendJson("POST", "occupancy", { place, count });
}

function renderShapeChip(chip, shape, reading, color) {
  const isLine = shape.kind === "line";
  const densityText = reading.per_m2 === null ? "" : `${formatNumber(reading.per_m2, 2)}/m²`;
  chip.classList.toggle("raised", shape.isRaised);
  querySelector("i", chip).style.background = color;
  querySelector(".density", chip).classList.toggle("totals", isLine);
  setText(querySelector(".name", chip), shape.name);
  setText(querySelector(".count", chip), isLine ? formatFlowTotals(reading) : formatCount(reading));
  setText(querySelector(".density", chip), isLine ? formatFlowDetails(reading) : densityText);
}

/** Draw the zones, lines and masks of `camera`, and render a chip for each zone and line. */
function renderCameraShapes(card, camera, { readings, getRaisedAlarmNames }) {
  const hasRaisedAlarm = ({ place }) => getRaisedAlarmNames(place).length > 0;
  const placeShapes = [
    ...camera.zones.map((zone) => ({ ...zone, kind: "zone", points: zone.polygon, isRaised: hasRaisedAlarm(zone) })),
    ...camera.lines.map((line) => ({ ...line, kind: "line", isRaised: hasRaisedAlarm(line) })),
  ];
  const shapes = [...placeShapes, ...camera.ignore.map((mask) => ({ kind: "mask", points: mask.polygon }))];
  const colors = assignShapeColors(shapes);
  drawShapes(querySelector(".outlines", card), shapes);
  renderList(querySelector(".chips", card), "zone", placeShapes, (chip, shape) =>
    renderShapeChip(chip, shape, readings.get(shape.place), colors.get(shape)),
  );
}

function renderCameraActions(card, camera, { isEditable, canChange }) {
  const canAcceptView = camera.new_view && canChange;
  const hasChips = camera.zones.length + camera.lines.length > 0;
  querySelector(".footer", card).hidden = !isEditable && !hasChips && !canAcceptView;
  querySelector(".accept", card).hidden = !canAcceptView;
  setButtonAction(querySelector(".accept", card), () => acceptView(camera.name));
  Object.assign(querySelector(".edit", card), {
    hidden: !isEditable,
    onclick: () => openZoneDialog(camera.name, camera.suggested_masks),
  });
  Object.assign(querySelector(".check", card), { hidden: !isEditable, onclick: () => openAnnotationDialog(camera) });

  const suggestionCount = isEditable ? camera.suggested_masks.length : 0;
  const subject = suggestionCount === 1 ? "A spot has" : `${suggestionCount} spots have`;
  const suggestionText = suggestionCount ? `${subject} been counted for hours on end. See Edit zones.` : "";
  setText(querySelector(".mask-suggestions", card), suggestionText);
}

function renderCameraCard(card, camera, context) {
  const { readings, getRaisedAlarmNames } = context;
  const reading = readings.get(camera.name);
  const isNewCard = !card.dataset.status;
  if (isNewCard) {
    const canvas = querySelector("canvas", card);
    pollPreview(canvas, () => {
      const width = Math.max(1, Math.ceil(canvas.clientWidth * devicePixelRatio * visualViewport.scale));
      return querySelector("dialog[open]") ? null : { camera: camera.name, width };
    });
  }
  card.dataset.status = reading.status;
  const rateText = ` · ${formatNumber(camera.fps, 1)} fps · ${formatNumber(camera.latency_ms)} ms`;
  setText(querySelector(".name", card), camera.name);
  setText(querySelector(".status", card), STATUS_LABELS[reading.status]);
  setText(querySelector(".rate", card), reading.status === "ok" ? rateText : "");
  setText(querySelector(".notice", card), capitalizeText(camera.reason));
  // The card's main figure is smoothed, and the interval is calibrated for a single frame.
  const intervalText = reading.interval ? `Latest frame: ${formatInterval(reading.interval)}` : "";
  setText(querySelector(".interval", card), intervalText);
  setText(querySelector(".movement", card), formatMovement(reading));
  renderCount(card, reading, [reading, ...camera.lines.map((line) => readings.get(line.place))]);
  renderCameraShapes(card, camera, context);

  const places = [camera.name, ...[...camera.zones, ...camera.lines].map(({ place }) => place)];
  const alarmNames = [...new Set(places.flatMap(getRaisedAlarmNames))];
  card.classList.toggle("raised", alarmNames.length > 0);
  setText(querySelector(".alarm-names", card), alarmNames.length ? `Alarm: ${alarmNames.join(", ")}` : "");
  renderCameraActions(card, camera, context);
}

function renderLineGroupTotals(card, reading) {
  setText(querySelector(".figure .count", card), formatFlowTotals(reading));
  setText(querySelector(".unit", card), formatFlowDetails(reading));
  setText(querySelector(".uncertainty", card), "");
  setText(querySelector(".quality-flags", card), capitalizeText(reading.flow_doubt));
}

/** Render a group or an occupancy. The reading of a group of lines has the kind "line". */
function renderGroupCard(card, group, { readings, getRaisedAlarmNames, canChange }) {
  const reading = readings.get(group.name);
  const incompleteMembers = group.members.filter((member) => !["ok", "offline"].includes(readings.get(member).status));
  card.classList.toggle("raised", getRaisedAlarmNames(group.name).length > 0);
  setText(querySelector(".name", card), group.name);
  querySelector(".pill", card).hidden = !incompleteMembers.length;
  card.classList.toggle("lines", reading.kind === "line");
  if (reading.kind === "line") renderLineGroupTotals(card, reading);
  else renderCount(card, reading);
  querySelector(".set-count", card).hidden = reading.kind !== "occupancy" || !canChange;
  setButtonAction(querySelector(".set-count", card), () => setOccupancyCount(group.name));
  let membersText;
  if (incompleteMembers.length) membersText = `No full count of ${incompleteMembers.join(", ")}`;
  else if (reading.kind !== "occupancy") membersText = group.members.join(" + ");
  else membersText = `${formatFlowTotals(reading)} ${formatFlowDetails(reading)}`;
  setText(querySelector(".members", card), membersText);
}

function formatAlarmValue({ measure, value, above, unit, uncertainty }) {
  if (measure === "down") {
    if (value === null) return "";
    return value ? "Down" : "Working";
  }
  const prefix = value === null ? "" : getUncertaintyTexts(uncertainty).symbol;
  return `${prefix}${formatMeasurement(value, above)} of ${formatMeasurement(above)} ${unit}`;
}

function renderAlarmRow(row, alarm) {
  const { severity, label } = ALARM_BADGES[alarm.state];
  const isPendingDownAlarm = alarm.measure === "down" && alarm.state === "holding";
  row.className = severity;
  setText(querySelector(".name", row), alarm.name);
  renderBadge(querySelector(".pill", row), severity, isPendingDownAlarm ? "About to raise" : label);
  querySelector(".meter i", row).style.width = `${100 * clampToUnitInterval(alarm.value / alarm.above)}%`;
  setText(querySelector(".place", row), alarm.watch);
  setText(querySelector(".value", row), formatAlarmValue(alarm));
  const hoursText = alarm.active ? `Active ${alarm.active}` : "";
  setText(querySelector(".note", row), alarm.acknowledged ? formatAcknowledgement(alarm) : hoursText);
}

function createAlarmBanner({ name, watch, since, acknowledged }, canChange) {
  const startText = since ? `, since ${formatLocalTime(parseTimestamp(since))}` : "";
  const acknowledgedText = acknowledged ? `. Acknowledged at ${formatLocalTime(parseTimestamp(acknowledged))}` : "";
  return {
    className: acknowledged ? "acknowledged" : "bad",
    text: `Alarm: ${name}, at ${watch}${startText}${acknowledgedText}`,
    name,
    canAcknowledge: canChange && !acknowledged,
  };
}

/** Return the banners. Alarms that are not acknowledged precede the others, and the newest is first among each. */
function listBanners(offlineMessage, raisedAlarms, { problems, may_change: canChange }) {
  // Only an alarm that an earlier release raised has no `since`.
  const getStartS = ({ since }) => (since ? parseTimestamp(since) : 0);
  const sortedAlarms = raisedAlarms.toSorted(
    (first, second) =>
      Boolean(first.acknowledged) - Boolean(second.acknowledged) || getStartS(second) - getStartS(first),
  );
  return [
    ...(offlineMessage ? [{ className: "bad", text: offlineMessage }] : []),
    ...sortedAlarms.map((alarm) => createAlarmBanner(alarm, canChange)),
    ...problems.map((problem) => ({ className: "warn", text: capitalizeText(problem) })),
  ];
}

function renderBanner(element, { className, text, name, canAcknowledge }) {
  const button = querySelector("button", element);
  element.className = `banner ${className}`;
  setText(querySelector("span", element), text);
  button.hidden = !canAcknowledge;
  button.ariaLabel = canAcknowledge ? `Acknowledge ${name}` : null;
  setButtonAction(button, () => sendJson("POST", "acknowledge", { alarm: name }));
}

/** Render the first of `banners`, and a button that shows the others. */
function renderBanners(banners) {
  const excessCount = banners.length - (innerHeight < SHORT_VIEWPORT_HEIGHT_PX ? 1 : MAX_BANNER_COUNT);
  const moreButton = querySelector("#more-banners");
  const isExpanded = excessCount > 0 && moreButton.ariaExpanded === "true";
  moreButton.hidden = excessCount <= 0;
  moreButton.ariaExpanded = isExpanded;
  setText(moreButton, isExpanded ? "Show fewer" : `Show ${excessCount} more`);
  moreButton.onclick = () => {
    moreButton.ariaExpanded = !isExpanded;
    renderBanners(banners);
    scrollTo(0, 0);
  };
  const visibleBanners = excessCount > 0 && !isExpanded ? banners.slice(0, -excessCount) : banners;
  renderList(querySelector("#banners"), "banner", visibleBanners, renderBanner);
}

function renderHeader(state, readings) {
  const cameraCount = state.cameras.length;
  const liveCount = state.cameras.filter((camera) => readings.get(camera.name).status === "ok").length;
  setText(querySelector("#device"), state.device);
  if (cameraCount) renderHealth(liveCount === cameraCount ? "good" : "warn", `${liveCount} of ${cameraCount} live`);
  else renderHealth("warn", "No cameras");
  querySelector("#set-up").hidden = !state.editable || !cameraCount;
}

/** Render `state`, a response of /api/state. `offlineMessage` is given only while the device is unreachable. */
export function renderSite(state, offlineMessage) {
  const readings = new Map(state.places.map((reading) => [reading.name, reading]));
  const raisedAlarms = state.alarms.filter((alarm) => alarm.raised);
  const groups = [...state.groups, ...state.occupancy];
  const getMembers = (name) => groups.find((group) => group.name === name)?.members ?? [];
  const getRaisedAlarmNames = (place) =>
    raisedAlarms.filter(({ watch }) => watch === place || getMembers(watch).includes(place)).map(({ name }) => name);
  const context = { readings, getRaisedAlarmNames, isEditable: state.editable, canChange: state.may_change };

  const alarmPrefix = raisedAlarms.length ? "Alarm · " : "";
  document.title = `${offlineMessage ? "Offline · " : alarmPrefix}${state.device} · l2hcount`;
  renderHeader(state, readings);
  renderBanners(listBanners(offlineMessage, raisedAlarms, state));
  renderList(querySelector("#cameras"), "camera", state.cameras, (card, camera) =>
    renderCameraCard(card, camera, context),
  );
  renderList(querySelector("#groups"), "group", groups, (card, group) => renderGroupCard(card, group, context));
  renderList(querySelector("#alarms"), "alarm", state.alarms, renderAlarmRow);
  querySelector("#alarm-card").hidden = !state.alarms.length;
}

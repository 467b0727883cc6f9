// The Check dialog. The user corrects the detected heads in a frozen frame, sees the count error and uploads a model.
import { TRANSFER_TIMEOUT_MS, downloadFile, fetchJson, sendJson } from "./api.js";
import {
  ARROW_KEY_VECTORS,
  getDistancePx,
  getPointerPosition,
  querySelector,
  renderList,
  setRelativePosition,
  setText,
} from "./dom.js";
import {
  capitalizeText,
  formatInterval,
  formatLocalTime,
  formatNumber,
  joinSentences,
  parseTimestamp,
} from "./format.js";
import { clearPreview, drawPreview } from "./preview.js";
import { guardUnsavedChanges } from "./save-dialog.js";
import { drawHeads, drawShapes } from "./shape-overlay.js";
import { clampToUnitInterval, findMinimum, isJsonEqual, roundToDecimals } from "./utils.js";

const HIT_RADIUS_PX = { touch: 14, default: 8 };
const KEY_STEP_PX = 4;
const RECOMMENDED_FRAME_COUNT = 20;
// A stored frame's id starts with its capture time in UTC.
const FRAME_ID_PATTERN = /^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)-\d+$/;

const dialog = querySelector("#check");
const stage = querySelector(".stage", dialog);
const canvas = querySelector("canvas", stage);
const zoomButtons = querySelector(".segments", dialog).children;
const errorText = querySelector(".footer .error", dialog);
let camera;
let frozenFrame;
// The heads and the keyboard cursor are `[x, y]` fractions of the frame's size.
let heads = [];
let cursorPosition = [0.5, 0.5];
let undoStack = [];
let lastPointerType;
let isBusy = false;

const hasUnsavedChanges = () => Boolean(frozenFrame) && !isJsonEqual(heads, frozenFrame.heads);
const normalizeCoordinate = (value) => roundToDecimals(clampToUnitInterval(value), 5);
const getFrameNoun = (frameCount) => (frameCount === 1 ? "frame" : "frames");
const formatPercentSuffix = (part, total) => (total ? ` (${formatNumber((100 * part) / total)}%)` : "");

/** Run the async function `action` with the controls disabled, and show its error if it throws. */
async function runAction(action) {
  isBusy = true;
  renderDialog();
  setText(errorText, "");
  await action().catch((error) => setText(errorText, capitalizeText(error.message)));
  isBusy = false;
  renderDialog();
}

/** Open the dialog for `selectedCamera`, an item of `cameras` in /api/state. */
export function openAnnotationDialog(selectedCamera) {
  camera = selectedCamera;
  frozenFrame = null;
  heads = [];
  undoStack = [];
  setText(querySelector("#check-title"), `Check ${camera.name}`);
  for (const element of dialog.querySelectorAll("#checked, #stored-frames, #check-model")) setText(element, "");
  clearPreview(canvas);
  setZoom(1);
  dialog.showModal();
  runAction(() => loadSummary().then(freezeFrame));
}

async function freezeFrame() {
  const frame = await fetchJson("freeze", { camera: camera.name }, { method: "POST" });
  await drawPreview(canvas, frame);
  querySelector(".viewport", dialog).style.setProperty("--ratio", frame.size[0] / frame.size[1]);
  frozenFrame = frame;
  heads = frame.heads;
  undoStack = [];
}

function formatErrorSummary({ compared: frameCount, mean_marked: meanMarked, mean_error: meanError, bias }) {
  if (!frameCount) return "No frame has been checked with this model.";
  const meanErrorText = `${formatNumber(meanError, 1)} ${meanError === 1 ? "person" : "people"}`;
  const biasText = Math.abs(bias) > meanError / 2 ? `, mostly too ${bias > 0 ? "many" : "few"}` : "";
  return (
    `In ${frameCount} checked ${getFrameNoun(frameCount)} it is off by ${meanErrorText} on average` +
    `${formatPercentSuffix(meanError, meanMarked)}${biasText}.`
  );
}

/** Load and render the count error over the camera's stored frames, and the name of its model. */
async function loadSummary() {
  const summary = await fetchJson("checks", { camera: camera.name });
  const { frames: frameCount, model, own_model: hasOwnModel } = summary;
  const advice = ` About ${RECOMMENDED_FRAME_COUNT}, quiet and busy, are enough to adapt a model.`;
  setText(
    querySelector("#checked"),
    formatErrorSummary(summary) + (frameCount < RECOMMENDED_FRAME_COUNT ? advice : ""),
  );
  setText(querySelector("#check-model"), `${hasOwnModel ? "Its own model" : "The site's model"}: ${model}`);
  setText(querySelector("#download-checked"), `Download ${frameCount} ${getFrameNoun(frameCount)}`);
  renderList(querySelector("#stored-frames"), "stored-frame", summary.stored, renderStoredFrame, ({ id }) => id);
  querySelector("#download-checked").hidden = !frameCount;
  querySelector("#delete-checked").hidden = !frameCount;
  querySelector("#site-model").hidden = !hasOwnModel;
}

/** Apply the even-odd rule to a horizontal ray from `[x, y]`. */
function isInsidePolygon([x, y], polygon) {
  const crossedEdges = polygon.filter(([ax, ay], index) => {
    const [bx, by] = polygon[(index + 1) % polygon.length];
    return ay > y !== by > y && x < ax + ((y - ay) * (bx - ax)) / (by - ay);
  });
  return crossedEdges.length % 2 === 1;
}

/** Compare the frozen frame's count with the number of marked heads outside the camera's masks. */
function formatCountComparison() {
  const isMasked = (head) => camera.ignore.some(({ polygon }) => isInsidePolygon(head, polygon));
  const markedCount = heads.filter((head) => !isMasked(head)).length;
  const intervalText = frozenFrame.interval ? ` (${formatInterval(frozenFrame.interval)})` : "";
  const countsText = `Counted ${formatNumber(frozenFrame.count)}${intervalText}, marked ${formatNumber(markedCount)}`;
  const countError = Math.round(frozenFrame.count) - markedCount;
  if (!countError) return countsText;
  const differenceText = `${formatNumber(Math.abs(countError))} too ${countError > 0 ? "many" : "few"}`;
  return `${countsText}: ${differenceText}${formatPercentSuffix(Math.abs(countError), markedCount)}`;
}

function renderDialog() {
  const masks = camera.ignore.map(({ polygon }) => ({ kind: "mask", points: polygon }));
  drawShapes(querySelector(".outlines", stage), masks);
  drawHeads(querySelector(".outlines", stage), heads);
  setRelativePosition(querySelector(".cursor", stage), cursorPosition);
  setText(querySelector("#count-comparison"), frozenFrame ? formatCountComparison() : "");
  setText(querySelector(".quality-flags", dialog), joinSentences(frozenFrame?.doubts ?? []));
  querySelector(".undo", dialog).disabled = !undoStack.length;
  querySelector("fieldset", dialog).disabled = isBusy;
  const isStored = Boolean(frozenFrame?.isStored) && !hasUnsavedChanges();
  querySelector(".save", dialog).disabled = isBusy || !frozenFrame || isStored;
  setText(querySelector(".save", dialog), isStored ? "Frame is kept" : "Keep this frame");
  querySelector("#new-frame").classList.toggle("primary", isStored);
}

/** Remove the nearest head within `hitRadiusPx` of `position`, or add a head there if there is none. */
function toggleHead(position, hitRadiusPx) {
  if (!frozenFrame) return;
  const nearestHead = findMinimum(heads, (head) => getDistancePx(head, position, stage));
  undoStack.push(heads);
  if (nearestHead && getDistancePx(nearestHead, position, stage) < hitRadiusPx) {
    heads = heads.filter((head) => head !== nearestHead);
  } else {
    heads = [...heads, position.map(normalizeCoordinate)];
  }
  renderDialog();
}

/** Magnify the frame by `factor` around the center of the viewport. */
function setZoom(factor) {
  const viewport = stage.parentElement;
  const centerX = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
  const centerY = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
  stage.style.width = `${100 * factor}%`;
  viewport.scrollTo(
    centerX * viewport.scrollWidth - viewport.clientWidth / 2,
    centerY * viewport.scrollHeight - viewport.clientHeight / 2,
  );
  for (const button of zoomButtons) button.ariaPressed = button.dataset.zoom === String(factor);
}

function moveCursor(direction, stepPx) {
  const stageSize = [stage.clientWidth, stage.clientHeight];
  cursorPosition = stageSize.map((sizePx, axis) =>
    normalizeCoordinate(cursorPosition[axis] + (direction[axis] * stepPx) / sizePx),
  );
  renderDialog();
  querySelector(".cursor", stage).scrollIntoView({ block: "nearest", inline: "nearest" });
}

function handleKeyDown(event) {
  const direction = ARROW_KEY_VECTORS[event.key];
  if (!direction && !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  if (direction) moveCursor(direction, KEY_STEP_PX * (event.shiftKey ? 10 : 1));
  else toggleHead(cursorPosition, HIT_RADIUS_PX.default);
}

/** Store the frame and leave it on screen. If the next frame replaced it, a double tap would store that unchecked. */
async function saveFrame() {
  const savedHeads = heads;
  const response = await sendJson("POST", "checks", { id: frozenFrame.id, heads: savedHeads });
  Object.assign(frozenFrame, { heads: savedHeads, isStored: true });
  camera = { ...camera, name: response.camera };
  setText(querySelector("#check-title"), `Check ${camera.name}`);
  await loadSummary();
}

/** Delete the stored frame `frameId`, or all of the camera's frames if it is omitted. */
async function deleteFrames(frameId) {
  await sendCameraRequest("DELETE", "checks", { query: frameId ? { frame: frameId } : {} });
  if (frozenFrame) frozenFrame.isStored = false;
}

function renderStoredFrame(row, { id, marked }) {
  const captureS = parseTimestamp(id.replace(FRAME_ID_PATTERN, "$1-$2-$3T$4:$5:$6Z"));
  const timeText = Number.isNaN(captureS) ? id : formatLocalTime(captureS);
  setText(querySelector("span", row), marked === null ? timeText : `${timeText}, ${formatNumber(marked)} marked`);
  querySelector("button", row).onclick = () => {
    if (confirm(`Delete the frame of ${timeText}?`)) runAction(() => deleteFrames(id));
  };
}

/** Send a request that changes the camera's frames or model, and then reload the summary. */
async function sendCameraRequest(method, path, { query, body } = {}) {
  await fetchJson(path, { camera: camera.name, ...query }, { method, body, timeoutMs: TRANSFER_TIMEOUT_MS });
  await loadSummary();
}

async function uploadModel(fileInput) {
  const [file] = fileInput.files;
  const modelLabel = querySelector("#check-model");
  const previousText = modelLabel.textContent;
  setText(modelLabel, `Uploading and trying ${file.name}`);
  try {
    await sendCameraRequest("PUT", "model", { body: file });
  } catch (error) {
    setText(modelLabel, previousText);
    throw error;
  } finally {
    fileInput.value = "";
  }
}

stage.onpointerdown = (event) => {
  lastPointerType = event.pointerType;
};
stage.onclick = (event) => {
  toggleHead(getPointerPosition(event, stage), HIT_RADIUS_PX[lastPointerType] ?? HIT_RADIUS_PX.default);
};
stage.onkeydown = handleKeyDown;
for (const button of zoomButtons) button.onclick = () => setZoom(Number(button.dataset.zoom));
querySelector(".undo", dialog).onclick = () => {
  heads = undoStack.pop();
  renderDialog();
};
querySelector("#new-frame").onclick = () => {
  if (!hasUnsavedChanges() || confirm("Discard your changes?")) runAction(freezeFrame);
};
querySelector(".save", dialog).onclick = () => runAction(saveFrame);
querySelector("#download-checked").onclick = () => {
  runAction(() => downloadFile("frames.zip", "checks.zip", { camera: camera.name }));
};
querySelector("#delete-checked").onclick = () => {
  if (confirm(`Delete the checked frames of ${camera.name}?`)) runAction(deleteFrames);
};
querySelector("#site-model").onclick = () => {
  if (confirm("Go back to the site's model? An uploaded one is deleted.")) {
    runAction(() => sendCameraRequest("DELETE", "model"));
  }
};
querySelector("#upload").onclick = () => querySelector("#model-file").click();
querySelector("#model-file").onchange = ({ target }) => {
  if (target.files.length) runAction(() => uploadModel(target));
};
guardUnsavedChanges(dialog, hasUnsavedChanges);

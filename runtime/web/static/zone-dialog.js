// The dialog that edits a camera's zones, masks, lines and floor points.
//
// Besides `kind` and `points`, each shape here has an `id`, a `name`, the `savedName` and `savedValues` that it was
// loaded with, and the text of its input fields, which is parsed only when the shape is saved.
import { fetchJson } from "./api.js";
import { querySelector, renderList, setText } from "./dom.js";
import { capitalizeText, formatInputValue, formatNumber, parseNumber } from "./format.js";
import { DISTANCE_PAIRS, computeDistances, computeGroundPoints, isConvex } from "./ground-plane.js";
import { clearPreview, pollPreview } from "./preview.js";
import { guardUnsavedChanges, saveAndCloseDialog } from "./save-dialog.js";
import { MIN_POINT_COUNTS, ShapeEditor } from "./shape-editor.js";
import { assignShapeColors } from "./shape-overlay.js";
import { isJsonEqual } from "./utils.js";
import { ZoneAreaLoader } from "./zone-areas.js";

const DEFAULT_NAME_PREFIXES = { zone: "Zone", mask: "Ignored", line: "Line" };
const DRAWING_HINTS = {
  zone: "Draw the zone around people's heads. Tap each corner, then tap the first corner or Finish.",
  polygon: "Tap the picture at each corner, then tap the first corner or Finish.",
  line: "Tap each end of the line, at the height at which heads cross it.",
  floor: "Tap four points on the floor, in order around a rectangle or like shape, as far apart as you can measure.",
};
const EDITING_HINTS = {
  polygon:
    "Drag a corner to move it, or the dot on an edge to add one. " +
    "With a keyboard, Tab to a corner and use the arrows.",
  line: "Whoever crosses the way the arrow points is counted in. Drag an end, or the dot between to bend the line.",
  floor:
    "Give the camera's height and the distances; a rectangle needs only the first two. " +
    "The grid's squares should then look like square metres of floor.",
};
const NO_SELECTION_HINT = "A zone is counted by itself. An ignored area, such as a poster, is never counted.";
const MISSING_HEIGHT_NOTE =
  "Without the camera's height, these points are taken to be at head height. " +
  "If they are on the floor, enter it, or densities will be too low.";
const SUGGESTED_MASK_HINT =
  "Somebody has been counted here for hours. " +
  "Keep it if that is a poster or the like. Remove it if a person sits there.";

const dialog = querySelector("#editor");
const canvas = querySelector("canvas", dialog);
const editor = new ShapeEditor(querySelector(".stage", dialog), {
  onBeforeChange: pushUndoState,
  onChange: renderDialog,
  shouldLinkVertices: () => querySelector("#link-vertices input").checked,
});
const errorsByShapeId = new Map();
const areaLoader = new ZoneAreaLoader(renderRows);
let cameraName;
// The camera's source and rotation when the dialog opened, with which the device detects a rename or rotation.
let cameraView;
let suggestedMasks = [];
let savedShapes = [];
let undoStack = [];
let lastShapeId = 0;
// Consecutive keystrokes in this input form a single undo step.
let activeInput;

/** Convert an entry of /api/settings to a shape. A camera's entry becomes the floor shape. */
function createShapeFromEntry({ kind, name, values }) {
  const shape = { id: ++lastShapeId, kind, name, savedName: name, savedValues: values };
  if (kind !== "camera") {
    return { ...shape, points: values.polygon ?? values.points, area_m2: formatInputValue(values.area_m2) };
  }
  const { ground } = values;
  return {
    ...shape,
    kind: "floor",
    points: ground.picture,
    groundPoints: ground.metres,
    distanceTexts: computeDistances(ground.metres).map(formatInputValue),
    camera_height_m: formatInputValue(ground.camera_height_m),
    savedValues: { ground },
  };
}

/** Open the dialog for the camera `name`. `suggestions` are the polygons of its suggested masks. */
export async function openZoneDialog(name, suggestions) {
  const settings = await fetchJson("settings").catch((error) => alert(capitalizeText(error.message)));
  if (!settings) return;
  const shapeEntries = settings.entries.filter((entry) => entry.camera === name);
  const cameraEntry = settings.entries.find((entry) => entry.kind === "camera" && entry.name === name);
  if (!cameraEntry) {
    alert(`The camera ${name} was renamed or removed elsewhere.`);
    return;
  }
  const floorEntries = cameraEntry.values.ground ? [cameraEntry] : [];
  cameraName = name;
  cameraView = { camera: name, source_id: cameraEntry.source_id, rotate: cameraEntry.values.rotate };
  suggestedMasks = suggestions;
  undoStack = [];
  errorsByShapeId.clear();
  savedShapes = [...shapeEntries, ...floorEntries].map(createShapeFromEntry);
  // Unlike structuredClone, JSON does not preserve shared references, so editing `points` cannot alter `savedValues`.
  editor.shapes = JSON.parse(JSON.stringify(savedShapes));
  setText(querySelector("#editor-title"), `Zones of ${name}`);
  setText(querySelector(".footer .error", dialog), "");
  clearPreview(canvas);
  dialog.showModal();
  editor.selectShape(editor.shapes[0]);
}

function pushUndoState() {
  const selectedId = editor.selectedShape?.id;
  undoStack.push({ shapesJson: JSON.stringify(editor.shapes), selectedId, isDrawing: editor.isDrawing });
  errorsByShapeId.delete(selectedId);
  activeInput = null;
}

function undoChange() {
  if (!undoStack.length) return;
  const { shapesJson, selectedId, isDrawing } = undoStack.pop();
  editor.shapes = JSON.parse(shapesJson);
  activeInput = null;
  errorsByShapeId.clear();
  editor.selectShape(editor.shapes.find((shape) => shape.id === selectedId));
  editor.isDrawing ||= isDrawing;
  renderDialog();
}

function getHint() {
  const { selectedShape, isDrawing } = editor;
  if (!selectedShape) return NO_SELECTION_HINT;
  if (selectedShape.suggestion) return SUGGESTED_MASK_HINT;
  const hints = isDrawing ? DRAWING_HINTS : EDITING_HINTS;
  return hints[selectedShape.kind] ?? hints.polygon;
}

function getUnusedSuggestions() {
  return suggestedMasks.filter((polygon) => !editor.shapes.some((shape) => isJsonEqual(shape.suggestion, polygon)));
}

function renderDialog() {
  const { shapes, selectedShape, isDrawing } = editor;
  const zoneCount = shapes.filter(({ kind }) => kind === "zone").length;
  const suggestionCount = getUnusedSuggestions().length;
  editor.renderShapes();
  setText(querySelector("#hint"), getHint());
  querySelector("#place-default").hidden = !isDrawing || selectedShape.points.length > 0;
  querySelector("#finish").hidden = !isDrawing || selectedShape.points.length < MIN_POINT_COUNTS[selectedShape.kind];
  querySelector("#remove-vertex").hidden = !editor.canRemoveVertex;
  querySelector("#link-vertices").hidden = isDrawing || selectedShape?.kind !== "zone" || zoneCount < 2;
  querySelector("#reverse").hidden = isDrawing || selectedShape?.kind !== "line";
  querySelector("#suggested").hidden = !suggestionCount;
  setText(querySelector("#suggested"), `Show ${suggestionCount} suggested for ignoring`);
  querySelector("#undo").disabled = !undoStack.length;
  renderRows();
}

/** Return the `ground` that saving would leave, or null if there is no floor shape or it is invalid. */
function getCurrentGround() {
  const floor = editor.shapes.find(({ kind }) => kind === "floor");
  if (!floor) return null;
  if (!isShapeChanged(floor)) return floor.savedValues.ground;
  try {
    return createShapeEdit(floor).values.ground;
  } catch {
    return null;
  }
}

function renderRows() {
  const { shapes } = editor;
  const colors = assignShapeColors(shapes);
  const getCompleteShapes = (kind) =>
    shapes.filter((shape) => shape.kind === kind && shape.points.length >= MIN_POINT_COUNTS[kind]);
  const zones = getCompleteShapes("zone");
  const polygonLists = [zones, getCompleteShapes("mask")].map((list) => list.map(({ points }) => points));
  const areasM2 = areaLoader.getAreas(getCurrentGround(), ...polygonLists);
  const renderRow = (row, shape) => renderShapeRow(row, shape, colors.get(shape), areasM2[zones.indexOf(shape)]);
  renderList(querySelector("#shapes"), "shape", shapes, renderRow, (shape) => shape.id);
}

/** Describe a zone's computed `areaM2`, which is undefined while it is unknown, or a floor's missing camera height. */
function formatAreaNote(shape, areaM2) {
  if (shape.kind === "floor") return isShapeChanged(shape) || shape.camera_height_m ? "" : MISSING_HEIGHT_NOTE;
  if (areaM2 === undefined) return "";
  if (!areaM2) return "It reaches the horizon or is all ignored, so it has no computed area.";
  const usageText = shape.area_m2.trim() ? ", but the typed area is used" : "";
  return `${formatNumber(areaM2, 1)} m² of floor under these heads${usageText}.`;
}

function renderShapeRow(row, shape, color, areaM2) {
  const isFloor = shape.kind === "floor";
  row.classList.toggle("selected", shape === editor.selectedShape);
  querySelector("i", row).style.background = color;
  querySelector("[name=name]", row).hidden = isFloor;
  querySelector(".name", row).hidden = !isFloor;
  querySelector(".area", row).hidden = shape.kind !== "zone";
  querySelector(".camera-height", row).hidden = !isFloor;
  querySelector("[name=area_m2]", row).placeholder = areaM2 ? formatNumber(areaM2, 1) : "";
  setText(querySelector(".area-note", row), formatAreaNote(shape, areaM2));
  for (const input of row.querySelectorAll("input[name]")) bindInput(input, shape, shape, input.name);
  renderList(querySelector(".distances", row), "distance", isFloor ? DISTANCE_PAIRS : [], (label, pair, index) => {
    const input = querySelector("input", label);
    setText(querySelector("span", label), `${pair[0] + 1} to ${pair[1] + 1}`);
    input.placeholder = index > 1 ? "optional" : "";
    bindInput(input, shape, shape.distanceTexts, index);
  });
  setText(querySelector(".error", row), errorsByShapeId.get(shape.id)?.message ?? "");

  const selectRow = () => {
    // The click on the Remove button also reaches the row, after its shape has been removed.
    if (editor.shapes.includes(shape) && shape !== editor.selectedShape) editor.selectShape(shape);
  };
  row.onclick = row.onfocus = selectRow;
  const removeButton = querySelector(".remove", row);
  removeButton.onfocus = () => {
    if (removeButton.matches(":focus-visible")) selectRow();
  };
  removeButton.onclick = () => removeShape(shape);
}

/** Bind `input` to the text in `target[field]`, which belongs to `shape`. */
function bindInput(input, shape, target, field) {
  const text = target[field] ?? "";
  if (input.value !== text) input.value = text;
  input.ariaInvalid = errorsByShapeId.get(shape.id)?.field === field;
  input.onfocus = () => {
    if (shape !== editor.selectedShape) editor.selectShape(shape);
  };
  input.oninput = () => {
    if (activeInput !== input) pushUndoState();
    activeInput = input;
    target[field] = input.value;
    errorsByShapeId.delete(shape.id);
    if (shape.kind === "floor") shape.groundPoints = parseGroundPoints(shape).groundPoints;
    renderDialog();
  };
}

/** Return the `groundPoints` for a floor shape's distance fields, or null with the `error` if they are invalid. */
function parseGroundPoints({ distanceTexts }) {
  try {
    return { groundPoints: computeGroundPoints(distanceTexts.map((text) => parseNumber(text, { unit: "m" }))) };
  } catch (error) {
    return { groundPoints: null, error };
  }
}

function generateUniqueName(kind) {
  for (let suffix = 1; ; suffix++) {
    const name = `${DEFAULT_NAME_PREFIXES[kind]} ${suffix}`;
    if (!editor.shapes.some((shape) => shape.name === name)) return name;
  }
}

function revealShape(shape) {
  editor.selectShape(shape);
  querySelector("#shapes .selected").scrollIntoView({ block: "nearest" });
}

/** Add and select a shape of `kind`. A camera has only one floor shape, so an existing one is selected instead. */
function addShape(kind, properties = {}) {
  let shape = kind === "floor" && editor.shapes.find((other) => other.kind === "floor");
  if (!shape) {
    pushUndoState();
    const fields =
      kind === "floor"
        ? { name: cameraName, camera_height_m: "", distanceTexts: DISTANCE_PAIRS.map(() => "") }
        : { name: generateUniqueName(kind), area_m2: "" };
    shape = { id: ++lastShapeId, kind, savedName: null, savedValues: {}, points: [], ...fields, ...properties };
    editor.shapes.push(shape);
  }
  revealShape(shape);
}

function removeShape(shape) {
  pushUndoState();
  editor.shapes.splice(editor.shapes.indexOf(shape), 1);
  editor.selectShape(editor.shapes[0]);
}

const createFieldError = (message, field) => Object.assign(new Error(message), { field });

const isShapeChanged = (shape) => !savedShapes.some((saved) => isJsonEqual(saved, shape));

function parseNumberField(shape, field, unit) {
  try {
    return parseNumber(shape[field], { unit });
  } catch (error) {
    throw createFieldError(error.message, field);
  }
}

/** Return whether another shape has `name`. Zones and lines share one namespace, and masks have their own. */
function isDuplicateName(shape, name) {
  const sharesNamespace = ({ kind }) => kind !== "floor" && (kind === "mask") === (shape.kind === "mask");
  return editor.shapes.some((other) => other !== shape && sharesNamespace(other) && other.name.trim() === name);
}

/** Return the API edit that saves `shape`, or throw an Error whose `field` names the invalid input, if any. */
function createShapeEdit(shape) {
  const { kind, savedName, savedValues, points } = shape;
  if (points.length < MIN_POINT_COUNTS[kind]) {
    throw new Error(`This needs ${MIN_POINT_COUNTS[kind]} points. Tap them on the picture, or remove it.`);
  }
  if (kind === "floor") {
    if (!isConvex(points)) throw new Error("Put the four points in order around the area, with no three in a line.");
    if (!shape.groundPoints) throw parseGroundPoints(shape).error;
    const heightM = parseNumberField(shape, "camera_height_m", "m");
    if (!heightM) throw createFieldError("Give the height of the camera's lens above the floor.", "camera_height_m");
    return createGroundEdit({ picture: points, metres: shape.groundPoints, camera_height_m: heightM });
  }
  const name = shape.name === savedName ? savedName : shape.name.trim();
  if (!name) throw createFieldError("Give it a name.", "name");
  if (name !== savedName && isDuplicateName(shape, name)) {
    throw createFieldError(`The name ${name} is already in use.`, "name");
  }
  const values = kind === "line" ? { points } : { polygon: points };
  if (kind === "zone") values.area_m2 = parseNumberField(shape, "area_m2", "m²");
  return { kind, camera: cameraName, was: savedName, name, seen: savedValues, values };
}

/** Return the API edit that sets the camera's `ground`, or removes it if `ground` is null. */
function createGroundEdit(ground) {
  const savedValues = savedShapes.find(({ kind }) => kind === "floor")?.savedValues ?? { ground: null };
  return { kind: "camera", was: cameraName, name: cameraName, seen: savedValues, values: { ground } };
}

function createRemovalEdits() {
  const isRetained = (saved) =>
    editor.shapes.some(({ id, kind }) => id === saved.id || (kind === "floor" && saved.kind === "floor"));
  return savedShapes
    .filter((saved) => !isRetained(saved))
    .map(({ kind, savedName, savedValues }) =>
      kind === "floor" ? createGroundEdit(null) : { kind, camera: cameraName, was: savedName, seen: savedValues },
    );
}

function focusFirstError() {
  revealShape(editor.shapes.find(({ id }) => errorsByShapeId.has(id)));
  querySelector('#shapes .selected [aria-invalid="true"]')?.focus();
}

function saveShapes() {
  const changedShapes = editor.shapes.filter(isShapeChanged);
  const edits = [];
  errorsByShapeId.clear();
  for (const shape of changedShapes) {
    try {
      edits.push(createShapeEdit(shape));
    } catch (error) {
      errorsByShapeId.set(shape.id, error);
    }
  }
  if (errorsByShapeId.size) {
    focusFirstError();
    return;
  }
  const request = { edits: [...edits, ...createRemovalEdits()], view: cameraView };
  saveAndCloseDialog(dialog, request, ({ edit: editIndex, field, message }) => {
    const shape = changedShapes[editIndex];
    if (!shape) return false;
    errorsByShapeId.set(shape.id, { field, message: capitalizeText(message) });
    focusFirstError();
    return true;
  });
}

for (const button of dialog.querySelectorAll("[data-add]")) button.onclick = () => addShape(button.dataset.add);
querySelector("#place-default").onclick = () => editor.applyDefaultPoints();
querySelector("#suggested").onclick = () => {
  for (const suggestion of getUnusedSuggestions())
    addShape("mask", { suggestion, points: structuredClone(suggestion) });
};
querySelector("#finish").onclick = () => editor.finishDrawing();
querySelector("#remove-vertex").onclick = () => editor.removeVertex();
querySelector("#reverse").onclick = () => {
  pushUndoState();
  editor.selectedShape.points.reverse();
  editor.selectShape(editor.selectedShape);
};
querySelector("#undo").onclick = undoChange;
querySelector(".save", dialog).onclick = saveShapes;
dialog.addEventListener("keydown", (event) => {
  if (event.key !== "z" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  undoChange();
});
guardUnsavedChanges(dialog, () => !isJsonEqual(editor.shapes, savedShapes));
pollPreview(canvas, () => (dialog.open ? { camera: cameraName, clear: true, rotate: cameraView.rotate } : null));

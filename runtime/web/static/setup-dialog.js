// The Set up dialog, which lists the cameras, groups and alarms and defines the form fields of each.
// It also lists the notification targets, and sends them test messages.
import { fetchJson, sendJson } from "./api.js";
import { createElement, querySelector, renderList, setButtonAction, setText } from "./dom.js";
import { openEntryForm } from "./entry-form.js";
import { capitalizeText, formatLocalTime, formatMeasurement } from "./format.js";
import { drawPreview } from "./preview.js";

const ROTATION_OPTIONS = [
  [0, "As it comes"],
  [90, "A quarter turn right"],
  [180, "Upside down"],
  [270, "A quarter turn left"],
];
const ENTRY_KINDS = {
  camera: { openForm: openCameraForm, formatDetail: ({ source }) => source },
  group: { openForm: openGroupForm, formatDetail: ({ members }) => members.join(" + ") },
  alarm: { openForm: openAlarmForm, formatDetail: formatAlarmDetail },
};

const dialog = querySelector("#setup");
let settings = { entries: [], measures: [], other_places: [], notify: [] };

const findMeasure = (name) => settings.measures.find((measure) => measure.name === name);

function getPlaceNames(...kinds) {
  const entries = settings.entries.filter(({ kind }) => kinds.includes(kind));
  return entries.map(({ camera, name }) => (camera ? `${camera}/${name}` : name));
}

/** Return a function that draws the camera's frame at the form's `rotate`, or undefined if there is no frame. */
async function loadRotationPreview({ name, values }) {
  const preview = name && (await fetchJson("picture", { camera: name, clear: true }).catch(() => null));
  if (!preview?.jpeg) return undefined;
  const sourceCanvas = createElement("canvas");
  createElement("div", {}, sourceCanvas); // drawPreview requires a parent element.
  await drawPreview(sourceCanvas, { ...preview, heat: null });
  return ({ rotate }) => {
    const rotationDeg = rotate - values.rotate;
    const [width, height] = rotationDeg % 180 ? preview.size.toReversed() : preview.size;
    const canvas = createElement("canvas", { width, height });
    const context = canvas.getContext("2d");
    context.translate(width / 2, height / 2);
    context.rotate((rotationDeg * Math.PI) / 180);
    context.drawImage(sourceCanvas, -sourceCanvas.width / 2, -sourceCanvas.height / 2);
    return canvas;
  };
}

async function openCameraForm(entry, onSaved) {
  const isNew = !entry.name;
  const hasUrl = ({ source }) => source.includes("://");
  const fields = [
    {
      key: "source",
      label: isNew ? "Address" : "New address",
      placeholder: entry.values.source ?? "rtsp://192.0.2.11/stream1",
      requiredMessage: isNew && "Give the camera's address.",
      help: isNew
        ? "An RTSP, RTMP, SRT or HTTP address, 0 for the first USB camera, csi://0, or demo for the demo clip."
        : "Leave it empty to keep the address and its login. A new address needs its login typed again.",
    },
    { key: "user", label: "User", isVisible: hasUrl },
    {
      key: "password",
      label: "Password",
      type: "password",
      isVisible: hasUrl,
      help: "It is kept in a secrets file on the device, and never shown again.",
    },
    {
      key: "rotate",
      label: "Turn the picture",
      options: ROTATION_OPTIONS,
      help: "People must stand upright. Zones turn with the picture.",
      createPreview: await loadRotationPreview(entry),
    },
    { key: "max_fps", label: "Most counts a second", numberFormat: {}, placeholder: "No limit" },
    { key: "area_m2", label: "Floor in view, in m²", numberFormat: { unit: "m²" }, placeholder: "Optional" },
    {
      key: "flow",
      label: "Speed, waiting and jams",
      options: [
        [false, "Not measured"],
        [true, "Measured"],
      ],
    },
  ];
  // A new camera omits its default values. An empty address leaves the saved source and login unchanged.
  const transformValues = ({ source, user, password, ...otherValues }) => {
    const values = Object.fromEntries(Object.entries(otherValues).filter(([, value]) => !isNew || value));
    return source.trim() ? { source, user, password, ...values } : values;
  };
  openEntryForm(entry, fields, { transformValues, initialValues: { ...entry.values, source: "" }, onSaved });
}

function openGroupForm(entry, onSaved) {
  const lines = getPlaceNames("line");
  const names = new Set([...(entry.values.members ?? []), ...getPlaceNames("camera", "zone"), ...lines]);
  const membersField = {
    key: "members",
    label: "Members",
    checkboxes: [...names].map((name) => [name, lines.includes(name) ? `${name} (line)` : name]),
    isCompatible: (first, second) => lines.includes(first) === lines.includes(second),
    requiredMessage: "Choose at least one.",
    help: ({ members }) =>
      members.some((member) => lines.includes(member))
        ? "Their crossings are added up, so all of their arrows must point into the same area."
        : "Their counts are added up, so they must not see the same people.",
  };
  openEntryForm(entry, [membersField], { onSaved });
}

function openAlarmForm(entry, onSaved) {
  const places = [...getPlaceNames("group", "camera", "zone", "line"), ...settings.other_places];
  const placeOptions = [...new Set([...places, entry.values.watch ?? places[0]])].map((place) => [place, place]);
  const measureOptions = settings.measures.map(({ name, label }) => [name, capitalizeText(label)]);
  const hasThreshold = ({ measure }) => measure !== "down";
  const hasWindow = ({ measure }) => measure === "rise";
  const fields = [
    { key: "watch", label: "Place", options: placeOptions },
    { key: "measure", label: "Measure", options: measureOptions },
    {
      key: "above",
      label: "Raise above",
      numberFormat: {},
      requiredMessage: "Give the limit.",
      isVisible: hasThreshold,
      help: ({ measure }) => `In ${findMeasure(measure).unit}.`,
    },
    {
      key: "clear_below",
      label: "Clear below",
      numberFormat: {},
      placeholder: "90% of the limit",
      isVisible: hasThreshold,
    },
    {
      key: "hold_s",
      label: "Seconds that it must last",
      numberFormat: { unit: "s", allowZero: true },
      placeholder: "5",
    },
    {
      key: "window_s",
      label: "Seconds over which the rise is taken",
      numberFormat: { unit: "s" },
      placeholder: "30",
      isVisible: hasWindow,
    },
    {
      key: "active",
      label: "Days and hours",
      placeholder: "Always",
      help: `Such as "Mon-Fri 07:00-19:00; Sat 09:00-13:00" or "22:00-06:00". The time zone is ${settings.time_zone}.`,
    },
  ];
  const transformValues = ({ window_s, active, ...values }) => ({
    ...values,
    ...(hasWindow(values) && { window_s }),
    active: active.trim() || null,
  });
  openEntryForm(entry, fields, { transformValues, onSaved });
}

function formatAlarmDetail({ watch, measure, above, active }) {
  const thresholdText = above === null ? "" : `, above ${formatMeasurement(above)}`;
  return `${watch}: ${findMeasure(measure).label}${thresholdText}${active ? `, ${active}` : ""}`;
}

function formatTargetDetail({ alarms, events }) {
  const otherKinds = events.filter((kind) => kind !== "alarm");
  const eventsText = otherKinds.length ? `. Events: ${otherKinds.join(", ")}` : "";
  if (alarms === null) return `All alarms${eventsText}`;
  return (alarms.length ? `Alarms: ${alarms.join(", ")}` : "No alarms") + eventsText;
}

async function sendTestMessage(target, resultElement) {
  const showResult = (severity, text) => {
    resultElement.className = `result ${severity}`;
    setText(resultElement, text);
    resultElement.scrollIntoView({ block: "nearest" });
  };
  showResult("", "Sending");
  try {
    await sendJson("POST", "test-message", { target });
    const timeText = formatLocalTime(Date.now() / 1000);
    showResult("good", `The service accepted the message at ${timeText}. Check that it arrived.`);
  } catch (error) {
    showResult("bad", `The test failed. ${capitalizeText(error.message)}`);
  }
}

function renderTargetRow(row, target) {
  const button = querySelector("button", row);
  setText(querySelector(".name", row), target.name);
  setText(querySelector(".detail", row), formatTargetDetail(target));
  button.ariaLabel = `Send a test to ${target.name}`;
  setButtonAction(button, () => sendTestMessage(target.name, querySelector(".result", row)));
}

/** Load and list the settings, and return whether that succeeded. */
async function loadSettings() {
  const response = await fetchJson("settings").catch((error) => alert(capitalizeText(error.message)));
  if (!response) return false;
  settings = response;
  for (const [kind, { openForm, formatDetail }] of Object.entries(ENTRY_KINDS)) {
    const section = querySelector(`[data-kind=${kind}]`, dialog);
    const entries = settings.entries.filter((entry) => entry.kind === kind);
    querySelector(".add", section).onclick = () => openForm({ kind, values: {} }, loadSettings);
    renderList(querySelector(".list", section), "item", entries, (row, entry) => {
      setText(querySelector(".name", row), entry.name);
      setText(querySelector(".detail", row), formatDetail(entry.values));
      querySelector("button", row).onclick = () => openForm(entry, loadSettings);
    });
  }
  renderList(querySelector("#targets"), "target", settings.notify, renderTargetRow);
  querySelector("#no-targets").hidden = settings.notify.length > 0;
  return true;
}

setButtonAction(querySelector("#set-up"), async () => {
  if (await loadSettings()) dialog.showModal();
});
querySelector("#first-camera").onclick = () => openCameraForm({ kind: "camera", values: {} });

// Counts a photo that the user drops on the page or chooses, and shows the result over it.
import { TRANSFER_TIMEOUT_MS, fetchJson } from "./api.js";
import { querySelector, setText } from "./dom.js";
import { capitalizeText, joinSentences } from "./format.js";
import { clearPreview, drawPreview } from "./preview.js";
import { drawHeads, drawShapes } from "./shape-overlay.js";

const MAX_CANVAS_SIDE_PX = 1600;
const INTERVAL_NOTE = "The range is meant to hold the true count for 80% of images. ";

const dialog = querySelector("#photo");
const canvas = querySelector("canvas", dialog);
const fileInput = querySelector("#photo-file");
let latestFiles;

/** Draw `file` with its heads. If the browser cannot decode it, as with HEIC outside Safari, draw only the heads. */
async function drawPhoto(file, { size, heads }) {
  const scale = Math.min(1, MAX_CANVAS_SIDE_PX / Math.max(...size));
  const canvasSize = size.map((sidePx) => Math.max(1, Math.round(sidePx * scale)));
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (latestFiles[0] === file) {
    await drawPreview(canvas, { size: canvasSize });
    if (bitmap) canvas.getContext("2d").drawImage(bitmap, 0, 0, ...canvasSize);
    const outlines = querySelector(".outlines", dialog);
    drawShapes(outlines, []);
    drawHeads(outlines, heads.map(([x, y]) => [x / size[0], y / size[1]]));
  }
  bitmap?.close();
}

function renderTexts({ countText = "", errorText = "", flags = [], note = "" }) {
  setText(querySelector("#photo-count"), countText);
  setText(querySelector(".error", dialog), errorText);
  setText(querySelector(".quality-flags", dialog), joinSentences(flags));
  setText(querySelector("#photo-note"), note);
}

/** Count the one photo in `files`. The result of an earlier request is discarded. */
async function countPhoto(files) {
  latestFiles = files;
  const [file] = files;
  setText(querySelector("#photo-title"), files.length > 1 ? `${files.length} files` : file.name);
  clearPreview(canvas);
  if (!dialog.open) dialog.showModal();
  if (files.length > 1) {
    renderTexts({ errorText: "Not counted. Drop one photo at a time." });
    return;
  }
  renderTexts({ countText: "Counting" });
  const options = { method: "POST", body: file, timeoutMs: TRANSFER_TIMEOUT_MS };
  const result = await fetchJson("count", {}, options).catch((error) => error);
  if (latestFiles !== files) return;
  if (result instanceof Error) {
    renderTexts({ errorText: `Not counted. ${capitalizeText(result.message)}` });
    return;
  }
  const note = `${result.interval ? INTERVAL_NOTE : ""}The device does not store the photo.`;
  renderTexts({ countText: `People: ${result.summary}`, flags: result.doubts, note });
  await drawPhoto(file, result);
}

for (const button of document.querySelectorAll(".choose-photo")) button.onclick = () => fileInput.click();
fileInput.onchange = () => {
  if (fileInput.files.length) countPhoto([...fileInput.files]);
  fileInput.value = "";
};
// The default action would replace the page with the file, so it is prevented while another dialog is open too.
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  if (!querySelector("dialog[open]:not(#photo)")) countPhoto(files);
};

// Draws a camera's preview frame and its heat map on a canvas.
import { fetchJson } from "./api.js";
import { createElement } from "./dom.js";
import { sleep } from "./utils.js";

const POLL_INTERVAL_MS = 250;
const HEAT_MAP_UPSCALE_FACTOR = 3;
// These RGBA colors are evenly spaced from the lowest density to the highest.
const COLOR_STOPS = [
  [60, 70, 220, 0],
  [60, 110, 255, 0],
  [40, 200, 255, 120],
  [150, 255, 120, 160],
  [255, 210, 50, 185],
  [255, 70, 50, 205],
];
const COLOR_MAP = Array.from({ length: 256 }, (_, level) => interpolateColor(level / 256));

function interpolateColor(fraction) {
  const position = fraction * (COLOR_STOPS.length - 1);
  const index = Math.floor(position);
  const nextStop = COLOR_STOPS[index + 1];
  return COLOR_STOPS[index].map((value, channel) => value + (nextStop[channel] - value) * (position - index));
}

function decodeImage(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return createImageBitmap(new Blob([bytes]));
}

/** Return a canvas with the grayscale bitmap `heatMap`, upscaled and mapped through `COLOR_MAP`. */
function colorizeHeatMap(heatMap) {
  const width = heatMap.width * HEAT_MAP_UPSCALE_FACTOR;
  const height = heatMap.height * HEAT_MAP_UPSCALE_FACTOR;
  const canvas = createElement("canvas", { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  context.drawImage(heatMap, 0, 0, width, height);
  const imageData = context.getImageData(0, 0, width, height);
  const pixels = imageData.data;
  for (let offset = 0; offset < pixels.length; offset += 4) pixels.set(COLOR_MAP[pixels[offset]], offset);
  context.putImageData(imageData, 0, 0);
  return canvas;
}

/** Draw a response of /api/picture on `canvas`. `extent` is the size, in heat map cells, that covers the frame. */
export async function drawPreview(canvas, { size: [width, height], jpeg, heat, extent }) {
  const [frame, heatMap] = await Promise.all([jpeg && decodeImage(jpeg), heat && decodeImage(heat)]);
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  canvas.parentElement.style.setProperty("--ratio", width / height);
  canvas.parentElement.classList.add("has-image");
  if (frame) context.drawImage(frame, 0, 0);
  if (heatMap) {
    const heatMapWidth = (width * heatMap.width) / extent[0];
    const heatMapHeight = (height * heatMap.height) / extent[1];
    context.drawImage(colorizeHeatMap(heatMap), 0, 0, heatMapWidth, heatMapHeight);
  }
  frame?.close();
  heatMap?.close();
}

export function clearPreview(canvas) {
  Object.assign(canvas, { width: 640, height: 400, lastFrameCount: "" });
  canvas.parentElement.style.removeProperty("--ratio");
  canvas.parentElement.classList.remove("has-image");
}

export function clearAllPreviews() {
  document.querySelectorAll(".stage canvas").forEach(clearPreview);
}

/**
 * Update `canvas` while it is visible, until it is removed from the document.
 * `getQuery()` returns the query for /api/picture, or null to pause.
 */
export async function pollPreview(canvas, getQuery) {
  let isVisible = false;
  const observer = new IntersectionObserver((entries) => {
    isVisible = entries.at(-1).isIntersecting;
  });
  observer.observe(canvas);
  while (canvas.isConnected) {
    const query = isVisible && !document.hidden && getQuery();
    if (query) {
      const preview = await fetchJson("picture", { ...query, after: canvas.lastFrameCount ?? "" }).catch(() => null);
      if (preview && getQuery()?.camera === query.camera) {
        await drawPreview(canvas, preview).catch(reportError); // One undecodable frame must not freeze the preview.
        canvas.lastFrameCount = preview.frames;
      }
    }
    await sleep(POLL_INTERVAL_MS);
  }
  observer.disconnect();
}

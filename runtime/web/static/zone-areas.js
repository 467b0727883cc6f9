// Fetches the floor areas of the zones in an unsaved drawing. The device computes them, as it does for its densities.
import { sendJson } from "./api.js";

const DEBOUNCE_MS = 150;

/** Holds the areas of the latest drawing, and calls `onLoad()` when they have arrived. */
export class ZoneAreaLoader {
  requestJson = "";
  areasM2 = [];
  timer;

  constructor(onLoad) {
    this.onLoad = onLoad;
  }

  /**
   * Return the area in m² of each of the polygons `zones`, or null for one that has none.
   * The array is empty if `ground` is null or invalid, and while the areas are loading.
   */
  getAreas(ground, zones, masks) {
    const request = { ground, zones, masks };
    const requestJson = JSON.stringify(request);
    if (requestJson !== this.requestJson) {
      Object.assign(this, { requestJson, areasM2: [] });
      clearTimeout(this.timer);
      if (ground && zones.length) this.timer = setTimeout(() => this.loadAreas(requestJson), DEBOUNCE_MS);
    }
    return this.areasM2;
  }

  async loadAreas(requestJson) {
    // Saving reports the error of an invalid drawing.
    const response = await sendJson("POST", "areas", JSON.parse(requestJson)).catch(() => null);
    if (!response || requestJson !== this.requestJson) return;
    this.areasM2 = response.areas_m2;
    this.onLoad();
  }
}

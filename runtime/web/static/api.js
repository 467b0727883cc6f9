// The client of the HTTP API. Every `path` is relative to "api/".
import { createElement } from "./dom.js";

const DEFAULT_TIMEOUT_MS = 15_000;
const WRITE_TIMEOUT_MS = 120_000;
export const TRANSFER_TIMEOUT_MS = 600_000;
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Return a successful response, or throw an Error that has the response's `status` and JSON fields. */
async function sendRequest(path, query = {}, { timeoutMs = DEFAULT_TIMEOUT_MS, ...fetchOptions } = {}) {
  const headers = { "X-Requested-With": "page" }; // The audit trail distinguishes the page from other clients by this.
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const url = `api/${path}?${new URLSearchParams(query)}`;
  let response;
  try {
    response = await fetch(url, { headers, signal: AbortSignal.timeout(timeoutMs), ...fetchOptions });
  } catch {
    throw new Error("The device does not answer.");
  }
  if (response.ok) return response;
  const { error = `The device answered ${response.status}.`, ...details } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), details, { status: response.status });
}

/** Return the parsed response, or null if its status is 204. `options` has `timeoutMs` and the options of `fetch`. */
export async function fetchJson(path, query, options) {
  const response = await sendRequest(path, query, options);
  return response.status === 204 ? null : response.json();
}

export function sendJson(method, path, body) {
  return fetchJson(path, {}, { method, body: JSON.stringify(body), timeoutMs: WRITE_TIMEOUT_MS });
}

/** Save the response to a GET request as `fileName`. A plain link could not send the token. */
export async function downloadFile(fileName, path, query) {
  const response = await sendRequest(path, query, { timeoutMs: TRANSFER_TIMEOUT_MS });
  const objectUrl = URL.createObjectURL(await response.blob());
  createElement("a", { href: objectUrl, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(objectUrl), OBJECT_URL_LIFETIME_MS);
}

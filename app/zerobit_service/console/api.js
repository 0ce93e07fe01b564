// REST API client. The API key, if the server requires one, is kept in sessionStorage.

import { buildQueryString, createElement, createField } from "./dom.js";
import { showConfirmDialog } from "./notices.js";

const API_KEY_STORAGE_KEY = "zerobit-api-key";
const DEFAULT_TIMEOUT_SECONDS = 15;
const EMBEDDING_TIMEOUT_SECONDS = 45; // The server may have to load a backbone first.
const SAMPLING_TIMEOUT_SECONDS = 180; // Review and discovery process a sample of the items.
const TRANSFER_TIMEOUT_SECONDS = 900; // For a whole file, or for the download of a new catalog's backbone.

export const isWorkspace = "workspace" in document.body.dataset;
/** The catalog that the page's `?catalog=NAME` selects. Null for a single catalog, and on a workspace's list. */
export const catalogName = (isWorkspace && new URLSearchParams(location.search).get("catalog")) || null;
const API_PREFIX = catalogName ? `v1/catalogs/${encodeURIComponent(catalogName)}/` : "v1/";

let pendingKeyPrompt = null;

const getApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY);
export const hasApiKey = () => getApiKey() !== null;

function getTimeoutSeconds(path, jsonBody) {
  if (/^(import|export|catalogs\/)/.test(path)) return TRANSFER_TIMEOUT_SECONDS;
  if (/^(review|discover|label-issues|audit)/.test(path)) return SAMPLING_TIMEOUT_SECONDS;
  const hasContentToEmbed = /"(images?|texts?)":/.test(jsonBody ?? "");
  return hasContentToEmbed || /^(classes$|examples)/.test(path) ? EMBEDDING_TIMEOUT_SECONDS : DEFAULT_TIMEOUT_SECONDS;
}

/** Resolves to {status, isOk, blob} for any HTTP status. Rejects on a network error, timeout or abort. */
async function fetchWithApiKey(apiKey, method, path, { body, signal, idempotencyKey } = {}) {
  const isFile = body instanceof Blob;
  const jsonBody = body && !isFile ? JSON.stringify(body) : undefined;
  const timeoutSeconds = getTimeoutSeconds(path, jsonBody);
  const timeoutSignal = AbortSignal.timeout(1000 * timeoutSeconds);
  const headers = {
    ...(apiKey && { Authorization: `Bearer ${apiKey}` }),
    ...(jsonBody && { "Content-Type": "application/json" }),
    ...(isFile && { "Content-Type": "application/octet-stream" }),
    ...(idempotencyKey && { "Idempotency-Key": idempotencyKey }),
  };
  try {
    const response = await fetch(API_PREFIX + path, {
      method,
      headers,
      body: isFile ? body : jsonBody,
      signal: AbortSignal.any([timeoutSignal, signal ?? timeoutSignal]),
    });
    return { status: response.status, isOk: response.ok, blob: await response.blob() };
  } catch {
    if (timeoutSignal.aborted) throw new Error(`The server did not answer within ${timeoutSeconds} seconds.`);
    throw new Error("Cannot reach the server. Check that it is still running.");
  }
}

async function promptUntilKeyAccepted(message) {
  const input = createField("input", "Key", { type: "password", required: true, pattern: "[ -~]+" });
  while (await showConfirmDialog("API key", "Use key", createElement("p.muted", {}, message), input)) {
    const apiKey = input.value.trim();
    const { status } = await fetchWithApiKey(apiKey, "GET", "model");
    if (status !== 401) {
      sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
      return true;
    }
    message = "That key was not accepted.";
    input.value = "";
  }
  return false;
}

/** Resolves to whether a new key was accepted and stored. Concurrent calls share one dialog. */
export function promptForApiKey(message) {
  pendingKeyPrompt ??= promptUntilKeyAccepted(message).finally(() => (pendingKeyPrompt = null));
  return pendingKeyPrompt;
}

/** Resolves to the response body. On an authorization error, prompts for a key and retries if `canPrompt`. */
async function requestBlob(method, path, { canPrompt = true, ...options }) {
  const { isOk, status, blob } = await fetchWithApiKey(getApiKey(), method, path, options);
  if (isOk) return blob;
  const errorMessage = await blob
    .text()
    .then((text) => JSON.parse(text).error.message)
    .catch(() => null);
  const isAuthorizationError = status === 401 || (status === 403 && hasApiKey());
  if (isAuthorizationError && canPrompt) {
    const isKeyAccepted = await promptForApiKey(status === 403 ? errorMessage : "This server needs a key.");
    if (isKeyAccepted) return requestBlob(method, path, options);
  }
  throw Object.assign(new Error(errorMessage ?? `The server answered ${status}.`), { status });
}

const parseJsonBlob = async (blob) => JSON.parse(await blob.text());

/** `body` is a Blob, or a value to send as JSON. Writes go through writes.js. */
export const requestJson = (method, path, body, signal, idempotencyKey) =>
  requestBlob(method, path, { body, signal, idempotencyKey }).then(parseJsonBlob);

export const downloadBlob = (path) => requestBlob("GET", path, {});

export const getJson = (path, parameters = {}, signal) =>
  requestJson("GET", `${path}?${buildQueryString(parameters)}`.replace(/\?$/, ""), undefined, signal);

/** A background GET request, which never prompts for an API key. */
export const pollJson = (path) => requestBlob("GET", path, { canPrompt: false }).then(parseJsonBlob);

export const buildClassPath = (className) => `classes/${encodeURIComponent(className)}`;
export const buildItemPath = (id) => `items/${encodeURIComponent(id)}`;

/** Resolves to the items in the order of `ids`, omitting those that do not exist. */
export async function fetchItemsById(ids, signal) {
  const ignoreNotFound = (error) => (error.status === 404 ? null : Promise.reject(error));
  const items = await Promise.all(ids.map((id) => getJson(buildItemPath(id), {}, signal).catch(ignoreNotFound)));
  return items.filter(Boolean);
}

const thumbnailCache = new Map(); // item id -> promise of an object URL

/** Resolves to an object URL, or null on failure. An <img> cannot send the Authorization header itself. */
export function fetchThumbnailUrl(id) {
  if (!thumbnailCache.has(id)) {
    const blobPromise = requestBlob("GET", `thumbnails/${encodeURIComponent(id)}`, { canPrompt: false });
    const urlPromise = blobPromise.then(URL.createObjectURL, () => null);
    thumbnailCache.set(id, urlPromise);
  }
  return thumbnailCache.get(id);
}

/** Called on each navigation, because an item's image may have been replaced. */
export function clearThumbnailCache() {
  for (const urlPromise of thumbnailCache.values()) urlPromise.then(URL.revokeObjectURL);
  thumbnailCache.clear();
}

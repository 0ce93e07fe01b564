// Application state. Each view is rendered from this state and the URL hash, and stores no state of its own.

import { catalogName, getJson } from "./api.js";
import { createRandomId } from "./text.js";

const STATE_STORAGE_KEY = catalogName ? `zerobit-console:${catalogName}` : "zerobit-console";
// Draft property -> key in sessionStorage. The stored keys are a released format and must not change.
const DRAFT_STORAGE_KEYS = {
  id: "id",
  name: "name",
  savedName: "saved",
  savedVersion: "version",
  savedRegistration: "registration",
  sourceClassName: "from",
  baseAttributes: "base",
  explicitAttributes: "stated",
  text: "text",
  exampleIds: "marked",
  hasUnsavedChanges: "changed",
};

export const createEmptyDraft = () => ({
  id: createRandomId(), // tells a draft from the one that replaced it
  name: "",
  savedName: null, // the class that saving overwrites without confirmation
  savedVersion: null, // that class's version when it was loaded or saved
  savedRegistration: null, // the JSON of the registration that would leave it unchanged
  sourceClassName: null, // the class that the draft was copied from, whose examples it inherits
  baseAttributes: null, // attribute name -> [value, fraction]: a snapshot of the source class when it was copied
  explicitAttributes: {}, // attribute name -> fraction set by the user
  text: "",
  exampleIds: [],
  hasUnsavedChanges: false,
});

function loadPersistedState() {
  const stored = JSON.parse(sessionStorage.getItem(STATE_STORAGE_KEY));
  if (!stored) return {};
  const draftEntries = Object.entries(DRAFT_STORAGE_KEYS).map(([property, key]) => [property, stored.draft[key]]);
  return { draft: Object.fromEntries(draftEntries) };
}

function persistState() {
  const draftEntries = Object.entries(DRAFT_STORAGE_KEYS).map(([property, key]) => [key, state.draft[property]]);
  const stored = { draft: Object.fromEntries(draftEntries) };
  sessionStorage.setItem(STATE_STORAGE_KEY, JSON.stringify(stored));
}

export const state = {
  model: null, // the response of GET /v1/model
  classes: [], // class summaries, with item counts
  jobs: [],
  labelChangeCount: 0, // of this page's writes to items
  uploadedQueries: new Map(), // upload id -> a query that is too large for the URL
  scrollOffsets: new Map(), // URL hash -> scrollY
  exclusiveGroups: null, // attribute name -> the names in its one-hot group; null until detected for the current model
  draft: createEmptyDraft(),
  ...loadPersistedState(),
};

const listeners = new Map();

/** Replaces the listener registered under `key`, so that re-rendering a view does not accumulate listeners. */
export const setStateListener = (key, listener) => listeners.set(key, listener);

export function updateState(changes = {}) {
  Object.assign(state, changes);
  persistState();
  for (const listener of listeners.values()) listener();
}

/** Reloads the model and the class list from the server. */
export async function refreshState() {
  const [model, { classes }] = await Promise.all([getJson("model"), getJson("classes")]);
  updateState({ model, classes });
}

export const findClassByName = (className) => state.classes.find(({ name }) => name === className);
export const canLabel = () => state.model.role !== "read";
export const canAdminister = () => state.model.role === "administer";
export const requestRender = () => dispatchEvent(new Event("renderrequest"));

/** Navigates to `hash`, or re-renders the view if that is already the current hash. */
export function navigateTo(hash) {
  if (location.hash === hash) requestRender();
  else location.hash = hash;
}
